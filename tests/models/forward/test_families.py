"""Every kind of decoder gives the stock loss, as a base and under adapters, whether or not it can pack documents."""

import copy
import shutil

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from families import VOCABULARY, small_model
from support import read_json
from transformers import AutoModelForCausalLM

from lmkiln.config.options import LoraOptions, ModelOptions
from lmkiln.config.plan import Setup
from lmkiln.data.batching.blocks import cut_rows
from lmkiln.models import frozen
from lmkiln.models.configs import base_config, shape_of
from lmkiln.models.forward.decoder import decoder_loss
from lmkiln.models.forward.stock_decoder import unpacked
from lmkiln.models.frozen_base import FrozenBase
from lmkiln.tasks.kinds import DECODER, config_of_kind

MULTIMODAL = ["qwen3_5", "qwen3_5_moe", "gemma3", "gemma4", "llama4", "mistral3"]
EXPERTS = ["mixtral", "qwen3_moe", "deepseek_v3", "gpt_oss", "olmoe", "granitemoe", "glm4_moe"]
HYBRIDS = ["lfm2", "qwen3_next", "jamba", "falcon_h1", "granitemoehybrid", "nemotron_h", "mamba", "mamba2"]
OLDER = ["bloom", "opt", "gpt_neox", "falcon"]
QUICK = ("mixtral", "lfm2", "gemma3")


def cases(families):
    return [each if each in QUICK else pytest.param(each, marks=pytest.mark.slow) for each in families]


def batch_of_documents():
    """Some are longer than the models' windows of 8 tokens."""
    blocks = np.random.default_rng(0).integers(1, VOCABULARY - 1, (2, 25))
    blocks[0, [5, 7]] = blocks[1, 12] = 0
    return cut_rows(list(blocks), 24, 0, 0)


def stock_loss(model, batch):
    total = 0
    for ids, labels, starts in zip(batch.input_ids, batch.labels, batch.starts, strict=True):
        for start in np.unique(starts):
            logits = model(input_ids=torch.from_numpy(ids[starts == start])[None], use_cache=False).logits[0]
            total += F.cross_entropy(logits, torch.from_numpy(labels[starts == start]), reduction="sum")
    return total


def gradients(model, loss):
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    return torch.cat([each.flatten() for each in torch.autograd.grad(loss, trained, materialize_grads=True)])


def assert_trains_as_stock(family, folder):
    """The whole model, as transformers made and saved it, is the reference for the loss."""
    stock = small_model(family)
    for parameter in stock.parameters():
        parameter.data = parameter.data.bfloat16().float()
    stock.save_pretrained(folder)
    place = str(folder)
    config = base_config(config_of_kind(place, DECODER), place, DECODER, ModelOptions())
    assert 0 < shape_of(config, DECODER).parameters <= stock.num_parameters()
    base = FrozenBase(place, config, DECODER)
    batch = batch_of_documents()
    with torch.no_grad():
        expected = stock_loss(stock, batch).item()

    model, _ = base.load("fp32")
    loss = decoder_loss(model, Setup()).train()(batch)
    assert loss.item() == pytest.approx(expected, rel=1e-4)
    wanted = gradients(model, stock_loss(model, batch))
    assert (gradients(model, loss) - wanted).norm() < 1e-3 * wanted.norm()

    adapted = base.with_adapters("bf16", LoraOptions(rank=2))
    wide = copy.deepcopy(adapted).float()
    frozen.hold(adapted, "bf16", torch.device("cpu"))
    loss = decoder_loss(adapted, Setup(recompute_activations=True)).train()(batch)
    assert loss.item() == pytest.approx(expected, rel=2e-3)  # Gemma scales its embeddings in bf16.
    wanted = gradients(wide, stock_loss(wide, batch))
    assert wanted.norm() > 0 and (gradients(adapted, loss) - wanted).norm() < 0.05 * wanted.norm()


@pytest.mark.parametrize("family", cases([*MULTIMODAL, *EXPERTS, *HYBRIDS, *OLDER]))
def test_a_family_gives_the_stock_loss_and_gradients(family, tmp_path):
    assert_trains_as_stock(family, tmp_path)


def test_unpacking_keeps_every_token_with_little_padding():
    lengths = [40, *[2] * 12, 30, 34]
    starts = np.repeat([0, *range(40, 64, 2), 0, 30], lengths).reshape(2, 64)
    groups, order = unpacked(starts)
    assert np.concatenate([group.ravel() for group in groups])[order].tolist() == list(range(128))
    assert sum(group.size for group in groups) <= 1.25 * starts.size
    assert [group.shape for group in unpacked(starts, in_one_group=True)[0]] == [(15, 40)]


@pytest.mark.slow
@pytest.mark.parametrize("family", ["qwen3_5", "gemma3", "gemma4", "llama4", "mistral3", "mixtral", "mamba"])
@torch.no_grad()
def test_stock_libraries_load_what_is_trained_on_it(kiln, family, reference, text):
    import peft

    whole = small_model(family)
    whole.bfloat16().save_pretrained(kiln.folder / "base")
    for file in (reference / "model").glob("tokenizer*"):
        shutil.copy(file, kiln.folder / "base")
    options = ["--lora.rank", "2", "--optimizer.lr", "0.01", "--data.length", "32", "--batch-tokens", "64"]
    with torch.enable_grad():
        ran = kiln.here("train", "causal", text, "--base", "base", *options, "--budget", "6steps", "--out", "run")
    assert ("only its text part" in ran.stderr) == (family in MULTIMODAL)
    summary = read_json(kiln.folder / "run/summary.json")
    assert summary["valid_loss"] < summary["initial_valid_loss"]
    maker = type(whole) if family == "mistral3" else AutoModelForCausalLM
    ids = torch.arange(1, 9)[None]
    base = maker.from_pretrained(kiln.folder / "base", dtype=torch.float32)
    before = base(input_ids=ids).logits
    adapted = peft.PeftModel.from_pretrained(base, kiln.folder / "run/model/adapter")(input_ids=ids).logits
    merged = AutoModelForCausalLM.from_pretrained(kiln.folder / "run/model", dtype=torch.float32)(input_ids=ids).logits
    assert (merged - adapted).norm() < 0.1 * (before - adapted).norm()
    assert kiln.here("generate", "run/model/adapter", "--prompt", "The", "--max-new-tokens", "2").stdout
