"""From files of results to one measurement for each case and kernel."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable
from pathlib import Path
from statistics import median
from typing import TypeVar

from attnbench.errors import InputError
from attnbench.reports.verdict import ENOUGH, Estimate, estimate
from attnbench.results.file import read_results
from attnbench.results.formatting import counted
from attnbench.results.record import FAILURES, Result
from attnbench.results.speedup import case_key, usable_ms
from attnbench.results.table import SETUP_FIELDS

Item = TypeVar("Item")
Key = TypeVar("Key")


def grouped(items: Iterable[Item], key: Callable[[Item], Key]) -> dict[Key, list[Item]]:
    groups = defaultdict(list)
    for item in items:
        groups[key(item)].append(item)
    return dict(groups)


class Measurement:
    """One kernel on one case, from all the results that repeat it with the latest code.

    `result` stands for them all. If one of them failed, it is that failure: a kernel that fails now and then fails.
    """

    def __init__(self, kernel: str, results: list[Result]) -> None:
        self.kernel = kernel  # with its tuning and its device, where those matter
        self.results = sorted(results, key=lambda result: result["time"] or "")
        latest = self.results[-1]
        self.case = case_key(latest)
        same_code = [result for result in self.results if _code(result) == _code(latest)]
        self.superseded = len(results) - len(same_code)
        failures = [result for result in same_code if result["status"] in FAILURES and not _excused(result, latest)]
        self._timed = [] if failures or latest["status"] != "ok" else list(filter(usable_ms, same_code))
        self.process_medians = [ms for r in self._timed for ms in r["repeat_medians_ms"] or [r["median_ms"]]]
        self.result = (failures or self._timed or same_code)[-1]
        if len(self._timed) > 1:
            ms = median(self.process_medians)
            rates = {name: (self.result[name] or 0) * self.result["median_ms"] / ms for name in ("gflops", "gbps")}
            self.result = self.result | rates | {"median_ms": ms, "noisy": any(r["noisy"] for r in self._timed)}
        self.status: str = self.result["status"]
        self.ms = usable_ms(self.result) or 0.0

    @property
    def failed(self) -> bool:
        return self.status in FAILURES

    @property
    def disturbed(self) -> bool:
        return self.status == "ok" and not self.ms

    @property
    def noisy(self) -> bool:
        return bool(self.ms and self.result["noisy"])

    @property
    def time(self) -> Estimate:
        if len(self.process_medians) >= ENOUGH:
            return estimate([[ms] for ms in self.process_medians])
        return estimate([result["samples_ms"] or [result["median_ms"]] for result in self._timed])

    @property
    def setup_ms(self) -> float | None:
        """All that comes before the calls are at their speed."""
        if self.status != "ok" or self.result["first_call_s"] is None:
            return None
        seconds = sum(self.result[field] or 0 for field in SETUP_FIELDS.values())
        return 1e3 * seconds - min(self.result["median_ms"], 1e3 * self.result["first_call_s"])

    @property
    def peak_mb(self) -> float | None:
        return None if self.result["peak_bytes"] is None else self.result["peak_bytes"] / 1e6

    @property
    def density(self) -> float | None:
        """The share of pairs that is kept, after causal and padding."""
        area = math.prod(self.result[name] or 0 for name in ("batch", "heads", "m", "n"))
        return self.result["pairs"] / area if area and self.result["pairs"] is not None else None

    @property
    def system(self) -> tuple[str | None, str | None]:
        """Times are comparable within one of these."""
        return self.case.machine, self.result["device"]

    @property
    def hardware(self) -> str:
        if not self.result["device"]:
            return ""
        threads = counted(self.result["threads"], "thread") if self.result["backend"] == "cpu" else None
        return ", ".join(filter(None, (self.case.label, self.result["device"], threads)))


def _code(result: Result) -> tuple[object, ...]:
    return result["kernel_hash"], result["target"], result["blas"]


def _excused(failure: Result, latest: Result) -> bool:
    """Whether it failed only by a limit that the latest run has raised."""
    if failure["status"] == "timeout":
        return (failure["timeout"] or 0) < (latest["timeout"] or 0)
    return failure["status"] == "wrong" and (
        (failure["tolerance"] or 0) < (failure["error"] or 0) <= (latest["tolerance"] or 0)
    )


def read_files(paths: Iterable[Path]) -> list[Result]:
    """A folder stands for its .jsonl files."""
    results = []
    found = (file for path in paths for file in (sorted(path.glob("*.jsonl")) if path.is_dir() else ()) or [path])
    for path in {file.resolve(): file for file in found}.values():
        if path.is_dir():
            raise InputError(f"the folder {path} holds no .jsonl file")
        if not (own := list(read_results(path))):
            raise InputError(f"{path} holds no results")
        for number, result in enumerate(own, 1):
            if result["status"] == "ok" and not (
                isinstance(ms := result["median_ms"], int | float) and 0 < ms < math.inf
            ):
                raise InputError(f"{path}, result {number}: its status is ok, but median_ms is {ms!r}")
        results += own
    return results


def measurements_of(results: list[Result]) -> list[Measurement]:
    read = [result for result in results if result["mask_hash"]]
    several_backends = len({result["backend"] for result in read} - {None}) > 1
    several_gpus = len({result["device"] for result in read if result["backend"] == "gpu"} - {None}) > 1

    def kernel_name(result: Result) -> str:
        place = None
        if result["backend"] == "gpu" and (several_backends or several_gpus):
            place = f"({result['device']})" if several_gpus and result["device"] else "(gpu)"
        return " ".join(filter(None, (result["kernel"], result["kernel_arg"], place)))

    readable = {result["mask"] for result in read}  # a mask that was read in the end is not unreadable
    kept = (result for result in results if result["mask_hash"] or result["mask"] not in readable)
    groups = grouped(kept, lambda result: (case_key(result), kernel_name(result)))
    return [Measurement(kernel, own) for (_, kernel), own in groups.items()]
