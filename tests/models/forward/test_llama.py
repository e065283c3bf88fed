"""The pass for tuning Llama-like decoders gives the stock loss and gradients, whatever it leaves out."""

import copy
from functools import partial

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import transformers
from support import needs_compiler, needs_int16

from lmkiln.config.options import LoraOptions
from lmkiln.config.plan import Setup
from lmkiln.data.batching.batch import NO_TARGET
from lmkiln.models.forward import projections
from lmkiln.models.forward.llama import LlamaLoss, is_llama_like
from lmkiln.models.forward.shared_tokens import shared_tokens
from lmkiln.models.frozen import hold
from lmkiln.models.lora import add_adapters
from lmkiln.tasks.chat.packing import filled

INT16 = Setup(precision="int16", compiler="kernels")
LLAMA_3 = {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 16}
FAMILIES = [
    ("llama", {"tie_word_embeddings": True}),
    ("llama", {"attention_bias": True, "mlp_bias": True, "rope_parameters": {"rope_type": "llama3", **LLAMA_3}}),
    ("mistral", {"sliding_window": None, "head_dim": 16}),
    ("qwen2", {}),
    ("qwen3", {"head_dim": 64}),
]


def config_of(family="llama", **fields):
    sizes = {"hidden_size": 64, "intermediate_size": 80, "num_attention_heads": 2, "num_key_value_heads": 1}
    return transformers.AutoConfig.for_model(family, vocab_size=100, num_hidden_layers=3, **sizes, **fields)


def model_of(family="llama", adapters=None, **fields):
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(config_of(family, **fields))
    if adapters:
        add_adapters(model, adapters, [])
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.add_(0.1 * torch.randn_like(parameter))
    return model


def conversations():
    """Two rows of two. Three begin alike, two of those into their replies, and one goes on after its reply."""
    ids = np.random.default_rng(0).integers(1, 100, (4, 40))
    ids[1, :9] = ids[0, :9]
    ids[2, :25] = ids[0, :25]
    talks = [(ids[0], [20, 40]), (ids[1, :30], [12, 30]), (ids[2, :33], [20, 33]), (ids[3, :20], [3, 8, 10, 15])]
    return filled([(68, [0, 1]), (51, [2, 3])], iter([(each.tolist(), spans) for each, spans in talks]), 68)


def stock_loss(model, batch):
    total = 0
    for ids, labels, starts in zip(batch.input_ids, batch.labels, batch.starts, strict=True):
        for start in np.unique(starts):
            logits = model(torch.from_numpy(ids[starts == start])[None]).logits[0]
            total += F.cross_entropy(logits, torch.from_numpy(labels[starts == start]), reduction="sum")
    return total


def gradients(model, loss):
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    return torch.cat([each.flatten() for each in torch.autograd.grad(loss, trained)])


def assert_matches_stock(model, setup, tolerance=1e-4):
    batch = conversations()
    stock = copy.deepcopy(model).float()
    expected = stock_loss(stock, batch)
    objective = LlamaLoss(model.to(setup.device), setup).train()
    if setup.compiler == "torch.compile":
        objective.compile_layers()
    found = objective(batch)
    assert found.item() == pytest.approx(expected.item(), rel=tolerance)
    wanted = gradients(stock, expected)
    assert (gradients(model, found).cpu() - wanted).norm() < tolerance * wanted.norm()
    with torch.no_grad():
        assert objective.eval()(batch).item() == pytest.approx(expected.item(), rel=tolerance)


@pytest.mark.parametrize(("family", "fields"), FAMILIES)
@pytest.mark.parametrize("adapters", [None, LoraOptions(rank=3)], ids=["whole", "adapters"])
@pytest.mark.parametrize("compiler", ["eager", pytest.param("kernels", marks=needs_compiler)])
def test_each_family_gives_the_stock_loss_and_gradients(family, fields, adapters, compiler):
    model = model_of(family, adapters, **copy.deepcopy(fields))
    assert is_llama_like(model.config)
    assert_matches_stock(model, Setup(compiler=compiler))


@pytest.mark.parametrize(
    ("setup", "tolerance"),
    [
        (Setup(recompute_activations=True), 1e-4),
        (Setup(precision="bf16"), 0.06),
        pytest.param(Setup(compiler="torch.compile"), 1e-4, marks=pytest.mark.slow),
        pytest.param(INT16, 2e-3, marks=needs_int16),
        pytest.param(Setup(device="cuda", precision="bf16"), 0.06, marks=pytest.mark.gpu),
    ],
)
def test_some_adapters_over_weights_in_bf16_and_a_frozen_layer_agree(monkeypatch, setup, tolerance):
    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend="eager"))
    model = model_of("qwen2", LoraOptions(rank=3, targets=["q_proj", "v_proj", "down_proj"]))
    model.model.layers[0].requires_grad_(False)
    for name, parameter in model.named_parameters():
        parameter.data = parameter.data if "lora_" in name else parameter.data.bfloat16()
    assert_matches_stock(model, setup, tolerance)


@pytest.mark.parametrize("storage", ["bf16", "nf4"])
def test_compact_weights_give_what_the_stock_pass_makes_of_them(storage):
    if storage == "nf4":
        pytest.importorskip("bitsandbytes")
    model = model_of("qwen2", LoraOptions(rank=3))
    for parameter in model.parameters():
        if parameter.ndim == 2 and not parameter.requires_grad:
            parameter.data = parameter.data.bfloat16()
    hold(model, storage, torch.device("cpu"))
    found = gradients(model, LlamaLoss(model, Setup())(conversations()))
    expected = gradients(model, stock_loss(model, conversations()))
    assert (found - expected).norm() < 1e-4 * expected.norm()


def test_the_flash_kernel_keeps_conversations_apart(flash_calls):
    assert_matches_stock(model_of(adapters=LoraOptions(rank=3)), Setup(precision="fp16"), 0.01)
    assert len(flash_calls) == 2 * 3


@needs_int16
def test_the_numbers_are_the_same_without_room_for_converted_weights(monkeypatch):
    model = model_of(adapters=LoraOptions(rank=3))
    kept = gradients(model, LlamaLoss(model, INT16)(conversations()))
    monkeypatch.setattr(projections.machine, "memory_limit", lambda: 0)
    assert torch.equal(gradients(model, LlamaLoss(model, INT16)(conversations())), kept)


def test_shared_beginnings_are_computed_once_and_what_follows_the_last_target_never():
    assert len(shared_tokens(conversations()).computed) == 39 + (29 - 9) + (32 - 25) + 14


def test_rows_with_no_target_give_no_loss():
    model = model_of()
    batch = conversations()
    batch.labels[:] = NO_TARGET
    loss = LlamaLoss(model, Setup())(batch)
    assert loss == 0 and not gradients(model, loss).any()


@pytest.mark.parametrize(
    "config",
    [
        partial(config_of, "mistral", sliding_window=8),
        partial(config_of, "qwen2", use_sliding_window=True, max_window_layers=1),
        partial(config_of, hidden_act="gelu"),
        partial(config_of, attention_dropout=0.1),
        partial(config_of, rope_parameters={"rope_type": "yarn", "factor": 2.0}),
        partial(config_of, "gemma"),
    ],
)
def test_other_designs_are_left_to_the_stock_pass(config):
    assert not is_llama_like(config())
