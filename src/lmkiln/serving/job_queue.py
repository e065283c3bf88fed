"""The requests that wait for the model. Inputs of requests with the same options are taken together."""

import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from lmkiln.config.values import Options


class QueueFull(Exception):
    pass


class Event(NamedTuple):
    """Says that an input has more text, or its result, or that its request has failed."""

    kind: Literal["piece", "result", "error"]
    number: int
    value: Any


@dataclass(eq=False)
class Job:
    """Holds one request's inputs. `send` takes events to the thread that answers it."""

    run: Callable[[Sequence["Item"], Any], None]
    options: Options
    inputs: Sequence[Any]
    send: Callable[[Event], None]
    runs_alone: bool = False  # Seeded sampling would depend on the rest of its batch.
    is_wanted: bool = True
    taken: int = field(default=0, init=False)

    def goes_with(self, other: "Job") -> bool:
        if self.runs_alone or other.runs_alone:
            return self is other
        # An encoder-decoder samples only if it is asked to, so it matters which options were given.
        is_alike = self.options == other.options and self.options.model_fields_set == other.options.model_fields_set
        return is_alike and self.run == other.run


class Item(NamedTuple):
    job: Job
    number: int

    @property
    def input(self) -> Any:
        return self.job.inputs[self.number]

    def send(self, kind: Literal["piece", "result", "error"], value: Any) -> None:
        self.job.send(Event(kind, self.number, value))


class JobQueue:
    def __init__(self, most_waiting: int) -> None:
        self._most_waiting = most_waiting
        self._jobs: list[Job] = []
        self._changed = threading.Condition()
        self.running = 0  # Inputs in the batch at hand.
        self.batches = 0

    def __len__(self) -> int:
        return len(self._jobs)

    def put(self, job: Job) -> None:
        with self._changed:
            if len(self._jobs) >= self._most_waiting:
                raise QueueFull
            self._jobs.append(job)
            self._changed.notify()

    def drop(self, job: Job) -> None:
        """Ends any work on a job whose client has its answer, or has left."""
        job.is_wanted = False
        with self._changed:
            if job in self._jobs:
                self._jobs.remove(job)

    def take(self, size: int, seconds: float) -> list[Item]:
        """Returns the next batch, or none if nothing comes in time. It never waits for a batch to fill.

        Jobs give an input each in turn, and then go to the back, so that a large one holds up no other.
        """
        with self._changed:
            self.running = 0
            if not self._changed.wait_for(lambda: self._jobs, seconds):
                return []
            alike = [job for job in self._jobs if job.goes_with(self._jobs[0])][:size]
            batch: list[Item] = []
            while len(batch) < size and (unfinished := [job for job in alike if job.taken < len(job.inputs)]):
                for job in unfinished[: size - len(batch)]:
                    batch.append(Item(job, job.taken))
                    job.taken += 1
            self._jobs = [job for job in self._jobs if job not in alike]
            self._jobs += [job for job in alike if job.taken < len(job.inputs)]
            self.running = len(batch)
            self.batches += 1
            return batch
