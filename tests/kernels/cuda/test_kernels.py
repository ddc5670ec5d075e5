"""The CUDA kernels against float64, on the host model and on hardware."""

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from tests.kernels.cuda.reference import HOPPER, PATHS, ROWS, TILES, Layout, check, to_host

every_variant = pytest.mark.parametrize(("name", "dtype"), ROWS + TILES + HOPPER)
every_path = pytest.mark.parametrize(("name", "dtype"), PATHS)


def scattered(*shape, density=0.5, seed=1):
    return np.random.default_rng(seed).random(shape) < density


def mixed(m, n):
    """A band, so some tiles are ranges, with scattered entries, empty rows and keys that nobody uses."""
    query, key = np.ogrid[:m, :n]
    keep = (abs(key - query - (n - m) // 2) < n // 2.5) | scattered(m, n, density=0.02)
    return keep & (query != m // 2) & (key % 97 != 5)


@every_variant
def test_a_mixed_mask(gpu, name, dtype):
    check(gpu, name, dtype, mixed(140, 330))


@pytest.mark.parametrize(("name", "dtype"), TILES[1:] + HOPPER)
@pytest.mark.parametrize("d", [64, 128])
def test_windows_of_128_rows(gpu, name, dtype, d):
    prepared, _ = check(gpu, name, dtype, np.tri(200, 330, 130, bool), d=d, tile=128)
    assert prepared.detail.startswith("128 rows")


@every_variant
@pytest.mark.parametrize(("d", "dv"), [(1, 1), (31, 72), (72, 31), (128, 128), (200, 24), (256, 256)])
def test_head_sizes(gpu, name, dtype, d, dv):
    check(gpu, name, dtype, scattered(20, 150), d=d, dv=dv)


def test_hopper_at_its_largest(gpu):
    check(gpu, "cuda-hopper", "fp16", scattered(130, 150), d=256, tile=128)


@pytest.mark.parametrize(("name", "dtype"), ROWS)
@pytest.mark.parametrize(("d", "dv"), [(600, 8), (4096, 4096), (1031, 1100)])
def test_heads_wider_than_a_warp(gpu, name, dtype, d, dv):
    check(gpu, name, dtype, scattered(3, 20), d=d, dv=dv, piece=8)


@every_path
@pytest.mark.parametrize(("m", "n"), [(1, 1), (9, 9), (2, 5), (5, 2), (65, 129)])
def test_short_causal_masks(gpu, name, dtype, m, n):
    check(gpu, name, dtype, np.tri(m, n, n - m, bool))


@pytest.mark.parametrize(("name", "dtype"), [TILES[3], HOPPER[0], ROWS[4]])
def test_a_rectangle_with_odd_sides(gpu, name, dtype):
    check(gpu, name, dtype, np.tri(1001, 503, -498, bool) | scattered(1001, 503, density=0.01))


@every_path
def test_grouped_queries_with_a_mask_for_each_head_and_padding(gpu, name, dtype):
    padding = scattered(3, 150, density=0.3)
    padding[1] = True
    keep = np.stack([scattered(20, 150), np.tri(20, 150, 130, bool), np.zeros((20, 150), bool), mixed(20, 150)])
    check(gpu, name, dtype, keep, batch=3, heads=4, kv_heads=2, padding=padding)


@every_path
def test_decoding_with_grouped_queries(gpu, name, dtype):
    check(gpu, name, dtype, np.ones((1, 100), bool), batch=2, heads=12, kv_heads=2, padding=scattered(2, 100))


@every_path
@pytest.mark.parametrize(
    "layout",
    [Layout(order=(0, 2, 1)), Layout(gap=32), Layout(offset=1), Layout(gap=2), Layout(backwards=True)],
    ids=["bshd", "gaps", "unaligned", "odd-stride", "backwards"],
)
def test_layouts(gpu, name, dtype, layout):
    check(gpu, name, dtype, scattered(35, 70, density=0.3), batch=2, heads=2, kv_heads=1, layout=layout)


@every_path
@pytest.mark.parametrize("scale", [0.0, -0.125, 1e-50, 0.3])
def test_scales(gpu, name, dtype, scale):
    check(gpu, name, dtype, mixed(20, 200), scale=scale)


@every_path
@pytest.mark.parametrize("level", [100, -100])
def test_scores_where_exp_overflows(gpu, name, dtype, level):
    def shift(q, k, v):
        q[..., 0], k[..., 0] = 25, level * 8 / 25

    check(gpu, name, dtype, mixed(20, 200), inputs=shift, tolerance=5e-5 if dtype == "fp32" else None)


@every_path
@pytest.mark.parametrize("scale", [3e5, 3e7, 1e20])
def test_huge_scores(gpu, name, dtype, scale):
    check(gpu, name, dtype, mixed(40, 200), scale=scale)


@pytest.mark.parametrize("name", ["cuda-rows", "cuda-tile"])
@pytest.mark.parametrize("lead", [6, 12, 18])
def test_int8_beside_an_attention_sink_with_no_value(gpu, name, lead):
    """The first key's score leads by this much, so the whole output comes from weights far below the largest."""

    def sink(q, k, v):
        q[..., 0], k[..., 0] = 8, 0
        k[:, :, 0, 0], v[:, :, 0] = lead, -1
        v += 1

    check(gpu, name, "int8", np.tri(100, dtype=bool), inputs=sink, tolerance=1e-2)


@every_path
def test_tensors_of_zeros(gpu, name, dtype):
    check(gpu, name, dtype, mixed(20, 70), inputs=lambda *arrays: [x.fill(0) for x in arrays])


@every_variant
def test_a_long_row_whose_first_key_is_heavy(gpu, name, dtype):
    def peak(q, k, v):
        q[...], k[...] = 0, 0
        q[..., 0], k[:, :, 0, 0] = 8, np.log(0.14 / 0.86 * 4095)

    check(gpu, name, dtype, np.ones((1, 4096), bool), inputs=peak)


@every_path
def test_cut_rows_give_the_same_bits_every_time(gpu, name, dtype):
    keep = scattered(70, 2500, density=0.004)
    keep[3], keep[4] = True, False
    prepared, tensors = check(gpu, name, dtype, keep, heads=2)
    first = to_host(tensors.out).tobytes()
    prepared.call()
    assert to_host(tensors.out).tobytes() == first


@pytest.mark.parametrize(("name", "tuning"), [("cuda-rows", {}), ("cuda-tile", {"tile": 128}), ("cuda-hopper", {})])
def test_cut_rows_of_several_masks_and_paddings(gpu, name, tuning):
    keep = scattered(2, 130, 1500, density=0.002)
    keep[0, 3] = keep[1, 129] = keep[1, 7, 200:] = True
    padding = np.stack([scattered(1500, density=0.1), np.arange(1500) > 1200, scattered(1500, density=0.1)])
    check(gpu, name, "fp16", keep, batch=3, heads=2, padding=padding, **tuning)


@every_path
def test_no_key_of_a_long_row_is_lost_or_counted_twice(gpu, name, dtype):
    """Zero scores make the output the mean of V. Only the keys at the edges of tiles count, so each one shows."""
    keep = np.tri(3, 2100, 2047, bool)

    def count(q, k, v):
        q[...], v[...] = 0, 0
        v[:, :, np.r_[63:2048:64, 64:2049:64], np.arange(64)] = 1

    check(gpu, name, dtype, keep, inputs=count)


def test_fp32_on_tensor_cores_is_as_good_as_on_cuda_cores(gpu):
    def positive(q, k, v):
        np.abs(v, out=v)

    check(gpu, "cuda-tile", "fp32", np.ones((16, 1024), bool), d=128, inputs=positive, tolerance=1e-6)


@settings(max_examples=60, deadline=None, derandomize=True, suppress_health_check=list(HealthCheck))
@given(
    path=st.sampled_from([*PATHS, ("auto", "fp16")]),
    m=st.integers(1, 140),
    n=st.integers(1, 300),
    band=st.integers(0, 200),
    density=st.sampled_from([0, 0.01, 0.3]),
    padded=st.sampled_from([0, 0.2, 0.9]),
    seed=st.integers(0, 99),
)
def test_any_mask(gpu, path, m, n, band, density, padded, seed):
    query, key = np.ogrid[:m, :n]
    keep = (abs(query - key) < band) ^ scattered(m, n, density=density, seed=seed)
    check(gpu, *path, keep, batch=2, padding=scattered(2, n, density=padded, seed=seed + 1))


@pytest.mark.parametrize("dtype", ["fp64", "fp32", "fp16", "bf16"])
def test_cupy_dense(gpu, dtype):
    padding = scattered(2, 90, density=0.2)
    check(
        gpu, "cupy-dense", dtype, mixed(70, 90), batch=2, heads=4, kv_heads=2, padding=padding, layout=Layout((0, 2, 1))
    )
