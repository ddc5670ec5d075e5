"""Which kernel won: speed-ups, geometric means and wins."""

from collections import Counter, defaultdict
from dataclasses import dataclass
from fnmatch import fnmatchcase
from functools import cached_property
from statistics import geometric_mean
from typing import NamedTuple

from attnbench.errors import InputError
from attnbench.reports.measurements import Case, Measurement

_USUAL_BASELINES = ("torch-*", "numpy-flash", "numpy-dense", "cupy-dense")


class Standing(NamedTuple):
    kernel: str
    passed: int
    failed: int
    wins: int
    # Geometric means over the shared cases.
    median_ms: float | None
    gflops: float | None
    speedup: float | None


@dataclass
class Summary:
    measurements: list[Measurement]  # those to show
    common: str  # the options that all cases share
    baseline: str  # in words
    baseline_ms: dict[Case, dict[str, float]]

    @cached_property
    def by_case(self) -> dict[Case, dict[str, Measurement]]:
        table: dict[Case, dict[str, Measurement]] = defaultdict(dict)
        for one in self.measurements:
            table[one.case][one.kernel] = one
        return dict(table)

    @cached_property
    def timed(self) -> list[Measurement]:
        return [one for one in self.measurements if one.status == "ok"]

    @cached_property
    def fastest_ms(self) -> dict[Case, float]:
        return {case: min(by_backend.values()) for case, by_backend in _fastest(self.timed).items()}

    @cached_property
    def shared_cases(self) -> set[Case]:
        """Those that every kernel passed. A kernel that passed nothing is not waited for."""
        kernels, passes = {one.kernel for one in self.timed}, Counter(one.case for one in self.timed)
        return {case for case, count in passes.items() if count == len(kernels)}

    def speedup(self, one: Measurement) -> float | None:
        """Over the baseline on the kernel's own backend, where it ran on both."""
        if one.status != "ok" or not (by_backend := self.baseline_ms.get(one.case)):
            return None
        return by_backend.get(one.result["backend"], min(by_backend.values())) / one.median_ms

    def won(self, one: Measurement) -> bool:
        return one.status == "ok" and one.median_ms == self.fastest_ms[one.case]

    @cached_property
    def standings(self) -> list[Standing]:
        """The best kernel first."""
        by_kernel: dict[str, list[Measurement]] = defaultdict(list)
        for one in self.measurements:
            if one.kernel:
                by_kernel[one.kernel].append(one)
        standings = [self._standing(kernel, own) for kernel, own in by_kernel.items()]
        return sorted(standings, key=lambda standing: (-(standing.gflops or 0), -standing.wins, -standing.passed))

    def _standing(self, kernel: str, own: list[Measurement]) -> Standing:
        passed = [one for one in own if one.status == "ok"]
        shared = [one for one in passed if one.case in self.shared_cases]
        return Standing(
            kernel,
            len(passed),
            sum(one.failed for one in own),
            sum(map(self.won, passed)),
            _mean([one.median_ms for one in shared]),
            _mean([one.gflops for one in shared]),
            _mean([self.speedup(one) for one in shared]),
        )


def summarise(measurements: list[Measurement], common: str, baseline: str | None, kernels: list[str] | None) -> Summary:
    """`baseline` and `kernels` are names or globs. Of several baselines, each case takes the fastest."""
    timed = [one for one in measurements if one.status == "ok"]
    if baseline is None:
        usual = (name for name in _USUAL_BASELINES if any(fnmatchcase(one.kernel, name) for one in timed))
        most_run = (name for name, _ in Counter(one.kernel for one in timed).most_common(1))
        baseline = next(usual, None) or next(most_run, None)
    matched = select(timed, [baseline], "--baseline") if baseline else []
    names = sorted({one.kernel for one in matched})
    words = f"the best {baseline}" if len(names) > 1 else "".join(names)
    return Summary(
        select(measurements, kernels, "--kernel") if kernels else measurements, common, words, _fastest(matched)
    )


def select(measurements: list[Measurement], patterns: list[str], option: str) -> list[Measurement]:
    names, chosen = {one.kernel for one in measurements}, set()
    for pattern in patterns:
        if not (found := names & {pattern} or {name for name in names if fnmatchcase(name, pattern)}):
            raise InputError(f"{option} {pattern} matches no kernel with a result: {', '.join(sorted(names))}")
        chosen |= found
    return [one for one in measurements if one.kernel in chosen]


def _fastest(timed: list[Measurement]) -> dict[Case, dict[str, float]]:
    """The least time for each case and backend."""
    fastest: dict[Case, dict[str, float]] = {}
    for one in sorted(timed, key=lambda one: -one.median_ms):
        fastest.setdefault(one.case, {})[one.result["backend"]] = one.median_ms
    return fastest


def _mean(values: list[float | None]) -> float | None:
    known = [value for value in values if value]
    return geometric_mean(known) if known else None
