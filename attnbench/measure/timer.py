"""How long to warm up, how long to sample, when to try again, and what the samples say."""

import math
import time
from collections.abc import Callable, Sequence
from statistics import median
from typing import NamedTuple

from attnbench.disturbance import lost_share, read_counters, used_more_than

_LEAST_WARMUP, _LEAST_SAMPLING = 0.01, 0.04  # seconds
_FEWEST, _ENOUGH, _MOST = 3, 10, 300  # samples
_STEADY, _STABLE = 0.03, 0.01
_DISTURBED_SHARE = 0.15  # a quiet machine loses about 1%, and one beside a busy process over half
_FIXED_COUNT_TRIES = 5
_PAUSE = 0.05  # seconds between tries, in which spinning threads fall asleep, so that they are placed afresh


class Schedule(NamedTuple):
    warmup: int | None = None
    iters: int | None = None
    budget: float = 0.3  # seconds of sampling; warming up may take a third as long
    patience: float = 0.0  # seconds for which a disturbed sampling is tried again


class Timing(NamedTuple):
    samples: list[float]
    disturbed: bool = False  # in every try
    too_many_threads: bool = False


def sample_undisturbed(sample: Callable[[], float], schedule: Schedule, threads: int) -> Timing:
    """The first sampling in which the kernel had its cores, or else the one that lost least."""
    tries: list[tuple[float, list[float]]] = []
    deadline = math.inf
    while True:
        before = read_counters()
        samples, after = take_samples(sample, schedule), read_counters(since=before)
        if (lost := lost_share(before, after, threads)) < _DISTURBED_SHARE:
            return Timing(samples, too_many_threads=used_more_than(threads, before, after))
        tries.append((lost, samples))
        deadline = min(deadline, after.wall + schedule.patience)
        if after.wall >= deadline or (schedule.iters and len(tries) == _FIXED_COUNT_TRIES):
            return Timing(min(tries)[1], disturbed=True)
        time.sleep(_PAUSE)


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
