import numpy as np
import pytest

import attnbench
from attnbench.kernels.cpu.costs import heights
from attnbench.kernels.cpu.variant import variant_for
from tests.kernels.cpu.formula import TOLERANCE, in_type, inputs, worst_error


def tiles(dtype):
    return {"kernel": "numba-tile", "kernel_args": {"tile": heights(variant_for(dtype))[1]}}


def far_apart(x):
    """The same values, in rows with gaps between them."""
    wide = np.zeros((*x.shape[:3], 2 * x.shape[3] + 1024), x.dtype)
    wide[..., : x.shape[3]] = x
    return wide[..., : x.shape[3]]


@pytest.mark.parametrize("dtype", ["fp64", "fp32", "fp16", "bf16"])
@pytest.mark.parametrize("threads", [1, 3])
def test_copies_of_keys_last_neither_into_the_next_head_nor_the_next_call(dtype, threads):
    q, k, v = map(far_apart, inputs(dtype, 300, 300, 33, 50, heads=2, kv_heads=2))
    padded = np.arange(300)[None] % 7 == 3
    for keys, heads in ((np.broadcast_to(k[:, :1], k.shape), 2), (k[:, :1], 1)):
        arrays = q[:, :heads], keys, v[:, :heads]
        call = attnbench.prepare(*arrays, causal=True, key_padding=padded, threads=threads, **tiles(dtype))
        for _ in range(2):
            assert worst_error(call(), *arrays, np.tri(300, dtype=bool) & ~padded) < TOLERANCE[dtype]
            k[...], v[...] = -k, -v


@pytest.mark.parametrize("dtype", ["fp32", "fp16"])
def test_keys_that_share_a_slot_of_the_copies(dtype):
    """With rows this long, there are 512 slots."""
    q, k, v = inputs(dtype, 200, 1700, 2000, 2000)
    keep = abs(np.arange(1700) - 4 * np.arange(200)[:, None]) < 100
    keep[:, 3::512] = keep[:, 1100:1110] = True
    out = attnbench.prepare(q, far_apart(k), far_apart(v), keep, threads=1, **tiles(dtype))()
    assert worst_error(out, q, k, v, keep) < TOLERANCE[dtype]


@pytest.mark.parametrize("dtype", ["fp32", "bf16", "int8"])
def test_scores_may_climb_at_any_rate(dtype):
    """From too slowly for the top ever to be raised, to so fast that each block outweighs all before it."""
    q, k = np.geomspace(0.1, 300, 40).reshape(1, 1, -1, 1), np.linspace(-1, 1, 600).reshape(1, 1, -1, 1)
    q, k, v = in_type(q, dtype), in_type(k, dtype), inputs(dtype, 40, 600, 1, 20)[2]
    assert worst_error(attnbench.prepare(q, k, v, **tiles(dtype))(), q, k, v, True) < TOLERANCE[dtype]
