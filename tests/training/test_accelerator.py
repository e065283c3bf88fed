"""What a run does for a GPU's sake changes nothing that it learns: few shapes, compiled layers, replayed passes.

Each test runs on a CPU that is treated as a GPU, and on a real one if there is any.
"""

import json
from functools import partial
from itertools import groupby
from operator import itemgetter

import numpy as np
import pytest
import torch
from support import ANIMALS, metrics, read_json, train_here, write_lines

import lmkiln
from lmkiln.devices.device import Device
from lmkiln.models.forward.decoder import Qwen3Loss
from lmkiln.training.step import Stepper

KINDS = ["causal", "causal llama", "masked", "masked bert", "seq2seq", "classify bert", "chat", "chat llama"]


class Recorder:
    """As with a CUDA graph, a replay sees only what was copied into the recording's tensors."""

    def has_room(self):
        return True

    def record(self, work):
        loss = torch.zeros(())
        used = []

        def replay():
            found, used[:] = work()
            loss.copy_(found)

        return replay, (loss, used)


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def accelerator(request, monkeypatch):
    """Call it for the device's name. Runs before that are on a plain CPU."""
    original = Device.__init__

    def as_a_gpu(device, *arguments):
        original(device, *arguments)
        device.wants_few_shapes = device.can_record = True
        device.recorder = Recorder

    def switch():
        if request.param == "cpu":
            monkeypatch.setattr(Device, "__init__", as_a_gpu)
        return request.param

    return switch


def texts(count, seed):
    """Of very different lengths."""
    random = np.random.default_rng(seed)
    lengths = np.clip(random.lognormal(2, 0.6, count), 2, 40).astype(int)
    return [" ".join(random.choice(ANIMALS, length)) for length in lengths]


def train(kind, folder, name, layers=3, **options):
    task, _, arch = kind.partition(" ")
    first = texts(1500, 0)
    second = texts(1500, 1)
    if task == "seq2seq":
        options |= {"source": write_lines(folder / "a.txt", first), "target": write_lines(folder / "b.txt", second)}
        options |= {"metric": "chrf"}
    else:
        records = {
            "classify": [{"text": text, "label": text[:3]} for text in first],
            "chat": [{"prompt": a, "response": b} for a, b in zip(first, second, strict=True)],
        }.get(task, [{"text": text} for text in first])
        options |= {"data.sources": [write_lines(folder / "data.jsonl", map(json.dumps, records))]}
    options |= {"model": {"layers": layers, "width": 32, "heads": 2, "dropout": 0, "arch": arch or None}, "patience": 0}
    options |= {"batch_tokens": 512 if layers == 1 else 1024, "data.length": 128, "evaluate_every": options["budget"]}
    return train_here(task, **options, out=folder / name)


def each_pass(monkeypatch, action):
    """Calls `action(stepper, batch, step)` before each forward pass in training."""
    gradients = Stepper._gradients
    add = Stepper._add_gradients
    steps = []

    def noting_the_step(stepper, rows, step):
        steps.append(step)
        return gradients(stepper, rows, step)

    def acting(stepper, part, *arguments, **named):
        if steps[-1]:
            action(stepper, part, steps[-1])
        return add(stepper, part, *arguments, **named)

    monkeypatch.setattr(Stepper, "_gradients", noting_the_step)
    monkeypatch.setattr(Stepper, "_add_gradients", acting)


def assert_same_learning(run, plain, tolerance):
    for row, wanted in zip(metrics(run), metrics(plain), strict=True):
        assert (row["tokens"], row["position"]) == (wanted["tokens"], wanted["position"])
        assert row["loss"] == pytest.approx(wanted["loss"], abs=tolerance)


