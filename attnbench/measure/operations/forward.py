"""The forward pass, and its gold."""

import math
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from attnbench.devices.device import Device
from attnbench.measure.operations.operation import Expected, Gold, Operation
from attnbench.measure.operations.scores import Job, Scorer, square_norms, widened
from attnbench.problem.dtypes import INT8
from attnbench.problem.inputs import Inputs
from attnbench.problem.tensors import TensorSpec

_INT8_TILE, _INT8_LEVELS = 128, 255
_HUGE_TERM = 1000
_LOWEST = float(np.finfo(np.float64).min)


class Forward(Operation):
    @property
    def inputs(self) -> dict[str, TensorSpec]:
        return self._attended

    @property
    def outputs(self) -> dict[str, TensorSpec]:
        return {"out": self._out, "lse": self._lse} if self.problem.lse else {"out": self._out}

    @property
    def flops_a_pair(self) -> int:
        return 2 * (self.problem.d + self.problem.dv)

    def gold(self, inputs: Inputs, device: Device, rows: NDArray[Any] | None = None) -> Gold:
        found = attend(Scorer(self.problem, inputs, device, rows))
        tolerance = self._tolerance(found.roundings) + found.rounded_weight
        # A row whose every key has a bias of -1e9 loses all precision. That must excuse no other row.
        leeway = 1 + self._roundoff * found.more_roundings / tolerance
        known = {
            "out": Expected(found.out, found.sizes * leeway),
            "lse": Expected(found.lse[..., None], leeway),  # an error in a logarithm is already relative
        }
        return Gold({name: known[name] for name in self.outputs}, tolerance, rows, {})


class Attention(NamedTuple):
    """Host arrays indexed (batch, head, row)."""

    out: NDArray[np.float64]  # with channels as a last axis
    sizes: NDArray[np.float64]  # |out| + sqrt(sum_j p_j^2 |v_j|^2): the second is its size if its terms do not cancel
    lse: NDArray[np.float64]
    roundings: float  # the error that large scores and long rows add, in roundings of a sum
    more_roundings: NDArray[np.float64]  # for each row, what a huge term adds to that
    rounded_weight: float  # int8: the most weight that a row gains or loses in one tile of 8-bit probabilities


def attend(scorer: Scorer) -> Attention:
    problem, scales, device, xp = scorer.problem, scorer.inputs.scales, scorer.device, scorer.device.xp
    shape = (problem.batch, problem.heads, problem.m if scorer.rows is None else len(scorer.rows))
    sinks = widened(scorer.inputs.arrays["sinks"]) if problem.sinks else np.full(problem.heads, -np.inf)
    outs, sizes, lses = np.zeros((*shape, problem.dv)), np.zeros(shape), np.zeros(shape) + sinks[:, None]
    extremes = [np.zeros(5)]

    def solve(job: Job) -> None:
        q = scorer.query_rows("q", job, scales.q * scales.k * problem.scale)
        sink = device.upload(sinks[job.heads[..., None]])
        top = xp.maximum(xp.full((*q.shape[:3], 1), _LOWEST), sink)
        total = xp.exp(sink - top)
        squares, rounded, key_squares = xp.zeros_like(top), xp.zeros_like(top), xp.zeros(())
        out = xp.zeros((*q.shape[:3], problem.dv))
        for _, k, v, scores, *_ in scorer.chunks(job, q):
            highest = scores.max(axis=3, keepdims=True)
            new_top = xp.maximum(top, highest)
            fade, top = xp.exp(top - new_top), new_top
            scores -= top
            weights = xp.exp(scores, out=scores)
            total = total * fade + weights.sum(axis=3, keepdims=True)
            out = out * fade + weights @ v
            if problem.dtype is INT8:
                rounded = xp.maximum(rounded * fade, _rounded_weight(xp, weights, xp.exp(highest - top)))
            weights *= weights
            squares = squares * fade**2 + weights @ square_norms(xp, v)[..., None]
            key_squares = xp.maximum(key_squares, square_norms(xp, k).max())
        has_weight, total = total > 0, xp.maximum(total, 1)  # the highest score alone weighs 1
        out *= scales.v / total
        size = xp.sqrt(square_norms(xp, out)) + (xp.sqrt(squares) * scales.v / total)[..., 0]
        lse = xp.where(has_weight, top + xp.log(total), -np.inf)[..., 0]
        place = job.items, job.heads, job.block.rows
        outs[place], sizes[place], lses[place] = map(device.download, (out, size, lse))
        found = [(abs(top) * has_weight).max(), (rounded / total).max(), square_norms(xp, q).max(), key_squares]
        extremes.append(np.append(device.download(xp.stack(found)), job.block.mask.degrees.max()))

    scorer.for_each_job(solve)
    top_score, rounded_weight, query_squares, key_squares, longest_row = np.max(extremes, axis=0).tolist()
    largest_partial_score = math.sqrt(query_squares * key_squares)
    usual_limit, root_d = largest_partial_score + _HUGE_TERM, math.sqrt(problem.d)
    roundings = 4 * (largest_partial_score + math.sqrt(longest_row)) + root_d * min(top_score, usual_limit)
    more_roundings = root_d * (abs(np.nan_to_num(lses, neginf=0)) - usual_limit).clip(0)
    return Attention(outs, sizes, lses, roundings, more_roundings, rounded_weight)


def _rounded_weight(xp: Any, weights: Any, heaviest: Any) -> Any:
    """What a tile of these keys gains or loses, on average, when weights are rounded against the heaviest."""
    step = xp.maximum(heaviest, 1e-300) / _INT8_LEVELS
    steps = weights / step
    change = xp.rint(steps, out=steps).sum(axis=3, keepdims=True) * step - weights.sum(axis=3, keepdims=True)
    return abs(change) * _INT8_TILE / xp.maximum((weights > 0).sum(axis=3, keepdims=True), _INT8_TILE)
