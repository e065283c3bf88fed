"""A run with adapters saves them as peft does, and an adapter can be named wherever a model can."""

import shutil

import peft
import pytest
import torch
from safetensors.torch import load_file
from support import read_json, reviews, sentences, write_lines
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification, AutoTokenizer

import lmkiln
from lmkiln.devices.device import Device
from lmkiln.models import model_files
from lmkiln.util.files import write_json

ROWS = ["--data.length", "32", "--batch-tokens", "128", "--json"]
LORA = ["--lora.rank", "4", "--optimizer.lr", "0.02", *ROWS]
IDS = torch.arange(1, 20)[None]


@pytest.fixture(scope="session")
def base(made_once, reference):
    """Returns the folder of a model in bf16, as most are published."""

    def make(kiln):
        folder = shutil.copytree(reference / "model", kiln.folder / "base")
        AutoModelForCausalLM.from_pretrained(reference / "model", dtype=torch.bfloat16).save_pretrained(folder)
        write_lines(kiln.folder / "new.txt", [line.upper() for line in sentences(200)])
        write_lines(kiln.folder / "valid.txt", [line.upper() for line in sentences(20, seed=11)])

    return made_once("base in bf16", make) / "base"


def train(kiln, base, *options, start=None):
    data = [base.parent / "new.txt", "--valid", base.parent / "valid.txt"]
    return kiln.here("train", "causal", *data, "--base", start or base, *options).json


@pytest.fixture(scope="session")
def tuned(made_once, base):
    return made_once("tuned", lambda kiln: train(kiln, base, *LORA, "--budget", "12steps", "--out", "run")) / "run"


def loss_of(model, base):
    return lmkiln.evaluate(model, base.parent / "valid.txt", data={"length": 32})["loss"]


def logits_of(folder):
    return AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)(IDS).logits


def test_peft_loads_the_adapter_and_the_merged_model_keeps_the_bases_precision(tuned, base):
    adapted = peft.AutoPeftModelForCausalLM.from_pretrained(tuned / "model/adapter", dtype=torch.float32)
    expected = adapted(IDS).logits
    assert (logits_of(tuned / "model") - expected).norm() < 0.02 * (logits_of(base) - expected).norm()
    assert {x.dtype for x in load_file(tuned / "model/model.safetensors").values()} == {torch.bfloat16}
    assert read_json(tuned / "model/config.json")["dtype"] == "bfloat16"


def test_generate_and_evaluate_take_the_adapter(tuned, base):
    adapter = tuned / "model/adapter"
    assert loss_of(adapter, base) == pytest.approx(read_json(tuned / "summary.json")["valid_loss"], abs=1e-4)
    ours, plain = (lmkiln.generate(each, "7: THE", greedy=True, max_new_tokens=8) for each in (adapter, base))
    assert ours != plain


def test_a_model_that_is_too_large_for_fp32_is_still_used(tuned, base, monkeypatch):
    summary = read_json(tuned / "summary.json")
    for size, tolerance in ((3, 1e-4), (1, 0.2)):
        monkeypatch.setattr(Device, "memory", lambda _, size=size: size * summary["parameters"])
        error = abs(loss_of(tuned / "model/adapter", base) - summary["valid_loss"])
        assert tolerance / 1000 * (size == 1) <= error < tolerance


def test_an_adapter_as_base_goes_on_and_merging_can_be_left_out(kiln, tuned, base):
    more = [*LORA, "--lora.rank", "6", "--lora.alpha", "3", "--lora.no-merge", "--budget", "3steps", "--out", "run"]
    summary = train(kiln, base, *more, start=tuned / "model/adapter")
    assert summary["initial_valid_loss"] == pytest.approx(read_json(tuned / "summary.json")["valid_loss"], abs=1e-4)
    assert not list((kiln.folder / "run/model").glob("*.safetensors"))
    assert read_json(kiln.folder / "run/model/adapter/adapter_config.json")["base_model_name_or_path"] == str(base)
    assert loss_of(kiln.folder / "run", base) == pytest.approx(summary["valid_loss"], abs=1e-4)
    whole = train(kiln, base, *ROWS, "--budget", "1steps", "--out", "whole", start="run")
    assert whole["initial_valid_loss"] == pytest.approx(summary["valid_loss"], abs=1e-4)
    assert "lmkiln_adapter" not in read_json(kiln.folder / "whole/model/config.json")
    refused = kiln.here("train", "causal", base.parent / "new.txt", "--base", "run", *LORA, status=2)
    assert "Give --lora.rank 6 or more" in refused.stderr


