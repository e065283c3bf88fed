"""The pass without padding gives the stock encoder's states, logits and gradients."""

import copy

import pytest
import torch
import transformers
from support import needs_compiler, needs_int16

from lmkiln.config.options import LoraOptions
from lmkiln.config.plan import Setup
from lmkiln.models.forward.bert import fast_encoder
from lmkiln.models.kernels.matmuls import IntegerMatmuls
from lmkiln.models.kernels.unpadded import FusedUnpaddedAttention, Packing
from lmkiln.models.lora import add_adapters

KERNELS = Setup(compiler="kernels")
INT16 = Setup(compiler="kernels", precision="int16")
COMPILERS = [Setup(), pytest.param(KERNELS, marks=needs_compiler)]


def model_of(family="bert", width=64, auto=transformers.AutoModelForSequenceClassification, **fields):
    sizes = {"hidden_dim": 80} if family == "distilbert" else {"intermediate_size": 80, "type_vocab_size": 2}
    config = transformers.AutoConfig.for_model(
        family,
        vocab_size=100,
        hidden_size=width,
        num_hidden_layers=3,
        num_attention_heads=2,
        max_position_embeddings=80,
        num_labels=3,
        **sizes | fields,
    )
    torch.manual_seed(0)
    model = auto.from_config(config).eval()
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.add_(0.1 * torch.randn_like(parameter))
    return model


def batch_for(model, lengths=(70, 1, 33, 16, 5)):
    mask = (torch.arange(max(lengths)) < torch.tensor(lengths)[:, None]).long()
    ids = torch.randint(3, 100, mask.shape).masked_fill(mask == 0, model.config.pad_token_id)
    types = {} if model.config.model_type == "distilbert" else {"token_type_ids": torch.randint(2, mask.shape)}
    return {"input_ids": ids, "attention_mask": mask, **types}


def logits_of(fast, batch):
    packing = fast.pack(**batch)
    return fast.classify(fast.run(fast.embed(packing), packing, first_token_only=True))


def gradients(model, outputs):
    weights = torch.randn(outputs.shape, generator=torch.Generator().manual_seed(1))
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    found = torch.autograd.grad((outputs * weights).sum(), trained, materialize_grads=True)
    return torch.cat([each.flatten() for each in found])


def assert_close(found, expected, tolerance):
    assert found.shape == expected.shape and (found - expected).norm() < tolerance * expected.norm()


def assert_classifies_as_stock(model, setup, tolerance=1e-4):
    batch = batch_for(model)
    stock = copy.deepcopy(model).float()
    expected = stock(**batch).logits
    found = logits_of(fast_encoder(model, setup), batch)
    assert_close(found, expected, tolerance)
    assert_close(gradients(model, found), gradients(stock, expected), tolerance)


@pytest.mark.parametrize(
    "family", ["bert", "distilbert", "roberta", "xlm-roberta", "camembert", "data2vec-text", "electra"]
)
@pytest.mark.parametrize("setup", COMPILERS)
def test_each_family_classifies_as_stock(family, setup):
    assert_classifies_as_stock(model_of(family), setup)


@pytest.mark.parametrize("width", [52, 64, 128])
@pytest.mark.parametrize("setup", COMPILERS)
def test_a_backbone_run_in_two_pieces_gives_every_tokens_state(width, setup):
    model = model_of(width=width, auto=transformers.AutoModel)
    batch = batch_for(model)
    fast = fast_encoder(model, setup)
    packing = fast.pack(**batch)
    lower = fast.run(fast.embed(packing), packing, stop=1)
    found = fast.unpack(fast.run(lower, packing, start=1), packing)
    expected = model(**batch).last_hidden_state * batch["attention_mask"][..., None]
    assert fast.depth == 3 and packing.lengths.tolist() == [70, 1, 33, 16, 5] and len(lower) == 125
    assert_close(found, expected, 1e-5)
    assert_close(gradients(model, found), gradients(model, expected), 1e-4)


@needs_compiler
@pytest.mark.parametrize(("precision", "tolerance"), [("bf16", 0.06), pytest.param("int16", 3e-3, marks=needs_int16)])
@pytest.mark.parametrize("is_frozen", [False, True])
def test_lower_precisions_agree(precision, tolerance, is_frozen):
    model = model_of()
    model.bert.encoder.layer[1].requires_grad_(not is_frozen)
    assert_classifies_as_stock(model, Setup(precision=precision, compiler="kernels"), tolerance)


