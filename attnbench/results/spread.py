"""How much a kernel's samples vary."""

from collections.abc import Sequence
from statistics import quantiles

NOISY_SPREAD = 0.10


def relative_spread(samples: Sequence[float]) -> float | None:
    """The interquartile range over the median."""
    if len(samples) < 2:
        return None
    low, middle, high = quantiles(samples, n=4, method="inclusive")
    return (high - low) / middle if middle else None
