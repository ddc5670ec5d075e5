"""FlexAttention, compiled. Its block mask comes from the mask's runs, so no dense mask is ever built for it."""

import os
import platform
import shutil
import sys
from collections.abc import Callable
from functools import partial
from itertools import count
from types import FunctionType
from typing import Any

import numpy as np
from numpy.typing import NDArray

from attnbench.errors import InputError, UnsupportedError
from attnbench.kernels.peers.base import TorchKernel, Way
from attnbench.kernels.peers.bridge import Bridge, Call
from attnbench.masks.cells import count_cells, lookup_rule
from attnbench.masks.mask import Mask
from attnbench.problem.dtypes import FP64
from attnbench.problem.problem import Problem

MaskMod = Callable[[Any, Any, Any, Any], Any]
_TRIED_BLOCKS = (64, 128)
_ALLOWED_BLOCKS = (16, 32, 64, 128, 256, 512)
_MOST_FORMULAS = 4  # each head evaluates them all, so beyond a few a table is quicker
_compilations = count()


class FlexKernel(TorchKernel):
    tunables = ("block",)

    def unavailable(self) -> str | None:
        if (reason := super().unavailable()) or self.backend == "gpu":
            return reason
        if sys.platform == "darwin" or platform.machine() != "x86_64":
            return "FlexAttention compiles for x86-64 CPUs under Linux only"
        if not shutil.which(compiler := os.environ.get("CXX", "g++")):
            return f"FlexAttention needs a C++ compiler: install {compiler}, or set CXX"
        return None

    def unsupported(self, problem: Problem) -> str | None:
        if problem.dtype == FP64:
            return "FlexAttention has no fp64; use --dtype fp32"
        if self.backend == "gpu" and min(problem.d, problem.dv) < 16:
            return "FlexAttention needs --d and --dv of 16 or more on a GPU"
        return super().unsupported(problem)

    def impractical(self, problem: Problem) -> str | None:
        return "it compiles for each problem, which can take minutes"

    def ways(self, problem: Problem, bridge: Bridge, q: Any, k: Any, v: Any, **tuning: Any) -> list[Way]:
        if "block" in tuning and str(tuning["block"]) not in map(str, _ALLOWED_BLOCKS):
            raise InputError(f"block must be one of {', '.join(map(str, _ALLOWED_BLOCKS))}, not {tuning['block']!r}")
        blocks = [int(tuning["block"])] if "block" in tuning else _TRIED_BLOCKS
        masks = list(problem.distinct_masks)

        def build(block: int, make_mod: Callable[[Problem, Bridge], MaskMod]) -> Call:
            block_mask = _block_mask(problem, bridge, block, _padded(problem, bridge, make_mod(problem, bridge)))
            tiles = {"BLOCK_M": block, "BLOCK_N": block} if self.backend == "gpu" and block < 128 else None
            return _compiled(problem, bridge, q, k, v, block_mask=block_mask, kernel_options=tiles)

        if problem.pairs == problem.batch * problem.heads * problem.m * problem.n and not tuning:
            return [Way("no mask", partial(_compiled, problem, bridge, q, k, v))]
        tables = [Way(f"lookup table, block {block}", partial(build, block, _table_mod)) for block in blocks]
        if len(masks) > _MOST_FORMULAS or not any(mask.rule for mask in masks):
            return tables
        # The user's own rule may be one that PyTorch cannot compile.
        formulas = [Way(f"formula, block {block}", partial(build, block, _formula_mod)) for block in blocks]
        return [*formulas, tables[0]._replace(is_fallback=True)]


def _compiled(problem: Problem, bridge: Bridge, q: Any, k: Any, v: Any, **options: Any) -> Call:
    from torch.nn.attention.flex_attention import flex_attention

    def attend(q: Any, k: Any, v: Any, **options: Any) -> Any:
        return flex_attention(q, k, v, **options)

    # PyTorch compiles one code object 8 times at most, which a sweep soon passes. So each problem gets its own.
    code = attend.__code__.replace(co_name=f"attend_{next(_compilations)}")
    compiled = bridge.torch.compile(
        FunctionType(code, globals(), closure=attend.__closure__), dynamic=False, fullgraph=True
    )
    return partial(compiled, q, k, v, scale=problem.scale, enable_gqa=problem.group > 1, **options)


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


def _formula_mod(problem: Problem, bridge: Bridge) -> MaskMod:
    first, *others = (_formula(mask, bridge) for mask in problem.distinct_masks)
    if not others:
        return lambda batch, head, query, key: first(query, key)
    which = bridge.table(_mask_numbers(problem))

    def mask_mod(batch: Any, head: Any, query: Any, key: Any) -> Any:
        kept = (which[head] == 0) & first(query, key)
        for number, rule in enumerate(others, 1):
            kept = kept | ((which[head] == number) & rule(query, key))
        return kept

    return mask_mod


def _table_mod(problem: Problem, bridge: Bridge) -> MaskMod:
    masks, m = list(problem.distinct_masks), problem.m
    if len(masks) == 1:
        only = lookup_rule(masks[0], bridge.table)
        return lambda batch, head, query, key: only(query, key)
    stacked = lookup_rule(Mask.stack(masks), bridge.table)
    first_row = bridge.table(_mask_numbers(problem) * m)
    return lambda batch, head, query, key: stacked(first_row[head] + query, key)


def _padded(problem: Problem, bridge: Bridge, mask_mod: MaskMod) -> MaskMod:
    if problem.key_padding is None:
        return mask_mod
    kept = bridge.table(~problem.key_padding)
    return lambda batch, head, query, key: mask_mod(batch, head, query, key) & kept[batch, key]


def _mask_numbers(problem: Problem) -> NDArray[np.int64]:
    """Each head's place among the distinct masks."""
    masks = list(problem.distinct_masks)
    return np.array([masks.index(problem.mask_of(head)) for head in range(problem.heads)])


def _block_mask(problem: Problem, bridge: Bridge, block: int, mask_mod: MaskMod) -> Any:
    from torch.nn.attention.flex_attention import BlockMask

    used, full = classify_blocks(problem, block)
    bridge.require_memory(24 * used.size, f"a block mask of {used.size:,} blocks")
    lists = []
    for blocks in (used & ~full, full):
        order = np.argsort(~blocks, axis=-1, kind="stable")
        lists += [bridge.table(np.ascontiguousarray(x, np.int32)) for x in (blocks.sum(axis=-1), order)]
    return BlockMask.from_kv_blocks(*lists, block, mask_mod, (problem.m, problem.n))


def classify_blocks(problem: Problem, block: int) -> tuple[NDArray[np.bool_], NDArray[np.bool_]]:
    """The blocks that may have an entry, and those that have all: (batch or 1, heads or 1, rows, columns)."""
    entries = np.stack([count_cells(mask, block, block)[0] for mask in problem.distinct_masks])
    heads = _mask_numbers(problem) if len(entries) > 1 else [0]
    used, full = (entries > 0)[None, heads], (entries == block * block)[None, heads]
    if problem.key_padding is None:
        return used, full
    kept = np.add.reduceat(~problem.key_padding, np.arange(0, problem.n, block), axis=1, dtype=np.int64)[:, None, None]
    return used & (kept > 0), full & (kept == block)


_SUMMARY = "PyTorch's FlexAttention, compiled, at the better of its block sizes"
CPU_FLEX = FlexKernel("torch-flex", "cpu", _SUMMARY)
GPU_FLEX = FlexKernel("torch-flex", "gpu", _SUMMARY)
