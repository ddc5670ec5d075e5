"""From files of results to one measurement for each case and kernel."""

import base64
import math
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np
from numpy.typing import NDArray

from attnbench.errors import InputError
from attnbench.problem.case import OPTIONS
from attnbench.reports.verdict import ENOUGH, Estimate, estimate
from attnbench.results.exports import printable
from attnbench.results.file import read_results
from attnbench.results.record import FAILURES, IDENTITY, Result

_OF_KERNEL = ("backend", "kernel", "kernel_arg")
_OF_CASE = tuple(name for name in IDENTITY if name not in (*_OF_KERNEL, "cache"))
_NAMED = (*(name for name in _OF_CASE if not name.endswith("_hash")), "inputs", "cache", "label")
_DEFAULT_CACHE = {"cpu": "warm", "gpu": "cold"}


@dataclass(frozen=True)
class Case:
    """What a row of a report stands for."""

    problem: str  # equal wherever the mask's entries and the options are
    machine: str | None
    label: str | None
    mask: str = field(compare=False)
    options: str = field(compare=False)  # those that tell it from the other cases

    @property
    def name(self) -> str:
        return f"{self.mask} {self.options}".strip()


class Measurement:
    """One kernel on one case. Results that repeat it with the same code are pooled, and older code's are left out."""

    def __init__(self, case: Case, kernel: str, results: list[Result]) -> None:
        results = sorted(results, key=lambda result: result["time"] or "")
        latest = results[-1]
        alike = [result for result in results if result["kernel_hash"] == latest["kernel_hash"]]
        # A kernel that is wrong only now and then is wrong.
        wrong = [r for r in alike if r["status"] == "wrong" and (r["tolerance"] or 0) >= (latest["tolerance"] or 0)]
        self.case, self.kernel, self.result = case, kernel, (wrong or alike)[-1]
        self.status: str = self.result["status"]
        self.superseded = len(results) - len(alike)
        self._timed = [result for result in alike if result["status"] == self.status == "ok"]
        medians = [ms for result in self._timed for ms in result["repeat_medians_ms"] or [result["median_ms"]]]
        self.runs = len(self._timed)
        self.process_medians: list[float] = medians
        self.median_ms: float = median(medians) if self.runs > 1 else latest["median_ms"] if medians else 0.0
        pooled = latest["median_ms"] / self.median_ms if medians else 0.0
        self.gflops: float = (latest["gflops"] or 0) * pooled
        self.gbps: float = (latest["gbps"] or 0) * pooled

    @property
    def failed(self) -> bool:
        return self.status in FAILURES

    @property
    def reason(self) -> str:
        return printable(self.result["reason"] or "")

    @property
    def time(self) -> Estimate:
        if len(self.process_medians) >= ENOUGH:
            return estimate([[ms] for ms in self.process_medians])
        return estimate([result["samples_ms"] or [result["median_ms"]] for result in self._timed])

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
        device, threads = self.result["device"], self.result["threads"]
        parts = self.case.label, device, f"{threads} thread{'s' * (threads != 1)}" * (self.result["backend"] == "cpu")
        return printable(", ".join(filter(None, parts))) if device else ""

    @property
    def setting(self) -> str:
        """Rates are comparable within one of these."""
        return f"{self.result['dtype']}, {self.hardware}"

    def thumbnail(self) -> NDArray[np.uint8]:
        """Square; the density of each cell, from 0 to 255."""
        cells = np.frombuffer(base64.b64decode(self.result["thumbnail"]), np.uint8)
        return cells.reshape(math.isqrt(len(cells)), -1)


def read_files(paths: Iterable[Path]) -> list[Result]:
    """A folder stands for its .jsonl files."""
    results = []
    found = (file for path in paths for file in (sorted(path.glob("*.jsonl")) if path.is_dir() else ()) or [path])
    for path in {file.resolve(): file for file in found}.values():
        if not (own := list(read_results(path))):
            raise InputError(f"{path} holds no results")
        for number, result in enumerate(own, 1):
            if result["status"] == "ok" and not (
                isinstance(ms := result["median_ms"], int | float) and 0 < ms < math.inf
            ):
                raise InputError(f"{path}, result {number}: its status is ok, but median_ms is {ms!r}")
        results += own
    return results


class Naming:
    """Short names for the cases and kernels of these results: each says only what the others do not share."""

    def __init__(self, results: list[Result]) -> None:
        read = [result for result in results if result["mask_hash"]] or results
        words = [_option_words(result) for result in {_problem(r) + repr(r["label"]): r for r in read}.values()]
        self._varying = [name for name in _NAMED if len({own[name] for own in words}) > 1]
        self.common = " ".join(filter(None, (words[0][name] for name in _NAMED if name not in self._varying)))
        self._machines = len({result["machine"] for result in read}) > 1
        self._backends = len({result["backend"] for result in read} - {None}) > 1
        self._gpus = len({result["device"] for result in read if result["backend"] == "gpu"} - {None}) > 1

    def case(self, result: Result, problem: str) -> Case:
        words = _option_words(result)
        shown = [words[name] for name in self._varying] + [f"on {result['host']}"] * self._machines
        options = printable(" ".join(filter(None, shown))) if result["mask_hash"] else ""
        return Case(problem, result["machine"], result["label"], printable(str(result["mask"])), options)

    def kernel(self, result: Result) -> str:
        place = ""
        if result["backend"] == "gpu" and (self._backends or self._gpus):
            place = f"({result['device'] if self._gpus and result['device'] else 'gpu'})"
        return printable(" ".join(filter(None, (result["kernel"], result["kernel_arg"], place))))

    def measurements(self, results: list[Result]) -> list[Measurement]:
        cases: dict[tuple[Any, ...], Case] = {}
        groups: dict[tuple[Case, str, str | None], list[Result]] = defaultdict(list)
        read = {result["mask"] for result in results if result["mask_hash"]}
        for result in results:
            if result["mask_hash"] or result["mask"] not in read:  # a mask that was read in the end is not unreadable
                if (key := (_problem(result), result["machine"], result["label"])) not in cases:
                    cases[key] = self.case(result, key[0])
                gpu = result["device"] if result["backend"] == "gpu" else None
                groups[cases[key], self.kernel(result), gpu].append(result)
        return [Measurement(case, kernel, own) for (case, kernel, _), own in groups.items()]


def _problem(result: Result) -> str:
    return repr([*(result[name] for name in _OF_CASE), _unusual_cache(result), result["mask_hash"] or result["mask"]])


def _unusual_cache(result: Result) -> str | None:
    return None if result["cache"] == _DEFAULT_CACHE.get(result["backend"]) else result["cache"]


def _option_words(result: Result) -> dict[str, str]:
    """Each option as a word, which is empty where the value goes without saying."""
    implied = {"dv": result["d"], "kv_heads": result["heads"], "batch": 1, "heads": 1, "dtype": None}
    values = result | {"cache": _unusual_cache(result)}
    if result["scale"] and result["d"] and math.isclose(result["scale"], result["d"] ** -0.5, rel_tol=1e-5):
        values["scale"] = None

    def word(name: str, value: Any) -> str:
        if value is None or value == implied.get(name, OPTIONS[name].default):
            return ""
        if name in ("dtype", "layout", "label") or value is True:
            return name if value is True else str(value)
        return f"{name}={','.join(map(str, value)) if isinstance(value, list) else value}"

    return {name: word(name, values[name]) for name in _NAMED}
