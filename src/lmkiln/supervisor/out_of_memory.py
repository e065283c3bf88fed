"""Answers a worker that ran out of memory with smaller micro-batches, for as long as there are any."""

from dataclasses import dataclass

from lmkiln.config.plan import Setup
from lmkiln.runs.folder import RunFolder
from lmkiln.supervisor.outcome import Outcome
from lmkiln.util.errors import LmkilnError

_MOST_SHRINKS_WITHOUT_A_PLAN = 3  # Without a plan, the supervisor can't see when the parts are as small as they go.


@dataclass
class Shrinker:
    """Lowers the run's need for memory by one notch after each such failure."""

    run: RunFolder
    unplanned_shrinks: int = 0  # Those that a worker must make itself, because there is no plan to record them in.
    _original_setup: Setup | None = None

    def shrink(self, outcome: Outcome) -> str:
        """Returns how the next worker will go on, or raises the error if nothing smaller can help."""
        plan = self.run.plan()
        if outcome.phase.startswith("checking"):  # The checks are tiny, and take no parts.
            raise _memory_error(outcome, "Even a tiny check found none free. Close other programs, and try again.")
        if plan is None:
            self.unplanned_shrinks += 1
            if self.unplanned_shrinks > _MOST_SHRINKS_WITHOUT_A_PLAN:
                raise _memory_error(outcome)
            return "in smaller parts"
        self._original_setup = self._original_setup or plan.setup.model_copy()
        change = plan.setup.shrink(plan.block_length)
        if change is None:  # Small parts didn't help, so they must not slow the run once memory is free.
            plan.setup.micro_batch_tokens = self._original_setup.micro_batch_tokens
            plan.setup.recompute_activations = self._original_setup.recompute_activations
        self.run.write_plan(plan)
        if change is None:
            raise _memory_error(outcome)
        return change


def _memory_error(outcome: Outcome, advice: str | None = None) -> LmkilnError:
    """Returns the error that ends a run for lack of memory."""
    advice = advice or (
        "Smaller parts did not help. Close other programs or get more memory, and run the command again, "
        "or start a new run with a smaller model or --data.length."
    )
    return LmkilnError(f"{outcome.describe()}\n{advice}")
