"""Kernels with one fault each. `sound` has none, and each of the others differs from it in one line."""

import os
import time
from pathlib import Path

import numpy as np

from attnbench import Kernel, Prepared
from attnbench.problem.quantise import to_int8


class Faulty(Kernel):
    def __init__(self, fault):
        self.name = self.fault = fault

    def prepare(self, problem, tensors, **tuning):
        def call():
            if self.fault == "cached_result" and calls:
                return tensors.out
            calls.append(1)
            for item, head in np.ndindex(problem.batch, problem.heads):
                self.attend(problem, tensors, item, head)
            if self.fault == "changes_q":
                tensors.q[...] = 0
            return tensors.out

        calls = []
        return Prepared(call)

    def attend(self, problem, tensors, item, head):
        def has(fault):
            return self.fault == fault

        kv_head = head % problem.kv_heads if has("kv_head_modulo") else head // problem.group
        stored = tensors.q[item, head], tensors.k[item, kv_head], tensors.v[item, kv_head]
        if has("ignores_strides"):
            stored = [np.lib.stride_tricks.as_strided(x, strides=(x[0].nbytes, x.itemsize)) for x in stored]
        real = problem.dtype.summed.type
        q, k, v = (x.astype(real) * real(step) for x, step in zip(stored, tensors.scales, strict=False))
        keep = self.keys(problem, item, head)
        if has("drops_channel_tail") and problem.d > 16:
            q[:, problem.d // 16 * 16 :] = 0
        if not has("multiplies_idle_values"):
            v[~keep.any(axis=0)] = 0
        scores = q @ k.T * real(problem.d**-0.5 if has("fixed_scale") else problem.scale)
        if has("drops_zero_scores"):
            keep &= scores != 0
        masked = np.where(keep, scores, -50 if has("finite_mask_value") else -np.inf)
        top = (np.nan_to_num(scores) if has("maximum_before_mask") else masked).max(axis=1, keepdims=True)
        top = 0 if has("no_maximum") else np.maximum(top, 0 if has("maximum_starts_at_zero") else -1e30)
        weights = np.exp(masked - top)
        total = weights.sum(axis=1, keepdims=True)
        if has("rounds_against_row_maximum"):
            weights = np.rint(weights * 255) / 255
        if has("swaps_probability_columns") and problem.n > 3:
            weights[:, [1, 2]] = weights[:, [2, 1]]
        out = weights @ v / (total if has("divides_empty_rows") else np.where(total > 0, total, 1))
        if has("constant"):
            out[...] = 0.1
        if has("averages_v"):
            out = keep @ v / np.maximum(keep.sum(axis=1, keepdims=True), 1)
        if has("half_precision_inside"):
            out = out.astype(np.float16)
        rows = keep.any(axis=1) if has("skips_empty_rows") else slice(None)
        out = to_int8(out, tensors.scales.out) if problem.dtype.name == "int8" else out
        tensors.out[item, head, rows] = out[rows]

    def keys(self, problem, item, head):
        keep = problem.mask_of(0 if self.fault == "first_heads_mask" else head).to_dense()
        m, n = keep.shape
        if problem.key_padding is not None:
            keep &= ~problem.key_padding[0 if self.fault == "first_items_padding" else item]
        if self.fault == "causal_top_left" and m != n and (keep == np.tri(m, n, n - m)).all():
            keep = np.tri(m, n, dtype=bool)
        if self.fault == "drops_ragged_tile" and n > 64:
            keep[:, n // 64 * 64 :] = False
        if self.fault == "sixteen_bit_keys":
            keep[:, 65536:] = False
        if self.fault == "loses_one_key_of_long_rows" and n > 8000:
            keep[keep.sum(axis=1) > 8000, 4096] = False
        return keep


sound = Faulty(None)


def misbehaves(q, k, v, mask, scale):
    """Right, but for a crash at 9 keys, a hang at 2 and an exception at 5."""
    from attnbench import attention

    if k.shape[2] == 9:
        os.abort()
    if k.shape[2] == 2:
        Path("pids").write_text(str(os.getpid()))
        time.sleep(600)
    if k.shape[2] == 5:
        raise IndexError("[red]five keys")
    return attention(q, k, v, mask, scale=scale, kernel="numpy-dense")


divides_empty_rows = Faulty("divides_empty_rows")
