"""An output's memory is used again only once nothing refers to it, and little is kept."""

import numpy as np
import pytest

import attnbench
from attnbench import spare_memory
from attnbench.spare_memory import release_spare_memory, reused_empty

SHAPE = 1024, 1024


@pytest.fixture(autouse=True)
def nothing_spare():
    release_spare_memory()


def through_pytorch(array):
    return pytest.importorskip("torch").from_numpy(array)[3:]


@pytest.mark.parametrize(
    "view", [lambda x: x, lambda x: x[3:].T.view(np.int32)[::2], memoryview, np.from_dlpack, through_pytorch]
)
def test_a_block_is_lent_again_after_its_last_view_is_gone(view):
    first = reused_empty(SHAPE, np.float32)
    address, held = first.ctypes.data, view(first)
    del first
    assert not spare_memory._spare
    second = reused_empty(SHAPE, np.float32)
    assert second.ctypes.data != address
    del held
    assert len(spare_memory._spare) == 1
    assert reused_empty(SHAPE, np.float32).ctypes.data == address


@pytest.mark.parametrize("megabytes", [range(4, 60, 2), range(50, 400, 30)])
def test_what_is_kept_is_bounded(megabytes):
    for size in megabytes:
        reused_empty((size << 20,), np.uint8)
    assert 0 < len(spare_memory._spare) <= 8
    assert sum(map(len, spare_memory._spare.values())) <= 256 << 20


def test_an_output_in_used_memory_is_written_whole():
    q = np.ones((1 << 15, 32), np.float32)
    keep = np.arange(len(q))[:, None] % 2 == np.zeros(4)
    reused_empty(q.shape, q.dtype).fill(np.nan)
    out = attnbench.attention(q, q[:4], q[:4], keep)
    assert not spare_memory._spare
    np.testing.assert_allclose(out, keep[:, :1] * q, rtol=1e-6)
