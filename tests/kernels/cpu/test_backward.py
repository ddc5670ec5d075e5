from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import attnbench
from attnbench.kernels.cpu.backward import grid, launch, program
from attnbench.kernels.cpu.costs import heights
from attnbench.kernels.cpu.kernels import AUTO, ROWS, TILE
from attnbench.kernels.cpu.schedule import Parts
from attnbench.kernels.cpu.variant import variant_for
from attnbench.kernels.plan.division import divide, loose_entries
from attnbench.kernels.plan.windows import plan_windows
from attnbench.problem.dtypes import DTYPES
from attnbench.problem.problem import Bias, EdgeBias
from tests.kernels.cpu.test_targets import run_python
from tests.kernels.reference import TERMS, assert_right, check, fill_forward_results, make_tensors, problems

CHANNELS = (1, 1), (16, 64), (31, 5), (100, 37), (40, 150)


def ways(dtype):
    """Single rows, and one height of each other kind: each further height is another compilation."""
    variant = variant_for(dtype)
    short = min(4, variant.width // 2)
    return [(ROWS, {"rows": 1}), (TILE, {"tile": heights(variant)[1]}), (ROWS, {"rows": short})]


def problem_of(pattern, dtype="fp32", batch=1, heads=1, kv_heads=1, threads=3, **options):
    mask = attnbench.load_mask(pattern)
    return attnbench.Problem(
        (mask,), batch, heads, kv_heads, 24, 40, DTYPES[dtype], 0.2, threads, backward=True, **options
    )


def with_every_term(problem, bias_shape, edge_heads=1):
    bias, edge_bias = Bias(bias_shape, problem.dtype.summed), EdgeBias(edge_heads, problem.masks[0].csr()[0])
    return replace(problem, bias=bias, edge_bias=edge_bias, alibi=True, softcap=2.0, sinks=True, term_gradients=TERMS)


def gradients(tensors):
    found = (getattr(tensors, f"grad_{name}") for name in ("q", "k", "v", *TERMS))
    return [x.tobytes() for x in found if x is not None]


def check_twice(kernel, problem, **tuning):
    """Right, and the same to the bit when the outputs hold the last call's results."""
    tensors = make_tensors(problem)
    prepared = kernel.prepare(problem, tensors, **tuning)
    assert_right(problem, tensors, prepared.call())
    first = gradients(tensors)
    for _ in range(3):
        prepared.call()
        assert gradients(tensors) == first
    return prepared.detail


@pytest.mark.parametrize("dtype", ["fp64", "fp32", "fp16", "bf16"])
@settings(max_examples=20, deadline=None, derandomize=True, database=None)
@given(problem=problems(["item_masks"], channels=CHANNELS))
def test_any_shape_matches_the_formula(dtype, problem):
    for kernel, tuning in ways(dtype):
        check(kernel, replace(problem, dtype=DTYPES[dtype], backward=True), **tuning)


@pytest.mark.parametrize("which", [0, -1])
def test_the_lowest_and_highest_tiles_match_the_formula(which):
    check(TILE, problem_of("window:n=250,radius=90"), tile=heights(variant_for("fp32"))[which])


@pytest.mark.parametrize("dtype", ["fp32", "bf16"])
@pytest.mark.parametrize(
    "pattern", ["causal:n=400", "dense:m=3,n=9000", "dense:m=900,n=7", "random:n=900,density=0.004"]
)
def test_threads_share_one_head_and_give_the_same_bits_each_time(pattern, dtype):
    problem = problem_of(pattern, dtype, heads=2)
    padding = np.random.default_rng(0).random((1, problem.n)) < 0.3
    for kernel, tuning in ways(dtype):
        check_twice(kernel, problem, **tuning)
        check_twice(kernel, replace(problem, key_padding=padding), **tuning)


def test_tiles_and_rows_share_a_mask():
    class Mixed(type(AUTO)):
        def choose(self, mask, work):
            windows = plan_windows(mask, heights(work.variant)[1])
            division = divide(windows, key=4, window=0, entry=1, row=0, partial=0)
            return Parts(division.tiled(windows), loose_entries(windows, division))

    assert " + " in check_twice(Mixed(), problem_of("window:n=600,radius=40+random:density=0.01"))


@pytest.mark.parametrize("pattern", ["causal:n=65536", "dense:m=1,n=1000000", "dense:m=100000,n=8"])
@pytest.mark.parametrize("threads", [2, 16, 64])
def test_one_head_has_a_job_for_each_thread_in_little_memory(pattern, threads):
    planned = TILE.plan(replace(problem_of(pattern, threads=threads), d=64, dv=64), **ways("fp32")[1][1]).args[0]
    assert planned.threads == threads <= planned.grid.cells
    assert planned.partial_bytes + planned.copy_bytes + threads * planned.scratch_size < 600e6


@pytest.mark.parametrize("dtype", ["fp32", "bf16"])
@pytest.mark.parametrize("channels", [(24, 40), (64, 208)])
def test_scattered_rows_take_two_passes(monkeypatch, dtype, channels):
    monkeypatch.setattr(program, "_CACHED_WAVE", 200_000)
    problem = problem_of("random:m=300,n=500,density=0.02+global:count=1", dtype, batch=2, heads=4, kv_heads=2)
    problem = replace(problem, d=channels[0], dv=channels[1])
    padding = np.random.default_rng(0).random((2, problem.n)) < 0.3
    for padded in (problem, replace(problem, key_padding=padding)):
        assert "two passes" in check_twice(ROWS, padded, rows=1)


@pytest.mark.parametrize("pattern", ["dense:n=3000", "dense:m=2,n=50000", "dense:m=50000,n=2"])
def test_one_pass_serves_where_two_would_keep_too_much_or_leave_threads_idle(pattern):
    assert ROWS.plan(problem_of(pattern), rows=1).args[0].entry_bytes == 0


@pytest.mark.parametrize("dtype", ["fp32", "bf16"])
@pytest.mark.parametrize(
    "limit",
    [(grid, "_LONGEST_JOB"), (program, "_LONGEST_JOB"), (program, "_MOST_SCRATCH_SUMS"), (program, "_MOST_WAVE_SUMS")],
)
def test_a_large_problem_runs_in_rounds_or_waves(monkeypatch, limit, dtype):
    monkeypatch.setattr(*limit, 20_000)
    for far_apart in (launch.FAR_APART, 0):  # which decides whether fp32 is summed in place
        monkeypatch.setattr(launch, "FAR_APART", far_apart)
        for kernel, tuning in ways(dtype):
            check_twice(kernel, problem_of("causal:n=110", dtype, batch=3, heads=4, kv_heads=2, threads=2), **tuning)


@pytest.mark.parametrize("dtype", ["fp32", "fp16", "bf16"])
@pytest.mark.parametrize("fault", [np.nan, np.inf])
@pytest.mark.parametrize("name", ["q", "k", "v", "grad"])
def test_nan_and_infinity_do_not_cross_the_mask(name, fault, dtype):
    keep = np.tri(90, k=5, dtype=bool) & ~np.tri(90, k=-6, dtype=bool)
    keep[:, 30] = keep[30] = False
    problem = problem_of(keep, dtype, key_padding=np.arange(90)[None] == 70)
    clean, tensors = make_tensors(problem), make_tensors(problem)
    spoilt = np.isin(np.arange(90), [10, 30, 70])
    getattr(tensors, name)[:, :, spoilt] = fault
    fill_forward_results(problem, tensors)
    keep &= ~problem.key_padding
    rows = keep[:, spoilt].any(axis=1) if name in ("k", "v") else spoilt & keep.any(axis=1)
    keys = keep[rows].any(axis=0)
    for kernel, tuning in ways(dtype):
        for x in (clean, tensors):
            kernel.prepare(problem, x, **tuning).call()
        for gradient, reached in (("grad_q", rows), ("grad_k", keys), ("grad_v", keys)):
            got, wanted = (getattr(x, gradient)[0, 0].astype(np.float32) for x in (tensors, clean))
            assert np.array_equal(got[~reached], wanted[~reached]), gradient
            if gradient != "grad_v" or name != "v":  # dV does not depend on V
                assert not np.isfinite(got[reached]).all(axis=1).any(), gradient
        assert not tensors.grad_k[0, 0, [30, 70]].any()
        assert not tensors.grad_v[0, 0, [30, 70]].any()


@pytest.mark.parametrize("dtype", ["fp32", "bf16"])
@pytest.mark.parametrize("pitch", [30, 600])
def test_nothing_past_a_gradient_is_written(dtype, pitch):
    problem = replace(problem_of("dense:m=37,n=51", dtype), d=5, dv=19)
    for kernel, tuning in ways(dtype):
        tensors, canvas = make_tensors(problem), np.full((3, 1, 1, 60, pitch), 77, problem.dtype.stored)
        views = canvas[0, :, :, 1:38, 3:8], canvas[1, :, :, 1:52, 3:8], canvas[2, :, :, 1:52, 3:22]
        tensors.grad_q, tensors.grad_k, tensors.grad_v = views
        assert_right(problem, tensors, kernel.prepare(problem, tensors, **tuning).call())
        for view in views:
            view[...] = 77
        assert (canvas == 77).all()


@pytest.mark.parametrize("dtype", ["fp32", "bf16"])
@settings(max_examples=20, deadline=None, derandomize=True, database=None)
@given(
    problem=problems(["item_masks", "sinks", "backward", "term_gradients"], channels=CHANNELS), seed=st.integers(0, 99)
)
def test_any_shape_of_bias_gets_its_gradient(dtype, problem, seed):
    """Each set of terms is compiled apart, so the set is fixed and only its shapes vary."""
    random, dtype = np.random.default_rng(seed), DTYPES[dtype]
    shape = tuple(random.choice([1, size]) for size in (problem.batch, problem.heads, problem.m, problem.n))
    wanted = [term for term in ("bias", "sinks") if random.random() < 0.8]
    problem = replace(problem, dtype=dtype, bias=Bias(shape, dtype.stored), backward=True)
    for kernel, tuning in ways(dtype.name):
        check(kernel, replace(problem, term_gradients=tuple(x for x in wanted if getattr(problem, x))), **tuning)


@pytest.mark.parametrize("pattern", ["dense:m=40,n=700", "window:n=300,radius=60+random:density=0.05"])
@pytest.mark.parametrize(("shared", "edge_heads"), [((), 4), ((0,), 1), ((1, 2), 4), ((0, 1, 3), 1)])
def test_all_terms_at_once_with_threads_that_share_their_gradients(pattern, shared, edge_heads):
    problem = problem_of(pattern, batch=2, heads=4, kv_heads=2, threads=5)
    shape = tuple(1 if axis in shared else size for axis, size in enumerate((2, 4, problem.m, problem.n)))
    problem = replace(with_every_term(problem, shape, edge_heads), masks=(problem.masks[0].causal(),))
    problem = replace(problem, key_padding=np.random.default_rng(0).random((2, problem.n)) < 0.1)
    for kernel, tuning in ways("fp32"):
        check_twice(kernel, problem, **tuning)


@pytest.mark.parametrize("gradients", [(), ("edge_bias",)])
def test_keys_that_padding_or_a_bias_drops_may_hold_nan(gradients):
    problem = with_every_term(problem_of("causal:n=70", key_padding=np.arange(70)[None] == 9), (1, 1, 1, 70))
    problem = replace(problem, term_gradients=gradients)
    for kernel, tuning in ways("fp32"):
        tensors = make_tensors(problem)
        dropped = problem.key_padding[0] | (tensors.bias[0, 0, 0] == -np.inf)
        tensors.k[:, :, dropped] = tensors.v[:, :, dropped] = np.nan
        assert_right(problem, tensors, kernel.prepare(problem, tensors, **tuning).call())
        assert dropped.sum() > 1
        assert not tensors.grad_k[:, :, dropped].any()


def test_a_cpu_with_narrow_vectors_and_no_dot_products():
    run_python(["-m", "pytest", "-qx", __file__, "-k", "any_shape_matches and bf16"], "generic")
