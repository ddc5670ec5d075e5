"""Attention in a few dense lines, and kernels made from it with one change each."""

import numpy as np

from attnbench import Kernel, Prepared


def weights(problem, q, k):
    keep = np.stack([problem.mask_of(head).to_dense() for head in range(problem.heads)])[None]
    if problem.key_padding is not None:
        keep = keep & ~problem.key_padding[:, None, None]
    scores = np.where(keep, problem.scale * q @ np.repeat(k, problem.group, 1).swapaxes(2, 3), -1e300)
    p = np.exp(scores - scores.max(-1, keepdims=True)) * keep
    return p / np.maximum(p.sum(-1, keepdims=True), 1e-300)


def attend(problem, q, k, v):
    return weights(problem, q, k) @ np.repeat(np.nan_to_num(v), problem.group, 1)


def with_terms(problem, arrays, given_mask=None):
    """The output and the log-sum-exp. `given_mask` is the one whose entries an edge bias follows."""
    q, k, v = arrays["q"], *(np.repeat(arrays[name], problem.group, 1) for name in "kv")
    scores = problem.scale * q @ k.swapaxes(2, 3)
    if problem.softcap:
        scores = problem.softcap * np.tanh(scores / problem.softcap)
    if problem.bias:
        scores += arrays["bias"]
    if problem.edge_bias:
        scores[:, :, *(given_mask or problem.masks[0]).to_dense().nonzero()] += arrays["edge_bias"]
    if problem.alibi:
        query, key = np.ogrid[: problem.m, : problem.n]
        scores -= arrays["slopes"][:, None, None] * abs(key - (query + problem.n - problem.m))
    keep = np.array([[problem.mask_of(h, b).to_dense() for h in range(problem.heads)] for b in range(problem.batch)])
    if problem.key_padding is not None:
        keep &= ~problem.key_padding[:, None, None]
    p = np.exp(scores) * keep
    total = p.sum(3) + (np.exp(arrays["sinks"])[:, None] if problem.sinks else 0)
    with np.errstate(divide="ignore"):
        return p @ v / np.maximum(total, 1e-300)[..., None], np.log(total)


class Plain(Kernel):
    """Computes `formula(problem, q, k, v)` in float64, and stores it in the problem's type."""

    name = "plain"

    def __init__(self, formula=attend):
        self.formula = formula

    def prepare(self, problem, tensors):
        def call():
            values = (x.astype(np.float64) * scale for x, scale in zip(tensors[:3], tensors.scales, strict=False))
            out = self.formula(problem, *values) / tensors.scales.out
            tensors.out[...] = np.rint(out).clip(-127, 127) if problem.dtype.name == "int8" else out
            return tensors.out

        return Prepared(self.wrap(call, tensors))

    def wrap(self, call, tensors):
        return call
