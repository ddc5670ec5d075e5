"""The PyTorch peers against the float64 formula. Those marked gpu run the same cases on CuPy arrays."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from importlib.util import find_spec
from unittest import mock

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import attnbench
from attnbench.errors import InputError, TooLargeError, UnsupportedError
from attnbench.kernels.peers.base import Peer, Way
from attnbench.kernels.peers.bridge import Bridge
from attnbench.kernels.peers.flex_masks import classify_blocks
from attnbench.kernels.peers.torch_base import TorchPeer
from attnbench.kernels.protocol import why_unsupported
from attnbench.kernels.registry import find_kernel
from attnbench.masks import cells
from attnbench.problem.dtypes import FP16, FP32, FP64, INT8
from attnbench.problem.problem import Bias, EdgeBias, Problem
from attnbench.stages import record_stages
from tests.kernels.reference import assert_right, check, make_tensors, problems

needs_torch = pytest.mark.skipif(find_spec("torch") is None, reason="PyTorch is not installed")
SDPA, FLEX = find_kernel("torch-sdpa", "cpu"), find_kernel("torch-flex", "cpu")
needs_flex = pytest.mark.skipif(bool(FLEX.unavailable()), reason=str(FLEX.unavailable()))


def make_problem(masks, batch=1, heads=2, kv_heads=None, d=16, dv=None, dtype=FP32, padding=None, threads=1):
    masks = tuple(map(attnbench.load_mask, masks if isinstance(masks, list) else [masks]))
    return Problem(masks, batch, heads, kv_heads or heads, d, dv or d, dtype, 0.3, threads, padding)


def with_terms(problem, **features):
    bias, edge_bias = (
        Bias((1, problem.heads, problem.m, problem.n), FP32.stored),
        EdgeBias(1, problem.masks[0].csr()[0]),
    )
    return replace(problem, bias=bias, edge_bias=edge_bias, alibi=True, softcap=2.0, **features)


def tails(n, *lengths):
    return np.arange(n) >= np.array(lengths)[:, None]


@needs_torch
@pytest.mark.parametrize(("name", "examples"), [("torch-sdpa", 150), ("torch-flash", 20), ("torch-sparse", 50)])
def test_any_problem_is_right_or_declined(name, examples):
    kernel = find_kernel(name, "cpu")

    @settings(max_examples=examples, deadline=None, derandomize=True)
    @given(problem=problems(kernel.features, chance=0.3))
    def check_each_way(problem):
        if why_unsupported(kernel, problem):
            assert name != "torch-sparse"
            assert problem.d != problem.dv
            return
        for choice in (0, -1):  # whichever way a machine finds faster
            with mock.patch.object(Peer, "fastest", return_value=choice):
                check(kernel, replace(problem, threads=1))

    check_each_way()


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
        ("causal:n=24", ~tails(24, 3, 7), "additive mask, is_causal"),
        ("dense:n=24", np.arange(48).reshape(2, 24) % 5 == 0, "unused keys dropped, no mask"),
        ("window:n=24,radius=2", None, "additive mask"),
    ],
)
def test_sdpa_gets_its_best_path(monkeypatch, mask, padding, path):
    monkeypatch.setattr(Peer, "fastest", lambda _, calls: 0)
    assert check(SDPA, make_problem(mask, batch=2, padding=padding)) == path


@needs_torch
@pytest.mark.parametrize("backward", [False, True])
def test_sdpa_reads_a_bias_in_place_where_nothing_is_added_to_it(backward):
    problem = replace(make_problem("causal:n=24"), bias=Bias((1, 2, 24, 24), FP32.stored), backward=backward)
    assert check(SDPA, problem) == "the bias as given, is_causal"


@needs_torch
def test_cudnn_is_not_given_a_mask_that_pytorch_would_build_in_every_call():
    problem = make_problem("causal:n=24,m=9", dtype=FP16)
    bridge = Bridge(problem)
    lower_right, table = find_kernel("torch-cudnn", "gpu").torch_ways(problem, bridge)
    with pytest.raises(UnsupportedError, match="again in every call"):
        lower_right.plan()(bridge.share(make_tensors(problem)))
    assert table.detail == "additive mask"


@needs_torch
def test_a_backward_call_runs_no_forward_pass():
    from torch.profiler import profile

    problem = replace(make_problem("window:n=24,radius=2"), backward=True)
    call = SDPA.prepare(problem, make_tensors(problem)).call
    with profile() as profiler:
        call()
    attention_operators = {event.name for event in profiler.events() if "scaled_dot_product" in event.name}
    assert attention_operators == {"aten::_scaled_dot_product_flash_attention_for_cpu_backward"}


@needs_torch
def test_sdpa_gives_lse_under_a_callers_inference_mode():
    import torch

    with torch.inference_mode():
        check(SDPA, replace(make_problem("window:n=24,radius=2"), lse=True))


@needs_torch
def test_a_plan_chooses_once_and_binds_any_tensors(monkeypatch):
    monkeypatch.setattr(Peer, "fastest", fastest := mock.Mock(return_value=1))
    problem = make_problem("dense:n=24", batch=2, padding=tails(24, 24, 7))
    bind = SDPA.plan(problem)
    for seed in (1, 2):
        prepared = bind(tensors := make_tensors(problem, seed))
        assert_right(problem, tensors, prepared.call())
        assert (prepared.detail, fastest.call_count) == ("additive mask", 1)


def test_the_fastest_way_is_kept_though_it_was_disturbed_once(monkeypatch):
    times = [iter([9]), iter([5, 2, 2]), iter([3, 3, 3])]
    monkeypatch.setattr(Peer, "seconds_a_call", lambda _, call: call())
    assert Peer().fastest([partial(next, each, 99) for each in times]) == 1


@needs_torch
def test_sparse_marks_its_stages():
    problem = make_problem("window:n=24,radius=2")
    call = find_kernel("torch-sparse", "cpu").prepare(problem, make_tensors(problem)).call
    with record_stages() as seconds:
        call()
    assert list(seconds) == ["scores", "softmax", "values"]


class OneWay(TorchPeer):
    def __init__(self, call):
        super().__init__("one-way", "cpu", "")
        self.call = call

    def torch_ways(self, problem, bridge):
        return [Way("only", lambda: lambda tensors: lambda: {"out": self.call() or tensors.q})]

    def prepared(self, threads=1):
        problem = make_problem("dense:n=4", threads=threads)
        return self.prepare(problem, make_tensors(problem))


@needs_torch
def test_calls_take_the_problems_thread_count_and_leave_pytorchs_alone():
    import torch

    before, seen = torch.get_num_threads(), []
    calls = [OneWay(lambda: seen.append(torch.get_num_threads())).prepared(before + more).call for more in (1, 2)]
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(lambda call: [call() for _ in range(20)], calls))
    assert sorted(seen) == [before + 1] * 21 + [before + 2] * 21
    with ThreadPoolExecutor(1) as pool:  # a new thread starts from the count that was set last
        assert pool.submit(torch.get_num_threads).result() == torch.get_num_threads() == before


@needs_flex
def test_flex_with_every_term():
    assert check(FLEX, with_terms(make_problem("window:n=70,m=40,left=9")), block=32) == "formula, block 32"


@needs_flex
@pytest.mark.parametrize("backward", [False, True])
def test_what_flex_has_only_on_a_gpu_is_right_in_pytorchs_reference_form(monkeypatch, backward):
    import torch
    from torch.nn.attention import flex_attention

    monkeypatch.setattr(flex_attention, "_validate_device", lambda q, k, v: None)
    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend="aot_eager"))
    problem = make_problem("window:n=40,radius=9", kv_heads=1)
    check(FLEX, with_terms(problem, sinks=True, lse=not backward, backward=backward), block=32)


@needs_flex
def test_flex_with_formulas_padding_and_a_mask_for_each_head_and_item():
    window, mixed = map(attnbench.load_mask, ["window:n=150,m=70,left=90", "bigbird:n=150,m=70,block=8&causal"])
    problem = make_problem(
        [window, mixed, mixed, window], 2, 4, 2, padding=tails(150, 150, 100) | (np.arange(150) == 5)
    )
    problem = replace(problem, masks=(*problem.masks, mixed, mixed, window, mixed), item_masks=True)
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
@given(problem=problems(["item_masks"]), block=st.integers(1, 6))
def test_flex_skips_no_block_with_an_entry_and_calls_none_full_that_is_not(problem, block):
    keep = np.array([[problem.mask_of(h, i).to_dense() for h in range(problem.heads)] for i in range(problem.batch)])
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
        ("torch-sdpa", "cpu", {"dtype": INT8}, "takes only"),
        ("torch-flex", "cpu", {"dtype": FP64}, "takes only fp32"),
        ("torch-flex", "gpu", {"d": 8}, "16 or more"),
        ("torch-cudnn", "gpu", {}, "takes only fp16"),
        ("torch-efficient", "gpu", {"dtype": FP64}, "takes only fp32"),
        ("torch-flash", "gpu", {"dtype": FP16}, "no mask but"),
    ],
)
def test_what_a_peer_cannot_do_has_a_reason(name, backend, problem, reason):
    assert reason in why_unsupported(find_kernel(name, backend), make_problem("window:n=64,radius=3", **problem))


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
        (NotImplementedError("not on this device"), UnsupportedError),
        (RuntimeError("CUDA error: an illegal memory access"), RuntimeError),
        (RuntimeError("The size of tensor a must match"), RuntimeError),
        (ValueError("a fault of ours"), ValueError),
    ],
)
def test_a_refusal_by_pytorch_is_told_from_a_fault(error, raised):
    with pytest.raises(raised, match=error.args[0][:15]) as found:
        OneWay(mock.Mock(side_effect=error)).prepared()
    assert found.type is raised


@needs_torch
@pytest.mark.parametrize("device", ["cpu", "gpu"])
def test_running_out_of_memory_is_too_large_in_set_up_and_in_a_call(device):
    import torch

    on_gpu = mock.Mock(side_effect=torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 9 GiB. Advice"))
    exhaust, kernel = on_gpu if device == "gpu" else partial(torch.empty, 1 << 58), OneWay(lambda: None)
    call, kernel.call = kernel.prepared().call, exhaust
    for step in (call, kernel.prepared):
        with pytest.raises(TooLargeError, match="to allocate"):
            step()


@needs_torch
def test_a_dense_mask_too_large_is_refused_with_its_size():
    problem = make_problem("window:n=2000000,radius=1", heads=1, d=1)
    with pytest.raises(TooLargeError, match=r"needs \d+ TB"):
        find_kernel("torch-sdpa", "cpu").prepare(problem, make_tensors(problem))


def test_listing_and_asking_import_no_peers_library():
    script = """
