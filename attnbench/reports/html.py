"""The report as one web page that needs no other file."""

import base64
import io
from pathlib import Path
from typing import Any

import jinja2
import numpy as np
from PIL import Image

from attnbench.reports.canvas import PIXELS_PER_INCH, Plot
from attnbench.reports.measurements import Measurement
from attnbench.reports.summary import Summary
from attnbench.reports.tables import heading, notes, standings_table
from attnbench.results.exports import printable

# title, the script's name for the number format, CSS class
_COLUMNS = (
    ("mask", None, "mask"),
    ("options", None, "note"),
    ("m", "whole", "number"),
    ("n", "whole", "number"),
    ("sparsity", "share", "number"),
    ("d", "whole", "number"),
    ("kernel", None, "kernel"),
    ("status", None, ""),
    ("ms", "figure", "number time"),
    ("GFLOP/s", "figure", "number"),
    ("GB/s", "figure", "number"),
    ("speed-up", "ratio", "number"),
    ("error", "tiny", "number"),
    ("note", None, "note"),
)


def html_page(summary: Summary, plots: list[Plot]) -> str:
    templates = jinja2.Environment(loader=jinja2.FileSystemLoader(Path(__file__).parent / "page"), autoescape=True)
    by_mask = {one.result["mask_hash"]: one for one in summary.measurements if one.result["thumbnail"]}
    data = {
        "columns": [{"title": title, "format": number, "style": style} for title, number, style in _COLUMNS],
        "rows": [_row(summary, one) for kernels in summary.by_case.values() for one in kernels.values()],
        "pictures": {mask: _thumbnail(one) for mask, one in by_mask.items()},
    }
    return templates.get_template("page.html").render(
        heading=heading(summary),
        standings=standings_table(summary),
        notes=notes(summary),
        figures=list(map(_figure, plots)),
        data=data,
    )


def _row(summary: Summary, one: Measurement) -> dict[str, Any]:
    result, sparsity = one.result, None if one.density is None else 1 - one.density
    note = one.reason or printable(result["detail"] or "")
    problem = one.case.mask, one.case.options, result["m"], result["n"], sparsity, result["d"]
    figures = one.median_ms, one.gflops, one.gbps, summary.speedup(one)
    return {
        "cells": [*problem, one.kernel, one.status, *(figure or None for figure in figures), result["error"], note],
        "kind": "fastest" if summary.won(one) else "failed" if one.failed else one.status,
        "picture": result["mask_hash"],
    }


def _figure(plot: Plot) -> dict[str, Any]:
    width = round(plot.figure.get_figwidth() * PIXELS_PER_INCH)
    files = {"png": _uri("image/png", plot.as_file("png")), "pdf": _uri("application/pdf", plot.as_file("pdf"))}
    return {"name": plot.name, "caption": plot.caption, "width": width, "wide": width > 640} | files


def _thumbnail(one: Measurement) -> str:
    """Relative to the densest cell, or a sparse mask would be blank."""
    density, file = one.thumbnail(), io.BytesIO()
    darkness = np.where(density > 0, 0.2 + 0.7 * density / max(1, int(density.max())), 0)
    Image.fromarray((255 * (1 - darkness)).astype(np.uint8)).save(file, "png")
    return _uri("image/png", file.getvalue())


def _uri(kind: str, content: bytes) -> str:
    return f"data:{kind};base64,{base64.b64encode(content).decode()}"
