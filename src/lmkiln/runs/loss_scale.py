"""fp16 can't hold the small gradients of a mean over many targets, so the loss is scaled up for the backward pass."""

from pydantic import BaseModel

_FIRST, _LEAST, _MOST = 2.0**16, 1.0, 2.0**24
_STEPS_BEFORE_DOUBLING = 200


class LossScale(BaseModel):
    value: float = _FIRST
    steps: int = 0  # Since it last changed.

    def lower(self) -> bool:
        """After an overflow. False if it is as low as it goes, so that the scale was not to blame."""
        if self.value <= _LEAST:
            self.value, self.steps = _FIRST, 0
            return False
        self.value, self.steps = self.value / 2, 0
        return True

    def count_good_step(self) -> None:
        self.steps += 1
        if self.steps >= _STEPS_BEFORE_DOUBLING:
            self.value, self.steps = min(_MOST, 2 * self.value), 0
