"""Our encoder-decoder loss is the stock model's own, by every path."""

import copy
from dataclasses import replace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from support import assert_same_gradients, gradients_of, needs_compiler

from lmkiln.config.plan import Setup, Shape
from lmkiln.data.batching.batch import NO_TARGET, Batch, padded
from lmkiln.models.builder import new_model
from lmkiln.models.configs import new_config
from lmkiln.models.forward.encoder_decoder import MBartLoss, seq2seq_loss
from lmkiln.tasks.kinds import ENCODER_DECODER


def model_of(arch, **fields):
    shape = Shape(
        arch=arch, layers=2, decoder_layers=2, width=64, heads=2, mlp=80, context=64, vocab_size=300, parameters=0
    )
    model = new_model(new_config(shape, None, fields, ENCODER_DECODER), tuned=False, seed=0, kind=ENCODER_DECODER)
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.add_(0.05 * torch.randn_like(parameter))
    return model


def compare(model, setup, smoothing, tolerance=1e-4, lengths=((9, 4), (3, 8), (9, 8))):
    choices = np.random.default_rng(0)
    pairs = [[choices.integers(2, 300, size) for size in sizes] for sizes in lengths]
    stock = copy.deepcopy(model)
    total = 0
    for source, target in ([torch.from_numpy(ids) for ids in pair] for pair in pairs):
        logits = stock(source[None], decoder_input_ids=target[None, :-1]).logits[0]
        total += F.cross_entropy(logits, target[1:], reduction="sum", label_smoothing=smoothing)
    sources, targets = zip(*pairs, strict=True)
    extra = {
        "attention_mask": padded([ids * 0 + 1 for ids in sources], 0),
        "decoder_input_ids": padded([ids[:-1] for ids in targets], 1),
    }
    inputs = padded(sources, 1)
    batch = Batch(inputs, padded([ids[1:] for ids in targets], NO_TARGET), np.zeros_like(inputs), extra)
    objective = seq2seq_loss(model.to(setup.device), setup, smoothing).train()
    assert_same_gradients(gradients_of(model, objective(batch)), gradients_of(stock, total), tolerance)
    return objective, batch


@pytest.mark.parametrize("arch", ["mbart", "bart", "t5"])
@pytest.mark.parametrize(("smoothing", "recompute"), [(0.0, True), (0.1, False)])
def test_padded_pairs_give_the_stock_loss_and_gradients(arch, smoothing, recompute):
    compare(model_of(arch), Setup(recompute_activations=recompute), smoothing)


def test_dropout_after_attention_is_drawn_as_if_no_row_were_left_out():
    """Stored runs drew it before the last layer left out the positions with no target."""
    model = model_of("mbart")
    _, batch = compare(model, Setup(), 0.0)
    model.config.dropout = 0.3
    with torch.no_grad():  # The feed-forward block's dropout comes afterwards, so it is made to change nothing.
        for parameter in model.model.decoder.layers[-1].fc2.parameters():
            parameter.zero_()
    objective = seq2seq_loss(model, Setup()).train()
    losses = []
    for keeps_every_row in (False, True):
        torch.manual_seed(0)
        losses.append(objective(replace(batch, is_fixed=keeps_every_row)).item())
    assert losses[0] == pytest.approx(losses[1], rel=1e-5)
    assert losses[0] != pytest.approx(objective(batch).item(), rel=1e-5)


def test_a_bias_on_the_logits_counts():
    model = model_of("mbart")
    model.final_logits_bias.normal_()
    compare(model, Setup(), 0.1)


@needs_compiler
@pytest.mark.parametrize("lengths", [((60, 5), (2, 3)), ((1, 62), (7, 40)), ((33, 34), (33, 34)), ((32, 33), (31, 2))])
def test_fused_attention_agrees_at_any_lengths(lengths):
    compare(model_of("mbart"), Setup(compiler="kernels"), 0.0, lengths=lengths)


@needs_compiler
@pytest.mark.parametrize(("precision", "tolerance"), [("fp32", 1e-4), ("bf16", 0.05)])
def test_the_fused_kernels_agree_and_validation_is_not_smoothed(precision, tolerance):
    model = model_of("mbart", scale_embedding=True)
    objective, batch = compare(model, Setup(compiler="kernels", precision=precision), 0.1, tolerance)
    assert isinstance(objective, MBartLoss)
    with torch.no_grad():
        assert objective.eval()(batch).item() == pytest.approx(
            seq2seq_loss(model, objective.setup)(batch).item(), rel=1e-6
        )


@pytest.mark.gpu
@pytest.mark.parametrize("arch", ["mbart", "t5"])
def test_cuda_agrees(arch):
    compare(model_of(arch), Setup(device="cuda", precision="bf16"), 0.1, 0.05)


def test_dropout_drops_its_share_and_keeps_the_mean():
    objective = seq2seq_loss(model_of("mbart", dropout=0.2), Setup()).train()
    dropped = objective._drop(torch.ones(400, 500))
    assert (dropped == 0).float().mean() == pytest.approx(0.2, abs=0.005) and dropped.mean() == pytest.approx(
        1, abs=0.01
    )
