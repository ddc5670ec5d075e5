import json
import tracemalloc
from pathlib import Path
from types import ModuleType
from unittest.mock import patch

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from attnbench import Mask, Problem, load_mask
from attnbench.devices.cpu import CpuDevice
from attnbench.measure import gold as gold_module
from attnbench.measure.error import measure_error
from attnbench.measure.gold import compute_gold
from attnbench.measure.rates import least_bytes, useful_flops
from attnbench.problem.dtypes import DTYPES, FP32, FP64
from attnbench.problem.inputs import Inputs, draw_inputs, round_inputs
from tests.measure.plain import attend, weights

CPU = CpuDevice()


class Elsewhere(CpuDevice):
    """Takes the paths that a GPU takes, with NumPy under another name."""

    backend = "gpu"
    xp = ModuleType("elsewhere")
    xp.__getattr__ = lambda name: getattr(np, name)

    def upload(self, array):
        assert array.flags.c_contiguous
        return array.copy()


def test_known_answer():
    known = json.loads(Path(__file__).with_name("known_answer.json").read_text())
    problem = Problem((load_mask("dense:n=2"),), 1, 3, 3, 4, 4, FP64, 0.5, 1)
    gold = compute_gold(problem, Inputs(*(np.array(known[name]) for name in "qkv")), CPU)
    np.testing.assert_allclose(gold.out, known["output"], atol=1e-4)


@settings(max_examples=120, deadline=None, derandomize=True)
@given(
    shape=st.tuples(st.sampled_from([1, 7, 130, 300]), st.sampled_from([1, 9, 200])),
    density=st.sampled_from([0.0, 0.01, 0.05, 0.5, 1.0]),
    group=st.sampled_from([1, 2]),
    d=st.sampled_from([1, 5]),
    padding=st.sampled_from([0, 0.3, 1]),
    per_head=st.booleans(),
    sampled=st.booleans(),
    dtype=st.sampled_from(sorted(DTYPES)),
    room=st.sampled_from([600, 1 << 18]),
    device=st.sampled_from([CPU, Elsewhere()]),
)
def test_gold_is_the_dense_formula(shape, density, group, d, padding, per_head, sampled, dtype, room, device):
    rng, heads = np.random.default_rng(0), 2 * group
    masks = tuple(Mask.from_dense(rng.random(shape) < density) for _ in range(heads if per_head else 1))
    padded = rng.random((2, shape[1])) < padding if padding else None
    problem = Problem(masks, 2, heads, 2, d, 3, DTYPES[dtype], 0.7, 1, padded)
    inputs = round_inputs(draw_inputs(problem), problem.dtype)
    q, k, v = (x.astype(np.float64) * scale for x, scale in zip(inputs.arrays, inputs.scales, strict=False))
    rows = np.arange(0, shape[0], 3) if sampled else None
    with patch.dict(gold_module.ROOM, cpu=room, gpu=room):
        gold = compute_gold(problem, inputs, device, rows)
    taken, p = slice(None, None, 3 if sampled else 1), weights(problem, q, k)
    np.testing.assert_allclose(gold.out, attend(problem, q, k, v)[:, :, taken], atol=1e-13)
    spread = np.sqrt((p**2 @ np.repeat(v**2, group, 1)).sum(-1))
    np.testing.assert_allclose(gold.spread, spread[:, :, taken], atol=1e-13)
    np.testing.assert_array_equal(gold.lengths, (p > 0).sum(-1)[:, :, taken])
    assert useful_flops(problem) == 2 * (d + 3) * (p > 0).sum()
    queries, keys = (p > 0).any(3).sum(), (p > 0).reshape(2, 2, -1, shape[1]).any(2).sum()
    assert least_bytes(problem) == (queries * d + keys * (d + 3) + 2 * heads * shape[0] * 3) * inputs.q.itemsize


@pytest.mark.parametrize("density", [0.01, 0.6])
def test_nan_in_unused_keys_is_harmless(density):
    keep = np.random.default_rng(0).random((200, 200)) < density
    keep[:, 5], padded = False, np.arange(200)[None] % 7 == 0
    problem = Problem((Mask.from_dense(keep),), 1, 1, 1, 4, 4, FP64, 0.5, 1, padded)
    inputs = draw_inputs(problem)
    want = attend(problem, *inputs.arrays)
    for array in (inputs.k, inputs.v):
        array[:, :, 5] = array[:, :, ::7] = np.nan
    np.testing.assert_allclose(compute_gold(problem, inputs, CPU).out, want, atol=1e-13)


def test_memory_does_not_follow_the_entries():
    problem = Problem((load_mask("causal:n=8192"),), 1, 1, 1, 2, 2, FP32, 0.5, 1)
    tracemalloc.start()
    with patch("attnbench.measure.spread.usable_cores", return_value=2):
        compute_gold(problem, draw_inputs(problem), CPU)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 40e6  # the scores alone are 537 MB


@pytest.mark.parametrize("device", [CPU, Elsewhere()])
def test_the_error_is_the_worst_row(device):
    keep = np.tril(np.ones((40, 40), bool), -1)
    problem = Problem((Mask.from_dense(keep),), 2, 2, 2, 4, 4, FP64, 0.5, 1)
    gold = compute_gold(problem, draw_inputs(problem), CPU)
    out = gold.out.copy()
    out[1, 0, 17] += [0.3, 0, 0.4, 0]
    found = measure_error(out, gold, FP64, 1.0, device)
    assert found.worst == (1, 0, 17)
    assert found.error == pytest.approx(0.5 / (np.linalg.norm(gold.out[1, 0, 17]) + gold.spread[1, 0, 17]))
    assert found.max_abs == pytest.approx(0.4)
    out[0, 1, 0, 2] = 5e-324
    assert measure_error(out, gold, FP64, 1.0, device)[:2] == (np.inf, (0, 1, 0))
