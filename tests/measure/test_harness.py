"""The harness passes right kernels and fails each way of cheating."""

from dataclasses import replace

import numpy as np
import pytest

import attnbench
from tests.measure.plain import Plain, attend, weights

DTYPES = ["fp64", "fp32", "fp16", "bf16", "int8"]


def run(kernel, mask="causal:n=96", **options):
    (result,) = attnbench.run(mask, kernel=kernel, backend="cpu", warmup=1, iters=3, threads=1, **options)
    return result


def assert_wrong(result, words=""):
    assert result["status"] == "wrong"
    assert words in result["reason"]
    assert [result[name] for name in ("median_ms", "gflops", "gbps", "samples_ms")] == [None] * 4


@pytest.fixture
def saved(tmp_path):
    def save(m=96, n=96, d=32, change=lambda q, k, v: None):
        q, k, v = (np.random.default_rng(seed).standard_normal((rows, d)) for seed, rows in enumerate((m, n, n)))
        change(q, k, v)
        np.savez(tmp_path / "inputs.npz", q=q, k=k, v=v)
        return tmp_path / "inputs.npz"

    return save


def mean_of_v(problem, q, k, v):
    return attend(problem, 0 * q, k, v)


def swapped_columns(problem, q, k, v):
    return weights(problem, q, k)[..., np.arange(problem.n) ^ 1] @ v


def positive_v(q, k, v):
    v[:] = 10 + 0.01 * v


FORMULAS = {
    "mean of V": mean_of_v,
    "constant": lambda problem, q, k, v: np.full(v.shape, v.mean()),
    "no mask": lambda problem, *qkv: attend(replace(problem, masks=(attnbench.load_mask("dense:n=96"),)), *qkv),
    "swapped columns": swapped_columns,
}


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("layout", ["bhsd", "bshd", "packed"])
def test_a_right_kernel_passes(dtype, layout):
    result = run(Plain(), dtype=dtype, layout=layout, batch=2, heads=2, padding=0.3)
    assert result["status"] == "ok"
    assert len(result["samples_ms"]) == 3
    assert result["gflops"] == pytest.approx(4 * 64 * result["pairs"] / result["median_ms"] / 1e6, rel=1e-4)
    assert (result["relative_l1"] is None) == (dtype in ("fp64", "fp32"))


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("change", [lambda q, k, v: None, positive_v])
@pytest.mark.parametrize("formula", FORMULAS)
def test_wrong_formulas_fail(formula, change, dtype, saved):
    assert_wrong(run(Plain(FORMULAS[formula]), dtype=dtype, inputs=saved(change=change)))


def test_inputs_that_cannot_tell_are_backed_by_others(saved):
    inputs = saved(change=positive_v)
    assert_wrong(run(Plain(mean_of_v), dtype="bf16", inputs=inputs), "the harness's own inputs")
    assert [run(Plain(), dtype="bf16", inputs=x)["probed"] for x in (inputs, "normal")] == [True, False]


def one_nan(call, tensors):
    return lambda: (call(), tensors.out.__setitem__((0, 0, 77, 3), np.nan))[0]


def changes_input(call, tensors):
    return lambda: (call(), tensors.k.__setitem__((0, 0, 9, 0), 1))[0]


def replays(call, tensors):
    kept = []
    return lambda: kept[0] if kept else (kept.append(call().copy()), kept[0])[1]


@pytest.mark.parametrize(
    ("wrap", "dtype", "words"),
    [
        (one_nan, "fp32", "row 77 of head 0, batch item 0 holds NaN"),
        (lambda call, tensors: lambda: tensors.out, "fp32", "never written"),
        (lambda call, tensors: lambda: tensors.out, "int8", "is off by"),
        (changes_input, "fp16", "changed its input K"),
        (replays, "fp32", "rewritten in place"),
        (replays, "int8", "rewritten in place"),
        (lambda call, tensors: lambda: [], "fp32", "returned list"),
        (lambda call, tensors: lambda: call()[0], "fp32", "not float32 (1, 1, 96, 64)"),
    ],
)
def test_cheats_fail(wrap, dtype, words):
    kernel = Plain()
    kernel.wrap = wrap
    assert_wrong(run(kernel, dtype=dtype), words)


def test_spoilt_inputs_do_not_reach_the_next_kernel():
    vandal = Plain()
    vandal.wrap = changes_input
    assert [r["status"] for r in attnbench.run("causal:n=32", kernel=[vandal, Plain()], iters=1)] == ["wrong", "ok"]


def test_fp32_at_lower_precision_fails():
    assert_wrong(run(Plain(lambda problem, *qkv: attend(problem, *(x.astype("f2").astype("f8") for x in qkv)))))


