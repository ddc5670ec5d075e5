"""What each kernel costs, in cycles of one core. Only ratios matter: they choose kernels and balance jobs."""

import math
from typing import NamedTuple

from attnbench.kernels.cpu.variant import Variant

_NEARBY_BYTES = 64 << 10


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
    products = {1: 1.26, 2: 2.1, 4: 4.3}[vectors] * channels / variant.pack / 2
    staging = 0.75 * variant.stored_bytes * channels / variant.width if variant.stored_bytes < 4 else 0
    return TileCosts(key=products + 6 * vectors + staging + 9, window=9 * vectors * channels + 400)


def row_costs(variant: Variant, d: int, dv: int, nearby_keys: float = math.inf) -> RowCosts:
    """`nearby_keys` is how many keys a few adjacent rows use. If they stay in the first cache, loads are cheap."""
    vectors = -(-d // variant.width) + -(-dv // variant.width)
    cached = nearby_keys * (d + dv) * variant.stored_bytes <= _NEARBY_BYTES
    each = 0.9 if cached else 0.6 + 0.2 * min(variant.stored_bytes, 4)
    return RowCosts(entry=4 + each * vectors, row=50 + 6 * vectors, partial=50 + 25 * vectors)
