import json
import tracemalloc
from dataclasses import replace
from pathlib import Path
from types import ModuleType
from unittest.mock import patch

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from attnbench import Mask, Problem, load_mask
from attnbench.devices.cpu import CpuDevice
from attnbench.measure.error import measure_error
from attnbench.measure.operations import Backward, Forward, scores
from attnbench.problem.dtypes import DTYPES, FP32, FP64
from attnbench.problem.inputs import Inputs, draw_inputs, round_inputs
from attnbench.problem.problem import Bias, EdgeBias
from tests.measure.plain import attend, weights, with_terms

CPU = CpuDevice()


class Elsewhere(CpuDevice):
    """Takes the paths that a GPU takes, with NumPy under another name."""

    backend = "gpu"
    xp = ModuleType("elsewhere")
    xp.__getattr__ = lambda name: getattr(np, name)

    def upload(self, array):
        assert array.flags.c_contiguous
        return array.copy()


def drawn(operation):
    return round_inputs(draw_inputs(operation.problem, operation.inputs), operation.inputs)


def output(problem, inputs, device=CPU, rows=None):
    return Forward(problem).gold(inputs, device, rows).outputs["out"]


def test_known_answer():
    known = json.loads(Path(__file__).with_name("known_answer.json").read_text())
    problem = Problem((load_mask("dense:n=2"),), 1, 3, 3, 4, 4, FP64, 0.5, 1)
    gold = output(problem, Inputs({name: np.array(known[name]) for name in "qkv"}))
    np.testing.assert_allclose(gold.values, known["output"], atol=1e-4)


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
    inputs = drawn(operation := Forward(problem))
    q, k, v = (x.astype(np.float64) * scale for x, scale in zip(inputs.arrays.values(), inputs.scales, strict=False))
    rows = np.arange(0, shape[0], 3) if sampled else None
    with patch.dict(scores.ROOM, cpu=room, gpu=room):
        gold = output(problem, inputs, device, rows)
    taken, p = slice(None, None, 3 if sampled else 1), weights(problem, q, k)
    np.testing.assert_allclose(gold.values, attend(problem, q, k, v)[:, :, taken], atol=1e-13)
    spread = np.sqrt((p**2 @ np.repeat(v**2, group, 1)).sum(-1))
    np.testing.assert_allclose(gold.sizes - np.linalg.norm(gold.values, axis=3), spread[:, :, taken], atol=1e-13)
    assert operation.flops_a_pair * problem.pairs == 2 * (d + 3) * (p > 0).sum()
    queries, keys = (p > 0).any(3).sum(), (p > 0).reshape(2, 2, -1, shape[1]).any(2).sum()
    assert (
        operation.least_bytes()
        == (queries * d + keys * (d + 3) + 2 * heads * shape[0] * 3) * problem.dtype.stored.itemsize
    )


@pytest.mark.parametrize("density", [0.01, 0.6])
def test_nan_in_unused_keys_is_harmless(density):
    keep = np.random.default_rng(0).random((200, 200)) < density
    keep[:, 5], padded = False, np.arange(200)[None] % 7 == 0
    problem = Problem((Mask.from_dense(keep),), 1, 1, 1, 4, 4, FP64, 0.5, 1, padded)
    inputs = drawn(Forward(problem))
    want = attend(problem, *inputs.arrays.values())
    for array in (inputs.arrays["k"], inputs.arrays["v"]):
        array[:, :, 5] = array[:, :, ::7] = np.nan
    np.testing.assert_allclose(output(problem, inputs).values, want, atol=1e-13)


def test_memory_does_not_follow_the_entries():
    problem = Problem((load_mask("causal:n=8192"),), 1, 1, 1, 2, 2, FP32, 0.5, 1)
    tracemalloc.start()
    with patch("attnbench.measure.parallel.usable_cores", return_value=2):
        output(problem, drawn(Forward(problem)))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 40e6  # the scores alone are 537 MB