def test_a_sampled_check_says_so():
    result = run(Plain(), check="rows:10")
    assert (result["status"], result["check"], result["checked_rows"]) == ("ok", "rows:10", 10)
    assert_wrong(run(Plain(mean_of_v), check="rows:10"))


def eight_bit(tile):
    """Probabilities rounded against the row's maximum in each tile of keys."""

    def formula(problem, q, k, v):
        p = weights(problem, q, k)
        for start in range(0, problem.n, tile):
            part = p[..., start : start + tile]
            step = np.maximum(part.max(-1, keepdims=True), 1e-300) / 255
            part[...] = np.rint(part / step) * step
        return p @ v / np.maximum(p.sum(-1, keepdims=True), 1e-300)

    return Plain(formula)


def first_key_holds(share):
    def change(q, k, v):
        q[:], k[:] = 0, 0
        q[:, 0], k[0, 0] = 1, np.log(share / (1 - share) * (len(k) - 1)) * q.shape[1] ** 0.5

    return change


def outliers(q, k, v):
    k[:, 3] = 8 * k[:, 3] + 30
    q[:, 3] *= 4
    v[:, 7] *= 30


def zeros(q, k, v):
    q[:], k[:], v[:] = 0, 0, 0


@pytest.mark.parametrize("kernel", [eight_bit(128), "numba-tile", "numba-rows"])
@pytest.mark.parametrize(
    ("m", "n", "change", "options"),
    [
        (96, 96, zeros, {}),
        (1, 1, positive_v, {}),
        (9, 9, positive_v, {"causal": True}),
        (1001, 503, lambda q, k, v: None, {"causal": True}),
        (2, 4096, first_key_holds(0.14), {}),
        (2, 128, first_key_holds(0.81), {}),
        (300, 300, outliers, {"padding": 0.2}),
    ],
)
def test_right_int8_kernels_pass_hard_inputs(kernel, m, n, change, options, saved):
    result = run(kernel, f"dense:n={n},m={m}", dtype="int8", inputs=saved(m, n, change=change), **options)
    assert result["status"] == "ok", result["reason"]


@pytest.mark.parametrize("kernel", ["numba-tile", "numba-rows"])
def test_a_fully_padded_item_in_int8(kernel):
    result = run(kernel, "dense:n=40", dtype="int8", lengths=[0, 33])
    assert (result["status"], result["pairs"]) == ("ok", 40 * 33)


def test_int8_against_the_whole_rows_maximum_fails(saved):
    inputs = saved(2, 4096, change=first_key_holds(0.14))
    assert_wrong(run(eight_bit(4096), "dense:n=4096,m=2", dtype="int8", inputs=inputs))


def test_zeros_in_late_rows_of_a_long_causal_mask_fail():
    """These are the first and the last rows of causal:n=262144. With uniform inputs the last round to zero."""
    lengths = np.r_[1:9, 262137:262145]
    mask = attnbench.Mask.from_ranges((16, 262144), 0, lengths)
    lazy = Plain(lambda *arguments: attend(*arguments) * (lengths < 100)[:, None])
    assert_wrong(run(lazy, mask, d=8, dtype="int8", inputs="uniform"), "the harness's own inputs")
    assert run(eight_bit(128), mask, d=8, dtype="int8", inputs="uniform")["status"] == "ok"


def test_the_record_has_int8s_scales_and_the_loss_shows_outliers(saved):
    plain = run("auto", dtype="int8", inputs=saved())
    path = saved(change=outliers)
    result, arrays = run("auto", dtype="int8", inputs=path), np.load(path)
    for name in "qkv":
        assert result[f"{name}_scale"] == pytest.approx(abs(arrays[name]).max() / 127)
    assert result["status"] == "ok"
    assert result["relative_l1"] > 3 * plain["relative_l1"]


def test_the_loss_is_against_unrounded_inputs(saved):
    path, seen = saved(), []
    result = run(Plain(lambda *all: seen.append(all) or attend(*all)), dtype="fp16", inputs=path)
    want = attend(seen[0][0], *(np.load(path)[name][None, None] for name in "qkv"))
    got = attend(*seen[0]).astype(np.float16).astype(float)
    assert result["relative_l1"] == pytest.approx(abs(got - want).sum() / abs(want).sum(), rel=1e-4)
    assert result["cosine"] == pytest.approx((got * want).sum() / np.linalg.norm(got) / np.linalg.norm(want), abs=1e-9)


@pytest.mark.parametrize(("d", "scale"), [(64, 4.0), (4096, 0.5), (1, 30.0)])
def test_the_tolerance_follows_large_scores(d, scale):
    assert run("auto", d=d, scale=scale)["status"] == "ok"
