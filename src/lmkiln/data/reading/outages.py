"""Waiting for a server that has stopped answering.

urllib3 decides what to repeat and computes the pauses. This adds a deadline, and tells the user and the supervisor.
"""

import signal
import time
from typing import Any, Self

from urllib3.exceptions import InvalidHeader
from urllib3.util import Retry

from lmkiln.data.reading.transport import BUSY_STATUSES, Interrupted
from lmkiln.util.errors import Stopped, Unreachable
from lmkiln.util.events import Reporter

PATIENCE_SECONDS = 360.0  # Long enough for a server to restart, or for a rate limit of five minutes to lift.
# For an address that has never answered, and so may be misspelt.
BRIEF_PATIENCE_SECONDS = 5.0
FIRST_PAUSE_SECONDS = 0.5
_LONGEST_PAUSE_SECONDS = 20.0
_UNNOTICED_SECONDS = 2.0
_NO_LIMIT = 10**6


class Outage:
    """Tracks the failures in a row of one transfer, and decides how long to go on waiting."""

    def __init__(self, name: str, reporter: Reporter, *, has_answered: bool, waits: bool = True) -> None:
        self._name = name
        self._reporter = reporter
        self._has_answered = has_answered
        self._waits = waits
        self._began: float | None = None
        self._is_told = False
        self._cause = ""
        self.retries = _Retries(
            total=_NO_LIMIT,
            redirect=10,
            status_forcelist=BUSY_STATUSES,
            backoff_factor=FIRST_PAUSE_SECONDS / 2,
            backoff_max=_LONGEST_PAUSE_SECONDS,
        )
        self.retries.outage = self

    def end(self) -> None:
        """Ends the outage. Any new byte does that, so a long download survives many drops."""
        if self._began is not None:
            self._began = None
            self._is_told = False
            self.retries = self.retries.new(total=_NO_LIMIT, history=())

    def wait_after(self, error: Interrupted) -> None:
        """Pauses after a failure that urllib3 didn't see."""
        self.retries = self.retries.increment(error=error)
        self.note(str(error), is_answer=error.response is not None)
        self.retries.sleep(error.response)

    def note(self, cause: str, is_answer: bool) -> None:
        """Remembers the latest failure, and whether the server has ever answered."""
        self._cause = cause
        self._has_answered |= is_answer

    def pause(self, backoff: float, asked: float) -> None:
        """Sleeps for the backoff, or for as long as the server asked.

        Raises instead if the next attempt would come too late.
        """
        now = time.monotonic()
        if self._began is None:
            self._began = now
        waited = now - self._began
        seconds = max(backoff, asked)
        left = (PATIENCE_SECONDS if self._has_answered else BRIEF_PATIENCE_SECONDS) - waited
        if not self._waits or left <= asked:
            raise Unreachable(self._verdict(waited, asked))
        if self._has_answered and waited + seconds > _UNNOTICED_SECONDS and not self._is_told:
            self._is_told = True
            # Not `notice`, which would keep quiet about a second outage.
            text = f"{self._name} can't be fetched: {self._cause}. Trying again for up to {left:.0f} s."
            self._reporter.emit("notice", text=text)
        until = now + min(seconds, left)
        while (remaining := until - time.monotonic()) > 0:
            if self._reporter.should_stop():
                raise Stopped("Stopped.", signal.SIGTERM)
            self._reporter.progress()  # This wait has its own deadline, so it is no stall.
            time.sleep(min(remaining, 0.5))

    def _verdict(self, waited: float, asked: float) -> str:
        """Returns the message for giving up."""
        cause = self._cause + (f", and asked for a wait of {asked:.0f} s" if asked else "")
        advice = "Check the address and the network, and try again."
        if self._has_answered:
            advice = f"Gave up after {waited:.0f} s. Try again once the server and the network are back."
        return f"{self._name} could not be fetched: {cause}.\n{advice}"


class _Retries(Retry):
    """Reports urllib3's failures to an Outage, and lets that do the sleeping."""

    outage: Outage

    def new(self, **changes: Any) -> Self:
        retries = super().new(**changes)
        retries.outage = self.outage
        return retries

    def increment(self, *arguments: Any, **named: Any) -> Self:
        if error := named.get("error"):
            self.outage.note(describe(error), is_answer=False)
        elif (response := named["response"]).status >= 400:
            self.outage.note(f"the server answered {response.status} {response.reason}", is_answer=True)
        return super().increment(*arguments, **named)

    def sleep(self, response: Any = None) -> None:
        try:
            asked = None if response is None else self.get_retry_after(response)
        except InvalidHeader:
            asked = None
        self.outage.pause(self.get_backoff_time(), asked or 0.0)


def describe(error: BaseException) -> str:
    """Returns the innermost cause in words. urllib3's own would repeat the address, which may hold a secret."""
    inner = error.__cause__ or next((each for each in error.args if isinstance(each, BaseException)), None)
    return describe(inner) if inner else getattr(error, "strerror", None) or str(error) or type(error).__name__
