"""llm.c's and nanoGPT's files, written here from a stock GPT-2 by their own layouts."""

import os

import numpy as np
import pytest
import torch
from support import train_here
from transformers import AutoModelForCausalLM, GPT2Config, GPT2LMHeadModel

import lmkiln

PARTS = ("ln_1", "attn.c_attn", "attn.c_proj", "ln_2", "mlp.c_fc", "mlp.c_proj")
IDS = torch.arange(5, 25)[None]


def gpt2(activation, biases=True):
    torch.manual_seed(0)
    model = GPT2LMHeadModel(
        GPT2Config(vocab_size=257, n_positions=32, n_embd=16, n_layer=2, n_head=2, activation_function=activation)
    )
    for name, parameter in model.named_parameters():
        parameter.data = (torch.randn_like(parameter) * 0.5 * (biases or "bias" not in name)).bfloat16().float()
    return model.eval(), {
        name: x.T if ".c_" in name and x.ndim == 2 else x for name, x in model.transformer.state_dict().items()
    }


def write_llmc(path, weights, version):
    order = [f"h.{n}.{part}.{kind}" for part in PARTS for kind in ("weight", "bias") for n in (0, 1)]
    tensors = [
        weights["wte.weight"],
        torch.zeros(127, 16),
        weights["wpe.weight"],
        *map(weights.get, [*order, "ln_f.weight", "ln_f.bias"]),
    ]
    flat = torch.cat([x.flatten() for x in tensors])
    body = flat if version == 3 else flat.bfloat16().view(torch.int16)
    path.write_bytes(
        np.array([20240326, version, 32, 257, 2, 2, 16, 384] + [0] * 248, "<i4").tobytes() + body.numpy().tobytes()
    )
    return path


@pytest.mark.parametrize("kind", [3, 5, "nanogpt"])
def test_training_starts_from_the_same_logits(tmp_path, text, kind):
    model, weights = gpt2("gelu", biases=False) if kind == "nanogpt" else gpt2("gelu_new")
    if kind == "nanogpt":
        kept = {f"_orig_mod.transformer.{name}": x for name, x in weights.items() if "bias" not in name}
        shape = {"n_layer": 2, "n_head": 2, "n_embd": 16, "block_size": 32, "vocab_size": 257, "bias": False}
        torch.save(
            {"model": kept, "model_args": shape, "best_val_loss": torch.tensor(1.0)}, file := tmp_path / "ckpt.pt"
        )
    else:
        file = write_llmc(tmp_path / "gpt2.bin", weights, kind)
    run = train_here(
        "causal", text, base=file, tokenizer="bytes", budget="1steps", optimizer={"lr": 1e-12}, out=tmp_path / "run"
    )
    torch.testing.assert_close(AutoModelForCausalLM.from_pretrained(run / "model")(IDS).logits, model(IDS).logits)
    card = (run / "model/README.md").read_text(encoding="utf-8")
    assert f"--base {file.name}" in card and str(tmp_path) not in card


class Trap:
    def __reduce__(self):
        return os.mkdir, ("sprung",)


def test_bad_files_are_refused_and_no_pickle_is_run(tmp_path, text, monkeypatch):
    monkeypatch.chdir(tmp_path)
    whole = write_llmc(tmp_path / "whole.bin", gpt2("gelu_new")[1], 3)
    (tmp_path / "cut.bin").write_bytes(whole.read_bytes()[:-8])
    torch.save({"model": Trap()}, "trap.pt")
    torch.save({"weights": torch.ones(1)}, "other.pt")
    problems = {
        whole: "--tokenizer",
        "cut.bin": "its header needs",
        "trap.pt": "could run code",
        "other.pt": "no 'model'",
        text: "neither",
    }
    for name, told in problems.items():
        with pytest.raises(lmkiln.InputError, match=told):
            train_here("causal", text, base=name, budget="1steps")
    assert not (tmp_path / "sprung").exists()
