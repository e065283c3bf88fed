"""One worker process, as its supervisor sees it."""

import json
import os
import queue
import signal
import subprocess
import sys
import threading
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

import psutil

from lmkiln.supervisor.channel import SHOW_STACKS
from lmkiln.util import machine
from lmkiln.util.events import Event

_LOG_TAIL_BYTES = 6000  # Room for a traceback.
# These two are estimates of what a process that only waits stays below, between two looks.
_IDLE_CPU_SECONDS = 0.025
_IDLE_BYTES = 1000
_NEARLY_ALL_MEMORY = 0.8  # An estimate, which leaves room for growth between the last look and the kill.


class WorkerProcess:
    """Starts a worker on a job, with its standard error going to `log`."""

    def __init__(self, job: dict[str, Any], log: Path) -> None:
        self._log = log
        self._events: queue.SimpleQueue[Event] = queue.SimpleQueue()
        self._cpu_seconds = 0.0
        self._bytes_moved = 0
        self._children: list[psutil.Process] = []
        self.was_short_of_memory = False
        with log.open("ab") as errors:
            self._log_start = errors.tell()
            # -P keeps a user's own random.py or tokenizers.py, in the current folder, from being imported.
            self._process = psutil.Popen(
                [sys.executable, "-P", "-m", "lmkiln.supervisor.worker"],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=errors,
                env=machine.child_environment(job.get("threads")),
            )
        self._reader = threading.Thread(target=self._read, daemon=True, name="events")
        self._reader.start()
        self.send(json.dumps(job).encode() + b"\n")

    def _read(self) -> None:
        with self._process.stdout as lines:
            for line in lines:
                with suppress(ValueError):  # Start-up code may print before the worker takes the pipe over.
                    event = json.loads(line)
                    if isinstance(event, dict) and "kind" in event:
                        self._events.put(event)

    def send(self, order: bytes) -> None:
        with suppress(OSError, ValueError):  # It has ended, which the next look will show.
            self._process.stdin.write(order)
            self._process.stdin.flush()

    def next_event(self, timeout: float) -> Event | None:
        """Returns the worker's next event, or None if it sends none within the timeout."""
        try:
            return self._events.get(timeout=timeout)
        except queue.Empty:
            return None

    def exit_status(self) -> int | None:
        """Returns None until the worker has ended and all its events have been taken."""
        status: int | None = self._process.poll()
        if status is not None:
            self._reader.join(1)
        return status if self._events.empty() else None

    def is_working(self) -> bool:
        """Tells whether the worker, or a compiler that it started, has computed or moved data since the last call."""
        seconds = 0.0
        moved = 0
        with suppress(psutil.Error):
            self._children = self._process.children(recursive=True)
            for member in (self._process, *self._children):
                seconds += sum(member.cpu_times()[:4])
                with suppress(AttributeError, NotImplementedError, OSError):  # macOS has no counters.
                    counters = member.io_counters()
                    moved += getattr(counters, "write_chars", counters.write_bytes) + counters.read_bytes
        has_computed = abs(seconds - self._cpu_seconds) > _IDLE_CPU_SECONDS
        has_moved_data = abs(moved - self._bytes_moved) > _IDLE_BYTES
        self._cpu_seconds = seconds
        self._bytes_moved = moved
        return has_computed or has_moved_data

    def note_memory(self) -> None:
        """Notes whether memory is nearly gone. A SIGKILL carries no reason, so that is the only evidence."""
        with suppress(psutil.Error):
            system = psutil.virtual_memory()
            resident = self._process.memory_info().rss
            limit = min(machine.container_memory() or system.total, resident + system.available)
            if resident:  # One that has just died holds none.
                self.was_short_of_memory = resident > _NEARLY_ALL_MEMORY * limit

    def is_frozen(self) -> bool:
        """Tells whether a signal such as SIGSTOP has suspended the worker."""
        with suppress(psutil.Error):
            return self._process.status() == psutil.STATUS_STOPPED
        return False

    def stacks(self) -> str:
        """Asks the worker for its threads' Python stacks, and returns them."""
        start = self._log.stat().st_size
        with suppress(psutil.Error):
            if hasattr(signal, "SIGUSR1"):
                self._process.send_signal(signal.SIGUSR1)
                self._process.resume()  # A stopped process can't answer.
            else:
                self.send(SHOW_STACKS)
        time.sleep(0.5)
        return self.log_tail(start) or "(The worker gave no stacks.)"

    def log_tail(self, start: int | None = None) -> str:
        """Returns the log from the byte `start`, or by default the end of what this worker wrote."""
        with self._log.open("rb") as file:
            size = file.seek(0, os.SEEK_END)
            if start is None:
                start = max(self._log_start, size - _LOG_TAIL_BYTES)
            file.seek(start)
            return file.read().decode(errors="replace").strip()

    def end(self) -> None:
        """Kills the worker and every process that it started."""
        with suppress(psutil.Error):
            self._children = self._process.children(recursive=True)
        for member in (self._process, *self._children):
            with suppress(psutil.Error):
                member.kill()
        with suppress(psutil.Error):  # One that is stuck in a driver can't be waited for.
            self._process.wait(10)
        with suppress(OSError):
            self._process.stdin.close()
