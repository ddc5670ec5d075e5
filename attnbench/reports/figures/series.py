"""Which cases a line may join: those that differ in nothing but the quantity on the x axis."""

import re
from collections.abc import Callable, Iterable
from typing import NamedTuple

from attnbench.reports.measurements import Measurement, grouped
from attnbench.results.formatting import option_words
from attnbench.results.speedup import CaseKey

Place = Callable[[Measurement], float]
_NUMBER = re.compile(r"(?:(\w+)=)?(?<![\d.])(\d+(?:\.\d+)?(?:e-?\d+)?)")


class Quantity(NamedTuple):
    name: str
    label: str
    of: Place
    # Whether a number in a mask's name or an option, after this key if it has one, may be what sets the quantity.
    set_by: Callable[[str | None, float, Measurement], bool]


def _sets_sparsity(key: str | None, number: float, one: Measurement) -> bool:
    """Any key of a pattern may. A number in a file's name must state the sparsity, as DLMC's folders do."""
    if key:
        return key not in ("seed", "m", "n")
    return any(abs(number / unit - (1 - (one.density or 1))) < 0.01 for unit in (1, 100))


def _sets_length(key: str | None, number: float, one: Measurement) -> bool:
    return key in (None, "n") and number == one.result["n"]


SPARSITY = Quantity("sparsity", "sparsity", lambda one: one.density or 1, _sets_sparsity)
LENGTH = Quantity("length", "keys (n)", lambda one: one.result["n"], _sets_length)
HEAD_SIZE = Quantity("d", "head size (d)", lambda one: one.result["d"], lambda key, x, one: key == "d")


class Series(NamedTuple):
    mask: str  # without the number that varies
    rest: tuple[object, ...]


def series_of(measurements: Iterable[Measurement], quantity: Quantity) -> dict[CaseKey, Series]:
    """For each case that is in one, the longest series of cases whose names and options differ in one such number."""
    cases = {one.case: one for one in measurements}
    candidates = [(series, one) for one in cases.values() for series in _candidates(one, quantity)]
    members = grouped(candidates, lambda pair: pair[0])
    found: dict[CaseKey, Series] = {}
    for series, pairs in sorted(members.items(), key=lambda item: -len(item[1])):
        free = [one for _, one in pairs if one.case not in found]
        if len(set(map(quantity.of, free))) == len(free) > 1:
            found |= {one.case: series for one in free}
    return found


def _candidates(one: Measurement, quantity: Quantity) -> Iterable[Series]:
    result = one.result
    text = "\n".join([result["mask"], *option_words(result).values()])
    shape = (result["m"], result["n"]) if quantity is not LENGTH else None
    for number in _NUMBER.finditer(text):
        if quantity.set_by(number[1], float(number[2]), one):
            mask, *options = f"{text[: number.start(2)]}*{text[number.end(2) :]}".split("\n")
            yield Series(mask, (*options, shape, one.case.machine))
