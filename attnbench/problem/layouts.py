"""Q, K, V and the output on a device, laid out in memory as the problem says."""

import math
from types import ModuleType
from typing import Any

import numpy as np

from attnbench.errors import InputError
from attnbench.memory import aligned_empty
from attnbench.problem.inputs import shapes_of
from attnbench.problem.problem import Problem
from attnbench.problem.tensors import Scales, Tensors


def check_layout(problem: Problem) -> None:
    q, k, v, _ = shapes_of(problem)
    if problem.layout == "packed" and not q == k == v:
        raise InputError(f"--layout packed needs Q, K and V of one shape, and they are {q}, {k} and {v}")


def tensor_bytes(problem: Problem) -> int:
    return sum(map(math.prod, shapes_of(problem))) * problem.dtype.stored.itemsize


def allocate(problem: Problem, scales: Scales, xp: ModuleType = np) -> Tensors:
    """Uninitialised tensors, each buffer on a 64-byte boundary."""
    check_layout(problem)

    def empty(*shape: int) -> Any:
        return (aligned_empty if xp is np else xp.empty)(shape, problem.dtype.stored)

    def tensor(batch: int, heads: int, length: int, channels: int) -> Any:
        if problem.layout == "bhsd":
            return empty(batch, heads, length, channels)
        return empty(batch, length, heads, channels).swapaxes(1, 2)

    *input_shapes, output_shape = shapes_of(problem)
    if problem.layout == "packed":
        packed = empty(problem.batch, problem.m, 3, problem.heads, problem.d)
        q, k, v = (packed[:, :, part].swapaxes(1, 2) for part in range(3))
    else:
        q, k, v = (tensor(*shape) for shape in input_shapes)
    return Tensors(q, k, v, tensor(*output_shape), scales)
