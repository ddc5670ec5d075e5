"""Turning what users type, on a command line, in a config or in Python, into a valid Case."""

import re
from collections.abc import Iterable, Mapping
from contextlib import suppress
from difflib import get_close_matches
from functools import cache
from itertools import product
from typing import Any

from pydantic import ConfigDict, TypeAdapter, ValidationError

from attnbench.errors import InputError, naming
from attnbench.problem.case import BASELINE_TYPES, DISTRIBUTIONS, OPTIONS, Case, Tuning


def suggestion(word: str, known: Iterable[str]) -> str:
    """The end of a message about an unknown word."""
    names = sorted(known)
    close = get_close_matches(word.replace("-", "_"), names, 1)
    return f"did you mean {close[0]}?" if close else f"the choices are {', '.join(names)}"


@cache
def adapter(name: str) -> TypeAdapter[Any]:
    return TypeAdapter(OPTIONS[name].type, config=ConfigDict(allow_inf_nan=False))


def parse_option(name: str, value: Any) -> Any:
    """One value of an option, from text or from Python. The caller's message says which option, and where."""
    if name == "kernel_arg":
        return _tuning(value)
    if OPTIONS[name].is_list:
        value = as_list(value)
    if name == "lengths":
        value = [part for item in value for part in (item.split(",") if isinstance(item, str) else [item])]
    try:
        parsed = adapter(name).validate_python(value)
    except ValidationError as error:
        first = error.errors()[0]
        wanted = first["msg"].removeprefix("Input ").split(", unable")[0]
        raise InputError(f"{wanted}, not {first['input']!r}") from None
    if name == "check" and not re.fullmatch(r"all|rows:[1-9][0-9]*", parsed):
        raise InputError(f"should be all, or rows:N with N from 1 up, not {value!r}")
    return parsed


def parse_axes(options: Mapping[str, Any], flag: str = "--") -> dict[str, list[Any]]:
    """For each option that is given, its distinct parsed values. `flag` starts an option's name in a message."""
    axes: dict[str, list[Any]] = {}
    for name, given in options.items():
        if name not in OPTIONS:
            raise InputError(f"there is no option {name!r}; {suggestion(name, OPTIONS)}")
        if values := as_list(given):
            with naming(flag + name.replace("_", "-") if flag else name):
                parsed = [parse_option(name, value) for value in ([given] if OPTIONS[name].is_list else values)]
            axes[name] = [value for index, value in enumerate(parsed) if value not in parsed[:index]]
    return axes


def cases_of(options: Mapping[str, Any], sources: Mapping[str, Any] | None = None, flag: str = "--") -> list[Case]:
    """One case for each combination of the options' values. Those that differ only in type are next to each other."""
    axes = parse_axes(options, flag)
    if "baseline" in axes and "dtype" in axes:
        axes["dtype"].sort(key=BASELINE_TYPES.index)
    names = sorted(axes, key=lambda name: (name == "dtype", list(OPTIONS).index(name)))
    grid = product(*(axes[name] for name in names))
    return [make_case(dict(zip(names, values, strict=True)), sources) for values in grid]


def make_case(values: Mapping[str, Any], sources: Mapping[str, Any] | None = None) -> Case:
    """The case of these parsed values, if they go together."""
    case = Case(**values, sources=sources or {})
    if not case.mask_names and case.inputs in DISTRIBUTIONS:
        raise InputError("--mask is needed: a file, or a pattern such as causal:n=1024")
    if case.mask is not None and case.head_mask:
        raise InputError("give either --mask, for all heads, or one --head-mask for each head")
    if case.padding and case.lengths:
        raise InputError("give either --padding or --lengths")
    return case


def as_list(value: Any) -> list[Any]:
    if value is None:
        return []
    return list(value) if isinstance(value, Iterable) and not isinstance(value, str) else [value]


def _tuning(value: Any) -> Tuning:
    if isinstance(value, Mapping):
        pairs: list[Any] = list(value.items())
    else:
        pairs = [text.split("=", 1) for item in as_list(value) for text in re.split(r",(?=\w+=)", str(item))]
    found: dict[str, Any] = {}
    for pair in pairs:
        if len(pair) != 2:
            raise InputError(f"should be KEY=VALUE, such as tile=64, not {pair[0]!r}")
        if not str(pair[0]).isidentifier():
            raise InputError(f"a key holds only letters, digits and underscores, as block_size does, not {pair[0]!r}")
        if pair[0] in found:
            raise InputError(f"gives {pair[0]} twice")
        found[pair[0]] = _literal(pair[1]) if isinstance(pair[1], str) else pair[1]
    return tuple(sorted(found.items()))


def _literal(text: str) -> Any:
    for kind in (int, float):
        with suppress(ValueError):
            return kind(text)
    return {"true": True, "false": False}.get(text.lower(), text)
