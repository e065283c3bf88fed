import pytest
from support import ROOT

SMALL = ["--model.layers", "2", "--model.width", "48", "--budget", "100steps", "--dry-run", "--json"]
REDUCED = {
    "bert-in-a-day.toml": ["--batch-ramp", "128", "1024", "--clean.max-tokens-per-character", "1"],
    "gpt2-124m.toml": ["--batch-tokens", "1024", "--tokenizer", "bytes"],
}


@pytest.mark.parametrize("recipe", sorted((ROOT / "examples").glob("*.toml")), ids=lambda path: path.name)
def test_a_recipe_takes_a_step_at_reduced_size(kiln, text, recipe):
    task, arch = ("masked", "modernbert") if "bert" in recipe.name else ("causal", "gpt2")
    result = kiln.here("train", "--config", recipe, task, text, *SMALL, *REDUCED[recipe.name]).json
    assert result["plan"]["model"]["arch"] == arch and 0 < result["loss"] < 8
