"""Speed-up, as the record, `run`'s table and `report` all give it: the baseline's median over the kernel's."""

from collections import defaultdict
from collections.abc import Mapping
from itertools import takewhile
from typing import Any, NamedTuple

from attnbench.problem.case import BASELINE_TYPES
from attnbench.results.record import IDENTITY

_OF_PROBLEM = tuple(name for name in IDENTITY if name not in ("dtype", "backend", "kernel", "kernel_arg", "cache"))
_DEFAULT_CACHE = {"cpu": "warm", "gpu": "cold"}


class CaseKey(NamedTuple):
    """Equal for the results of kernels that ran against each other."""

    problem: str  # the mask's entries, and all options but the type
    dtype: str
    machine: str | None
    label: str | None


def case_key(result: Mapping[str, Any]) -> CaseKey:
    problem = [*(result[name] for name in _OF_PROBLEM), unusual_cache(result), result["mask_hash"] or result["mask"]]
    return CaseKey(repr(problem), result["dtype"], result["machine"], result["label"])


def unusual_cache(result: Mapping[str, Any]) -> str | None:
    """None for a backend's default, so that a CPU and a GPU kernel with their defaults are in one case."""
    return None if result["cache"] == _DEFAULT_CACHE.get(result["backend"]) else result["cache"]


def usable_ms(result: Mapping[str, Any]) -> float | None:
    """The median, if it may enter a ratio, a mean or a figure."""
    return result["median_ms"] if result["status"] == "ok" and not result["disturbed"] else None


def speedup_over(baseline: Mapping[str, Any] | None, result: Mapping[str, Any]) -> float | None:
    return baseline["median_ms"] / ms if baseline and (ms := usable_ms(result)) else None


class Baselines:
    """The results that speed-ups are over. A baseline's name may stand for several kernels or tunings."""

    def __init__(self) -> None:
        self._results: dict[tuple[str | None, CaseKey], list[Mapping[str, Any]]] = defaultdict(list)

    def add(self, name: str, result: Mapping[str, Any]) -> None:
        if result["status"] != "skipped":
            self._results[name, case_key(result)._replace(dtype="")].append(result)

    def find(self, name: str | None, result: Mapping[str, Any]) -> Mapping[str, Any] | None:
        """The baseline's fastest result on this problem, on the same backend and in the same type.

        Where it did not run on that backend, the other stands in. Where it did not run in that type, an earlier one of
        BASELINE_TYPES does. There is none if a candidate was disturbed, since that one may have been the fastest.
        """
        found = self._results.get((name, case_key(result)._replace(dtype="")), [])
        found = [other for other in found if other["backend"] == result["backend"]] or found
        earlier = takewhile(lambda dtype: dtype != result["dtype"], BASELINE_TYPES)
        by_type = ([other for other in found if other["dtype"] == dtype] for dtype in (result["dtype"], *earlier))
        found = next(filter(None, by_type), [])
        passed = [other for other in found if other["status"] == "ok"]
        return min(passed, key=lambda other: other["median_ms"], default=None) if all(map(usable_ms, passed)) else None

    def speedup(self, name: str | None, result: Mapping[str, Any]) -> float | None:
        return speedup_over(self.find(name, result), result)

    def next_speedup(self, result: Mapping[str, Any]) -> float | None:
        """Over the baseline that the result names, for results that come one at a time with the baseline's first."""
        if result["baseline"] and result["kernel"] == result["baseline"]:
            self.add(result["baseline"], result)
        return self.speedup(result["baseline"], result)
