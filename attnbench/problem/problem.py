"""One attention problem as kernels see it."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from attnbench.errors import InputError
from attnbench.masks.mask import Mask
from attnbench.problem.dtypes import DType


@dataclass(frozen=True, eq=False)
class Problem:
    """Everything but the tensors, so that a kernel can decline before they are allocated."""

    masks: tuple[Mask, ...]  # one for all heads, or one a head; causal is already applied
    batch: int
    heads: int
    kv_heads: int
    d: int
    dv: int
    dtype: DType
    scale: float
    threads: int
    key_padding: NDArray[np.bool_] | None = None  # (batch, n), contiguous, on the host; true = ignore this key
    layout: str = "bhsd"  # how the tensors lie in memory; their strides say the same

    def __post_init__(self) -> None:
        for name in ("batch", "heads", "kv_heads", "d", "dv", "threads"):
            if getattr(self, name) < 1:
                raise InputError(f"{name} must be at least 1, not {getattr(self, name)}")
        if self.heads % self.kv_heads:
            raise InputError(f"kv_heads ({self.kv_heads}) must divide heads ({self.heads})")
        if len(self.masks) not in (1, self.heads):
            raise InputError(f"{len(self.masks)} masks for {self.heads} heads: give one mask, or one for each head")
        for mask in self.masks[1:]:
            if mask.shape != self.masks[0].shape:
                raise InputError(f"the heads' masks differ in shape: {self.masks[0].shape} and {mask.shape}")
        if not math.isfinite(self.scale):
            raise InputError(f"scale must be finite, not {self.scale}")
        if self.key_padding is not None and self.key_padding.shape != (self.batch, self.n):
            raise InputError(f"key_padding must be (batch, n) = {(self.batch, self.n)}, not {self.key_padding.shape}")

    @property
    def m(self) -> int:
        return self.masks[0].shape[0]

    @property
    def n(self) -> int:
        return self.masks[0].shape[1]

    @property
    def group(self) -> int:
        """Query heads for each KV head: head h reads KV head `h // group`."""
        return self.heads // self.kv_heads

    def mask_of(self, head: int) -> Mask:
        return self.masks[head % len(self.masks)]

    @cached_property
    def heads_by_mask(self) -> dict[Mask, list[int]]:
        """Each distinct mask, with the heads that use it."""
        if len(self.masks) == 1:
            return {self.masks[0]: list(range(self.heads))}
        found: dict[Mask, list[int]] = {}
        for head, mask in enumerate(self.masks):
            found.setdefault(mask, []).append(head)
        return found

    @cached_property
    def pairs(self) -> int:
        """The (query, key) pairs kept after causal and padding, over all batch items and heads."""
        if self.key_padding is None:
            return self.batch * sum(mask.nnz * len(heads) for mask, heads in self.heads_by_mask.items())
        items_keeping = self.batch - self.key_padding.sum(axis=0)
        return sum(int(mask.key_degrees @ items_keeping) * len(heads) for mask, heads in self.heads_by_mask.items())


class Scales(NamedTuple):
    """What one step of each int8 tensor is worth."""

    q: float = 1.0
    k: float = 1.0
    v: float = 1.0
    out: float = 1.0


class Tensors(NamedTuple):
    """NumPy or CuPy views indexed (batch, head, position, channel), whatever the layout.

    The last axis is contiguous; other strides are arbitrary, and rows need not be aligned beyond one element.
    """

    q: Any
    k: Any
    v: Any
    out: Any
    scales: Scales = Scales()  # all ones unless the type is int8
