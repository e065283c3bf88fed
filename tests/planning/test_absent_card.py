"""A dry run plans for a card that is not here, from a base's config alone."""

import shutil

import pytest
from transformers import Qwen2Config

from lmkiln.devices.device import Device
from lmkiln.planning import memory_estimate, storage


@pytest.fixture(scope="session")
def seven_billion(made_once, reference):
    """Returns a folder with Qwen2.5-7B's shape, and no weights."""

    def make(kiln):
        shape = {"hidden_size": 3584, "intermediate_size": 18944, "num_hidden_layers": 28, "vocab_size": 152064}
        Qwen2Config(**shape, num_attention_heads=28, num_key_value_heads=4, dtype="bfloat16").save_pretrained(
            kiln.folder
        )
        for file in (reference / "model").glob("tokenizer*"):
            shutil.copy(file, kiln.folder)

    return made_once("7B", make)


@pytest.fixture
def dry_run(kiln, text, seven_billion):
    def run(cards, *options, status=0):
        base = ["--base", seven_billion, "--data.length", "2048", "--budget", "1h"]
        return kiln.here("train", "causal", text, *base, "--dry-run", "--plan-for", cards, *options, status=status)

    return run


@pytest.mark.parametrize(
    ("cards", "frozen", "precision", "parallel", "gigabytes"),
    [
        ("24GB", "bf16", "bf16", "ddp", (15.3, 22.5)),
        ("T4", "nf4", "fp16", "ddp", (5.9, 14.6)),
        ("4xT4", "bf16", "fp16", "fsdp", (3.9, 14.6)),
    ],
)
def test_7b_with_adapters_is_planned_onto_small_cards(dry_run, cards, frozen, precision, parallel, gigabytes):
    ran = dry_run(cards, "--lora.rank", "16", "--json")
    setup = ran.json["plan"]["setup"]
    assert (setup["frozen"], setup["precision"], setup["parallel"]) == (frozen, precision, parallel)
    assert gigabytes[0] < setup["memory"] / 1e9 < gigabytes[1]
    assert ("rounded to 4 bits" in ran.stderr) == (frozen == "nf4")


def test_what_does_not_fit_is_refused_with_advice_that_suits_a_base(dry_run):
    assert "--lora.rank 16" in dry_run("24GB", status=2).stderr
    assert "--lora.bits 4" in dry_run("T4", "--lora.rank", "16", "--lora.bits", "16", status=2).stderr
    assert "such as 24GB" in dry_run("abacus", status=2).stderr


def test_a_real_run_takes_4_bits_when_nothing_else_fits(kiln, text, reference, monkeypatch):
    def least_bytes(plan, device):
        return memory_estimate.least_bytes(plan, device) if plan.setup.frozen == "nf4" else 2 * Device("cpu").memory()

    monkeypatch.setattr(storage, "least_bytes", least_bytes)
    ran = kiln.here("train", "causal", text, "--base", reference, "--lora.rank", "2", "--budget", "2steps", "--dry-run")
    assert "frozen in nf4" in ran.stderr and "rounded to 4 bits" in ran.stderr
