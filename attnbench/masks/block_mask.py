"""Masks from FlexAttention's `BlockMask`: all of its full blocks, and what its `mask_mod` keeps of the partial ones."""

import sys
from typing import Any

import numpy as np
from numpy.typing import NDArray

from attnbench.errors import InputError
from attnbench.masks.mask import Mask, checked_shape, concatenated_ranges
from attnbench.masks.place import AXES, Place
from attnbench.masks.user_rule import Evaluate, UserRule, apply_rule, tabulate


def is_block_mask(source: Any) -> bool:
    flex = sys.modules.get("torch.nn.attention.flex_attention")
    return flex is not None and isinstance(source, flex.BlockMask)


def block_mask_counts(source: Any) -> tuple[int, ...]:
    """Its batch items and heads."""
    return (1, 1, *source.shape[:-2])[-2:]


def from_block_mask(source: Any, place: Place) -> Mask:
    m, n = checked_shape(source.shape[-2:])
    height, width = source.BLOCK_SIZE
    counts = block_mask_counts(source)
    at = tuple(_index(place, axis, count) for axis, count in zip(AXES, counts, strict=True))

    def keys_of_bands(lengths: Any, columns: Any) -> Mask:
        """A row for each band of `height` queries."""
        columns = columns.reshape(*counts, *columns.shape[-2:])[at].cpu().numpy()
        listed = np.arange(columns.shape[1]) < lengths.reshape(*counts, -1, 1)[at].cpu().numpy()
        starts = columns[listed].astype(np.int64) * width
        return Mask.from_runs((len(columns), n), np.nonzero(listed)[0], starts, starts + width)

    def build(evaluate: Evaluate) -> Mask:
        bands = (np.arange(first, min(first + height, m)) for first in range(0, m, height))
        return Mask.stack(_band(evaluate, rows, tried.slice_rows(i, i + 1)) for i, rows in enumerate(bands))

    tried = keys_of_bands(source.kv_num_blocks, source.kv_indices)
    mask = apply_rule(UserRule(source.mask_mod), place, tried.nnz * height, build)
    if source.full_kv_indices is not None:
        mask |= keys_of_bands(source.full_kv_num_blocks, source.full_kv_indices).take_rows(np.arange(m) // height)
    mask.label = "BlockMask"
    return mask


def _index(place: Place, axis: str, count: int) -> int:
    if count == 1:
        return 0
    if (index := getattr(place, axis)) not in range(count):
        raise InputError(f"the BlockMask holds {count} masks along its {axis} axis: name one, as in {axis}=0")
    place.read.add(axis)
    return index


def _band(evaluate: Evaluate, queries: NDArray[np.int64], tried: Mask) -> Mask:
    """What the rule keeps, for these queries, of the keys in the one row of `tried`."""
    tried_by_all = tried.take_rows(np.zeros(len(queries), np.int64))
    if not tried.nnz:
        return tried_by_all
    keys = concatenated_ranges(tried.starts, tried.stops - tried.starts).astype(np.int64)
    packed = tabulate((len(queries), len(keys)), lambda rows, _: evaluate(queries[rows], keys))
    # A run of packed keys may bridge the gap between two blocks.
    return Mask(tried_by_all.shape, packed.offsets, keys[packed.starts], keys[packed.stops - 1] + 1) & tried_by_all
