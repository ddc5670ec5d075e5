import re
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import attnbench
from attnbench.kernels.cpu.choice import choose_best, choose_rows, choose_tiles
from attnbench.kernels.cpu.costs import heights, short_heights
from attnbench.kernels.cpu.kernels import AUTO, ROWS, TILE
from attnbench.kernels.cpu.schedule import Work, assemble
from attnbench.kernels.cpu.target import Target
from attnbench.kernels.cpu.variant import Variant, variant_for
from attnbench.kernels.plan.windows import plan_windows, sample_windows
from attnbench.problem.dtypes import DTYPES
from attnbench.stages import record_stages
from tests.kernels.cpu.formula import TOLERANCE, as_floats, in_type, inputs, worst_error

KERNELS = ["numba-rows", "numba-tile", "auto"]
MIXED = "window:n=3072,radius=300+random:density=0.006"  # for tiles and rows together
every_type = pytest.mark.parametrize("dtype", list(DTYPES))
every_kernel = pytest.mark.parametrize("kernel", KERNELS)


def ways(dtype):
    """Each is compiled apart, so the types share out the row kernel's heights."""
    short = short_heights(variant_for(dtype))
    for height in 1, short[-1 - list(DTYPES).index(dtype) % max(1, len(short) - 1)]:
        yield {"kernel": "numba-rows", "kernel_args": {"rows": height}}
    yield {"kernel": "auto"}
    for height in heights(variant_for(dtype)):
        yield {"kernel": "numba-tile", "kernel_args": {"tile": height}}


@every_type
@settings(max_examples=25, deadline=None, derandomize=True, database=None)
@given(
    sizes=st.tuples(st.integers(1, 150), st.integers(1, 400), st.integers(1, 200), st.integers(1, 200)),
    heads=st.sampled_from([(1, 1, 1), (2, 4, 2), (1, 3, 1)]),
    density=st.sampled_from([0.02, 0.3, 1.0]),
    padding=st.sampled_from([0, 0.3, 0.98]),
    threads=st.integers(1, 3),
    seed=st.integers(0, 1000),
)
def test_any_shape_matches_the_formula(dtype, sizes, heads, density, padding, threads, seed):
    random = np.random.default_rng(seed)
    keep, padded = random.random(sizes[:2]) < density, random.random((heads[0], sizes[1])) < padding
    keep[0, 0] = True
    q, k, v = inputs(dtype, *sizes, *heads, seed)
    for way in ways(dtype):
        out = attnbench.prepare(q, k, v, keep, key_padding=padded if padding else None, threads=threads, **way)()
        assert worst_error(out, q, k, v, keep & ~padded[:, None, None]) < TOLERANCE[dtype], way


@every_type
def test_long_rows_are_split_and_joined_with_the_same_bits_each_time(dtype):
    keep = np.ones((3, 30_000), bool)
    keep[1, 5:], keep[2] = False, False
    padded = np.arange(30_000)[None] < 9000  # whole pieces with no key
    q, k, v = inputs(dtype, 3, 30_000, 24, 40)
    for way in ways(dtype):
        for padding, kept in ((None, keep), (padded, keep & ~padded)):
            call = attnbench.prepare(q, k, v, keep, key_padding=padding, threads=3, **way)
            first = as_floats(call())
            assert worst_error(call(), q, k, v, kept) < TOLERANCE[dtype], way
            assert all(np.array_equal(as_floats(call()), first) for _ in range(5))


@pytest.mark.parametrize("dtype", ["fp32", "int8"])
def test_tiles_and_rows_share_a_mask(dtype):
    q, k, v = inputs(dtype, 3072, 3072, 64, 64)
    out = attnbench.prepare(q, k, v, MIXED)()
    assert worst_error(out, q, k, v, attnbench.load_mask(MIXED).to_dense()) < TOLERANCE[dtype]


