"""The launches of a backward pass, around the two passes that a kernel makes over the mask: see gradients.cuh."""

import struct
from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from attnbench.kernels.cuda.launches import Launches, as_struct
from attnbench.kernels.cuda.plan_tables import cached_plan
from attnbench.kernels.cuda.program import Program
from attnbench.kernels.cuda.variant import Flag, Variant, shape_constants
from attnbench.problem.dtypes import FP32, FP64
from attnbench.problem.tensors import Tensors


class CutRows(Protocol):
    """The part of a plan that says which rows it cut into pieces."""

    @property
    def cuts(self) -> Any: ...

    @property
    def slots(self) -> int: ...


def backward_helpers(variant: Variant) -> list[Program]:
    """The programs that `add_backward` itself may launch."""
    passes = variant.of_pass(False), variant.of_pass(True)
    return [_statistics_program(variant), *(program for each in passes for program in _adding_programs(each))]


@cache
def _statistics_program(variant: Variant) -> Program:
    return Program("statistics", variant.of_pass(False)._replace(d=variant.dv).constants)


@cache
def _adding_programs(of_pass: Variant) -> list[Program]:
    """One for each gradient that the pass sums along its rows."""
    summed = FP64 if of_pass.dtype is FP64 else FP32
    written = summed if Flag.GROUPED in of_pass.flags else of_pass.dtype
    shapes = [(written, of_pass.d)]
    if Flag.BY_KEYS in of_pass.flags:
        shapes.append((written, of_pass.dv))
    if Flag.KEY_BIAS_GRADIENT in of_pass.flags:
        shapes.append((summed, 1))
    return [Program("add_pieces", shape_constants(dtype, width, width)) for dtype, width in shapes]


def add_backward(
    launches: Launches,
    variant: Variant,
    tensors: Tensors,
    operands: NDArray[np.void],
    plans: Sequence[CutRows],
    add_pass: Callable[[bool, NDArray[np.void]], None],
) -> None:
    """`plans` are by queries and by keys. `add_pass(by_keys, backward)` launches one pass, given `struct Backward`."""
    gpu, problem = launches.gpu, launches.problem
    statistics = _add_statistics(launches, variant, tensors, operands)
    padding = None
    if problem.key_padding is not None:
        padding = cached_plan(gpu, problem, "padding", partial(gpu.upload, problem.key_padding, "the padding"))
    shared = launches.tensor(tensors.grad) + struct.pack("QQ", *map(launches.address, (statistics, padding)))
    terms = launches.tensor(tensors.grad_bias) + struct.pack("Q", launches.address(tensors.grad_edge_bias))
    scale = launches.sums(problem.scale).ljust(8, b"\0")
    if Flag.EDGE_BIAS_GRADIENT in variant.flags:
        launches.add_array_work(partial(tensors.grad_edge_bias.fill, 0))
    if Flag.BIAS_GRADIENT in variant.flags:
        launches.add_array_work(partial(tensors.grad_bias.fill, 0))

    by_keys_gradients, last_steps = _gradients_by_keys(launches, variant, tensors)
    for by_keys, gradients in (False, [tensors.grad_q]), (True, by_keys_gradients):
        plan = plans[by_keys]
        partials = [launches.scratch((plan.slots, x.shape[3]), "joining the pieces of long rows") for x in gradients]
        packed = [
            launches.tensor(gradient) + struct.pack("Q", launches.address(pieces))
            for gradient, pieces in zip(gradients, partials, strict=True)
        ]
        add_pass(by_keys, as_struct(shared + b"".join(packed).ljust(3 * len(packed[0]), b"\0") + terms + scale))
        programs = _adding_programs(variant.of_pass(by_keys))
        for program, gradient, pieces in zip(programs, gradients, partials, strict=True):
            launches.add_over_cuts(program, plan.cuts, gradient.shape[3], as_struct(launches.tensor(gradient)), pieces)
    for step in last_steps:
        launches.add_array_work(step)


def _add_statistics(launches: Launches, variant: Variant, tensors: Tensors, operands: NDArray[np.void]) -> Any:
    """Returns each row's `Statistics`. The gradients of sinks, and of a bias that all keys share, follow from them."""
    problem = launches.problem
    shape, rows = (problem.batch, problem.heads, problem.m), problem.batch * problem.heads * problem.m
    statistics = launches.scratch((*shape, 2), "the backward pass")
    sunk = launches.scratch((*shape, 1), "the backward pass") if problem.sinks else None
    arguments = as_struct(launches.tensor(tensors.grad)), statistics, np.uint64(launches.address(sunk)), np.int64(rows)
    launches.add(_statistics_program(variant), -(-rows // 4), operands, *arguments)
    if "sinks" in problem.term_gradients:
        launches.add_array_work(partial(_sum_into, tensors.grad_sinks[None, :, None, None], sunk, negate=True))
    if "bias" in problem.term_gradients and tensors.grad_bias.shape[3] == 1:
        # Raising all of a row's scores alike changes nothing but the sink's share.
        step = partial(_sum_into, tensors.grad_bias, sunk) if problem.sinks else partial(tensors.grad_bias.fill, 0)
        launches.add_array_work(step)
    return statistics


def _gradients_by_keys(
    launches: Launches, variant: Variant, tensors: Tensors
) -> tuple[list[Any], list[Callable[[], None]]]:
    """What the pass by keys writes for each query head, and the steps that add up those which heads share."""
    problem, gradients = launches.problem, [tensors.grad_k, tensors.grad_v]
    steps: list[Callable[[], None]] = []

    def for_each_head(width: int) -> Any:
        return launches.scratch((problem.batch, problem.heads, problem.n, width), "each query head's gradients")

    if Flag.GROUPED in variant.flags:
        shared, gradients = gradients, [for_each_head(problem.d), for_each_head(problem.dv)]
        for total, parts in zip(shared, gradients, strict=True):
            groups = parts.reshape(problem.batch, problem.kv_heads, problem.group, problem.n, -1)
            steps.append(partial(_sum_into, total[:, :, None], groups))
    if Flag.KEY_BIAS_GRADIENT in variant.flags:
        gradients.append(for_each_head(1))
        steps.append(partial(_sum_into, tensors.grad_bias.swapaxes(2, 3), gradients[-1]))
    return gradients, steps


def _sum_into(total: Any, parts: Any, negate: bool = False) -> None:
    """Sum over the axes along which `total` broadcasts. CuPy's sums use no atomics, so their bits repeat."""
    axes = tuple(axis for axis, size in enumerate(total.shape) if size != parts.shape[axis])
    sums = parts.sum(axis=axes, keepdims=True) if axes else parts
    total[...] = -sums if negate else sums
