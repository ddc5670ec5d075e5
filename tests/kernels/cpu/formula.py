"""Attention as the textbook writes it, and seeded inputs for it."""

import numpy as np

import attnbench
from attnbench.problem.dtypes import DTYPES

TOLERANCE = {"fp64": 1e-12, "fp32": 2e-5, "fp16": 2e-3, "bf16": 1.6e-2, "int8": 8e-2}


def in_type(x, dtype):
    return attnbench.quantise(x) if dtype == "int8" else x.astype(DTYPES[dtype].stored)


def as_floats(x):
    return (x.dequantise() if isinstance(x, attnbench.Quantised) else x).astype(np.float64)


def inputs(dtype, m, n, d, dv, batch=1, heads=1, kv_heads=1, seed=0):
    random = np.random.default_rng(seed)
    shapes = (batch, heads, m, d), (batch, kv_heads, n, d), (batch, kv_heads, n, dv)
    return [in_type(random.standard_normal(shape), dtype) for shape in shapes]


def worst_error(out, q, k, v, keep, scale=None):
    """`keep` broadcasts to (batch, heads, m, n). NaN, or anything but zero in an empty row, counts as infinite."""
    slack = out.scale / 2 if isinstance(out, attnbench.Quantised) else 0
    out, q, k, v = map(as_floats, (out, q, k, v))
    k, v = (np.repeat(np.nan_to_num(x), q.shape[1] // x.shape[1], axis=1) for x in (k, v))
    scores = np.where(keep, q @ k.swapaxes(2, 3) * (q.shape[3] ** -0.5 if scale is None else scale), -1e300)
    weights = np.exp(scores - scores.max(axis=3, keepdims=True)) * keep
    weights /= np.maximum(weights.sum(axis=3, keepdims=True), 1e-300)
    want = weights @ v
    size = np.linalg.norm(want, axis=3) + np.sqrt(weights**2 @ (v**2).sum(axis=3, keepdims=True))[..., 0]
    off = np.linalg.norm(np.maximum(abs(out - want) - slack, 0), axis=3)
    return np.nan_to_num(off / np.maximum(size, 1e-150), nan=np.inf).max()
