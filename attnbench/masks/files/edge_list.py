"""Edge lists, as SNAP, OGB and Network Repository publish them. An edge `a b` means that b attends to a."""

import csv
import io
import re
from functools import partial
from typing import Any, NamedTuple, TextIO

import numpy as np
from numpy.typing import NDArray

from attnbench.errors import EmptyMaskError, InputError, naming
from attnbench.masks.arrays import Reading, from_stored
from attnbench.masks.files import lines
from attnbench.masks.files.lines import Chunk
from attnbench.masks.files.scan import Column, only_words, scan
from attnbench.masks.mask import Mask
from attnbench.memory import require_memory
from attnbench.stages import stage

SUFFIXES = (".txt", ".tsv", ".csv", ".el", ".edges", ".edgelist")
_COMMENT = re.compile(rb"(?m)(?<![^\s])(#|%|//).*")
_FIRST_WORD = re.compile(r'\s*("[^"]*"|[^\s,;]*)[ \t]*([,;]?)')
_MOST_TITLE_LINES = 20
_HEADINGS = {
    "source": re.compile(r"(source|src|from)(node)?(id)?"),
    "target": re.compile(r"(target|tgt|dst|dest|destination|to)(node)?(id)?"),
    "value": re.compile(r"(edge)?(weight|value)s?"),
}
_ROW_NUMBER_HEADINGS = ("", "unnamed: 0", "index", "edge_id", "eid")  # R and pandas write the first three
_BYTES_AN_EDGE = 64  # beyond what has been read


class _Layout(NamedTuple):
    separator: str  # empty for blanks
    width: int
    source: int  # columns count from 0
    target: int
    value: int | None
    has_headings: bool

    def columns(self, value: Column) -> list[Column]:
        kinds: dict[int | None, Column] = {self.value: value, self.source: "index", self.target: "index"}
        return [kinds.get(column, "other") for column in range(self.width)]


class _Edges(NamedTuple):
    ids: NDArray[Any]  # (edges, 2): source and target
    values: NDArray[Any]  # as `from_stored` takes them


def read_edge_list(text: TextIO, reading: Reading) -> Mask:
    layout, number, first_edge = _read_layout(text)
    chunks, parts, count = lines.chunks(text, number, _COMMENT, b"#%/", first_edge), [], 0
    for part in lines.in_threads(partial(_parse, layout, reading), chunks):
        parts.append(part)
        count += len(part.ids)
        require_memory(_BYTES_AN_EDGE * count, f"a graph of over {count:,} edges")
    with stage("build"):
        highest = max(int(part.ids.max(initial=0)) for part in parts)
        if not layout.has_headings and layout.width > 2 and (highest <= 1 < count - 1 or layout.width >= max(count, 5)):
            raise InputError(
                f"with {count:,} lines of {layout.width:,} numbers, it looks like a matrix, not like a list with one "
                "edge on each line: read it with NumPy, and give that to load_mask or load_graph"
            )
        shape, ids = _numbered([part.ids for part in parts], highest, reading.shape)
        sources, targets = (
            np.concatenate([part[:, end] for part in ids], dtype=np.int32, casting="unsafe") for end in (0, 1)
        )
        values = np.concatenate([part.values for part in parts])
        del parts, ids
        return from_stored(shape, targets, sources, values, reading)


def _read_layout(text: TextIO) -> tuple[_Layout, int, str]:
    """The layout, from the first edge and the line above it. Also that edge's line, and its number."""
    titles: list[str] = []
    for number, whole_line in lines.numbered_lines(text):
        line = _COMMENT.sub(b"", whole_line.encode()).decode()
        if not line.strip(" \t\n,;"):
            continue
        first_word, separator = _FIRST_WORD.match(line).groups()  # type: ignore[union-attr]
        words = _words(line, separator)
        # A line with an id in either place is an edge, so that a damaged first edge is not skipped as a title.
        if lines.is_number(first_word.strip('"')) or "".join(words[1:2]).isdigit():
            with naming(f"line {number}, {line.strip()[:60]!r}"):
                return _layout(words, separator, _words(titles[-1], separator) if titles else []), number, whole_line
        titles.append(line)
        if len(titles) > _MOST_TITLE_LINES:
            break
    if not titles:
        raise EmptyMaskError("the list has no edges")
    raise InputError(f"it lists no edges as pairs of whole numbers, but lines such as {titles[-1].strip()[:60]!r}")


def _layout(words: list[str], separator: str, title: list[str]) -> _Layout:
    """The first two columns and the third, unless the headings say otherwise."""
    if len(title) == len(words) - 1 > 1 and words[-1]:  # R leaves the column of row numbers without a heading
        raise InputError("it has one column more than the line above: name each column, or start a title with #")
    has_headings = separator or len(title) == len(words)  # the words of a sentence say nothing about the columns
    headings = [re.sub("[^a-z]", "", word.lower()) for word in title if has_headings]
    named = {
        role: column
        for column, heading in reversed(list(enumerate(headings)))
        for role, pattern in _HEADINGS.items()
        if pattern.fullmatch(heading)
    }
    first = int(len(headings) == len(words) > 2 and title[0].lower() in _ROW_NUMBER_HEADINGS)
    source, target = (named["source"], named["target"]) if {"source", "target"} <= named.keys() else (first, first + 1)
    if max(source, target) >= len(words):
        raise InputError("an edge is two whole numbers, split by spaces, tabs, commas or semicolons")
    if not lines.is_number(words[source]):
        raise InputError("an edge is two whole numbers; if this is a title, start it with #")
    value = named.get("value", max(source, target) + 1)
    has_value = value < len(words) and ("value" in named or lines.is_number(words[value].replace(",", ".")))
    return _Layout(separator, len(words), source, target, value if has_value else None, bool(title))


