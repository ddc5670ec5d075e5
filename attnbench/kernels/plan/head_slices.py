"""A group of heads as 4-D views of the tensors, for kernels that take one mask at a time."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from types import ModuleType
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from attnbench.masks.mask import Mask, concatenated_ranges
from attnbench.memory import require_memory
from attnbench.problem.problem import HeadGroup, Problem
from attnbench.problem.tensors import Tensors

_BY_HEAD = ("q", "out", "lse", "grad", "grad_q", "bias", "grad_bias")
_BY_KV_HEAD = ("k", "v", "grad_k", "grad_v")
_SAME_FOR_ALL_ITEMS = ("edge_bias", "grad_edge_bias", "slopes", "sinks", "grad_sinks")


class HeadSlice(NamedTuple):
    """Consecutive heads of consecutive batch items: either whole groups of query heads, or part of one group."""

    items: slice
    heads: slice
    kv_heads: slice

    @property
    def size(self) -> int:
        return (self.items.stop - self.items.start) * (self.heads.stop - self.heads.start)

    def of(self, tensors: Tensors) -> Tensors:
        """Views of these heads. An axis along which a term is broadcast stays as it is."""
        views = {}
        for names, index in (
            (_BY_HEAD, (self.items, self.heads)),
            (_BY_KV_HEAD, (self.items, self.kv_heads)),
            (_SAME_FOR_ALL_ITEMS, (self.heads,)),
        ):
            for name in names:
                if (array := getattr(tensors, name)) is not None:
                    sizes = zip(index, array.shape, strict=False)
                    views[name] = array[tuple(part if size > 1 else slice(None) for part, size in sizes)]
        return Tensors(scales=tensors.scales, **views)


def head_slices(problem: Problem, group: HeadGroup, most_heads: int) -> Iterator[HeadSlice]:
    """The group in slices of at most this many heads, counted over batch items too."""
    most_heads, queries = max(1, most_heads), problem.group
    if len(group.heads) < problem.heads:
        spans = _spans(group.heads, 1)
    elif most_heads >= queries:
        spans = _spans(group.heads, most_heads // queries * queries)
    else:
        firsts = range(0, problem.heads, queries)
        spans = [span for first in firsts for span in _spans(group.heads[first : first + queries], most_heads)]
    for items in _spans(group.items, most_heads // (spans[0].stop - spans[0].start)):
        for heads in spans:
            yield HeadSlice(items, heads, slice(heads.start // queries, (heads.stop - 1) // queries + 1))


def _spans(numbers: list[int], longest: int) -> list[slice]:
    """Rising numbers as slices."""
    spans: list[slice] = []
    for number in numbers:
        continues = spans and spans[-1].stop == number and number - spans[-1].start < longest
        spans.append(slice(spans.pop().start if continues else number, number + 1))
    return spans


def without_keys(mask: Mask, padded: NDArray[np.bool_] | None) -> Mask:
    """The mask less these columns: each of its runs, cut by the stretches of kept keys that it overlaps."""
    if padded is None:
        return mask
    kept = Mask.from_dense(~padded[None])
    first = np.searchsorted(kept.stops, mask.starts, side="right")
    counts = np.searchsorted(kept.starts, mask.stops) - first
    require_memory(32 * int(counts.sum()), f"folding the padding into {mask.label}")
    stretches = concatenated_ranges(first, counts)
    starts = np.maximum(kept.starts[stretches], np.repeat(mask.starts, counts))
    stops = np.minimum(kept.stops[stretches], np.repeat(mask.stops, counts))
    cut = Mask(mask.shape, np.concatenate(([0], np.cumsum(counts)))[mask.offsets], starts, stops)
    cut.label = mask.label
    return cut


def edge_entries(problem: Problem, group: HeadGroup) -> NDArray[np.int64]:
    """The place in the edge bias of each entry that is left after causal and padding."""
    assert problem.edge_bias
    require_memory(16 * group.mask.nnz, "placing the edge bias")
    entries = concatenated_ranges(problem.edge_bias.offsets[:-1], group.mask.degrees)
    return entries if group.padded is None else entries[~group.padded[group.mask.csr()[1]]]


@contextmanager
def summing_gradients(problem: Problem, tensors: Tensors, xp: ModuleType) -> Iterator[Tensors]:
    """Yield tensors in which the gradients that heads share are zeros of the summed type, for each slice to add to."""
    sums: dict[str, Any] = {}
    for name in ("grad_k", "grad_v", *(f"grad_{term}" for term in problem.term_gradients)):
        gradient = getattr(tensors, name)
        is_wide = gradient.dtype == problem.dtype.summed
        sums[name] = gradient if is_wide else xp.empty(gradient.shape, problem.dtype.summed)
        sums[name].fill(0)
    yield replace(tensors, **sums)
    for name, total in sums.items():
        if total is not getattr(tensors, name):
            getattr(tensors, name)[...] = total
