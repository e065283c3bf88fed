"""Each recipe in examples/ takes a step at a reduced size, with the settings that it is written for."""

import math

import pytest
from support import ROOT

SMALL = ["--model.layers", "2", "--model.width", "48", "--budget", "100steps", "--dry-run", "--json"]
# The parameters of OpenAI's four models, with 50,257 tokens.
LADDER = {
    "gpt2-124m.toml": 124_439_808,
    "gpt2-350m.toml": 354_823_168,
    "gpt2-774m.toml": 774_030_080,
    "gpt2-1558m.toml": 1_557_611_200,
}


def dry_run(kiln, recipe, task, *arguments):
    result = kiln.here("train", "--config", ROOT / "examples" / recipe, task, *arguments, *SMALL).json
    # An untrained model finds every token about equally likely.
    assert result["loss"] == pytest.approx(math.log(result["plan"]["model"]["vocab_size"]), abs=0.3)
    return result["plan"]


def test_every_recipe_is_tested_here():
    assert {path.name for path in (ROOT / "examples").glob("*.toml")} == {"bert-in-a-day.toml", *LADDER}


def test_the_gpt2_recipe_has_the_settings_of_llm_c(kiln, text):
    plan = dry_run(kiln, "gpt2-124m.toml", "causal", text, "--batch-tokens", "1024", "--tokenizer", "bytes")
    model = {"arch": "gpt2", "heads": 12, "context": 1024, "dropout": 0}
    optimizer = {"name": "adamw", "matrix_lr": 6e-4, "betas": [0.9, 0.95], "weight_decay": 0.1, "clip": 1}
    assert {name: plan["model"][name] for name in model} == model
    assert {name: plan["optimizer"][name] for name in optimizer} == optimizer
    assert plan["schedule"] == {"name": "cosine", "warmup": "700steps", "flat": 0}


@pytest.mark.parametrize("recipe", LADDER)
def test_each_size_of_gpt2_is_planned_onto_one_h100(kiln, text, recipe):
    options = ["--tokenizer", "bytes", "--dry-run", "--plan-for", "H100", "--json"]
    plan = kiln.here("train", "--config", ROOT / "examples" / recipe, "causal", text, *options).json["plan"]
    model = plan["model"]
    assert model["parameters"] + (50_257 - model["vocab_size"]) * model["width"] == LADDER[recipe]
    assert 16 * model["parameters"] < plan["setup"]["memory"] < 80e9
    assert plan["setup"]["precision"] == "bf16" and not plan["setup"]["recompute_activations"]


def test_the_bert_recipe_masks_a_quarter_of_short_rows_in_a_growing_batch(kiln, text):
    reduced = ["--batch-ramp", "128", "1024", "--clean.max-tokens-per-character", "1"]
    plan = dry_run(kiln, "bert-in-a-day.toml", "masked", text, *reduced)
    assert plan["model"]["arch"] == "modernbert"
    assert plan["model"]["output_share"] == 0.25
    assert {stage["length"] for stage in plan["stages"]} == {128}
    assert [plan["stages"][end]["tokens"] for end in (0, -1)] == [128, 1024]
