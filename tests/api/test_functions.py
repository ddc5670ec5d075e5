import gc
import itertools
import weakref

import numpy as np
import pytest
import scipy.sparse

import attnbench
from attnbench.cores import THREAD_LIMIT
from attnbench.stages import record_stages
from tests.kernels.cpu.formula import TOLERANCE, inputs, worst_error


@pytest.mark.parametrize("axes", [2, 3, 4])
def test_leading_axes_are_optional(axes):
    q, k, v = inputs("fp32", 9, 20, 8, 5)
    out = attnbench.attention(*(x[(0,) * (4 - axes)] for x in (q, k, v)))
    assert out.shape == (1, 1, 9, 5)[-axes:]
    assert worst_error(out.reshape(1, 1, 9, 5), q, k, v, True) < 2e-5


def test_every_way_of_giving_a_mask_agrees(tmp_path):
    q, k, v = inputs("fp32", 40, 40, 8, 8)
    keep = abs(np.arange(40)[:, None] - np.arange(40)) <= 3
    np.save(tmp_path / "band.npy", keep)
    sources = [keep, scipy.sparse.coo_array(keep), "window:radius=3", "window:n=40,radius=3", tmp_path / "band.npy"]
    for source in [*sources, attnbench.load_mask(keep), [keep], lambda query, key: abs(query - key) <= 3]:
        assert worst_error(attnbench.attention(q, k, v, source), q, k, v, keep) < 2e-5


def test_a_changed_file_or_array_is_read_again(tmp_path):
    q, k, v = inputs("fp32", 8, 8, 8, 8)
    keep, path = np.eye(8, dtype=bool), tmp_path / "mask.npy"
    for _ in range(2):
        np.save(path, keep)
        for source in (keep, str(path)):
            assert worst_error(attnbench.attention(q, k, v, source), q, k, v, keep) < 2e-5
        keep[:, 0] = True


def test_each_head_has_its_own_mask():
    q, k, v = inputs("fp32", 50, 60, 8, 8, batch=2, heads=4, kv_heads=2)
    first, second, third = np.random.default_rng(0).random((3, 50, 60)) < [[[0.1]], [[0.9]], [[0.5]]]
    masks = [first, second, third, first]
    out = attnbench.attention(q, k, v, masks, causal=True)
    assert worst_error(out, q, k, v, np.stack(masks) & np.tri(50, 60, 10, dtype=bool)) < 2e-5


def test_causal_may_leave_rows_or_the_whole_mask_empty():
    q, k, v = inputs("fp32", 5, 2, 8, 8)
    assert worst_error(attnbench.attention(q, k, v, causal=True), q, k, v, np.tri(5, 2, -3, dtype=bool)) < 2e-5
    for kernel in ("auto", "numba-tile", "numba-rows"):
        assert not attnbench.attention(q, k, v, np.eye(5, 2, dtype=bool), causal=True, kernel=kernel).any()


@pytest.mark.parametrize(
    "view",
    [
        np.asfortranarray,
        lambda x: x[:, :, ::-1],
        lambda x: x[..., ::2],
        lambda x: x.swapaxes(1, 2).copy().swapaxes(1, 2),
    ],
    ids=["fortran", "reversed", "every-other-channel", "bshd"],
)
def test_a_prepared_call_reads_any_view_afresh(view):
    q, k, v = map(view, inputs("fp32", 30, 30, 16, 16, heads=2, kv_heads=2))
    call = attnbench.prepare(q, k, v)
    call()
    for x in (q, k, v):
        x *= -1.5
    assert worst_error(call(), q, k, v, True) < 2e-5


def test_a_prepared_call_keeps_what_it_needs_alive():
    def make():
        return (*inputs("fp32", 300, 300, 64, 64), "random:n=300,density=0.3", False, np.arange(300) % 2 == 0)

    call, want = attnbench.prepare(*make()), attnbench.attention(*make())
    gc.collect()
    litter = [np.full((300, 64), np.nan, np.float32) for _ in range(20)] + [np.ones(300, bool) for _ in range(20)]
    assert np.array_equal(call(), want), len(litter)


