"""Terms, masks for each item and the backward pass, against the formula in float64.

Each set of features is a variant to compile, so the sets are few, and all that a variant reads at run time is drawn.
"""

from dataclasses import replace

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from attnbench import Mask, Problem
from attnbench.kernels.cuda.kernels import HOPPER, ROWS, TILE
from attnbench.kernels.protocol import why_unsupported
from attnbench.problem.dtypes import BF16, FP16, FP32, FP64
from attnbench.problem.problem import Bias, EdgeBias
from tests.kernels.cuda.reference import to_host
from tests.kernels.reference import assert_right, converted, fill_forward_results, make_tensors, problems

TERMS = {"alibi": True, "softcap": 1.5, "sinks": True}
BACKWARD = {"backward": True}


def problem_of(
    dtype, m=70, n=90, d=16, dv=None, heads=2, kv_heads=2, masks=1, bias=None, edge_heads=0, seed=0, **features
):
    """Two batch items with different padding. `bias` names the axes of a bias in the stored type, among "bhmn"."""
    rng = np.random.default_rng(seed)
    keep = (rng.random((masks, m, n)) < 0.3) | (np.tri(m, n, dtype=bool) & (rng.random((masks, 1, 1)) < 0.5))
    keep[:, m // 2] = keep[:, :, n // 3] = False
    given = tuple(map(Mask.from_dense, keep))
    if edge_heads:
        features["edge_bias"], given = EdgeBias(edge_heads, given[0].csr()[0]), (given[0].causal(),)
    if bias is not None:
        shape = tuple(size if axis in bias else 1 for axis, size in zip("bhmn", (2, heads, m, n), strict=True))
        features["bias"] = Bias(shape, dtype.summed if "+" in bias else dtype.stored)
    return Problem(given, 2, heads, kv_heads, d, dv or d, dtype, 0.3, 1, rng.random((2, n)) < 0.2, **features)


def run(gpu, kernel, problem, tensors=None, **tuning):
    """Assert that the kernel is right. Returns its call and its tensors."""
    if reason := kernel.unavailable():
        pytest.skip(reason)
    assert why_unsupported(kernel, problem) is None
    tensors = converted(tensors or make_tensors(problem), gpu.upload)
    call = kernel.prepare(problem, tensors, **tuning).call
    assert_right(problem, tensors, call())
    return call, tensors


@pytest.mark.parametrize(("kernel", "dtype"), [(ROWS, FP64), (TILE, FP32), (TILE, BF16), (HOPPER, FP16)])
def test_all_forward_terms(gpu, kernel, dtype):
    for seed, axes in enumerate(["bhmn", "hn", "bm", ""]):
        masks = {"masks": 2 * (1 + seed % 2), "item_masks": True}
        run(gpu, kernel, problem_of(dtype, kv_heads=1, bias=axes, seed=seed, lse=True, **masks, **TERMS))
    keep = np.arange(1100) < np.array([[1100], [30], [0]])  # the first row is cut, on tensor cores too
    run(gpu, kernel, replace(problem_of(dtype, 3, 1100, bias="mn", lse=True, **TERMS), masks=(Mask.from_dense(keep),)))


@pytest.mark.parametrize("kernel", [ROWS, TILE])
def test_sinks_and_lse_beside_plain_scores(gpu, kernel):
    """With no term on them, the scores are exponents of two."""
    run(gpu, kernel, problem_of(FP16, sinks=True, lse=True))


def test_decoding_with_grouped_queries_writes_each_heads_lse(gpu):
    problem = problem_of(FP32, m=3, heads=4, lse=True, softcap=1.5)
    run(gpu, ROWS, problem, converted(make_tensors(problem), np.ascontiguousarray))


@pytest.mark.parametrize("edge_heads", [1, 2])
def test_an_edge_bias_follows_the_mask_as_it_was_given(gpu, edge_heads):
    run(gpu, ROWS, problem_of(FP32, edge_heads=edge_heads))


@pytest.mark.parametrize("kernel", [ROWS, TILE])
def test_the_lowest_finite_bias_still_gives_a_mean(gpu, kernel):
    problem = problem_of(FP16, bias="mn+")
    tensors = make_tensors(problem)
    tensors.q[:, :, 3], tensors.bias[:, :, 3], tensors.bias[:, :, 4] = 0, 0, -np.inf
    call, tensors = run(gpu, kernel, problem, tensors)
    mean = to_host(tensors.out).copy()
    tensors.q[:, :, 3], tensors.bias[:, :, 3] = 1, np.finfo(np.float32).min
    call()
    np.testing.assert_array_equal(to_host(tensors.out), mean)


@pytest.mark.parametrize(
    ("kernel", "dtype", "d", "dv"),
    [(ROWS, FP32, 16, 16), (ROWS, BF16, 31, 8), (TILE, FP16, 16, 16), (TILE, BF16, 31, 72), (TILE, FP16, 256, 128)],
)
def test_backward(gpu, kernel, dtype, d, dv):
    run(gpu, kernel, problem_of(dtype, 70, 40 if d > 100 else 90, d, dv, masks=2, **BACKWARD))


@pytest.mark.parametrize(("d", "dv"), [(1031, 8), (8, 1031)])
def test_backward_on_heads_wider_than_a_block(gpu, d, dv):
    run(gpu, ROWS, replace(problem_of(FP64, 4, 6, d, dv, heads=1, kv_heads=1, **BACKWARD), scale=d**-0.5))


@pytest.mark.parametrize("axes", ["bhmn", "mn", "hmn", "bmn", "n", "bhn", "hm", ""])
def test_every_terms_gradient(gpu, axes):
    wanted = {"term_gradients": ("bias", "edge_bias", "sinks"), "edge_heads": 4 if "h" in axes else 1}
    run(gpu, ROWS, problem_of(FP64, 20, 30, 4, heads=4, bias=axes, **wanted, **TERMS, **BACKWARD), piece=5)


@pytest.mark.parametrize("kernel", [ROWS, TILE])
def test_backward_with_terms_groups_and_cut_rows_gives_the_same_bits(gpu, kernel):
    keep = np.eye(1100, dtype=bool)
    keep[3] = keep[:, 7] = True
    features = {"bias": "hn", "term_gradients": ("sinks",), **TERMS, **BACKWARD}
    problem = problem_of(FP16, 1100, 1100, 8, kv_heads=1, **features)
    problem = replace(problem, masks=(Mask.from_dense(keep),), batch=1, key_padding=None)
    tensors = make_tensors(problem)
    tensors.grad_q, tensors.grad_k, tensors.grad_v = (x.copy() for x in (tensors.q, tensors.k, tensors.v))
    call, tensors = run(gpu, kernel, problem, tensors)
    outputs = tensors.grad_q, tensors.grad_k, tensors.grad_v, tensors.grad_sinks
    first = [to_host(x).tobytes() for x in outputs]
    call()
    assert [to_host(x).tobytes() for x in outputs] == first


@pytest.mark.parametrize("kernel", [ROWS, TILE])
def test_backward_with_a_mask_for_each_item(gpu, kernel):
    run(gpu, kernel, problem_of(FP16, masks=4, item_masks=True, **BACKWARD))


@pytest.mark.parametrize(("name", "value"), [("q", np.nan), ("k", np.nan), ("v", np.nan), ("v", np.inf)])
@pytest.mark.parametrize(
    ("kernel", "features"),
    [(TILE, {}), (HOPPER, {}), (ROWS, {"bias": "mn+"}), (TILE, {"bias": "mn+"}), (ROWS, BACKWARD), (TILE, BACKWARD)],
)
def test_nan_stays_within_the_mask(gpu, kernel, features, name, value):
    """Two documents share every window. With a bias, -inf drops some entries of the spoiled key too."""
    documents = np.arange(40) < 25
    problem = problem_of(FP16, 40, 40, **features)
    problem = replace(problem, masks=(Mask.from_dense(documents[:, None] == documents).causal(),))
    tensors = make_tensors(problem)
    getattr(tensors, name)[:, :, 27, 1] = value
    tensors.k.swapaxes(1, 2)[problem.key_padding] = tensors.v.swapaxes(1, 2)[problem.key_padding] = np.nan
    if problem.backward:
        fill_forward_results(problem, tensors)
    _, tensors = run(gpu, kernel, problem, tensors)
    assert np.isfinite(to_host(tensors.grad_k if problem.backward else tensors.out)[:, :, :25]).all()


@pytest.mark.parametrize(
    ("kernel", "dtype", "features"),
    [
        (TILE, "fp16", ["item_masks", "backward"]),
        (ROWS, "fp32", ["item_masks", "edge_bias", "backward", "term_gradients"]),
    ],
)
@settings(max_examples=60, deadline=None, derandomize=True, suppress_health_check=list(HealthCheck))
@given(data=st.data())
def test_any_masks_padding_and_groups(gpu, kernel, dtype, features, data):
    run(gpu, kernel, data.draw(problems(features, [dtype], [(16, 16)])), **{"piece": 7} if kernel is ROWS else {})


def test_a_spoiled_piece_of_a_cut_row_is_redone(gpu):
    keep = np.ones((3, 1100), bool)
    keep[:2, 700] = False
    problem = replace(problem_of(FP16, 3, 1100), masks=(Mask.from_dense(keep),), key_padding=None, scale=0.1)
    tensors = make_tensors(problem)
    tensors.v[:, :, 700] = np.nan
    run(gpu, TILE, problem, tensors)
