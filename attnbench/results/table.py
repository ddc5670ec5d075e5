"""The results of one problem as people read them: in a terminal, or in Markdown."""

import math
import textwrap
from collections.abc import Callable, Sequence

from attnbench.results.exports import markdown_table, markdown_text, printable
from attnbench.results.record import Result


def number(value: float | None) -> str:
    """Three significant digits, with no exponent in the range that times and rates have."""
    if value is None:
        return "-"
    if not 1e-4 <= abs(value) < 1e7:
        return f"{value:.3g}"
    return f"{value:.{max(0, 2 - math.floor(math.log10(abs(float(f'{value:.3g}')))))}f}"


def _small(value: float | None) -> str:
    return "-" if value is None else f"{value:.1e}".replace("e-0", "e-") if value else "0"


def _duration(seconds: float | None) -> str:
    if not seconds:
        return "-"
    return f"{number(seconds)} s" if seconds >= 1 else f"{seconds * 1e3:.{0 if seconds >= 0.01 else 1}f} ms"


def _varies(results: Sequence[Result], field: str) -> bool:
    return len({result[field] for result in results}) > 1


def _heading(results: Sequence[Result]) -> list[str]:
    first, dtypes = results[0], ", ".join(dict.fromkeys(result["dtype"] for result in results))
    shape = [f"batch {first['batch']}", f"heads {first['heads']}"]
    shape += [f"KV heads {first['kv_heads']}"] * (first["kv_heads"] != first["heads"])
    shape += [f"d {first['d']}"] + [f"dv {first['dv']}"] * (first["dv"] != first["d"])
    shape += [dtypes] + ["causal"] * first["causal"] + [first["layout"]] * (first["layout"] != "bhsd")
    shape += [f"padding {first['padding']:g}"] * bool(first["padding"]) + ["padded tails"] * bool(first["lengths"])
    shape += [f"inputs {first['inputs']}"] * (first["inputs"] != "normal")
    devices = {
        result["device"]: f"{result['threads']} thread{'s' * (result['threads'] > 1)}, {result['cache']} cache"
        if result["backend"] == "cpu"
        else f"{result['cache']} cache"
        for result in results
        if result["device"]
    }
    return [
        f"{first['mask']}: {first['m']} x {first['n']}, {first['nnz']:,} entries, {_percent(first['sparsity'])} sparse",
        ", ".join(shape),
        *(f"{device}, {how}" for device, how in devices.items()),
    ]


def _baseline(results: Sequence[Result]) -> Result | None:
    """One for the whole table, so that types compare: in the first type, the named kernel or else the slowest."""
    timed = [r for r in results if r["median_ms"] and r["baseline"] in (None, r["kernel"])]
    return max((r for r in timed if r["dtype"] == timed[0]["dtype"]), key=lambda r: r["median_ms"], default=None)


def _name(result: Result, results: Sequence[Result]) -> str:
    shared = len({r["backend"] for r in results if r["kernel"] == result["kernel"]}) > 1
    return printable(result["kernel"] + f" ({result['backend']})" * shared)


def _full_name(result: Result, results: Sequence[Result]) -> str:
    return _name(result, results) + f" {result['dtype']}" * _varies(results, "dtype")


def _fastest_first(results: Sequence[Result]) -> list[Result]:
    return sorted(results, key=lambda r: (r["status"] == "skipped", r["median_ms"] or math.inf))


def _grid(results: Sequence[Result]) -> list[list[str]]:
    baseline = _baseline(results)
    columns: dict[str, Callable[[Result], str]] = {"kernel": lambda r: _name(r, results)}
    if _varies(results, "dtype"):
        columns["type"] = lambda r: r["dtype"]
    columns |= {
        "ms": lambda r: number(r["median_ms"]) if r["status"] == "ok" else r["status"],
        "±": lambda r: "-" if r["spread"] is None else f"{r['spread'] / 2:.0%}" + "!" * r["noisy"],
        "GFLOP/s": lambda r: number(r["gflops"]),
        "GB/s": lambda r: number(r["gbps"]),
        "speed-up": lambda r: f"{number(baseline['median_ms'] / r['median_ms'])}x" if baseline and r["gbps"] else "-",
        "error": lambda r: _small(r["error"]),
    }
    if any(result["cosine"] is not None for result in results):
        columns["1-cos"] = lambda r: _small(None if r["cosine"] is None else max(0, 1 - r["cosine"]))
        columns["L1"] = lambda r: _small(r["relative_l1"])
    return [list(columns), *([cell(result) for cell in columns.values()] for result in _fastest_first(results))]


