"""Whether a time has changed, given how much it wanders."""

import math
from collections.abc import Sequence
from typing import Literal, NamedTuple

import numpy as np

Verdict = Literal["faster", "slower", "same", "too noisy"]

ENOUGH = 3  # processes, for their spread to mean something
# What one process may differ from the next by, which the spread of its own samples cannot show.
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
        # Other work only adds time, so a slow process is more often a stray than a fast one is.
        low, high = medians[(len(medians) - 1) // 8], medians[-1 - (len(medians) - 1) // 4]
    else:
        quartiles = np.array([np.quantile(samples, [0.25, 0.75]) for samples in processes])
        low, high = quartiles.min(), quartiles.max()
    return Estimate(float(np.median(medians)), float(low), float(high))


def mean_ratio(ratios: Sequence[float]) -> Estimate:
    """The geometric mean of independent ratios, with its 95% confidence interval.

    The highest and lowest fifths are dropped, and the interval is Tukey and McLaughlin's for such a trimmed mean.
    """
    from scipy.special import stdtrit

    logs, outer = np.sort(np.log(ratios)), len(ratios) // 5
    kept = logs[outer : len(logs) - outer]
    error = logs.clip(kept[0], kept[-1]).std(ddof=1) * math.sqrt(len(logs)) / len(kept)
    reach = stdtrit(len(kept) - 1, 0.975) * error
    return Estimate(*(math.exp(kept.mean() + offset) for offset in (0, -reach, reach)))


def judge(ratio: Estimate, threshold: float, processes: int) -> Verdict:
    """`ratio` is the new time over the old, from at least this many processes a side.

    A change counts when it passes the threshold and its whole range passes half of that; with few processes it
    must pass drift too. No change counts when the range rules out one of twice the threshold.
    """
    limit = math.log1p(threshold)
    proof = limit / 2 + (_DRIFT if processes < ENOUGH else 0)
    change, low, high = map(math.log, ratio)
    if change > limit and low > proof:
        return "slower"
    if change < -limit and high < -proof:
        return "faster"
    return "same" if abs(change) <= limit and max(high, -low) <= 2 * limit else "too noisy"
