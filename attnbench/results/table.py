"""What `run` prints: the results of each problem, with its types side by side."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from attnbench.results.formatting import (
    cosine_loss,
    counted,
    format_bytes,
    format_duration,
    format_error,
    format_number,
    format_ratio,
    format_sparsity,
    option_words,
)
from attnbench.results.layout import Block, Cell, Table
from attnbench.results.outcomes import mark_notes, time_mark
from attnbench.results.record import Result
from attnbench.results.speedup import Baselines, case_key, speedup_over, usable_ms

# How it starts, as text or as Markdown, and so what `-o` may replace.
SIGNATURE = rb"\A.*(\n  .*)*?:\s+\d+\s+x\s+\d+,\s+[\d,]+\s+entries,\s+[\d.]+%\s+sparse\n"
SETUP_FIELDS = {"plan": "plan_s", "compile": "compile_s", "other": "prepare_s", "first call": "first_call_s"}
LOSS_NOTE = "1-cos and L1 are the loss against unrounded inputs."
_WAYS_TO_MEASURE = ("baseline", "check", "warmup", "iters", "budget", "repeats", "timeout")


def stages_table(titles: Sequence[str], named: Iterable[tuple[Sequence[str], Result]], caption: str = "") -> Table:
    """A row for each result that has stages, after the cells that name it."""
    staged = [(names, result["stages_ms"]) for names, result in named if result["stages_ms"]]
    stages = list(dict.fromkeys(stage for _, times in staged for stage in times))
    rows = [[*names, *(format_number(times.get(stage)) for stage in stages)] for names, times in staged]
    return Table([*titles, *stages], rows, range(len(titles), len(titles) + len(stages)), caption)


def left_out_notes(left_out: Sequence[Result]) -> list[str]:
    names: dict[str, dict[str, None]] = {}
    for result in left_out:
        names.setdefault(result["reason"], {})[result["kernel"]] = None
    return [f"Left out {', '.join(kernels)}: {reason}" for reason, kernels in names.items()]


def run_blocks(results: Sequence[Result], left_out: Sequence[Result] = ()) -> list[Block]:
    """Tables and notes for each problem, and for each way of measuring it if there are several."""
    varying = [name for name in _WAYS_TO_MEASURE if len({result[name] for result in results}) > 1]
    problems: dict[object, list[Result]] = {}
    for result in results:
        problems.setdefault((case_key(result)._replace(dtype=""), *map(result.get, varying)), []).append(result)
    blocks = [block for own in problems.values() for block in _OneProblem(own, varying).blocks()]
    return [*blocks, left_out_notes(left_out)]


class _OneProblem:
    def __init__(self, results: list[Result], also_named: Sequence[str]) -> None:
        self._results, self._also_named = results, also_named
        self._ranked = sorted(results, key=lambda r: (r["status"] == "skipped", r["median_ms"] or math.inf))
        self._types = list(dict.fromkeys(result["dtype"] for result in results))
        self._has_loss = any(result["cosine"] is not None for result in results)
        self._baselines = Baselines()
        for result in results:
            if result["kernel"] == result["baseline"]:
                self._baselines.add(result["baseline"], result)
        timed = list(filter(usable_ms, results))
        of_first_type = (result for result in timed if result["dtype"] == timed[0]["dtype"])
        self._slowest = max(of_first_type, key=lambda result: result["median_ms"], default=None)

    def _baseline(self, result: Result) -> Mapping[str, Any] | None:
        return self._baselines.find(result["baseline"], result) if result["baseline"] else self._slowest

    def blocks(self) -> list[Block]:
        stages = stages_table(["stages, ms"], (([self._full_name(result)], result) for result in self._ranked))
        return [self._heading(), self._times(), self._setup(), stages, self._notes()]

    def _name(self, result: Result) -> str:
        """With its tuning and its backend, where those tell it from another row."""
        same = [other for other in self._results if other["kernel"] == result["kernel"]]
        words = [result["kernel"]]
        if len({other["kernel_arg"] for other in same}) > 1:
            words.append(result["kernel_arg"])
        if len({other["backend"] for other in same}) > 1:
            words.append(f"({result['backend']})")
        return " ".join(filter(None, words))

    def _full_name(self, result: Result) -> str:
        return f"{self._name(result)} {result['dtype']}" if len(self._types) > 1 else self._name(result)

    def _heading(self) -> list[str]:
        first = self._results[0]
        words = option_words(first)
        words |= {name: f"{name}={first[name]}" for name in ("batch", "heads", "d", *self._also_named)} | {
            "dtype": ", ".join(self._types)
        }
        if first["inputs"] == first["mask"]:
            words["inputs"] = ""
        order = dict.fromkeys(["batch", "heads", "kv_heads", "d", "dv", "dtype", *words])
        options = [words[name].replace("=", " ", 1) for name in order if name not in ("threads", "cache")]
        devices = {}
        for result in self._results:
            if result["device"]:
                threads = counted(result["threads"], "thread") if result["backend"] == "cpu" else None
                devices[result["device"]] = ", ".join(filter(None, (threads, f"{result['cache']} cache")))
        size = f"{first['m']} x {first['n']}, {first['nnz']:,} entries, {format_sparsity(first['sparsity'])} sparse"
        lines = [f"{first['mask']}: {size}", ", ".join(filter(None, options))]
        return lines + [f"{device}, {how}" for device, how in devices.items()]

    def _times(self) -> Table:
        names: dict[str, Callable[[Result], str | Cell]] = {"kernel": self._name}
        if len(self._types) > 1:
            names["type"] = lambda r: r["dtype"]
        columns = names | {
            "ms": lambda r: format_number(r["median_ms"]) if r["status"] == "ok" else r["status"],
            "±": lambda r: Cell("-" if r["spread"] is None else f"{r['spread'] / 2:.0%}", mark=time_mark(r)),
            "GFLOP/s": lambda r: format_number(r["gflops"]),
            "GB/s": lambda r: format_number(r["gbps"]),
            "speed-up": lambda r: format_ratio(speedup_over(self._baseline(r), r)),
            "error": lambda r: format_error(r["error"]),
        }
        if self._has_loss:
            columns["1-cos"] = lambda r: format_error(cosine_loss(r))
            columns["L1"] = lambda r: format_error(r["relative_l1"])
        rows = [[cell(result) for cell in columns.values()] for result in self._ranked]
        return Table(list(columns), rows, range(len(names), len(columns)))

    def _setup(self) -> Table:
        rows = [
            [
                self._full_name(result),
                *(format_duration(result[field]) for field in SETUP_FIELDS.values()),
                format_bytes(result["peak_bytes"]),
            ]
            for result in self._ranked
            if result["first_call_s"]
        ]
        return Table(["set-up", *SETUP_FIELDS, "peak memory"], rows, range(1, len(SETUP_FIELDS) + 2))

    def _notes(self) -> list[str]:
        results = self._results
        gold = sum({result["dtype"]: result["gold_s"] for result in results if result["gold_s"]}.values())
        shared = {"read": results[0]["read_s"], "build": results[0]["build_s"], "gold": gold}
        spent = ", ".join(f"{name} {format_duration(seconds)}" for name, seconds in shared.items() if seconds)
        notes = [f"Shared set-up: {spent or 'none'}"]
        unhappy: dict[str, list[str]] = {}
        for result in results:
            if result["status"] != "ok":
                unhappy.setdefault(f"{result['status']}: {result['reason']}", []).append(self._full_name(result))
        notes += [f"{', '.join(names)} {why}" for why, names in unhappy.items()]
        notes += [
            f"{self._full_name(r)} chose {r['detail']}." for r in results if r["kernel"] == "auto" and r["detail"]
        ]
        if passed := [result for result in results if result["status"] == "ok"]:
            notes.append(f"{self._baseline_note(passed)} Tolerance {self._tolerances(passed)}.")
            if passed[0]["checked_rows"] < passed[0]["m"]:
                notes.append(f"Only {passed[0]['checked_rows']} of each head's {passed[0]['m']} rows were checked.")
        if self._has_loss:
            notes.append(LOSS_NOTE)
        if probed := dict.fromkeys(result["dtype"] for result in results if result["probed"]):
            notes.append(f"In {', '.join(probed)} these inputs could hide a wrong kernel, so others were checked too.")
        return [*notes, *mark_notes(results), *dict.fromkeys(result["note"] for result in results if result["note"])]

    def _baseline_note(self, passed: list[Result]) -> str:
        used: dict[str, dict[str, None]] = {}
        for result in passed:
            if baseline := self._baseline(result):
                used.setdefault(self._full_name(dict(baseline)), {})[result["dtype"]] = None
        if not used:
            return "There is no speed-up, since the baseline has no undisturbed time."
        if len(used) > 1 and len(self._types) > 1:
            return f"Speed-up is over {'; '.join(f'{name} for ' + ', '.join(types) for name, types in used.items())}."
        return f"Speed-up is over {' and '.join(used)}."

    def _tolerances(self, passed: list[Result]) -> str:
        limits = {result["dtype"]: f"{result['tolerance']:.2g}" for result in passed}
        return ", ".join(f"{limit} ({dtype})" if len(limits) > 1 else limit for dtype, limit in limits.items())
