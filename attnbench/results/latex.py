"""Tables as LaTeX floats that need no package but booktabs."""

import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence

from attnbench.printable import printable
from attnbench.results.formatting import counted
from attnbench.results.layout import Block, Cell, Table, filled, folded
from attnbench.results.outcomes import MARKS

_FIRST_LINE = r"% Tables from attnbench. They need \usepackage{booktabs}."
SIGNATURE = rb"\A% Tables from attnbench\."  # and so what `-o` may replace

_ESCAPES = {character: f"\\{character}" for character in "#$%&_{}"} | {
    "\\": r"\textbackslash{}",
    "^": r"\textasciicircum{}",
    "~": r"\textasciitilde{}",
    "`": r"\textasciigrave{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    '"': r"\texttt{\char34}",
    "[": "{[}",  # after \\ or a rule, a bare [ or * would be its argument
    "*": "{*}",
    "…": r"\dots{}",
    "±": r"$\pm$",
}
# The accents that every font encoding has: grave, acute, circumflex, tilde, diaeresis, ring, caron and cedilla.
_ACCENTS = dict(zip("\u0300\u0301\u0302\u0303\u0308\u030a\u030c\u0327", "`'^~\"rvc", strict=True))
# In characters of \small type.
_COLUMN_WIDTH, _PAGE_WIDTH, _TITLE_WIDTH, _TEXT_WIDTH, _GAP = 52, 100, 11, 48, 2
_PAGE_ROWS = 50
_FLOATS_HELD = 10  # LaTeX runs out of room for floats that wait for a page


def as_latex(blocks: Iterable[Block]) -> str:
    """Lines of text become comments."""
    parts, floats = [_FIRST_LINE], 0
    for block in filled(blocks):
        if not isinstance(block, Table):
            parts.append("\n".join(f"% {printable(line)}" for line in block))
            continue
        for text in _floats(block):
            floats += 1
            parts += [text] if floats % _FLOATS_HELD else [text, r"\clearpage"]
    return "\n\n".join(parts) + "\n"


def escaped(text: str) -> str:
    def character(c: str) -> str:
        letter, *accents = list(unicodedata.normalize("NFD", c))
        if c in _ESCAPES or c.isascii():
            return _ESCAPES.get(c, c)
        if letter.isascii() and letter.isalpha() and len(accents) == 1 and accents[0] in _ACCENTS:
            return f"\\{_ACCENTS[accents[0]]}{{{letter}}}"
        return f"U+{ord(c):04X}"  # pdfLaTeX has no glyph for it

    return re.sub(r"-(?=-)", "-{}", "".join(map(character, unicodedata.normalize("NFC", printable(text)))))


def _floats(table: Table) -> Iterator[str]:
    """A table that is too wide or too long for a page is continued in another."""
    cells = table.cells()
    titles = [folded(printable(title), _TITLE_WIDTH) for title in table.titles]
    longest = [max(len(row[at].text) for row in cells) for at in range(len(titles))]
    widths = [max(min(own, _TEXT_WIDTH), *map(len, title)) + _GAP for own, title in zip(longest, titles, strict=True)]
    marks = Counter(cell.mark for row in cells for cell in row)
    legend = (f"{mark} marks {counted(marks[mark], f'{name} time')}." for name, mark in MARKS.items() if marks[mark])
    caption = " ".join([table.caption, *legend])
    parts = list(table.parts(widths, _PAGE_WIDTH)) if table.numeric else [list(range(len(titles)))]
    text_kinds = ["l" if size <= _TEXT_WIDTH else r"p{0.4\linewidth}" for size in longest]
    for part in parts:
        environment = "table" if sum(widths[at] for at in part) <= _COLUMN_WIDTH else "table*"
        alignment = "".join("r" if at in table.numeric else text_kinds[at] for at in part)
        for first in range(0, len(cells), _PAGE_ROWS):
            rows = ([_cell(row[at], at in table.numeric) for at in part] for row in cells[first : first + _PAGE_ROWS])
            yield "\n".join(
                [
                    rf"\begin{{{environment}}}",
                    r"\centering\small\setlength{\tabcolsep}{4pt}",
                    rf"\caption{{{escaped(caption)}}}\smallskip",
                    rf"\begin{{tabular}}{{{alignment}}}",
                    r"\toprule",
                    _row([_title(titles[at], at in table.numeric) for at in part]),
                    r"\midrule",
                    *map(_row, rows),
                    r"\bottomrule",
                    r"\end{tabular}",
                    rf"\end{{{environment}}}",
                ]
            )
            caption = f"{table.caption} Continued."


def _row(cells: Sequence[str]) -> str:
    return " & ".join(cells) + r" \\"


def _title(lines: list[str], numeric: bool) -> str:
    if len(lines) == 1:
        return escaped(lines[0])
    stacked = r"\\".join(map(escaped, lines))
    return rf"\begin{{tabular}}[b]{{@{{}}{'r' if numeric else 'l'}@{{}}}}{stacked}\end{{tabular}}"


def _cell(cell: Cell, numeric: bool) -> str:
    text = escaped(cell.text)
    if numeric:
        text = "--" if text == "-" else re.sub(r"^([\d.]+)x$", r"\1$\\times$", text)
    if cell.best:
        text = rf"\textbf{{{text}}}"
    return rf"{text}\rlap{{\textsuperscript{{{cell.mark}}}}}" if cell.mark else text
