"""A time budget that is more than the data can use."""

import json
import shutil

import pytest
from support import TINY, assert_same_run, metrics, read_json, reviews, sentences, write_lines

from lmkiln.runs.checkpoints import Checkpoints
from lmkiln.util.events import Reporter

SMALL = [*TINY, "--no-compile", "--precision", "fp32", "--device", "cpu", "--json"]
COMMAND = ["train", "causal", "small.txt", *SMALL, "--out", "run"]


def passes(run):
    return max(Checkpoints(run / "checkpoints", Reporter()).whole(), key=lambda each: each.state.step).state.epochs


@pytest.fixture(scope="module")
def limited(made_once):
    def make(kiln):
        write_lines(kiln.folder / "small.txt", sentences(70))
        (kiln.folder / "told").write_text(kiln.here(*COMMAND, "--budget", "100h").stderr, encoding="utf-8")

    return made_once("limited", make)


def test_the_run_ends_early_fully_annealed_and_the_plan_says_so(limited):
    rates = [row["lr"] for row in metrics(limited / "run")]
    assert passes(limited / "run") == pytest.approx(20, abs=0.5) and rates[-1] < 0.03 * max(rates)
    assert rates[len(rates) // 3] == max(rates) and rates == sorted(rates, reverse=True)
    told = (limited / "told").read_text(encoding="utf-8")
    assert "will end early, after 20 passes. For a better model, add data" in told and "--budget 40epochs" in told
    assert "The budget of 100h was more than this data could use" in told


def test_such_a_run_resumes_exactly(kiln, limited):
    shutil.copy(limited / "small.txt", kiln.folder)
    fault = """
        @around("lmkiln.training.loop:Trainer._checkpoint")
        def _(original, trainer):
            original(trainer)
            if trainer.state.step == 40 and first_time():
                kill()
    """
    assert "Resuming" in kiln(*COMMAND, "--budget", "100h", "--checkpoint-every", "40steps", fault=fault).stderr
    assert_same_run(kiln.folder / "run", limited / "run")


def test_more_time_adds_nothing_and_epochs_are_never_cut(kiln, limited):
    run = shutil.copytree(limited / "run", kiln.folder / "run")
    before = read_json(run / "summary.json")
    after = kiln.here("resume", "run", "--budget", "200h", "--json").json
    assert (after["steps"], after["valid_loss"]) == (before["steps"], before["valid_loss"])
    kiln.here("resume", "run", "--budget", "25epochs")
    assert passes(run) == pytest.approx(25)


def test_a_run_that_is_given_more_time_warms_up_again_and_anneals_at_the_limit(kiln):
    write_lines(kiln.folder / "small.txt", sentences(70))
    first = kiln.here(*COMMAND, "--budget", "3epochs").json["steps"]
    kiln.here("resume", "run", "--budget", "100h")
    rates = [row["lr"] for row in metrics(kiln.folder / "run")]
    assert passes(kiln.folder / "run") == pytest.approx(20, abs=0.5)
    assert max(rates[first:]) > 2 * rates[first - 1] and rates[-1] < 0.03 * max(rates)


def test_a_plan_from_before_the_limit_has_none(kiln, limited):
    run = shutil.copytree(limited / "run", kiln.folder / "run")
    plan = read_json(run / "plan.json")
    before = read_json(run / "summary.json")
    del plan["pass_limit"]
    (run / "plan.json").write_text(json.dumps(plan), encoding="utf-8")
    after = kiln.here("resume", "run", "--budget", f"{before['train_seconds'] + 1:.1f}s", "--json", status=0).json
    assert after["steps"] > before["steps"]


def test_the_limit_counts_examples_where_a_row_is_one(kiln):
    write_lines(kiln.folder / "train.csv", reviews(150))
    summary = kiln.here("train", "classify", "train.csv", *SMALL, "--budget", "100h", "--out", "run").json
    assert sum(row["blocks"] for row in metrics(kiln.folder / "run")) == 20 * summary["ledger"]["kept"]
