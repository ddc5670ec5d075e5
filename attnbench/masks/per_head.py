"""From whatever is given as a mask to the masks of each batch item and head, as `Problem` holds them."""

import os
from collections.abc import Callable, Hashable
from functools import lru_cache
from numbers import Number
from typing import Any, NamedTuple

import numpy as np

from attnbench.errors import InputError
from attnbench.masks.arrays import Reading, as_array, on_host
from attnbench.masks.block_mask import block_mask_counts, is_block_mask
from attnbench.masks.load import build_mask, require_entries
from attnbench.masks.mask import Mask
from attnbench.masks.place import Place
from attnbench.masks.text import files_of


class HeadMasks(NamedTuple):
    """Equal masks are one object, and an axis along which none differ is left out."""

    masks: tuple[Mask, ...]
    item_masks: bool
    batch: int
    heads: int

    def causal(self) -> "HeadMasks":
        """Each mask cut to `key <= query + n - m`."""
        cut = [mask.causal() for mask in self.masks]
        if len(cut) == 1:
            return HeadMasks((cut[0],), False, self.batch, self.heads)
        width, shared = len(cut) // self.batch if self.item_masks else len(cut), _sharing()
        return _collapsed([list(map(shared, cut[i : i + width])) for i in range(0, len(cut), width)], *self[2:])

    def require_entries(self) -> None:
        require_entries(self.masks)


def load_masks(
    source: Any,
    batch: int | None = None,
    heads: int | None = None,
    shape: tuple[int, int] | None = None,
    *,
    drop_zeros: bool = False,
    undirected: bool = False,
    self_loops: bool = False,
    keep_values: bool = False,
    reuse_patterns: bool = False,
) -> HeadMasks:
    """The masks of `source`, which may have no entries. A count that is None is the source's own, or else 1.

    source: None for every key; anything that `load_mask` takes; a list of those, one a head; a list of such lists, one
        a batch item; or booleans that broadcast to (batch, heads, m, n).
    reuse_patterns: keep the last few patterns, with their plans, for callers who pass the same one in a loop.
    """
    reading = Reading(shape, drop_zeros, undirected, self_loops, keep_values)
    grid = _grid(source)
    batch, heads = batch or len(grid), heads or max(map(len, grid))
    if len(grid) not in (1, batch):
        raise InputError(f"{len(grid)} masks for a batch of {batch}: give one mask, or one for each batch item")
    for row in grid:
        if len(row) not in (1, heads):
            raise InputError(f"{len(row)} masks for {heads} heads: give one mask, or one for each head")
    loader = _Loader(grid, reading, reuse_patterns)
    table = [loader.masks_of(0, heads)]
    if len(grid) > 1 or "batch" in loader.read:
        table += [loader.masks_of(item, heads) for item in range(1, batch)]
    found = _collapsed(table, batch, heads)
    if loader.saw_floats and not any(len(mask.starts) for mask in found.masks):
        raise InputError(
            "the mask holds only floating-point zeros, which may mean every key or none: "
            "pass booleans (true = attend), such as `array == 0` for an additive mask"
        )
    return found


def _grid(source: Any) -> list[list[Any]]:
    """The sources of single masks, by batch item and head."""
    if is_block_mask(source):
        items, heads = block_mask_counts(source)
        return [[source] * heads] * items
    source = on_host(source)
    if (axes := _axes(source)) > 4:
        raise InputError(f"a mask has at most four axes, (batch, heads, m, n), but this one has {axes}")
    return [_split(item, 3) for item in _split(source, 4)]


def _axes(source: Any) -> int:
    if isinstance(source, list | tuple):
        return 1 + _axes(source[0]) if source else 1
    return 0 if isinstance(source, Number) else getattr(source, "ndim", 2)


def _split(source: Any, axes: int) -> list[Any]:
    """Its parts along the first axis, if it has this many."""
    if _axes(source) < axes:
        return [source]
    if not len(source):
        raise InputError(f"the mask is empty: its shape is {tuple(source.shape)}")
    if isinstance(source, np.ndarray) and not source.strides[0]:
        return [source[0]] * len(source)
    return [on_host(source[index]) for index in range(len(source))]


class _Loader:
    """Loads each source once, and again only for the batch items and heads that it tells apart."""

    def __init__(self, grid: list[list[Any]], reading: Reading, reuse_patterns: bool) -> None:
        self._grid, self._reading, self._reuse_patterns = grid, reading, reuse_patterns
        self._loaded: dict[Hashable, Mask] = {}
        self._shared = _sharing()
        self.read: set[str] = set()
        self.saw_floats = False

    def masks_of(self, item: int, heads: int) -> list[Mask]:
        """One for each head, or one for all."""
        row = self._grid[item % len(self._grid)]
        masks = [self._mask(row[0], item, 0)]
        if len(row) > 1 or "head" in self.read:
            masks += [self._mask(row[head % len(row)], item, head) for head in range(1, heads)]
        return masks

    def _mask(self, source: Any, item: int, head: int) -> Mask:
        if (mask := self._loaded.get(self._key(source, item, head))) is None:
            mask = self._shared(self._load(source, Place(item, head, self.read)))
            self._loaded[self._key(source, item, head)] = mask
        return mask

    def _key(self, source: Any, item: int, head: int) -> Hashable:
        name = os.fspath(source) if isinstance(source, str | os.PathLike) else id(source)
        if isinstance(source, np.ndarray | Mask):
            return name
        return name, item if "batch" in self.read else None, head if "head" in self.read else None

    def _load(self, source: Any, place: Place) -> Mask:
        shape = self._reading.shape
        if source is None:
            source = "dense"
        if isinstance(source, np.ndarray | list | tuple):
            source = as_array(source)
            self.saw_floats |= source.dtype.kind not in "biu"
            sides = (1, *source.shape)[-2:]
            if shape and source.shape != shape and sides[0] in (1, shape[0]) and sides[1] in (1, shape[1]):
                source = np.broadcast_to(source, shape)
        if self._reuse_patterns and isinstance(source, str) and not files_of(source):
            mask = _kept_pattern(source, self._reading)
        else:
            mask = build_mask(source, self._reading, place)
        if shape and mask.shape != shape:
            (m, n), (queries, keys) = mask.shape, shape
            raise InputError(f"the mask is {m} x {n}, but q and k have {queries} and {keys} rows")
        return mask


@lru_cache(maxsize=8)
def _kept_pattern(text: str, reading: Reading) -> Mask:
    return build_mask(text, reading, Place())


def _sharing() -> Callable[[Mask], Mask]:
    """A function that gives, for each mask, the first equal one that it has seen. A lone mask is never hashed."""
    seen: dict[Hashable, Mask] = {}

    def content(mask: Mask) -> Hashable:
        return mask.digest, None if mask.values is None else mask.values.tobytes()

    def shared(mask: Mask) -> Mask:
        first = seen.setdefault(None, mask)
        if mask is first or content(mask) == content(first):
            return first
        return seen.setdefault(content(mask), mask)

    return shared


def _collapsed(table: list[list[Mask]], batch: int, heads: int) -> HeadMasks:
    """From each batch item's masks, where a list of one stands for all."""
    if all(mask is row[0] for row in table for mask in row):
        table = [row[:1] for row in table]
    else:
        table = [row * (heads // len(row)) for row in table]
    if all(row == table[0] for row in table):
        table = table[:1]
    return HeadMasks(tuple(mask for row in table for mask in row), len(table) > 1, batch, heads)
