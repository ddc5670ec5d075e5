"""Random problems with any feature, and their answers from the formula in float64, one row at a time."""

from dataclasses import fields, replace

import numpy as np
from hypothesis import strategies as st

from attnbench import Mask, Problem, Tensors
from attnbench.problem.dtypes import DTYPES
from attnbench.problem.problem import Bias, EdgeBias

TOLERANCES = {"fp64": 1e-11, "fp32": 2e-5, "fp16": 5e-3, "bf16": 4e-2}
TERMS = ("bias", "edge_bias", "sinks")


@st.composite
def problems(draw, features=(), dtypes=tuple(TOLERANCES), channels=((8, 8), (1, 1), (31, 31), (5, 12)), chance=0.4):
    """Each of the features is set with this chance."""
    rng = np.random.default_rng(draw(st.integers(0, 2**32)))
    m, n, batch, kv_heads, group, threads = (int(rng.integers(1, most + 1)) for most in (20, 40, 3, 2, 3, 2))
    m = n if rng.random() < 0.3 else m
    heads, dtype, (d, dv) = kv_heads * group, DTYPES[rng.choice(dtypes)], channels[rng.integers(len(channels))]
    chosen = {feature for feature in features if rng.random() < chance}
    kinds = [
        lambda: np.ones((m, n), bool),
        lambda: np.tri(m, n, dtype=bool),
        lambda: np.tri(m, n, n - m, dtype=bool),
        lambda: np.tri(m, n, dtype=bool) & ~np.tri(m, n, -3, dtype=bool),
        lambda: np.tile(rng.random(n) < 0.6, (m, 1)),
        lambda: rng.random((m, n)) < 0.02,
        lambda: rng.random((m, n)) < 0.3,
    ]
    options, count = {}, rng.choice([1, 1, heads])
    if "edge_bias" in chosen:
        count = 1
    elif "item_masks" in chosen:
        options["item_masks"], count = True, count * batch
    pool = [Mask.from_dense(kinds[rng.integers(len(kinds))]()) for _ in range(3)]
    masks = [pool[rng.integers(3)] for _ in range(count)]
    if "edge_bias" in chosen:
        options["edge_bias"] = EdgeBias(int(rng.choice([1, heads])), masks[0].csr()[0])
        masks = [masks[0].causal()] if rng.random() < 0.5 else masks
    if "bias" in chosen:
        shape = tuple(size if rng.random() < 0.6 else 1 for size in (batch, heads, m, n))
        options["bias"] = Bias(shape, dtype.stored if rng.random() < 0.5 else dtype.summed)
    options |= dict.fromkeys(chosen & {"alibi", "sinks", "backward"}, True)
    options["lse"] = "lse" in chosen and "backward" not in chosen
    options["softcap"] = 1.5 if "softcap" in chosen else None
    if "backward" in chosen and "term_gradients" in features:
        options["term_gradients"] = tuple(term for term in TERMS if term in chosen and rng.random() < 0.8)
    tails = np.arange(n) >= rng.integers(0, n + 1, (batch, 1))
    padding = [None, None, rng.random((batch, n)) < 0.4, tails, tails[[0] * batch]][rng.integers(5)]
    return Problem(tuple(masks), batch, heads, kv_heads, d, dv, dtype, 0.3, threads, padding, "bshd", **options)


def make_tensors(problem, seed=0):
    """Seeded inputs, in the bshd layout so that nothing is contiguous, beside outputs that hold NaN."""
    rng, p, summed = np.random.default_rng(seed), problem, problem.dtype.summed

    def normal(length, heads, channels):
        return rng.normal(size=(p.batch, length, heads, channels)).astype(p.dtype.stored).swapaxes(1, 2)

    q, k, v = normal(p.m, p.heads, p.d), normal(p.n, p.kv_heads, p.d), normal(p.n, p.kv_heads, p.dv)
    tensors = Tensors(q, k, v, np.full_like(normal(p.m, p.heads, p.dv), np.nan))
    if p.bias:
        bias = np.where(rng.random(p.bias.shape) < 0.1, -np.inf, rng.normal(size=p.bias.shape))
        tensors.bias = bias.astype(p.bias.dtype)
    if p.edge_bias:
        tensors.edge_bias = rng.normal(size=p.edge_bias.shape).astype(summed)
    if p.alibi:
        tensors.slopes = rng.uniform(0, 0.2, p.heads).astype(summed)
    if p.sinks:
        tensors.sinks = rng.normal(size=p.heads).astype(summed)
    if p.lse or p.backward:
        tensors.lse = np.full((p.batch, p.heads, p.m), np.nan, summed)
    if p.backward:
        tensors.grad = normal(p.m, p.heads, p.dv)
        tensors.grad_q, tensors.grad_k, tensors.grad_v = (np.full_like(x, np.nan) for x in (q, k, v))
        for term in p.term_gradients:
            setattr(tensors, f"grad_{term}", np.full(getattr(tensors, term).shape, np.nan, summed))
        fill_forward_results(problem, tensors)
    return tensors


