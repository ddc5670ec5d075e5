"""`attnbench report`."""

import sys
from enum import StrEnum
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

import typer

from attnbench.cli.display import say, text_width
from attnbench.errors import InputError
from attnbench.output_files import check_output, replacing

if TYPE_CHECKING:
    from attnbench.reports.figures.canvas import Plot
    from attnbench.reports.summary import Summary
    from attnbench.results.record import Result

Style = Literal["table", "markdown", "latex", "csv", "json", "html"]
_BY_SUFFIX: dict[str, Style] = {
    ".md": "markdown", ".tex": "latex", ".csv": "csv", ".json": "json", ".html": "html", ".htm": "html"
}  # fmt: skip
_TABLES = ("time", "gflops", "speedup", "memory", "stages", "setup", "break-even", "loss", "summary", "types")
TableName = StrEnum("TableName", {name: name for name in _TABLES})  # type: ignore[misc]


def _option(group: str, metavar: str | None, help: str, *flags: str) -> Any:
    return typer.Option(*flags, metavar=metavar, help=help, rich_help_panel=group)


_CHOOSING, _FIGURES = "What to show", "Figures"


def report(
    files: Annotated[list[Path], typer.Argument(metavar="FILE...", help="Results: .jsonl or .json files, or folders.")],
    show: Annotated[
        list[TableName] | None, _option(_CHOOSING, "TABLE", f"One of {', '.join(_TABLES)}; may repeat.")
    ] = None,
    where: Annotated[
        list[str] | None, _option(_CHOOSING, "FIELD=VALUE", "Only results like d=64, 'n>=1024' or 'mask=*0.9*'.")
    ] = None,
    kernel: Annotated[
        list[str] | None, _option(_CHOOSING, "NAME", "Only these, in all their tunings; globs work; may repeat.")
    ] = None,
    best_tuning: Annotated[
        bool, _option(_CHOOSING, None, "Keep a kernel's fastest tuning for each case.", "--best-tuning")
    ] = False,
    name: Annotated[list[str] | None, _option(_CHOOSING, "KERNEL=NAME", "A name to show; may repeat.")] = None,
    baseline: Annotated[
        str | None,
        _option(_CHOOSING, "NAME", "A kernel; or a glob, or peers, for the best in each case."),
    ] = None,
    figures: Annotated[Path | None, _option(_FIGURES, "FOLDER", "Save each figure here.")] = None,
    figure_format: Annotated[Literal["png", "pdf", "svg"], _option(_FIGURES, None, "For --figures.")] = "png",
    columns: Annotated[Literal["1", "2"], _option(_FIGURES, None, "As wide as this many columns of a paper.")] = "2",
    peaks: Annotated[
        list[Path] | None, _option(_FIGURES, "FILE", "For the roofline: another machine's `machine --format json`.")
    ] = None,
    style: Annotated[Style | None, typer.Option("--format", help="By the output's suffix unless given.")] = None,
    output: Annotated[Path | None, typer.Option("--output", "-o", metavar="FILE", help="Write here.")] = None,
) -> None:
    """Summarise results as tables, figures or a web page."""
    from attnbench.reports.measurements import measurements_of, read_files
    from attnbench.reports.summary import Choices, Summary

    style = style or _BY_SUFFIX.get(output.suffix.lower() if output else "", "table")
    shown = list(dict.fromkeys(map(str, show or ())))
    if (figures or style == "html") and not (find_spec("matplotlib") and find_spec("jinja2")):
        raise InputError('figures and web pages need the report extra: pip install ".[report]" in attnbench\'s folder')
    results = read_files(files)
    if output:
        _check_output(output, files, _signature(style, shown))
    summary = Summary(measurements_of(results), Choices(baseline, kernel or (), where or (), best_tuning, name or ()))
    plots = _plots(summary, peaks or [], int(columns)) if figures or style == "html" else []
    if style in ("csv", "json"):
        text = _data(results, summary, shown, style, filtered=bool(kernel or where or best_tuning))
    else:
        text = _document(summary, shown, plots, style, to_terminal=output is None)
    if figures:
        _save_figures(plots, figures, figure_format)
    if output:
        _write(output, text.encode())
    else:
        sys.stdout.write(text)


def _check_output(output: Path, files: list[Path], signature: bytes) -> None:
    if output.suffix.lower() == ".jsonl" or (output.exists() and any(map(output.samefile, files))):
        raise InputError(f"-o {output} would put a report in place of results; name another file")
    if output.suffix.lower() in (".png", ".pdf", ".svg"):
        raise InputError(f"-o {output}: figures are saved with --figures FOLDER --figure-format {output.suffix[1:]}")
    check_output(output, signature)


def _signature(style: Style, shown: list[str]) -> bytes:
    from attnbench.reports import tables
    from attnbench.results import exports, latex

    if style == "html":
        from attnbench.reports.html import SIGNATURE

        return SIGNATURE
    if style in ("csv", "json"):
        return tables.ROWS_SIGNATURE if shown else exports.SIGNATURES[style]
    return latex.SIGNATURE if style == "latex" else tables.SIGNATURE


def _data(results: list["Result"], summary: "Summary", shown: list[str], style: Style, filtered: bool) -> str:
    """The results themselves, or with --show the numbers of those tables."""
    from attnbench.reports.tables import metric_rows
    from attnbench.results.exports import to_csv, to_json
    from attnbench.results.outcomes import doubt_notes

    if shown:
        rows = metric_rows(summary, shown)
    else:
        kept = {id(result) for one in summary.measurements for result in one.results}
        rows = [result for result in results if not filtered or id(result) in kept]
    for note in doubt_notes(rows):
        say(note)
    if style == "json":
        return to_json(rows)
    return to_csv(rows, list(rows[0])) if shown else to_csv(rows)


def _document(summary: "Summary", shown: list[str], plots: list["Plot"], style: Style, to_terminal: bool) -> str:
    from attnbench.reports.tables import report_blocks
    from attnbench.results.latex import as_latex
    from attnbench.results.layout import as_markdown, as_text

    blocks = report_blocks(summary, shown, with_times=style != "html")  # the page lists all results anyway
    if style == "html":
        from attnbench.reports.html import html_page

        return html_page(summary, blocks, plots)
    if style == "table":
        return as_text(blocks, text_width(to_terminal))
    return as_latex(blocks) if style == "latex" else as_markdown(blocks)


def _plots(summary: "Summary", peak_files: list[Path], columns: int) -> list["Plot"]:
    from attnbench.measure.peaks import kept_peaks, read_peaks
    from attnbench.reports.figures import draw_figures

    known = [*(peaks for path in peak_files for peaks in read_peaks(path)), *kept_peaks()]
    return draw_figures(summary, known, columns)


def _save_figures(plots: list["Plot"], folder: Path, suffix: str) -> None:
    from attnbench.reports.figures.canvas import SIGNATURE

    if not plots:
        raise InputError("there is nothing to draw: no result with work to do is ok and undisturbed")
    paths = [folder / f"{plot.name}.{suffix}" for plot in plots]
    for path in paths:
        check_output(path, SIGNATURE)
    for path, plot in zip(paths, plots, strict=True):
        _write(path, plot.as_file(suffix))


def _write(path: Path, content: bytes) -> None:
    with replacing(path) as file:
        file.write(content)
    say(f"wrote {path}")
