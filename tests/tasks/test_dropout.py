"""Dropout that the plan shows is applied, whichever forward pass the run takes."""

import json
import shutil

import pytest
from support import TINY, assert_same_run, read_json, reviews, sentences, write_lines

from lmkiln.training.loop import Trainer

OWN_LOSS = """
import lmkiln

class Own(lmkiln.Task):
    def rows(self, blocks, keys, length):
        return lmkiln.Batch.of([block[:-1] for block in blocks], [block[1:] for block in blocks])

    def loss(self, model, batch):
        return super().loss(model, batch)
"""
PAIRS = ["seq2seq", "--source", "a.txt", "--target", "b.txt"]
LORA = ["--lora.rank", "2", "--base"]
RUNS = {
    "qwen3": ["causal", "a.txt", *TINY],
    "llama": ["causal", "a.txt", *TINY, "--model.arch", "llama"],
    "modernbert": ["masked", "a.txt", *TINY],
    "mbart": [*PAIRS, *TINY],
    "qwen3, adapters": ["causal", "a.txt", *LORA, "reference"],
    "modernbert, as a base": ["masked", "a.txt", "--base", "encoder"],
    "modernbert, adapters": ["masked", "a.txt", *LORA, "encoder"],
    "classifier, adapters": ["classify", "a.csv", *LORA, "reference", "--optimizer.lr", "0.001"],
    "own loss": ["own.py:Own", "a.txt", *TINY],
    "own loss, a base": ["own.py:Own", "a.txt", "--base", "reference"],
}


@pytest.fixture
def files(kiln):
    write_lines(kiln.folder / "a.txt", sentences(100))
    write_lines(kiln.folder / "b.txt", sentences(100, seed=1))
    write_lines(kiln.folder / "a.csv", reviews(100))
    write_lines(kiln.folder / "own.py", [OWN_LOSS])


@pytest.mark.parametrize("name", RUNS)
def test_the_same_rows_give_other_losses_under_other_draws(kiln, files, request, monkeypatch, name):
    arguments = [request.getfixturevalue(word) if word in ("reference", "encoder") else word for word in RUNS[name]]
    losses = []
    finish = Trainer.finish

    def measuring_finish(trainer):
        rows = trainer.task.batches.batch(trainer.plan, *trainer.state.guard.last_good)
        losses.extend(trainer.stepper.gradients(rows, step).loss for step in (1, 1, 2))
        return finish(trainer)

    monkeypatch.setattr(Trainer, "finish", measuring_finish)
    kiln.here("train", *arguments, "--model.dropout", "0.3", "--budget", "3steps", "--out", "run")
    assert read_json(kiln.folder / "run/plan.json")["model"]["dropout"] == 0.3
    assert losses[0] == losses[1] != losses[2]


def test_dropout_that_has_no_field_is_refused_if_given_and_otherwise_not_shown(kiln, files):
    arguments = ["train", *RUNS["llama"], "--model.set", "attention_dropout=0.0", "--dry-run", "--json"]
    assert "can't be applied" in kiln.here(*arguments, "--model.dropout", "0.1", status=2).stderr
    assert kiln.here(*arguments, "--budget", "50epochs").json["plan"]["model"]["dropout"] == 0


def test_a_run_of_format_1_with_adapters_goes_on_without_the_dropout_that_it_never_had(kiln, files, reference):
    command = ["train", "causal", "a.txt", *LORA, reference, "--budget", "2steps", "--model.dropout", "0.3"]
    kiln.here(*command, "--out", "old")
    plan = read_json(kiln.folder / "old/plan.json")
    shutil.copytree(kiln.folder / "old", kiln.folder / "without")
    write_lines(kiln.folder / "without/plan.json", [json.dumps(plan | {"model": plan["model"] | {"dropout": 0}})])
    del plan["model"]["has_dropout_with_adapters"]
    write_lines(kiln.folder / "old/plan.json", [json.dumps(plan)])
    for run in ("old", "without"):
        kiln.here("resume", run, "--budget", "4steps")
    assert_same_run(kiln.folder / "old", kiln.folder / "without")
