"""What each kernel costs, in cycles of one core. Only ratios matter: they choose kernels and balance jobs."""

import math
from typing import NamedTuple

from attnbench.kernels.cpu.variant import Variant
from attnbench.kernels.plan.locality import Locality

BACKWARD_TIMES_FORWARD = 2.5  # five products against two
_LEAST_SHARED = 30_000  # cycles of work for each thread; waking one for less loses time
_FIRST_CACHE, _FIRST_CACHE_LOAD = 48 << 10, 0.5
_FURTHER = ((768 << 10, 1.0), (6 << 20, 1.6), (math.inf, 3.0))  # bytes, and the cost of a load from that far


class TileCosts(NamedTuple):
    key: float
    window: float


class RowCosts(NamedTuple):
    entry: float
    row: float
    partial: float  # writing one and merging it


def threads_worth_waking(cycles: float, threads: int) -> int:
    return max(1, min(int(cycles // _LEAST_SHARED), threads))


def heights(variant: Variant) -> list[int]:
    """The window heights whose sums fit the registers."""
    return [variant.width * vectors for vectors in ((1, 2, 4) if variant.cpu.registers == 32 else (1, 2))]


def short_heights(variant: Variant) -> list[int]:
    """The row kernel's."""
    return [height for height in (1, 2, 4, 8) if height < variant.width]


def is_worth_blocking(variant: Variant, d: int, dv: int, locality: Locality) -> bool:
    return False


def tile_costs(variant: Variant, d: int, dv: int) -> TileCosts:
    vectors, channels = variant.lanes // variant.width, d + dv
    # Two multiply-adds a cycle. One vector of rows waits for its loads, and four overflow the first-level cache.
    products = {1: 1.26, 2: 2.1, 4: 4.25}[vectors] * channels / variant.pack / 2
    staging = 0.75 * variant.stored_bytes * channels / variant.width if variant.stored_bytes < 4 else 0
    return TileCosts(key=products + 6 * vectors + staging + 9, window=10 * vectors * channels + 200)


def row_costs(variant: Variant, d: int, dv: int, locality: Locality | None = None) -> RowCosts:
    """Without `locality`, keys are taken to come from the second cache."""
    vectors, key_bytes = -(-d // variant.width) + -(-dv // variant.width), (d + dv) * variant.stored_bytes
    each = 0.3 + 0.3 * min(variant.stored_bytes, 4)
    if locality:
        each *= next(cost for most, cost in _FURTHER if locality.nearby_keys * key_bytes <= most)
        if locality.row_keys * key_bytes <= _FIRST_CACHE:
            each += locality.repeated * (_FIRST_CACHE_LOAD - each)
    return RowCosts(entry=6.5 + each * vectors, row=40 + 4 * vectors, partial=50 + 25 * vectors)
