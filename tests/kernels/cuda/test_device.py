"""The GPU timer. With no GPU, a scripted CuPy shows the order of its calls; it computes nothing and times nothing."""

import subprocess
import sys
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest

import attnbench
from attnbench.devices.gpu import GpuDevice
from attnbench.errors import InputError, TooLargeError
from attnbench.kernels.cuda import runtime
from attnbench.kernels.protocol import Prepared
from attnbench.measure import peaks
from tests.kernels.cuda.host_model import H100

ELAPSED = object()


@pytest.fixture
def script():
    """A device on a mock of CuPy, and the list of what reaches the stream."""
    cupy, log = mock.MagicMock(), []

    def logs(name, result=None):
        return lambda *arguments, **keywords: log.append(name) or result

    start, stop = mock.Mock(record=logs("start"), done=False), mock.Mock(record=logs("stop"))
    cupy.cuda.Event.side_effect = [start, stop]
    cupy.cuda.get_elapsed_time = lambda *events: events == (start, stop) and ELAPSED
    cupy.cuda.runtime.deviceSynchronize = logs("wait")
    cupy.cuda.Stream().begin_capture = logs("begin capture")
    cupy.cuda.Stream().end_capture = logs("end capture", mock.Mock(launch=logs("graph")))
    cupy.cuda.Stream().__exit__.return_value = False
    cupy.RawModule().get_function.return_value = hold = mock.Mock(side_effect=logs("hold"))
    cupy.empty().data.memset_async = logs("flush")
    out = mock.MagicMock(copy=logs("copy", "the copy"))
    out.__setitem__.side_effect = logs("undo")
    with (
        mock.patch.object(runtime, "_current", return_value=runtime.Gpu(cupy, 0, H100)),
        mock.patch.object(runtime, "binary_of", return_value=b""),
    ):
        yield SimpleNamespace(device=GpuDevice(), cupy=cupy, log=log, start=start, hold=hold, call=logs("call", out))


@pytest.mark.parametrize(("cache", "flush"), [("cold", ["flush"]), ("warm", [])])
@pytest.mark.parametrize(("capturable", "work"), [(True, "graph"), (False, "call")])
def test_only_the_work_lies_between_the_events(script, cache, flush, capturable, work):
    stopwatch = script.device.stopwatch(Prepared(script.call, capturable=capturable), cache)
    assert script.log == ["wait", "begin capture", "call", "end capture"] * capturable
    script.log.clear()
    assert stopwatch.sample() is ELAPSED
    assert script.log == ["hold", *flush, "start", work, "stop", "wait"]
    script.log.clear()
    assert stopwatch.observe(lambda returned: {"out": returned}) == (ELAPSED, {"out": "the copy"})
    assert script.log == ["copy", "wait", "hold", "undo", *flush, "start", work, "stop", "copy", "wait"]


def test_a_cold_sample_overwrites_more_than_the_cache(script):
    script.device.stopwatch(Prepared(script.call), "cold")
    assert script.cupy.empty.call_args.args[0][0] > H100.l2_bytes


def test_a_sample_that_python_was_late_for_is_taken_again_behind_a_longer_hold(script):
    type(script.start).done = mock.PropertyMock(side_effect=[True, False])
    script.device.stopwatch(Prepared(script.call), "warm").sample()
    first, second = (call.args[2][0] for call in script.hold.call_args_list)
    assert second >= 2 * first


def test_a_call_that_synchronises_still_gets_its_samples(script):
    script.start.done = True
    stopwatch = script.device.stopwatch(Prepared(script.call), "warm")
    assert stopwatch.sample() is ELAPSED
    script.log.clear()
    stopwatch.sample()
    assert script.log.count("call") == 1


def test_a_failed_capture_does_not_leave_the_stream_capturing(script):
    with pytest.raises(ZeroDivisionError):
        script.device.stopwatch(Prepared(lambda: 1 / 0, capturable=True), "warm")
    assert script.log[-1] == "end capture"


@pytest.mark.parametrize(("limit", "available"), [(0, "3 GB"), (6e9, "2 GB")])
def test_free_memory_counts_the_pool_and_its_limit(script, limit, available):
    script.cupy.cuda.runtime.memGetInfo.return_value = 1e9, 80e9
    pool = script.cupy.get_default_memory_pool()
    pool.free_bytes.return_value, pool.used_bytes.return_value, pool.get_limit.return_value = 2e9, 4e9, limit
    script.device.require_memory(2e9, "this")
    with pytest.raises(TooLargeError, match=f"^this needs 5 GB of GPU memory, and {available} is available$"):
        script.device.require_memory(5e9, "this")


