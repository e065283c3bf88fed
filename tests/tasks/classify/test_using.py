"""What people do with a trained classifier: read its errors, label a table, and train it further."""

import csv
import json
import re
import shutil

import numpy as np
import pytest
from safetensors.torch import load_file
from support import read_json, reviews, sentences, write_lines
from tokenizers import Tokenizer, processors
from transformers import AutoTokenizer

import lmkiln
from lmkiln.tasks.classify.calibration import calibrate_classes, calibrate_labels, softmax

TINY = ["--tokenizer", "bytes", "--model.layers", "1", "--model.width", "32", "--model.heads", "1"]
MARKED_UP = "<b>[red]The Cat</b> sees the owl at night."


def rows_of(file):
    with file.open(encoding="utf-8", newline="") as lines:
        return list(csv.reader(lines))


@pytest.fixture
def published_classifier(classifier, tmp_path):
    """Returns a classifier whose classes are named, as others' are, in capitals and not in sorted order."""
    folder = shutil.copytree(classifier / "model", tmp_path / "published")
    config = read_json(folder / "config.json") | {
        "id2label": {"0": "SUN", "1": "MOON"},
        "label2id": {"SUN": 0, "MOON": 1},
    }
    (folder / "config.json").write_text(json.dumps(config), encoding="utf-8")
    return folder


def test_evaluate_shows_each_class_the_confusions_and_the_errors_as_they_were_written(kiln, classifier):
    write_lines(kiln.folder / "test.csv", [*reviews(20, seed=9), f"{MARKED_UP},day", "no label here,NA"])
    classes, confusions, errors = kiln.here("evaluate", classifier, "test.csv", "--json").json["sections"]
    nights = sum("night" in text for text in sentences(20, seed=9))
    assert classes["rows"][1] == pytest.approx(["night", nights / (nights + 1), 1, nights / (nights + 0.5), nights])
    assert confusions["rows"] == [["day", "night", 1]] and errors["rows"][0][:3] == [MARKED_UP, "day", "night"]
    shown = kiln.here("evaluate", classifier, "test.csv")
    assert "<b>[red]The Cat</b>" in shown.stdout and "Precision" in shown.stdout and "1 unlabelled" in shown.stderr


def test_a_run_is_calibrated_when_it_is_saved_and_reports_its_errors(kiln, classifier):
    flipped = [f"{text},{'day' if 'night' in text else 'night'}" for text in sentences(8, seed=50)]
    write_lines(kiln.folder / "valid.csv", [*reviews(40, seed=19), *flipped, f"{MARKED_UP},day"])
    data = [classifier.parent / "train.csv", "--valid", "valid.csv", "--base", classifier]
    summary = kiln.here("train", "classify", *data, "--budget", "1step", "--out", "run", "--json").json
    run = kiln.folder / "run"
    assert summary["valid_loss"] < 0.8 * summary["initial_valid_loss"]
    assert lmkiln.evaluate(run, kiln.folder / "valid.csv")["loss"] == pytest.approx(summary["valid_loss"], rel=1e-3)
    lmkiln.predict(run, input=kiln.folder / "valid.csv", output=kiln.folder / "out.csv")
    confidences = [float(row[-1]) for row in rows_of(kiln.folder / "out.csv")[1:]]
    assert np.mean(confidences) == pytest.approx(summary["valid_accuracy"], abs=0.05)
    kept = load_file(max(run.glob("checkpoints/step-*")) / "best.safetensors")["classifier.weight"]
    assert load_file(run / "model/model.safetensors")["classifier.weight"].norm() < 0.8 * kept.norm()
    page = (run / "report.html").read_text(encoding="utf-8")
    assert "Commonest confusions" in page and "&lt;b&gt;[red]The Cat" in page and "<b>[red]" not in page


@pytest.mark.parametrize("scale", [0.05, 1, 4])
def test_the_temperature_undoes_a_wrong_scale(scale):
    choices = np.random.default_rng(0)
    logits = 2 * choices.normal(size=(4000, 5))
    right = (choices.random((4000, 1)) > softmax(logits).cumsum(1)).sum(1)
    assert calibrate_classes(scale * logits, right).scale * scale == pytest.approx(1, abs=0.06)


def test_a_common_label_gets_its_own_threshold_and_an_unseen_one_the_shared():
    right = np.zeros((2000, 3))
    right[:1000, :2] = 1
    logits = 4 * right + [-7, -4, -9]
    assert calibrate_labels(logits, right, can_shift=True).cuts == pytest.approx([-5, -2, -3.5], abs=0.05)


