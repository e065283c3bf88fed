"""Decides which updates are safe to apply."""

import math

from lmkiln.runs.state import GuardState
from lmkiln.util.errors import LmkilnError

BAD_STEPS_BEFORE_ROLLBACK = 5  # Fewer may be only a run of hard batches.
ADVICE = "Start a new run with a lower rate (--optimizer.matrix-lr or --optimizer.lr), or with --precision fp32."


def is_spike(loss: float, guard: GuardState) -> bool:
    """Tells whether a loss is not a number, or far beyond what one hard batch gives. The margin is an estimate."""
    if guard.usual_loss is None:
        return False
    return not loss <= 1.5 * guard.usual_loss + 2 + 4 * guard.usual_swing


def why_skip(loss: float, gradient_norm: float, guard: GuardState) -> str | None:
    """Returns why the update must be skipped, or None. It also keeps the guard's counts and moving averages."""
    finite = math.isfinite(loss) and math.isfinite(gradient_norm)
    if not finite or is_spike(loss, guard):
        guard.bad_in_a_row += 1
        guard.skipped += 1
        return "spike" if finite else "non-finite"
    guard.bad_in_a_row = 0
    guard.usual_swing += 0.05 * (abs(loss - (guard.usual_loss or loss)) - guard.usual_swing)
    guard.usual_loss = loss if guard.usual_loss is None else 0.95 * guard.usual_loss + 0.05 * loss
    return None


def diverged(evidence: str) -> LmkilnError:
    """Returns the error that ends a run that has diverged."""
    return LmkilnError(f"Training has diverged: {evidence}.\n{ADVICE}")
