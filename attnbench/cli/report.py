"""`attnbench report`."""

import shutil
import sys
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

import typer

from attnbench.errors import InputError

if TYPE_CHECKING:
    from attnbench.reports.canvas import Plot
    from attnbench.reports.summary import Summary

Style = Literal["table", "csv", "markdown", "json", "html"]
_BY_SUFFIX: dict[str, Style] = {".csv": "csv", ".md": "markdown", ".json": "json", ".html": "html", ".htm": "html"}


def report(
    files: Annotated[list[Path], typer.Argument(metavar="FILE...", help="Results, as .jsonl or .json.")],
    style: Annotated[Style | None, typer.Option("--format", help="By the output's suffix unless given.")] = None,
    output: Annotated[Path | None, typer.Option("--output", "-o", metavar="FILE", help="Write here.")] = None,
    baseline: Annotated[
        str | None,
        typer.Option(metavar="NAME", help="A kernel, or a glob such as 'torch-*' for the best in each case."),
    ] = None,
    kernel: Annotated[list[str] | None, typer.Option(metavar="NAME", help="Show only these; globs work.")] = None,
    figures: Annotated[Path | None, typer.Option(metavar="FOLDER", help="Save each figure here.")] = None,
    figure_format: Annotated[Literal["png", "pdf", "svg"], typer.Option(help="For --figures.")] = "png",
    peaks: Annotated[
        list[Path] | None, typer.Option(metavar="FILE", help="Another machine's `attnbench machine --format json`.")
    ] = None,
) -> None:
    """Summarise results: a table, CSV, Markdown, JSON, or a web page with figures."""
    from attnbench.reports import tables
    from attnbench.reports.measurements import Naming, read_files
    from attnbench.reports.summary import summarise
    from attnbench.reports.text import Block, as_markdown, as_text
    from attnbench.results.exports import to_csv, to_json

    style = style or _BY_SUFFIX.get(output.suffix.lower() if output else "", "table")
    if output and (output.suffix.lower() == ".jsonl" or (output.exists() and any(map(output.samefile, files)))):
        raise InputError(f"-o {output} would put a report in place of results; name another file")
    if output and output.suffix.lower() in (".png", ".pdf", ".svg"):
        raise InputError(f"-o {output}: figures are saved with --figures FOLDER --figure-format {output.suffix[1:]}")
    results = read_files(files)
    naming = Naming(results)
    summary = summarise(naming.measurements(results), naming.common, baseline, kernel)
    plots = _plots(summary, peaks or []) if figures or style == "html" else []
    if figures:
        if not plots:
            raise InputError("there is nothing to draw: no result is ok")
        for plot in plots:
            _write(figures / f"{plot.name}.{figure_format}", plot.as_file(figure_format))
    if style == "html":
        from attnbench.reports.html import html_page

        text = html_page(summary, plots)
    elif style in ("csv", "json"):
        shown = {one.kernel for one in summary.measurements}
        text = (to_csv if style == "csv" else to_json)(r for r in results if not kernel or naming.kernel(r) in shown)
    else:
        parts = tables.heading, tables.times_table, tables.failures_table, tables.standings_table, tables.notes
        blocks: list[Block] = [part(summary) for part in parts]
        text = as_markdown(blocks) if style == "markdown" else as_text(blocks, text_width(output is None))
    if output:
        _write(output, text.encode())
    else:
        sys.stdout.write(text)


def text_width(on_stdout: bool = True) -> int:
    """A file or a pipe gets whole rows."""
    return shutil.get_terminal_size().columns if on_stdout and sys.stdout.isatty() else sys.maxsize


def _plots(summary: "Summary", peak_files: list[Path]) -> list["Plot"]:
    if not (find_spec("matplotlib") and find_spec("jinja2")):
        raise InputError('figures and web pages need the report extra: pip install ".[report]" in attnbench\'s folder')
    from attnbench.measure.peaks import kept_peaks, read_peaks
    from attnbench.reports.figures import draw_figures

    return draw_figures(summary, [*(peaks for path in peak_files for peaks in read_peaks(path)), *kept_peaks()])


def _write(path: Path, content: bytes) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content)
    typer.echo(f"wrote {path}", err=True)
