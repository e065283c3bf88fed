"""Our loss is the stock model's own, by every path."""

import copy
from functools import partial

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from support import assert_same_gradients, gradients_of, needs_compiler, needs_int16

from lmkiln.config.options import LoraOptions
from lmkiln.config.plan import Setup, Shape
from lmkiln.data.batching.batch import NO_TARGET
from lmkiln.data.batching.blocks import cut_rows
from lmkiln.models.builder import new_model
from lmkiln.models.configs import new_config
from lmkiln.models.forward import output_loss
from lmkiln.models.forward.decoder import StockLoss, decoder_loss
from lmkiln.models.kernels.reference import TorchKernels
from lmkiln.models.lora import add_adapters
from lmkiln.tasks.kinds import DECODER


def model_of(arch="qwen3", heads=2, **fields):
    shape = Shape(arch=arch, layers=2, width=64, heads=heads, mlp=80, context=128, vocab_size=300, parameters=0)
    model = new_model(new_config(shape, None, fields, DECODER), tuned=False, seed=0, kind=DECODER)
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.add_(0.1 * torch.randn_like(parameter))
    return model


def packed_batch(length=77, rows=5):
    blocks = np.random.default_rng(length).integers(1, 300, (rows, length + 1))
    blocks[0, [length // 4, length // 2]] = blocks[1, length - 1] = 0
    blocks[-1, length - 3 :] = NO_TARGET
    return cut_rows(list(blocks), length, 0, 0)


def stock(model, batch):
    """Each document on its own, through the model's ordinary forward pass."""
    model = copy.deepcopy(model)
    total = 0
    for ids, labels, starts in zip(batch.input_ids, batch.labels, batch.starts, strict=True):
        for start in np.unique(starts):
            logits = model(torch.from_numpy(ids[starts == start])[None]).logits[0]
            total += F.cross_entropy(logits, torch.from_numpy(labels[starts == start]), reduction="sum")
    return gradients_of(model, total)


def assert_matches_stock(model, batch, setup, tolerance=1e-4):
    expected = stock(model, batch)
    objective = decoder_loss(model.to(setup.device), setup).train()
    if setup.compiler == "torch.compile":
        objective.compile_layers()
    assert_same_gradients(gradients_of(model, objective(batch)), expected, tolerance)


@pytest.mark.parametrize(
    ("arch", "fields"),
    [
        ("qwen3", {}),
        ("qwen3", {"num_key_value_heads": 1, "tie_word_embeddings": True}),
        ("qwen3", {"attention_bias": True}),
        ("llama", {}),
        ("gpt2", {}),
        ("gemma2", {"final_logit_softcapping": 2.0}),
        ("granite", {"logits_scaling": 3.0}),
        ("cohere", {}),
        ("phi", {}),
    ],
)
@pytest.mark.parametrize("recompute", [False, True])
def test_packed_rows_give_the_stock_loss_and_gradients(arch, fields, recompute):
    assert_matches_stock(model_of(arch, **fields), packed_batch(), Setup(recompute_activations=recompute))


def test_adapters_have_the_dropout_that_peft_gives_them():
    model = model_of()
    add_adapters(model, LoraOptions(rank=2, dropout=0.3), [])
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            if "lora_B" in name:
                parameter.normal_()
    losses = []
    for objective in (decoder_loss(model, Setup()), StockLoss(model, Setup())):
        torch.manual_seed(0)
        losses.append(objective.train()(packed_batch()).item())
    assert losses[0] == pytest.approx(losses[1], rel=1e-5)


@needs_compiler
@pytest.mark.parametrize("length", [5, 32, 77, 128])
@pytest.mark.parametrize("fields", [{}, {"num_key_value_heads": 1}, {"heads": 1}, {"heads": 4}])
def test_the_fused_kernels_agree(length, fields):
    assert_matches_stock(model_of(**fields), packed_batch(length), Setup(compiler="kernels"))


@pytest.mark.parametrize("compiler", ["eager", pytest.param("kernels", marks=needs_compiler)])
def test_bf16_agrees_roughly(compiler):
    assert_matches_stock(model_of(), packed_batch(), Setup(precision="bf16", compiler=compiler), tolerance=0.05)


@needs_int16
@pytest.mark.parametrize(("arch", "recompute"), [("qwen3", False), ("llama", True), ("gpt2", False), ("phi", False)])
def test_int16_agrees_closely_in_training_and_is_not_used_in_evaluation(arch, recompute):
    model = model_of(arch)
    batch = packed_batch()
    exact = decoder_loss(copy.deepcopy(model), Setup(compiler="kernels"))
    setup = Setup(precision="int16", compiler="kernels", recompute_activations=recompute)
    assert_matches_stock(model, batch, setup, tolerance=2e-3)
    with torch.no_grad():
        assert decoder_loss(model, setup)(batch) == exact(batch)


@pytest.mark.gpu
@pytest.mark.parametrize("arch", ["qwen3", "llama"])
@pytest.mark.parametrize("compiler", ["eager", "torch.compile"])
@pytest.mark.parametrize(("precision", "tolerance"), [("fp32", 1e-3), ("bf16", 0.05), ("fp16", 0.01)])
def test_cuda_agrees(arch, compiler, precision, tolerance):
    torch.compiler.reset()
    setup = Setup(device="cuda", precision=precision, compiler=compiler)
    assert_matches_stock(model_of(arch, num_key_value_heads=1), packed_batch(), setup, tolerance)


@pytest.mark.parametrize("arch", ["qwen3", "llama", "gpt2"])
def test_the_flash_kernel_keeps_documents_apart(flash_calls, arch):
    fields = {} if arch == "gpt2" else {"num_key_value_heads": 1}
    assert_matches_stock(model_of(arch, **fields), packed_batch(), Setup(precision="fp16"), 0.01)
    assert len(flash_calls) == 2


def test_a_sliding_window_is_left_to_the_stock_attention(flash_calls):
    assert_matches_stock(model_of("mistral", sliding_window=8), packed_batch(), Setup(precision="fp16"), 0.01)
    assert not flash_calls


@pytest.mark.parametrize("compiler", ["eager", "torch.compile"])
def test_an_output_layer_that_is_padded_for_a_gpu_gives_the_same_loss(monkeypatch, compiler):
    padding_rows = output_loss.padding_rows
    entropy = TorchKernels.cross_entropy
    widths = []

    def noting_the_width(kernels, logits, *rest):
        widths.append(logits.shape[1])
        return entropy(kernels, logits, *rest)

    monkeypatch.setattr(output_loss, "padding_rows", lambda size, _: padding_rows(size, torch.device("cuda")))
    monkeypatch.setattr(TorchKernels, "cross_entropy", noting_the_width)
    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend="eager"))
    assert_matches_stock(model_of(tie_word_embeddings=True), packed_batch(), Setup(compiler=compiler))
    assert widths == [320]


@pytest.mark.parametrize("compiler", ["eager", pytest.param("kernels", marks=needs_compiler)])
def test_altering_one_document_leaves_the_next_ones_loss_alone(compiler):
    objective = decoder_loss(model_of(), Setup(compiler=compiler))
    batch = packed_batch()
    first = batch.starts[0] == 0
    batch.labels[0, first] = NO_TARGET
    before = objective(batch).item()
    batch.input_ids[0, first] = 7
    assert objective(batch).item() == pytest.approx(before, rel=1e-7)
    batch.input_ids[0, -3] += 1
    assert objective(batch).item() != pytest.approx(before, rel=1e-6)
