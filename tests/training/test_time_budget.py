"""How a time budget is spent, on a clock that only steps and validations move."""

from types import SimpleNamespace

import pytest
from support import read_json, train_here, write_pairs

from lmkiln.training import startup
from lmkiln.training.step import Stepper
from lmkiln.training.validation import Validator
from lmkiln.util.clock import AwakeClock


@pytest.mark.parametrize(("guess", "first", "growth"), [(4.25, 1.9, 1.0), (0.9, 0.5, 1.25), (1.0, 4.0, 1.1)])
def test_a_translation_budget_is_used_nearly_whole_and_never_overrun(tmp_path, monkeypatch, guess, first, growth):
    """The dry step guesses what a validation takes. In truth it takes `first`, and each later one a little more."""
    clock = SimpleNamespace(seconds=0.0, validation=first)
    gradients = Stepper.gradients
    take_dry_steps = startup.take_dry_steps

    def timed_gradients(stepper, batch, step, *rest):
        clock.seconds += 0.9 if step else 0
        return gradients(stepper, batch, step, *rest)

    def timed_measure(validator, length):
        clock.seconds += clock.validation
        clock.validation *= growth
        return {"loss": 1 / clock.seconds}

    def guessing_dry_steps(*arguments):
        take_dry_steps(*arguments)
        return guess

    monkeypatch.setattr(AwakeClock, "now", lambda _: clock.seconds)
    monkeypatch.setattr(Stepper, "gradients", timed_gradients)
    monkeypatch.setattr(Validator, "measure", timed_measure)
    monkeypatch.setattr(startup, "take_dry_steps", guessing_dry_steps)
    files = write_pairs(tmp_path, "train", 600)
    options = {"model": {"layers": 1, "width": 32}, "batch_tokens": 128, "precision": "fp32", "compile": False}
    run = train_here("seq2seq", source=files["en"], target=files["de"], budget="45s", out=tmp_path / "run", **options)
    assert 0.95 * 45 <= read_json(run / "summary.json")["train_seconds"] <= 45


def test_a_conversation_that_is_too_long_for_the_time_left_is_passed_over(tmp_path, monkeypatch):
    clock = SimpleNamespace(seconds=0.0)
    gradients = Stepper.gradients

    def timed_gradients(stepper, batch, step, *rest):
        clock.seconds += (batch.tokens / 64) ** 1.1 if step else 0
        return gradients(stepper, batch, step, *rest)

    monkeypatch.setattr(AwakeClock, "now", lambda _: clock.seconds)
    monkeypatch.setattr(Stepper, "gradients", timed_gradients)
    rows = [{"prompt": f"Say {number}", "response": "ab " * (300 if number % 8 == 5 else 16)} for number in range(200)]
    options = {"model": {"layers": 1, "width": 32}, "batch_tokens": 64, "precision": "fp32", "compile": False}
    settings = {"tokenizer": "bytes", "data": {"shuffle": False}, "valid": rows[:2], "out": tmp_path / "run"}
    run = train_here("chat", rows[2:], budget="20s", **settings, **options)
    assert 18 <= read_json(run / "summary.json")["train_seconds"] <= 20
