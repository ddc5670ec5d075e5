"""`attnbench.run`: the `run` command, from Python."""

import os
from typing import Any

from attnbench.bench.runner import Runner
from attnbench.errors import InputError
from attnbench.problem.options import as_list, cases_of
from attnbench.results.record import Result


def run(mask: Any = None, *, isolate: bool = False, **options: Any) -> list[Result]:
    """Check and time kernels on one mask, and return a result for each kernel and each combination of options.

    `mask` is anything that `load_mask` takes, or a list of those, one for each head. The options are those of
    `attnbench run`, with underscores, and a list gives one several values. A kernel may be a function or a Kernel,
    and `inputs` may be (q, k, v) or a dict of arrays. Kernels run in this process, unless `isolate` is set or
    `repeats` is above 1.
    """
    sources: dict[str, Any] = {}
    if mask is not None:
        per_head = isinstance(mask, list | tuple) and not all(isinstance(row, list | tuple) for row in mask)
        options["head_mask" if per_head else "mask"] = mask
    for name in ("mask", "inputs", "baseline"):
        given = options.get(name)
        if name == "inputs" and isinstance(given, list) and all(isinstance(x, str | os.PathLike) for x in given):
            options[name] = list(map(os.fspath, given))
        elif given is not None:
            options[name] = _name_of(given, sources, "arrays" if name == "inputs" else None)
    for name in ("head_mask", "kernel"):
        options[name] = [_name_of(thing, sources) for thing in as_list(options.get(name))]
    cases = cases_of(options, sources, flag="")
    isolate = isolate or any(case.repeats > 1 for case in cases)
    if isolate and sources.keys() & {*cases[0].kernel, cases[0].baseline}:
        raise InputError("another process cannot be handed a function or a Kernel: name it as 'file.py:name'")
    with Runner(isolate) as runner:
        return [result for case in cases for result, _ in runner.results(case, runner.entries(case))]


def _name_of(thing: Any, sources: dict[str, Any], stem: str | None = None) -> str:
    """Text as it is. An object gets a name of its own, under which it goes into `sources`."""
    if isinstance(thing, str | os.PathLike):
        return os.fspath(thing)
    if known := next((name for name, source in sources.items() if source is thing), None):
        return known
    names = (stem, *(getattr(thing, attribute, None) for attribute in ("label", "name", "__name__")))
    stem = name = next((name for name in names if isinstance(name, str)), type(thing).__name__)
    if name in sources:
        name = f"{stem} ({len(sources) + 1})"
    sources[name] = thing
    return name
