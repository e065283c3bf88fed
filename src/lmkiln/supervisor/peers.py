"""Lets the supervisors of a run's ranks keep one deadline, and agree on what went wrong."""

import socket
import time
from dataclasses import asdict, replace

from lmkiln.distributed.ranks import RankInfo
from lmkiln.supervisor.outcome import Outcome

NO_SIGN_OF_LIFE = "gave no sign of life: it was killed or is frozen, or its machine is down."
_SECONDS_BETWEEN_POSTS = 1
_SECONDS_TO_REPORT = 8  # After a failure, a rank that says nothing for this long counts as dead.


class Peers:
    """The other ranks' supervisors, as one rank's supervisor sees them through their notes."""

    def __init__(self, rank_info: RankInfo) -> None:
        self._rank = rank_info.rank
        self._size = rank_info.size
        self._notes = rank_info.shared_notes
        self._own_progress = 0
        self._others_progress = 0
        self._post_progress()

    def _post_progress(self) -> None:
        self._notes.post(f"rank-{self._rank}", {"host": socket.gethostname(), "advances": self._own_progress})
        self._posted_at = time.monotonic()

    def record_progress(self) -> None:
        """Lets the others know that this rank's worker is still at work."""
        self._own_progress += 1
        if time.monotonic() - self._posted_at > _SECONDS_BETWEEN_POSTS:
            self._post_progress()

    def have_progressed(self) -> bool:
        """Tells whether another rank has worked since the last call. Waiting for such a rank is no stall."""
        others = (self._notes.read(f"rank-{rank}") for rank in range(self._size) if rank != self._rank)
        before = self._others_progress
        self._others_progress = sum(note["advances"] for note in others if note)
        return self._others_progress != before

    def failure(self) -> str | None:
        """Returns the kind of the first outcome, on any rank, that was not a result."""
        kind: str | None = self._notes.read("failed")
        return kind

    def conclude(self, own: Outcome) -> Outcome:
        """Posts how this rank ended, and returns the run's outcome, which every rank derives from the same notes."""
        if own.kind == "result":
            self._notes.post(f"ended-{self._rank}", asdict(replace(own, value=None)))
            return own
        self._notes.post(f"ended-{self._rank}", asdict(own))
        if not self.failure():
            self._notes.post("failed", own.kind)
        deadline = time.monotonic() + _SECONDS_TO_REPORT
        ranks = range(self._size)
        while True:
            hosts = {rank: note["host"] for rank in ranks if (note := self._notes.read(f"rank-{rank}"))}
            ended = {rank: Outcome(**note) for rank in ranks if (note := self._notes.read(f"ended-{rank}"))}
            if len(ended) == len(hosts) or time.monotonic() > deadline:
                return _root_cause(ended or {self._rank: own}, hosts, self._size)
            time.sleep(0.1)


def _root_cause(ended: dict[int, Outcome], hosts: dict[int, str], size: int) -> Outcome:
    """Returns the outcome that explains the others. `hosts` has every rank that ever arrived."""
    if outcome := _first_at_fault(("error", "stopped"), ended, hosts):
        return outcome
    if absent := [_name_of(rank, hosts) for rank in range(size) if rank not in hosts]:
        advice = "Check that every node started the same command, and that --out is on a file system that they share."
        return Outcome("lost", cause=f"{', '.join(absent)} of {size} never arrived. {advice}")
    if outcome := _first_at_fault(("killed", "crash", "stall"), ended, hosts):
        return outcome
    if silent := [_name_of(rank, hosts) for rank in hosts if rank not in ended]:
        return Outcome("lost", cause=f"{', '.join(silent)} {NO_SIGN_OF_LIFE}")
    outcomes = list(ended.values())
    first = next((each for each in outcomes if each.cause), outcomes[0])
    waiting = f'Every rank was waiting for the others in the phase "{first.phase}" ({first.cause})'
    places = ", ".join(dict.fromkeys(hosts.values()))
    return Outcome("lost", cause=f"{waiting}, so the network between them has failed. They are on: {places}.")


def _first_at_fault(kinds: tuple[str, ...], ended: dict[int, Outcome], hosts: dict[int, str]) -> Outcome | None:
    """Returns an outcome of the earliest of these kinds, of a rank that was not just waiting for the others."""
    # A rank that runs out of memory can take the others down in any way.
    suspects = sorted(ended.items(), key=lambda each: not each[1].short_of_memory)
    for kind in kinds:
        for rank, outcome in suspects:
            if outcome.kind != kind or outcome.was_waiting:
                continue
            if kind == "error" and rank:
                message = f"{_name_of(rank, hosts)}: {outcome.value['message']}"
                return replace(outcome, value=outcome.value | {"message": message})
            return replace(outcome, who=_name_of(rank, hosts))
    return None


def _name_of(rank: int, hosts: dict[int, str]) -> str:
    if rank in hosts and len(set(hosts.values())) > 1:
        return f"Rank {rank} (on {hosts[rank]})"
    return f"Rank {rank}"
