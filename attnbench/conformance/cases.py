"""The problems of the conformance suite. Each stands for a fault that attention kernels are prone to."""

from typing import Any

import numpy as np

from attnbench.conformance import values as v
from attnbench.conformance.counting import heads_to_count, one_hot
from attnbench.conformance.scenario import Keep, Scenario, everything


def _half(query: v.Array, key: v.Array, chance: v.Array) -> v.Array:
    return chance < 0.5


def _some(item: v.Array, key: v.Array, chance: v.Array) -> v.Array:
    return chance < 0.3


def _counting(name: str, about: str, m: int, n: int, keep: Keep, counted: int = 0, **options: Any) -> Scenario:
    heads = heads_to_count(counted or n, 64)
    return Scenario(f"count-{name}", f"counts the keys {about}", m, n, keep, values=one_hot, heads=heads, **options)


# fmt: off
_CASES = [
    Scenario("dense", "a dense 128 x 128 mask", 128, 128),
    Scenario("random", "half of the entries, at random", 200, 200, _half, batch=2),
    Scenario("scattered", "a few entries a row", 600, 600, lambda q, k, chance: chance < 0.01),
    Scenario("window", "a band: most rows have no key in the first tile", 520, 520, lambda q, k, _: abs(q - k) <= 37),
    Scenario("empty-rows", "the first row, the last, lone ones and 140 together have no key", 330, 150,
             lambda q, k, chance: (chance < 0.5) & (q % 7 > 0) & ((q < 120) | (q >= 260))),
    Scenario("first-block", "only the first 64 keys are kept", 200, 520, lambda q, k, _: k < 64),
    Scenario("last-key", "only the last key is kept", 70, 257, lambda q, k, _: k == 256),
    Scenario("length-1", "one query and one key", 1, 1),
    Scenario("length-9", "shorter than any tile", 9, 9),
    Scenario("length-1025", "one past a multiple of every tile", 1025, 1025, heads=1),
    Scenario("1001x503", "a rectangle with odd sides", 1001, 503, heads=1),
    Scenario("one-query", "one query against 4099 keys", 1, 4099),
    Scenario("long-row", "one row of 70,001 keys among short ones", 40, 70_001,
             lambda q, k, chance: (q == 3) | (chance < 1e-4), heads=1),
    Scenario("d-1", "one channel", 70, 90, _half, d=1),
    Scenario("d-31", "d = 31: no row is aligned", 70, 90, _half, d=31),
    Scenario("d-72", "d = 72: a multiple of 8 and not of 16", 70, 90, _half, d=72),
    Scenario("d-256", "d = 256", 70, 90, _half, d=256),
    Scenario("dv-differs", "d = 72 and dv = 31", 70, 90, _half, d=72, dv=31),
    Scenario("grouped-queries", "12 heads on 2 KV heads", 70, 90, _half, batch=2, heads=12, kv_heads=2),
    Scenario("mask-per-head", "each head has its own mask", 70, 90, _half, batch=2, heads=4, kv_heads=2,
             mask_per_head=True),
    Scenario("causal", "causal and square", 300, 300, causal=True),
    Scenario("causal-2x5", "causal, aligned bottom-right: more keys than queries", 2, 5, causal=True),
    Scenario("causal-5x2", "causal, aligned bottom-right: three rows are empty", 5, 2, causal=True),
    Scenario("padding", "30% of the keys padded, in each batch item its own", 150, 150, causal=True,
             padded=_some, batch=3),
    Scenario("all-padded", "padded tails, and one batch item with no key at all", 70, 150,
             padded=lambda item, k, _: k >= 75 * item, batch=3),
    Scenario("layout-bshd", "heads interleaved in memory", 70, 90, _half, batch=2, heads=4, kv_heads=2, layout="bshd"),
    Scenario("layout-packed", "Q, K and V in one buffer", 90, 90, causal=True, batch=2, heads=3, layout="packed"),
    Scenario("scale", "a scale other than 1/sqrt(d)", 70, 90, _half, scale=0.2),
    Scenario("high-scores", "scores near +100, where exp overflows", 70, 300, _half,
             values=v.with_offsets(lambda keys: 100)),
    Scenario("low-scores", "all scores near -100, where exp underflows", 70, 300, _half,
             values=v.with_offsets(lambda keys: -100)),
    Scenario("rising-scores", "each tile holds a new maximum", 70, 1500,
             values=v.with_offsets(lambda keys: keys / 100)),
    Scenario("masked-high-scores", "scores near +100 are masked, and those near -100 kept", 70, 300,
             lambda q, k, _: (k % 2 == 0) | (q == 0), values=v.with_offsets(lambda keys: keys % 2 * 200 - 100)),
    Scenario("zero-scores", "scores of exactly zero", 70, 90, _half, values=v.zero_scores),
    Scenario("zero-tensors", "Q, K and V are all zero", 70, 90, _half, values=v.all_zero),
    Scenario("heavy-first-key", "the first of 4096 keys holds 14% of the weight", 4, 4096, values=v.heavy_first_key),
    Scenario("nan-in-unused-keys", "NaN in keys that nobody attends to", 150, 300,
             lambda q, k, chance: (chance < 0.7) & (k % 5 > 0) & (k < 280), spoil_idle_keys=True),
    Scenario("nan-in-padded-keys", "NaN in padded keys", 70, 300,
             padded=_some, spoil_idle_keys=True, batch=2),
    # The rows that are counted are about equally long, so that one int8 output scale suits them all.
    _counting("dense", "of a dense mask", 70, 2049, everything),
    _counting("band", "of a band, with its ragged edges", 200, 1400, lambda q, k, _: (q <= k) & (k <= q + 1200)),
    _counting("causal", "under a causal mask", 200, 1500, everything, causal=True),
    _counting("random", "of a random mask", 70, 3000, _half),
    _counting("padding", "that padding leaves", 40, 2049, everything, batch=2,
              padded=lambda item, k, chance: chance < 0.2),
    _counting("long-row", "of one long row among short ones", 40, 8400,
              lambda q, k, _: np.where(q == 3, k < 8191, (k > 8191) & (k % 40 == q)), counted=8191),
]
_FEATURE_CASES = [
    Scenario("mask-per-item", "each batch item has its own mask", 70, 90, _half, batch=3, mask_per_item=True),
    Scenario("mask-per-item-and-head", "so has each of its heads", 70, 90, _half, batch=2, heads=4, kv_heads=2,
             mask_per_item=True, mask_per_head=True, padded=_some),
    Scenario("bias", "a bias for every pair", 70, 150, _half, batch=2, heads=4, kv_heads=2, bias="bhmn"),
    Scenario("bias-shared", "one bias for all batch items, with its gradient", 90, 90, causal=True, batch=2,
             bias="hmn", term_gradients=True),
    Scenario("bias-of-keys", "a bias for each key of each item, in the summed type", 70, 90, _half, batch=2,
             bias="bn", term_gradients=True),
    Scenario("bias-drops", "minus infinity in the bias drops entries, and whole rows", 70, 150, bias="mn",
             values=v.dropping_bias),
    Scenario("edge-bias", "a bias for each entry, counted before causal and padding", 130, 150, _half, batch=2,
             causal=True, padded=_some, edge_bias=True, term_gradients=True),
    Scenario("alibi", "ALiBi on 3 heads, with more keys than queries", 70, 150, causal=True, heads=3, alibi=True),
    Scenario("alibi-both-ways", "ALiBi on keys to either side", 90, 70, _half, heads=4, kv_heads=2, alibi=True),
    Scenario("softcap", "scores capped at 1.5", 70, 150, _half, softcap=1.5),
    Scenario("sinks", "a sink for each head, and rows with no key", 90, 70, causal=True, heads=4, kv_heads=2,
             sinks=True, term_gradients=True),
    Scenario("lse", "the log-sum-exp, and rows with no key", 90, 70, _half, causal=True, batch=2, lse=True),
    Scenario("all-terms", "every term but the edge bias, with padding", 90, 70, _half, causal=True, batch=2,
             heads=4, kv_heads=2, padded=_some, spoil_idle_keys=True, bias="hmn", alibi=True, softcap=2.0,
             sinks=True, lse=True),
    Scenario("all-terms-decoding", "every term, for one query in 8 heads on 2", 1, 3000, _half, heads=8,
             kv_heads=2, bias="hn", edge_bias=True, alibi=True, softcap=2.0, sinks=True, lse=True,
             term_gradients=True),
]
# fmt: on
CASES = {case.name: case for case in _CASES}  # plain attention, which every kernel should take
FEATURE_CASES = {case.name: case for case in _FEATURE_CASES}  # for kernels that declare their features
ALL_CASES = CASES | FEATURE_CASES
