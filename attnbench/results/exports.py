"""Results as JSON, CSV and Markdown, in which users' text stays text."""

import csv
import io
import json
import re
from collections.abc import Iterable, Sequence
from typing import Any

from attnbench.printable import printable
from attnbench.results.record import FIELDS, Result


def to_json(results: Iterable[Result]) -> str:
    return "[\n" + ",\n".join(json.dumps(result, allow_nan=False) for result in results) + "\n]\n"


def csv_table(header: Sequence[str], rows: Iterable[Sequence[Any]]) -> str:
    text = io.StringIO()
    csv.writer(text, lineterminator="\n").writerows([_csv_cell(cell) for cell in row] for row in (header, *rows))
    return text.getvalue()


def _csv_cell(value: Any) -> Any:
    if isinstance(value, list | dict):
        return json.dumps(value)
    if not isinstance(value, str):
        return value
    text = printable(value)
    return f"'{text}" if text.lstrip().startswith(("=", "+", "-", "@")) else text  # or a spreadsheet would run it


def to_csv(results: Iterable[Result]) -> str:
    names = [name for name in FIELDS if name != "thumbnail"]
    return csv_table(names, ([result[name] for name in names] for result in results))


def markdown_text(text: str) -> str:
    escaped = re.sub(r"[\\`*_\[\]|~$#]", r"\\\g<0>", printable(text))
    return escaped.replace("&", "&amp;").replace("<", "&lt;").replace(">", "&gt;")


def markdown_table(header: Sequence[str], rows: Iterable[Sequence[str]], text_columns: int = 1) -> str:
    """The columns after the first `text_columns` hold figures, and are set to the right."""
    rule = ["---" if column < text_columns else "---:" for column in range(len(header))]
    lines = [map(markdown_text, header), rule, *(map(markdown_text, row) for row in rows)]
    return "".join(f"| {' | '.join(cells)} |\n" for cells in lines)
