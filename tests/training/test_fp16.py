"""fp16 needs a loss scale, which is part of the run's state."""

import pytest
from support import TINY_OPTIONS, assert_same_run, metrics, read_json, train_here

import lmkiln
from lmkiln.models.forward.decoder import Qwen3Loss
from lmkiln.runs import loss_scale
from lmkiln.runs.loss_scale import LossScale
from lmkiln.training import step as stepping
from lmkiln.training.loop import Trainer
from lmkiln.util.errors import LmkilnError


def train(text, out, budget, precision="fp16", **options):
    return train_here(
        "causal", text, **TINY_OPTIONS, budget=budget, precision=precision, device="cpu", out=out, **options
    )


def test_the_gradients_of_a_huge_batch_do_not_underflow(text, tmp_path, monkeypatch):
    def norm(name, precision):
        return metrics(train(text, tmp_path / name, "1steps", precision, **{"model.arch": "llama"}))[0]["grad_norm"]

    def among_many(stepper, rows, step):
        stepper._targets = 2**24
        return gradients(stepper, rows, step)

    gradients = stepping.Stepper._gradients
    monkeypatch.setattr(stepping.Stepper, "_gradients", among_many)
    exact = norm("exact", "fp32")
    assert norm("scaled", "fp16") == pytest.approx(exact, rel=0.01)
    monkeypatch.setattr(stepping, "LossScale", lambda: None)
    assert norm("unscaled", "fp16") != pytest.approx(exact, rel=0.1)


def test_overflows_skip_no_batch_and_a_resumed_run_has_the_same_scale(text, tmp_path, monkeypatch):
    lower = LossScale.lower
    step = Trainer.step
    scales = []

    def dies_at_step_23(trainer):
        if trainer.state.step == 22:
            raise SystemExit
        return step(trainer)

    monkeypatch.setattr(loss_scale, "_STEPS_BEFORE_DOUBLING", 3)
    monkeypatch.setattr(LossScale, "lower", lambda scale: scales.append(scale.value) or lower(scale))
    whole = train(text, tmp_path / "whole", "40steps", checkpoint_every="10steps")
    assert len(scales) > 3 and not any("skipped" in row for row in metrics(whole))
    with monkeypatch.context() as patch, pytest.raises(SystemExit):
        patch.setattr(Trainer, "step", dies_at_step_23)
        train(text, tmp_path / "run", "40steps", checkpoint_every="10steps")
    lmkiln.resume(tmp_path / "run", launcher="inline")
    assert_same_run(tmp_path / "run", whole)
    saved = [
        read_json(run / "checkpoints/step-00000040/state.json")["state"]["loss_scale"]
        for run in (tmp_path / "run", whole)
    ]
    assert saved[0] == saved[1] and saved[0]["value"] > LossScale().value


def test_a_model_whose_values_overflow_is_told_to_use_another_precision(text, tmp_path, monkeypatch):
    loss = Qwen3Loss.loss

    def overflowing(objective, inputs):  # All but the small model that a device is checked with.
        return loss(objective, inputs) * (float("inf") if objective.model.config.hidden_size == 32 else 1)

    monkeypatch.setattr(Qwen3Loss, "loss", overflowing)
    with pytest.raises(LmkilnError, match="Use --precision bf16 or fp32"):
        train(text, tmp_path / "run", "5steps")