def test_a_mask_keeps_its_plan_whatever_the_padding():
    q, k, v = inputs("fp32", 64, 64, 8, 8)
    mask = attnbench.load_mask("random:n=64,density=0.2")
    with record_stages() as first:
        attnbench.attention(q, k, v, mask, causal=True)
    with record_stages() as second:
        attnbench.attention(q, k, v, mask, causal=True, key_padding=np.arange(64) > 50)
    assert "plan" in first
    assert "plan" not in second


class Spy(attnbench.Kernel):
    """Notes each problem that it plans, and computes nothing."""

    features = ("item_masks",)

    def __init__(self):
        self.problems = []

    def plan(self, problem):
        self.problems.append(problem)
        return lambda tensors: attnbench.Prepared(lambda: None)


def test_the_harness_limits_the_default_threads(monkeypatch):
    monkeypatch.setenv(THREAD_LIMIT, "7")
    attnbench.attention(X, X, X, kernel=(spy := Spy()))
    attnbench.attention(X, X, X, kernel=spy, threads=3)
    assert [problem.threads for problem in spy.problems] == [7, 3]


@pytest.mark.parametrize("padded_only", [False, True])
def test_each_batch_item_has_its_own_mask(padded_only):
    q, k, v = inputs("fp32", 12, 12, 8, 8, batch=3, heads=2)
    keep = np.tri(12, dtype=bool) & (np.arange(12) < np.array([12, 5, 9])[:, None, None, None])
    keep[1, 0, 0, 1] = not padded_only
    for mask in (keep, keep.tolist()):
        assert worst_error(attnbench.prepare(q, k, v, mask)(), q, k, v, keep) < 2e-5
    attnbench.attention(q, k, v, keep, kernel=(spy := Spy()))
    assert len(spy.problems[0].masks) == (1 if padded_only else 3)


def test_plans_are_stored_but_do_not_keep_masks_alive_for_ever():
    def planned(mask, scale):
        with record_stages() as stages:
            attnbench.attention(X, X, X, mask, scale=scale, kernel="numpy-dense")
        return "plan" in stages

    mask = attnbench.load_mask(np.eye(4, dtype=bool)[::-1])
    assert [planned(mask, 0.5), planned(mask, 0.5), planned(mask, 0.25)] == [True, False, True]
    reference = weakref.ref(mask)
    del mask
    assert all(planned(None, 1 + scale / 7) for scale in range(64))
    gc.collect()
    assert reference() is None


@pytest.mark.parametrize("kernel", ["auto", "numpy-dense"])
@pytest.mark.parametrize(("batch", "m", "n"), [(0, 3, 4), (2, 0, 4), (2, 3, 0), (2, 3, 4)])
def test_nothing_to_attend_to_gives_zeros(batch, m, n, kernel):
    q, k, v = inputs("fp32", m, n, 8, 5, batch, heads=2)
    options = {"mask": scipy.sparse.csr_array((m, n)), "sinks": np.float32([1, 2]), "kernel": kernel}
    out, lse = attnbench.attention(q, k, v, return_lse=True, **options)
    assert np.array_equal(out, np.zeros((batch, 2, m, 5)))
    assert np.array_equal(lse, np.broadcast_to([[1], [2]], (batch, 2, m)))
    found = attnbench.attention_backward(out + 1, q, k, v, out, lse, **options)
    assert all(np.array_equal(x, np.zeros_like(of)) for x, of in zip(found[:3], (q, k, v), strict=True))
    assert found.sinks.tolist() == [0, 0]


