import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from attnbench import InputError, Mask, Problem, Tensors
from attnbench.errors import TooLargeError
from attnbench.kernels.blas.dense import NUMPY_DENSE
from attnbench.kernels.blas.flash import NUMPY_FLASH
from attnbench.problem.dtypes import DTYPES

TOLERANCE = {"fp64": 1e-12, "fp32": 2e-5, "fp16": 4e-3, "bf16": 3e-2}


def reference(q, k, v, keep, scale):
    out = np.zeros((*q.shape[:3], v.shape[3]))
    for item, head, row in np.ndindex(q.shape[:3]):
        keys, kv_head = np.flatnonzero(keep[item, head, row]), head * k.shape[1] // q.shape[1]
        if len(keys):
            weights = np.exp(scale * k[item, kv_head, keys].astype(float) @ q[item, head, row].astype(float))
            out[item, head, row] = weights @ v[item, kv_head, keys].astype(float) / weights.sum()
    return out


def plain_problem(mask, dtype="fp32", heads=1):
    return Problem((mask,), 1, heads, heads, 64, 64, DTYPES[dtype], 0.125, 2)


@settings(max_examples=120, deadline=None, derandomize=True)
@given(
    kernel=st.sampled_from(
        [(NUMPY_DENSE, {}), (NUMPY_FLASH, {}), (NUMPY_FLASH, {"rows": 3, "keys": 5}), (NUMPY_FLASH, {"rows": 16})]
    ),
    sizes=st.tuples(*(st.integers(1, most) for most in (3, 3, 3, 40, 90, 9, 9, 3))),
    density=st.sampled_from([0.02, 0.3, 1]),
    dtype=st.sampled_from(list(TOLERANCE)),
    mask_per_head=st.booleans(),
    padding=st.sampled_from([None, 0.3, 0.99]),
    seed=st.integers(0, 99),
)
def test_matches_the_formula_whatever_idle_keys_hold(kernel, sizes, density, dtype, mask_per_head, padding, seed):
    (kernel, tuning), (batch, kv_heads, group, m, n, d, dv, threads) = kernel, sizes
    rng, heads, stored = np.random.default_rng(seed), kv_heads * group, DTYPES[dtype].stored
    masks = rng.random((heads if mask_per_head else 1, m, n)) < density
    padded = None if padding is None else rng.random((batch, n)) < padding
    keep = np.broadcast_to(masks if padded is None else masks & ~padded[:, None, None], (batch, heads, m, n))
    shapes = (m, heads, d), (n, kv_heads, d), (n, kv_heads, dv), (m, heads, dv)
    q, k, v, out = (rng.standard_normal((batch, *shape)).astype(stored).swapaxes(1, 2) for shape in shapes)
    idle = ~keep.reshape(batch, kv_heads, -1, n).any(axis=2)
    k[idle] = v[idle] = out[...] = np.nan
    problem = Problem(
        tuple(map(Mask.from_dense, masks)), batch, heads, kv_heads, d, dv, DTYPES[dtype], 0.4, threads, padded, "bshd"
    )
    got = kernel.prepare(problem, Tensors(q, k, v, out), **tuning).call()
    assert got is out
    np.testing.assert_allclose(got.astype(float), reference(q, k, v, keep, 0.4), rtol=0, atol=TOLERANCE[dtype])


@pytest.mark.parametrize("heads", [1, 3, 4])
def test_flash_shares_work_between_threads(heads):
    mask = Mask.from_ranges((700, 700), 0, np.arange(700) + 1)
    q, k, v, out = np.random.default_rng(0).standard_normal((4, 1, heads, 700, 64), np.float32)
    NUMPY_FLASH.prepare(plain_problem(mask, heads=heads), Tensors(q, k, v, out)).call()
    keep = np.broadcast_to(np.tri(700, dtype=bool), (1, heads, 700, 700))
    np.testing.assert_allclose(out, reference(q, k, v, keep, 0.125), atol=2e-5)


@pytest.mark.parametrize("kernel", [NUMPY_DENSE, NUMPY_FLASH])
def test_declines_int8_and_work_of_minutes(kernel):
    small, large = Mask.from_ranges((512, 512), 0, 512), Mask.from_ranges((16384, 16384), 0, 16384)
    assert "int8" in kernel.unsupported(plain_problem(small, "int8"))
    assert kernel.unsupported(plain_problem(small)) is kernel.impractical(plain_problem(small)) is None
    assert "minutes" in kernel.impractical(plain_problem(large, heads=64))


def test_only_dense_needs_memory_for_every_score():
    rows = np.arange(1 << 20)
    problem = plain_problem(Mask.from_ranges((len(rows), len(rows)), rows - 8, rows + 9))
    assert NUMPY_FLASH.impractical(problem) is None
    assert "TB of memory" in NUMPY_DENSE.impractical(problem)
    with pytest.raises(TooLargeError):
        NUMPY_DENSE.prepare(problem, None)


@pytest.mark.parametrize("rows", [0, -4, 2.5, "many", True])
def test_flash_refuses_a_bad_tile(rows):
    with pytest.raises(InputError, match="rows must be a whole number"):
        NUMPY_FLASH.prepare(plain_problem(Mask.from_ranges((4, 4), 0, 4)), None, rows=rows)
