"""Turning what users type, on a command line, in a config or in Python, into a valid Case."""

import re
from collections.abc import Iterable, Mapping
from contextlib import suppress
from difflib import get_close_matches
from functools import cache
from typing import Any

from pydantic import ConfigDict, TypeAdapter, ValidationError

from attnbench.errors import InputError
from attnbench.problem.case import OPTIONS, Case, Tuning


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
    if name in ("lengths", "kernel", "head_mask"):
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


def make_case(values: Mapping[str, Any], sources: Mapping[str, Any] | None = None) -> Case:
    """The case of these parsed values, if they go together."""
    case = Case(**values, sources=sources or {})
    if case.mask is None and not case.head_mask:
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
        if len(pair) != 2 or not str(pair[0]).isidentifier():
            raise InputError(f"should be KEY=VALUE, such as tile=64, not {'='.join(map(str, pair))!r}")
        if pair[0] in found:
            raise InputError(f"gives {pair[0]} twice")
        found[pair[0]] = _literal(pair[1]) if isinstance(pair[1], str) else pair[1]
    return tuple(sorted(found.items()))


def _literal(text: str) -> Any:
    for kind in (int, float):
        with suppress(ValueError):
            return kind(text)
    return {"true": True, "false": False}.get(text.lower(), text)
