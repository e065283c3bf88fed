import json
import random

import pytest
from support import CLASSIFY, assert_card_runs, assert_same_run, metrics, read_json, reviews, sentences, write_lines
from transformers import pipeline

import lmkiln


def test_it_learns_keeps_the_best_and_names_its_labels(kiln, classifier):
    summary = read_json(classifier / "summary.json")
    config = read_json(classifier / "model/config.json")
    assert summary["initial_valid_matthews"] > 0.9 and summary["valid_accuracy"] > 0.95
    assert summary["valid_matthews"] == max(row.get("valid_matthews", 0) for row in metrics(classifier))
    assert config["id2label"] == {"0": "day", "1": "night"}
    scores = lmkiln.evaluate(classifier, write_lines(kiln.folder / "test.csv", reviews(100, seed=9)))
    assert scores["examples"] == 100 and min(scores["accuracy"], scores["f1"], scores["matthews"]) > 0.9
    assert_card_runs(kiln, classifier)


def test_predict_answers_line_by_line_as_the_stock_pipeline_does(kiln, classifier):
    texts = ["1: The cat sees the owl at night.", "", "22: The dog likes the fox on the hill."]
    assert (
        kiln.here("predict", classifier, "--input", write_lines(kiln.folder / "in.txt", texts)).stdout
        == "night\n\nday\n"
    )
    table = write_lines(kiln.folder / "in.csv", ["id,text", *(f"1,{text}" for text in texts)])
    output = kiln.folder / "out"
    lmkiln.predict(classifier, input=table, output=output, probabilities=True)
    first, empty, last = output.read_text(encoding="utf-8").splitlines()
    stock = pipeline("text-classification", model=str(classifier / "model"))
    for line, (expected,) in zip((first, last), map(stock, texts[::2]), strict=True):
        found = json.loads(line)
        assert not empty and found["probabilities"][found["label"]] == pytest.approx(expected["score"], abs=1e-4)


@pytest.mark.slow
def test_a_killed_run_ends_on_the_same_weights(kiln, encoder, classifier):
    fault = "at_step([37], lambda _: first_time() and kill())"
    kiln("train", "classify", classifier.parent / "train.csv", "--base", encoder, *CLASSIFY, fault=fault)
    assert_same_run(kiln.folder / "run", classifier)


def test_pairs_with_large_scores_from_a_decoder(kiln, reference):
    first = sentences(400)
    second = sentences(400, seed=1)
    rows = [
        {"a": a, "b": b, "price": 5000 + 900 * ("night" in b) + random.Random(a).random()}
        for a, b in zip(first, second, strict=True)
    ]
    write_lines(kiln.folder / "pairs.jsonl", map(json.dumps, rows))
    columns = ["--data.column", "a", "--data.column", "b", "--data.label", "price"]
    summary = kiln.here(
        "train",
        "classify",
        "pairs.jsonl",
        *columns,
        "--base",
        reference,
        "--budget",
        "150steps",
        "--out",
        "run",
        "--json",
    ).json
    assert summary["valid_pearson"] > 0.99 and summary["valid_mse"] < 50**2 and not summary["skipped_steps"]
    (score,) = lmkiln.predict(kiln.folder / "run", [(first[0], second[0])])
    stock = pipeline("text-classification", model=str(kiln.folder / "run/model"))(
        {"text": first[0], "text_pair": second[0]}
    )
    assert score == pytest.approx(stock["score"], rel=1e-4) == pytest.approx(rows[0]["price"], abs=50)
    with pytest.raises(lmkiln.InputError, match="this model takes a pair"):
        lmkiln.predict(kiln.folder / "run", "only one")


def test_from_random_weights_each_example_comes_once_an_epoch(kiln):
    write_lines(kiln.folder / "train.csv", reviews(200))
    summary = kiln.here("train", "classify", "train.csv", "--budget", "2epochs", "--out", "run", "--json").json
    rows = [tuple(row["input_ids"][: sum(row["attention_mask"])]) for row in lmkiln.batches(kiln.folder / "run")]
    kept = summary["ledger"]["kept"]
    assert len(rows) == 2 * kept and len(set(rows[:kept])) == kept and set(rows[:kept]) == set(rows[kept:])


def test_the_glue_suite_prints_one_table_with_the_average(kiln, encoder):
    for name, seed in (("train", 0), ("dev", 1)):
        lines = [(text, int("night" in text)) for text in sentences(60, seed)]
        write_lines(kiln.folder / f"glue/CoLA/{name}.tsv", [f"gj04\t{label}\t\t{text}" for text, label in lines])
        pairs = [f"{text}\t{text}\t{label * 2.5 + len(text) / 100}" for text, label in lines]
        write_lines(kiln.folder / f"glue/STS-B/{name}.tsv", ["sentence1\tsentence2\tscore", *pairs])
    table = kiln.here("evaluate", encoder, "--suite", "glue", "--suite-data", "glue", "--budget", "30steps").stdout
    scores = {line.split()[0]: float(line.split()[1]) for line in table.splitlines()[1:]}
    assert list(scores) == ["cola", "sts-b", "average"] and scores["average"] > 30
    assert scores["average"] == pytest.approx((scores["cola"] + scores["sts-b"]) / 2, abs=0.11)
    refusal = kiln.refusal("evaluate", encoder, "--suite", "glue", "--suite-data", ".")
    assert "no folder named for a task of the suite: CoLA" in refusal
