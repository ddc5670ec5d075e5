"""Folding key padding into the mask, for kernels that take one mask and know nothing of padding."""

from collections.abc import Iterator
from itertools import product
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from attnbench.masks.mask import Mask, concatenated_ranges
from attnbench.memory import require_memory
from attnbench.problem.problem import Problem
from attnbench.problem.tensors import Tensors


class Share(NamedTuple):
    """These heads of these batch items attend to exactly the entries of this mask."""

    mask: Mask
    items: range
    heads: list[int]


def shares_of(problem: Problem) -> list[Share]:
    if problem.key_padding is None:
        return [Share(mask, range(problem.batch), heads) for mask, heads in problem.heads_by_mask.items()]
    return [
        Share(without_keys(mask, padded), range(item, item + 1), heads)
        for item, padded in enumerate(problem.key_padding)
        for mask, heads in problem.heads_by_mask.items()
    ]


def pieces_of(problem: Problem, tensors: Tensors) -> Iterator[tuple[Tensors, Mask]]:
    """4-D views of the tensors, each under one mask. Those of contiguous tensors are contiguous."""
    q, k, v, out, scales = tensors
    for mask, items, heads in shares_of(problem):
        if len(heads) < problem.heads:
            for item, head in product(items, heads):
                own, shared = (np.s_[item : item + 1, at : at + 1] for at in (head, head // problem.group))
                yield Tensors(q[own], k[shared], v[shared], out[own], scales), mask
        elif len(items) < problem.batch:
            batch = slice(items.start, items.stop)
            yield Tensors(q[batch], k[batch], v[batch], out[batch], scales), mask
        else:
            yield tensors, mask


def without_keys(mask: Mask, padded: NDArray[np.bool_]) -> Mask:
    """The mask less these columns: each of its runs, cut by the stretches of kept keys that it overlaps."""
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