@pytest.mark.parametrize("kind", ["chat", "classify", "seq2seq"])
def test_300_steps_make_at_most_16_shapes_with_little_padding(kind, accelerator, monkeypatch, tmp_path):
    parts = []
    recordings = []

    def watch(stepper, part, _step):
        parts.append(part)
        recordings.append(stepper.replayer.recordings)

    each_pass(monkeypatch, watch)
    run = train(kind, tmp_path, "run", budget="300steps", device=accelerator(), layers=1)
    assert len(metrics(run)) == 300
    padded_shapes = {(part.input_ids.shape, part.labels.shape) for part in parts}
    assert len(padded_shapes) <= 16
    if kind == "classify":  # The others' graphs also depend on how many targets a batch has.
        assert 0 < recordings[-1] <= len(padded_shapes)
    shapes = set()
    size = 0
    for _, rows in groupby(lmkiln.batches(run), itemgetter("step")):
        rows = list(rows)
        lengths = len(rows[0]["input_ids"]), len(rows[0].get("decoder_input_ids", ()))
        shapes.add((len(rows), lengths))
        size += len(rows) * sum(lengths)
    assert len(shapes) > 16
    assert sum(part.size for part in parts) < 1.5 * size  # Most of it rounds these very short rows up to eight tokens.


@pytest.mark.parametrize("kind", KINDS)
def test_layers_compile_once_and_stay_compiled_after_running_out_of_memory(kind, accelerator, monkeypatch, tmp_path):
    plain = train(kind, tmp_path, "plain", budget="16steps", device="cpu", precision="fp32")
    graphs = []
    calls = []
    at_step = {}
    replays = []
    sizes = []

    def backend(graph, _inputs, **_):
        graphs.append(graph)
        return lambda *inputs: calls.append(graph) or graph(*inputs)

    def watch(stepper, part, step):
        is_first_try = step not in at_step
        at_step.setdefault(step, (len(graphs), len(calls)))
        replays.append(stepper.replayer.recordings)
        sizes.append(stepper.objective.setup.micro_batch_tokens)
        if step == 8 and is_first_try:
            raise torch.OutOfMemoryError

    torch.compiler.reset()
    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend=backend))
    each_pass(monkeypatch, watch)
    run = train(kind, tmp_path, "run", budget="16steps", device=accelerator(), precision="fp32", compile=True)
    assert read_json(run / "plan.json")["setup"]["micro_batch_tokens"] == sizes[-1] <= sizes[0] / 2
    assert 0 < at_step[2][0] == len(graphs) <= 5  # Three layers, and any parts of them, share these.
    assert at_step[9][1] > at_step[8][1]
    assert replays[-1] > 0
    assert_same_learning(run, plain, 0.02)


@pytest.mark.gpu
@pytest.mark.parametrize("kind", [*KINDS, "seq2seq t5", "causal gpt2", "classify"])
@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_half_precision_on_a_gpu_follows_the_cpu(kind, precision, monkeypatch, tmp_path):
    plain = train(kind, tmp_path, "plain", budget="30steps", device="cpu", precision="fp32")
    replays = []
    each_pass(monkeypatch, lambda stepper, *_: replays.append(stepper.replayer.recordings))
    assert_same_learning(train(kind, tmp_path, "run", budget="30steps", device="cuda", precision=precision), plain, 0.2)
    assert replays[-1] > 0


def test_a_pass_that_cannot_be_recorded_is_run_as_usual(accelerator, monkeypatch, tmp_path):
    plain = train("causal", tmp_path, "plain", budget="8steps", device="cpu")
    loss = Qwen3Loss.loss

    def waits_for_a_value(objective, inputs):
        assert inputs["input_ids"].max().item() > 0
        return loss(objective, inputs)

    def refuse(*_):
        raise RuntimeError("called a synchronizing CUDA operation")

    monkeypatch.setattr(Qwen3Loss, "loss", waits_for_a_value)
    monkeypatch.setattr(Recorder, "record", refuse)
    run = train("causal", tmp_path, "run", budget="8steps", device=accelerator(), precision="fp32")
    assert_same_learning(run, plain, 0.02)


def test_a_gpus_steps_use_tf32_and_never_cudnn_attention():
    device = Device("cpu")
    backend = torch.backends.cuda
    device._is_cuda = True
    with device.fast_math():
        assert backend.matmul.allow_tf32 and not backend.cudnn_sdp_enabled()
    assert not backend.matmul.allow_tf32 and backend.cudnn_sdp_enabled()
