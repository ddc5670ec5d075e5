"""Whether a time has changed, given how much it wanders."""

import math
from collections.abc import Sequence
from typing import Literal, NamedTuple

import numpy as np

Verdict = Literal["faster", "slower", "same", "too noisy"]

# Memory placement and the machine's state stay fixed within a process, so its samples cannot show their effect.
_BETWEEN_PROCESSES = 1.05


class Estimate(NamedTuple):
    """A positive quantity, and the range in which another measurement of it would probably fall."""

    value: float
    low: float
    high: float

    def over(self, other: "Estimate") -> "Estimate":
        return Estimate(self.value / other.value, self.low / other.high, self.high / other.low)


def estimate(processes: Sequence[Sequence[float]]) -> Estimate:
    """From the samples of each process. With fewer than three processes, the spread within them has to stand in."""
    medians = np.sort([np.median(samples) for samples in processes])
    value, outer = float(np.median(medians)), (len(medians) - 1) // 4
    if len(medians) >= 3:
        return Estimate(value, float(medians[outer]), float(medians[-1 - outer]))
    lows, highs = zip(*(np.quantile(samples, [0.25, 0.75]) for samples in processes), strict=True)
    return Estimate(value, min(lows) / _BETWEEN_PROCESSES, max(highs) * _BETWEEN_PROCESSES)


def judge(ratio: Estimate, threshold: float) -> Verdict:
    """`ratio` is the new time over the old.

    A change counts when it passes the threshold and its whole range passes half of that. No change counts when the
    range rules out one of twice the threshold.
    """
    limit = math.log1p(threshold)
    change, low, high = map(math.log, ratio)
    if change > limit and low > limit / 2:
        return "slower"
    if change < -limit and high < -limit / 2:
        return "faster"
    return "same" if abs(change) <= limit and max(high, -low) <= 2 * limit else "too noisy"
