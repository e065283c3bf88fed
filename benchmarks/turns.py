"""Real runs that take turns on the machine, a few steps at a time, so that a drift in its speed falls on all alike."""

import os
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path

import psutil
from common import LMKILN


class SuspendedRun:
    def __init__(self, process, metrics):
        self._process, self._metrics = process, metrics

    def step_seconds(self, steps):
        """The mean of the next few. A turn begins and ends just after a step, so nothing between steps is left out."""
        family = [self._process, *self._process.children(recursive=True)]
        last, started = self._steps_done() + steps, time.perf_counter()
        for member in family:
            member.resume()
        while (done := self._steps_done()) < last:
            if self._process.poll() is not None:
                raise RuntimeError(f"the run ended after {done} steps, with status {self._process.returncode}")
            time.sleep(0.02)
        seconds = time.perf_counter() - started
        for member in (self._process, *self._process.children(recursive=True)):
            member.suspend()
        return seconds / (steps + done - last)

    def _steps_done(self):
        return self._metrics.read_bytes().count(b"\n") if self._metrics.exists() else 0


@contextmanager
def suspended_run(*options, **environment):
    """`lmkiln train` with these options, past its first steps."""
    with tempfile.TemporaryDirectory() as scratch:
        run = Path(scratch) / "run"
        command = [*LMKILN, "train", *options, "--out", run, "--checkpoint-every", "1h"]
        process = psutil.Popen(list(map(str, command)), env={**os.environ, **environment})
        try:
            suspended = SuspendedRun(process, run / "metrics.jsonl")
            suspended.step_seconds(2)
            yield suspended
        finally:
            if process.poll() is None:
                for member in (process, *process.children(recursive=True)):
                    member.kill()
                process.wait()
