"""The terminal: its width, and progress and messages on standard error."""

import shutil
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

from attnbench.printable import printable

if TYPE_CHECKING:
    from rich.console import Console

_PAGE_WIDTH = 120
_LOG_EVERY = 10.0  # seconds, where there is no terminal to redraw


def say(text: str) -> None:
    print(printable(text), file=sys.stderr)


def text_width(to_terminal: bool = True) -> int:
    return shutil.get_terminal_size((_PAGE_WIDTH, 24)).columns if to_terminal else _PAGE_WIDTH


def terminal() -> "Console":
    """For what is redrawn: sys.stderr lets no control character through."""
    from rich.console import Console

    return Console(file=sys.__stderr__)


@contextmanager
def showing_progress(total: int | None = None) -> Iterator[Callable[[], None]]:
    """Show each announced step. Yields a function to call when one of `total` cases is finished."""
    from rich.progress import BarColumn, MofNCompleteColumn, Progress, SpinnerColumn, TextColumn, TimeRemainingColumn
    from rich.table import Column

    from attnbench.measure.progress import Step, listening

    step_column = TextColumn("{task.description}", markup=False, table_column=Column(no_wrap=True, ratio=1))
    bar = [BarColumn(20), MofNCompleteColumn(), TimeRemainingColumn()] if total else [SpinnerColumn()]
    progress = Progress(
        *bar,
        step_column,
        console=terminal(),
        transient=True,
        expand=True,
        disable=not sys.stderr.isatty(),
        refresh_per_second=2,  # drawing takes a core from the kernel that is being timed
        speed_estimate_period=3600,
        redirect_stdout=False,
    )
    task, logged = progress.add_task("", total=total), time.monotonic()

    def show(step: Step) -> None:
        nonlocal logged
        progress.update(task, description=printable(step.text))
        if progress.disable and time.monotonic() - logged > _LOG_EVERY:
            logged, state = time.monotonic(), progress.tasks[0]
            left = "" if state.time_remaining is None else f", {state.time_remaining:.0f} s left"
            say((f"[{state.completed:.0f}/{total}{left}] " if total else "") + step.text)

    with progress, listening(show):
        yield lambda: progress.advance(task)