def test_memory_that_pytorch_only_caches_is_released_before_a_refusal(script, monkeypatch):
    runtime_api, torch = script.cupy.cuda.runtime, mock.Mock()
    pool = script.cupy.get_default_memory_pool()
    pool.free_bytes.return_value = pool.get_limit.return_value = 0
    runtime_api.memGetInfo = lambda: (9e9 if torch.cuda.empty_cache.called else 1e9, 80e9)
    monkeypatch.setitem(sys.modules, "torch", torch)
    script.device.require_memory(1e9, "this")
    assert not torch.cuda.empty_cache.called
    script.device.require_memory(5e9, "this")
    script.cupy.empty.side_effect = [MemoryError, "an array"]
    assert runtime.current_gpu().empty((9,), "f4") == "an array"
    assert torch.cuda.empty_cache.call_count == 2


def test_the_fp32_roof_allows_for_three_tf32_products(script):
    plain = peaks.Peaks(device=H100.name, threads=None, gflops={"fp32": 50, "fp16": 600}, gbps=1)
    with mock.patch.object(peaks, "library_peaks", side_effect=lambda *_, **__: plain.model_copy(deep=True)):
        assert peaks.measure_peaks(script.device, 1).gflops["fp32"] == 100
        runtime.current_gpu().specs = H100._replace(capability=(7, 5))
        assert peaks.measure_peaks(script.device, 1).gflops["fp32"] == 50


def test_an_array_on_another_gpu_is_refused(script):
    with pytest.raises(InputError, match="on GPU 1, but CuPy's current device is 0"):
        runtime.current_gpu().address(mock.Mock(device=mock.Mock(id=1)))


def test_the_record_names_device_driver_and_cuda(script):
    script.cupy.cuda.nvrtc.getVersion.return_value = 12, 9
    found = script.device.describe()
    assert (found["device"], found["cuda"]) == (H100.name, "12.9")
    assert found["driver"] == H100.driver
    assert "CUDA 12.8" in runtime._driver(12080)
    assert script.device.processors == H100.processors


WORKING = """
from unittest.mock import Mock
cuda = Mock()
"""
BROKEN_CUPY = {
    'pip install ".[cuda13]"': "raise ModuleNotFoundError(name='cupy')",
    "does not load (libcudart.so is missing)": "raise ImportError('libcudart.so\\n is missing')",
    "no NVIDIA driver": WORKING + "cuda.runtime.driverGetVersion.return_value = 0",
    "update the driver": WORKING
    + "cuda.runtime.getDeviceCount.side_effect = RuntimeError('cudaErrorInsufficientDriver')",
    "no usable GPU (cudaErrorNoDevice)": WORKING
    + "cuda.runtime.getDeviceCount.side_effect = RuntimeError('cudaErrorNoDevice')",
    "cannot load NVRTC": WORKING + "cuda.nvrtc.getVersion.side_effect = RuntimeError()",
}


@pytest.mark.parametrize("reason", BROKEN_CUPY)
def test_says_what_is_missing(tmp_path, reason):
    (tmp_path / "cupy.py").write_text(BROKEN_CUPY[reason])
    ask = "from attnbench.kernels.cuda.runtime import why_no_gpu; print(why_no_gpu())"
    assert reason in subprocess.check_output([sys.executable, "-c", ask], cwd=tmp_path, text=True)


@pytest.mark.gpu
@pytest.mark.parametrize("kernel", ["auto", "cuda-rows", "cuda-tile"])
def test_a_graph_of_the_call_reads_new_inputs(hardware, kernel):
    xp, rng = hardware.xp, np.random.default_rng(0)
    q, k, v = xp.asarray(rng.normal(size=(3, 2, 300, 31)).astype(np.float32))
    call = attnbench.prepare(q, k, v, causal=True, kernel=kernel)
    stopwatch = GpuDevice().stopwatch(Prepared(call, capturable=True), "cold")
    assert stopwatch.sample() > 0
    v *= -2
    expected = attnbench.attention(q.get(), k.get(), v.get(), causal=True)
    np.testing.assert_allclose(stopwatch.observe(lambda out: {"out": out})[1]["out"].get(), expected, atol=1e-4)
