"""The problems of the conformance suite. Each stands for a fault that attention kernels are prone to."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from attnbench.conformance import values as v
from attnbench.conformance.counting import heads_to_count, one_hot
from attnbench.masks.mask import Mask

# Given query and key indices and a seeded number in [0, 1) for each place, whether that place is kept.
Keep = Callable[[v.Array, v.Array, v.Array], Any]


def _everything(query: v.Array, key: v.Array, chance: v.Array) -> bool:
    return True


def _half(query: v.Array, key: v.Array, chance: v.Array) -> v.Array:
    return chance < 0.5


@dataclass(frozen=True)
class Case:
    name: str
    about: str
    m: int
    n: int
    keep: Keep = _everything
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

    @property
    def counts_keys(self) -> bool:
        return self.values is one_hot

    def masks(self, rng: np.random.Generator) -> tuple[Mask, ...]:
        count = self.heads if self.mask_per_head else 1
        masks = (Mask.from_dense(_table(self.keep, self.m, self.n, rng)) for _ in range(count))
        return tuple(mask.causal() if self.causal else mask for mask in masks)

    def key_padding(self, rng: np.random.Generator) -> v.Array | None:
        return None if self.padded is None else _table(self.padded, self.batch, self.n, rng)


def _table(rule: Keep, rows: int, columns: int, rng: np.random.Generator) -> v.Array:
    kept = rule(np.arange(rows)[:, None], np.arange(columns), rng.random((rows, columns), np.float32))
    return np.broadcast_to(kept, (rows, columns)).copy()


def _counting(name: str, about: str, m: int, n: int, keep: Keep, counted: int = 0, **options: Any) -> Case:
    heads = heads_to_count(counted or n, 64)
    return Case(f"count-{name}", f"counts the keys {about}", m, n, keep, values=one_hot, heads=heads, **options)


# fmt: off
_CASES = [
    Case("dense", "a dense 128 x 128 mask", 128, 128),
    Case("random", "half of the entries, at random", 200, 200, _half, batch=2),
    Case("scattered", "a few entries a row", 600, 600, lambda q, k, chance: chance < 0.01),
    Case("window", "a band: most rows have no key in the first tile", 520, 520, lambda q, k, _: abs(q - k) <= 37),
    Case("empty-rows", "the first row, the last, lone ones and 140 together have no key", 330, 150,
         lambda q, k, chance: (chance < 0.5) & (q % 7 > 0) & ((q < 120) | (q >= 260))),
    Case("first-block", "only the first 64 keys are kept", 200, 520, lambda q, k, _: k < 64),
    Case("last-key", "only the last key is kept", 70, 257, lambda q, k, _: k == 256),
    Case("length-1", "one query and one key", 1, 1),
    Case("length-9", "shorter than any tile", 9, 9),
    Case("length-1025", "one past a multiple of every tile", 1025, 1025, heads=1),
    Case("1001x503", "a rectangle with odd sides", 1001, 503, heads=1),
    Case("one-query", "one query against 4099 keys", 1, 4099),
    Case("long-row", "one row of 70,001 keys among short ones", 40, 70_001,
         lambda q, k, chance: (q == 3) | (chance < 1e-4), heads=1),
    Case("d-1", "one channel", 70, 90, _half, d=1),
    Case("d-31", "d = 31: no row is aligned", 70, 90, _half, d=31),
    Case("d-72", "d = 72: a multiple of 8 and not of 16", 70, 90, _half, d=72),
    Case("d-256", "d = 256", 70, 90, _half, d=256),
    Case("dv-differs", "d = 72 and dv = 31", 70, 90, _half, d=72, dv=31),
    Case("grouped-queries", "12 heads on 2 KV heads", 70, 90, _half, batch=2, heads=12, kv_heads=2),
    Case("mask-per-head", "each head has its own mask", 70, 90, _half, batch=2, heads=4, kv_heads=2,
         mask_per_head=True),
    Case("causal", "causal and square", 300, 300, causal=True),
    Case("causal-2x5", "causal, aligned bottom-right: more keys than queries", 2, 5, causal=True),
    Case("causal-5x2", "causal, aligned bottom-right: three rows are empty", 5, 2, causal=True),
    Case("padding", "30% of the keys padded, in each batch item its own", 150, 150, causal=True,
         padded=lambda item, k, chance: chance < 0.3, batch=3),
    Case("all-padded", "padded tails, and one batch item with no key at all", 70, 150,
         padded=lambda item, k, _: k >= 75 * item, batch=3),
    Case("layout-bshd", "heads interleaved in memory", 70, 90, _half, batch=2, heads=4, kv_heads=2, layout="bshd"),
    Case("layout-packed", "Q, K and V in one buffer", 90, 90, causal=True, batch=2, heads=3, layout="packed"),
    Case("scale", "a scale other than 1/sqrt(d)", 70, 90, _half, scale=0.2),
    Case("high-scores", "scores near +100, where exp overflows", 70, 300, _half,
         values=v.with_offsets(lambda keys: 100)),
    Case("low-scores", "all scores near -100, where exp underflows", 70, 300, _half,
         values=v.with_offsets(lambda keys: -100)),
    Case("rising-scores", "each tile holds a new maximum", 70, 1500,
         values=v.with_offsets(lambda keys: keys / 100)),
    Case("masked-high-scores", "scores near +100 are masked, and those near -100 kept", 70, 300,
         lambda q, k, _: (k % 2 == 0) | (q == 0), values=v.with_offsets(lambda keys: keys % 2 * 200 - 100)),
    Case("zero-scores", "scores of exactly zero", 70, 90, _half, values=v.zero_scores),
    Case("zero-tensors", "Q, K and V are all zero", 70, 90, _half, values=v.all_zero),
    Case("heavy-first-key", "the first of 4096 keys holds 14% of the weight", 4, 4096, values=v.heavy_first_key),
    Case("nan-in-unused-keys", "NaN in keys that nobody attends to", 150, 300,
         lambda q, k, chance: (chance < 0.7) & (k % 5 > 0) & (k < 280), spoil_idle_keys=True),
    Case("nan-in-padded-keys", "NaN in padded keys", 70, 300,
         padded=lambda item, k, chance: chance < 0.3, spoil_idle_keys=True, batch=2),
    # The rows that are counted are about equally long, so that one int8 output scale suits them all.
    _counting("dense", "of a dense mask", 70, 2049, _everything),
    _counting("band", "of a band, with its ragged edges", 200, 1400, lambda q, k, _: (q <= k) & (k <= q + 1200)),
    _counting("causal", "under a causal mask", 200, 1500, _everything, causal=True),
    _counting("random", "of a random mask", 70, 3000, _half),
    _counting("padding", "that padding leaves", 40, 2049, _everything, batch=2,
              padded=lambda item, k, chance: chance < 0.2),
    _counting("long-row", "of one long row among short ones", 40, 8400,
              lambda q, k, _: np.where(q == 3, k < 8191, (k > 8191) & (k % 40 == q)), counted=8191),
]
# fmt: on
CASES = {case.name: case for case in _CASES}
