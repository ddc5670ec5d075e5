"""One attention problem as kernels see it."""

import math
from dataclasses import dataclass, fields
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from attnbench.errors import InputError
from attnbench.masks.mask import Mask
from attnbench.problem.dtypes import DType


class Bias(NamedTuple):
    """The form of a bias on the scores."""

    shape: tuple[int, int, int, int]  # each axis is 1, or as in (batch, heads, m, n)
    dtype: np.dtype[Any]  # the problem's stored type or its summed one


class EdgeBias(NamedTuple):
    """The form of a bias with one value for each entry of the mask as it was given, before causal and padding.

    Causal cuts only the ends of rows, so the r-th key of row i in the problem's mask has value `offsets[i] + r`.
    """

    heads: int  # 1, or the problem's
    offsets: NDArray[np.int64]  # (m + 1,)

    @property
    def shape(self) -> tuple[int, int]:
        return self.heads, int(self.offsets[-1])


class HeadGroup(NamedTuple):
    """Each of these heads, in each of these batch items, has this mask."""

    mask: Mask
    items: list[int]
    heads: list[int]
    padded: NDArray[np.bool_] | None = None  # (n,): the padding that they share, in `Problem.head_groups`


@dataclass(frozen=True, eq=False)
class Problem:
    """Everything but the tensors, so that a kernel can decline, or plan, before they exist."""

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
    layout: str = "bhsd"  # how the harness lays the tensors out; their strides are what counts

    # Every field from here on is a feature: once it is set, only kernels that declare its name get the problem.
    item_masks: bool = False  # `masks` holds the masks of batch item 0, then those of item 1, and so on
    bias: Bias | None = None
    edge_bias: EdgeBias | None = None
    alibi: bool = False
    softcap: float | None = None
    sinks: bool = False
    lse: bool = False  # the forward pass also writes `Tensors.lse`
    backward: bool = False
    term_gradients: tuple[str, ...] = ()  # among "bias", "edge_bias" and "sinks": those that a backward pass writes

    def __post_init__(self) -> None:
        for name in ("batch", "heads", "kv_heads", "d", "dv", "threads"):
            if getattr(self, name) < 1:
                raise InputError(f"{name} must be at least 1, not {getattr(self, name)}")
        if self.heads % self.kv_heads:
            raise InputError(f"kv_heads ({self.kv_heads}) must divide heads ({self.heads})")
        if self.item_masks and len(self.masks) not in (self.batch, self.batch * self.heads):
            raise InputError(f"{len(self.masks)} masks do not fit {self.batch} batch items of {self.heads} heads")
        if not self.item_masks and len(self.masks) not in (1, self.heads):
            raise InputError(f"{len(self.masks)} masks for {self.heads} heads: give one mask, or one for each head")
        for mask in self.masks[1:]:
            if mask.shape != self.masks[0].shape:
                raise InputError(f"the heads' masks differ in shape: {self.masks[0].shape} and {mask.shape}")
        if not math.isfinite(self.scale):
            raise InputError(f"scale must be finite, not {self.scale}")
        if self.key_padding is not None and self.key_padding.shape != (self.batch, self.n):
            raise InputError(f"key_padding must be (batch, n) = {(self.batch, self.n)}, not {self.key_padding.shape}")
        if self.softcap is not None and not 0 < self.softcap < math.inf:
            raise InputError(f"softcap must be positive and finite, not {self.softcap}")
        if self.edge_bias is not None and len(self.distinct_masks) > 1:
            raise InputError("an edge bias needs one mask for all heads and batch items, since it follows its entries")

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

    @property
    def features(self) -> list[str]:
        """The features that are set."""
        return [name for name in FEATURES if getattr(self, name)]

    def mask_of(self, head: int, item: int = 0) -> Mask:
        if not self.item_masks:
            return self.masks[head % len(self.masks)]
        masks_an_item = len(self.masks) // self.batch
        return self.masks[item * masks_an_item + head % masks_an_item]

    @property
    def distinct_masks(self) -> list[Mask]:
        return list(dict.fromkeys(self.masks))

    @cached_property
    def mask_groups(self) -> list[HeadGroup]:
        """All heads of all batch items, grouped by mask. For code that applies the padding itself."""
        return self._grouped(None)

    @cached_property
    def head_groups(self) -> list[HeadGroup]:
        """All heads of all batch items, grouped by mask and padding."""
        return self.mask_groups if self.key_padding is None else self._grouped(self.key_padding)

    def _grouped(self, padding: NDArray[np.bool_] | None) -> list[HeadGroup]:
        masks_an_item = len(self.masks) // self.batch if self.item_masks else len(self.masks)
        alike: dict[Any, list[int]] = {}
        for item in range(self.batch):
            first = item * masks_an_item if self.item_masks else 0
            padded = None if padding is None else padding[item].tobytes()
            alike.setdefault((self.masks[first : first + masks_an_item], padded), []).append(item)
        groups = []
        for (masks, _), items in alike.items():
            heads: dict[Mask, list[int]] = {}
            for head in range(self.heads):
                heads.setdefault(masks[head % masks_an_item], []).append(head)
            groups += [HeadGroup(x, items, heads[x], None if padding is None else padding[items[0]]) for x in heads]
        return groups

    @cached_property
    def pairs(self) -> int:
        """The (query, key) pairs kept after causal and padding, over all batch items and heads."""
        total = 0
        for mask, items, heads, _ in self.mask_groups:
            if self.key_padding is None:
                total += mask.nnz * len(items) * len(heads)
            else:
                total += int(mask.key_degrees @ (~self.key_padding[items]).sum(axis=0)) * len(heads)
        return total


_FIELDS = [field.name for field in fields(Problem)]
FEATURES = tuple(_FIELDS[_FIELDS.index("layout") + 1 :])