@pytest.mark.parametrize("targets", [None, ["query", "value"]])
@pytest.mark.parametrize("recompute", [False, True])
def test_adapters_over_layers_in_bf16_agree(targets, recompute):
    model = model_of()
    add_adapters(model, LoraOptions(rank=3, targets=targets), list(model.classifier.parameters()))
    for name, parameter in model.bert.encoder.named_parameters():
        parameter.data = 0.1 * torch.randn_like(parameter) if "lora_" in name else parameter.data.bfloat16()
        parameter.data += "LayerNorm.weight" in name
    assert_classifies_as_stock(model.eval(), Setup(recompute_activations=recompute))


@needs_int16
def test_frozen_weights_are_packed_once_and_again_when_they_change(monkeypatch):
    prepare = IntegerMatmuls.prepare
    packed = []
    monkeypatch.setattr(IntegerMatmuls, "prepare", lambda self, b: packed.append(b.shape) or prepare(self, b))
    model = model_of().requires_grad_(False)
    batch = batch_for(model)
    fast = fast_encoder(model, INT16)
    assert torch.equal(logits_of(fast, batch), logits_of(fast, batch))
    assert len(packed) == 4 * 3 + 1  # The last layer's queries are apart from its keys and values.
    model.bert.encoder.layer[0].output.dense.weight.mul_(-1)
    assert_close(logits_of(fast, batch), model(**batch).logits, 3e-3)
    assert len(packed) == 4 * 3 + 2


@pytest.mark.parametrize("setup", COMPILERS)
def test_dropout_follows_the_seed_and_can_be_switched_off(setup):
    model = model_of(classifier_dropout=0.0)
    batch = batch_for(model)
    expected = model(**batch).logits
    fast = fast_encoder(model.train(), setup)
    draws = []
    for seed in (0, 0, 1):
        torch.manual_seed(seed)
        draws.append(logits_of(fast, batch))
    assert torch.equal(draws[0], draws[1]) and not torch.equal(draws[0], draws[2])
    with torch.no_grad():
        assert_close(logits_of(fast, batch), expected, 1e-4)
    fast.has_dropout = False
    assert_close(logits_of(fast, batch), expected, 1e-4)


@needs_compiler
def test_the_kernel_drops_attention_weights_at_the_rate_and_the_same_ones_in_both_passes():
    """With one-hot values, the output is the weights themselves."""
    packing = Packing(torch.zeros(4, 40), torch.ones(4, 40))
    queries_and_keys = torch.randn(160, 80, requires_grad=True)
    values = torch.eye(40).repeat(4, 1).requires_grad_()
    found = FusedUnpaddedAttention("fp32")(torch.cat([queries_and_keys, values], 1), None, packing, 1, 0.25)
    assert (found == 0).float().mean().item() == pytest.approx(0.25, abs=0.02)
    query, key = queries_and_keys.view(4, 40, 80).chunk(2, -1)
    weights = (query @ key.mT / 40**0.5).softmax(-1) * (found != 0).view(4, 40, 40) / 0.75
    expected = (weights @ values.view(4, 40, 40)).flatten(0, 1)
    d_out = torch.randn_like(found)
    for ours, torchs in zip(
        *(torch.autograd.grad(each, [queries_and_keys, values], d_out) for each in (found, expected)), strict=True
    ):
        assert_close(ours, torchs, 1e-4)


@pytest.mark.parametrize("setup", COMPILERS)
def test_a_row_of_padding_alone_spoils_nothing(setup):
    model = model_of("roberta")
    batch = batch_for(model, lengths=(4, 0, 6))
    found = logits_of(fast_encoder(model, setup), batch)
    assert found.isfinite().all()
    assert_close(found[::2], model(**batch).logits[::2], 1e-4)


def test_the_stock_pass_serves_where_this_one_cannot():
    model = model_of()
    for setup in (Setup(device="cuda"), Setup(compiler="torch.compile"), Setup(processes=2, parallel="fsdp")):
        assert fast_encoder(model, setup) is None
    assert fast_encoder(model_of(is_decoder=True)) is None
    assert fast_encoder(model_of("albert")) is None
