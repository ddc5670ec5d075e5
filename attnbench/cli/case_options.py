"""Giving a command a flag for each option of a case."""

import inspect
from collections.abc import Callable
from typing import Annotated, Any, TypeVar

import typer

from attnbench.problem.case import OPTIONS, Option

Command = TypeVar("Command", bound=Callable[..., Any])


def with_case_options(command: Command) -> Command:
    """The command's `**options` then holds each option as typed, or None: one parser reads them for CLI and Python."""
    own = [p for p in inspect.signature(command).parameters.values() if p.kind is not p.VAR_KEYWORD]
    positional = [parameter for parameter in own if parameter.kind is not parameter.KEYWORD_ONLY]
    parameters = [*positional, *map(_parameter, OPTIONS.values()), *own[len(positional) :]]
    command.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    command.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return command


def _parameter(option: Option) -> inspect.Parameter:
    kind: Any = bool if not option.metavar else list[str]
    shown = f" [default: {option.default}]" if option.default or option.name == "seed" else ""
    flag = typer.Option(f"--{option.name.replace('_', '-')}", metavar=option.metavar or None, help=option.help + shown)
    annotation = Annotated[kind | None, flag]
    return inspect.Parameter(option.name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=annotation)
