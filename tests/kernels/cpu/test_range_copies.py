"""The row kernels on rows that lie a large power of two apart, which they copy."""

import ctypes
from dataclasses import replace

import numpy as np
import pytest

import attnbench
from attnbench.kernels.cpu import pool
from attnbench.kernels.cpu.costs import short_heights
from attnbench.kernels.cpu.kernels import ROWS
from attnbench.kernels.cpu.variant import variant_for
from attnbench.problem.dtypes import DTYPES
from tests.kernels.reference import assert_right, converted, make_tensors

PERIOD = 8192  # bytes
SCATTERED, BANDED = "random:m=400,n=200,density=0.2", "window:n=600,radius=70"


def spread(x):
    if x.ndim < 4:
        return x
    wide = np.zeros((*x.shape[:3], PERIOD // x.itemsize), x.dtype)[..., : x.shape[3]]
    wide[...] = x
    return wide


def problem_of(pattern, dtype="fp32", heads=2, kv_heads=2, threads=1, **options):
    mask = attnbench.load_mask(pattern)
    return attnbench.Problem((mask,), 1, heads, kv_heads, 24, 40, DTYPES[dtype], 0.2, threads, **options)


def was_copied(row):
    return row.tobytes() in ctypes.string_at(pool._pool.scratch.address - pool.KEPT_BYTES, pool.KEPT_BYTES)


@pytest.mark.parametrize("backward", [False, True])
@pytest.mark.parametrize("pattern", [SCATTERED, BANDED])
@pytest.mark.parametrize(("dtype", "kv_heads", "threads"), [("fp32", 2, 1), ("fp32", 1, 3), ("bf16", 2, 3)])
def test_a_copy_lasts_neither_into_other_keys_nor_the_next_call(backward, pattern, dtype, kv_heads, threads):
    problem = problem_of(pattern, dtype, 2, kv_heads, threads, backward=backward)
    problem = replace(problem, key_padding=np.arange(problem.n)[None] % 7 == 3)
    tensors = converted(make_tensors(problem), spread)
    rows = 1 if pattern == SCATTERED else min(4, short_heights(variant_for(dtype))[-1])
    call = ROWS.prepare(problem, tensors, rows=rows).call
    call()
    fresh = make_tensors(problem, seed=1)
    for name in ("q", "k", "v", *(("grad", "out", "lse") if backward else ())):
        getattr(tensors, name)[...] = getattr(fresh, name)
    assert_right(problem, tensors, call())


@pytest.mark.parametrize(("backward", "last_gathered"), [(False, "v"), (True, "grad")])
def test_only_rows_that_waste_the_cache_are_copied(backward, last_gathered):
    problem = problem_of(SCATTERED, backward=backward)
    for seed, (lay_out, is_copied) in enumerate([(np.ascontiguousarray, False), (spread, True)], start=7):
        tensors = converted(make_tensors(problem, seed), lay_out)
        ROWS.prepare(problem, tensors, rows=1).call()
        assert was_copied(getattr(tensors, last_gathered)[0, -1, 100]) == is_copied


def test_keys_in_falling_order_of_address():
    problem = problem_of(SCATTERED)
    tensors = converted(make_tensors(problem), spread)
    tensors.k, tensors.v = tensors.k[:, :, ::-1], tensors.v[:, :, ::-1]
    assert_right(problem, tensors, ROWS.prepare(problem, tensors, rows=1).call())


def test_tiles_and_rows_of_one_job_take_turns_with_the_memory_for_copies():
    keep = np.random.default_rng(0).random((2048, 300)) < np.where(np.arange(2048) % 512 < 128, 1, 0.05)[:, None]
    problem = replace(problem_of(keep, kv_heads=1), d=40)
    tensors = converted(make_tensors(problem), spread)
    tensors.v = tensors.k  # so that the order of the two addresses cannot tell whose the copies are
    out = attnbench.attention(tensors.q, tensors.k, tensors.v, keep, scale=problem.scale, threads=1)
    assert_right(problem, tensors, out)