def _setup(results: Sequence[Result]) -> list[list[str]]:
    stages = {"plan": "plan_s", "compile": "compile_s", "other": "prepare_s", "first call": "first_call_s"}
    rows = [
        [_full_name(result, results), *(_duration(result[field]) for field in stages.values())]
        for result in _fastest_first(results)
        if result["first_call_s"]
    ]
    return [["set-up", *stages], *rows] if rows else []


def _notes(results: Sequence[Result], left_out: Sequence[Result]) -> list[str]:
    unhappy: dict[str, list[str]] = {}
    for result in results:
        if result["status"] != "ok":
            unhappy.setdefault(f"{result['status']}: {result['reason']}", []).append(_full_name(result, results))
    notes = [f"{', '.join(names)} {why}" for why, names in unhappy.items()]
    notes += [
        f"{_full_name(r, results)} chose {r['detail']}." for r in results if r["kernel"] == "auto" and r["detail"]
    ]
    if baseline := _baseline(results):
        limits = {r["dtype"]: f"{r['tolerance']:.2g}" for r in results if r["status"] == "ok"}
        tolerance = ", ".join(limit + f" ({dtype})" * (len(limits) > 1) for dtype, limit in limits.items())
        notes.append(f"Speed-up is over {_full_name(baseline, results)}. Tolerance {tolerance}.")
        if baseline["checked_rows"] < baseline["m"]:
            notes.append(f"Only {baseline['checked_rows']} of each head's {baseline['m']} rows were checked.")
    if any(result["cosine"] is not None for result in results):
        notes.append("1-cos and L1 are the loss against unrounded inputs.")
    if probed := dict.fromkeys(result["dtype"] for result in results if result["probed"]):
        notes.append(f"In {', '.join(probed)} these inputs could hide a wrong kernel, so others were checked too.")
    if any(result["noisy"] for result in results):
        notes.append("! marks a noisy time: quieten the machine, or raise --budget or --repeats.")
    notes += dict.fromkeys(result["note"] for result in results if result["note"])
    return notes + left_out_notes(left_out)


def left_out_notes(left_out: Sequence[Result]) -> list[str]:
    names: dict[str, dict[str, None]] = {}
    for result in left_out:
        names.setdefault(result["reason"], {})[result["kernel"]] = None
    return [f"Left out {', '.join(kernels)}: {reason}" for reason, kernels in names.items()]


def _shared_setup(results: Sequence[Result]) -> str:
    gold = sum({result["dtype"]: result["gold_s"] for result in results if result["gold_s"]}.values())
    seconds = {"read": results[0]["read_s"], "build": results[0]["build_s"], "gold": gold}
    return "Shared set-up: " + (", ".join(f"{name} {_duration(s)}" for name, s in seconds.items() if s) or "none")


def _aligned(grid: Sequence[Sequence[str]], width: int) -> list[str]:
    """A name too long for its column gets a line of its own."""
    if not grid:
        return []
    widths = [max(map(len, column)) for column in zip(*grid, strict=True)]
    gap = "  " if sum(widths) + 2 * (len(widths) - 1) <= width or len(widths) <= 7 else " "
    room = min(widths[0], max(6, width - sum(len(gap) + size for size in widths[1:])))
    lines = []
    for name, *cells in grid:
        if len(name) > room:
            lines += wrapped(name, width)
        figures = (cell.rjust(size) for cell, size in zip(cells, widths[1:], strict=True))
        lines.append(gap.join([(name if len(name) <= room else "").ljust(room), *figures]))
    return [lines[0], "-" * len(lines[0]), *lines[1:], ""]


def wrapped(text: str, width: int) -> list[str]:
    return textwrap.wrap(printable(text), width, subsequent_indent="  ", break_on_hyphens=False)


def to_table(results: Sequence[Result], left_out: Sequence[Result] = (), width: int = 80) -> str:
    lines = [line for text in _heading(results) for line in wrapped(text, width)]
    lines += ["", *_aligned(_grid(results), width), *_aligned(_setup(results), width)]
    lines += [line for text in (_shared_setup(results), *_notes(results, left_out)) for line in wrapped(text, width)]
    return "\n".join(lines) + "\n"


def to_markdown(results: Sequence[Result], left_out: Sequence[Result] = ()) -> str:
    def bullets(texts: Sequence[str]) -> str:
        return "".join(f"- {markdown_text(text)}\n" for text in texts)

    tables = [markdown_table(grid[0], grid[1:]) for grid in (_grid(results), _setup(results)) if grid]
    return "\n".join(
        [bullets(_heading(results)), *tables, bullets([_shared_setup(results), *_notes(results, left_out)])]
    )


def _percent(sparsity: float) -> str:
    """With enough decimals that a mask with entries never reads as 100% sparse."""
    return f"{sparsity:.{max(2, -math.floor(math.log10(max(1 - sparsity, 1e-9))) - 2)}%}"
