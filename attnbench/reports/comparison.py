"""Two sets of results, case by case."""

from collections import Counter
from collections.abc import Sequence
from typing import Any, NamedTuple

from attnbench.errors import InputError
from attnbench.reports.labels import Labels
from attnbench.reports.measurements import Measurement, grouped, measurements_of
from attnbench.reports.verdict import ENOUGH, Estimate, judge, mean_ratio
from attnbench.results.formatting import counted, format_number
from attnbench.results.layout import Block, Cell, Table
from attnbench.results.outcomes import mark_notes, time_mark
from attnbench.results.record import Result

REGRESSIONS = ("slower", "broken", "missing")
_ORDER = (*REGRESSIONS, "too noisy", "faster", "fixed", "same", "no verdict", "new")
_REFERENCE, _OTHER_MACHINE = "the reference", "another machine"


class Change(NamedTuple):
    old: Measurement | None
    new: Measurement | None
    verdict: str
    ratio: Estimate | None = None  # the new time over the old
    note: str = ""

    @property
    def subject(self) -> Measurement:
        either = self.new or self.old
        assert either
        return either

    @property
    def undecided(self) -> bool:
        """Both sides have a time, and it is not known how they compare."""
        both_ran = bool(self.old and self.new and self.old.status == self.new.status == "ok")
        return both_ran and self.verdict in ("too noisy", "no verdict") and self.note != _REFERENCE


class Comparison:
    def __init__(self, changes: list[Change], basis: str, advice: list[str]) -> None:
        """`basis` says how the times were judged."""
        self.changes = sorted(changes, key=lambda c: (_ORDER.index(c.verdict), -c.ratio.value if c.ratio else 0))
        self._basis, self._advice = basis, advice
        self._labels = Labels(change.subject for change in changes)

    def as_rows(self) -> list[dict[str, Any]]:
        def row(change: Change) -> dict[str, Any]:
            one, sides = change.subject, {"old_ms": change.old, "new_ms": change.new}
            names = {"mask": one.result["mask"], "options": self._labels.options[one.case], "kernel": one.kernel}
            times = {name: side.result["median_ms"] if side else None for name, side in sides.items()}
            ratios = dict(zip(("ratio", "ratio_low", "ratio_high"), change.ratio or (None,) * 3, strict=True))
            return names | {"verdict": change.verdict, "note": change.note} | times | ratios

        return list(map(row, self.changes))

    def as_blocks(self) -> list[Block]:
        def row(change: Change) -> list[str | Cell]:
            times = [
                Cell(format_number(side.result["median_ms"]), mark=time_mark(side.result)) if side else Cell("-")
                for side in (change.old, change.new)
            ]
            shift, details = "-", [change.note]
            if ratio := change.ratio:
                shift = f"{ratio.value - 1:+.0%}"
                if change.verdict != "same":
                    details.insert(0, f"{ratio.low - 1:+.0%} to {ratio.high - 1:+.0%}")
            detail = "; ".join(filter(None, details))
            verdict = f"{change.verdict} ({detail})" if detail else change.verdict
            return [self._labels[change.subject.case], change.subject.kernel, *times, shift, verdict]

        titles = ["case", "kernel", "old ms", "new ms", "change", "verdict"]
        counts = Counter(change.verdict for change in self.changes)
        lines = [f"Every case: {self._labels.shared}"] if self._labels.shared else []
        lines.append(f"{', '.join(f'{size:,} {verdict}' for verdict, size in counts.items())} ({self._basis})")
        marks = mark_notes(side.result for change in self.changes for side in (change.old, change.new) if side)
        return [Table(titles, list(map(row, self.changes)), range(2, 5)), [*lines, *marks, *self._advice]]


def compare_measurements(
    old: list[Measurement], new: list[Measurement], threshold: float, relative_to: str | None = None
) -> Comparison:
    """Raises InputError when the two share no case."""
    before, after = grouped(old, _identity), grouped(new, _identity)
    if not before.keys() & after.keys():
        raise InputError("the old and new results share no case: none has the same mask, options, threads and kernel")
    if relative_to and not all(any(one.kernel == relative_to for one in side) for side in (old, new)):
        names = ", ".join(sorted({one.kernel for one in old} & {one.kernel for one in new}))
        raise InputError(f"--relative-to {relative_to} is not a kernel that both sides have: {names}")
    references = [{one.case: one for one in side if one.kernel == relative_to} for side in (old, new)]

    def change(first: Measurement | None, second: Measurement | None) -> Change:
        if settled := _change_of_status(first, second):
            return settled
        assert first
        assert second
        sides = [first, second]
        if second.kernel == relative_to:
            return Change(first, second, "no verdict", note=_REFERENCE)
        if relative_to:
            found = [own.get(one.case) for own, one in zip(references, sides, strict=True)]
            sides += [one for one in found if one and one.status == "ok"]
            if len(sides) < 4:
                return Change(first, second, "no verdict", note=f"{relative_to} has no time for this case")
        elif first.system != second.system:
            return Change(first, second, "no verdict", note=_OTHER_MACHINE)
        if any(one.disturbed for one in sides):
            return Change(first, second, "no verdict", note="disturbed")
        ratio = second.time.over(first.time)
        if relative_to:
            ratio = ratio.over(sides[3].time.over(sides[2].time))
        return Change(first, second, judge(ratio, threshold, min(len(one.process_medians) for one in sides)), ratio)

    changes = [change(*pair) for key in before | after for pair in _pairs(before.get(key, []), after.get(key, []))]
    basis = f"threshold {threshold * 100:g}%" + (f", in times relative to {relative_to}" if relative_to else "")
    return Comparison(changes, basis, _advice(changes))


