"""How the supervisors of a run's ranks keep one deadline, and agree on what went wrong."""

import socket
import time
from dataclasses import asdict, replace

from lmkiln.distributed.ranks import RankInfo
from lmkiln.supervisor.outcome import Outcome

_SECONDS_FOR_LAST_WORDS = 8
NO_SIGN_OF_LIFE = "gave no sign of life: it was killed or is frozen, or its machine is down."
_BY_BLAME = ("error", "stopped", "killed", "crash", "stall")


class Peers:
    def __init__(self, rank_info: RankInfo) -> None:
        self._rank_info, self._board = rank_info, rank_info.board
        self._advances, self._posted_at, self._seen = 0, 0.0, 0
        self._post()

    def _post(self) -> None:
        self._board.post(f"rank-{self._rank_info.rank}", {"host": socket.gethostname(), "advances": self._advances})
        self._posted_at = time.monotonic()

    def advanced(self) -> None:
        self._advances += 1
        if time.monotonic() - self._posted_at > 1:
            self._post()

    def have_advanced(self) -> bool:
        """Since the last call. Waiting for a rank that is still at work is no stall."""
        others = (
            self._board.read(f"rank-{rank}") for rank in range(self._rank_info.size) if rank != self._rank_info.rank
        )
        before, self._seen = self._seen, sum(note["advances"] for note in others if note)
        return self._seen != before

    def failure(self) -> str | None:
        kind: str | None = self._board.read("failed")
        return kind

    def conclude(self, own: Outcome) -> Outcome:
        """Every rank that still can tells how it ended, and each draws the same conclusion."""
        self._board.post(
            f"ended-{self._rank_info.rank}", asdict(replace(own, value=None) if own.kind == "result" else own)
        )
        if own.kind == "result":
            return own
        if not self.failure():
            self._board.post("failed", own.kind)
        deadline, ranks = time.monotonic() + _SECONDS_FOR_LAST_WORDS, range(self._rank_info.size)
        while True:
            arrived = {rank: note["host"] for rank in ranks if (note := self._board.read(f"rank-{rank}"))}
            ended = {rank: Outcome(**note) for rank in ranks if (note := self._board.read(f"ended-{rank}"))}
            if len(ended) == len(arrived) or time.monotonic() > deadline:
                return _blame(ended or {self._rank_info.rank: own}, arrived, self._rank_info.size)
            time.sleep(0.1)


def _blame(ended: dict[int, Outcome], hosts: dict[int, str], size: int) -> Outcome:
    def who(rank: int) -> str:
        return f"Rank {rank}" + (f" (on {hosts[rank]})" if rank in hosts and len(set(hosts.values())) > 1 else "")

    # A rank that runs out of memory can take the others down in any way.
    suspects = sorted(ended.items(), key=lambda each: not each[1].short_of_memory)
    for kind in _BY_BLAME:
        for rank, outcome in suspects:
            if outcome.kind == kind and not outcome.was_waiting:
                if kind == "error" and rank:
                    return replace(
                        outcome, value=outcome.value | {"message": f"{who(rank)}: {outcome.value['message']}"}
                    )
                return replace(outcome, who=who(rank))
        if kind == "stopped" and (absent := [rank for rank in range(size) if rank not in hosts]):
            return Outcome(
                "lost",
                cause=(
                    f"{', '.join(map(who, absent))} of {size} never arrived. Check that every node started the same "
                    "command, and that --out is on a file system that they share."
                ),
            )
    if silent := [rank for rank in hosts if rank not in ended]:
        return Outcome("lost", cause=f"{', '.join(map(who, silent))} {NO_SIGN_OF_LIFE}")
    first = next((each for each in ended.values() if each.cause), next(iter(ended.values())))
    waiting = f'Every rank was waiting for the others in the phase "{first.phase}" ({first.cause})'
    places = ", ".join(dict.fromkeys(hosts.values()))
    return Outcome("lost", cause=f"{waiting}, so the network between them has failed. They are on: {places}.")
