"""Memory doesn't grow with the data, is fitted before training, and running out later loses no batch."""

import re
import sys

import pytest
from support import TINY, metrics, read_json, sentences, write_lines

PEAK = """
    @around("lmkiln.training.jobs:run")
    def _(original, *arguments):
        result = original(*arguments)
        Path("peak").write_text(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0])
        return result
"""
linux_only = pytest.mark.skipif(sys.platform != "linux", reason="reads the peak from /proc")


def peak(kiln, *arguments):
    kiln(*arguments, fault=PEAK)
    return int((kiln.folder / "peak").read_text(encoding="ascii"))


def test_running_out_later_retries_the_same_batch_in_smaller_parts(kiln, reference_command):
    fault = """
        def allocate(stepper):
            if not stepper.objective.setup.recompute_activations:
                import torch
                torch.empty(2**60, dtype=torch.uint8)

        at_step([12], allocate)
    """
    command = [*reference_command, "--model.dropout", "0", "--budget", "16steps"]
    kiln(*command, "--out", "plain")
    stderr = kiln(*command, fault=fault).stderr
    assert re.findall(r"same batch again (.*)\.", stderr) == [
        "in micro-batches of 64 tokens",
        "in micro-batches of 32 tokens",
        "with activation checkpointing",
    ]
    for row, plain in zip(metrics(kiln.folder / "run"), metrics(kiln.folder / "plain"), strict=True):
        assert row["tokens"] == plain["tokens"] and row["loss"] == pytest.approx(plain["loss"], abs=1e-3)
    assert read_json(kiln.folder / "run/plan.json")["setup"]["recompute_activations"]


def test_the_micro_batch_is_fitted_to_a_containers_memory(kiln, text):
    fault = "around('lmkiln.util.machine:container_memory')(lambda original: 2**29 + 40_000_000)"
    shape = ["--model.layers", "8", "--model.width", "64", "--data.length", "256", "--batch-tokens", "2048"]
    ran = kiln(
        "train", "causal", text, *shape, "--budget", "2steps", "--device", "cpu", "--dry-run", "--json", fault=fault
    )
    plan = ran.json["plan"]
    assert plan["setup"]["micro_batch_tokens"] < 2048 and "what fits" in plan["reasons"]["micro-batch"]
    assert ran.json["blocks"] == 8


def test_a_model_that_cannot_fit_is_refused_with_both_amounts(kiln, text):
    stderr = kiln.refusal("train", "causal", text, "--model.layers", "250", "--model.width", "16384")
    assert re.search(r"needs about [\d.]+ TB of memory to train, and \S+ has [\d.]+ [GT]B", stderr)


@linux_only
def test_preparing_one_giant_line_takes_flat_memory(kiln):
    kiln.use_own_cache()
    line = " ".join(sentences(20_000))
    peaks = []
    for copies in (20, 80):
        (kiln.folder / "line.txt").write_bytes(line.encode() * copies)
        peaks.append(peak(kiln, "prepare", "causal", "line.txt", "--vocab-size", "400"))
    assert peaks[1] < 1.25 * peaks[0]


@linux_only
@pytest.mark.slow
def test_evaluating_and_resuming_raise_no_peak(kiln, text):
    write_lines(kiln.folder / "valid.txt", sentences(40, seed=20))
    write_lines(kiln.folder / "large.txt", sentences(4000, seed=20))
    shape = [*TINY, "--model.width", "512", "--budget", "2steps", "--device", "cpu"]
    fresh = peak(kiln, "train", "causal", text, *shape, "--valid", "valid.txt", "--out", "run")
    assert peak(kiln, "resume", "run", "--budget", "4steps") < 1.1 * fresh
    code = "import lmkiln, resource, sys; lmkiln.evaluate('run', sys.argv[1]); print(resource.getrusage(0).ru_maxrss)"
    small, large = (int(kiln(name, program=["-c", code]).stdout) for name in ("valid.txt", "large.txt"))
    assert large < small + 200_000
