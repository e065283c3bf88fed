"""Scores of any scale are learnt, and the saved model gives them in the user's units."""

import pytest
from support import read_json, sentences, write_lines
from transformers import pipeline

import lmkiln
from lmkiln.data.preparing import records
from lmkiln.tasks.classify import batches as classify

SMALL = ["--model.layers", "1", "--model.width", "32", "--batch-tokens", "512", "--json"]
NIGHT = "7: The cat sees the dog at night."
DAY = "7: The cat sees the dog on the hill."


def write_scores(path, offset, scale):
    """A text of the night scores `offset + scale`, and any other about `offset`."""
    rows = [f"{text},{offset + scale * (('night' in text) + n % 3 / 16)}" for n, text in enumerate(sentences(200))]
    return write_lines(path, ["text,score", *rows])


@pytest.mark.parametrize(
    ("offset", "scale", "more"),
    [
        (2e5, 2e5, []),
        (0, 1e-6, []),
        (1e6, 4, ["--precision", "bf16"]),
        (-1e25, 1e25, []),
        (2e5, 2e5, ["--model.arch", "qwen3", "--budget", "120steps"]),  # It has no bias.
    ],
)
def test_scores_of_any_scale_are_learnt(kiln, offset, scale, more):
    write_scores(kiln.folder / "a.csv", offset, scale)
    summary = kiln.here("train", "classify", "a.csv", *SMALL, "--budget", "40steps", *more, "--out", "run").json
    assert summary["valid_loss"] < 0.1 and summary["valid_mse"] < (scale / 6) ** 2
    stock = pipeline("text-classification", model=str(kiln.folder / "run/model"))
    for found in (lmkiln.predict(kiln.folder / "run", [NIGHT, DAY]), [row["score"] for row in stock([NIGHT, DAY])]):
        assert found == pytest.approx([offset + scale, offset], abs=scale / 4, rel=0)


def test_a_base_models_output_layer_is_kept_only_for_scores_like_its_own(kiln):
    write_scores(kiln.folder / "prices.csv", 2e5, 2e5)
    write_scores(kiln.folder / "stars.csv", 1, 4)
    first = kiln.here("train", "classify", "prices.csv", *SMALL, "--budget", "30steps", "--out", "base").json
    further = ["--base", "base", "--budget", "1step", "--json"]
    again = kiln.here("train", "classify", "prices.csv", *further).json
    assert again["initial_valid_loss"] == pytest.approx(first["valid_loss"], rel=0.01)
    adapted = kiln.here("train", "classify", "stars.csv", *further, "--lora.rank", "2", "--budget", "30steps").json
    assert adapted["valid_loss"] < 0.1 and not adapted["rollbacks"]
    assert kiln.here("train", "classify", "stars.csv", *further).json["initial_valid_loss"] < 2


def test_the_units_of_a_sorted_table_come_from_all_of_it(kiln, monkeypatch):
    for module in (records, classify):
        monkeypatch.setattr(module, "MAX_CLASSES", 10)
    write_lines(kiln.folder / "a.csv", ["text,score", *(f"{text},{n}.5" for n, text in enumerate(sentences(200)))])
    kiln.use_own_cache()
    kiln.here("train", "classify", "a.csv", *SMALL, "--budget", "1step", "--out", "run")
    assert read_json(kiln.folder / "run/model/config.json")["score_deviation"] == pytest.approx(58, abs=4)


@pytest.mark.parametrize("value", ["1e200", "-1e39", "1e999", "inf"])
@pytest.mark.parametrize("valid", [False, True])
def test_an_impossible_score_is_refused_by_value_and_place(kiln, value, valid):
    write_scores(kiln.folder / "good.csv", 0, 1)
    write_lines(kiln.folder / "bad.csv", ["text,score", "one,0.5", f"two,{value}", "three,1.5"])
    data = ["good.csv", "--valid", "bad.csv"] if valid else ["good.csv", "bad.csv"]
    error = kiln.here("prepare", "classify", *data, status=2).stderr
    assert repr(value) in error and "bad.csv, line 3" in error


@pytest.mark.parametrize(
    ("offset", "scale", "more", "advice"),
    [(0, 1e-40, [], "Multiply"), (1e9, 1, [], "Subtract"), (1e6, 1, ["--model.arch", "qwen3"], "has no bias")],
)
def test_scores_that_the_model_could_not_give_are_refused(kiln, offset, scale, more, advice):
    write_scores(kiln.folder / "a.csv", offset, scale)
    assert advice in kiln.here("train", "classify", "a.csv", *SMALL, *more, "--budget", "1step", status=2).stderr
