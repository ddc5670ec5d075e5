"""Everything that a problem's kernels are checked against, computed once for all of them."""

import math
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from attnbench.devices.device import Device
from attnbench.measure.error import half_step, row_errors, tolerance_for
from attnbench.measure.gold import Gold, compute_gold, square_norms
from attnbench.problem.dtypes import INT8
from attnbench.problem.inputs import Inputs, draw_inputs, rewritten, round_inputs, shapes_of
from attnbench.problem.problem import Problem
from attnbench.problem.quantise import scale_for
from attnbench.problem.tensors import Scales

_SPOT_ROWS = 32  # of each head: for the check after timing, and for trying the check itself
_LOSS_ROWS = 256
_PROBE_SEED = 2**32
_INT8_PROBE_SCORES = 6.0  # their deviation: a few keys then hold a row's weight, so its output is large at any length


class Answer(NamedTuple):
    gold: Gold
    scales: Scales
    tolerance: float


class Reference(NamedTuple):
    given: Answer
    rewritten: Answer  # sampled rows, for the inputs as they are rewritten after timing
    probe: Answer | None  # for `probe_inputs`, where the given inputs cannot tell right from wrong
    unrounded: Gold | None  # sampled rows, for the loss of a narrow type


def sample_rows(problem: Problem, count: int | None) -> NDArray[Any] | None:
    """Sorted rows, or None for all: the longest, the shortest, both ends, and the rest at random."""
    if count is None or count >= problem.m:
        return None
    degrees = problem.masks[0].degrees
    shortest_kept = np.where(degrees > 0, degrees, problem.n).argmin()
    telling = [degrees.argmax(), shortest_kept, problem.m - 1, 0, degrees.argmin()]
    drawn = np.random.default_rng(0).choice(problem.m, count, replace=False)
    return np.array(sorted(list(dict.fromkeys(np.append(np.array(telling), drawn).tolist()))[:count]))


def answer_for(problem: Problem, inputs: Inputs, device: Device, rows: NDArray[Any] | None = None) -> Answer:
    """Gold for rounded inputs, with the tolerance and, for int8, the output scale that it calibrates."""
    gold, scales = compute_gold(problem, inputs, device, rows), inputs.scales
    if problem.dtype is INT8:
        scales = scales._replace(out=scale_for(max(float(gold.out.max()), -float(gold.out.min()))))
    return Answer(gold, scales, tolerance_for(problem, gold))


def build_reference(
    problem: Problem, unrounded: Inputs, inputs: Inputs, device: Device, sampled_rows: int | None = None
) -> Reference:
    rows = sample_rows(problem, sampled_rows)
    given = answer_for(problem, inputs, device, rows)
    later = answer_for(problem, rewritten(inputs), device, sample_rows(problem, _SPOT_ROWS))
    probe = answer_for(problem, probe_inputs(problem), device, rows) if _blind(problem, inputs, given, device) else None
    loss = None
    if problem.dtype.stored.itemsize < 4:
        loss = compute_gold(problem, unrounded, device, sample_rows(problem, _LOSS_ROWS))
    return Reference(given, later._replace(scales=given.scales), probe, loss)


def probe_inputs(problem: Problem) -> Inputs:
    """Rounded inputs on which every row's output is far from zero and from the mean of V."""
    inputs = draw_inputs(problem, seed=_PROBE_SEED)
    wanted, drawn = _INT8_PROBE_SCORES if problem.dtype is INT8 else 1.0, abs(problem.scale) * math.sqrt(problem.d)
    for array in (inputs.q, inputs.k):
        array *= min(math.sqrt(wanted / drawn), 1e3) if drawn else 1  # the cap keeps fp16 finite
    return round_inputs(inputs, problem.dtype)


def _blind(problem: Problem, inputs: Inputs, given: Answer, device: Device) -> bool:
    """Whether writing zeros could pass in some row, or averaging V in many."""
    gold, out_scale = given.gold, given.scales.out
    sizes = np.sqrt(square_norms(np, gold.out)) + gold.spread
    if (sizes <= 4 * half_step(problem.dtype, out_scale) * math.sqrt(problem.dv)).any(where=gold.lengths > 0):
        return True
    places = np.unique(np.linspace(0, sizes.shape[2] - 1, _SPOT_ROWS).astype(np.int64))
    mean = compute_gold(replace(problem, scale=0.0), inputs, device, places if gold.rows is None else gold.rows[places])
    errors = row_errors(np, mean.out, gold.out[:, :, places], gold.spread[:, :, places], problem.dtype, out_scale)[0]
    has_choice = mean.lengths > 1
    return bool((errors[has_choice] <= 1.5 * given.tolerance).sum() > 0.2 * has_choice.sum())


def reference_bytes(problem: Problem, sampled_rows: int | None) -> int:
    """Host memory for the inputs in all their forms, and for the golds."""
    *inputs, out = map(math.prod, shapes_of(problem))
    checked = out // problem.m * min(sampled_rows or problem.m, problem.m)
    return sum(inputs) * (problem.dtype.summed.itemsize + 3 * problem.dtype.stored.itemsize) + 2 * 8 * checked
