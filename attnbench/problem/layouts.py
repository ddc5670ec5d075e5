"""An operation's tensors on a device, laid out in memory as the problem says."""

from collections.abc import Mapping
from types import ModuleType
from typing import Any

import numpy as np

from attnbench.errors import InputError
from attnbench.memory import aligned_empty
from attnbench.problem.problem import Problem
from attnbench.problem.tensors import Tensors, TensorSpec


def check_layout(problem: Problem, specs: Mapping[str, TensorSpec]) -> None:
    q, k, v = (specs[name].shape for name in "qkv")
    if problem.layout == "packed" and not q == k == v:
        raise InputError(f"--layout packed needs Q, K and V of one shape, and they are {q}, {k} and {v}")


def allocate(problem: Problem, specs: Mapping[str, TensorSpec], xp: ModuleType = np) -> Tensors:
    """Uninitialised tensors, each buffer on a 64-byte boundary."""
    check_layout(problem, specs)
    empty: Any = aligned_empty if xp is np else xp.empty
    arrays = {}
    if problem.layout == "packed":
        packed = empty((problem.batch, problem.m, 3, problem.heads, problem.d), problem.dtype.stored)
        arrays = {name: packed[:, :, part].swapaxes(1, 2) for part, name in enumerate("qkv")}
    for name, (shape, dtype, channels) in specs.items():
        if channels is None or problem.layout == "bhsd":
            arrays[name] = empty(shape, dtype)
        elif name not in arrays:
            batch, heads, length, width = shape
            arrays[name] = empty((batch, length, heads, width), dtype).swapaxes(1, 2)
    return Tensors(**arrays)
