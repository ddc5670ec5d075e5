"""The score terms, and NaN in keys that a row does not attend to."""

from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import attnbench
from attnbench.kernels.cpu import choice, schedule
from attnbench.kernels.cpu.costs import heights, short_heights
from attnbench.kernels.cpu.kernels import AUTO, ROWS, TILE
from attnbench.kernels.cpu.variant import variant_for
from attnbench.problem.dtypes import DTYPES
from attnbench.problem.problem import Bias, EdgeBias
from tests.kernels import reference
from tests.kernels.cpu.formula import inputs

# Each set of terms is compiled apart, so the tests keep to a few.
WAYS = {
    "rows": lambda dtype: (ROWS, {"rows": 1}),
    "short": lambda dtype: (ROWS, {"rows": short_heights(variant_for(dtype))[-1]}),
    "tile": lambda dtype: (TILE, {"tile": heights(variant_for(dtype))[1]}),
}


def with_every_term(mask, dtype, batch, heads, kv_heads, bias_axes=(1, 1, 1, 1), edge_heads=1, padding=None):
    bias_shape = tuple(np.where(bias_axes, (batch, heads, *mask.shape), 1).tolist())
    terms = {"bias": Bias(bias_shape, DTYPES[dtype].stored), "edge_bias": EdgeBias(edge_heads, mask.csr()[0])}
    terms |= {"alibi": True, "softcap": 1.5, "sinks": True, "lse": True}
    return attnbench.Problem((mask.causal(),), batch, heads, kv_heads, 5, 19, DTYPES[dtype], 0.3, 3, padding, **terms)


@pytest.mark.parametrize(("way", "dtype"), [("rows", "fp64"), ("short", "fp32"), ("tile", "fp32"), ("tile", "bf16")])
@settings(max_examples=20, deadline=None, derandomize=True, database=None)
@given(seed=st.integers(0, 2**32))
def test_all_the_terms_together(way, dtype, seed):
    random = np.random.default_rng(seed)
    m, n = [(1, 700), (3, 9000), (40, 90), (70, 50)][random.integers(4)]  # folded, cut into pieces, and plain
    keep = random.random((m, n)) < random.choice([0.1, 0.9, 1])
    padding = random.random((2, n)) < 0.3 if random.random() < 0.4 else None
    mask, axes = attnbench.Mask.from_dense(keep), random.random(4) < 0.7
    kernel, tuning = WAYS[way](dtype)
    reference.check(kernel, with_every_term(mask, dtype, 2, 3, 1, axes, int(random.choice([1, 3])), padding), **tuning)


@pytest.mark.parametrize("backward", [False, True])
@pytest.mark.parametrize("rows", [1, 2])
def test_both_biases_and_their_gradients_where_only_some_keys_are_adjacent(backward, rows):
    keep = np.random.default_rng(0).random((31, 400)) < np.where(np.arange(400) < 200, 0.4, 0.97)
    mask = attnbench.Mask.from_dense(keep)
    options = {"bias": Bias((1, 2, 31, 400), np.dtype("f4")), "edge_bias": EdgeBias(2, mask.csr()[0])}
    options |= {"backward": True, "term_gradients": ("bias", "edge_bias")} if backward else {}
    reference.check(ROWS, attnbench.Problem((mask,), 1, 2, 1, 5, 19, DTYPES["fp32"], 0.3, 2, **options), rows=rows)


def test_terms_where_tiles_and_rows_share_a_mask(monkeypatch):
    monkeypatch.setattr(choice, "short_heights", lambda _: [1])  # on some CPUs they would win
    mask = attnbench.load_mask("window:n=3072,radius=300+random:density=0.006")
    terms = {"bias": Bias((1, 1, 1, 3072), np.dtype("f4")), "alibi": True, "lse": True}
    assert " + " in reference.check(AUTO, attnbench.Problem((mask,), 1, 1, 1, 64, 64, DTYPES["fp32"], 0.1, 2, **terms))


