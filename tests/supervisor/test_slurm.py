"""What needs no cluster. benchmarks/slurm_cluster.py runs a real one."""

import os
import signal
import sys
import time

import pytest
from support import posix_only, wait_until

import lmkiln
from lmkiln.runs.folder import RunFolder
from lmkiln.supervisor import slurm

pytestmark = posix_only


def test_the_batch_script_is_shown_without_submitting(kiln, text):
    wanted = [
        "--slurm.partition",
        "gpu",
        "--slurm.nodes",
        "2",
        "--slurm.gpus",
        "4",
        "--slurm.time",
        "1:30:00",
        "--slurm.constraint",
        "a100|h100",
    ]
    script = kiln("train", "causal", text, "--launcher", "slurm", *wanted, "--out", "my run", "--dry-run").stdout
    for line in (
        "--partition=gpu",
        "--nodes=2",
        "--gpus-per-node=4",
        "--ntasks-per-node=4",
        "--cpus-per-task=4",
        "--time=90",
        "--signal=USR2@1350",
        "--requeue",
        "--constraint='a100|h100'",
    ):
        assert f"#SBATCH {line}\n" in script
    assert not list(kiln.folder.iterdir())


@pytest.mark.parametrize(
    ("options", "told"),
    [
        ({"valid": "absent.txt"}, "absent.txt"),
        ({"slurm": {"partition": "a\n#SBATCH --x"}}, "one word"),
        ({"slurm": {"time": "90"}}, "no unit"),
        ({"launcher": "local", "slurm": {"nodes": 2}}, "need --launcher slurm"),
        ({}, "needs sbatch"),
    ],
)
def test_mistakes_are_found_before_submitting(tmp_path, text, monkeypatch, options, told):
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    with pytest.raises(lmkiln.InputError, match=told):
        lmkiln.train("causal", text, **{"launcher": "slurm"} | options)
    assert not list(tmp_path.iterdir())


# Stands in for `python -m lmkiln resume`, so that a test chooses how long saving takes and how the run ends.
RUN = """
import os, pathlib, signal, sys, time

def save(*_):
    pathlib.Path("saving").touch()
    time.sleep(float(os.environ["SAVE_SECONDS"]))
    sys.exit(143)

signal.signal(signal.SIGTERM, save)
pathlib.Path("training").touch()
while not pathlib.Path("fail").exists():
    time.sleep(0.02)
sys.exit(1)
"""
TASK = "import sys; from lmkiln.runtime import slurm; sys.executable = './python'; slurm.resume_in_job('run', [])"


@pytest.fixture
def job(kiln):
    """Starts a job's task, with scripts in the place of Slurm's commands."""

    def start(time_left="29:00", checkpoint_bytes=0, save_seconds=0):
        folder = kiln.folder
        scripts = {
            "python": f"#!{sys.executable}{RUN}",
            "squeue": f"#!/bin/sh\necho {time_left}; touch asked",
            "scontrol": '#!/bin/sh\n[ "$1" = requeue ] && touch requeued',
        }
        for name, script in scripts.items():
            (folder / name).write_text(script, encoding="utf-8")
            (folder / name).chmod(0o755)
        for name in ("slurm", "checkpoints/step-00000007"):
            (folder / "run" / name).mkdir(parents=True)
        with (folder / "run/checkpoints/step-00000007/model.safetensors").open("wb") as sparse:
            sparse.truncate(checkpoint_bytes)
        path = f"{folder}{os.pathsep}{os.environ['PATH']}"
        running = kiln.start(program=["-c", TASK], PATH=path, SLURM_JOB_ID=5, SAVE_SECONDS=save_seconds)
        wait_until((folder / "training").exists)
        return running

    return start


def test_a_large_run_starts_saving_early(kiln, job):
    running = job(time_left="15:00", checkpoint_bytes=91 * 10**9)
    running.process.send_signal(signal.SIGUSR2)
    assert "the run is saved. Requeueing" in running.finish().stdout
    assert (kiln.folder / "requeued").exists()


def test_a_small_run_trains_on_after_the_warning_and_can_still_be_cancelled(kiln, job):
    running = job(time_left="15:00")
    running.process.send_signal(signal.SIGUSR2)
    wait_until((kiln.folder / "asked").exists)
    time.sleep(0.5)
    assert not (kiln.folder / "saving").exists()
    running.process.terminate()
    running.finish()
    assert (kiln.folder / "saving").exists() and not (kiln.folder / "requeued").exists()


def test_a_save_that_outlasts_the_job_does_not_end_the_run(kiln, job):
    running = job(time_left="0:15", save_seconds=2)
    running.process.send_signal(signal.SIGUSR2)
    assert "goes on from the last checkpoint. Requeueing" in running.finish().stdout
    assert (kiln.folder / "requeued").exists()


@pytest.mark.parametrize("is_outage", [True, False])
def test_of_all_failures_only_an_outage_is_requeued(kiln, job, is_outage):
    running = job()
    if is_outage:
        slurm.ask_for_requeue(RunFolder(kiln.folder / "run"))
    (kiln.folder / "fail").touch()
    running.finish(status=0 if is_outage else 1)
    assert (kiln.folder / "requeued").exists() == is_outage
