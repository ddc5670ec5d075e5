"""How long to warm up, how long to sample, and what the samples say."""

import math
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from statistics import median, quantiles
from typing import NamedTuple

_LEAST_WARMUP, _LEAST_SAMPLING = 0.01, 0.04  # seconds
_FEWEST, _ENOUGH, _MOST = 3, 10, 300  # samples
_STEADY, _STABLE = 0.03, 0.01
_THREADS, _GLANCE = Path("/proc/self/task"), 0.01
NOISY_SPREAD = 0.10


class Schedule(NamedTuple):
    warmup: int | None = None
    iters: int | None = None
    budget: float = 0.3  # seconds of sampling; warming up may take a third as long


def take_samples(
    sample: Callable[[], float], schedule: Schedule, clock: Callable[[], float] = time.perf_counter
) -> list[float]:
    """Milliseconds for each timed call."""
    if schedule.warmup is None:
        _warm_up(sample, schedule.budget / 3, clock)
    for _ in range(schedule.warmup or 0):
        sample()
    if schedule.iters is not None:
        return [sample() for _ in range(schedule.iters)]
    start, samples = clock(), [sample() for _ in range(_FEWEST)]
    while len(samples) < _MOST and (spent := clock() - start) < schedule.budget:
        if len(samples) >= _ENOUGH and spent >= _LEAST_SAMPLING and _is_stable(samples):
            break
        samples += [sample() for _ in range(min(1 + len(samples) // 10, _MOST - len(samples)))]
    return samples


def _warm_up(sample: Callable[[], float], budget: float, clock: Callable[[], float]) -> None:
    """Run ever longer batches until one is no faster than the last."""
    start, last, count = clock(), math.inf, 1
    while True:
        now, spent = median([sample() for _ in range(count)]), clock() - start
        if spent >= budget or (spent >= _LEAST_WARMUP and now >= last * (1 - _STEADY)):
            return
        last, count = now, count + 1 + count // 4


def _is_stable(samples: Sequence[float]) -> bool:
    """Whether the median's 95% confidence interval is narrow. It lies about sqrt(n) ranks to either side."""
    ordered, middle, reach = sorted(samples), len(samples) // 2, math.ceil(math.sqrt(len(samples)))
    return ordered[middle + reach] - ordered[middle - reach] <= 2 * _STABLE * ordered[middle]


def relative_spread(samples: Sequence[float]) -> float | None:
    """The interquartile range over the median."""
    if len(samples) < 2:
        return None
    low, middle, high = quantiles(samples, n=4, method="inclusive")
    return (high - low) / middle if middle else None


def wait_until_idle(patience: float = 1.0) -> bool:
    """Wait for threads that an earlier kernel left spinning. False if they never stop."""
    deadline = time.monotonic() + patience
    while _others_are_running():
        if time.monotonic() > deadline:
            return False
        time.sleep(0.001)
    return True


def _others_are_running() -> bool:
    if not _THREADS.exists():  # macOS
        used = time.process_time()
        time.sleep(_GLANCE)
        return time.process_time() - used > _GLANCE / 4
    running = 0
    for thread in _THREADS.iterdir():
        with suppress(OSError):  # it has just ended
            running += (thread / "stat").read_bytes().rpartition(b") ")[2].startswith(b"R")
    return running > 1
