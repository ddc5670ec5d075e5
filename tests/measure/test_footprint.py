"""`peak_bytes` is what a kernel allocates, whatever else goes on in its process."""

import sys

import pytest

import attnbench

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="only Linux gives the figure")

# Each runs in a fresh worker, since threads that other tests left behind allocate too.
KERNELS = """
import gc
import mmap

import numpy as np

from attnbench.stages import stage

kept, garbage = [], [np.ones(35_000_000, np.uint8)]


def plain(q, k, v, mask):
    return v.mean(axis=2, keepdims=True) + 0 * q


def temporary(q, k, v, mask):
    np.ones(40_000_000, np.uint8)  # large enough that freeing it gives it back to the system
    return plain(q, k, v, mask)


def keeps_some(q, k, v, mask):
    if not kept:
        kept.append(np.ones(20_000_000, np.uint8))
    return temporary(q, k, v, mask)


def compiles(q, k, v, mask):
    with stage("compile"):
        if not kept:
            kept.append(np.ones(60_000_000, np.uint8))
    return temporary(q, k, v, mask)


def reads_code_after_its_peak(q, k, v, mask):
    out = keeps_some(q, k, v, mask)
    if len(kept) == 1:
        with open(np._core._multiarray_umath.__file__, "rb") as library:
            kept.append(mmap.mmap(library.fileno(), 0, prot=mmap.PROT_READ))
        kept[1][::4096]
    return out


def follows_old_garbage(q, k, v, mask):
    if garbage:
        cycle = [garbage.pop()]
        cycle.append(cycle)
        del cycle
        for _ in range(3):
            [[] for _ in range(gc.get_threshold()[0] + 1)]  # enough new objects to start a collection
    return temporary(q, k, v, mask)
"""


@pytest.mark.parametrize(
    ("function", "megabytes"),
    [
        ("plain", 0),
        ("temporary", 40),
        ("keeps_some", 60),
        ("compiles", 40),
        ("reads_code_after_its_peak", 60),
        ("follows_old_garbage", 40),
    ],
)
def test_peak_bytes(tmp_path, function, megabytes):
    (file := tmp_path / "kernels.py").write_text(KERNELS)
    (result,) = attnbench.run("dense:m=32,n=1", kernel=f"{file}:{function}", isolate=True, warmup=0, iters=1, threads=1)
    assert result["status"] == "ok", result["reason"]
    assert megabytes - 1 < result["peak_bytes"] / 1e6 < megabytes + 4  # a huge page rounds up by 2 MB


def test_a_kernel_is_charged_for_scratch_that_an_earlier_one_left():
    """Both widen all of K and V, which takes 4 MB, into memory that the thread pool keeps."""
    options = {"dtype": "fp16", "d": 128, "warmup": 0, "iters": 1, "threads": 1}
    results = attnbench.run("dense:m=256,n=4096", kernel=["auto", "numba-tile"], isolate=True, **options)
    assert [result["peak_bytes"] > 3.5e6 for result in results] == [True, True]
