"""fp16 can't hold the small gradients of a mean over many targets, so the loss is scaled up for the backward pass."""

from pydantic import BaseModel

_FIRST = 2.0**16  # As in torch.amp.GradScaler, which also halves and doubles.
_LEAST = 1.0  # Below this, scaling would only lose gradients.
_MOST = 2.0**24  # This only bounds the doubling.
_STEPS_BEFORE_DOUBLING = 200  # An estimate. GradScaler waits 2,000 steps, which is longer than many runs here.


class LossScale(BaseModel):
    """The dynamic loss scale. It is part of a checkpoint's state, so that a resumed run is the same run."""

    value: float = _FIRST
    steps: int = 0  # Since it last changed.

    def lower(self) -> bool:
        """Halves the scale after an overflow.

        If it was at its least already, it was not to blame. Then this resets it, and returns False.
        """
        if self.value <= _LEAST:
            self._set(_FIRST)
            return False
        self._set(self.value / 2)
        return True

    def count_good_step(self) -> None:
        """Counts a step without an overflow, and doubles the scale after enough of them."""
        self.steps += 1
        if self.steps >= _STEPS_BEFORE_DOUBLING:
            self._set(min(_MOST, 2 * self.value))

    def _set(self, value: float) -> None:
        self.value = value
        self.steps = 0
