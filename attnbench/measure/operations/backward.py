"""The backward pass, and its gold. docs/method.md gives the formula for each gradient's size."""

import math
import threading
from typing import Any

import numpy as np
from numpy.typing import NDArray

from attnbench.devices.device import Device
from attnbench.measure.operations.forward import Attention, attend
from attnbench.measure.operations.operation import Expected, Gold, Operation
from attnbench.measure.operations.scores import Job, Scorer, square_norms, widened
from attnbench.problem.inputs import Inputs
from attnbench.problem.tensors import TensorSpec

# A smaller probability or score gradient may underflow in a right kernel, so it is judged as if it were this large.
_SMALLEST = {"fp64": 1e-100, "fp32": 1e-30, "bf16": 1e-30, "fp16": 2.0**-14}


class Backward(Operation):
    @property
    def inputs(self) -> dict[str, TensorSpec]:
        return self._attended | {"out": self._out, "lse": self._lse, "grad": self._out}

    @property
    def outputs(self) -> dict[str, TensorSpec]:
        summed = self.problem.dtype.summed
        terms = {f"grad_{name}": TensorSpec(self._attended[name].shape, summed) for name in self.problem.term_gradients}
        return {f"grad_{name}": self._attended[name] for name in "qkv"} | terms

    @property
    def flops_a_pair(self) -> int:
        return 2 * (3 * self.problem.d + 2 * self.problem.dv)

    def gold(self, inputs: Inputs, device: Device, rows: NDArray[Any] | None = None) -> Gold:
        """Always of all rows, since each key's gradient needs them."""
        problem, scorer = self.problem, Scorer(self.problem, inputs, device, None)
        forward = attend(scorer)
        sums = {name: _Sums(spec) for name, spec in self.outputs.items()}
        _differentiate(scorer, forward, sums)
        longest_column = problem.group * max(int(mask.key_degrees.max()) for mask in problem.distinct_masks)
        # A probability is the exponential of a difference, which is as large as this before it underflows.
        roundings = 4 * (math.sqrt(longest_column) - math.log(_SMALLEST[problem.dtype.name]))
        roundings += 2 * (forward.roundings + float(forward.more_roundings.max()))
        derived = {"out": forward.out.astype(self._out.dtype), "lse": forward.lse.astype(self._lse.dtype)}
        return Gold({name: total.expected() for name, total in sums.items()}, self._tolerance(roundings), None, derived)


class _Sums:
    """A gradient's rows, each with the sum of the squared sizes of its terms."""

    def __init__(self, spec: TensorSpec) -> None:
        self._shape = spec.shape if spec.channels else (*spec.shape, 1)
        self._values = np.zeros(self._shape).reshape(-1, self._shape[-1])
        self._squares, self._lock = np.zeros(len(self._values)), threading.Lock()

    def add(self, places: NDArray[Any], values: NDArray[Any], squares: NDArray[Any]) -> None:
        from scipy.sparse import csc_array

        rows, which = np.unique(np.broadcast_to(places, squares.shape).ravel(), return_inverse=True)
        join = csc_array((np.ones(len(which)), which, np.arange(len(which) + 1)))  # far quicker than np.add.at
        values, squares = join @ values.reshape(len(which), -1), join @ squares.ravel()
        with self._lock:
            self._values[rows] += values
            self._squares[rows] += squares

    def expected(self) -> Expected:
        sizes = np.sqrt(square_norms(np, self._values)) + np.sqrt(self._squares)
        return Expected(self._values.reshape(self._shape), sizes.reshape(self._shape[:-1]))


def _differentiate(scorer: Scorer, forward: Attention, sums: dict[str, _Sums]) -> None:
    problem, xp, upload = scorer.problem, scorer.device.xp, scorer.device.upload
    smallest, grads = _SMALLEST[problem.dtype.name], widened(scorer.inputs.arrays["grad"])
    deltas = np.vecdot(grads, forward.out)
    # A kernel may take each row's delta from the rounded output, and its error then runs through the whole row.
    delta_sizes = abs(deltas) + np.sqrt(square_norms(np, grads) / problem.dv) * forward.sizes
    lses = np.where(np.isneginf(forward.lse), np.inf, forward.lse)  # so that a row with no weight gets zeros

    def add(name: str, places: NDArray[Any], values: Any, squares: Any) -> None:
        sums[name].add(places, scorer.device.download(values), scorer.device.download(squares))

    def solve(job: Job) -> None:
        place = job.items, job.heads, job.rows
        lse, delta, delta_size = (
            upload(np.ascontiguousarray(x[place][..., None])) for x in (lses, deltas, delta_sizes)
        )
        q, grad = scorer.query_rows("q", job, problem.scale), scorer.query_rows("grad", job)
        query_squares, grad_squares = square_norms(xp, q)[..., None], square_norms(xp, grad)[..., None]
        grad_q, squares, mean_key = xp.zeros_like(q), xp.zeros_like(lse), xp.zeros_like(lse)
        for key_places, k, v, scores, cap_slope, term_places in scorer.chunks(job, q):
            weights, grad_weights = xp.exp(scores - lse), grad @ v.swapaxes(2, 3)
            floor = (scores > -np.inf) * smallest
            grad_scores = weights * (grad_weights - delta)
            score_squares = (weights * (abs(grad_weights) + delta_size) + floor) ** 2
            for name in term_places.keys() & problem.term_gradients:
                whole_rows = name == "bias" and problem.bias and problem.bias.shape[3] == 1
                sizes = score_squares + weights * delta_size**2 if whole_rows else score_squares
                add(f"grad_{name}", term_places[name], grad_scores, sizes)
            if cap_slope is not None:
                grad_scores *= cap_slope
            key_squares = square_norms(xp, k)[..., None]
            grad_q += grad_scores @ k
            squares += score_squares @ key_squares
            mean_key += weights @ xp.sqrt(key_squares)
            for name, factor, factor_squares, rows, row_squares in (
                ("grad_k", grad_scores, score_squares, q, query_squares),
                ("grad_v", weights, (weights + floor) ** 2, grad, grad_squares),
            ):
                add(
                    name,
                    key_places,
                    factor.swapaxes(2, 3) @ rows,
                    (factor_squares.swapaxes(2, 3) @ row_squares)[..., 0],
                )
        size = problem.scale * (xp.sqrt(squares) + delta_size * mean_key)[..., 0]
        add("grad_q", np.ravel_multi_index(place, lses.shape), problem.scale * grad_q, size**2)

    scorer.for_each_job(solve)
    if "sinks" in problem.term_gradients:
        weights = np.exp(widened(scorer.inputs.arrays["sinks"])[:, None] - lses)
        sizes = weights * delta_sizes + smallest
        sums["grad_sinks"].add(np.arange(problem.heads)[:, None], -weights * deltas, sizes**2)
