"""Numbers and options as text. An absent number is a dash."""

import math
from collections.abc import Mapping
from typing import Any

from attnbench.problem.case import OPTIONS, PROBLEM_OPTIONS
from attnbench.results.speedup import unusual_cache

_NAMED_OPTIONS = (*(name for name in PROBLEM_OPTIONS if name not in ("mask", "head_mask")), "threads", "cache", "label")
_SPEAK_FOR_THEMSELVES = ("dtype", "mode", "layout", "label")


def format_number(value: float | None) -> str:
    """Three significant digits, with no exponent in the range that times and rates have."""
    if value is None:
        return "-"
    if not 1e-4 <= abs(value) < 1e7:
        return f"{value:.3g}"
    return f"{value:.{max(0, 2 - math.floor(math.log10(abs(float(f'{value:.3g}')))))}f}"


def format_ratio(value: float | None) -> str:
    return "-" if value is None else f"{format_number(value)}x"


def format_error(value: float | None) -> str:
    if value is None:
        return "-"
    return f"{value:.1e}".replace("e-0", "e-") if value else "0"


def format_duration(seconds: float | None) -> str:
    if not seconds:
        return "-"
    return f"{format_number(seconds)} s" if seconds >= 1 else f"{seconds * 1e3:.{0 if seconds >= 0.01 else 1}f} ms"


def format_bytes(size: float | None) -> str:
    if size is None:
        return "-"
    unit, name = next((pair for pair in ((1e9, "GB"), (1e6, "MB")) if size >= pair[0]), (1e3, "kB"))
    return f"{format_number(size / unit)} {name}"


def format_sparsity(sparsity: float) -> str:
    """With enough decimals that a mask with entries never reads as 100% sparse."""
    return f"{sparsity:.{max(2, -math.floor(math.log10(max(1 - sparsity, 1e-9))) - 2)}%}"


def counted(size: int, noun: str) -> str:
    return f"{size:,} {noun}" if size == 1 else f"{size:,} {noun}s"


def cosine_loss(result: Mapping[str, Any]) -> float | None:
    return None if result["cosine"] is None else max(0, 1 - result["cosine"])


def option_words(result: Mapping[str, Any]) -> dict[str, str]:
    """Each option that tells cases apart as a word, such as d=64. It is empty where the value goes without saying."""
    implied = {"dv": result["d"], "kv_heads": result["heads"], "batch": 1, "heads": 1, "dtype": None}
    values = {**result, "cache": unusual_cache(result)}
    if result["scale"] and result["d"] and math.isclose(result["scale"], result["d"] ** -0.5, rel_tol=1e-5):
        values["scale"] = None

    def word(name: str, value: Any) -> str:
        if value is None or value == implied.get(name, OPTIONS[name].default):
            return ""
        if value is True:
            return name
        if isinstance(value, list):
            value = ",".join(map(str, value))
        elif isinstance(value, float):
            value = f"{value:g}"
        return str(value) if name in _SPEAK_FOR_THEMSELVES else f"{name}={value}"

    return {name: word(name, values[name]) for name in _NAMED_OPTIONS}
