"""Our masked loss is the stock model's own, by every path."""

import copy

import numpy as np
import pytest
import torch
from support import assert_same_gradients, gradients_of, needs_compiler

from lmkiln.config.plan import Setup, Shape
from lmkiln.data.batching.batch import NO_TARGET, Batch, starts_of
from lmkiln.models.builder import new_model
from lmkiln.models.configs import new_config
from lmkiln.models.forward.encoder import ModernBertLoss, encoder_loss
from lmkiln.tasks.kinds import ENCODER

SLIDING = {"layer_types": ["full_attention", "sliding_attention"], "local_attention": 8, "hidden_activation": "gelu"}


def model_of(arch="modernbert", heads=2, **fields):
    shape = Shape(arch=arch, layers=2, width=64, heads=heads, mlp=80, context=128, vocab_size=300, parameters=0)
    model = new_model(new_config(shape, None, fields, ENCODER), tuned=False, seed=0, kind=ENCODER)
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.add_(0.1 * torch.randn_like(parameter))
    return model


def packed_batch(length=77, rows=4):
    choices = np.random.default_rng(length)
    ids = choices.integers(2, 300, (rows, length))
    opens = np.zeros((rows, length), bool)
    opens[0, [length // 4, length // 2]] = opens[1, length - 1] = True
    labels = np.where(choices.random(ids.shape) < 0.4, choices.integers(2, 300, ids.shape), NO_TARGET)
    return Batch(ids, labels, starts_of(opens))


def stock(model, batch):
    """Each document on its own, through the model's ordinary forward pass and loss."""
    model = copy.deepcopy(model)
    total = 0
    for ids, labels, starts in zip(batch.input_ids, batch.labels, batch.starts, strict=True):
        for start in np.unique(starts):
            inputs, targets = (torch.from_numpy(array[starts == start])[None] for array in (ids, labels))
            if count := (targets != NO_TARGET).sum():
                total += model(inputs, labels=targets).loss * count
    return gradients_of(model, total)


def assert_matches_stock(model, batch, setup, tolerance=1e-4):
    expected = stock(model, batch)
    objective = encoder_loss(model.to(setup.device), setup).train()
    if setup.compiler == "torch.compile":
        objective.compile_layers()
    assert_same_gradients(gradients_of(model, objective(batch)), expected, tolerance)
    with torch.no_grad():
        assert objective.eval_step(batch)[0].item() == pytest.approx(expected[0], rel=tolerance)
    return objective


@pytest.mark.parametrize(
    ("arch", "fields"), [("modernbert", {}), ("modernbert", SLIDING), ("bert", {}), ("roberta", {}), ("distilbert", {})]
)
@pytest.mark.parametrize(("length", "recompute"), [(77, False), (128, True)])
def test_packed_rows_give_the_stock_loss_and_gradients(arch, fields, length, recompute):
    assert_matches_stock(model_of(arch, **fields), packed_batch(length), Setup(recompute_activations=recompute))


@needs_compiler
@pytest.mark.parametrize("length", [5, 32, 77, 128])
@pytest.mark.parametrize("heads", [1, 2, 4])
def test_the_fused_kernels_agree(length, heads):
    objective = assert_matches_stock(model_of(heads=heads), packed_batch(length), Setup(compiler="kernels"))
    assert isinstance(objective, ModernBertLoss)


@pytest.mark.parametrize(
    ("arch", "compiler"),
    [("bert", "eager"), ("modernbert", "eager"), pytest.param("modernbert", "kernels", marks=needs_compiler)],
)
def test_bf16_agrees_roughly(arch, compiler):
    assert_matches_stock(model_of(arch), packed_batch(), Setup(precision="bf16", compiler=compiler), tolerance=0.06)


def test_the_flash_kernel_keeps_documents_apart(flash_calls):
    assert_matches_stock(model_of(), packed_batch(), Setup(precision="fp16"), 0.01)
    assert flash_calls


@pytest.mark.gpu
@pytest.mark.parametrize("compiler", ["eager", "torch.compile"])
@pytest.mark.parametrize(("precision", "tolerance"), [("fp32", 1e-3), ("bf16", 0.06)])
def test_cuda_agrees(compiler, precision, tolerance):
    setup = Setup(device="cuda", precision=precision, compiler=compiler)
    assert_matches_stock(model_of(), packed_batch(), setup, tolerance)


@pytest.mark.parametrize("arch", ["modernbert", "bert"])
def test_only_masked_positions_reach_the_output_layer(arch):
    model = model_of(arch)
    batch = packed_batch()
    seen = []
    objective = encoder_loss(model, Setup())
    head = model.head.act if arch == "modernbert" else model.get_output_embeddings()
    head.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0].numel() // 64))
    objective(batch)
    assert seen == [batch.targets]


@pytest.mark.parametrize("arch", ["modernbert", "bert"])
def test_a_micro_batch_with_no_mask_adds_nothing(arch):
    model = model_of(arch)
    batch = packed_batch()
    batch.labels[:] = NO_TARGET
    loss, gradient = gradients_of(model, encoder_loss(model, Setup())(batch))
    assert loss == 0 and not gradient.any()


def test_a_new_encoders_heads_start_on_their_neighbours():
    shape = Shape(arch="modernbert", layers=1, width=128, heads=4, mlp=80, context=128, vocab_size=300, parameters=0)
    model = new_model(new_config(shape, None, {}, ENCODER), tuned=True, seed=0, kind=ENCODER)
    model.set_attn_implementation("eager")
    ids = torch.randint(2, 300, (16, 64), generator=torch.Generator().manual_seed(0))
    weights = model(ids, output_attentions=True).attentions[0][:, :, 30].mean(0)
    assert (weights.argmax(1) - 30).tolist() == [-1, 1, -2, 2]
