"""A softmax over a sample of the vocabulary trains the model that the full one would, and resumes exactly."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from support import assert_close_runs, metrics, read_json, train_here, weights, write_lines

import lmkiln
from lmkiln.data.batching.batch import NO_TARGET
from lmkiln.models.forward.sampled_loss import sampled_loss
from lmkiln.models.kernels.reference import TorchKernels
from lmkiln.models.token_sampler import TokenSampler

COUNTS = 10_000 // np.arange(1, 201)


def test_each_token_is_drawn_as_often_as_its_chance_says():
    sampler = TokenSampler(COUNTS, 30)
    drawn = torch.stack([sampler.draw(seed).tokens for seed in range(2000)])
    assert (drawn.diff() > 0).all() and (drawn[:, 0] == 0).all()
    assert torch.allclose(drawn.flatten().bincount() / 2000, sampler.log_chances.exp(), atol=0.03)


def made_up_batch():
    torch.manual_seed(0)
    targets = torch.multinomial(torch.tensor(COUNTS).float(), 64, replacement=True)
    targets[::7] = NO_TARGET
    return torch.randn(64, 8, requires_grad=True), (0.3 * torch.randn(200, 8)).requires_grad_(), targets


@pytest.mark.parametrize("is_sparse", [False, True])
def test_the_gradient_is_that_of_corrected_logits_over_the_sample_and_the_target(is_sparse):
    hidden, weight, targets = made_up_batch()
    sample = TokenSampler(COUNTS, 30).draw(0)
    competes = F.one_hot(targets.clamp_min(0), 200).bool().index_fill(1, sample.tokens, True)
    logits = (hidden @ weight.T - sample.log_chances).where(competes, -torch.inf)
    expected = torch.autograd.grad(F.cross_entropy(logits, targets, reduction="sum"), (hidden, weight))
    loss = sampled_loss(hidden, weight, targets, sample, TorchKernels("fp32"), is_sparse=is_sparse)
    for found, wanted in zip(torch.autograd.grad(loss, (hidden, weight)), expected, strict=True):
        assert torch.allclose(found.to_dense(), wanted, atol=1e-5)


@pytest.mark.parametrize(("size", "tolerance"), [(200, 1e-5), (60, 0.02)])
def test_the_value_is_about_the_full_loss(size, tolerance):
    hidden, weight, targets = made_up_batch()
    sampler = TokenSampler(COUNTS, size)
    found = [sampled_loss(hidden, weight, targets, sampler.draw(n), TorchKernels("fp32")).item() for n in range(20)]
    full = F.cross_entropy(hidden @ weight.T, targets, reduction="sum").item()
    assert np.mean(found) == pytest.approx(full, rel=tolerance)


@pytest.fixture(scope="module")
def options_for(tmp_path_factory):
    """Gives a task's options, on made-up words that are enough for a vocabulary of 1,024."""
    folder = tmp_path_factory.mktemp("many-words")
    random = np.random.default_rng(0)
    words = np.array(["".join(letters) for letters in random.choice(list("abcdefghijklm"), (400, 4))])
    numbers = (random.integers(400, size=(2000, 1)) + random.integers(1, 3, (2000, 8)).cumsum(1)) % 400
    lines = [" ".join(row) for row in words[numbers]]
    source = write_lines(folder / "train.en", lines)
    target = write_lines(folder / "train.de", [line.upper() for line in lines])

    def options(task):
        data = {"data.sources": [str(source)], "data.length": 32}
        if task == "seq2seq":
            data = {"source": source, "target": target}
        shape = {"model.layers": 1, "model.width": 32, "vocab_size": 1024, "batch_tokens": 512}
        return {**data, **shape, "budget": "30steps", "checkpoint_every": "10steps", "device": "cpu"}

    return options


@pytest.mark.parametrize("task", ["causal", "masked", "seq2seq"])
def test_a_run_that_is_killed_ends_on_the_same_weights(kiln, options_for, task):
    whole = train_here(task, **options_for(task), out=kiln.folder / "whole")
    assert 0 < read_json(whole / "plan.json")["model"]["sampled_tokens"] < 300
    last = metrics(whole)[-1]
    assert last["loss"] == pytest.approx(last["valid_loss"], rel=0.2) and last["valid_loss"] < np.log(1024) - 0.3
    fault = """
        @around("lmkiln.training.step:Stepper._gradients")
        def _(original, stepper, batch, step):
            if step == 15 and first_time("killed"):
                kill()
            return original(stepper, batch, step)
    """
    ran = kiln("train", "--config", whole / "run.toml", "--launcher", "local", "--out", "killed", fault=fault)
    assert "Resuming from step 10" in ran.stderr and weights(kiln.folder / "killed") == weights(whole)


@pytest.mark.parametrize("parallel", ["ddp", "fsdp"])
def test_two_ranks_train_as_one_does(tmp_path, options_for, parallel):
    lmkiln.train("causal", **options_for("causal"), processes=2, parallel=parallel, out=tmp_path / "two")
    assert_close_runs(tmp_path / "two", train_here("causal", **options_for("causal"), out=tmp_path / "one"), 1e-2)


@pytest.mark.parametrize("given", [{"model.arch": "gpt2"}, {"optimizer.lr": 1e-3}, {"vocab_size": 400}])
def test_other_models_and_small_vocabularies_keep_the_full_softmax(tmp_path, options_for, given):
    options = options_for("causal") | given
    result = lmkiln.train("causal", **options, dry_run=True, launcher="inline", out=tmp_path / "run")
    assert not result["plan"]["model"]["sampled_tokens"]
