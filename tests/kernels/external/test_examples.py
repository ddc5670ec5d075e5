import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import attnbench
from attnbench.conformance import CASES, check_case
from attnbench.kernels import registry
from attnbench.kernels.cuda.runtime import why_no_gpu
from tests.kernels.cuda.host_model import ModelDevice, host_gpu

EXAMPLES = Path(__file__).parents[3] / "examples"
QUICK = [name for name, case in CASES.items() if case.m * case.n < 10**5 and not case.counts_keys]


def not_passed(kernel, cases=CASES, dtype="fp32", **options):
    outcomes = {case: check_case(kernel, case, dtype, **options) for case in cases}
    return {case: outcome.reason for case, outcome in outcomes.items() if outcome.status != "passed"}


@pytest.mark.parametrize("dtype", ["fp32", "bf16"])
def test_plain_function(dtype):
    assert not_passed(f"{EXAMPLES}/plain_function.py:attention", QUICK, dtype) == {}


def test_full_protocol():
    declined = not_passed(f"{EXAMPLES}/full_protocol.py:SparseKernel", QUICK, kernel_args={"chunk": 500})
    assert declined == {name: "key padding is not implemented" for name in QUICK if CASES[name].padded}


def test_c_library(build_library):
    library = build_library(EXAMPLES / "csr_openmp.c", "-Wall", "-Werror", "-Wno-unknown-pragmas")
    assert not_passed(library) == {}
    q, k, v = np.random.default_rng(0).standard_normal((3, 50, 8), np.float32)
    ours, theirs = (attnbench.attention(q, k, v, causal=True, kernel=name) for name in ("numpy-dense", library))
    np.testing.assert_allclose(theirs, ours, atol=1e-5)


def test_cuda_file_on_the_host_model():
    cases = ["length-9", "causal-5x2", "d-31", "mask-per-head", "all-padded", "layout-packed"]
    with host_gpu() as gpu:
        assert not_passed(f"{EXAMPLES}/csr_warp.cu", cases, kernel_args={"warps": 2}, device=ModelDevice()) == {}
    assert gpu.launches


def test_a_cuda_file_that_does_not_compile_shows_the_compilers_error(tmp_path, small_case):
    (tmp_path / "mine.cu").write_text((EXAMPLES / "csr_warp.cu").read_text().replace("row >= m", "rows >= m"))
    with host_gpu(), pytest.raises(attnbench.InputError, match=r"(?s)does not compile.*mine.cu:18.*rows"):
        registry.find_kernel(f"{tmp_path}/mine.cu", "gpu").prepare(*small_case())


@pytest.mark.gpu
def test_cuda_file_on_hardware():
    if reason := why_no_gpu():
        pytest.skip(reason)
    assert not_passed(f"{EXAMPLES}/csr_warp.cu") == {}


@pytest.fixture
def site(tmp_path, monkeypatch):
    """A folder on the path, in which entry points are looked for afresh."""
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(registry, "_packaged", registry._packaged.__wrapped__)
    return tmp_path


def test_package(site):
    pytest.importorskip("hatchling")
    build = [sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", site]
    subprocess.run(build, cwd=EXAMPLES / "package", check=True, capture_output=True)
    subprocess.run([sys.executable, "-m", "zipfile", "-e", next(site.glob("*.whl")), site], check=True)
    assert "textbook" in registry.kernel_names("cpu")
    assert "textbook" not in registry.kernel_names("gpu")
    assert not_passed("textbook", QUICK) == {}


def test_a_broken_package_shows_its_error_and_cannot_replace_a_built_in_kernel(site):
    (info := site / "bad-1.0.dist-info").mkdir()
    (info / "METADATA").write_text("Name: bad\nVersion: 1.0\n")
    (info / "entry_points.txt").write_text("[attnbench.kernels]\nbad = bad_kernel:f\nnumpy-dense = bad_kernel:f\n")
    (site / "bad_kernel.py").write_text("import absent_library")
    assert "No module named 'absent_library'" in registry.find_kernel("bad", "cpu").unavailable()
    assert registry.kernel_names("cpu").count("numpy-dense") == 1
    assert registry.find_kernel("numpy-dense", "cpu").unavailable() is None