@pytest.mark.parametrize(("dtype", "d", "dv"), [("fp32", 64, 64), ("bf16", 48, 160), ("int8", 96, 32)])
@pytest.mark.parametrize("pattern", ["window:n=3000,radius=5", "random:m=300,n=30000,density=0.001"])
def test_compiled_in_head_sizes_with_keys_fetched_ahead(dtype, d, dv, pattern):
    mask = attnbench.load_mask(pattern)
    q, k, v = inputs(dtype, *mask.shape, d, dv)
    height = short_heights(variant_for(dtype))[-1]
    out = attnbench.attention(q, k, v, mask, kernel="numba-rows", kernel_args={"rows": height})
    assert worst_error(out, q, k, v, mask.to_dense()) < TOLERANCE[dtype]


@pytest.mark.parametrize(
    ("choose", "pattern", "detail"),
    [
        (choose_best, "causal:n=2048", "numba-tile, .*[0-9]"),
        (choose_best, "random:n=4096,density=0.005", "numba-rows"),
        (choose_best, MIXED, r"numba-tile, .* \+ numba-rows"),
        (choose_best, "window:n=4096,radius=8", "numba-rows, [24] rows, .*"),
        (choose_best, "random:n=1024,density=0.22", "numba-rows, in blocks of keys"),
        (choose_best, "dense:m=1,n=600", "numba-rows"),
        (choose_rows, "dense:n=64", "numba-rows, . rows, fill 1.00"),
        (choose_tiles, "random:n=512,density=0.01", "numba-tile, .*"),
    ],
)
@pytest.mark.parametrize(
    "cpu", [Target(64, 32, True, True, True), Target(32, 16, True, False, False)], ids=["avx512", "avx2"]
)
def test_the_choice_follows_the_structure(choose, pattern, detail, cpu):
    mask, work = attnbench.load_mask(pattern), Work(Variant("fp32", cpu), 64, 64, units=1, threads=2)
    assert re.fullmatch(detail, assemble(mask, work, choose(mask, work)).detail)


@pytest.mark.parametrize("edge_bias", [False, True])
@pytest.mark.parametrize("backward", [False, True])
def test_a_few_clusters_do_not_send_a_thin_graph_to_tiles(edge_bias, backward):
    """Windows are grown from the first rows on, so a sample of them sees only the clusters."""
    random, n = np.random.default_rng(0), 32768
    keys = random.integers(768, n, size=(n, 6))
    keys[random.permutation(4096)] = np.repeat(np.arange(768).reshape(128, 6), 32, axis=0)
    mask = attnbench.load_graph(np.stack([keys.ravel(), np.repeat(np.arange(n), 6)]))
    assert sample_windows(mask, 16).fill > 3 * plan_windows(mask, 16).fill
    variant = Variant("fp32", Target(64, 32, True, True, True), edge_bias=edge_bias)
    parts = choose_best(mask, Work(variant, 64, 64, units=1, threads=2, backward=backward))
    assert "numba-rows" in parts.describe(variant)


@pytest.mark.parametrize(("dtype", "d", "dv"), [("fp32", 8, 40), ("bf16", 24, 56), ("int8", 40, 8)])
def test_compiled_in_head_sizes_that_end_inside_a_vector(dtype, d, dv):
    q, k, v = inputs(dtype, 50, 70, d, dv)
    keep = np.random.default_rng(0).random((50, 70)) < 0.3
    if dtype != "int8":  # a kernel that read past a row's end would meet NaN
        q, k, v = (np.concatenate([x, np.full_like(x, np.nan)], axis=3)[..., : x.shape[3]] for x in (q, k, v))
    out = attnbench.attention(q, k, v, keep, kernel="numba-rows", kernel_args={"rows": 2})
    assert worst_error(out, q, k, v, keep) < TOLERANCE[dtype]


