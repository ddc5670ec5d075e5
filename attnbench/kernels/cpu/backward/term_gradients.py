"""What Python does for the terms' gradients: it orders the jobs that share one, and finds those that need no keys."""

from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from attnbench.kernels.cpu.terms import term_fields
from attnbench.problem.problem import Problem
from attnbench.problem.tensors import Tensors


def summed_by_entry(problem: Problem) -> dict[str, tuple[int, ...]]:
    """The terms to whose gradients the kernels add dS, each with its batch and head sizes."""
    found: dict[str, tuple[int, ...]] = {}
    if problem.bias and "bias" in problem.term_gradients and problem.bias.shape[3] > 1:
        found["bias"] = problem.bias.shape[:2]
    if problem.edge_bias and "edge_bias" in problem.term_gradients:
        found["edge_bias"] = 1, problem.edge_bias.heads
    return found


def independent_units(problem: Problem) -> NDArray[np.int64]:
    """Groups of (batch item, KV head) pairs. No two in a group add to the same gradient, so they may run at once."""
    shapes = summed_by_entry(problem).values()
    units = np.moveaxis(np.indices((problem.batch, problem.kv_heads)), 0, 2)
    shared = [axis for axis in (0, 1) if any(shape[axis] == 1 for shape in shapes)]
    groups = int(np.prod([units.shape[axis] for axis in shared]))
    return np.ascontiguousarray(np.moveaxis(units, shared, range(len(shared)))).reshape(groups, -1, 2)


def gradient_fields(problem: Problem, tensors: Tensors) -> bytes:
    """A TERMS record in which the gradients that the kernels add to stand for their terms. Empty if there is none."""
    if not (summed := summed_by_entry(problem)):
        return b""
    arrays: dict[str, Any] = {
        term: getattr(tensors, f"grad_{term}") if term in summed else None for term in ("bias", "edge_bias")
    }
    return term_fields(problem, replace(tensors, **arrays))


def write_row_gradients(problem: Problem, tensors: Tensors, deltas: NDArray[Any]) -> None:
    """Of the sinks, and of a bias that is the same for all of a row's keys.

    A row's dS sums to its delta times the sink's share of the softmax, and the sink's gradient is minus that.
    """
    with np.errstate(all="ignore"):
        share = 0 if tensors.sinks is None else np.exp(tensors.sinks[:, None] - tensors.lse, dtype=np.float64)
        by_row = np.where(tensors.lse == -np.inf, 0, share * deltas)
    if "sinks" in problem.term_gradients:
        tensors.grad_sinks[:] = -by_row.sum(axis=(0, 2))
    if "bias" in problem.term_gradients and tensors.grad_bias.shape[3] == 1:
        axes = tuple(axis for axis in range(3) if tensors.grad_bias.shape[axis] == 1)
        tensors.grad_bias[..., 0] = by_row.sum(axis=axes, keepdims=True)