def judge_rounds(ratios: Sequence[float], threshold: float) -> str:
    return judge(mean_ratio(ratios), threshold, len(ratios)) if len(ratios) >= ENOUGH else "too noisy"


def compare_turns(matches: Sequence[tuple[Sequence[list[Result]], list[float]]], threshold: float) -> Comparison:
    """For each case, the results of the old and the new kernel's turns, and each round's ratio.

    A disturbed turn counts like any other, since the turns next to it met the same disturbance.
    """
    changes = []
    for turns, ratios in matches:
        old, new = map(_pooled_turns, turns)
        changes.append(
            _change_of_status(old, new)
            or Change(old, new, judge_rounds(ratios, threshold), mean_ratio(ratios), counted(len(ratios), "round"))
        )
    everything = [turn for turns, _ in matches for side in turns for turn in side]
    advice = list(dict.fromkeys(turn["note"] for turn in everything if turn["note"]))
    if disturbed := sum(bool(turn["disturbed"]) for turn in everything):
        advice.append(f"Other work disturbed {disturbed:,} of {len(everything):,} turns.")
    if any(change.undecided for change in changes):
        advice.append("For a verdict on noisy cases, raise --rounds, --budget or --threshold.")
    return Comparison(changes, f"threshold {threshold * 100:g}%, in turns with {everything[0]['kernel']}", advice)


def _pooled_turns(turns: list[Result]) -> Measurement:
    """The time to show is that of the fastest quarter, which other work touched least. A failure sorts first."""
    fastest = sorted(turns, key=lambda turn: turn["median_ms"] or 0)[: 1 + len(turns) // 4]
    shown = fastest if fastest[0]["status"] == "ok" else fastest[:1]
    return measurements_of([turn | {"disturbed": False, "noisy": False} for turn in shown])[0]


def _change_of_status(old: Measurement | None, new: Measurement | None) -> Change | None:
    """None if both sides are ok, so that their times decide."""
    if new is None:
        verdict = "missing" if old and old.status == "ok" else "no verdict"
        return Change(old, new, verdict, note="not in the new results")
    now = "" if new.status == "ok" else f"{new.status}: {new.result['reason']}"
    if new.failed or (now and old and old.status == "ok"):
        return Change(old, new, "broken", note=now)
    if old is None:
        return Change(old, new, "new", note=now)
    if old.status != "ok":
        return Change(old, new, "no verdict" if now else "fixed", note=now or f"was {old.status}")
    return None


def _identity(one: Measurement) -> tuple[object, ...]:
    return one.case.problem, one.case.dtype, *(one.result[name] for name in ("kernel", "kernel_arg", "backend"))


def _pairs(old: list[Measurement], new: list[Measurement]) -> list[tuple[Measurement | None, Measurement | None]]:
    """A side may hold a case from several machines, or under several labels.

    Each new one is set against its own machine and label where those are there, and otherwise against the fastest.
    """

    def partner(one: Measurement) -> Measurement | None:
        def distance(other: Measurement) -> tuple[bool, bool, bool, float]:
            return other.system != one.system, other.case.label != one.case.label, not other.ms, other.ms

        return min(old, key=distance, default=None)

    pairs: list[tuple[Measurement | None, Measurement | None]] = [(partner(one), one) for one in new]
    paired = [first for first, _ in pairs]
    label_kept = {one.system for one in new if any(one.case == other.case for other in old)}
    return pairs + [(one, None) for one in old if one not in paired and (not new or one.system in label_kept)]


def _advice(changes: list[Change]) -> list[str]:
    advice = []
    if any(change.note == _OTHER_MACHINE for change in changes):
        advice.append("Times from different machines get no verdict; --relative-to KERNEL compares ratios instead.")
    sides = (side for change in changes if change.ratio for side in (change.old, change.new) if side)
    if any(len(side.process_medians) < ENOUGH for side in sides):
        advice.append("One or two processes cannot prove a small change: time both sides with --repeats 5.")
    if any(change.verdict == "too noisy" or change.note == "disturbed" for change in changes):
        advice.append("For a verdict on a noisy machine, time two kernels in turns: compare OLD NEW --mask MASK.")
    return advice
