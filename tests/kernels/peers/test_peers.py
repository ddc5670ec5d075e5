"""The PyTorch peers against a dense float64 formula. Those marked gpu run the same cases on CuPy arrays."""

import subprocess
import sys
from importlib.util import find_spec

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import attnbench
from attnbench.errors import InputError, TooLargeError, UnsupportedError
from attnbench.kernels.peers.base import TorchKernel, Way
from attnbench.kernels.peers.flex import classify_blocks
from attnbench.kernels.registry import find_kernel
from attnbench.masks import cells
from attnbench.masks.mask import Mask
from attnbench.problem.dtypes import FP16, FP32, FP64, INT8, dtype_of
from attnbench.problem.problem import Problem
from attnbench.problem.tensors import Tensors

needs_torch = pytest.mark.skipif(find_spec("torch") is None, reason="PyTorch is not installed")
FLEX = find_kernel("torch-flex", "cpu")
needs_flex = pytest.mark.skipif(bool(FLEX.unavailable()), reason=str(FLEX.unavailable()))
TOLERANCES = {np.float64: 1e-12, np.float32: 2e-5, np.float16: 5e-3, ml_dtypes.bfloat16: 4e-2}


def make_problem(masks, batch=1, heads=2, kv_heads=None, d=16, dv=None, dtype=FP32, padding=None, threads=1):
    masks = tuple(map(attnbench.load_mask, masks if isinstance(masks, list) else [masks]))
    return Problem(masks, batch, heads, kv_heads or heads, d, dv or d, dtype, 0.3, threads, padding)


def make_tensors(problem, upload=np.asarray):
    """In the bshd layout, so that nothing is contiguous."""
    rng, p = np.random.default_rng(0), problem
    shapes = (p.m, p.heads, p.d), (p.n, p.kv_heads, p.d), (p.n, p.kv_heads, p.dv), (p.m, p.heads, p.dv)
    return Tensors(*(upload(rng.normal(size=(p.batch, *s)).astype(p.dtype.stored)).swapaxes(1, 2) for s in shapes))


def on_host(array):
    return (array.get() if hasattr(array, "get") else array).astype(np.float64)


def reference(problem, tensors):
    q, k, v = map(on_host, tensors[:3])
    keep = np.array([[problem.mask_of(head).to_dense() for head in range(problem.heads)]])
    if problem.key_padding is not None:
        keep = keep & ~problem.key_padding[:, None, None]
    weights = np.exp(problem.scale * q @ k.repeat(problem.group, 1).swapaxes(2, 3)) * keep
    return weights @ v.repeat(problem.group, 1) / np.maximum(weights.sum(3, keepdims=True), 1e-300)


def check(kernel, problem, upload=np.asarray, **tuning):
    """Returns what the kernel chose. The inputs change after `prepare`, which must not have copied them."""
    tensors = make_tensors(problem, upload)
    prepared = kernel.prepare(problem, tensors, **tuning)
    for array in tensors[:3]:
        array[...] = upload((-on_host(array)[:, :, ::-1]).astype(problem.dtype.stored))
    out = prepared.call()
    assert (out.shape, out.dtype) == (tensors.out.shape, tensors.out.dtype)
    np.testing.assert_allclose(on_host(out), reference(problem, tensors), rtol=0, atol=TOLERANCES[out.dtype.type])
    return prepared.detail


def tails(n, *lengths):
    return np.arange(n) >= np.array(lengths)[:, None]


@st.composite
def problems(draw):
    m, n, batch, kv_heads, group = (draw(st.integers(1, most)) for most in (20, 20, 3, 2, 2))
    rng = np.random.default_rng(draw(st.integers(0, 99)))
    kinds = {
        "dense": lambda: np.ones((m, n), bool),
        "top-left": lambda: np.tri(m, n, dtype=bool),
        "bottom-right": lambda: np.tri(m, n, n - m, dtype=bool),
        "columns": lambda: np.tile(rng.random(n) < 0.6, (m, 1)),
        "random": lambda: rng.random((m, n)) < 0.2,
    }
    count = draw(st.sampled_from([1, 1, kv_heads * group]))
    masks = [Mask.from_dense(kinds[draw(st.sampled_from(list(kinds)))]()) for _ in range(count)]
    paddings = [None, rng.random((batch, n)) < 0.4, tails(n, *rng.integers(0, n + 1, batch))]
    d, dv = draw(st.sampled_from([(8, 8), (1, 1), (31, 31), (5, 12)]))
    dtype = dtype_of(np.empty(0, draw(st.sampled_from(list(TOLERANCES)))))
    return make_problem(masks, batch, kv_heads * group, kv_heads, d, dv, dtype, paddings[draw(st.integers(0, 2))])