def _words(line: str, separator: str) -> list[str]:
    if not separator:
        return [word.strip('"') for word in re.findall(r"\S+", line, re.ASCII)]  # a no-break space groups digits
    try:
        return [word.strip() for word in next(csv.reader([line], delimiter=separator, skipinitialspace=True), [])]
    except csv.Error as error:
        raise InputError(str(error)) from None


def _with_point(word: str, separator: str) -> str:
    """Spreadsheets put semicolons between columns where the comma is the decimal mark."""
    return word.replace(",", ".") if separator == ";" else word


def _parse(layout: _Layout, reading: Reading, chunk: Chunk) -> _Edges:
    words = None
    if layout.value is not None and not reading.keep_values:  # values need no parsing, unless there is a zero to find
        words = scan(chunk.content, layout.columns("nonzero"), layout.separator)
    needs_values = words is None
    words = words or scan(chunk.content, layout.columns("value"), layout.separator)
    if words is None or not words[layout.source].any():
        return _parse_by_line(layout, reading, chunk)
    listed = only_words(chunk.content, words[layout.source] | words[layout.target])
    ids = np.fromstring(listed, np.int64, sep=" ").reshape(-1, 2)[:, :: 1 if layout.source < layout.target else -1]
    if (highest := ids.max()) == np.iinfo(np.int64).max:  # as any longer number comes out
        return _parse_by_line(layout, reading, chunk)
    if highest < 2**31:
        ids = ids.astype(np.int32, order="F")
    if layout.value is None or not needs_values:
        return _Edges(ids, np.ones(len(ids), bool))

    from scipy.io import mmread  # many times as fast as NumPy's parsers of reals

    header = f"%%MatrixMarket matrix array real general\n{len(ids)} 1\n".encode()
    return _Edges(ids, mmread(io.BytesIO(header + only_words(chunk.content, words[layout.value]))).ravel())


def _parse_by_line(layout: _Layout, reading: Reading, chunk: Chunk) -> _Edges:
    ids: list[int] = []
    values = []
    for number, line in chunk.numbered_lines():
        try:
            if not any(words := _words(line, layout.separator)):
                continue
            if any(words[layout.width :]) or len(words) < layout.width - bool(layout.separator):
                raise InputError(f"the first edge has {layout.width} columns, and this line {len(words)}")
            words.append("")
            ids += lines.read_index(words[layout.source]), lines.read_index(words[layout.target])
            if layout.value is not None:
                value = _with_point(words[layout.value], layout.separator)
                is_needed = reading.keep_values or reading.drop_zeros
                values.append(lines.read_value(value) if is_needed or lines.is_number(value) else np.nan)
        except InputError as error:
            raise InputError(f"line {number}, {line.strip()[:60]!r}: {error}") from None
    pairs = np.array(ids, "int64" if max(ids, default=0) < 2**63 else "object").reshape(-1, 2)
    return _Edges(pairs, np.ones(len(pairs), bool) if layout.value is None else np.array(values))


def _numbered(
    parts: list[NDArray[Any]], highest: int, shape: tuple[int, int] | None
) -> tuple[tuple[int, int], list[NDArray[Any]]]:
    """The mask's shape, and the ids as its indices."""
    if shape:
        for end, size in enumerate(shape[::-1]):
            if (outside := max(part[:, end].max(initial=0) for part in parts)) >= size:
                raise InputError(
                    f"the id {outside} lies outside a {shape[0]:,} x {shape[1]:,} mask. With a size given, ids are "
                    "indices from 0; load the file with no size to have its ids numbered"
                )
        return shape, parts
    if highest > 8 * sum(map(len, parts)):
        ranks = _ranks(np.concatenate([part[:, end] for end in (0, 1) for part in parts]), highest)
        return (int(ranks.max()) + 1,) * 2, [ranks.reshape(2, -1).T]
    used = np.zeros(highest + 1, bool)
    for part in parts:
        used[part.T] = True
    if (nodes := int(np.count_nonzero(used))) == len(used):
        return (nodes, nodes), parts
    index_of = np.cumsum(used, dtype=np.int32) - 1
    return (nodes, nodes), [index_of.take(part.T).T for part in parts]


def _ranks(ids: NDArray[Any], highest: int) -> NDArray[Any]:
    """For each id, the number of distinct lower ones."""
    place_bits = len(ids).bit_length()
    if highest >> (63 - place_bits):
        return np.unique(ids, return_inverse=True)[1]
    # Sorting each id with its place in the low bits is several times as fast as the argsort that `unique` does.
    packed = np.left_shift(ids, place_bits, dtype=np.int64)
    packed += np.arange(len(ids))
    packed.sort()
    places = packed & (1 << place_bits) - 1
    packed >>= place_bits
    ranks = np.zeros(len(ids), np.int32)
    ranks[places[1:]] = np.cumsum(packed[1:] != packed[:-1], dtype=np.int32)
    return ranks
