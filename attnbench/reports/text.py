"""Lines and grids for a terminal or as Markdown. Neither reads markup in the text that it is given."""

from collections.abc import Iterable
from itertools import zip_longest

from rich.cells import cell_len, chop_cells

from attnbench.reports.tables import Grid
from attnbench.results.exports import markdown_table, markdown_text

Block = Grid | list[str]
_GAP, _NARROWEST = 2, 24


def as_markdown(blocks: Iterable[Block]) -> str:
    def render(block: Block) -> str:
        if isinstance(block, Grid):
            return markdown_table(block.titles, block.rows, block.numeric.start or len(block.titles))
        return "".join(f"- {markdown_text(line)}\n" for line in block)

    return "\n".join(map(render, _filled(blocks)))


def as_text(blocks: Iterable[Block], width: int) -> str:
    """Rich's own tables take many seconds for thousands of rows."""
    parts = ([*_lines(block, width)] if isinstance(block, Grid) else block for block in _filled(blocks))
    return "\n".join("".join(f"{line}\n" for line in lines) for lines in parts)


def _filled(blocks: Iterable[Block]) -> list[Block]:
    return [block for block in blocks if (block.rows if isinstance(block, Grid) else block)]


def _lines(grid: Grid, width: int) -> Iterable[str]:
    """Where the grid is too wide, the titles of figures break at their hyphens, and then text columns fold."""
    titles = [[title] for title in grid.titles]
    widths = [max(map(cell_len, column)) for column in zip(*grid.rows, strict=True)]

    def full_widths() -> list[int]:
        return [max(cells, *map(cell_len, title)) for cells, title in zip(widths, titles, strict=True)]

    room = width - _GAP * (len(titles) - 1)
    if sum(full_widths()) > room:
        for column in grid.numeric:
            parts = grid.titles[column].replace("-", "-\n").split("\n")
            titles[column] = [line for part in parts for line in chop_cells(part, 12)]
    widths, foldable = full_widths(), [column for column in range(len(titles)) if column not in grid.numeric]
    while sum(widths) > room and widths[widest := max(foldable, key=widths.__getitem__)] > _NARROWEST:
        widths[widest] -= 1

    def row_lines(cells: list[list[str]]) -> Iterable[str]:
        for parts in zip_longest(*cells, fillvalue=""):
            padded = [(" " * (size - cell_len(part)), part) for part, size in zip(parts, widths, strict=True)]
            aligned = (pad + part if at in grid.numeric else part + pad for at, (pad, part) in enumerate(padded))
            yield (" " * _GAP).join(aligned).rstrip()

    yield from row_lines([[""] * (max(map(len, titles)) - len(title)) + title for title in titles])
    yield from row_lines([["-" * size] for size in widths])
    for row in grid.rows:
        yield from row_lines([_folded(cell, size) for cell, size in zip(row, widths, strict=True)])


def _folded(cell: str, width: int) -> list[str]:
    """At spaces where that is possible."""
    if cell_len(cell) <= width:
        return [cell]
    lines: list[str] = []
    for word in cell.split():
        if lines and cell_len(f"{lines[-1]} {word}") <= width:
            lines[-1] += f" {word}"
        else:
            lines += chop_cells(word, width)
    return lines
