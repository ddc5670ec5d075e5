"""The forward and backward passes as whole-matrix operations, on NumPy or CuPy."""

from functools import partial
from math import prod
from types import ModuleType
from typing import Any

import numpy as np

from attnbench.kernels.blas.base import by_kv_head, weighted_sums
from attnbench.kernels.blas.masking import entry_places, make_masking, take_keys, without_idle_keys
from attnbench.kernels.plan.head_slices import edge_entries
from attnbench.problem.problem import HeadGroup, Problem
from attnbench.problem.tensors import Tensors
from attnbench.stages import stage


def score_buffers(problem: Problem) -> int:
    """The scores and, in a backward pass, their gradient and the soft cap's derivative."""
    if not problem.backward:
        return 1
    return 3 if problem.softcap else 2


class DensePasses:
    """For heads that share a mask and padding. Each pass takes a slice of them, and scratch space for its scores."""

    def __init__(self, problem: Problem, group: HeadGroup, xp: ModuleType, kernel_name: str) -> None:
        self.problem, self.xp, self.dtype = problem, xp, problem.dtype.summed
        self.lowest = np.finfo(self.dtype).min  # stands in for an empty row's maximum, as -inf - -inf is NaN
        self.keys, mask = without_idle_keys(group, xp)
        self.shape = mask.shape
        self.masking = mask.cached((kernel_name, self.dtype), partial(make_masking, mask, self.dtype, xp))
        if problem.edge_bias:
            self.edge_entries = xp.asarray(edge_entries(problem, group))
            self.edge_places = xp.asarray(entry_places(mask))

    def forward(self, tensors: Tensors, workspace: Any) -> None:
        xp, kv_heads = self.xp, tensors.k.shape[1]
        (scores,) = self._buffers(tensors, workspace)
        with stage("scores"):
            self._fill_scores(scores, tensors, *self._queries_and_keys(tensors))
        with stage("softmax"):
            sinks = self.lowest if tensors.sinks is None else tensors.sinks[:, None, None]
            top = xp.maximum(xp.maximum(scores.max(axis=3, keepdims=True), sinks), self.lowest)
            scores -= top
            totals = xp.exp(scores, out=scores).sum(axis=3, keepdims=True)
            if self.problem.sinks:
                totals += xp.exp(sinks - top)
            if self.problem.lse:
                tensors.lse[...] = (top + xp.log(totals))[..., 0]
        with stage("values"):
            v = take_keys(tensors.v, self.keys, self.dtype)
            sums = weighted_sums(xp, by_kv_head(scores, kv_heads), v).reshape(tensors.out.shape)
            sums /= xp.maximum(totals, 1)  # an empty row's total is 0, and any other's at least exp(0)
            tensors.out[...] = sums

    def backward(self, tensors: Tensors, workspace: Any) -> None:
        """Writes the gradient of Q, and adds to the others."""
        xp, stacked = self.xp, partial(by_kv_head, kv_heads=tensors.k.shape[1])
        weights, grad_scores, *cap_derivative = self._buffers(tensors, workspace)
        with stage("scores"):
            q, k = self._queries_and_keys(tensors)
            v, grad = take_keys(tensors.v, self.keys, self.dtype), tensors.grad.astype(self.dtype, order="C")
            self._fill_scores(weights, tensors, q, k, *cap_derivative)
            xp.matmul(stacked(grad), v.swapaxes(2, 3), out=stacked(grad_scores))
        with stage("softmax"):
            lse = xp.maximum(tensors.lse[..., None], self.lowest)
            row_dots = (grad * tensors.out.astype(self.dtype, copy=False)).sum(axis=3, keepdims=True)
            dropped = None if self._all_finite(q, k, v, row_dots) else weights == -np.inf
            weights -= lse
            xp.exp(weights, out=weights)
            grad_scores -= row_dots
            grad_scores *= weights
            if dropped is not None:
                for array in (weights, grad_scores, *cap_derivative):
                    array[dropped] = 0
        with stage("gradients"):
            self._add_term_gradients(tensors, grad_scores, lse, row_dots)
            if self.problem.softcap:
                grad_scores *= cap_derivative[0]
            grad_q = weighted_sums(xp, stacked(grad_scores), k) * self.dtype.type(self.problem.scale)
            tensors.grad_q[...] = grad_q.reshape(tensors.q.shape)
            tensors.grad_k[:, :, self.keys] += weighted_sums(xp, stacked(grad_scores).swapaxes(2, 3), q)
            tensors.grad_v[:, :, self.keys] += weighted_sums(xp, stacked(weights).swapaxes(2, 3), stacked(grad))

    def _buffers(self, tensors: Tensors, workspace: Any) -> list[Any]:
        shape = (*tensors.q.shape[:2], *self.shape)
        return [buffer[: prod(shape)].reshape(shape) for buffer in workspace]

    def _queries_and_keys(self, tensors: Tensors) -> tuple[Any, Any]:
        """The queries are scaled, and stacked by KV head."""
        q = tensors.q.astype(self.dtype, order="C")
        q *= self.dtype.type(self.problem.scale)
        return by_kv_head(q, tensors.k.shape[1]), take_keys(tensors.k, self.keys, self.dtype)

    def _all_finite(self, *arrays: Any) -> bool:
        return all(self.xp.isfinite(array).all() for array in arrays)

    def _fill_scores(self, scores: Any, tensors: Tensors, q: Any, k: Any, cap_derivative: Any = None) -> None:
        """With every term, and minus infinity outside the mask."""
        xp, problem = self.xp, self.problem
        xp.matmul(q, k.swapaxes(2, 3), out=by_kv_head(scores, k.shape[1]))
        if problem.softcap:
            scores /= self.dtype.type(problem.softcap)
            xp.tanh(scores, out=scores)
            if cap_derivative is not None:
                xp.subtract(1, xp.square(scores, out=cap_derivative), out=cap_derivative)
            scores *= self.dtype.type(problem.softcap)
        if problem.alibi:
            scores -= take_keys(self._alibi_penalties(tensors.slopes), self.keys, self.dtype, axis=2)
        # Where a score is NaN, adding a bias of minus infinity would not drop it.
        may_hold_nan = bool(problem.bias or problem.edge_bias) and not self._all_finite(q, k)
        if problem.edge_bias:
            flat = scores.reshape(*scores.shape[:2], -1)
            edge_bias = tensors.edge_bias.take(self.edge_entries, axis=1)
            flat[..., self.edge_places] = self._add_bias(flat.take(self.edge_places, axis=2), edge_bias, may_hold_nan)
        if problem.bias:
            keys = self.keys if tensors.bias.shape[3] > 1 else slice(None)
            self._add_bias(scores, take_keys(tensors.bias, keys, self.dtype, axis=3), may_hold_nan)
        self.masking(scores)

    def _add_bias(self, scores: Any, bias: Any, may_hold_nan: bool) -> Any:
        scores += bias
        if may_hold_nan:
            self.xp.copyto(scores, self.dtype.type(-np.inf), where=bias == -np.inf)
        return scores

    def _alibi_penalties(self, slopes: Any) -> Any:
        """(heads, m, n), as a view of one line for each head: each row is the row above, shifted by a key."""
        m, n = self.problem.m, self.problem.n
        line = slopes[:, None] * abs(self.xp.arange(1 - n, m)).astype(self.dtype)
        return self.xp.lib.stride_tricks.sliding_window_view(line, n, axis=1)[:, ::-1]

    def _add_term_gradients(self, tensors: Tensors, grad_scores: Any, lse: Any, row_dots: Any) -> None:
        wanted = self.problem.term_gradients
        if "bias" in wanted:
            keys = self.keys if tensors.bias.shape[3] > 1 else slice(None)
            tensors.grad_bias[..., keys] += _summed_like(grad_scores, tensors.bias)
        if "edge_bias" in wanted:
            by_entry = grad_scores.reshape(*grad_scores.shape[:2], -1).take(self.edge_places, axis=2).sum(axis=0)
            tensors.grad_edge_bias[:, self.edge_entries] += _summed_like(by_entry, tensors.edge_bias)
        if "sinks" in wanted:
            tensors.grad_sinks -= (self.xp.exp(tensors.sinks[:, None, None] - lse) * row_dots).sum(axis=(0, 2, 3))


def _summed_like(gradient: Any, term: Any) -> Any:
    """Summed along the axes over which the term is broadcast."""
    axes = tuple(axis for axis, size in enumerate(term.shape) if size == 1 < gradient.shape[axis])
    return gradient.sum(axis=axes, keepdims=True) if axes else gradient