def test_gradients_have_their_inputs_shapes_and_match_finite_differences():
    random, keep = np.random.default_rng(0), np.random.default_rng(1).random((4, 6)) < 0.7
    shapes = {"q": (2, 4, 3), "k": (1, 6, 3), "v": (1, 6, 2), "bias": 6, "edge_bias": keep.sum(), "sinks": 2}
    given = {name: random.standard_normal(shape) for name, shape in shapes.items()}
    given["bias"] = np.broadcast_to(given["bias"], (4, 6))
    options = {"mask": keep, "causal": True, "alibi": True, "softcap": 2, "kernel": "numpy-dense"}
    (out, lse), grad = attnbench.attention(**given, **options, return_lse=True), random.standard_normal((2, 4, 2))
    found = attnbench.attention_backward(grad, out=out, lse=lse, **given, **options)
    for name, x in given.items():
        step = 1e-6 * random.standard_normal(x.shape)
        above, below = (attnbench.attention(**given | {name: moved}, **options) for moved in (x + step, x - step))
        assert getattr(found, name).shape == x.shape
        assert np.vdot(getattr(found, name), step) == pytest.approx(np.vdot(grad, above - below) / 2, rel=1e-6)
    fewer = attnbench.attention_backward(grad, out=out, lse=lse, **given, **options, term_gradients=["sinks"])
    assert [x is None for x in fewer[3:]] == [True, True, False]


def test_a_prepared_call_reads_terms_of_another_type_afresh():
    q, k, v = inputs("fp32", 4, 4, 8, 8)
    bias = np.zeros((4, 4))
    call = attnbench.prepare(q, k, v, bias=bias, kernel="numpy-dense")
    bias[np.triu_indices(4, 1)] = -np.inf
    assert worst_error(call(), q, k, v, np.tri(4, dtype=bool)) < 2e-5


def test_int8_is_calibrated_or_takes_a_scale():
    q, k, v = inputs("int8", 64, 64, 32, 32)
    calibrated = attnbench.attention(q, k, v)
    assert calibrated.values.dtype == np.int8
    assert abs(calibrated.values).max() >= 120
    assert worst_error(calibrated, q, k, v, True) < 8e-2
    clipped = attnbench.attention(q, k, v, out_scale=calibrated.scale / 4)
    assert clipped.scale == calibrated.scale / 4
    assert abs(clipped.values - np.clip(4.0 * calibrated.values, -127, 127)).max() <= 3


X = np.zeros((2, 4, 8), np.float32)


@pytest.mark.parametrize(
    ("arrays", "options", "message"),
    [
        ((X, X, X.tolist()), {}, "NumPy arrays"),
        ((X, X, X.astype(float)), {}, "one type"),
        ((X.astype(int),) * 3, {}, "not int64"),
        ((X.astype(np.int8),) * 3, {}, "quantise"),
        ((X, X, X[0]), {}, "axes"),
        ((X, X[..., :4], X), {}, "must be \\(batch"),
        ((X, X, X[..., :0]), {}, "at least one head and channel"),
        ((X, X, X), {"bias": np.zeros((4, 5))}, "bias must broadcast to .*2, 4, 4"),
        ((X, X, X), {"bias": np.zeros((1, 1, 1, 4, 4))}, "bias must broadcast"),
        ((X, X, X), {"bias": np.ones((4, 4), bool)}, "go in `mask`"),
        ((X, X, X), {"bias": np.ones((4, 4), int)}, "bias must be floats"),
        ((X, X, X), {"bias": [[0.0], [0.0, 1.0]]}, "bias cannot be read"),
        ((X, X, X), {"mask": "causal", "edge_bias": np.zeros(16)}, "10 entries"),
        ((X, X, X), {"mask": ["causal", "dense"], "edge_bias": np.zeros(10)}, "one mask for all"),
        ((X, X, X), {"alibi": np.ones(3)}, "alibi must be one number for each head"),
        ((X, X, X), {"alibi": "yes"}, "alibi must be floats"),
        ((X, X, X), {"sinks": 1.0}, "sinks must be one number for each head"),
        ((X, X, X), {"softcap": 0}, "softcap must be a positive"),
        ((X, X, X), {"softcap": np.inf}, "softcap must be a positive"),
        ((X[:1], X, X), {}, "must divide"),
        ((X, X, X), {"mask": "dense:n=5"}, "5 x 5"),
        ((X, X, X), {"mask": ["causal"] * 3}, "3 masks for 2 heads"),
        ((X, X, X), {"key_padding": np.ones(4, int)}, "booleans"),
        ((X, X, X), {"key_padding": np.ones(5, bool)}, "key_padding must be"),
        ((X, X, X), {"scale": np.nan}, "finite"),
        ((X, X, X), {"scale": "big"}, "scale"),
        ((X, X, X), {"threads": 0}, "threads"),
        ((X, X, X), {"threads": 1.5}, "threads"),
        ((X, X, X), {"kernel": "numba-tiles"}, "did you mean numba-tile"),
        ((X, X, X), {"kernel": "torch-cudnn"}, "does not run on NumPy"),
        ((X, X, X), {"kernel_args": {"tile": 16}}, "no tuning value"),
        ((attnbench.quantise(X),) * 3, {"alibi": True}, "alibi in int8"),
        ((X, X, X), {"out_scale": 1.0}, "int8 only"),
    ],
)
def test_bad_arguments_are_named(arrays, options, message):
    with pytest.raises(ValueError, match=message):
        attnbench.attention(*arrays, **options)


