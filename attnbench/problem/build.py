"""From a case's options and masks to the Problem that kernels see."""

import math

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from attnbench.errors import InputError
from attnbench.masks.mask import Mask
from attnbench.memory import require_memory
from attnbench.problem.case import Case
from attnbench.problem.dtypes import DTYPES, INT8
from attnbench.problem.inputs import Inputs, shapes_of
from attnbench.problem.layouts import check_layout
from attnbench.problem.problem import Problem
from attnbench.problem.usage import used_keys

_PADDING_STREAM = 3  # the inputs draw from streams 0 to 2 of the seed


def build_problem(case: Case, masks: tuple[Mask, ...], supplied: Inputs | None = None) -> Problem:
    """Sizes that the case leaves open come from the supplied inputs, if there are any."""
    sizes = {"batch": len(case.lengths) or 1, "heads": len(masks), "d": 64}
    if supplied is not None:
        (batch, heads, _, d), (_, kv_heads, _, dv) = supplied.q.shape, supplied.v.shape
        sizes = {"batch": batch, "heads": heads, "d": d, "kv_heads": kv_heads, "dv": dv}
    sizes |= {name: size for name in ("batch", "heads", "kv_heads", "d", "dv") if (size := getattr(case, name))}
    if case.head_mask and len(masks) != sizes["heads"]:
        raise InputError(f"--head-mask: {len(masks)} given for {sizes['heads']} heads; give one for each head")
    problem = Problem(
        masks=tuple(mask.causal() if case.causal else mask for mask in masks),
        batch=sizes["batch"],
        heads=sizes["heads"],
        kv_heads=sizes.get("kv_heads", sizes["heads"]),
        d=sizes["d"],
        dv=sizes.get("dv", sizes["d"]),
        dtype=DTYPES[case.dtype],
        scale=1 / math.sqrt(sizes["d"]) if case.scale is None else case.scale,
        threads=case.thread_count,
        key_padding=_key_padding(case, sizes["batch"], masks[0].shape[1]),
        layout=case.layout,
    )
    check_layout(problem)
    if supplied is not None:
        _check_supplied(problem, supplied, f"--inputs {case.inputs}")
    return problem


def _key_padding(case: Case, batch: int, n: int) -> NDArray[np.bool_] | None:
    if not case.lengths and not case.padding:
        return None
    require_memory(10 * batch * n, f"padding for {batch:,} x {n:,} keys")
    if case.padding:
        return np.random.default_rng([case.seed, _PADDING_STREAM]).random((batch, n)) < case.padding
    if len(case.lengths) not in (1, batch):
        raise InputError(f"--lengths: {len(case.lengths)} given for a batch of {batch}; give one, or one an item")
    if max(case.lengths) > n:
        raise InputError(f"--lengths: {max(case.lengths)} is more than the mask's {n} keys")
    return np.arange(n) >= np.broadcast_to(case.lengths, batch)[:, None]


def _check_supplied(problem: Problem, inputs: Inputs, subject: str) -> None:
    largest = float(ml_dtypes.finfo(np.float32 if problem.dtype is INT8 else problem.dtype.stored).max)
    for name, array, shape in zip("qkv", inputs.arrays, shapes_of(problem), strict=False):
        if array.shape != shape:
            raise InputError(
                f"{subject}: {name} is {array.shape}, but the mask and options need "
                f"(batch, heads, length, channels) = {shape}"
            )
        peaks = np.maximum(array.max(axis=3), -array.min(axis=3))
        peak = float(peaks.max(initial=0, where=True if name == "q" else used_keys(problem)))
        if not math.isfinite(peak):
            raise InputError(f"{subject}: {name} holds NaN or infinity, which only an unused key may")
        if peak > largest:
            raise InputError(f"{subject}: {name} holds {peak:g}, which is too large for {problem.dtype}")
