"""A multi-label classifier, from its training to stock transformers' use of it."""

import csv
import json

import numpy as np
import pytest
from sklearn.metrics import f1_score, precision_recall_fscore_support
from support import assert_card_runs, read_json, sentences, write_lines
from transformers import pipeline

import lmkiln
from lmkiln.data.batching.batch import Batch
from lmkiln.data.batching.fixed_shapes import padded_to

WORDS = ["cat", "night", "owl", "sees"]
TEXTS = sentences(80, seed=9)
RIGHT = np.array([[word in text for word in WORDS] for text in TEXTS])


def tagged(texts):
    return [json.dumps({"text": text, "labels": [word for word in WORDS if word in text]}) for text in texts]


def train(kiln, base, budget, *more):
    write_lines(kiln.folder / "train.jsonl", tagged(sentences(300)))
    write_lines(kiln.folder / "valid.jsonl", tagged(TEXTS))
    data = ["train.jsonl", "--valid", "valid.jsonl"]
    return kiln.here("train", "classify", *data, "--base", base, "--budget", budget, *more, "--out", "run")


def stock_probabilities(run):
    rows = pipeline("text-classification", model=str(run / "model"))(TEXTS, top_k=None, batch_size=80)
    return np.array([[{each["label"]: each["score"] for each in row}[word] for word in WORDS] for row in rows])


@pytest.fixture(scope="session")
def tagger(made_once, encoder):
    return made_once("multi-label", lambda kiln: train(kiln, encoder, "25steps")) / "run"


def test_stock_transformers_gives_the_scores_of_the_summary_at_a_threshold_of_a_half(tagger):
    summary = read_json(tagger / "summary.json")
    probabilities = stock_probabilities(tagger)
    given = probabilities > 0.5
    assert read_json(tagger / "plan.json")["model"]["labels"] == "4 classes, multi-label"
    assert summary["valid_macro_f1"] == pytest.approx(f1_score(RIGHT, given, average="macro"))
    assert summary["valid_micro_f1"] == pytest.approx(f1_score(RIGHT, given, average="micro"))
    assert summary["valid_macro_f1"] > 0.7
    loss = -np.log(np.where(RIGHT, probabilities, 1 - probabilities)).sum(1).mean()
    assert summary["valid_loss"] == pytest.approx(loss, rel=1e-3)
    table = np.array([row[1:] for row in summary["sections"][0]["rows"]])
    assert pytest.approx(np.array(precision_recall_fscore_support(RIGHT, given))) == table.T
    assert lmkiln.predict(tagger, TEXTS) == [[word for word, x in zip(WORDS, row, strict=True) if x] for row in given]


def test_evaluate_gives_the_same_for_a_column_for_each_label(tagger, tmp_path):
    rows = [",".join([text, *map(str, row[::-1] * 1)]) for text, row in zip(TEXTS, RIGHT, strict=True)]
    scores = lmkiln.evaluate(tagger, write_lines(tmp_path / "a.csv", [",".join(["text", *WORDS[::-1]]), *rows]))
    summary = read_json(tagger / "summary.json")
    for name in ("loss", "macro_f1", "micro_f1", "exact_match", "examples"):
        assert scores[name] == pytest.approx(summary[f"valid_{name}"], rel=1e-4)


def test_predictions_are_json_lists_or_one_cell_of_a_table(kiln, tagger):
    texts = write_lines(kiln.folder / "texts.txt", TEXTS[:8])
    lists = kiln.here("predict", tagger, "--input", texts).rows
    kiln.here("predict", tagger, "--input", texts, "--output", "out.tsv")
    with (kiln.folder / "out.tsv").open(encoding="utf-8", newline="") as file:
        rows = list(csv.DictReader(file, delimiter="\t"))
    assert [(row["text"], row["label"]) for row in rows] == list(zip(TEXTS, map(",".join, lists), strict=False))
    assert max(map(len, lists)) > 1


def test_a_decoder_which_has_no_bias_keeps_its_thresholds_in_the_config(kiln, reference):
    train(kiln, reference, "6steps")
    run = kiln.folder / "run"
    thresholds = read_json(run / "model/config.json")["label_thresholds"]
    given = stock_probabilities(run) > [thresholds[word] for word in WORDS]
    expected = pytest.approx(f1_score(RIGHT, given, average="macro"))
    assert read_json(run / "summary.json")["valid_macro_f1"] == expected
    assert lmkiln.evaluate(run, kiln.folder / "valid.jsonl")["macro_f1"] == expected


def test_padding_rows_add_nothing_to_the_loss():
    import torch

    from lmkiln.tasks.classify.loss import summed_loss

    ids = np.ones((2, 3), np.int64)
    batch = Batch(ids, np.eye(2, 9, dtype=np.float32), 0 * ids, is_multi_label=True)
    padded = padded_to(batch, 4, 8, 8, 0)
    assert batch.rows(slice(1)).targets == 1
    assert summed_loss(torch.zeros(4, 9), torch.from_numpy(padded.labels)) == pytest.approx(18 * np.log(2))


@pytest.mark.slow
def test_the_card_shows_how_to_get_the_labels(kiln, tagger):
    assert assert_card_runs(kiln, tagger).startswith("[")


@pytest.mark.slow
def test_two_sharded_ranks_save_the_model_that_they_scored(kiln, encoder, tagger):
    data = [tagger.parent / "train.jsonl", "--valid", tagger.parent / "valid.jsonl", "--base", encoder]
    ranks = ["--processes", "2", "--parallel", "fsdp"]
    summary = kiln("train", "classify", *data, *ranks, "--budget", "8steps", "--out", "run", "--json").json
    scores = lmkiln.evaluate(kiln.folder / "run", tagger.parent / "valid.jsonl")
    assert (scores["loss"], scores["macro_f1"]) == pytest.approx(
        (summary["valid_loss"], summary["valid_macro_f1"]), 1e-3
    )
