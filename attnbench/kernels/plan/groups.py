"""Grouped queries with few rows, as in decoding: the heads that share K and V become rows of one head."""

from dataclasses import replace
from typing import Any

import numpy as np

from attnbench.problem.problem import Problem
from attnbench.problem.tensors import Tensors

FEW_ROWS = 32  # with more, a head fills its windows alone
_FOLDABLE_FEATURES = {"softcap", "lse"}  # the others tell heads or rows apart


def folded_problem(problem: Problem) -> Problem | None:
    """An equal problem that reads each key once for the group, if there is one."""
    m, group, mask = problem.m, problem.group, problem.masks[0]
    if group == 1 or m >= FEW_ROWS or len(problem.masks) > 1 or not _FOLDABLE_FEATURES.issuperset(problem.features):
        return None
    repeated = mask.cached_plan(("repeated", group), lambda: mask.take_rows(np.tile(np.arange(m), group)))
    return replace(problem, masks=(repeated,), heads=problem.kv_heads)


def folded_tensors(problem: Problem, tensors: Tensors) -> Tensors | None:
    """The same memory in the shapes of `folded_problem(problem)`, unless its strides forbid that."""
    if problem.m > 1 and any(x.strides[1] != problem.m * x.strides[2] for x in (tensors.q, tensors.out)):
        return None

    def fold(x: Any) -> Any:
        return None if x is None else x.reshape(problem.batch, problem.kv_heads, -1, *x.shape[3:])

    return replace(tensors, q=fold(tensors.q), out=fold(tensors.out), lse=fold(tensors.lse))
