"""The update is the one that was meant."""

import numpy as np
import pytest
import torch
from support import TINY, metrics, read_json, sentences, write_lines

import lmkiln
from lmkiln.config.loader import build
from lmkiln.config.plan import Setup
from lmkiln.data.batching.batch import NO_TARGET, Batch
from lmkiln.data.batching.blocks import random_batch
from lmkiln.devices.device import Device
from lmkiln.models.builder import new_model
from lmkiln.models.configs import new_config
from lmkiln.models.forward.decoder import decoder_loss
from lmkiln.planning.planner import Planner
from lmkiln.tasks import AllOptions
from lmkiln.tasks.kinds import DECODER
from lmkiln.training.optimizer import orthogonalise
from lmkiln.training.step import Stepper
from lmkiln.util.events import Reporter


def gradients(batch, micro_batch_tokens):
    options = build(AllOptions, {"task": "causal", "budget": "10steps", "model.width": 32, "data.length": 16})
    plan = Planner(options, 10**6, 300, lambda shape: shape).plan(Setup(micro_batch_tokens=micro_batch_tokens), None)
    model = new_model(new_config(plan.model, None, {}, DECODER), tuned=False, seed=0, kind=DECODER)
    loss, _, _ = Stepper(decoder_loss(model, plan.setup), plan, Device("cpu"), 0, Reporter()).gradients(batch, 1)
    return loss, torch.cat([parameter.grad.flatten() for parameter in model.parameters()])


def test_accumulation_changes_nothing_even_with_a_row_that_has_no_target():
    batch = random_batch(8, 16, 300)
    for row in range(8):
        batch.labels[row, 2 * row :] = NO_TARGET
    whole = gradients(batch, 128)
    without_empty_row = Batch(batch.input_ids[1:], batch.labels[1:], batch.starts[1:])
    for loss, gradient in (gradients(batch, 16), gradients(without_empty_row, 48)):
        assert loss == pytest.approx(whole[0], rel=1e-6)
        torch.testing.assert_close(gradient, whole[1])


@pytest.mark.parametrize("shape", [(3, 48, 16), (3, 16, 48)])
@pytest.mark.parametrize("rounds", [3, 5])
def test_muon_keeps_singular_vectors_and_evens_out_singular_values(shape, rounds):
    matrices = torch.randn(shape, generator=torch.Generator().manual_seed(0))
    left, _, right = torch.linalg.svd(matrices, full_matrices=False)
    middle = left.mT @ orthogonalise(matrices, "fp32", rounds) @ right.mT
    values = middle.diagonal(dim1=1, dim2=2)
    assert values.min() > 0.6 and values.max() < 1.25
    assert (middle - values.diag_embed()).abs().max() < 1e-3


@pytest.mark.parametrize("rounds", [3, 5])
@pytest.mark.parametrize("precision", ["fp32", "bf16", "fp16"])
def test_muon_stays_bounded_for_gradients_of_rank_one_or_zero(precision, rounds):
    torch.manual_seed(0)
    matrices = torch.randn(40, 32, 1) * torch.randn(40, 1, 24) * (torch.arange(40.0) ** 3)[:, None, None]
    assert torch.linalg.matrix_norm(orthogonalise(matrices, precision, rounds), 2).max() < 1.3


@pytest.mark.parametrize("optimizer", [[], ["--optimizer.lr", "1e-2"]])
def test_a_cyclic_sequence_is_learnt_with_one_shift(kiln, optimizer):
    write_lines(kiln.folder / "cycle.txt", ["abcdefg" * 3000])
    options = [*TINY, "--tokenizer", "bytes", "--budget", "80steps", "--out", "run", *optimizer]
    assert ("selects plain AdamW" in kiln.here("train", "causal", "cycle.txt", *options).stderr) == bool(optimizer)
    assert read_json(kiln.folder / "run/plan.json")["optimizer"]["name"] == ("adamw" if optimizer else "muon")
    assert lmkiln.generate(kiln.folder / "run", "cde", greedy=True, max_new_tokens=8) == "cdefgabcdef"


def test_a_budget_that_starting_uses_up_gives_one_real_step_and_says_so(kiln, text):
    told = kiln.here("train", "causal", text, *TINY, "--budget", "0.001s", "--out", "run").stderr
    (row,) = metrics(kiln.folder / "run")
    assert row["lr"] > 0 and "left time for fewer than 10 steps" in told


def test_a_time_budget_is_kept_and_the_rate_decays_within_it(kiln):
    text = write_lines(kiln.folder / "text.txt", sentences(20_000))  # Enough for the time to end the run.
    summary = kiln.here("train", "causal", text, "--budget", "14s", "--out", "run", "--json").json
    rates = [row["lr"] for row in metrics(kiln.folder / "run")]
    assert abs(summary["train_seconds"] - 14) <= 3 and rates[-1] < 0.15 * max(rates)


def test_many_passes_are_regularised_and_the_best_model_is_kept(kiln):
    words = np.random.default_rng(0).choice(list("abcdefghijklmnop"), (300, 12))
    write_lines(kiln.folder / "noise.txt", ["".join(word) for word in words[:150]])
    write_lines(kiln.folder / "valid.txt", ["".join(word) for word in words[150:]])
    options = [*TINY, "--model.width", "64", "--valid", "valid.txt", "--budget", "60epochs", "--out", "run", "--json"]
    summary = kiln.here("train", "causal", "noise.txt", *options).json
    plan = read_json(kiln.folder / "run/plan.json")
    losses = [row["valid_loss"] for row in metrics(kiln.folder / "run") if "valid_loss" in row]
    assert plan["model"]["dropout"] > 0 and plan["optimizer"]["weight_decay"] > 0
    assert summary["valid_loss"] == min(losses) < losses[-1]
    scores = lmkiln.evaluate(kiln.folder / "run", kiln.folder / "valid.txt", data={"length": 32})
    assert scores["loss"] == pytest.approx(min(losses), abs=1e-4)
