"""The most that this CPU can do: multiply-adds in registers, and reads from memory."""

import operator
from collections.abc import Callable
from functools import reduce
from time import perf_counter
from typing import Any

import numpy as np

from attnbench.kernels.cpu.pool import run_jobs
from attnbench.kernels.cpu.simd import Pointer, Value, Variable, loop
from attnbench.kernels.cpu.variant import Variant, compile_job, pointer, step, variant_for
from attnbench.memory import aligned_empty, available_memory
from attnbench.problem.dtypes import DType

_CHAINS = 14  # independent sums: more than latency times ports, and within 16 registers
_ROUNDS = 200_000
_STREAMS = 4
_SCRATCH = 4096
_SECONDS = 0.25


@step
def _multiply_add(variant: Variant, scratch: Pointer, rounds: Value) -> None:
    width = variant.width
    word = scratch.view(variant.word).load(0, width)
    sums = [Variable(scratch.view(variant.sum_kind).load(chain * width, width)) for chain in range(_CHAINS)]
    for _ in loop(0, rounds):
        for total in sums:
            total.value = variant.multiply_add(total.value, word, total.value.view(variant.word))
    scratch[0] = reduce(operator.add, (total.value for total in sums))


def _arithmetic_job(variant: Any, address: int, job: int, scratch: int) -> None:
    for i in range(_SCRATCH // 8):
        pointer(scratch, np.int64)[i] = address  # zero, but the compiler cannot know it and drop the loop
    _multiply_add(variant, scratch, _ROUNDS)


@step
def _read(variant: Variant, start: Pointer, length: Value, scratch: Pointer) -> None:
    sums = [Variable(variant.zeros()) for _ in range(_STREAMS)]
    for at in loop(0, length, variant.width):
        for stream, total in enumerate(sums):
            total.value += start.load(length * stream + at, variant.width)
    scratch[0] = reduce(operator.add, (total.value for total in sums))


def _memory_job(variant: Any, address: int, job: int, scratch: int) -> None:
    start, length = pointer(address, np.int64)[0], pointer(address, np.int64)[1]
    _read(variant, start + job * _STREAMS * length * variant.real_bytes, length, scratch)


def _best_seconds(job: Callable[..., None], variant: Variant, address: int, jobs: int, threads: int) -> float:
    function, times = compile_job(job, variant).address, []  # type: ignore[var-annotated]
    while len(times) < 3 or sum(times) < _SECONDS:
        start = perf_counter()
        run_jobs(function, address, jobs, threads, _SCRATCH)
        times.append(perf_counter() - start)
    return min(times)


def peak_gflops(dtype: DType | str, threads: int) -> float:
    """With the instruction that the kernels use for this type: fp32's, unless the CPU has a dot product for it."""
    variant, jobs = variant_for(str(dtype)), 32 * threads
    operations = 2 * variant.width * variant.pack * _CHAINS * _ROUNDS * jobs
    return operations / _best_seconds(_arithmetic_job, variant, 0, jobs, threads) / 1e9


def bandwidth_gbps(threads: int) -> float:
    """Reading an array far larger than any cache."""
    jobs = 16 * threads
    length = min(1 << 28, available_memory() // 16) // (jobs * _STREAMS) // 64 * 64
    array = aligned_empty((jobs * _STREAMS * length,), np.float32)
    array[:] = 1
    block = np.array([array.ctypes.data, length], np.int64)
    return array.nbytes / _best_seconds(_memory_job, variant_for("fp32"), block.ctypes.data, jobs, threads) / 1e9
