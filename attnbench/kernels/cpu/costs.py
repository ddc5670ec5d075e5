"""What each kernel costs, in cycles of one core. Only ratios matter: they choose kernels and balance jobs."""

import math
from typing import NamedTuple

from attnbench.kernels.cpu.variant import Variant

_FIRST_CACHE = 64 << 10
_FURTHER = ((1 << 20, 1.0), (8 << 20, 1.6), (math.inf, 3.0))  # bytes, and the cost of a load from that far


class TileCosts(NamedTuple):
    key: float
    window: float


class RowCosts(NamedTuple):
    entry: float
    row: float
    partial: float  # writing one and merging it


def heights(variant: Variant) -> list[int]:
    """The window heights whose sums fit the registers."""
    return [variant.width * vectors for vectors in ((1, 2, 4) if variant.cpu.registers == 32 else (1, 2))]


def tile_costs(variant: Variant, d: int, dv: int) -> TileCosts:
    vectors, channels = variant.lanes // variant.width, d + dv
    # Two multiply-adds a cycle. One vector of rows waits for its loads, and four overflow the first-level cache.
    products = {1: 1.26, 2: 2.1, 4: 4.25}[vectors] * channels / variant.pack / 2
    staging = 0.75 * variant.stored_bytes * channels / variant.width if variant.stored_bytes < 4 else 0
    return TileCosts(key=products + 6 * vectors + staging + 9, window=9 * vectors * channels + 400)


def row_costs(variant: Variant, d: int, dv: int, nearby_keys: int | None = None) -> RowCosts:
    """`nearby_keys` is how many keys a few adjacent rows use, which says what cache they are read from."""
    vectors = -(-d // variant.width) + -(-dv // variant.width)
    each = 0.3 + 0.3 * min(variant.stored_bytes, 4)
    if nearby_keys is not None:
        size = nearby_keys * (d + dv) * variant.stored_bytes
        each = 0.55 if size <= _FIRST_CACHE else each * next(cost for most, cost in _FURTHER if size <= most)
    return RowCosts(entry=6.5 + each * vectors, row=40 + 4 * vectors, partial=50 + 25 * vectors)
