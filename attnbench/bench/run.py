"""`attnbench.run`: the `run` command, from Python."""

import os
from collections.abc import Mapping
from contextlib import closing
from typing import Any

from attnbench.bench.hosts import ThisProcess, Workers
from attnbench.bench.runner import Runner
from attnbench.errors import InputError, naming
from attnbench.problem.case import OPTIONS, Case
from attnbench.problem.options import as_list, make_case, parse_option, suggestion
from attnbench.results.record import Result


def run(mask: Any = None, *, isolate: bool = False, **options: Any) -> list[Result]:
    """Check and time kernels on one problem, and return a result for each kernel and type.

    `mask` is anything that `load_mask` takes, or a list of those, one for each head. The options are those of
    `attnbench run`, with underscores. `dtype` and `kernel` may be lists, and a kernel may be a function or a Kernel.
    Kernels run in this process, unless `isolate` is set or `repeats` is above 1.
    """
    sources: dict[str, Any] = {}
    if mask is not None:
        per_head = isinstance(mask, list | tuple) and not all(isinstance(row, list | tuple) for row in mask)
        options["head_mask" if per_head else "mask"] = mask
    for name in ("mask", "inputs", "baseline"):
        if options.get(name) is not None:
            options[name] = _name_of(options[name], name, sources)
    for name in ("head_mask", "kernel"):
        options[name] = [_name_of(thing, name, sources) for thing in as_list(options.get(name))]
    cases = cases_of(options, sources, flag="")
    isolate = isolate or cases[0].repeats > 1
    if isolate and sources.keys() & {*cases[0].kernel, cases[0].baseline}:
        raise InputError("another process cannot be handed a function or a Kernel: name it as 'file.py:name'")
    with closing(Workers() if isolate else ThisProcess()) as host:
        runner = Runner(host)
        return [result for case in cases for result, _ in runner.results(case, runner.entries(case))]


def parse_options(options: Mapping[str, Any], flag: str = "--") -> dict[str, Any]:
    """Parsed values of the options that are given. `dtype` becomes a list."""
    values: dict[str, Any] = {}
    for name, value in options.items():
        if name not in OPTIONS:
            raise InputError(f"there is no option {name!r}; {suggestion(name, OPTIONS)}")
        if value is None or (isinstance(value, list | tuple) and not value):
            continue
        with naming(flag + name.replace("_", "-") if flag else name):
            if name == "dtype":
                values[name] = list(dict.fromkeys(parse_option(name, dtype) for dtype in as_list(value)))
            else:
                values[name] = parse_option(name, value)
    return values


def cases_of(options: Mapping[str, Any], sources: Mapping[str, Any] | None = None, flag: str = "--") -> list[Case]:
    """One case for each type."""
    values = parse_options(options, flag)
    return [make_case(values | {"dtype": dtype}, sources) for dtype in values.get("dtype", [OPTIONS["dtype"].default])]


def _name_of(thing: Any, option: str, sources: dict[str, Any]) -> str:
    """Text as it is. An object gets a name of its own, under which it goes into `sources`."""
    if isinstance(thing, str | os.PathLike):
        return os.fspath(thing)
    if option == "inputs":
        raise InputError("inputs: should be normal, uniform or the path of an .npz file of q, k and v")
    if known := next((name for name, source in sources.items() if source is thing), None):
        return known
    names = (getattr(thing, attribute, None) for attribute in ("label", "name", "__name__"))
    stem = name = next((name for name in names if isinstance(name, str)), type(thing).__name__)
    if name in sources:
        name = f"{stem} ({len(sources) + 1})"
    sources[name] = thing
    return name
