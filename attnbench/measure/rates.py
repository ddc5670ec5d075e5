"""Useful work and least traffic: the same models for every kernel."""

from attnbench.problem.problem import Problem
from attnbench.problem.usage import row_lengths, used_keys


def useful_flops(problem: Problem) -> int:
    return 2 * (problem.d + problem.dv) * problem.pairs


def least_bytes(problem: Problem) -> int:
    """The output, and each row of Q, K and V that is used, once."""
    queries = sum(int((row_lengths(problem, mask) > 0).sum()) * len(hs) for mask, hs in problem.heads_by_mask.items())
    keys, outputs = int(used_keys(problem).sum()), problem.batch * problem.heads * problem.m
    return ((queries + keys) * problem.d + (keys + outputs) * problem.dv) * problem.dtype.stored.itemsize
