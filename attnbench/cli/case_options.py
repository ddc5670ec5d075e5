"""Giving a command a flag for each option of a case."""

import inspect
import os
from collections.abc import Callable, Collection, Mapping
from itertools import product
from typing import Annotated, Any, TypeVar

import typer

from attnbench.errors import InputError, naming
from attnbench.problem.case import OPTIONS, Option, Tuning

Command = TypeVar("Command", bound=Callable[..., Any])


def with_case_options(without: Collection[str] = ()) -> Callable[[Command], Command]:
    """The command's `**options` then holds each option as typed, or None: one parser reads them for CLI and Python."""

    def decorate(command: Command) -> Command:
        own = [p for p in inspect.signature(command).parameters.values() if p.kind is not p.VAR_KEYWORD]
        positional = [parameter for parameter in own if parameter.kind is not parameter.KEYWORD_ONLY]
        added = [_parameter(option) for name, option in OPTIONS.items() if name not in without]
        parameters = [*positional, *added, *own[len(positional) :]]
        command.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
        command.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
        return command

    return decorate


def _parameter(option: Option) -> inspect.Parameter:
    kind: Any = bool if not option.metavar else list[str]
    shown = f" [default: {option.default}]" if option.default or option.name == "seed" else ""
    flag = typer.Option(
        f"--{option.name.replace('_', '-')}",
        metavar=option.metavar or None,
        help=option.help + shown,
        rich_help_panel=option.group,
    )
    annotation = Annotated[kind | None, flag]
    return inspect.Parameter(option.name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=annotation)


def axes_of(options: Mapping[str, Any]) -> dict[str, list[Any]]:
    """Each option's values. A key of --kernel-arg that is repeated makes a grid, like any other option."""
    from attnbench.problem.options import parse_axes

    for name in ("kernel", "dtype", "mode", "layout", "d", "dv", "batch", "heads", "kv_heads", "threads", "seed"):
        for text in options.get(name) or ():
            refuse_commas(f"--{name.replace('_', '-')}", text)
    axes = parse_axes({**options, "kernel_arg": None})
    return axes | {"kernel_arg": _tunings(options["kernel_arg"])} if options.get("kernel_arg") else axes


def _tunings(texts: list[str]) -> list[Tuning]:
    from attnbench.problem.options import parse_option

    values: dict[str, list[tuple[str, Any]]] = {}
    with naming("--kernel-arg"):
        for key, value in dict.fromkeys(pair for text in texts for pair in parse_option("kernel_arg", text)):
            values.setdefault(key, []).append((key, value))
    return list(product(*(values[key] for key in sorted(values))))


def refuse_commas(flag: str, text: str) -> None:
    """Unless they are in the name of a file."""
    if "," in text and not (os.path.exists(text) or os.path.exists(text.rpartition(":")[0])):
        repeated = " ".join(f"{flag} {part.strip()}" for part in text.split(",") if part.strip())
        raise InputError(f"{flag} takes one value: write {repeated}")
