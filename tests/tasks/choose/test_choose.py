import json
import random

import pytest
from support import ANIMALS, assert_card_runs, assert_close_runs, read_json, sentences, write_lines

import lmkiln

COMMAND = ["train", "choose", "train.jsonl", "--budget", "40steps", "--batch-tokens", "512", "--model.dropout", "0"]


def questions(count, seed=0):
    """The right choice is the animal, and the number of choices varies."""
    generator = random.Random(seed)
    for line in sentences(count, seed):
        right = generator.choice(ANIMALS)
        choices = [right, *generator.sample(["garden", "river", "hill"], generator.randint(1, 3))]
        generator.shuffle(choices)
        yield {"article": line, "question": "Who?", "options": choices, "answer": "ABCD"[choices.index(right)]}


@pytest.fixture(scope="session")
def chooser(made_once, encoder):
    def make(kiln):
        write_lines(kiln.folder / "train.jsonl", map(json.dumps, questions(200)))
        kiln.here(*COMMAND, "--base", encoder, "--out", "run")

    return made_once("chooser", make) / "run"


def test_it_learns_to_choose_and_is_a_stock_model(kiln, chooser):
    unseen = list(questions(30, seed=8))
    assert read_json(chooser / "summary.json")["valid_accuracy"] == lmkiln.evaluate(chooser, unseen)["accuracy"] == 1
    file = write_lines(kiln.folder / "new.jsonl", [json.dumps(row | {"answer": ""}) for row in unseen])
    found = kiln.here("predict", chooser, "--input", file).rows
    assert ["ABCD"[each["choice"]] for each in found] == [row["answer"] for row in unseen]
    assert assert_card_runs(kiln, chooser) in ("A dog", "A cat")


def test_a_killed_run_on_two_ranks_learns_the_same(kiln, chooser, encoder):
    write_lines(kiln.folder / "train.jsonl", map(json.dumps, questions(200)))
    fault = "at_step([17], lambda _: rank() == 1 and first_time() and kill())"
    kiln(*COMMAND, "--base", encoder, "--out", "run", "--processes", "2", "--checkpoint-every", "10steps", fault=fault)
    assert_close_runs(kiln.folder / "run", chooser, tolerance=0.02)


def test_other_tasks_point_here_and_a_wrong_answer_has_its_line(kiln):
    rows = list(questions(30))
    write_lines(kiln.folder / "train.jsonl", map(json.dumps, rows))
    assert "lmkiln train choose" in kiln.here("train", "classify", "train.jsonl", status=2).stderr
    rows[20]["answer"] = "G"
    write_lines(kiln.folder / "train.jsonl", map(json.dumps, rows))
    assert "line 21" in kiln.here(*COMMAND, status=2).stderr


def superglue_rows(name, line, is_true):
    if name == "MultiRC":
        answers = [{"text": "cat", "label": int(is_true)}, {"text": "hill", "label": 0}]
        return {"passage": {"text": line, "questions": [{"question": "Who?", "answers": answers}]}}
    entailment = {"premise": line, "hypothesis": "A cat.", "label": "entailment" if is_true else "neutral"}
    spans = {"span1_index": 2, "span1_text": "cat", "span2_index": 4, "span2_text": "the"}
    return {
        "BoolQ": {"question": "is it night", "passage": line, "label": is_true},
        "CB": entailment,
        "RTE": entailment,
        "COPA": {"premise": line, "question": "effect", "choice1": "Day.", "choice2": "Night.", "label": int(is_true)},
        "WiC": {"word": "the", "sentence1": line, "sentence2": "The end.", "label": is_true},
        "WSC": {"text": line, "target": spans, "label": is_true},
    }[name]


def test_the_superglue_suite_reads_the_original_files(tmp_path, encoder, monkeypatch):
    monkeypatch.setattr("lmkiln.api.evaluation.train", lambda *x, **y: lmkiln.train(*x, **y, launcher="inline"))
    names = ["BoolQ", "CB", "COPA", "MultiRC", "RTE", "WiC", "WSC"]
    for name in names:
        for seed, stem in enumerate(("train", "val")):
            rows = [superglue_rows(name, line, "night" in line) for line in sentences(24, seed)]
            write_lines(tmp_path / "data" / name / f"{stem}.jsonl", map(json.dumps, rows))
    settings = {"suite_data": tmp_path / "data", "budget": "2steps", "out": tmp_path / "runs"}
    tasks = lmkiln.evaluate(encoder, suite="superglue", **settings)["tasks"]
    assert {name: task["examples"] for name, task in tasks.items()} == {x.lower(): 24 for x in names} | {"multirc": 48}
