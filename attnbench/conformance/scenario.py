"""One case of the conformance suite, and the Problem that it stands for."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from attnbench.conformance import values as v
from attnbench.conformance.counting import one_hot
from attnbench.masks.mask import Mask
from attnbench.problem.dtypes import INT8, DType
from attnbench.problem.problem import Bias, EdgeBias, Problem

# Given query and key indices and a seeded number in [0, 1) for each place, whether that place is kept.
Keep = Callable[[v.Array, v.Array, v.Array], Any]


def everything(query: v.Array, key: v.Array, chance: v.Array) -> bool:
    return True


@dataclass(frozen=True)
class Scenario:
    name: str
    about: str
    m: int
    n: int
    keep: Keep = everything
    causal: bool = False
    padded: Keep | None = None  # as `keep`, with batch items for queries
    values: v.Values = v.normal
    spoil_idle_keys: bool = False  # NaN, or in int8 the largest value, in each key that no query attends to
    batch: int = 1
    heads: int = 2
    kv_heads: int | None = None
    mask_per_head: bool = False
    d: int = 64
    dv: int | None = None
    scale: float | None = None
    layout: str = "bhsd"
    mask_per_item: bool = False
    bias: str | None = None  # the axes that it has, among "bhmn"
    edge_bias: bool = False
    alibi: bool = False
    softcap: float | None = None
    sinks: bool = False
    lse: bool = False
    term_gradients: bool = False  # a backward pass is asked for those of its terms

    @property
    def counts_keys(self) -> bool:
        return self.values is one_hot

    def problem(self, dtype: DType, backward: bool, threads: int, seed: int) -> Problem:
        rng = np.random.default_rng(seed)
        count = (self.heads if self.mask_per_head else 1) * (self.batch if self.mask_per_item else 1)
        masks = [Mask.from_dense(_table(self.keep, self.m, self.n, rng)) for _ in range(count)]
        sizes = {"b": self.batch, "h": self.heads, "m": self.m, "n": self.n}
        bias_shape: Any = tuple(size if axis in (self.bias or "") else 1 for axis, size in sizes.items())
        terms = (name for name in ("bias", "edge_bias", "sinks") if getattr(self, name))
        return Problem(
            masks=tuple(mask.causal() if self.causal else mask for mask in masks),
            batch=self.batch,
            heads=self.heads,
            kv_heads=self.kv_heads or self.heads,
            d=self.d,
            dv=self.dv or self.d,
            dtype=dtype,
            scale=self.scale or self.d**-0.5,
            threads=threads,
            key_padding=None if self.padded is None else _table(self.padded, self.batch, self.n, rng),
            layout=self.layout,
            item_masks=self.mask_per_item,
            bias=Bias(bias_shape, dtype.stored if self.bias != "bn" and dtype is not INT8 else dtype.summed)
            if self.bias
            else None,
            edge_bias=EdgeBias(self.heads, masks[0].csr()[0]) if self.edge_bias else None,
            alibi=self.alibi,
            softcap=self.softcap,
            sinks=self.sinks,
            lse=self.lse and not backward,
            backward=backward,
            term_gradients=tuple(terms) if backward and self.term_gradients else (),
        )


def _table(rule: Keep, rows: int, columns: int, rng: np.random.Generator) -> v.Array:
    kept = rule(np.arange(rows)[:, None], np.arange(columns), rng.random((rows, columns), np.float32))
    return np.broadcast_to(kept, (rows, columns)).copy()