@every_kernel
@pytest.mark.parametrize("dtype", ["fp64", "fp32", "fp16", "bf16"])
def test_keys_that_nobody_attends_to_may_hold_nan(kernel, dtype):
    keep = np.random.default_rng(0).random((70, 203)) < 0.6
    keep[:, ::3] = False
    padded = (np.arange(203) % 5 == 1)[None]
    q, k, v = inputs(dtype, 70, 203, 31, 9)
    k[:, :, ::3] = v[:, :, ::3] = k[:, :, padded[0]] = v[:, :, padded[0]] = np.nan
    out = attnbench.attention(q, k, v, keep, key_padding=padded, kernel=kernel)
    assert worst_error(out, q, k, v, keep & ~padded) < TOLERANCE[dtype]


@every_kernel
@pytest.mark.parametrize("dtype", ["fp32", "fp16", "bf16"])
def test_nan_in_a_query_shows_in_its_row_alone(kernel, dtype):
    q, k, v = inputs(dtype, 40, 50, 16, 16)
    q[0, 0, 7, 3] = np.nan
    out = as_floats(attnbench.attention(q, k, v, kernel=kernel))
    assert np.array_equal(np.isnan(out[0, 0]).all(axis=1), np.arange(40) == 7)


@every_kernel
@every_type
@pytest.mark.parametrize("scale", [0.0, -0.3])
def test_scale_may_be_zero_or_negative(kernel, dtype, scale):
    q, k, v = inputs(dtype, 50, 50, 16, 16)
    out = attnbench.attention(q, k, v, causal=True, scale=scale, kernel=kernel)
    assert worst_error(out, q, k, v, np.tri(50, dtype=bool), scale) < TOLERANCE[dtype]


@every_kernel
def test_a_row_of_131072_keys_is_summed_in_blocks(kernel):
    q, k, v = inputs("fp32", 1, 131072, 8, 8)
    v = abs(v) + 1
    assert worst_error(attnbench.attention(q, k, v, kernel=kernel, threads=1), q, k, v, True) < 2e-6


@every_kernel
def test_int8_keeps_the_tail_of_a_peaked_row(kernel):
    k, v = np.zeros((1, 1, 4096, 16)), np.ones((1, 1, 4096, 16))
    k[0, 0, 0], v[0, 0, 0] = np.log(0.14 / 0.86 * 4095) / 4, -1
    q, k, v = (in_type(x, "int8") for x in (np.ones((1, 1, 1, 16)), k, v))
    assert worst_error(attnbench.attention(q, k, v, kernel=kernel, threads=1), q, k, v, True) < 0.02


@every_kernel
@pytest.mark.parametrize("sinks", [[0], [0, 1, 2, 3], [70]])
@pytest.mark.parametrize("lead", [6, 9, 14])
def test_int8_keeps_the_keys_that_a_worthless_sink_dwarfs(kernel, sinks, lead):
    random = np.random.default_rng(0)
    q, k, v = (random.standard_normal((1, 1, length, 16)) / 2 for length in (20, 100, 100))
    q[..., 0], k[..., 0], v = 4, 0, v + 1
    k[0, 0, sinks, 0], v[0, 0, sinks] = lead - np.arange(len(sinks)) / 2, 0
    q, k, v = (in_type(x, "int8") for x in (q, k, v))
    assert worst_error(attnbench.prepare(q, k, v, kernel=kernel)(), q, k, v, True) < 0.02


@every_kernel
@pytest.mark.parametrize("dtype", ["fp16", "bf16"])
def test_every_16_bit_value_passes_through_unchanged(kernel, dtype):
    v = np.arange(65536, dtype=np.uint16).view(DTYPES[dtype].stored)
    with np.errstate(invalid="ignore"):
        size = abs(v.astype(np.float32))
    v = v[(size < 1e38) & ((size > 1e-37) | (size == 0))].reshape(1, -1)  # the bf16 instruction flushes subnormals
    zeros = np.zeros((1, 4), v.dtype)
    assert np.array_equal(attnbench.attention(zeros, zeros, v, kernel=kernel), v)


