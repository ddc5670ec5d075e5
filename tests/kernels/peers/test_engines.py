"""ONNX Runtime and OpenVINO against the float64 formula. Never import either here but through `usage_events`."""

import os
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import attnbench
from attnbench.errors import UnsupportedError
from attnbench.kernels.protocol import why_unsupported
from attnbench.kernels.registry import find_kernel
from attnbench.problem.dtypes import FP32
from tests.kernels.reference import assert_right, converted, make_tensors, problems


def installed(name):
    kernel = find_kernel(name, "cpu")
    if reason := kernel.unavailable():
        pytest.skip(reason)
    return kernel


def problem_of(mask, kv_heads=4, padding=None):
    return attnbench.Problem((attnbench.load_mask(mask),), 2, 4, kv_heads, 16, 16, FP32, 0.25, 1, padding)


def right_ways(kernel, problem, by_head):
    """Checks every way, on inputs that change after binding, and returns those that would be tried first."""
    details = []
    for way in kernel.ways(problem):
        tensors, fresh = make_tensors(problem, seed=1), make_tensors(problem, seed=2)
        tensors = converted(tensors, np.ascontiguousarray) if by_head else tensors
        try:
            call = way.plan()(tensors)
        except UnsupportedError:
            assert way.detail.startswith("GroupQueryAttention")
            continue
        for name in "qkv":
            getattr(tensors, name)[...] = getattr(fresh, name)
        assert_right(problem, tensors, call())
        details += [] if way.is_fallback else [way.detail]
    return details


@pytest.mark.parametrize(("name", "examples"), [("onnxruntime", 50), ("openvino", 25)])
def test_every_way_is_right(name, examples):
    kernel = installed(name)

    @settings(max_examples=examples, deadline=None, derandomize=True)
    @given(problem=problems(kernel.features, kernel.dtypes), by_head=st.booleans())
    def check_one(problem, by_head):
        right_ways(kernel, replace(problem, threads=1), by_head)

    check_one()


@pytest.mark.parametrize("by_head", [False, True])
@pytest.mark.parametrize(
    ("name", "problem", "way"),
    [
        ("onnxruntime", problem_of("dense:n=24,m=1", kv_heads=2), "MultiHeadAttention, no mask"),
        ("onnxruntime", problem_of("causal:n=24"), "GroupQueryAttention, is_causal"),
        ("onnxruntime", problem_of("window:n=24,left=5,right=0", kv_heads=2), "GroupQueryAttention, window of 6"),
        ("openvino", problem_of("causal:n=24", kv_heads=2), "static shapes, is_causal"),
        (
            "openvino",
            problem_of("dense:n=24", padding=np.arange(48).reshape(2, 24) % 5 == 0),
            "dynamic shapes, unused keys dropped, no mask",
        ),
    ],
)
def test_each_engine_is_offered_its_best_path(name, problem, way, by_head):
    assert way in right_ways(installed(name), problem, by_head)


@pytest.mark.parametrize("name", ["onnxruntime", "openvino"])
@pytest.mark.parametrize("scale", [0.0, -0.3])
def test_an_unusual_scale_is_right_or_declined(name, scale):
    kernel, problem = installed(name), replace(problem_of("window:n=24,radius=3"), scale=scale)
    assert why_unsupported(kernel, problem) or right_ways(kernel, problem, by_head=True)


@pytest.mark.parametrize("name", ["onnxruntime", "openvino"])
def test_attention_takes_arrays_that_are_read_only(name):
    arrays = np.random.default_rng(0).standard_normal((3, 2, 24, 16), np.float32)
    arrays.flags.writeable = False
    ours, theirs = (attnbench.attention(*arrays, causal=True, kernel=x) for x in ("numpy-dense", installed(name)))
    np.testing.assert_allclose(theirs, ours, atol=1e-5)


def test_an_older_version_is_refused(monkeypatch):
    kernel = installed("onnxruntime")
    monkeypatch.setattr("attnbench.kernels.peers.engine.library_version", lambda name: "1.9.0")
    assert "1.32 or later, not 1.9.0" in kernel.unavailable()


def run_in_new_process(folder, script):
    """With a home folder of its own, which is also first on the path."""
    environment = {name: value for name, value in os.environ.items() if not name.startswith(("ORT_", "XDG_"))}
    environment |= {"HOME": str(folder), "PYTHONPATH": os.pathsep.join([str(folder), *sys.path])}
    return subprocess.check_output([sys.executable, "-c", script], env=environment, text=True)


ATTEND = "import attnbench, numpy; attnbench.attention(*numpy.ones((3, 4, 8), 'f4'), kernel={!r})"


def test_onnx_runtime_loads_with_its_usage_events_stopped(tmp_path):
    installed("onnxruntime")
    # The process ends before the library loads unless its events are off, so even a failure here sends nothing.
    guard = """
import os, sys
class Guard:
    def find_spec(name, *others):
        if name == "onnxruntime.capi":
            if os.environ.get("ORT_DISABLE_TELEMETRY") != "1":
                os._exit(1)
            print("stopped")
sys.meta_path.insert(0, Guard)
"""
    assert run_in_new_process(tmp_path, guard + ATTEND.format("onnxruntime")).split() == ["stopped"]
    assert not list(tmp_path.rglob("*onnxruntime*"))  # where it would keep the identifier that it sends


def test_openvino_loads_with_its_usage_events_stopped(tmp_path):
    installed("openvino")
    (stand_in := tmp_path / "openvino_telemetry").mkdir()  # it hides the real package, and only prints
    (stand_in / "backend.py").write_text("backend_ga4 = None")
    (stand_in / "__init__.py").write_text(
        "class Telemetry:\n    def __init__(self, **settings): pass\n    def send_event(self, *event): print('event')\n"
    )
    script = "import openvino_telemetry as own, sys\n{}\nassert sys.modules['openvino_telemetry'] is own"
    assert "event" in run_in_new_process(tmp_path, script.format("import openvino"))
    assert run_in_new_process(tmp_path, script.format(ATTEND.format("openvino"))) == ""
