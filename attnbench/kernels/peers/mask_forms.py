"""A problem's masks in the forms that dense attention libraries take: none, a causal flag, or a table."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from attnbench.kernels.plan.head_slices import HeadSlice, head_slices
from attnbench.masks.mask import Mask
from attnbench.memory import require_memory
from attnbench.problem.problem import Problem

_CHEAP_TABLE_BYTES = 1 << 28


class UnmaskedItems(NamedTuple):
    """Batch items that need no mask, or only a top-left causal one, once the keys that they do not use are gone."""

    heads: HeadSlice
    keys: NDArray[np.int64]
    is_causal: bool

    @property
    def span(self) -> slice | None:
        """The keys as a slice, if they are consecutive."""
        first = int(self.keys[0]) if len(self.keys) else 0
        is_span = not len(self.keys) or self.keys[-1] - first < len(self.keys)
        return slice(first, first + len(self.keys)) if is_span else None


def unmasked_items(problem: Problem) -> list[UnmaskedItems]:
    """The whole batch in order, or nothing where some item does need a mask."""
    found = []
    for group in problem.head_groups:
        if len(group.heads) < problem.heads:
            return []
        mask, padded = group.mask, np.zeros(problem.n, bool) if group.padded is None else group.padded
        keys, degrees = np.flatnonzero((mask.key_degrees > 0) & ~padded), mask.degrees_without(padded)
        is_causal = not (degrees == len(keys)).all()
        if is_causal and (mask.starts.any() or (degrees != np.arange(1, problem.m + 1).clip(max=len(keys))).any()):
            return []
        slices = head_slices(problem, group, problem.batch * problem.heads)
        found += [UnmaskedItems(heads, keys, is_causal) for heads in slices]
    return sorted(found, key=lambda items: items.heads.items.start)


def uses_every_key(problem: Problem, parts: list[UnmaskedItems]) -> bool:
    """Whether the problem as it stands needs no mask, or only the causal flag."""
    return len(parts) == 1 and len(parts[0].keys) == problem.n


def describe_unmasked(problem: Problem, parts: list[UnmaskedItems]) -> str:
    masking = "is_causal" if any(part.is_causal for part in parts) else "no mask"
    return masking if uses_every_key(problem, parts) else f"unused keys dropped, {masking}"


def only_mask(problem: Problem) -> Mask | None:
    """The mask of every head, if they have the same and there is no padding."""
    (mask, _, _, padded), *others = problem.head_groups
    return None if others or (padded is not None and padded.any()) else mask


def causal_window(problem: Problem) -> int | None:
    """How many keys each query attends to at most, where those are the last ones up to key `query + n - m`."""
    if (mask := only_mask(problem)) is None or problem.m > problem.n:
        return None
    width, stops = int(mask.degrees.max()), np.arange(problem.m) + problem.n - problem.m + 1
    return width if width and Mask.from_ranges(mask.shape, stops - width, stops).digest == mask.digest else None


def is_within_triangle(problem: Problem) -> bool:
    """Whether no query attends to a key with a higher index, so that a causal flag beside the table saves work."""
    return all((mask.stops <= mask.run_rows() + 1).all() for mask in problem.distinct_masks)


def table_shape(problem: Problem) -> tuple[int, int, int, int]:
    """Of (batch, heads, m, n), with 1 for each axis along which nothing differs."""
    groups = problem.head_groups
    items = problem.batch if any(len(group.items) < problem.batch for group in groups) else 1
    heads = problem.heads if any(len(group.heads) < problem.heads for group in groups) else 1
    same_rows = all(np.isin(mask.key_degrees, (0, problem.m)).all() for mask in problem.distinct_masks)
    return items, heads, 1 if same_rows else problem.m, problem.n


def table_bytes(shape: tuple[int, ...], itemsize: int) -> int:
    """For an additive mask, and the booleans that it is made from."""
    return int(np.prod(shape, dtype=float)) * (itemsize + 2)


def is_table_cheap(problem: Problem) -> bool:
    return table_bytes(table_shape(problem), problem.dtype.stored.itemsize) < _CHEAP_TABLE_BYTES


def kept_table(problem: Problem) -> NDArray[np.bool_]:
    """True for each entry, in `table_shape`."""
    items, heads, rows, n = shape = table_shape(problem)
    require_memory(table_bytes(shape, 0), f"a dense {problem.m:,} x {n:,} mask")
    kept = np.empty(shape, bool)
    for group in problem.head_groups:
        dense = group.mask.slice_rows(0, rows).to_dense()
        if group.padded is not None:
            dense &= ~group.padded
        kept[np.ix_(group.items[:items], group.heads[:heads])] = dense
    return kept
