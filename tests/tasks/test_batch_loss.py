"""A loss over the whole batch gives the same update, however micro-batches and ranks divide that batch."""

import json
import runpy

import pytest
import torch
from support import assert_close_runs, metrics, posix_only, read_json, sentences, train_here, write_lines

import lmkiln

TASK = """
import torch
import torch.nn.functional as F

import lmkiln


class Neighbours(lmkiln.ExampleTask):
    role = "AutoModel"

    def examples(self, records):
        return ([{"input_ids": [self.encode(x["text"][:8]), self.encode(x["text"][-8:])]}] for x in records)

    def row_outputs(self, model, batch):
        return model(input_ids=batch.input_ids.flatten(0, 1)).last_hidden_state.mean(1).unflatten(0, (-1, 2))

    def batch_loss(self, outputs, batch):
        assert len(outputs) == len(batch.labels)
        return F.cross_entropy(outputs[:, 0] @ outputs[:, 1].T / 8, torch.arange(len(outputs)), reduction="sum")
"""
SMALL = {"model.layers": 1, "model.width": 32, "tokenizer": "bytes", "batch_tokens": 176, "budget": "8steps"}


@pytest.fixture(scope="module")
def folder(made_once):
    def make(kiln):
        (kiln.folder / "task.py").write_text(TASK, encoding="utf-8")
        # With 11 in a batch, the last of an epoch has one, and so a rank has no rows.
        data = write_lines(kiln.folder / "train.jsonl", [json.dumps({"text": x}) for x in sentences(23)])
        task = f"{kiln.folder / 'task.py'}:Neighbours"
        train_here(task, data, **SMALL, model={"dropout": 0}, device="cpu", out=kiln.folder / "run")

    return made_once("batch-loss", make)


def recording_task(folder, calls):
    class Recording(runpy.run_path(folder / "task.py")["Neighbours"]):
        __module__ = __name__

        def row_outputs(self, model, batch):
            outputs = super().row_outputs(model, batch)
            if model.training:
                calls.append(outputs.detach())
            return outputs

    return Recording


def test_micro_batches_change_nothing(folder, tmp_path):
    options = {**SMALL, "model.dropout": 0, "micro_batch_tokens": 48, "device": "cpu"}
    run = train_here(f"{folder / 'task.py'}:Neighbours", folder / "train.jsonl", **options, out=tmp_path / "run")
    assert_close_runs(run, folder / "run", 1e-4)
    assert [row["grad_norm"] for row in metrics(run)] == pytest.approx(
        [row["grad_norm"] for row in metrics(folder / "run")], rel=1e-3
    )
    assert 1 in [row["blocks"] for row in metrics(run)]


def test_evaluate_gives_the_loss_of_whole_batches(folder):
    scores = lmkiln.evaluate(folder / "run", folder / "train.jsonl", code=folder / "task.py")
    assert scores["loss"] == pytest.approx(read_json(folder / "run/summary.json")["valid_loss"], rel=1e-4)
    assert scores["loss"] > 0.5


def test_only_further_micro_batches_go_forward_twice_and_with_the_same_dropout(folder, tmp_path):
    calls = []
    options = {**SMALL, "model.dropout": 0.3, "budget": "1steps", "data.shuffle": False}
    train_here(recording_task(folder, calls), folder / "train.jsonl", **options, out=tmp_path / "fits")
    assert len(calls[-1]) == 11 and not torch.equal(calls[-1], calls[-2])  # The one before is a dry step's.

    options["micro_batch_tokens"] = 64
    train_here(recording_task(folder, calls), folder / "train.jsonl", **options, out=tmp_path / "parted")
    second, third, first, second_again, third_again = calls[-5:]
    assert [len(first), len(second), len(third)] == [4, 4, 3]
    assert torch.equal(second, second_again) and torch.equal(third, third_again)


AS_GPUS_DO = """
    @around("lmkiln.devices.device:Device.__init__")
    def _(original, device, *arguments):
        original(device, *arguments)
        device.sums_during_backward = device.wants_few_shapes = True
"""
RUNS_OUT = """
    def run_out(_):
        if rank() == 1 and first_time():
            raise MemoryError

    at_step([2], run_out)
"""


@posix_only
@pytest.mark.parametrize(
    ("parallel", "fault"),
    [
        pytest.param("ddp", RUNS_OUT, id="one runs out of memory"),
        pytest.param("ddp", AS_GPUS_DO, id="ddp", marks=pytest.mark.slow),
        pytest.param("fsdp", None, id="fsdp", marks=pytest.mark.slow),
    ],
)
def test_ranks_change_nothing(kiln, folder, parallel, fault):
    config = ["--config", folder / "run/run.toml", "--code", folder / "task.py", "--micro-batch-tokens", "80"]
    ranks = ["--launcher", "local", "--processes", "2", "--parallel", parallel]
    finished = kiln("train", *config, *ranks, "--out", "two", fault=fault)
    assert ("Out of memory" in finished.stderr) == (fault == RUNS_OUT)
    assert_close_runs(kiln.folder / "two", folder / "run", 1e-3)
    assert [row["grad_norm"] for row in metrics(kiln.folder / "two")] == pytest.approx(
        [row["grad_norm"] for row in metrics(folder / "run")], rel=1e-2
    )


@pytest.mark.parametrize(
    ("members", "message"),
    [
        ({"row_outputs": lmkiln.ExampleTask.row_outputs}, "needs row_outputs"),
        ({"row_outputs": lambda _, model, batch: torch.zeros(len(batch.labels))}, "depends on the model's weights"),
        ({"batch_loss": lambda _, outputs, batch: outputs}, "must return one number"),
    ],
)
def test_a_mistake_is_named(folder, tmp_path, members, message):
    task = type("Wrong", (recording_task(folder, []),), members)
    with pytest.raises(lmkiln.InputError, match=message):
        train_here(task, folder / "train.jsonl", **SMALL, out=tmp_path / "run")
