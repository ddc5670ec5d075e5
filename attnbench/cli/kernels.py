"""`attnbench kernels`."""

import json
import shutil
from typing import Annotated, Literal

import typer


def kernels(
    style: Annotated[Literal["table", "json"], typer.Option("--format", help="How to print the list.")] = "table",
) -> None:
    """List the kernels, and what those that cannot run need."""
    from attnbench.bench.selection import list_kernels
    from attnbench.results.layout import wrapped

    found, width = list_kernels(), shutil.get_terminal_size().columns
    if style == "json":
        print(json.dumps(found, indent=1))
        return
    room = max(len(kernel["kernel"]) for kernel in found)
    for index, reason in enumerate(dict.fromkeys([None, *(kernel["reason"] for kernel in found)])):
        if index:
            print()
        print("\n".join(wrapped(f"Not here: {reason}" if reason else "Ready:", width)))
        for kernel in (kernel for kernel in found if kernel["reason"] == reason):
            tuning = f" (--kernel-arg {', '.join(kernel['tunables'])})" if kernel["tunables"] else ""
            start = f"  {kernel['kernel']:{room}}  {kernel['backend']}  "
            lines = wrapped(kernel["summary"] + tuning, max(20, width - len(start)))
            print(start + f"\n{' ' * len(start)}".join(line.strip() for line in lines))
