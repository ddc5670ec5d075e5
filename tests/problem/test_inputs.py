import numpy as np
import pytest

import attnbench
from attnbench import InputError, Problem, load_mask
from attnbench.measure.operations import Forward
from attnbench.problem.dtypes import BF16, FP32
from attnbench.problem.inputs import draw_inputs
from attnbench.problem.layouts import allocate


def problem(dtype=FP32, layout="bhsd"):
    return Problem((load_mask("dense:n=50"),), 2, 3, 3, 8, 8, dtype, 1.0, 1, None, layout)


@pytest.mark.parametrize(
    ("layout", "strides"), [("bhsd", (1200, 400, 8, 1)), ("bshd", (1200, 8, 24, 1)), ("packed", (3600, 8, 72, 1))]
)
def test_layouts(layout, strides):
    operation = Forward(problem(layout=layout))
    tensors = allocate(operation.problem, operation.inputs | operation.outputs)
    assert {tuple(step // 4 for step in x.strides) for x in tensors[:3]} == {strides}
    assert tensors.q.ctypes.data % 64 == tensors.out.ctypes.data % 64 == 0


def test_inputs_follow_the_seed_and_not_the_type():
    def draw(dtype, *how):
        return draw_inputs(problem(dtype), Forward(problem(dtype)).inputs, *how)

    first, again, other = draw(FP32), draw(BF16), draw(FP32, "uniform", 1)
    np.testing.assert_array_equal(first["k"], again["k"])
    assert abs(np.corrcoef(first["q"].ravel(), first["k"].ravel())[0, 1]) < 0.1
    assert first["v"].std() == pytest.approx(1, abs=0.1)
    assert -1 <= other["q"].min() < -0.99 < 0.99 < other["q"].max() <= 1


def test_supplied_inputs_give_the_sizes_and_unused_keys_may_hold_nan(tmp_path):
    q, k, v = np.random.default_rng(0).random((4, 6, 5)), np.ones((2, 9, 5)), np.ones((2, 9, 3))
    k[:, 8] = v[:, 8] = np.nan
    np.savez(tmp_path / "x.npz", Q=q, K=k, V=v)
    options = {"inputs": tmp_path / "x.npz", "kernel": "auto", "backend": "cpu", "iters": 1}
    for result in attnbench.run("dense:n=9,m=6", lengths=8, dtype=["fp32", "int8"], **options):
        assert [result[name] for name in ("status", "batch", "heads", "kv_heads", "d", "dv")] == ["ok", 1, 4, 2, 5, 3]
    with pytest.raises(InputError, match="k holds NaN"):
        attnbench.run("dense:n=9,m=6", **options)


@pytest.mark.parametrize(
    ("arrays", "words"),
    [
        ({"q": np.ones((4, 2)), "k": np.ones((4, 2))}, "must hold arrays named q, k and v"),
        (dict.fromkeys("qkv", np.ones((5, 2))), r"q is \(1, 1, 5, 2\)"),
        (dict.fromkeys("qkv", np.full((4, 2), 1e6)), "too large for fp16"),
        (dict.fromkeys("qkv", np.ones((4, 2), complex)), "real numbers"),
        (dict.fromkeys("qkv", np.ones((4, 2), object)), "cannot be read"),
    ],
)
def test_bad_supplied_inputs(tmp_path, arrays, words):
    np.savez(tmp_path / "x.npz", **arrays)
    with pytest.raises(InputError, match=rf"x\.npz: .*{words}"):
        attnbench.run("dense:n=4", inputs=tmp_path / "x.npz", dtype="fp16")


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"d": 0}, "d: should be greater than or equal to 1"),
        ({"head": 2}, "did you mean heads"),
        ({"dtype": "fp8"}, "should be 'fp64'"),
        ({"scale": float("nan")}, "finite"),
        ({"check": "rows:0"}, "rows:N"),
        ({"heads": 3, "kv_heads": 2}, "must divide"),
        ({"lengths": [1, 2], "batch": 3}, "2 given for a batch of 3"),
        ({"lengths": 9}, "more than the mask's 8 keys"),
        ({"layout": "packed", "dv": 3}, "one shape"),
        ({"kernel": "numba-til"}, "did you mean numba-tile"),
        ({"kernel": "numba-tile", "kernel_arg": {"tiles": 3}}, "did you mean tile"),
        ({"batch": 10**6, "heads": 10**6}, "needs .* PB of memory"),
    ],
)
def test_bad_options(options, words):
    with pytest.raises(InputError, match=words):
        attnbench.run("dense:n=8", **options)


def test_a_mask_for_each_head():
    (result,) = attnbench.run([np.eye(6, dtype=bool), np.ones((6, 6), bool)], kernel="auto", backend="cpu", iters=1)
    assert [result[name] for name in ("status", "heads", "nnz", "pairs")] == ["ok", 2, 42, 42]


def test_quantise_says_what_it_takes():
    with pytest.raises(attnbench.InputError, match="NumPy or CuPy array, not list"):
        attnbench.quantise([1.0])
