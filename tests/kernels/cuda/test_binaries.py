"""Compiling through CuPy's binding of NVRTC, here a mock of it, and keeping the binaries."""

from unittest import mock

import pytest

from attnbench.kernels.cuda.binaries import binary_of
from attnbench.kernels.cuda.program import Program


@pytest.fixture
def nvrtc(tmp_path, monkeypatch):
    monkeypatch.setenv("ATTNBENCH_CACHE", str(tmp_path))
    binding = mock.Mock(NVRTCError=KeyError)
    binding.getSupportedArchs.return_value, binding.getVersion.return_value = (75, 80, 90, 120), (12, 8)
    binding.getCUBIN.return_value = b"code"
    return binding


@pytest.mark.parametrize(
    ("name", "capability", "expected"), [("hopper", (9, 0), "90a"), ("merge", (9, 0), "90"), ("merge", (12, 1), "120")]
)
def test_nvrtc_gets_one_architecture(nvrtc, name, capability, expected):
    binary_of(nvrtc, Program(name), capability)
    assert [x for x in nvrtc.compileProgram.call_args.args[1] if "arch" in x] == [f"-arch=sm_{expected}"]


def test_a_bad_cache_costs_only_time(nvrtc, tmp_path):
    def compilations():
        assert binary_of(nvrtc, Program("hold"), (9, 0)) == b"code\0"
        return nvrtc.compileProgram.call_count

    assert compilations() == compilations() == 1
    (file,) = (tmp_path / "gpu").iterdir()
    file.write_bytes(file.read_bytes()[:-1])
    assert compilations() == compilations() == 2
    nvrtc.getVersion.return_value = 13, 0
    assert compilations() == 3
    (tmp_path / "gpu").rename(tmp_path / "gone")
    (tmp_path / "gpu").touch()
    assert compilations() == 4


def test_a_failure_shows_the_compilers_log(nvrtc):
    nvrtc.compileProgram.side_effect, nvrtc.getProgramLog.return_value = KeyError, "line 3"
    with pytest.raises(RuntimeError, match="does not compile: line 3"):
        binary_of(nvrtc, Program("hold"), (9, 0))