@every_kernel
@pytest.mark.parametrize("dtype", ["fp16", "bf16"])
def test_output_rounds_to_nearest_even(kernel, dtype):
    stored = DTYPES[dtype].stored
    v = np.random.default_rng(0).standard_normal((2, 4000)) * np.logspace(-7, 3, 4000)
    v, zeros = v.astype(stored), np.zeros((2, 4), stored)
    want = ((v[0].astype(np.float32) + v[1].astype(np.float32)) / 2).astype(stored)
    assert np.array_equal(attnbench.attention(zeros, zeros, v, kernel=kernel)[0], want)


@every_type
@pytest.mark.parametrize(("d", "dv"), [(5, 19), (24, 40)], ids=["at-run-time", "compiled-in"])
def test_nothing_past_a_tensor_is_written(dtype, d, dv):
    stored = DTYPES[dtype].stored
    q, k, v = (getattr(x, "values", x) for x in inputs(dtype, 37, 50, d, dv))
    problem = attnbench.Problem((attnbench.load_mask("dense:m=37,n=50"),), 1, 1, 1, d, dv, DTYPES[dtype], 0.01, 2)
    for kernel in (ROWS, TILE):
        canvas = np.full((1, 1, 120, 80), 77, stored)
        kernel.prepare(problem, attnbench.Tensors(q, k, v, canvas[:, :, 1:38, 3 : 3 + dv])).call()
        assert (canvas[:, :, 1:38, 3 : 3 + dv] != 77).mean() > 0.9
        canvas[:, :, 1:38, 3 : 3 + dv] = 77
        assert (canvas == 77).all()


@pytest.mark.parametrize("m", [1, 3])
@pytest.mark.parametrize("transposed", [False, True])
def test_grouped_queries_with_few_rows(m, transposed):
    q, k, v = inputs("fp32", m, 500, 32, 16, batch=2, heads=12, kv_heads=2)
    if transposed:
        q = np.ascontiguousarray(q.swapaxes(1, 2)).swapaxes(1, 2)
    out = attnbench.attention(q, k, v, causal=True)
    assert worst_error(out, q, k, v, np.tri(m, 500, 500 - m, dtype=bool)) < TOLERANCE["fp32"]


def test_one_plan_binds_any_strides_from_several_threads():
    keep = np.random.default_rng(0).random((2, 3, 9000)) < 0.5  # for each batch item; long enough to be cut
    masks = tuple(map(attnbench.load_mask, keep))
    plan = AUTO.plan(attnbench.Problem(masks, 2, 6, 2, 8, 8, DTYPES["fp32"], 8**-0.5, 3, item_masks=True))

    def error(seed):
        q, k, v = inputs("fp32", 3, 9000, 8, 8, batch=2, heads=6, kv_heads=2, seed=seed)
        out = np.empty((2, 3, 6, 8), np.float32).swapaxes(1, 2) if seed % 2 else np.empty_like(q)
        plan(attnbench.Tensors(q, k, v, out)).call()
        return worst_error(out, q, k, v, keep[:, None])

    with ThreadPoolExecutor(3) as callers:
        assert max(callers.map(error, range(6))) < TOLERANCE["fp32"]


def test_batch_sizes_share_a_schedule():
    mask, x = attnbench.load_mask("random:n=512,density=0.05"), np.ones((80, 1, 512, 1), np.float32)
    for batch in range(20, 80):
        with record_stages() as seconds:
            attnbench.prepare(*[x[:batch]] * 3, mask, kernel="numba-rows", threads=2)
    assert "plan" not in seconds


def test_a_height_that_the_cpu_lacks_is_refused():
    with pytest.raises(ValueError, match="tile must be one of"):
        attnbench.attention(*inputs("fp32", 4, 4, 4, 4), kernel="numba-tile", kernel_args={"tile": 7})