@needs_torch
@pytest.mark.parametrize("name", ["torch-sdpa", "torch-flash", "torch-sparse"])
@settings(max_examples=60, deadline=None, derandomize=True)
@given(problem=problems())
def test_any_problem_is_right_or_declined(name, problem):
    kernel = find_kernel(name, "cpu")
    if kernel.unsupported(problem):
        assert name == "torch-flash"
        assert problem.d != problem.dv
        return
    with pytest.MonkeyPatch.context() as patch:
        for choice in (0, -1):  # whichever way a machine finds faster
            patch.setattr("attnbench.kernels.peers.bridge.Bridge.fastest", lambda _, calls, at=choice: calls[at])
            check(kernel, problem)


@needs_torch
@pytest.mark.parametrize(
    ("mask", "padding", "path"),
    [
        ("dense:n=24", None, "no mask"),
        ("causal:n=24", None, "is_causal"),
        (np.tri(9, 24, dtype=bool), None, "unused keys dropped, is_causal"),
        ("causal:n=24,m=9", None, "additive mask"),
        ("causal:n=24,m=1", None, "no mask"),
        ("causal:n=24", tails(24, 24, 7), "unused keys dropped, is_causal"),
        ("causal:n=24", ~tails(24, 3, 7), "additive mask"),
        ("dense:n=24", np.arange(48).reshape(2, 24) % 5 == 0, "unused keys dropped, no mask"),
        ("window:n=24,radius=2", None, "additive mask"),
    ],
)
def test_sdpa_gets_its_best_path(monkeypatch, mask, padding, path):
    monkeypatch.setattr("attnbench.kernels.peers.bridge.Bridge.fastest", lambda _, calls: calls[0])
    assert check(find_kernel("torch-sdpa", "cpu"), make_problem(mask, batch=2, padding=padding)) == path


@needs_torch
def test_a_peer_takes_the_thread_count_in_every_call():
    import torch

    problem = make_problem("dense:n=8", threads=3)
    call = find_kernel("torch-sdpa", "cpu").prepare(problem, make_tensors(problem)).call
    torch.set_num_threads(1)
    call()
    assert torch.get_num_threads() == 3
    torch.set_num_threads(1)


@needs_flex
def test_flex_with_formulas_padding_and_a_mask_for_each_head():
    window, mixed = map(attnbench.load_mask, ["window:n=150,m=70,left=90", "bigbird:n=150,m=70,block=8&causal"])
    problem = make_problem(
        [window, mixed, mixed, window], 2, 4, 2, padding=tails(150, 150, 100) | (np.arange(150) == 5)
    )
    assert check(FLEX, problem, block=32) == "formula, block 32"


@needs_flex
def test_flex_falls_back_to_bitmaps_for_a_rule_that_it_cannot_use(monkeypatch):
    monkeypatch.setattr(cells, "_LARGEST_DENSE_TABLE", 0)
    branching = attnbench.load_mask(lambda q, k: q > 70 and (q * k) % 7 < 3, shape=130)
    reach = [5]
    changed = attnbench.load_mask(lambda q, k: abs(q - k) <= reach[0], shape=130)
    reach[0] = 9
    for masks in ([branching, changed], changed):
        assert check(FLEX, make_problem(masks), block=64) == "lookup table, block 64"


@needs_flex
def test_flex_refuses_a_bad_block_size():
    with pytest.raises(InputError, match="block must be one of 16, 32"):
        check(FLEX, make_problem("causal:n=8"), block=50)