def fill_forward_results(problem, tensors):
    forward = reference(replace(problem, backward=False, term_gradients=(), lse=True), tensors)
    tensors.out[...], tensors.lse[...] = forward["out"], forward["lse"]


def converted(tensors, convert):
    arrays = {field.name: getattr(tensors, field.name) for field in fields(tensors) if field.name != "scales"}
    return Tensors(**{name: convert(array) for name, array in arrays.items() if array is not None})


@np.errstate(all="ignore")
def reference(problem, tensors):
    """Each of the problem's outputs, by name."""
    p, t = problem, converted(tensors, lambda array: array.astype(np.float64))
    found = {"out": np.zeros(t.out.shape), "lse": np.zeros(t.out.shape[:3])}
    names = ["q", "k", "v", *(term for term in TERMS if getattr(p, term))]
    found |= {f"grad_{name}": np.zeros(getattr(t, name).shape) for name in names}
    for item, head in np.ndindex(p.batch, p.heads):
        kv_head = head // p.group
        for row, kept in enumerate(p.mask_of(head, item).to_dense()):
            keys = np.flatnonzero(kept)
            entries, added = np.arange(len(keys)), np.zeros(len(keys))
            if p.bias:
                bias_row = tuple(np.array([item, head, row]) % p.bias.shape[:3])
                added += t.bias[bias_row][keys % p.bias.shape[3]]
            if p.edge_bias:
                entries += p.edge_bias.offsets[row]
                added += t.edge_bias[head % p.edge_bias.heads, entries]
            if p.alibi:
                added -= t.slopes[head] * abs(keys - (row + p.n - p.m))
            live = (added != -np.inf) & (True if p.key_padding is None else ~p.key_padding[item, keys])
            keys, entries, added = keys[live], entries[live], added[live]
            q, k, v = t.q[item, head, row], t.k[item, kv_head, keys], t.v[item, kv_head, keys]
            scores = p.scale * k @ q
            if p.softcap:
                scores = p.softcap * np.tanh(scores / p.softcap)
            sink = t.sinks[head] if p.sinks else -np.inf
            lse = found["lse"][item, head, row] = np.logaddexp.reduce(scores + added, initial=sink)
            weights = np.exp(scores + added - lse)
            out = found["out"][item, head, row] = weights @ v
            if not p.backward:
                continue
            grad = t.grad[item, head, row]
            grad_scores = weights * (v @ grad - out @ grad)
            if p.bias:
                np.add.at(found["grad_bias"][bias_row], keys % p.bias.shape[3], grad_scores)
            if p.edge_bias:
                found["grad_edge_bias"][head % p.edge_bias.heads, entries] += grad_scores
            if p.sinks:
                found["grad_sinks"][head] -= np.exp(sink - lse) * (out @ grad)
            grad_scores *= p.scale * (1 - (scores / p.softcap) ** 2 if p.softcap else 1)
            found["grad_q"][item, head, row] = grad_scores @ k
            found["grad_k"][item, kv_head, keys] += np.outer(grad_scores, q)
            found["grad_v"][item, kv_head, keys] += np.outer(weights, grad)
    if p.backward:
        return {f"grad_{name}": found[f"grad_{name}"] for name in ("q", "k", "v", *p.term_gradients)}
    return {name: found[name] for name in (("out", "lse") if p.lse else ("out",))}


def assert_right(problem, tensors, returned):
    """`returned` is what the kernel's call gave. It must be finite exactly where the formula is, and match there."""
    on_host = converted(tensors, _on_host)
    if not isinstance(returned, dict):
        returned = {} if returned is None else {"out": returned}
    for name, wanted in reference(problem, on_host).items():
        got, slot = returned.get(name, getattr(tensors, name)), getattr(tensors, name)
        assert (type(got), got.shape, got.dtype) == (type(slot), slot.shape, slot.dtype), name
        got, finite = _on_host(got).astype(np.float64), np.isfinite(wanted)
        np.testing.assert_array_equal(np.isfinite(got), finite, name)
        if name == "lse":
            np.testing.assert_array_equal(got == -np.inf, wanted == -np.inf)
        tolerance = TOLERANCES[problem.dtype.name] * abs(wanted[finite]).max(initial=3 if problem.backward else 1)
        np.testing.assert_allclose(got[finite], wanted[finite], rtol=0, atol=tolerance, err_msg=name)


def check(kernel, problem, upload=np.asarray, **tuning):
    """Returns what the kernel chose. The inputs change after `prepare`, which must not have copied them."""
    tensors = converted(make_tensors(problem, seed=1), upload)
    prepared = kernel.prepare(problem, tensors, **tuning)
    fresh = make_tensors(problem, seed=2)
    for field in fields(fresh):
        if isinstance(array := getattr(fresh, field.name), np.ndarray):
            getattr(tensors, field.name)[...] = upload(array)
    assert_right(problem, tensors, prepared.call())
    return prepared.detail


def _on_host(array):
    return array.get() if hasattr(array, "get") else array
