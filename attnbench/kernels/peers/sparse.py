"""PyTorch's sparse operators, a head at a time: SDDMM, a softmax over the entries, SpMM."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from attnbench.errors import TooLargeError
from attnbench.kernels.peers.base import TorchKernel, Way
from attnbench.kernels.peers.bridge import Bridge, Call
from attnbench.kernels.plan.head_slices import without_keys
from attnbench.masks.mask import Mask
from attnbench.memory import require_memory
from attnbench.problem.dtypes import FP64
from attnbench.problem.problem import Problem

_DENSEST = 0.15  # beyond this share of the pairs, dense attention is faster
_SLOWDOWN = 10  # of a sparse flop against a dense one


class SparseKernel(TorchKernel):
    as_graph = False  # PyTorch does not promise that these operators can be captured

    def impractical(self, problem: Problem) -> str | None:
        if (density := problem.pairs / (problem.batch * problem.heads * problem.m * problem.n)) > _DENSEST:
            return f"the mask keeps {density:.0%} of the pairs, too many for sparse operators"
        try:
            require_memory(_workspace_bytes(problem), "listing the entries")
        except TooLargeError as error:
            return str(error)
        return self.too_slow(problem, problem.pairs, _SLOWDOWN)

    def ways(self, problem: Problem, bridge: Bridge, q: Any, k: Any, v: Any, **tuning: Any) -> list[Way]:
        # These operators have no 16-bit form, so such inputs are widened in the call.
        dtype = bridge.torch.float64 if problem.dtype == FP64 else bridge.torch.float32
        return [Way(f"{problem.dtype.summed} CSR", partial(_build, problem, bridge, dtype, q, k, v))]


def _workspace_bytes(problem: Problem) -> int:
    entries = [mask.nnz for mask in problem.distinct_masks]
    copies = 1 if problem.key_padding is None else problem.batch
    return 32 * copies * sum(entries) + 48 * max(entries)


def _build(problem: Problem, bridge: Bridge, dtype: Any, q: Any, k: Any, v: Any) -> Call:
    require_memory(_workspace_bytes(problem), "listing the entries")
    padding = [None] if problem.key_padding is None else problem.key_padding
    attenders = [
        {
            mask: _attender(mask if padded is None else without_keys(mask, padded), bridge, dtype, problem.scale)
            for mask in problem.distinct_masks
        }
        for padded in padding
    ]
    out = q.new_zeros((problem.batch, problem.heads, problem.m, problem.dv))

    def call() -> Any:
        queries, keys, values = (x.to(dtype) for x in (q, k, v))
        for item, head in np.ndindex(problem.batch, problem.heads):
            attend, kv_head = attenders[item % len(attenders)][problem.mask_of(head)], head // problem.group
            attend(queries[item, head], keys[item, kv_head], values[item, kv_head], out[item, head])
        return out

    return call


def _attender(mask: Mask, bridge: Bridge, dtype: Any, scale: float) -> Callable[[Any, Any, Any, Any], Any]:
    if not mask.nnz:
        return lambda q, k, v, out: out.zero_()
    torch, m = bridge.torch, mask.shape[0]
    offsets, keys = (bridge.table(x.astype(np.int64)) for x in mask.csr())
    rows = bridge.table(np.repeat(np.arange(m), mask.degrees))
    with_values = partial(torch.sparse_csr_tensor, offsets, keys, size=mask.shape, check_invariants=False)
    pattern = with_values(torch.zeros(mask.nnz, dtype=dtype, device=bridge.device))

    def attend(q: Any, k: Any, v: Any, out: Any) -> Any:
        scores = torch.sparse.sampled_addmm(pattern, q, k.T, beta=0, alpha=scale).values()
        highest = scores.new_full((m,), -np.inf).scatter_reduce_(0, rows, scores, "amax")
        weights = scores.sub_(highest.index_select(0, rows)).exp_()
        totals = scores.new_zeros(m).index_add_(0, rows, weights).clamp_min_(1)  # only an empty row's is below exp(0)
        return torch.div(with_values(weights) @ v, totals[:, None], out=out)

    return attend


_SUMMARY = "PyTorch's sparse operators: SDDMM, softmax, SpMM"
CPU_SPARSE = SparseKernel("torch-sparse", "cpu", _SUMMARY)
GPU_SPARSE = SparseKernel("torch-sparse", "gpu", _SUMMARY)
