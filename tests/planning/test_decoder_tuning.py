"""A published decoder is tuned in small steps, at rates in proportion to its weights."""

import json

import pytest
import torch
import transformers
from support import ROOT, metrics, read_json, sentences, train_here

from lmkiln.models.weight_size import weight_size


def saved_base(folder, size):
    tokenizer = transformers.AutoTokenizer.from_pretrained(ROOT / "tests/stored/version-1/chat/base/model")
    sizes = {"hidden_size": 256, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4}
    config = transformers.LlamaConfig(vocab_size=384, max_position_embeddings=128, initializer_range=size, **sizes)
    torch.manual_seed(0)
    transformers.LlamaForCausalLM(config).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


def tuned(tmp_path, size, **options):
    rows = ({"prompt": f"What of {line[:3]}?", "response": line[3:]} for line in sentences(300))
    (tmp_path / "chats.jsonl").write_text("\n".join(map(json.dumps, rows)), encoding="utf-8")
    base = saved_base(tmp_path / f"base-{size}", size)
    out = tmp_path / f"run-{size}"
    return train_here("chat", tmp_path / "chats.jsonl", base=base, out=out, budget="6steps", device="cpu", **options)


@pytest.mark.parametrize(("options", "name", "batch"), [({"lora": {"rank": 4}}, "muon", 256), ({}, "adamw", 512)])
def test_rates_follow_the_weights(tmp_path, options, name, batch):
    runs = [tuned(tmp_path, size, **options) for size in (0.02, 0.1)]
    small, large = (read_json(run / "plan.json") for run in runs)
    assert large["optimizer"]["matrix_lr"] == pytest.approx(5 * small["optimizer"]["matrix_lr"], rel=0.05)
    assert (large["optimizer"]["name"], large["stages"][0]["tokens"]) == (name, batch)
    assert large["model"]["has_tuning_pass"]
    for run in runs:
        assert metrics(run)[-1]["valid_loss"] < read_json(run / "summary.json")["initial_valid_loss"]


def test_a_rate_that_is_given_is_still_adamws(tmp_path):
    run = tuned(tmp_path, 0.1, lora={"rank": 4}, optimizer={"matrix_lr": 1e-3})
    rates = read_json(run / "plan.json")["optimizer"]
    assert (rates["name"], rates["matrix_lr"]) == ("adamw", 1e-3)


def test_weights_that_cannot_be_read_have_no_size(tmp_path):
    assert weight_size(tmp_path) is None
    (tmp_path / "model.safetensors").write_bytes(b"not weights")
    assert weight_size(tmp_path) is None
