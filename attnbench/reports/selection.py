"""Which measurements a report shows, and under which names."""

import operator
import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from copy import copy
from fnmatch import fnmatchcase
from typing import Any

from attnbench.errors import InputError
from attnbench.problem.options import suggestion
from attnbench.reports.measurements import Measurement, grouped
from attnbench.results.record import FIELDS

_ORDERINGS = {"<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge}
ALL_PEERS = "peers"


def named(measurements: Sequence[Measurement], pattern: str) -> list[Measurement]:
    """A kernel's name takes all its tunings and devices. Text that is no kernel's name is read as a glob."""
    if pattern == ALL_PEERS:
        from attnbench.kernels.registry import peer_names

        return [one for one in measurements if one.result["kernel"] in peer_names()]

    def matching(test: Callable[[str, str], bool]) -> list[Measurement]:
        return [one for one in measurements if any(test(n or "", pattern) for n in (one.kernel, one.result["kernel"]))]

    return matching(operator.eq) or matching(fnmatchcase)


def require_named(measurements: Sequence[Measurement], pattern: str, option: str) -> list[Measurement]:
    if found := named(measurements, pattern):
        return found
    if "," in pattern and option == "--kernel":
        raise InputError(f"--kernel takes one name: write --kernel {' --kernel '.join(pattern.split(','))}")
    names = sorted({one.kernel for one in measurements} - {""})
    raise InputError(f"{option} {pattern} matches no kernel with a result: {', '.join(names)}")


def of_kernels(measurements: list[Measurement], patterns: Sequence[str]) -> list[Measurement]:
    chosen = {one for pattern in patterns for one in require_named(measurements, pattern, "--kernel")}
    return [one for one in measurements if one in chosen] if patterns else measurements


def where(measurements: list[Measurement], conditions: Sequence[str]) -> list[Measurement]:
    """Every condition must hold, but of several `=` on one field, any will do."""
    for (field, relation), alike in grouped(map(_parsed, conditions), lambda parts: parts[:2]).items():
        combined = any if relation == "=" else all
        kept = [one for one in measurements if combined(_holds(one.result[field], relation, c[2]) for c in alike)]
        if not kept:
            values = list(dict.fromkeys(str(one.result[field]) for one in measurements))
            listed = ", ".join(values[:10]) + (", ..." if values[10:] else "")
            raise InputError(f"--where {''.join(alike[0])} leaves no result; {field} is {listed}")
        measurements = kept
    return measurements


def _parsed(condition: str) -> tuple[str, str, str]:
    if not (found := re.fullmatch(r"\s*([\w-]+)\s*(!=|<=|>=|==?|<|>)\s*(.*)", condition, re.DOTALL)):
        raise InputError(f"--where should be like d=64, 'n>=1024' or 'mask=*0.9*', not {condition!r}")
    field, relation, text = found[1].replace("-", "_"), found[2].replace("==", "="), found[3]
    if field not in FIELDS:
        raise InputError(f"--where {condition}: a result has no field {field}; {suggestion(field, FIELDS)}")
    if relation in _ORDERINGS:
        try:
            float(text)
        except ValueError:
            raise InputError(f"--where {condition}: {relation} needs a number") from None
    return field, relation, text


def _holds(value: Any, relation: str, text: str) -> bool:
    if relation in _ORDERINGS:
        return isinstance(value, int | float) and _ORDERINGS[relation](value, float(text))
    return _equals(value, text) == (relation == "=")


def _equals(value: Any, text: str) -> bool:
    if value is None or isinstance(value, bool):
        return text.lower() in (("none", "null", "") if value is None else (str(value).lower(),))
    if isinstance(value, int | float):
        with suppress(ValueError):
            return value == float(text)
    written = ",".join(map(str, value)) if isinstance(value, list) else str(value)
    return written == text or fnmatchcase(written, text)


def best_tunings(measurements: Sequence[Measurement]) -> list[Measurement]:
    """For each case, a kernel's fastest tuning under the kernel's own name."""

    def untuned(one: Measurement) -> str:
        return one.kernel.replace(f" {one.result['kernel_arg']}", "", 1) if one.result["kernel_arg"] else one.kernel

    best = []
    for (_, name), tunings in grouped(measurements, lambda one: (one.case, untuned(one))).items():
        best.append(copy(min(tunings, key=lambda one: (not one.ms, one.status != "ok", not one.failed, one.ms))))
        best[-1].kernel = name
    return best


def rename(measurements: Sequence[Measurement], namings: Sequence[str]) -> None:
    """Each naming is KERNEL=NAME. Both may hold an = of their own, so the longest kernel that exists is meant."""
    names = {one.kernel: one.result["kernel"] for one in measurements if one.kernel}
    known, shown = {*names, *names.values()}, {}
    for naming in namings:
        if not (kernel := max((name for name in known if naming.startswith(f"{name}=")), key=len, default="")):
            raise InputError(f"--name {naming}: write KERNEL=NAME, with one of {', '.join(sorted(known))}")
        shown[kernel] = naming[len(kernel) + 1 :]
    new = {old: shown.get(old) or (shown.get(own) or own) + old[len(own) :] for old, own in names.items()}
    if twice := next((olds for olds in grouped(new, new.__getitem__).values() if len(olds) > 1), None):
        raise InputError(f"--name would give {' and '.join(twice)} the same name")
    for one in measurements:
        one.kernel = new.get(one.kernel, "")
