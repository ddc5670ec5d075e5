"""FlexAttention, compiled, with the terms as a `score_mod`."""

import math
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

from attnbench.errors import InputError
from attnbench.kernels.peers.base import Bind, Way
from attnbench.kernels.peers.bridge import Bridge, TorchCall
from attnbench.kernels.peers.flex_masks import MaskMod, block_mask_of, formula_mod, table_mod
from attnbench.kernels.peers.fused import backward_call, with_sinks
from attnbench.kernels.peers.torch_base import TorchPeer
from attnbench.kernels.plan.head_slices import edge_entries
from attnbench.kernels.protocol import Backend
from attnbench.memory import require_memory
from attnbench.problem.problem import Problem
from attnbench.problem.tensors import Tensors

_TRIED_BLOCKS = (64, 128)
_ALLOWED_BLOCKS = (16, 32, 64, 128, 256, 512)
_MOST_FORMULAS = 4  # each head evaluates them all, so beyond a few a table is quicker
_compilations = count()


class FlexPeer(TorchPeer):
    tunables = ("block",)
    dtypes = ("fp32", "fp16", "bf16")

    def __init__(self, backend: Backend) -> None:
        super().__init__("torch-flex", backend, "PyTorch's FlexAttention, compiled, at the better of its block sizes")
        self.features = ("item_masks", "bias", "edge_bias", "alibi", "softcap")
        if backend == "gpu":  # on a CPU it has no log-sum-exp, which all of these need
            self.features += ("sinks", "lse", "backward")

    def unavailable(self) -> str | None:
        if (reason := super().unavailable()) or self.backend == "gpu":
            return reason
        if sys.platform == "darwin" or platform.machine() != "x86_64":
            return "FlexAttention compiles for x86-64 CPUs under Linux only"
        if not shutil.which(compiler := os.environ.get("CXX", "g++")):
            return f"FlexAttention needs a C++ compiler: install {compiler}, or set CXX"
        return None

    def unsupported(self, problem: Problem) -> str | None:
        if self.backend == "gpu" and min(problem.d, problem.dv) < 16:
            return "FlexAttention needs --d and --dv of 16 or more on a GPU"
        return None

    def impractical(self, problem: Problem) -> str | None:
        return "it compiles for each problem, which can take minutes"

    def torch_ways(self, problem: Problem, bridge: Bridge, **tuning: Any) -> list[Way]:
        if "block" in tuning and str(tuning["block"]) not in map(str, _ALLOWED_BLOCKS):
            raise InputError(f"block must be one of {', '.join(map(str, _ALLOWED_BLOCKS))}, not {tuning['block']!r}")
        blocks = [int(tuning["block"])] if "block" in tuning else _TRIED_BLOCKS
        masks = problem.distinct_masks

        def plan(block: int, make_mod: Callable[[Problem, Bridge], MaskMod]) -> Bind:
            block_mask = block_mask_of(problem, bridge, block, make_mod(problem, bridge))
            tiles = {"BLOCK_M": block, "BLOCK_N": block} if self.backend == "gpu" and block < 128 else None
            return _plan(problem, bridge, block_mask=block_mask, kernel_options=tiles)

        if problem.pairs == problem.batch * problem.heads * problem.m * problem.n and not tuning:
            return [Way("no mask", partial(_plan, problem, bridge))]
        tables = [Way(f"lookup table, block {block}", partial(plan, block, table_mod)) for block in blocks]
        if len(masks) > _MOST_FORMULAS or not any(mask.rule for mask in masks):
            return tables
        # The user's own rule may be one that PyTorch cannot compile.
        formulas = [Way(f"formula, block {block}", partial(plan, block, formula_mod)) for block in blocks]
        return [*formulas, tables[0]._replace(is_fallback=True)]


def _plan(problem: Problem, bridge: Bridge, **masking: Any) -> Bind:
    from torch.nn.attention.flex_attention import AuxRequest

    compiled = partial(_compiled(bridge), scale=problem.scale, enable_gqa=problem.group > 1, **masking)
    entry_table = _entry_table(problem, bridge) if problem.edge_bias else None

    def bind(tensors: Tensors) -> TorchCall:
        attend = partial(compiled, score_mod=_score_mod(problem, tensors, entry_table))
        if problem.backward:
            return backward_call(bridge, attend, tensors, lse_unit=math.log2(math.e))
        if not (problem.lse or problem.sinks):
            return lambda: {"out": attend(*tensors[:3])}

        def call() -> dict[str, Any]:
            out, extras = attend(*tensors[:3], return_aux=AuxRequest(lse=True))
            return {"out": out, "lse": extras.lse}

        return with_sinks(problem, bridge, tensors, call)

    return bind


def _compiled(bridge: Bridge) -> Callable[..., Any]:
    from torch.nn.attention.flex_attention import flex_attention

    def attend(q: Any, k: Any, v: Any, **options: Any) -> Any:
        return flex_attention(q, k, v, **options)

    # PyTorch compiles one code object 8 times at most, which a sweep soon passes. So each problem gets its own.
    code = attend.__code__.replace(co_name=f"attend_{next(_compilations)}")
    own_copy = FunctionType(code, globals(), closure=attend.__closure__)
    return bridge.torch.compile(own_copy, dynamic=False, fullgraph=True)


def _entry_table(problem: Problem, bridge: Bridge) -> Any:
    """(m, n): each entry's place in the edge bias."""
    (group,) = problem.mask_groups
    require_memory(4 * problem.m * problem.n, "a table of the edge bias's entries")
    table = np.zeros((problem.m, problem.n), np.int32)
    table[np.repeat(np.arange(problem.m), group.mask.degrees), group.mask.csr()[1]] = edge_entries(problem, group)
    return bridge.table(table)


def _score_mod(problem: Problem, tensors: Tensors, entry_table: Any) -> Callable[..., Any] | None:
    if not (problem.softcap or problem.bias or problem.edge_bias or problem.alibi):
        return None
    softcap, slopes, shift = problem.softcap, tensors.slopes, problem.n - problem.m
    bias = tensors.bias.expand(problem.batch, problem.heads, problem.m, problem.n) if problem.bias else None
    edge_bias = tensors.edge_bias.expand(problem.heads, -1) if problem.edge_bias and problem.pairs else None

    def score_mod(score: Any, batch: Any, head: Any, query: Any, key: Any) -> Any:
        if softcap is not None:
            score = softcap * (score / softcap).tanh()
        if bias is not None:
            score = score + bias[batch, head, query, key]
        if edge_bias is not None:
            score = score + edge_bias[head, entry_table[query, key]]
        if slopes is not None:
            score = score - slopes[head] * (key - query - shift).abs()
        return score

    return score_mod


CPU_FLEX, GPU_FLEX = FlexPeer("cpu"), FlexPeer("gpu")
