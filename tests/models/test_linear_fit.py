import torch
import torch.nn.functional as F

from lmkiln.models.linear_fit import fit_linear


def cross_entropy(logits, labels):
    return F.cross_entropy(logits, labels, reduction="sum")


def test_it_finds_classes_in_features_of_any_scale_and_offset():
    torch.manual_seed(0)
    hidden = torch.randn(1500, 20)
    labels = (hidden @ torch.randn(20, 8)).argmax(1)
    features = hidden @ torch.randn(20, 40) * torch.logspace(-1, 0, 40) + 50
    weight, bias = fit_linear(features[:1000], labels[:1000], cross_entropy, outputs=8, has_bias=True)
    assert (F.linear(features[1000:], weight, bias).argmax(1) == labels[1000:]).float().mean() > 0.88


def test_it_does_not_learn_noise_by_heart():
    torch.manual_seed(0)
    features = torch.randn(400, 300)
    labels = torch.randint(2, (400,))
    weight, bias = fit_linear(features[:200], labels[:200], cross_entropy, outputs=2, has_bias=True)
    assert F.cross_entropy(F.linear(features[200:], weight, bias), labels[200:]) < 0.72


def test_a_single_row_gives_finite_weights():
    solved = fit_linear(torch.ones(1, 4), torch.tensor([1]), cross_entropy, outputs=2, has_bias=True)
    assert F.linear(torch.ones(4), *solved).argmax() == 1
