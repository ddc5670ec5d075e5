"""Progress and messages, on standard error."""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, SpinnerColumn, TextColumn, TimeRemainingColumn
from rich.table import Column

from attnbench.measure.progress import Step, listening
from attnbench.results.exports import printable

_LOG_EVERY = 10.0  # seconds, where there is no terminal to redraw


def say(text: str) -> None:
    print(printable(text), file=sys.stderr)


@contextmanager
def showing_progress(total: int | None = None) -> Iterator[Callable[[], None]]:
    """Show each announced step. Yields a function to call when one of `total` cases is finished."""
    step_column = TextColumn("{task.description}", markup=False, table_column=Column(no_wrap=True, ratio=1))
    bar = [BarColumn(20), MofNCompleteColumn(), TimeRemainingColumn()] if total else [SpinnerColumn()]
    progress = Progress(
        *bar,
        step_column,
        console=Console(stderr=True),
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
