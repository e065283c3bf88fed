"""Holds everything about a run's progress that is not a tensor. The fields' names are stored in checkpoints."""

from typing import Any

from pydantic import BaseModel

from lmkiln.config.units import Unit
from lmkiln.runs.loss_scale import LossScale
from lmkiln.scoring.findings import Findings


class Leg(BaseModel):
    """One pass through the schedule. Extending a run's budget starts another."""

    budget: str
    start: float = 0.0  # How much of the budget had been used when it began, in the budget's unit.
    start_factor: float | None = None  # Where the rate stood then, as a share of its peak.


class GuardState(BaseModel):
    """What the guard against loss spikes and non-finite updates has seen so far."""

    usual_loss: float | None = None
    usual_swing: float = 0.0  # Batches of like length can differ by far more than random ones.
    bad_in_a_row: int = 0
    last_good: tuple[int, int, int] | None = None  # That batch's position, blocks and row length.
    skipped: int = 0
    rollbacks: int = 0


class FirstStep(BaseModel):
    """The batch of the first update, and its loss before that update."""

    position: int
    blocks: int
    length: int
    loss: float


class TrainState(BaseModel):
    """The part of a checkpoint that is stored as JSON."""

    leg: Leg
    step: int = 0
    position: int = 0  # How many blocks or examples have been taken from the shuffled data.
    tokens: int = 0
    seconds: float = 0.0
    epochs: float = 0.0
    updates: int = 0  # The steps that were not skipped.
    stage: int = 0
    progress: float = 0.0  # Through the leg, at the start of the last step.
    factor: float = 0.0  # The last step's rate, as a share of its peak.
    loss: float | None = None
    frozen: str | None = None  # A hash of the weights that aren't trained, and so aren't in checkpoints.
    first_step: FirstStep | None = None
    initial_metrics: dict[str, float] | None = None
    initial_outputs: dict[str, str] = {}  # What the base model wrote, for the report.
    best_metrics: dict[str, float] | None = None
    best_findings: Findings = Findings()
    best_step: int | None = None
    validations_since_best: int = 0
    averaged: int = 0  # How many steps' weights the average holds.
    validation_seconds: float = 0.0
    metrics_bytes: int = 0  # The size of metrics.jsonl at this step.
    last_row: dict[str, Any] | None = None  # The last step's metrics, while they wait for the final validation.
    guard: GuardState = GuardState()
    loss_scale: LossScale | None = None  # Only in fp16.

    def used(self, unit: Unit) -> float:
        """Returns how much the run has spent, in this unit of a budget."""
        return {"seconds": self.seconds, "steps": self.step, "tokens": self.tokens, "epochs": self.epochs}[unit]
