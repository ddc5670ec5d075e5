"""PyTorch's sparse operators, a head at a time: SDDMM, a softmax over the entries, SpMM."""

from dataclasses import replace
from functools import partial
from itertools import product
from typing import Any

import numpy as np

from attnbench.kernels.impractical import too_large
from attnbench.kernels.peers.base import Bind, Way
from attnbench.kernels.peers.bridge import Bridge, TorchCall
from attnbench.kernels.peers.torch_base import TorchPeer
from attnbench.kernels.plan.head_slices import edge_entries, without_keys
from attnbench.memory import require_memory
from attnbench.problem.problem import HeadGroup, Problem
from attnbench.problem.tensors import Tensors
from attnbench.stages import stage

_DENSEST = 0.15  # beyond this fraction of the pairs, dense attention is faster
_SLOWDOWN = 10  # of a sparse flop against a dense one


class SparsePeer(TorchPeer):
    features = ("item_masks", "bias", "edge_bias", "alibi", "softcap", "sinks", "lse", "backward")

    def runs_as_graph(self, problem: Problem) -> bool:
        return False  # PyTorch does not promise that these operators can be captured

    def impractical(self, problem: Problem) -> str | None:
        if (density := problem.pairs / (problem.batch * problem.heads * problem.m * problem.n)) > _DENSEST:
            return f"the mask keeps {density:.0%} of the pairs, too many for sparse operators"
        return too_large(lambda: _require_workspace(problem)) or self.too_slow(problem, problem.pairs, _SLOWDOWN)

    def torch_ways(self, problem: Problem, bridge: Bridge, **tuning: Any) -> list[Way]:
        return [Way(f"{problem.dtype.summed} CSR", partial(_plan, problem, bridge))]


def _require_workspace(problem: Problem) -> None:
    entries = [group.mask.nnz for group in problem.head_groups]
    require_memory((32 * sum(entries) + 48 * max(entries)) * (2 if problem.features else 1), "listing the entries")


def _plan(problem: Problem, bridge: Bridge) -> Bind:
    _require_workspace(problem)
    steps = []
    for group in problem.head_groups:
        entries = _Entries(problem, bridge, group)
        steps += [(entries, item, head) for item, head in product(group.items, group.heads)]

    def bind(tensors: Tensors) -> TorchCall:
        def widened(*names: str) -> Tensors:
            """These operators have no 16-bit form, so such inputs are widened in the call."""
            return replace(tensors, **{name: getattr(tensors, name).to(bridge.summed) for name in names})

        def forward() -> dict[str, Any]:
            wide = widened("q", "k", "v")
            for entries, item, head in steps:
                entries.forward(wide, item, head)
            return {"out": tensors.out, "lse": tensors.lse} if problem.lse else {"out": tensors.out}

        def backward() -> dict[str, Any]:
            wide = widened("q", "k", "v", "out", "grad")
            wide.grad_k, wide.grad_v = wide.k.new_zeros(wide.k.shape), wide.v.new_zeros(wide.v.shape)
            for entries, item, head in steps:
                entries.backward(wide, item, head)
            return {name: getattr(wide, name).to(bridge.stored) for name in ("grad_q", "grad_k", "grad_v")}

        return backward if problem.backward else forward

    return bind


