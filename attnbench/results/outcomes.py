"""How results ended, with noisy and disturbed times marked and counted wherever they are shown."""

from collections import Counter
from collections.abc import Iterable, Mapping
from typing import Any

from attnbench.results.formatting import counted

MARKS = {"noisy": "!", "disturbed": "?"}
_ADVICE = {
    "noisy": "quieten the machine, or raise --budget or --repeats.",
    "disturbed": "other work kept the kernel off its cores. Such a time is left out of speed-ups, means and figures.",
}


def outcome(result: Mapping[str, Any]) -> str:
    """The status, or in place of ok, noisy or disturbed."""
    return next((name for name in ("disturbed", "noisy") if result[name]), result["status"])


def time_mark(result: Mapping[str, Any]) -> str:
    return MARKS.get(outcome(result), "")


def mark_notes(results: Iterable[Mapping[str, Any]]) -> list[str]:
    counts = Counter(map(outcome, results))
    present = [name for name in MARKS if counts[name]]
    return [f"{MARKS[name]} marks {counted(counts[name], f'{name} time')}: {_ADVICE[name]}" for name in present]


def doubt_notes(results: Iterable[Mapping[str, Any]]) -> list[str]:
    """For CSV and JSON, which have fields in place of marks."""
    outcomes = list(map(outcome, results))
    return [f"{tally(outcomes)}; see the fields noisy and disturbed"] if MARKS.keys() & set(outcomes) else []


def tally(outcomes: Iterable[str]) -> str:
    """Such as `310 ok (152 noisy, 3 disturbed), 2 wrong`."""
    counts = Counter(outcomes)
    doubtful = {name: counts.pop(name) for name in MARKS if name in counts}
    counts += {"ok": sum(doubtful.values())}
    of_them = f" ({', '.join(f'{size:,} {name}' for name, size in doubtful.items())})" if doubtful else ""
    return ", ".join(f"{size:,} {name}{of_them if name == 'ok' else ''}" for name, size in counts.most_common())