import sys, attnbench
from attnbench.kernels.registry import find_kernel, kernel_names
from attnbench.problem.dtypes import FP16
problem = attnbench.Problem((attnbench.load_mask("causal:n=9"),), 1, 1, 1, 16, 16, FP16, 1.0, 1)
names = [(name, at) for at in ("cpu", "gpu") for name in kernel_names(at)]
peers = [find_kernel(name, at) for name, at in names if name.startswith(("torch-", "onnx", "openvino"))]
for peer in peers:
    peer.unavailable(), peer.unsupported(problem), peer.impractical(problem), peer.source_digest()
print(len(peers), any(name in sys.modules for name in ("torch", "onnxruntime", "openvino")))
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True).split() == ["12", "False"]


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["sdpa", "cudnn", "flash", "efficient", "flex", "sparse"])
@pytest.mark.parametrize("mask", ["dense:n=256", "causal:n=256", "causal:n=256,m=64", "random:n=256,density=0.01"])
@pytest.mark.parametrize("features", [{}, {"lse": True, "sinks": True, "alibi": True}, {"backward": True}])
def test_on_a_gpu(name, mask, features):
    cupy = pytest.importorskip("cupy")
    kernel, problem = find_kernel(f"torch-{name}", "gpu"), make_problem(mask, batch=2, d=64, dtype=FP16)
    problem = replace(problem, **features)
    if reason := kernel.unavailable() or why_unsupported(kernel, problem):
        pytest.skip(reason)
    check(kernel, problem, cupy.asarray)