def test_an_adapter_that_peft_saved_is_taken_or_refused_by_name(kiln, base):
    stock = AutoModelForCausalLM.from_pretrained(base, dtype=torch.float32)
    settings = peft.LoraConfig(r=4, target_modules=["v_proj", "up_proj"], use_rslora=True, init_lora_weights=False)
    model = peft.get_peft_model(stock, settings)
    model.save_pretrained(kiln.folder / "theirs")
    model.merge_and_unload().save_pretrained(shutil.copytree(base, kiln.folder / "merged"))
    expected = loss_of(kiln.folder / "merged", base)
    assert loss_of(kiln.folder / "theirs", base) == pytest.approx(expected, abs=1e-4)
    assert abs(loss_of(base, base) - expected) > 0.01

    file = kiln.folder / "theirs/adapter_config.json"
    settings = read_json(file)
    for change, message in [
        ({"use_dora": True}, "uses use_dora"),
        ({"base_model_name_or_path": "/gone/base"}, "no longer at /gone/base"),
    ]:
        write_json(file, settings | change)
        assert message in kiln.here("generate", "theirs", "--prompt", "The", status=2).stderr


def test_4_bits_train_resume_exactly_and_merge_into_the_unrounded_base(kiln, base, monkeypatch):
    monkeypatch.setattr(model_files, "_SHARD_BYTES", 1)
    options = [*LORA, "--lora.bits", "4", "--lora.targets", "v_proj", "--schedule.name", "constant"]
    options += ["--schedule.warmup", "0", "--checkpoint-every", "3steps", "--budget", "6steps", "--out", "run"]
    summary = train(kiln, base, *options)
    assert summary["valid_loss"] < summary["initial_valid_loss"] != pytest.approx(loss_of(base, base), abs=1e-3)
    merged = AutoModelForCausalLM.from_pretrained(kiln.folder / "run/model").state_dict()
    changed = {name for name, x in load_file(base / "model.safetensors").items() if not x.equal(merged[name])}
    assert changed == {"model.layers.0.self_attn.v_proj.weight"}
    assert len(list((kiln.folder / "run/model").glob("model-*-of-00002.safetensors"))) == 2

    monkeypatch.undo()
    first = load_file(kiln.folder / "run/model/adapter/adapter_model.safetensors")
    shutil.rmtree(max((kiln.folder / "run/checkpoints").glob("step-*")))
    (kiln.folder / "run/summary.json").unlink()
    assert "Resuming from step 3" in kiln.here("resume", "run").stderr
    again = load_file(kiln.folder / "run/model/adapter/adapter_model.safetensors")
    assert all(x.equal(again[name]) for name, x in first.items())


def test_a_classifiers_adapter_holds_its_head(kiln, base):
    write_lines(kiln.folder / "train.csv", reviews(60))
    kiln.here("train", "classify", "train.csv", "--base", base, *LORA, "--budget", "4steps", "--out", "run")
    adapter = kiln.folder / "run/model/adapter"
    ours = lmkiln.predict(adapter, ["The cat at night."], probabilities=True)[0]["probabilities"]
    tokenizer = AutoTokenizer.from_pretrained(adapter)
    stock = AutoModelForSequenceClassification.from_pretrained(
        base, dtype=torch.float32, pad_token_id=tokenizer.pad_token_id
    )
    adapted = peft.PeftModel.from_pretrained(stock, adapter)
    logits = adapted(**tokenizer("The cat at night.", return_tensors="pt")).logits
    assert list(ours.values()) == pytest.approx(logits.softmax(-1)[0].tolist(), abs=1e-4)


def test_tokens_that_a_task_adds_are_in_the_adapter(kiln, base, chatter):
    data = chatter.parent / "chats.jsonl"
    options = ["--base", base, "--lora.rank", "2", "--batch-tokens", "256", "--budget", "3steps"]
    summary = kiln.here("train", "chat", data, *options, "--lora.no-merge", "--out", "run", "--json").json
    assert lmkiln.evaluate(kiln.folder / "run", data)["loss"] == pytest.approx(summary["valid_loss"], abs=1e-3)


@pytest.mark.slow
def test_two_ranks_that_shard_the_base_train_the_same_adapter(kiln, tuned, base):
    data = [base.parent / "new.txt", "--valid", base.parent / "valid.txt", "--base", base]
    ranks = ["--processes", "2", "--parallel", "fsdp", "--device", "cpu"]
    kiln("train", "causal", *data, *LORA, *ranks, "--budget", "12steps", "--out", "run")
    assert read_json(kiln.folder / "run/plan.json")["setup"]["frozen"] == "bf16"
    change = logits_of(tuned / "model") - logits_of(base)
    assert (logits_of(kiln.folder / "run/model") - logits_of(tuned / "model")).norm() < 0.02 * change.norm()
