import ctypes
import itertools

import numpy as np
import pytest

from attnbench.kernels.cpu import pool

_RUBBISH = np.random.default_rng(0).integers(0, 256, 1 << 22, np.uint8)


@pytest.fixture(autouse=True)
def rubbish_in_the_scratch(monkeypatch):
    """A job that reads scratch before writing it would otherwise fail only after certain other kernels."""
    lead, calls = pool._lead, itertools.count()

    def spoil_and_lead(board, scratch, size, function, arguments, jobs, left, threads, *rest):
        for place in range(scratch, scratch + threads * (size + pool.KEPT_BYTES), size + pool.KEPT_BYTES):
            if (call := next(calls)) % 3:
                ctypes.memmove(place, _RUBBISH.ctypes.data + call % 4096, min(size, len(_RUBBISH) - 4096))
            else:
                ctypes.memset(place, 0xFF, size)
        return lead(board, scratch, size, function, arguments, jobs, left, threads, *rest)

    monkeypatch.setattr(pool, "_lead", spoil_and_lead)
