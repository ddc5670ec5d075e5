"""Tables and lines of text, laid out for a terminal or as Markdown. Neither reads markup in what it is given."""

import re
from collections.abc import Iterable, Iterator, Sequence
from itertools import zip_longest
from typing import NamedTuple

from rich.cells import cell_len, chop_cells

from attnbench.printable import printable

_TITLE_WIDTH = 8  # to which a title may break, where its numbers are narrower


class Cell(NamedTuple):
    text: str
    best: bool = False
    mark: str = ""  # one character after the text, which a note explains


class Table(NamedTuple):
    titles: Sequence[str]
    rows: Sequence[Sequence[str | Cell]]
    numeric: range  # the columns to align right; those before them name the row
    caption: str = ""

    def cells(self) -> list[list[Cell]]:
        return [[cell if isinstance(cell, Cell) else Cell(cell) for cell in row] for row in self.rows]

    def parts(self, widths: Sequence[int], room: int) -> Iterator[list[int]]:
        """The columns, in groups that fit. Each group starts with the columns that name the row."""
        names = list(range(self.numeric.start))
        part = list(names)
        for column in range(len(names), len(widths)):
            if part != names and sum(widths[other] for other in (*part, column)) > room:
                yield part
                part = list(names)
            part.append(column)
        yield part


Block = Table | list[str]


def filled(blocks: Iterable[Block]) -> list[Block]:
    return [block for block in blocks if (block.rows if isinstance(block, Table) else block)]


def as_markdown(blocks: Iterable[Block]) -> str:
    def cell_text(cell: Cell) -> str:
        text = _escaped(cell.text)
        return (f"**{text}**" if cell.best else text) + cell.mark

    def render(block: Block) -> str:
        if not isinstance(block, Table):
            return "".join(f"- {_escaped(line)}\n" for line in block)
        rule = ["---:" if column in block.numeric else "---" for column in range(len(block.titles))]
        lines = [map(_escaped, block.titles), rule, *(map(cell_text, row) for row in block.cells())]
        table = "".join(f"| {' | '.join(cells)} |\n" for cells in lines)
        return f"{_escaped(block.caption)}\n\n{table}" if block.caption else table

    return "\n".join(map(render, filled(blocks)))


def _escaped(text: str) -> str:
    escaped = re.sub(r"[\\`*_\[\]|~$#]", r"\\\g<0>", printable(text))
    return escaped.replace("&", "&amp;").replace("<", "&lt;").replace(">", "&gt;")


def as_text(blocks: Iterable[Block], width: int) -> str:
    """Rich's own tables take many seconds for thousands of rows."""

    def lines(block: Block) -> Iterable[str]:
        if isinstance(block, Table):
            return _table_lines(block, width)
        return (line for text in block for line in wrapped(text, width))

    return "\n".join("".join(f"{line}\n" for line in lines(block)) for block in filled(blocks))


def wrapped(text: str, width: int) -> list[str]:
    """Lines after the first are indented."""
    if cell_len(text := printable(text)) <= width:
        return [text]
    first, *rest = folded(text, max(1, width - 2), after=" ")
    return [first, *(f"  {line}" for line in rest)]


def folded(text: str, width: int, after: str = " /:,_-") -> list[str]:
    """Broken after one of these characters, where that is possible."""
    if cell_len(text) <= width:
        return [text]
    lines: list[str] = []
    for piece in re.split(f"(?<=[{re.escape(after)}])", text):
        if lines and cell_len((lines[-1] + piece).rstrip()) <= width:
            lines[-1] += piece
        else:
            lines += chop_cells(piece, width)
    return [line.rstrip() for line in lines if line.strip()]


def _table_lines(table: Table, width: int) -> Iterator[str]:
    """A table that is too wide breaks its titles, then folds its text, and at last goes on in a second table."""
    columns = [_column_texts(column) for column in zip(*table.cells(), strict=True)]
    titles = list(map(printable, table.titles))
    own_widths = [max(map(cell_len, column)) for column in columns]
    widths = [max(own, cell_len(title)) for own, title in zip(own_widths, titles, strict=True)]

    def excess(gap: int) -> int:
        return sum(widths) + gap * (len(widths) - 1) - width

    if excess(2) > 0:
        for column in table.numeric:
            longest_word = max(map(cell_len, re.split(r"(?<=[ /:,_-])", titles[column])))
            room = max(own_widths[column], _TITLE_WIDTH, min(longest_word, 2 * _TITLE_WIDTH))
            widths[column] = max(own_widths[column], *map(cell_len, folded(titles[column], room)))
    texts = [column for column in range(len(titles)) if column not in table.numeric]
    narrowest = max(12, width // 5)
    if excess(1) > sum(max(0, widths[column] - narrowest) for column in texts):
        narrowest = max(12, width // 2)  # it must be split in any case
    while excess(2) > 0 and widths[widest := max(texts, key=widths.__getitem__)] > narrowest:
        widths[widest] -= 1
    gap = 1 if excess(1) <= 0 < excess(2) else 2

    def row_lines(cells: Sequence[str], part: list[int], from_bottom: bool = False) -> list[str]:
        step = -1 if from_bottom else 1
        lines = []
        for pieces in zip_longest(*(folded(cells[at], widths[at])[::step] for at in part), fillvalue=""):
            padded = [(" " * (widths[at] - cell_len(piece)), piece, at) for piece, at in zip(pieces, part, strict=True)]
            aligned = (pad + piece if at in table.numeric else piece + pad for pad, piece, at in padded)
            lines.append((" " * gap).join(aligned).rstrip())
        return lines[::step]

    if table.caption:
        yield from wrapped(table.caption, width)
    for index, part in enumerate(table.parts([size + gap for size in widths], width + gap)):
        if index:
            yield ""
        yield from row_lines(titles, part, from_bottom=True)
        yield from row_lines(["-" * size for size in widths], part)
        for row in zip(*columns, strict=True):
            yield from row_lines(row, part)


def _column_texts(column: Sequence[Cell]) -> list[str]:
    """Marks hang to the right, so that digits stay in line."""
    no_mark = " " if any(cell.mark for cell in column) else ""
    return [("*" if cell.best else "") + printable(cell.text) + (cell.mark or no_mark) for cell in column]
