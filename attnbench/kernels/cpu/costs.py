"""What each kernel costs, in cycles of one core. Only ratios matter: they choose kernels and balance jobs."""

from typing import NamedTuple

from attnbench.kernels.cpu.variant import Variant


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
    staging = channels / variant.width * 0.6 if variant.stored_bytes < 4 else 0
    key = (vectors + 0.2) * channels / variant.pack / 2 + 4 * vectors + staging + 3
    return TileCosts(key, window=vectors * channels * 5 + 200)


def row_costs(variant: Variant, d: int, dv: int) -> RowCosts:
    vectors = -(-d // variant.width) + -(-dv // variant.width)
    return RowCosts(entry=3 + 1.3 * vectors, row=50 + 4 * vectors, partial=30 + 8 * vectors)
