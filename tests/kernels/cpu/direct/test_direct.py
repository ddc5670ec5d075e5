"""Unprepared calls with a band, padding or an array of booleans, against the formula."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import attnbench
from attnbench.stages import record_stages
from tests.kernels.cpu.formula import TOLERANCE, inputs, worst_error


def unplanned(*arguments, **options):
    with record_stages() as stages:
        out = attnbench.attention(*arguments, **options)
    assert "plan" not in stages
    return out


def band(m, n, low, high):
    distance = np.arange(n) - np.arange(m)[:, None]
    return (low <= distance) & (distance < high)


@settings(max_examples=300, deadline=None, derandomize=True)
@given(seed=st.integers(0, 10**6), kind=st.sampled_from(["none", "band", "booleans", "booleans"]))
def test_any_sizes_masks_and_padding(seed, kind):
    random = np.random.default_rng(seed)
    m, n = (int(random.integers(1, random.choice(tops) + 1)) for tops in ([1, 8, 70, 200], [8, 64, 130, 300]))
    batch, kv_heads, group, threads = random.integers(1, 4, 4).tolist()
    q, k, v = inputs("fp32", m, n, 8, 5, batch, kv_heads * group, kv_heads, seed)
    keep, mask = np.ones((m, n), bool), None
    if kind == "band":
        diagonal = random.integers(1 - m, n)
        keep = band(m, n, diagonal - random.geometric(0.05) + 1, diagonal + random.geometric(0.05))
        mask = attnbench.load_mask(keep)
    if kind == "booleans":
        shape = [size if random.random() < 0.7 else 1 for size in (batch, kv_heads * group, m, n)]
        density = np.repeat(random.choice([0, 0.03, 0.5, 1], m), 40)[: shape[2], None]  # tiles and rows in one plan
        keep = mask = (random.random(shape) < density)[:, :, :: random.choice([1, -1]), :: random.choice([1, 1, -1])]
    causal, padding = random.random() < 0.4, random.random((batch, n)) < 0.3 if random.random() < 0.4 else None
    keep = keep & band(m, n, -m, n - m + 1 if causal else n) & (True if padding is None else ~padding[:, None, None])
    assert worst_error(unplanned(q, k, v, mask, causal, padding, threads=threads), q, k, v, keep) < TOLERANCE["fp32"]


@pytest.mark.parametrize(
    ("m", "n", "density"),
    [(1, 70_000, None), (1, 70_000, 0.5), (9, 40_000, 0.9), (9, 40_000, None), (600, 3000, 0.04), (600, 3000, 0.6)],
)
@pytest.mark.parametrize("threads", [1, 4])
def test_long_rows_are_cut_and_full_plans_are_run_early(m, n, density, threads):
    q, k, v = inputs("fp32", m, n, 8, 5, heads=2)
    keep = np.random.default_rng(0).random((m, n)) < (density or 1)
    out = unplanned(q, k, v, keep if density else None, threads=threads)
    assert worst_error(out, q, k, v, keep) < TOLERANCE["fp32"]


def test_terms_follow_their_heads_through_folded_rows_and_parts_of_the_keys():
    q, k, v = inputs("fp32", 2, 40_000, 8, 5, batch=2, heads=2)
    bias = np.random.default_rng(1).standard_normal((2, 2, 40_000), np.float32)
    terms = {"bias": bias, "alibi": [1e-4, 1e-3], "softcap": 2, "sinks": [9.0, 5.0], "return_lse": True, "causal": True}
    wanted = attnbench.attention(q, k, v, **terms, kernel="numpy-dense")
    for got, want in zip(unplanned(q, k, v, **terms), wanted, strict=True):
        np.testing.assert_allclose(got, want, rtol=1e-5, atol=1e-6)


def test_nan_stays_in_the_rows_that_attend_to_it():
    q, k, v = inputs("fp32", 40, 40, 8, 5)
    clean = unplanned(q, k, v, causal=True)
    k[..., 25, :] = v[..., 25, :] = np.nan
    out = unplanned(q, k, v, causal=True)
    assert np.array_equal(out[..., :25, :], clean[..., :25, :])
    assert np.isnan(out[..., 25:, :]).all()


@pytest.mark.parametrize("causal", [False, True])
def test_a_mask_inside_a_bias_is_skipped_with_the_same_result(causal):
    q, k, v = inputs("fp32", 70, 150, 8, 5, batch=2, heads=2)
    bias, least = np.random.default_rng(0).standard_normal((2, 2, 70, 150), np.float32), np.finfo(np.float32).min
    bias[0, ..., 100:], bias[1, ..., :90], bias[1, 0, 20], bias[1, 1, 30] = -np.inf, least, least, -np.inf
    want = attnbench.attention(q, k, v, bias=bias, causal=causal, kernel="numpy-dense")
    v[0, :, 100:] = np.nan
    np.testing.assert_allclose(unplanned(q, k, v, bias=bias, causal=causal), want, atol=1e-5)
