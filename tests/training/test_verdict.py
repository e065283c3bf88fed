"""A run that did harm says so, and ruined weights never become a model."""

import shutil
import signal

import pytest
from safetensors.torch import load_file, save_file
from support import TINY, read_json, reviews, sentences, weights, write_lines

from lmkiln.training.loop import Trainer
from lmkiln.training.validation import Validator

RUN = [*TINY, "--out", "run", "--json"]


def test_a_sound_run_has_no_verdict(reference, encoder, classifier):
    for run in (reference, encoder, classifier):
        summary = read_json(run / "summary.json")
        assert (summary["diverged"], summary["worse_than_start"]) == (False, False)


@pytest.mark.parametrize(
    "data",
    [
        ["causal", "a.txt"],
        ["masked", "a.txt"],
        ["classify", "a.csv"],
        ["seq2seq", "--source", "a.txt", "--target", "b.txt"],
    ],
    ids=lambda data: data[0],
)
def test_a_new_model_that_diverges_says_so(kiln, data):
    write_lines(kiln.folder / "a.txt", sentences(100))
    write_lines(kiln.folder / "b.txt", sentences(100, seed=1))
    write_lines(kiln.folder / "a.csv", reviews(100))
    ran = kiln.here("train", *data, *RUN, "--budget", "1step", "--optimizer.lr", "100")
    assert "has diverged" in ran.stderr and "worse than the one that the run began with" in ran.stderr
    assert ran.json["diverged"] and ran.json["worse_than_start"]


def test_a_base_model_that_gets_worse_without_diverging_says_that(kiln, reference, text):
    write_lines(kiln.folder / "other.txt", [f"{n}: zzz qqq zzz qqq" for n in range(200)])
    options = ["--base", reference, "--valid", text, "--budget", "10steps", "--out", "run", "--json"]
    ran = kiln.here("train", "causal", "other.txt", "--data.length", "32", "--batch-tokens", "128", *options)
    assert "ended worse than it began" in ran.stderr and "diverged" not in ran.stderr
    assert ran.json["worse_than_start"] and not ran.json["diverged"]


def test_when_a_base_model_diverges_and_is_itself_the_best_that_is_said(kiln, classifier):
    options = ["--base", classifier, "--budget", "1step", "--optimizer.lr", "1e30", "--out", "run", "--json"]
    ran = kiln.here("train", "classify", classifier.parent / "train.csv", *options)
    assert "has diverged" in ran.stderr and "No step improved" in ran.stderr
    assert ran.json["best_step"] == 0 and ran.json["valid_accuracy"] == ran.json["initial_valid_accuracy"]
    assert ran.json["valid_loss"] <= ran.json["initial_valid_loss"]  # Calibration may lower it.


@pytest.mark.parametrize("passes_the_quick_check", [False, True])
def test_weights_with_no_finite_loss_are_not_published(kiln, text, monkeypatch, passes_the_quick_check):
    if passes_the_quick_check:
        monkeypatch.setattr(Validator, "gives_numbers", lambda _: True)
    ran = kiln.here("train", "causal", text, *RUN, "--budget", "1step", "--optimizer.lr", "1e30", status=1)
    assert "has diverged" in ran.stderr and not (kiln.folder / "run/model").exists()


@pytest.mark.parametrize("is_stopped", [False, True])
def test_an_earlier_model_outlives_an_extension_that_ruins_the_weights(kiln, text, monkeypatch, is_stopped):
    kiln.here("train", "causal", text, *RUN, "--budget", "2steps")
    before = weights(kiln.folder / "run")
    step = Trainer.step

    def ruining_step(trainer):
        row = step(trainer)
        trainer.stepper.model.get_input_embeddings().weight.data[200] = float("nan")  # A byte that the text lacks.
        if is_stopped:
            signal.raise_signal(signal.SIGINT)
        return row

    monkeypatch.setattr(Trainer, "step", ruining_step)
    kiln.here("resume", "run", "--budget", "9steps" if is_stopped else "3steps", status=130 if is_stopped else 1)
    assert weights(kiln.folder / "run") == before


@pytest.mark.parametrize("factor", [float("nan"), 1e30])
def test_using_a_ruined_model_is_refused_in_one_line(kiln, reference, classifier, text, factor):
    for name, run in (("decoder", reference), ("classifier", classifier)):
        file = shutil.copytree(run / "model", kiln.folder / name) / "model.safetensors"
        save_file({key: tensor * factor for key, tensor in load_file(file).items()}, file, {"format": "pt"})
    for command in (
        ["generate", "decoder", "--prompt", "a"],
        ["evaluate", "decoder", text],
        ["predict", "classifier", "--text", "a"],
    ):
        assert "has diverged" in kiln.here(*command, status=2).stderr.splitlines()[-1]
