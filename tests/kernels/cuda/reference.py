"""Running a GPU kernel on host arrays, and judging it by the textbook formula in float64."""

from dataclasses import dataclass

import numpy as np
import pytest

from attnbench.kernels.protocol import why_unsupported
from attnbench.kernels.registry import find_kernel
from attnbench.masks.mask import Mask
from attnbench.problem.dtypes import DTYPES
from attnbench.problem.problem import Problem
from attnbench.problem.tensors import Scales, Tensors

ROWS = [("cuda-rows", dtype) for dtype in ("fp64", "fp32", "fp16", "bf16", "int8")]
TILES = [("cuda-tile", dtype) for dtype in ("fp32", "fp16", "bf16", "int8")]
HOPPER = [("cuda-hopper", dtype) for dtype in ("fp16", "bf16")]
# One for each path through the sources; fp16 and bf16 differ in one instruction.
PATHS = [("cuda-rows", "fp32"), ("cuda-rows", "int8"), *TILES[:2], TILES[3], HOPPER[0]]
TOLERANCES = {"fp64": 1e-12, "fp32": 2e-5, "fp16": 2e-3, "bf16": 1.6e-2, "int8": 8e-2}


@dataclass
class Layout:
    """Where a tensor lies in a buffer whose other bytes are all 0xFF: NaN in every float type."""

    order: tuple[int, int, int] = (0, 1, 2)  # of batch, head and position, outermost first
    gap: int = 0  # elements after each row
    offset: int = 0  # elements before the first
    backwards: bool = False  # positions run down in memory

    def place(self, gpu, array):
        shape = (*(array.shape[axis] for axis in self.order), array.shape[3] + self.gap)

        def view(raw):
            rows = raw.view(array.dtype)[self.offset :].reshape(shape)[..., : array.shape[3]]
            return rows.transpose(*map(int, np.argsort(self.order)), 3)[:, :, :: -1 if self.backwards else 1]

        raw = np.full((np.prod(shape) + self.offset) * array.itemsize, 0xFF, np.uint8)
        view(raw)[...] = array
        on_device = gpu.upload(raw)
        return view(on_device), raw, on_device, view


def to_host(array):
    return array.get() if hasattr(array, "get") else array


def textbook(q, k, v, keep, scale):
    """The output, and the size against which each row's error is measured."""
    k, v = (np.nan_to_num(x).repeat(q.shape[1] // x.shape[1], axis=1) for x in (k, v))
    scores = np.where(keep, scale * q @ k.swapaxes(2, 3), -np.inf)
    p = np.exp(scores - np.maximum(scores.max(axis=3, keepdims=True), -1e300))
    p /= np.maximum(p.sum(axis=3, keepdims=True), 1)
    return p @ v, np.linalg.norm(p @ v, axis=3) + np.sqrt(p**2 @ (v**2).sum(axis=3, keepdims=True))[..., 0]


def check(gpu, name, dtype, keep, *, d=64, dv=None, batch=1, heads=1, kv_heads=None, padding=None, scale=None,
          layout=None, inputs=None, tolerance=None, **tuning):  # fmt: skip
    """Assert a right result under `keep`, (m, n) or (heads, m, n), and return its `Prepared` and tensors."""
    kernel, dtype, dv, kv_heads = find_kernel(name, "gpu"), DTYPES[dtype], dv or d, kv_heads or heads
    if reason := kernel.unavailable():
        pytest.skip(reason)
    (m, n), scale, rng = keep.shape[-2:], d**-0.5 if scale is None else scale, np.random.default_rng(0)
    shapes = (batch, heads, m, d), (batch, kv_heads, n, d), (batch, kv_heads, n, dv)
    exact = [rng.normal(size=shape) for shape in shapes]
    if inputs:
        inputs(*exact)
    steps = [(np.abs(x).max() or 127) / 127 if dtype.name == "int8" else 1 for x in exact]
    stored = [
        (np.rint(x / step) if dtype.name == "int8" else x).astype(dtype.stored)
        for x, step in zip(exact, steps, strict=True)
    ]
    kept = np.broadcast_to(keep if padding is None else keep & ~padding[:, None, None], (batch, heads, m, n))
    if dtype.name != "int8":
        for x in stored[1:]:
            x[~kept.reshape(batch, kv_heads, -1, n).any(axis=2)] = np.nan
    gold, size = textbook(*(x.astype(float) * step for x, step in zip(stored, steps, strict=True)), kept, scale)
    out_step = (np.abs(gold).max() or 127) / 127 if dtype.name == "int8" else 1

    masks = tuple(map(Mask.from_dense, keep.reshape(-1, m, n)))
    problem = Problem(masks, batch, heads, kv_heads, d, dv, dtype, scale, 1, padding)
    assert why_unsupported(kernel, problem) is None
    poison = np.full(gold.shape, -128 if dtype.name == "int8" else np.nan).astype(dtype.stored)
    placed = [(layout or Layout()).place(gpu, x) for x in (*stored, poison)]
    tensors = Tensors(*(entry[0] for entry in placed), Scales(*steps, out_step))
    prepared = kernel.prepare(problem, tensors, **tuning)
    prepared.call()

    _, raw, on_device, view = placed[3]
    out = view(to_host(on_device)).copy()
    view(raw)[...] = out
    for _, raw, on_device, _ in placed:
        assert np.array_equal(raw, to_host(on_device)), "an input changed, or a byte beside the output"
    forgiven = out_step / 2 if dtype.name == "int8" else 0
    error = np.linalg.norm(np.maximum(np.abs(out.astype(float) * out_step - gold) - forgiven, 0), axis=3)
    assert not out[~kept.any(axis=3)].astype(float).any(), "an empty row is not zero"
    assert (error / np.maximum(size, 1e-300)).max() <= (tolerance or TOLERANCES[dtype.name])
    return prepared, tensors
