"""FlexAttention's `mask_mod` and block mask. The blocks come from the mask's runs, with no dense mask."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from attnbench.errors import UnsupportedError
from attnbench.kernels.peers.bridge import Bridge
from attnbench.kernels.peers.mask_forms import table_shape
from attnbench.masks.cells import count_cells, lookup_rule
from attnbench.masks.mask import Mask
from attnbench.problem.problem import Problem

MaskMod = Callable[[Any, Any, Any, Any], Any]


def _formula(mask: Mask, bridge: Bridge) -> Callable[[Any, Any], Any]:
    """Tried on a few rows: the user's rule may not take tensors, or may have drawn other random numbers this time."""
    if mask.rule is None:
        return lookup_rule(mask, bridge.table)
    formula, vmap = mask.rule(bridge.table), bridge.torch.vmap
    rows, keys = np.linspace(0, mask.shape[0] - 1, 8).astype(np.int64), np.arange(mask.shape[1])
    try:
        table = vmap(vmap(formula, (None, 0)), (0, None))(bridge.table(rows), bridge.table(keys)).cpu()
    except Exception as error:
        raise UnsupportedError(f"the rule does not take tensors: {error}") from error
    if not np.array_equal(table, mask.take_rows(rows).to_dense()):
        raise UnsupportedError("the rule no longer gives the mask that it gave")
    return formula


def formula_mod(problem: Problem, bridge: Bridge) -> MaskMod:
    first, *others = (_formula(mask, bridge) for mask in problem.distinct_masks)
    if not others:
        return lambda batch, head, query, key: first(query, key)
    which = bridge.table(_mask_numbers(problem))

    def mask_mod(batch: Any, head: Any, query: Any, key: Any) -> Any:
        kept = (which[batch, head] == 0) & first(query, key)
        for number, rule in enumerate(others, 1):
            kept = kept | ((which[batch, head] == number) & rule(query, key))
        return kept

    return mask_mod


def table_mod(problem: Problem, bridge: Bridge) -> MaskMod:
    masks, m = problem.distinct_masks, problem.m
    if len(masks) == 1:
        only = lookup_rule(masks[0], bridge.table)
        return lambda batch, head, query, key: only(query, key)
    stacked = lookup_rule(Mask.stack(masks), bridge.table)
    first_row = bridge.table(_mask_numbers(problem) * m)
    return lambda batch, head, query, key: stacked(first_row[batch, head] + query, key)


def _padded(problem: Problem, bridge: Bridge, mask_mod: MaskMod) -> MaskMod:
    if problem.key_padding is None:
        return mask_mod
    kept = bridge.table(~problem.key_padding)
    return lambda batch, head, query, key: mask_mod(batch, head, query, key) & kept[batch, key]


def _mask_numbers(problem: Problem) -> NDArray[np.int64]:
    """(batch, heads): each head's place among the distinct masks."""
    places = {mask: place for place, mask in enumerate(problem.distinct_masks)}
    numbers = np.empty((problem.batch, problem.heads), np.int64)
    for mask, items, heads, _ in problem.mask_groups:
        numbers[np.ix_(items, heads)] = places[mask]
    return numbers


def block_mask_of(problem: Problem, bridge: Bridge, block: int, mask_mod: MaskMod) -> Any:
    from torch.nn.attention.flex_attention import BlockMask

    used, full = classify_blocks(problem, block)
    bridge.require_memory(24 * used.size, f"a block mask of {used.size:,} blocks")
    lists = []
    for blocks in (used & ~full, full):
        order = np.argsort(~blocks, axis=-1, kind="stable")
        lists += [bridge.table(np.ascontiguousarray(x, np.int32)) for x in (blocks.sum(axis=-1), order)]
    return BlockMask.from_kv_blocks(*lists, block, _padded(problem, bridge, mask_mod), (problem.m, problem.n))


def classify_blocks(problem: Problem, block: int) -> tuple[NDArray[np.bool_], NDArray[np.bool_]]:
    """The blocks that may have an entry, and those that have all: (batch or 1, heads or 1, rows, columns)."""
    entries = np.stack([count_cells(mask, block, block)[0] for mask in problem.distinct_masks])
    items, heads, _, _ = table_shape(problem)
    numbers = _mask_numbers(problem)[: items if problem.item_masks else 1, :heads]
    used, full = (entries > 0)[numbers], (entries == block * block)[numbers]
    if problem.key_padding is None:
        return used, full
    kept = np.add.reduceat(~problem.key_padding, np.arange(0, problem.n, block), axis=1, dtype=np.int64)[:, None, None]
    return used & (kept > 0), full & (kept == block)
