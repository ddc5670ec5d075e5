"""Which kernel won: speed-ups, geometric means and wins."""

import math
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from functools import cached_property
from statistics import geometric_mean
from typing import NamedTuple

from attnbench.reports import selection
from attnbench.reports.labels import Labels
from attnbench.reports.measurements import Measurement, grouped
from attnbench.results.speedup import Baselines, CaseKey

_USUAL_BASELINES = ("torch-*", "numpy-flash", "numpy-dense", "cupy-dense")
Value = Callable[[Measurement], float | None]


class Choices(NamedTuple):
    """The options of `report` that say what to show."""

    baseline: str | None = None
    kernels: Sequence[str] = ()
    conditions: Sequence[str] = ()
    best_tuning: bool = False
    names: Sequence[str] = ()


def mean_of(measurements: Iterable[Measurement], value: Value) -> float | None:
    """Geometric, over the values that exist."""
    known = list(filter(None, map(value, measurements)))
    return geometric_mean(known) if known else None


class Contest:
    """The cases of one mode and type. Means are taken within it, since not every kernel has every type."""

    def __init__(self, name: str, measurements: list[Measurement]) -> None:
        self.name = name  # empty if it is the only one
        by_kernel = grouped((one for one in measurements if one.kernel), lambda one: one.kernel)
        timed = grouped((one for one in measurements if one.ms and one.result["pairs"] != 0), lambda one: one.case)
        kernels = {one.kernel for own in timed.values() for one in own}  # one with no time at all is not waited for
        self.shared_cases = {case for case, own in timed.items() if len(own) == len(kernels)}

        def rank(kernel: str) -> tuple[float, int]:
            own = by_kernel[kernel]
            return self.mean(own, lambda one: one.ms) or math.inf, -sum(bool(one.ms) for one in own)

        self.by_kernel = {kernel: by_kernel[kernel] for kernel in sorted(by_kernel, key=rank)}  # the fastest first

    def mean(self, own: Iterable[Measurement], value: Value) -> float | None:
        return mean_of((one for one in own if one.ms and one.case in self.shared_cases), value)


class Summary:
    def __init__(self, everything: list[Measurement], choices: Choices) -> None:
        self.best_tuning = choices.best_tuning
        self._baselines, self._baseline_names = Baselines(), _baseline_names(everything, choices.baseline)
        self._by_result = {id(one.result): one for one in everything}
        members = {name: selection.named(everything, name) for name in set(self._baseline_names.values())}
        for name, own in members.items():
            for one in own:
                self._baselines.add(name, one.result)
        self.chosen = selection.where(selection.of_kernels(everything, choices.kernels), choices.conditions)
        self.measurements = selection.best_tunings(self.chosen) if choices.best_tuning else self.chosen
        selection.rename([*{*everything, *self.measurements}], choices.names)
        self.timed = [one for one in self.measurements if one.ms]
        self.labels = Labels(self.measurements)
        self.baseline_words = self._describe_baseline(members)

    def _describe_baseline(self, members: dict[str, list[Measurement]]) -> str:
        words = []
        for name in dict.fromkeys(self._baseline_names[one.case] for one in self.measurements if one.status == "ok"):
            kernels = sorted({one.kernel for one in members[name] if one.status == "ok"}) or [name]
            if len(kernels) == 1:
                words += kernels
            elif len({one.result["kernel"] for one in members[name]}) > 1:
                words.append("the best peer" if name == selection.ALL_PEERS else f"the best {name}")
            else:  # its tunings or devices, which may have a display name
                own = next(one for one in members[name] if one.kernel == kernels[0])
                stem = own.kernel.replace(f" {own.result['kernel_arg']}", "")
                words.append(f"the best {stem}" if own.result["kernel_arg"] else stem)
        return " or ".join(words)

    @cached_property
    def by_case(self) -> dict[CaseKey, dict[str, Measurement]]:
        cases = grouped(self.measurements, lambda one: one.case)
        return {case: {one.kernel: one for one in own} for case, own in cases.items()}

    @cached_property
    def contests(self) -> list[Contest]:
        ran = (one for one in self.measurements if one.status != "skipped")
        groups = grouped(ran, lambda one: (one.result["mode"], one.case.dtype))
        varying = [len(set(values)) > 1 for values in zip(*groups, strict=True)]
        return [
            Contest(" ".join(word for word, varies in zip(key, varying, strict=True) if varies), own)
            for key, own in groups.items()
        ]

    @cached_property
    def kernels(self) -> list[str]:
        """Those that ran, the fastest first."""
        return list(dict.fromkeys(kernel for contest in self.contests for kernel in contest.by_kernel))

    def baseline(self, one: Measurement) -> Measurement | None:
        return self._by_result.get(id(self._baselines.find(self._baseline_names.get(one.case), one.result)))

    def speedup(self, one: Measurement) -> float | None:
        return self._baselines.speedup(self._baseline_names.get(one.case), one.result)

    def break_even(self, one: Measurement) -> float | None:
        """The calls after which the kernel, with its set-up, is ahead of the baseline with its own."""
        baseline = self.baseline(one)
        if not (baseline and one.ms) or baseline.result is one.result:
            return None
        if one.setup_ms is None or baseline.setup_ms is None:
            return None
        if one.ms >= baseline.ms:
            return math.inf
        return max(0, math.ceil((one.setup_ms - baseline.setup_ms) / (baseline.ms - one.ms)))

    @cached_property
    def winners(self) -> set[Measurement]:
        """Each case's fastest kernel. `auto` and the kernel that it chose are one, and win together."""
        winners = set()
        for own in self.by_case.values():
            passed = [one for one in own.values() if one.status == "ok"]
            if passed and all(one.ms for one in passed):  # a disturbed kernel may have been the fastest
                first = min(passed, key=lambda one: one.ms)
                winners |= {one for one in passed if one.ms == first.ms or _chose(one, first) or _chose(first, one)}
        return winners


def _chose(auto: Measurement, other: Measurement) -> bool:
    """`auto`'s detail starts with the name of its choice, and ends with that kernel's own detail."""
    detail = auto.result["detail"] or ""
    return (
        (auto.result["kernel"], detail.split(",")[0]) == ("auto", other.result["kernel"])
        and auto.result["backend"] == other.result["backend"]
        and (not other.result["kernel_arg"] or detail.endswith(other.result["detail"] or ""))
    )


def _baseline_names(measurements: list[Measurement], given: str | None) -> dict[CaseKey, str]:
    """For each case: the name given, or else the last that its results recorded, or else one that suits the report."""
    passed = [one for one in measurements if one.status == "ok"]
    if given:
        selection.require_named(passed, given, "--baseline")
        return {one.case: given for one in passed}
    by_time = sorted(passed, key=lambda one: one.results[-1]["time"] or "")
    recorded = {one.case: name for one in by_time for result in one.results if (name := result["baseline"])}
    candidates = (
        *(name for name, _ in Counter(recorded.values()).most_common(1)),
        *(name for name in _USUAL_BASELINES if selection.named(passed, name)),
        *(name for name, _ in Counter(one.result["kernel"] for one in passed).most_common(1)),
    )
    return {one.case: recorded.get(one.case, candidates[0]) for one in passed}
