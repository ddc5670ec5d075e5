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