class _Entries:
    """One mask with its padding, as index lists. A pass computes one head."""

    def __init__(self, problem: Problem, bridge: Bridge, group: HeadGroup) -> None:
        self.problem, self.torch = problem, bridge.torch
        mask, (m, n) = without_keys(group.mask, group.padded), group.mask.shape

        def indices(array: Any) -> Any:
            return bridge.table(array.astype(np.int64))

        csr = partial(self.torch.sparse_csr_tensor, check_invariants=False)
        self.rows, self.keys = indices(np.repeat(np.arange(m), mask.degrees)), indices(mask.csr()[1])
        self.by_rows = partial(csr, indices(mask.csr()[0]), self.keys, size=(m, n))
        self.pattern = self.by_rows(self.torch.zeros(mask.nnz, dtype=bridge.summed, device=bridge.device))
        if problem.edge_bias:
            self.edge_entries = indices(edge_entries(problem, group))
        if problem.alibi:
            self.distances = (self.keys - self.rows - (n - m)).abs().to(bridge.summed)
        if problem.backward:
            numbered = mask.to_scipy()
            numbered.data = np.arange(mask.nnz)
            by_key = numbered.tocsc()
            order, transposed = indices(by_key.data), partial(csr, indices(by_key.indptr), indices(by_key.indices))
            self.by_keys = lambda values: transposed(values.index_select(0, order), size=(n, m))

    def _products(self, left: Any, right: Any, scale: float = 1) -> Any:
        return self.torch.sparse.sampled_addmm(self.pattern, left, right.T, beta=0, alpha=scale).values()

    def _scores(self, tensors: Tensors, item: int, head: int) -> tuple[Any, Any]:
        """With every term, and the soft cap's tanh if there is one."""
        problem, squashed = self.problem, None
        q, k = tensors.q[item, head], tensors.k[item, head // problem.group]
        scores = self._products(q, k, problem.scale / (problem.softcap or 1))
        if problem.softcap:
            squashed = scores.tanh_()
            scores = squashed * problem.softcap
        if problem.bias:
            bias = tensors.bias.expand(problem.batch, problem.heads, problem.m, problem.n)
            scores += bias[item, head][self.rows, self.keys]
        if problem.edge_bias:
            scores += tensors.edge_bias[head % problem.edge_bias.heads].index_select(0, self.edge_entries)
        if problem.alibi:
            scores.addcmul_(self.distances, tensors.slopes[head], value=-1)
        return scores, squashed

    def forward(self, tensors: Tensors, item: int, head: int) -> None:
        problem = self.problem
        with stage("scores"):
            scores, _ = self._scores(tensors, item, head)
        with stage("softmax"):
            top = scores.new_full((problem.m,), self.torch.finfo(scores.dtype).min)  # finite, even in an empty row
            top.scatter_reduce_(0, self.rows, scores, "amax")
            if problem.sinks:
                top.clamp_min_(tensors.sinks[head])
            weights = scores.sub_(top.index_select(0, self.rows)).exp_()
            totals = (tensors.sinks[head] - top).exp_() if problem.sinks else scores.new_zeros(problem.m)
            totals.index_add_(0, self.rows, weights)
            if problem.lse:
                self.torch.add(top, totals.log(), out=tensors.lse[item, head])
        with stage("values"):
            sums = self.by_rows(weights) @ tensors.v[item, head // problem.group]
            totals.clamp_min_(1)  # only an empty row's is below exp(0)
            self.torch.div(sums, totals[:, None], out=tensors.out[item, head])

    def backward(self, tensors: Tensors, item: int, head: int) -> None:
        """Written out from sparse products, which is much faster than autograd through an edge list."""
        own, shared = (item, head), (item, head // self.problem.group)
        grad = tensors.grad[own]
        with stage("scores"):
            scores, squashed = self._scores(tensors, item, head)
            grad_scores = self._products(grad, tensors.v[shared])
        with stage("softmax"):
            lse = tensors.lse[own].clamp_min(self.torch.finfo(scores.dtype).min)
            weights = scores.sub_(lse.index_select(0, self.rows)).exp_()
            grad_scores.sub_((grad * tensors.out[own]).sum(1).index_select(0, self.rows)).mul_(weights)
            grad_scores *= self.problem.scale if squashed is None else (1 - squashed.square_()) * self.problem.scale
        with stage("gradients"):
            tensors.grad_q[own] = self.by_rows(grad_scores) @ tensors.k[shared]
            tensors.grad_k[shared] += self.by_keys(grad_scores) @ tensors.q[own]
            tensors.grad_v[shared] += self.by_keys(weights) @ grad


_SUMMARY = "PyTorch's sparse operators: SDDMM, softmax, SpMM"
CPU_SPARSE = SparsePeer("torch-sparse", "cpu", _SUMMARY)
GPU_SPARSE = SparsePeer("torch-sparse", "gpu", _SUMMARY)
