"""Everything that a problem's kernels are checked against, computed once for all of them."""

import math
from dataclasses import replace
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from attnbench.devices.device import Device
from attnbench.errors import InputError
from attnbench.measure.error import half_step, row_errors
from attnbench.measure.operations import Forward, Operation
from attnbench.measure.operations.operation import Expected, Gold
from attnbench.problem.dtypes import INT8
from attnbench.problem.inputs import Arrays, Inputs, draw_inputs, negated, round_inputs
from attnbench.problem.problem import Problem
from attnbench.problem.quantise import scale_for
from attnbench.problem.tensors import Scales
from attnbench.problem.usage import row_lengths

_SPOT_ROWS = 32  # of each head: for the altered inputs, and for trying the check itself
_LOSS_ROWS = 256
_PROBE_SEED = 2**32
_INT8_PROBE_SCORES = 6.0  # their deviation: a few keys then hold a row's weight, so its output is large at any length
_LARGEST_PROBE_SCORES = 30.0
_TERMS = ("bias", "edge_bias", "alibi", "softcap", "sinks")


class Answer(NamedTuple):
    """Complete inputs, and what they should give."""

    inputs: Inputs
    gold: Gold


class Golds(NamedTuple):
    """The costly part of a Reference, which is worth handing to the next process."""

    given: Gold
    altered: Gold  # of a few rows at least
    probe: Gold | None
    unrounded: Gold | None


class Reference(NamedTuple):
    given: Answer
    altered: Answer  # with other scores, so that whatever was kept from set-up or an earlier call is wrong
    probe: Answer | None  # other inputs, where the given ones cannot tell right from wrong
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


def compute_golds(
    operation: Operation, unrounded: Arrays, inputs: Inputs, device: Device, sampled_rows: int | None = None
) -> Golds:
    problem = operation.problem
    given = _require_in_range(operation, operation.gold(inputs, device, sample_rows(problem, sampled_rows)))
    altered = _require_in_range(operation, operation.gold(_altered(inputs), device, _spot_rows(problem, given)))
    probe = loss = None
    if _could_hide_a_fault(problem, inputs, given, device):
        probe = operation.gold(_probe_inputs(operation), device, given.rows)
    if "out" in operation.outputs and problem.dtype.stored.itemsize < 4:
        loss = operation.gold(Inputs(unrounded), device, sample_rows(problem, _LOSS_ROWS))
    return Golds(given, altered, probe, loss)


def build_reference(operation: Operation, inputs: Inputs, golds: Golds) -> Reference:
    given = answer_for(operation.problem, inputs, golds.given)
    altered = _altered(given.inputs)
    return Reference(
        given,
        Answer(Inputs(altered.arrays | golds.altered.derived, altered.scales), golds.altered),
        golds.probe and answer_for(operation.problem, _probe_inputs(operation), golds.probe),
        golds.unrounded,
    )


def answer_for(problem: Problem, inputs: Inputs, gold: Gold) -> Answer:
    return Answer(Inputs(inputs.arrays | gold.derived, _calibrated(problem, inputs.scales, gold)), gold)


def _calibrated(problem: Problem, scales: Scales, gold: Gold) -> Scales:
    if problem.dtype is not INT8:
        return scales
    out = gold.outputs["out"].values
    return scales._replace(out=scale_for(max(float(out.max()), -float(out.min()))))


def _spot_rows(problem: Problem, gold: Gold) -> NDArray[Any]:
    """Some of the rows that this gold holds."""
    if gold.rows is not None:
        return gold.rows[:: -(-len(gold.rows) // _SPOT_ROWS)]
    return np.arange(problem.m) if (rows := sample_rows(problem, _SPOT_ROWS)) is None else rows


def _altered(inputs: Inputs) -> Inputs:
    """Halving keeps a bias of minus infinity. ALiBi's slopes stay, since a model never changes them."""
    q = inputs.arrays["q"]
    halved = {name: x / x.dtype.type(2) for name, x in inputs.arrays.items() if name in ("bias", "edge_bias", "sinks")}
    return Inputs(inputs.arrays | halved | {"q": negated(q, np.ones(q.shape[3], bool))}, inputs.scales)


def _require_in_range(operation: Operation, gold: Gold) -> Gold:
    """An output is a mean of V's rows, but a gradient is a sum, and may pass what its type can hold."""
    for name, spec in operation.outputs.items() if operation.problem.backward else ():
        if (peak := float(abs(gold.outputs[name].values).max())) > float(ml_dtypes.finfo(spec.dtype).max):
            raise InputError(
                f"on these inputs {name} reaches {peak:.3g}, which is too large for {operation.problem.dtype}"
            )
    return gold


def _probe_inputs(operation: Operation) -> Inputs:
    """Rounded inputs on which each term matters, and every row's output is far from zero and from the mean of V."""
    problem = operation.problem
    arrays = draw_inputs(problem, operation.inputs, seed=_PROBE_SEED)
    deviation = _INT8_PROBE_SCORES if problem.dtype is INT8 else 1.0
    if problem.softcap:
        deviation = max(deviation, min(problem.softcap / 2, _LARGEST_PROBE_SCORES))
    drawn = abs(problem.scale) * math.sqrt(problem.d)
    for name in "qk":
        arrays[name] *= min(math.sqrt(deviation / drawn), 1e3) if drawn else 1  # the cap keeps fp16 finite
    if problem.sinks:
        arrays["sinks"] += deviation * np.linspace(1.5, 0, problem.heads) * (deviation > 1)
    if problem.alibi:
        longest_row = max(int(mask.degrees.max()) for mask in problem.distinct_masks)
        arrays["slopes"] *= 4 * deviation / max(1, longest_row) / arrays["slopes"].max()
    return round_inputs(arrays, operation.inputs)


def _could_hide_a_fault(problem: Problem, inputs: Inputs, given: Gold, device: Device) -> bool:
    """Whether writing zeros could pass in some row, averaging V in many, or leaving out a term in all."""
    dtype, out_scale, lengths = (
        problem.dtype.stored,
        _calibrated(problem, inputs.scales, given).out,
        row_lengths(problem),
    )
    if out := given.outputs.get("out"):
        has_keys = (lengths if given.rows is None else lengths[:, :, given.rows]) > 0
        if (out.sizes <= 4 * half_step(dtype, out_scale) * math.sqrt(problem.dv)).any(where=has_keys):
            return True
    rows = _spot_rows(problem, given)

    def output(**changes: Any) -> Expected:
        return Forward(replace(problem, **changes)).gold(inputs, device, rows).outputs["out"]

    def passes(**changes: Any) -> NDArray[np.bool_]:
        return (
            row_errors(np, output(**changes).values, right.values, right.sizes, dtype, out_scale)[0]
            <= 1.5 * given.tolerance
        )

    right, has_choice = output(), lengths[:, :, rows] > 1
    if passes(scale=0.0)[has_choice].sum() > 0.2 * has_choice.sum():
        return True
    return any(passes(**{term: None}).all() for term in _TERMS if getattr(problem, term))


def reference_bytes(operation: Operation, sampled_rows: int | None) -> int:
    """Host memory for the inputs in all their forms, for the golds, and for the kernel's own tensors."""
    problem = operation.problem
    inputs, outputs = (
        sum(math.prod(x.shape) for x in specs.values()) for specs in (operation.inputs, operation.outputs)
    )
    checked = 1 if problem.backward else min(1, (sampled_rows or problem.m) / problem.m)
    stored = problem.dtype.stored.itemsize
    return int(inputs * (problem.dtype.summed.itemsize + 4 * stored) + outputs * (2 * stored + 2 * 8 * checked))
