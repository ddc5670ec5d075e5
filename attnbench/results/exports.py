"""Results as JSON and CSV, in which users' text stays text."""

import csv
import io
import json
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from attnbench.printable import printable
from attnbench.results.record import FIELDS

# How each kind of output starts, and so what `-o` may replace.
SIGNATURES = {"json": rb'\A\[\n(\{"schema":|\n\])', "csv": rb"\Aschema,mask,"}
_CSV_FIELDS = tuple(name for name in FIELDS if name != "thumbnail")


def to_json(rows: Iterable[Mapping[str, Any]]) -> str:
    return "[\n" + ",\n".join(json.dumps(row, allow_nan=False) for row in rows) + "\n]\n"


def to_csv(rows: Iterable[Mapping[str, Any]], names: Sequence[str] = _CSV_FIELDS) -> str:
    text = io.StringIO()
    lines = [names, *([row[name] for name in names] for row in rows)]
    csv.writer(text, lineterminator="\n").writerows(map(_csv_cell, line) for line in lines)
    return text.getvalue()


def _csv_cell(value: Any) -> Any:
    if isinstance(value, list | dict):
        return json.dumps(value)
    if not isinstance(value, str):
        return value
    text = printable(value)
    return f"'{text}" if text.lstrip().startswith(("=", "+", "-", "@")) else text  # or a spreadsheet would run it