@settings(max_examples=40, deadline=None, derandomize=True)
@given(problem=problems(), block=st.integers(1, 6))
def test_flex_skips_no_block_with_an_entry_and_calls_none_full_that_is_not(problem, block):
    keep = np.array([[problem.mask_of(head).to_dense() for head in range(problem.heads)]])
    if problem.key_padding is not None:
        keep = keep & ~problem.key_padding[:, None, None]
    keep = np.pad(keep, [(0, 0), (0, 0), (0, -problem.m % block), (0, -problem.n % block)])
    tiles = keep.reshape(*keep.shape[:2], -1, block, keep.shape[3] // block, block)
    used, full = classify_blocks(problem, block)
    assert (full == tiles.all((3, 5))).all()
    assert (used >= tiles.any((3, 5))).all()
    assert problem.key_padding is not None or (used == tiles.any((3, 5))).all()


def test_flex_plans_a_composed_pattern_too_large_for_a_dense_mask():
    used, full = classify_blocks(make_problem("window:n=131072,radius=128+global:count=1&causal"), 128)
    assert full.sum() == 1024
    assert used.sum() == 3 * 1024 - 2 + 1022


@pytest.mark.parametrize(
    ("name", "backend", "problem", "reason"),
    [
        ("torch-sdpa", "cpu", {"dtype": INT8}, "no int8"),
        ("torch-flex", "cpu", {"dtype": FP64}, "no fp64"),
        ("torch-flex", "gpu", {"d": 8}, "16 or more"),
        ("torch-cudnn", "gpu", {}, "--dtype fp16"),
        ("torch-efficient", "gpu", {"dtype": FP64}, "no fp64"),
        ("torch-flash", "gpu", {"dtype": FP16}, "no mask but"),
    ],
)
def test_what_a_peer_cannot_do_has_a_reason(name, backend, problem, reason):
    assert reason in find_kernel(name, backend).unsupported(make_problem("window:n=64,radius=3", **problem))


def test_a_default_run_leaves_out_what_would_be_slow():
    small, dense, huge = map(make_problem, ["window:n=512,radius=3", "dense:n=512", "window:n=1000000,radius=3"])
    sdpa, sparse = find_kernel("torch-sdpa", "cpu"), find_kernel("torch-sparse", "cpu")
    assert [sdpa.impractical(small), sdpa.impractical(dense), sparse.impractical(small)] == [None] * 3
    assert "minutes" in sdpa.impractical(huge)
    assert "100%" in sparse.impractical(dense)
    assert "compiles" in FLEX.impractical(small)


@needs_torch
@pytest.mark.parametrize(
    ("error", "raised"),
    [
        (RuntimeError("No available kernel.\nMore"), UnsupportedError),
        (RuntimeError("CUDA out of memory. Tried to allocate 9 GiB"), TooLargeError),
        (RuntimeError("CUDA error: an illegal memory access"), RuntimeError),
        (KeyError("a fault of ours"), KeyError),
    ],
)
def test_a_refusal_by_pytorch_is_told_from_a_fault(error, raised):
    def build():
        raise error

    class Refusing(TorchKernel):
        def ways(self, *arguments):
            return [Way("only", build)]

    with pytest.raises(raised, match=error.args[0][:15]):
        check(Refusing("refusing", "cpu", ""), make_problem("dense:n=4"))


@needs_torch
def test_a_dense_mask_too_large_is_refused_with_its_size():
    problem = make_problem("window:n=2000000,radius=1", heads=1, d=1)
    with pytest.raises(TooLargeError, match=r"needs \d+ TB"):
        find_kernel("torch-sdpa", "cpu").prepare(problem, make_tensors(problem))


def test_listing_and_asking_do_not_import_torch():
    script = """
import sys, attnbench
from attnbench.kernels.registry import find_kernel, kernel_names
from attnbench.problem.dtypes import FP16
problem = attnbench.Problem((attnbench.load_mask("causal:n=9"),), 1, 1, 1, 16, 16, FP16, 1.0, 1)
peers = [find_kernel(name, at) for at in ("cpu", "gpu") for name in kernel_names(at) if name.startswith("torch-")]
for peer in peers:
    peer.unavailable(), peer.unsupported(problem), peer.impractical(problem)
print(len(peers), "torch" in sys.modules)
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True).split() == ["10", "False"]


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["sdpa", "cudnn", "flash", "efficient", "flex", "sparse"])
@pytest.mark.parametrize("mask", ["dense:n=256", "causal:n=256", "causal:n=256,m=64", "random:n=256,density=0.01"])
def test_on_a_gpu(name, mask):
    cupy = pytest.importorskip("cupy")
    kernel, problem = find_kernel(f"torch-{name}", "gpu"), make_problem(mask, batch=2, d=64, dtype=FP16)
    if reason := kernel.unavailable() or kernel.unsupported(problem):
        pytest.skip(reason)
    check(kernel, problem, cupy.asarray)