@pytest.mark.parametrize("has_terms", [False, True])
@pytest.mark.parametrize(("m", "n"), [(300, 900), (40, 9000)])  # rows in two batches; rows in several segments
def test_keys_taken_in_blocks(monkeypatch, has_terms, m, n):
    monkeypatch.setattr(schedule, "blocked_if_cheaper", lambda variant, *_: replace(variant, blocked=True))
    random = np.random.default_rng(0)
    keep = random.random((m, n)) < 0.3
    keep[3], keep[5, n // 8 :] = False, False
    padding = np.stack([random.random(n) < 0.2, np.ones(n, bool)])
    problem = replace(with_every_term(attnbench.Mask.from_dense(keep), "fp32", 2, 1, 1, padding=padding), d=70, dv=60)
    if not has_terms:
        problem = replace(problem, bias=None, edge_bias=None, alibi=False, softcap=None, sinks=False, lse=False)
    assert reference.check(ROWS, problem, rows=1).endswith("in blocks of keys")


@pytest.mark.parametrize("way", ["short", "tile"])
def test_the_lowest_finite_bias_is_not_minus_infinity(way):
    problem = with_every_term(attnbench.load_mask("dense:n=40"), "fp32", 1, 1, 1)
    tensors, (kernel, tuning) = reference.make_tensors(problem), WAYS[way]("fp32")
    tensors.bias[...], tensors.sinks[...] = np.finfo("f4").min, -np.inf
    kernel.prepare(problem, tensors, **tuning).call()
    np.testing.assert_allclose(tensors.out[0, 0], tensors.v[0, 0].cumsum(0) / np.arange(1, 41)[:, None], atol=1e-6)


@pytest.mark.parametrize(("way", "dtype"), [("rows", "fp64"), ("short", "fp32"), ("tile", "fp32")])
def test_biases_at_the_ends_of_the_type_keep_their_order_and_their_lse(way, dtype):
    problem = with_every_term(attnbench.load_mask("dense:n=40"), dtype, 1, 1, 1)
    tensors, (kernel, tuning) = reference.make_tensors(problem), WAYS[way](dtype)
    most = np.finfo(tensors.bias.dtype).max
    highest = (most * np.linspace(-1, 1, 40)).astype(most.dtype)  # each row's, on its diagonal
    tensors.bias[...], tensors.sinks[...] = -most, -np.inf
    np.fill_diagonal(tensors.bias[0, 0], highest)
    kernel.prepare(problem, tensors, **tuning).call()
    np.testing.assert_allclose(tensors.out, tensors.v, atol=1e-6)
    np.testing.assert_allclose(tensors.lse[0, 0], highest, rtol=1e-6)


def test_a_bias_does_not_hide_an_infinite_score():
    q, k, v = np.ones((3, 4, 8), np.float32)
    k[2] = np.inf
    out = attnbench.attention(q, k, v, causal=True, bias=np.zeros((4, 4), np.float32))
    assert np.isfinite(out).all(axis=1).tolist() == [True, True, False, False]


@pytest.mark.parametrize("cap", [1e-60, 0.01, 30, 1e6, 1e60])
def test_any_softcap_is_precise(cap):
    problem = replace(with_every_term(attnbench.load_mask("dense:n=40"), "fp32", 1, 1, 1), softcap=cap)
    kernel, tuning = WAYS["tile"]("fp32")
    reference.check(kernel, problem, **tuning)


@pytest.mark.parametrize(("way", "dtype"), [("short", "fp32"), ("short", "bf16"), ("tile", "fp32"), ("tile", "bf16")])
@pytest.mark.parametrize("poison", [np.nan, np.inf])
@pytest.mark.parametrize("tensor", [1, 2], ids=["k", "v"])
def test_a_bad_key_spoils_only_the_rows_that_attend_to_it(way, dtype, poison, tensor):
    kernel, tuning = WAYS[way](dtype)
    for m, n in (150, 150), (8, 20_000):  # the second is joined from pieces
        keep, arrays = np.random.default_rng(0).random((m, n)) < 0.5, inputs(dtype, m, n, 7, 9)
        call = attnbench.prepare(*arrays, keep, kernel=kernel.name, kernel_args=tuning, threads=2)
        clean = call()[0, 0].astype(float)
        arrays[tensor][0, 0, 101] = poison
        out = call()[0, 0].astype(float)
        assert np.array_equal(out[~keep[:, 101]], clean[~keep[:, 101]])
        if (tensor, poison) != (1, np.inf):  # which can be a score of -inf
            assert not np.isfinite(out[keep[:, 101]]).any()


def test_a_bias_of_minus_infinity_drops_a_bad_key():
    problem = with_every_term(attnbench.load_mask("dense:n=40"), "fp64", 1, 1, 1)
    tensors = reference.make_tensors(problem)
    tensors.bias[..., ::2, 7], tensors.k[0, 0, 7], tensors.v[0, 0, 7] = -np.inf, np.nan, np.nan
    reference.assert_right(problem, tensors, ROWS.prepare(problem, tensors, rows=1).call())
