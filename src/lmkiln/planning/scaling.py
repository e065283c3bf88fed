"""The reference point that the planner's rules scale from, and what they all share.

The rules' constants were tuned on two CPU cores, and benchmarks/sweep.py has checked them for runs of 1M to 8M
tokens. Beyond that they are extrapolations.
"""

import math

# The run at which the rates were tuned.
ANCHOR_TOKENS = 2.5e6
ANCHOR_BATCH = 2048
ANCHOR_WIDTH = 128

MANY_PASSES = 2.5  # From so many passes over the data, a run is guarded against overfitting. An estimate.
FEWEST_STEPS = 1000  # A batch grows to keep a device busy only while about this many steps are left.


def power_of_two(value: float, lowest: int, highest: int) -> int:
    """Returns the power of two that is nearest to `value`, kept within the bounds."""
    nearest = 2 ** round(math.log2(max(1, value)))
    return int(min(highest, max(lowest, nearest)))
