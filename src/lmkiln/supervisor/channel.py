"""The worker's end of its pipes: events go out on one, and orders come in on the other.

This is set up before anything heavy is imported, so that even a stalled import can be stopped and explained.
"""

import ctypes
import faulthandler
import json
import os
import signal
import sys
import threading
import time
from typing import Any

from lmkiln.util.events import Event

STOP = b"stop\n"
SHOW_STACKS = b"stacks\n"
_SECONDS_BETWEEN_ROUTINE_EVENTS = 0.1  # A display shows no more, and fast steps must not wait for the pipe.
_PR_SET_PDEATHSIG = 1  # From Linux's prctl.h: the signal to get when the parent dies.


class Channel:
    """Takes over the process's signals, standard input and standard output, and reads the job."""

    def __init__(self) -> None:
        faulthandler.enable()
        if hasattr(signal, "SIGUSR1"):
            faulthandler.register(signal.SIGUSR1)
        signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C reaches the whole group; the supervisor decides.
        if hasattr(signal, "SIGHUP"):  # So does the closing of a terminal.
            signal.signal(signal.SIGHUP, signal.SIG_IGN)
        signal.signal(signal.SIGTERM, self._on_signal)
        if sys.platform == "linux":  # This also ends a worker that is frozen, or stuck holding the interpreter.
            ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)

        # Libraries that print or read must not touch the pipes.
        self._orders = os.fdopen(os.dup(0), "rb")
        self._events = os.fdopen(os.dup(1), "wb")
        os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
        os.dup2(2, 1)
        self.stop_requested = False
        self._has_unsaved_work = False
        self.is_trying = False  # Whether the phase tries an automatic choice, which a failure would give up.
        self._lock = threading.Lock()
        self._last_sent: dict[str, float] = {}
        first_line = self._orders.readline()
        if not first_line:  # The supervisor is gone already.
            os._exit(1)
        self.job: dict[str, Any] = json.loads(first_line)
        threading.Thread(target=self._listen, daemon=True, name="orders").start()

    def send(self, event: Event) -> None:
        """Sends an event to the supervisor. Routine events that come too fast are dropped."""
        kind = event["kind"]
        now = time.monotonic()
        if kind == "phase":
            self._has_unsaved_work = event["unsaved"]
            self.is_trying = bool(event["trying"])
        routine = (kind == "progress" and event["fraction"] is None) or (kind == "step" and "valid_loss" not in event)
        if routine and now - self._last_sent.get(kind, 0) < _SECONDS_BETWEEN_ROUTINE_EVENTS:
            return
        self._last_sent[kind] = now
        with self._lock:
            self._events.write(json.dumps(event).encode() + b"\n")
            self._events.flush()

    def _on_signal(self, number: int, _frame: object) -> None:
        if not self._has_unsaved_work:
            os._exit(128 + number)
        self.stop_requested = True

    def _listen(self) -> None:
        for order in self._orders:
            if order == STOP:
                self.stop_requested = True
            elif order == SHOW_STACKS:
                faulthandler.dump_traceback()
        os._exit(1)  # The pipe has closed, so the supervisor is gone.
