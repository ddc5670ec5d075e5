"""From a case's options and masks to the Problem that kernels see."""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from attnbench.errors import InputError
from attnbench.masks.per_head import HeadMasks
from attnbench.memory import require_memory
from attnbench.problem.case import Case
from attnbench.problem.dtypes import DTYPES, INT8
from attnbench.problem.inputs import STREAMS
from attnbench.problem.problem import Bias, EdgeBias, Problem
from attnbench.problem.supplied import Supplied


def stated_sizes(case: Case, supplied: Supplied | None) -> dict[str, int]:
    """The sizes that the options give, or else the supplied inputs."""
    sizes = {"batch": len(case.lengths)} if len(case.lengths) > 1 else {}
    if supplied is not None:
        (batch, heads, _, d), (_, kv_heads, _, dv) = supplied.arrays["q"].shape, supplied.arrays["v"].shape
        sizes = {"batch": batch, "heads": heads, "d": d, "kv_heads": kv_heads, "dv": dv}
    return sizes | {name: size for name in ("batch", "heads", "kv_heads", "d", "dv") if (size := getattr(case, name))}


def build_problem(case: Case, masks: HeadMasks, supplied: Supplied | None = None) -> Problem:
    sizes = {"batch": masks.batch, "heads": masks.heads, "d": 64} | stated_sizes(case, supplied)
    dtype, first = DTYPES[case.dtype], masks.masks[0]
    if case.head_mask and len(case.head_mask) != sizes["heads"]:
        raise InputError(f"--head-mask: {len(case.head_mask)} given for {sizes['heads']} heads; give one for each head")
    if case.mode == "backward" and dtype is INT8:
        raise InputError("--mode backward needs a float type: int8 has no backward pass")
    scales = case.scale, supplied and supplied.scale, 1 / math.sqrt(sizes["d"])
    bias_shape: Any = (1, sizes["heads"], *first.shape) if case.bias else None
    if supplied and "bias" in supplied.arrays:
        bias_shape = supplied.arrays["bias"].shape
    edge_bias = None
    if case.edge_bias:
        edge_bias = EdgeBias(
            sizes["heads"] if case.edge_bias == "normal" else 1, np.append(0, np.cumsum(first.degrees))
        )
    if case.causal or (supplied and supplied.causal):
        masks = masks.causal()
    return Problem(
        masks=masks.masks,
        batch=sizes["batch"],
        heads=sizes["heads"],
        kv_heads=sizes.get("kv_heads", sizes["heads"]),
        d=sizes["d"],
        dv=sizes.get("dv", sizes["d"]),
        dtype=dtype,
        scale=next(scale for scale in scales if scale is not None),
        threads=case.thread_count,
        key_padding=_key_padding(case, sizes["batch"], first.shape[1]),
        layout=case.layout,
        item_masks=masks.item_masks,
        bias=bias_shape and Bias(bias_shape, dtype.summed if dtype is INT8 else dtype.stored),
        edge_bias=edge_bias,
        alibi=case.alibi,
        softcap=case.softcap,
        sinks=case.sinks,
        lse=case.return_lse and case.mode == "forward",
        backward=case.mode == "backward",
    )


def _key_padding(case: Case, batch: int, n: int) -> NDArray[np.bool_] | None:
    if not case.lengths and not case.padding:
        return None
    require_memory(10 * batch * n, f"padding for {batch:,} x {n:,} keys")
    if case.padding:
        return np.random.default_rng([case.seed, STREAMS["padding"]]).random((batch, n)) < case.padding
    if len(case.lengths) not in (1, batch):
        raise InputError(f"--lengths: {len(case.lengths)} given for a batch of {batch}; give one, or one an item")
    if max(case.lengths) > n:
        raise InputError(f"--lengths: {max(case.lengths)} is more than the mask's {n} keys")
    return np.arange(n) >= np.broadcast_to(case.lengths, batch)[:, None]