def test_predict_writes_the_table_back_with_no_formula(kiln, classifier):
    night = "The cat sees the owl at night."
    table = [
        ["", "text", "label", "=note"],
        ["-7", night, "?", "=1+1"],
        ["8", "", "x", '"a",\nb'],
        ["9", f"@{night}", "", "+A1"],
    ]
    with (kiln.folder / "in.csv").open("w", encoding="utf-8", newline="") as file:
        csv.writer(file).writerows(table)
    kiln.here("predict", classifier, "--input", "in.csv", "--output", "out.csv", "--probabilities")
    header, first, empty, last = rows_of(kiln.folder / "out.csv")
    assert header == [
        "",
        "text",
        "label",
        "'=note",
        "predicted_label",
        "confidence",
        "probability_day",
        "probability_night",
    ]
    assert first[:5] == ["-7", night, "?", "'=1+1", "night"] and first[5] == first[7]
    assert empty == [*table[2], "", "", "", ""] and last[:4] == ["9", f"'@{night}", "", "'+A1"]


def test_a_table_from_json_has_every_field(classifier, tmp_path):
    rows = [{"text": "at night"}] * 200 + [{"text": "at night", "late": {"a": [1]}}]
    lmkiln.predict(
        classifier, input=write_lines(tmp_path / "in.jsonl", map(json.dumps, rows)), output=tmp_path / "o.csv"
    )
    table = rows_of(tmp_path / "o.csv")
    assert len(table) == 202 and table[0] == ["text", "late", "label", "confidence"] and table[-1][1] == '{"a": [1]}'


@pytest.mark.parametrize(("day", "night"), [("sun", "Moon"), ("0", "1.0")])
def test_a_models_own_labels_are_known_by_id_and_in_any_case(kiln, published_classifier, day, night):
    rows = [f"{text},{night if 'night' in text else day}" for text in sentences(60, seed=9)]
    data = write_lines(kiln.folder / "more.csv", ["text,label", *rows])
    assert lmkiln.evaluate(published_classifier, data)["accuracy"] > 0.9
    done = kiln.here(
        "train", "classify", data, "--base", published_classifier, "--budget", "1step", "--out", "run", "--json"
    )
    assert done.json["initial_valid_accuracy"] > 0.9 and f"{day} is SUN" in done.stderr
    assert read_json(kiln.folder / "run/model/config.json")["id2label"] == {"0": "SUN", "1": "MOON"}


def test_each_class_keeps_a_row_and_the_plan_counts_them(kiln):
    write_lines(kiln.folder / "a.csv", ["text,label", *(f"text {n},c{min(n, 50)}" for n in range(150)), "lost,NULL"])
    done = kiln.here("train", "classify", "a.csv", *TINY, "--budget", "1epochs", "--out", "run", "--json")
    ledger = done.json["ledger"]
    assert len({row["labels"] for row in lmkiln.batches(kiln.folder / "run")}) == 51
    assert ledger["held_out"] and ledger["dropped"] == {"unlabelled": 1} and "51 classes, one a text" in done.stderr


def test_a_run_of_the_first_release_goes_on_with_its_own_labels(kiln):
    write_lines(kiln.folder / "a.csv", ["text,label", "one,0", "two,1", "three,NA"])
    kiln.here("train", "classify", "a.csv", *TINY, "--data.unlabelled", "", "--budget", "1step", "--out", "run")
    run = kiln.folder / "run"
    identity = read_json(run / "data.json")
    del identity["version"]
    (run / "data.json").write_text(json.dumps(identity), encoding="utf-8")
    options = (run / "run.toml").read_text(encoding="utf-8")
    assert "unlabelled = [" in options
    (run / "run.toml").write_text(re.sub(r"unlabelled = \[[^]]*]", "", options), encoding="utf-8")
    kiln.here("resume", "run", "--budget", "2steps")
    assert list(read_json(run / "model/config.json")["id2label"].values()) == ["0", "NA", "1"]


def test_a_pair_gets_a_separator_that_stock_transformers_uses_too(kiln, reference):
    folder = shutil.copytree(reference / "model", kiln.folder / "base")
    backend = Tokenizer.from_file(str(folder / "tokenizer.json"))
    backend.post_processor = processors.ByteLevel()  # As GPT-2's, it adds nothing.
    backend.save(str(folder / "tokenizer.json"))
    write_lines(kiln.folder / "a.csv", ["sentence1,sentence2,label", "The cat,sees,0", "The dog,hears,1"])
    kiln.here("train", "classify", "a.csv", "--base", folder, "--budget", "1epochs", "--out", "run")
    stock = AutoTokenizer.from_pretrained(kiln.folder / "run/model")
    ids = stock("The cat", "sees")["input_ids"]
    assert ids == [*stock.encode("The cat"), stock.eos_token_id, *stock.encode("sees")]
    assert ids in [row["input_ids"][: sum(row["attention_mask"])] for row in lmkiln.batches(kiln.folder / "run")]
