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

_LOG_TAIL_BYTES = 6000


class WorkerProcess:
    def __init__(self, job: dict[str, Any], log: Path) -> None:
        self._log = log
        self._events: queue.SimpleQueue[Event] = queue.SimpleQueue()
        self._activity = (0.0, 0)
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
                    if isinstance(event := json.loads(line), dict) and "kind" in event:
                        self._events.put(event)

    def send(self, order: bytes) -> None:
        with suppress(OSError, ValueError):  # It has ended, which the next look will show.
            self._process.stdin.write(order)
            self._process.stdin.flush()

    def next_event(self, timeout: float) -> Event | None:
        try:
            return self._events.get(timeout=timeout)
        except queue.Empty:
            return None

    def exit_status(self) -> int | None:
        """Not None once it has ended and all its events have been taken."""
        status: int | None = self._process.poll()
        if status is not None:
            self._reader.join(1)
        return status if self._events.empty() else None

    def is_working(self) -> bool:
        """Whether it, or a compiler that it started, has computed or moved data since the last call."""
        seconds, moved = 0.0, 0
        with suppress(psutil.Error):
            self._children = self._process.children(recursive=True)
            for member in (self._process, *self._children):
                seconds += sum(member.cpu_times()[:4])
                with suppress(AttributeError, NotImplementedError, OSError):  # macOS has no counters.
                    counters = member.io_counters()
                    moved += getattr(counters, "write_chars", counters.write_bytes) + counters.read_bytes
        before, self._activity = self._activity, (seconds, moved)
        return abs(seconds - before[0]) > 0.025 or abs(moved - before[1]) > 1000

    def note_memory(self) -> None:
        """A SIGKILL carries no reason. Memory that was nearly gone just before is the evidence."""
        with suppress(psutil.Error):
            system, resident = psutil.virtual_memory(), self._process.memory_info().rss
            limit = min(machine.container_memory() or system.total, resident + system.available)
            self.was_short_of_memory = resident > 0.8 * limit if resident else self.was_short_of_memory

    def is_frozen(self) -> bool:
        with suppress(psutil.Error):
            return self._process.status() == psutil.STATUS_STOPPED
        return False

    def stacks(self) -> str:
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
        with self._log.open("rb") as file:
            size = file.seek(0, os.SEEK_END)
            file.seek(max(self._log_start, size - _LOG_TAIL_BYTES) if start is None else start)
            return file.read().decode(errors="replace").strip()

    def end(self) -> None:
        with suppress(psutil.Error):
            self._children = self._process.children(recursive=True)
        for member in (self._process, *self._children):
            with suppress(psutil.Error):
                member.kill()
        with suppress(psutil.Error):  # One that is stuck in a driver can't be waited for.
            self._process.wait(10)
        with suppress(OSError):
            self._process.stdin.close()
