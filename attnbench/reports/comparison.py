"""Two sets of results, case by case."""

from typing import Any, NamedTuple

from attnbench.errors import InputError
from attnbench.reports.measurements import Case, Measurement
from attnbench.reports.verdict import Estimate, judge

REGRESSIONS = ("slower", "broken", "missing")
_ORDER = (*REGRESSIONS, "too noisy", "faster", "fixed", "same", "no verdict", "new")
_OTHER_MACHINE = "another machine"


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

    def as_json(self) -> dict[str, Any]:
        subject = {"mask": self.subject.result["mask"], "options": self.subject.case.options}
        times = {
            "old_ms": self.old and (self.old.median_ms or None),
            "new_ms": self.new and (self.new.median_ms or None),
        }
        ratios = dict(zip(("ratio", "ratio_low", "ratio_high"), self.ratio or (None,) * 3, strict=True))
        return subject | {"kernel": self.subject.kernel, "verdict": self.verdict, "note": self.note} | times | ratios


class Comparison(NamedTuple):
    changes: list[Change]  # the worst first
    threshold: float
    relative_to: str | None

    @property
    def across_machines(self) -> bool:
        return any(change.note == _OTHER_MACHINE for change in self.changes)

    @property
    def regressed(self) -> bool:
        return any(change.verdict in REGRESSIONS for change in self.changes)


def compare_measurements(
    old: list[Measurement], new: list[Measurement], threshold: float, relative_to: str | None = None
) -> Comparison:
    """Raises InputError when the two share no case."""
    before, after = _by_key(old), _by_key(new)
    if not before.keys() & after.keys():
        raise InputError("the old and new results share no case: none has the same mask, options, threads and kernel")
    if relative_to and not all(any(one.kernel == relative_to for one in side) for side in (old, new)):
        names = ", ".join(sorted({one.kernel for one in old} & {one.kernel for one in new}))
        raise InputError(f"--relative-to {relative_to} is not a kernel that both sides have: {names}")
    references = {
        (index, one.case): one for index, side in enumerate((old, new)) for one in side if one.kernel == relative_to
    }
    changes = [
        _change(first, second, threshold, relative_to, references)
        for key in before | after
        for first, second in _pairs(before.get(key, []), after.get(key, []))
    ]
    changes.sort(key=lambda change: (_ORDER.index(change.verdict), -change.ratio.value if change.ratio else 0))
    return Comparison(changes, threshold, relative_to)


def _by_key(measurements: list[Measurement]) -> dict[tuple[str, str], list[Measurement]]:
    found: dict[tuple[str, str], list[Measurement]] = {}
    for one in measurements:
        found.setdefault((one.case.problem, one.kernel), []).append(one)
    return found


def _pairs(old: list[Measurement], new: list[Measurement]) -> list[tuple[Measurement | None, Measurement | None]]:
    """A side may hold one case from several machines. Each is set against its own machine where that is there."""
    if not (old and new):
        return [*((one, None) for one in old), *((None, one) for one in new)]
    by_machine = {one.system: one for one in old}
    return [(by_machine.get(one.system, old[-1]), one) for one in new]


def _change(
    old: Measurement | None,
    new: Measurement | None,
    threshold: float,
    relative_to: str | None,
    references: dict[tuple[int, Case], Measurement],
) -> Change:
    if new is None:
        return Change(
            old, new, "missing" if old and old.status == "ok" else "no verdict", note="not in the new results"
        )
    now = "" if new.status == "ok" else f"{new.status}: {new.reason}"
    if old is None:
        return Change(old, new, "new", note=now)
    if old.status != "ok":
        return Change(old, new, "no verdict" if now else "fixed", note=now or f"was {old.status}")
    if now:
        return Change(old, new, "broken", note=now)
    ratio = new.time.over(old.time)
    if relative_to is None:
        if old.system != new.system:
            return Change(old, new, "no verdict", note=_OTHER_MACHINE)
    elif new.kernel == relative_to:
        return Change(old, new, "no verdict", note="the reference")
    else:
        first, second = references.get((0, old.case)), references.get((1, new.case))
        if not (first and second and first.status == second.status == "ok"):
            return Change(old, new, "no verdict", note=f"{relative_to} has no time for this case")
        ratio = ratio.over(second.time.over(first.time))
    return Change(old, new, judge(ratio, threshold, min(old.runs, new.runs)), ratio)
