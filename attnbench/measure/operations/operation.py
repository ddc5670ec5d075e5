"""What the harness needs to know of an operation."""

from abc import ABC, abstractmethod
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from attnbench.devices.device import Device
from attnbench.problem.inputs import Arrays, Inputs
from attnbench.problem.problem import Problem
from attnbench.problem.tensors import TensorSpec
from attnbench.problem.usage import row_lengths, used_keys

_BASE_TOLERANCE = {"fp64": 1e-12, "fp32": 2e-5, "fp16": 2e-3, "bf16": 1.6e-2, "int8": 8e-2}


class Expected(NamedTuple):
    """One output in float64, as rows that are judged one by one. In an output with no channels each value is a row."""

    values: NDArray[np.float64]  # (..., channels)
    sizes: NDArray[np.float64]  # (...): what each row's error is divided by


class Gold(NamedTuple):
    outputs: dict[str, Expected]
    tolerance: float
    rows: NDArray[Any] | None  # the query rows that it holds, along each output's third axis; None for all
    derived: Arrays  # inputs that are not drawn, but follow from the others


class Operation(ABC):
    def __init__(self, problem: Problem) -> None:
        self.problem = problem
        queries, keys = (problem.batch, problem.heads, problem.m), (problem.batch, problem.kv_heads, problem.n)
        stored, summed = problem.dtype.stored, problem.dtype.summed
        self._roundoff = float(np.finfo(summed).eps) / 2
        self._out, self._lse = TensorSpec((*queries, problem.dv), stored, "dv"), TensorSpec(queries, summed)
        self._attended = {  # the forward pass's inputs
            "q": TensorSpec((*queries, problem.d), stored, "d"),
            "k": TensorSpec((*keys, problem.d), stored, "d"),
            "v": TensorSpec((*keys, problem.dv), stored, "dv"),
        }
        if problem.bias:
            self._attended["bias"] = TensorSpec(*problem.bias)
        if problem.edge_bias:
            self._attended["edge_bias"] = TensorSpec(problem.edge_bias.shape, summed)
        if problem.alibi:
            self._attended["slopes"] = TensorSpec((problem.heads,), summed)
        if problem.sinks:
            self._attended["sinks"] = TensorSpec((problem.heads,), summed)

    @property
    @abstractmethod
    def inputs(self) -> dict[str, TensorSpec]: ...

    @property
    @abstractmethod
    def outputs(self) -> dict[str, TensorSpec]: ...

    @property
    @abstractmethod
    def flops_a_pair(self) -> int:
        """Useful work for each (query, key) pair."""

    @abstractmethod
    def gold(self, inputs: Inputs, device: Device, rows: NDArray[Any] | None = None) -> Gold:
        """The exact outputs, of all query rows or at least of these. It shares no code with any plan or kernel."""

    def least_bytes(self) -> int:
        """Each output once, and as much of each input as is used."""
        problem = self.problem
        queries, keys = int(np.count_nonzero(row_lengths(problem))), int(used_keys(problem).sum())
        total = sum(spec.nbytes for spec in self.outputs.values())
        for name, spec in self.inputs.items():
            if spec.channels:
                total += (keys if name in ("k", "v") else queries) * spec.shape[3] * spec.dtype.itemsize
            else:
                total += min(spec.nbytes, problem.pairs * spec.dtype.itemsize)
        return total

    def _tolerance(self, roundings: float) -> float:
        """The type's base, plus this many roundings of a sum."""
        return _BASE_TOLERANCE[self.problem.dtype.name] + self._roundoff * roundings