@pytest.mark.parametrize("device", [CPU, Elsewhere()])
def test_the_error_is_the_worst_row(device):
    keep = np.tril(np.ones((40, 40), bool), -1)
    problem = Problem((Mask.from_dense(keep),), 2, 2, 2, 4, 4, FP64, 0.5, 1)
    gold = output(problem, drawn(Forward(problem)))
    out = gold.values.copy()
    out[1, 0, 17] += [0.3, 0, 0.4, 0]
    found = measure_error(out, gold, None, 1.0, device)
    assert found.worst == (1, 0, 17)
    assert found.error == pytest.approx(0.5 / gold.sizes[1, 0, 17])
    assert found.max_abs == pytest.approx(0.4)
    out[0, 1, 0, 2] = 5e-324
    assert measure_error(out, gold, None, 1.0, device)[:2] == (np.inf, (0, 1, 0))


@st.composite
def problems_with_terms(draw):
    m, n = draw(st.sampled_from([(1, 9), (7, 5), (140, 30), (40, 150)]))
    rng, density = np.random.default_rng(0), draw(st.sampled_from([0.03, 0.5]))
    kind = draw(st.sampled_from(["edge bias", "one mask", "item masks"]))
    masks = [Mask.from_dense((rng.random((m, n)) < density) | np.eye(m, n, dtype=bool)) for _ in range(8)]
    masks = masks if kind == "item masks" else masks[:1]
    bias_shape = tuple(size if draw(st.booleans()) else 1 for size in (2, 4, m, n))
    terms = {
        "item_masks": kind == "item masks",
        "bias": Bias(bias_shape, FP64.stored) if draw(st.booleans()) else None,
        "edge_bias": EdgeBias(draw(st.sampled_from([1, 4])), masks[0].csr()[0]) if kind == "edge bias" else None,
        "alibi": draw(st.booleans()),
        "softcap": draw(st.sampled_from([None, 0.8])),
        "sinks": draw(st.booleans()),
    }
    padded = rng.random((2, n)) < 0.3 if draw(st.booleans()) else None
    cut = [mask.causal() for mask in masks] if draw(st.booleans()) else masks
    return Problem(tuple(cut), 2, 4, 2, 3, 2, FP64, -0.7, 1, padded, **terms), masks[0]


@settings(max_examples=60, deadline=None, derandomize=True)
@given(problems_with_terms(), st.sampled_from([600, 1 << 18]), st.sampled_from([CPU, Elsewhere()]))
def test_gold_with_terms_is_the_dense_formula_and_its_gradients_are_finite_differences(made, room, device):
    problem, given_mask = made
    terms = tuple(name for name in ("bias", "edge_bias", "sinks") if getattr(problem, name))
    backward = Backward(replace(problem, backward=True, term_gradients=terms))
    inputs = drawn(backward)
    with patch.dict(scores.ROOM, cpu=room, gpu=room):
        forward = Forward(replace(problem, lse=True)).gold(inputs, device).outputs
        gradients = backward.gold(inputs, device).outputs
    out, lse = with_terms(problem, inputs.arrays, given_mask)
    np.testing.assert_allclose(forward["out"].values, out, atol=1e-13)
    np.testing.assert_allclose(forward["lse"].values[..., 0], lse, atol=1e-13)
    assert len(gradients) == 3 + len(terms)
    for name in ("q", "k", "v", *terms):
        array = inputs.arrays[name]
        step = 1e-6 * np.random.default_rng(1).standard_normal(array.shape)
        ahead, behind = (with_terms(problem, inputs.arrays | {name: array + x}, given_mask)[0] for x in (step, -step))
        change = ((ahead - behind) * inputs.arrays["grad"]).sum() / 2
        assert gradients[f"grad_{name}"].values.ravel() @ step.ravel() == pytest.approx(change, rel=1e-6, abs=1e-13)