@pytest.mark.parametrize(
    ("changed", "message"),
    [
        ({"grad": X[0]}, "grad must be float32 of shape .2, 4, 8"),
        ({"out": X.astype(float)}, "out must be float32"),
        ({"lse": None}, "lse must be float32 of shape .2, 4.*not NoneType"),
        ({"term_gradients": ["bias"]}, "if that is given"),
        (dict.fromkeys("qkv", attnbench.quantise(X)), "int8 has no backward pass"),
    ],
)
def test_bad_arguments_of_the_backward_pass_are_named(changed, message):
    with pytest.raises(attnbench.InputError, match=message):
        attnbench.attention_backward(**dict.fromkeys(["grad", "q", "k", "v", "out"], X) | {"lse": X[..., 0]} | changed)


def test_a_missing_mask_file_is_not_found():
    with pytest.raises(FileNotFoundError):
        attnbench.attention(X, X, X, "no/such.mtx")


@pytest.mark.parametrize("masked", [False, True])
def test_repeated_calls_follow_their_arrays_and_arguments(masked):
    keep = np.random.default_rng(0).random((3, 40)) < 0.7 if masked else np.ones((3, 40), bool)
    mask, earlier = attnbench.load_mask(keep) if masked else None, []
    views = [lambda x: x, lambda x: x.swapaxes(1, 2).copy().swapaxes(1, 2), np.asfortranarray]
    forms = itertools.product(views, ["fp32", "fp16", "bf16"], [False, True], [None, 0.5])
    for seed, (view, dtype, causal, scale) in enumerate([form for form in forms for _ in range(3)] * 2):
        q, k, v = map(view, inputs(dtype, 3, 40, 8, 5, heads=4, kv_heads=2, seed=seed))
        out = attnbench.attention(q, k, v, mask, causal, scale=scale)
        kept = keep & np.tri(3, 40, 37, dtype=bool) if causal else keep
        assert worst_error(out, q, k, v, kept, scale) < TOLERANCE[dtype]
        earlier.append((out, out.copy()))
    assert all(np.array_equal(*pair) for pair in earlier)


def test_attention_keeps_no_tensor_alive():
    q = np.ones((4, 8), np.float32)
    references = weakref.ref(q), weakref.ref(attnbench.attention(q, q, q).base)
    del q
    gc.collect()
    assert [reference() for reference in references] == [None, None]
