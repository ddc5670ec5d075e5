"""Whether a time has changed, given how much it wanders."""

import math
from collections.abc import Sequence
from typing import Literal, NamedTuple

import numpy as np

Verdict = Literal["faster", "slower", "same", "too noisy"]

ENOUGH = 3  # processes, or runs, for their spread to mean something
# A machine's state, such as where a virtual machine's cores lie, outlasts a run, whose spread then cannot show it.
_DRIFT = math.log(1.15)


class Estimate(NamedTuple):
    """A positive quantity, and the range in which another measurement of it would probably fall."""

    value: float
    low: float
    high: float

    def over(self, other: "Estimate") -> "Estimate":
        return Estimate(self.value / other.value, self.low / other.high, self.high / other.low)


def estimate(processes: Sequence[Sequence[float]]) -> Estimate:
    """From the samples of each process. With too few processes, the spread within them has to stand in."""
    medians = np.sort([np.median(samples) for samples in processes])
    if len(medians) >= ENOUGH:
        outer = (len(medians) - 1) // 4
        low, high = medians[outer], medians[-1 - outer]
    else:
        quartiles = np.array([np.quantile(samples, [0.25, 0.75]) for samples in processes])
        low, high = quartiles.min(), quartiles.max()
    return Estimate(float(np.median(medians)), float(low), float(high))


def judge(ratio: Estimate, threshold: float, runs: int) -> Verdict:
    """`ratio` is the new time over the old, from at least this many separate runs a side.

    A change counts when it passes the threshold and its whole range passes half of that, and drift. No change counts
    when the range rules out one of twice the threshold.
    """
    limit = math.log1p(threshold)
    proof = limit / 2 + (_DRIFT if runs < ENOUGH else 0)
    change, low, high = map(math.log, ratio)
    if change > limit and low > proof:
        return "slower"
    if change < -limit and high < -proof:
        return "faster"
    return "same" if abs(change) <= limit and max(high, -low) <= 2 * limit else "too noisy"
