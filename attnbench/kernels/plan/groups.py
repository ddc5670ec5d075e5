"""Grouped queries with few rows, as in decoding: the heads that share K and V become rows of one head."""

from dataclasses import replace
from typing import Any

import numpy as np

from attnbench.problem.problem import Problem
from attnbench.problem.tensors import Tensors

FEW_ROWS = 32  # with more, a head fills its windows alone


def fold_groups(problem: Problem, tensors: Tensors) -> tuple[Problem, Tensors]:
    """An equal problem on the same memory that reads each key once for the group, or the same one if there is none."""
    m, group, mask = problem.m, problem.group, problem.masks[0]
    if group == 1 or m >= FEW_ROWS or len(problem.masks) > 1:
        return problem, tensors
    if m > 1 and any(x.strides[1] != m * x.strides[2] for x in (tensors.q, tensors.out)):
        return problem, tensors  # reshape would copy

    def fold(x: Any) -> Any:
        return x.reshape(problem.batch, problem.kv_heads, group * m, x.shape[3])

    repeated = mask.cached(("repeated", group), lambda: mask.take_rows(np.tile(np.arange(m), group)))
    folded = replace(tensors, q=fold(tensors.q), out=fold(tensors.out))
    return replace(problem, masks=(repeated,), heads=problem.kv_heads), folded
