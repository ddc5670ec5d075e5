"""What each kernel costs, in cycles of one core. Only ratios matter: they choose kernels and balance jobs."""

import math
from dataclasses import replace
from typing import NamedTuple

from attnbench.kernels.cpu.row_batches import MOST_BLOCKS, limits_of
from attnbench.kernels.cpu.row_steps import BLOCK_BYTES, KEY_GROUP
from attnbench.kernels.cpu.rows import USUAL_MULTIPLE
from attnbench.kernels.cpu.simd import CACHE_LINE
from attnbench.kernels.cpu.variant import Variant
from attnbench.kernels.plan.locality import Locality

BACKWARD_TIMES_FORWARD = 2.5  # five products against two
_LEAST_SHARED = 30_000  # cycles of work for each thread; waking one for less loses time
_FIRST_CACHE = 48 << 10
_LINE_WAIT = 0.55  # for a line of the second cache
_FEW_PRODUCTS = 4  # vectors an entry; with fewer, the row kernel only waits for its sums across lanes
_RAGGED_ROWS = 1.4  # the row kernel's cost where a row ends in a masked vector
_FURTHER = ((32 << 10, 0.0), (600 << 10, 1.0), (6 << 20, 2.8), (math.inf, 7.0))  # bytes, and waits for that far


class TileCosts(NamedTuple):
    key: float
    window: float


class RowCosts(NamedTuple):
    entry: float  # each key of a window
    row: float  # each window
    partial: float  # writing one and merging it


def threads_worth_waking(cycles: float, threads: int) -> int:
    return max(1, min(int(cycles // _LEAST_SHARED), threads))


def heights(variant: Variant) -> list[int]:
    """The window heights whose sums fit the registers."""
    return [variant.width * vectors for vectors in ((1, 2, 4) if variant.cpu.registers == 32 else (1, 2))]


def short_heights(variant: Variant) -> list[int]:
    """The row kernel's."""
    return [height for height in (1, 2, 4, 8) if height < variant.width]


def tile_costs(variant: Variant, d: int, dv: int) -> TileCosts:
    vectors, channels = variant.lanes // variant.width, d + dv
    # Two multiply-adds a cycle. One vector of rows waits for its loads, and four overflow the first-level cache.
    products = {1: 1.26, 2: 2.1, 4: 4.25}[vectors] * channels / variant.pack / 2
    staging = 0.75 * (variant.stored_bytes if variant.pack > 1 else variant.is_widened) * channels / variant.width
    transposed = sum(-(-size // variant.width) * variant.width for size in (d, dv))
    return TileCosts(key=products + 6 * vectors + staging + 9, window=13 * vectors * transposed + 200)


def row_costs(variant: Variant, d: int, dv: int, locality: Locality | None = None) -> RowCosts:
    """For a window of `variant.lanes` rows. Without `locality`, keys are taken to come from the second cache."""
    width, lanes, size = variant.width, variant.lanes, variant.stored_bytes
    vectors, key_bytes = -(-d // width) + -(-dv // width), (d + dv) * size
    products = -(-d // (width * variant.pack)) + -(-dv // width)
    crowding = 1.3 if lanes * KEY_GROUP >= variant.cpu.registers else 1
    reading = 0.75 if size < 4 and variant.pack == 1 else 0.35  # a vector of a key, which may need widening
    arithmetic = lanes * (0.42 * max(products, _FEW_PRODUCTS) + 0.9) * crowding + reading * products + 1
    arithmetic *= _RAGGED_ROWS if d % USUAL_MULTIPLE or dv % USUAL_MULTIPLE else 1
    waiting = _LINE_WAIT * key_bytes / CACHE_LINE
    if locality:
        waiting *= next(cost for most, cost in _FURTHER if locality.working_keys * key_bytes <= most)
        if variant.blocked:
            limits = limits_of(variant)
            block_keys = max(BLOCK_BYTES / (max(d, dv) * size), locality.row_keys / locality.density / MOST_BLOCKS)
            uses = locality.density * min(
                locality.band_rows, limits.batch_segments, limits.batch_keys / locality.row_keys
            )
            visit = 16 + 3.5 * vectors  # of a row to a block
            waiting = 2 + visit / (locality.density * block_keys) + waiting * min(1, 2 / uses)
        elif locality.row_keys * key_bytes <= _FIRST_CACHE:
            new = 1 - locality.repeated  # each of a window's rows brings this share of a row's keys
            waiting *= lanes * new / (1 + (lanes - 1) * new)
    return RowCosts(entry=arithmetic + waiting, row=45 + lanes * (20 + 4 * vectors), partial=50 + 25 * vectors)


def blocked_if_cheaper(variant: Variant, d: int, dv: int, locality: Locality) -> Variant:
    """The row kernel's better form for a whole mask."""
    if variant.lanes > 1 or not locality.density * locality.row_keys:
        return variant
    return min(variant, replace(variant, blocked=True), key=lambda form: row_costs(form, d, dv, locality).entry)
