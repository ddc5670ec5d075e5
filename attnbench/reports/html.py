"""The report as one web page that needs no other file."""

import base64
import io
import math
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import jinja2
import numpy as np
from PIL import Image

from attnbench.printable import printable
from attnbench.reports.figures.canvas import Plot
from attnbench.reports.measurements import Measurement
from attnbench.reports.summary import Summary
from attnbench.results.formatting import cosine_loss
from attnbench.results.layout import Block, Table, filled
from attnbench.results.outcomes import outcome, time_mark

SIGNATURE = rb"(?s)\A<!doctype html>.{0,400}<title>attnbench report</title>"  # and so what `-o` may replace
_DOTS_PER_INCH = 220


class _Column(NamedTuple):
    title: str
    value: Callable[[Measurement], Any]
    format: str | None = None  # the script's name for a number format
    style: str = "number"  # its CSS class


def _field(name: str) -> Callable[[Measurement], Any]:
    return lambda one: one.result[name]


def _columns(summary: Summary) -> list[_Column]:
    def note(one: Measurement) -> str:
        tuning = one.result["kernel_arg"] if summary.best_tuning else None
        return "; ".join(filter(None, (tuning, one.result["reason"] or one.result["detail"])))

    return [
        _Column("case", lambda one: summary.labels[one.case], style="mask"),
        _Column("m", _field("m"), "whole"),
        _Column("n", _field("n"), "whole"),
        _Column("sparsity", lambda one: None if one.density is None else 1 - one.density, "share"),
        _Column("d", _field("d"), "whole"),
        _Column("kernel", lambda one: one.kernel, style="kernel"),
        _Column("status", lambda one: outcome(one.result), style=""),
        _Column("ms", _field("median_ms"), "significant", "number time"),
        _Column("±", lambda one: one.result["spread"] and one.result["spread"] / 2, "percent"),
        _Column("GFLOP/s", _field("gflops"), "significant"),
        _Column("GB/s", _field("gbps"), "significant"),
        _Column("speed-up", summary.speedup, "ratio"),
        _Column("set-up ms", lambda one: one.setup_ms, "significant"),
        _Column("peak MB", lambda one: one.peak_mb, "significant"),
        _Column("error", _field("error"), "tiny"),
        _Column("1-cos", lambda one: cosine_loss(one.result), "tiny"),
        _Column("L1", _field("relative_l1"), "tiny"),
        _Column("note", note, style="note"),
    ]


def html_page(summary: Summary, blocks: list[Block], plots: list[Plot]) -> str:
    """`blocks` go above the figures and the table of all results."""
    templates = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent / "page"), autoescape=True, trim_blocks=True
    )
    templates.filters["printable"], templates.tests["table"] = printable, lambda block: isinstance(block, Table)
    shown = [one for kernels in summary.by_case.values() for one in kernels.values()]
    columns = [column for column in _columns(summary) if any(column.value(one) is not None for one in shown)]
    by_mask = {one.result["mask_hash"]: one.result["thumbnail"] for one in shown if one.result["thumbnail"]}
    data = {
        "columns": [{"title": column.title, "format": column.format, "style": column.style} for column in columns],
        "rows": [_row(summary, one, columns) for one in shown],
        "pictures": {mask: _thumbnail(cells) for mask, cells in by_mask.items()},
    }
    figures = list(map(_figure, plots))
    return templates.get_template("page.html").render(blocks=filled(blocks), figures=figures, data=data)


def _row(summary: Summary, one: Measurement, columns: list[_Column]) -> dict[str, Any]:
    values = (column.value(one) for column in columns)
    return {
        "cells": [printable(value) if isinstance(value, str) else value for value in values],
        "kind": "fastest" if one in summary.winners else "failed" if one.failed else one.status,
        "mark": time_mark(one.result),
        "mask": printable(str(one.result["mask"])),
        "picture": one.result["mask_hash"],
    }


def _figure(plot: Plot) -> dict[str, Any]:
    png, pdf = _uri("image/png", plot.as_file("png", _DOTS_PER_INCH)), _uri("application/pdf", plot.as_file("pdf"))
    return {"name": plot.name, "caption": plot.caption, "png": png, "pdf": pdf}


def _thumbnail(encoded: str) -> str:
    """Relative to the densest cell, or a sparse mask would be blank."""
    cells, file = np.frombuffer(base64.b64decode(encoded), np.uint8), io.BytesIO()
    density = cells.reshape(math.isqrt(len(cells)), -1)
    darkness = np.where(density > 0, 0.2 + 0.7 * density / max(1, int(density.max())), 0)
    Image.fromarray((255 * (1 - darkness)).astype(np.uint8)).save(file, "png")
    return _uri("image/png", file.getvalue())


def _uri(kind: str, content: bytes) -> str:
    return f"data:{kind};base64,{base64.b64encode(content).decode()}"
