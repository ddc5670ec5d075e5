"""`attnbench compare`."""

import json
import re
from pathlib import Path
from typing import Annotated, Literal

import typer

from attnbench.cli.report import text_width
from attnbench.errors import InputError


def compare(
    files: Annotated[list[Path] | None, typer.Argument(metavar="OLD NEW", help="Two files or folders.")] = None,
    old: Annotated[list[Path] | None, typer.Option(metavar="FILE", help="In place of OLD; may repeat.")] = None,
    new: Annotated[list[Path] | None, typer.Option(metavar="FILE", help="In place of NEW; may repeat.")] = None,
    threshold: Annotated[str, typer.Option(metavar="PERCENT", help="The smallest change that counts.")] = "10%",
    relative_to: Annotated[
        str | None, typer.Option(metavar="KERNEL", help="Compare times as multiples of this kernel's.")
    ] = None,
    style: Annotated[Literal["table", "markdown", "json"], typer.Option("--format", help="How to print.")] = "table",
) -> None:
    """Faster, slower, same or too noisy, case by case. Exit status 1 on a regression."""
    from attnbench.reports import tables
    from attnbench.reports.comparison import compare_measurements
    from attnbench.reports.measurements import Naming, read_files
    from attnbench.reports.text import Block, as_markdown, as_text

    if files and len(files) == 2 and not (old or new):
        old, new = files[:1], files[1:]
    elif files or not (old and new):
        raise InputError("give OLD and NEW, each a file or a folder of .jsonl files, or repeat --old and --new")
    share, sides = _share(threshold), [read_files(old), read_files(new)]
    # One naming for both sides, which says nothing of where they ran.
    naming = Naming([result | {"label": None, "machine": None, "device": None} for side in sides for result in side])
    before, after = map(naming.measurements, sides)
    comparison = compare_measurements(before, after, share, relative_to)
    if style == "json":
        print(json.dumps([change.as_json() for change in comparison.changes], indent=2))
    else:
        blocks: list[Block] = [tables.changes_table(comparison), tables.conclusion(comparison, naming.common)]
        print(as_markdown(blocks) if style == "markdown" else as_text(blocks, text_width()), end="")
    if comparison.regressed:
        raise typer.Exit(1)
    if comparison.across_machines and not any(change.ratio for change in comparison.changes):
        raise InputError("the results are from different machines, so no time was judged; use --relative-to KERNEL")


def _share(threshold: str) -> float:
    """`10%`, `10` and `0.1` all mean a tenth."""
    if not (found := re.fullmatch(r"\s*(\d+\.?\d*|\.\d+)\s*(%?)\s*", threshold)) or not (number := float(found[1])):
        raise InputError(f"--threshold should be a percentage above zero, such as 10%, not {threshold!r}")
    return number / 100 if found[2] or number >= 1 else number
