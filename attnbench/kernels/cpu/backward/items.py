"""Windows and rows in one form, so that they are priced and cut in one way."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from attnbench.kernels.cpu.costs import BACKWARD_TIMES_FORWARD, row_costs, tile_costs
from attnbench.kernels.cpu.rows import row_variant
from attnbench.kernels.cpu.schedule import Parts, Work
from attnbench.kernels.cpu.variant import Variant
from attnbench.kernels.plan.windows import Windows
from attnbench.masks.mask import Mask
from attnbench.memory import require_memory


class Items(NamedTuple):
    """The windows that one kernel takes. Item i has the spans `offsets[i]:offsets[i + 1]`, of one key if not tiles."""

    mask: Mask
    variant: Variant
    rows: NDArray[np.int32]  # (items, height)
    offsets: NDArray[np.int64]
    starts: NDArray[np.int32]
    stops: NDArray[np.int32]
    bits: NDArray[Any] | None  # each span's lanes, if there are several
    key_cost: float  # cycles
    item_cost: float

    @property
    def are_tiles(self) -> bool:
        return self.variant.lanes >= self.variant.width


def items_of(mask: Mask, parts: Parts, work: Work) -> list[Items]:
    windows, listed, found = parts.windows, parts.listed, []
    if windows is not None and len(windows.rows):
        are_short = windows.rows.shape[1] < work.variant.width
        found.append(
            _lists(mask, work, windows.rows, *windows.key_lists()) if are_short else _tiles(mask, work, windows)
        )
    if listed is not None and len(listed[0]):
        rows, offsets, keys = listed
        found.append(_lists(mask, work, rows.astype(np.int32)[:, None], offsets, keys, None))
    return found


def _tiles(mask: Mask, work: Work, windows: Windows) -> Items:
    variant = replace(work.variant, lanes=windows.rows.shape[1])
    costs = (BACKWARD_TIMES_FORWARD * cost for cost in tile_costs(variant, work.d, work.dv))
    return Items(mask, variant, windows.rows, windows.offsets, windows.starts, windows.stops, windows.bits, *costs)


def _lists(
    mask: Mask, work: Work, rows: NDArray[np.int32], offsets: NDArray[np.int64], keys: NDArray[np.int32], bits: Any
) -> Items:
    require_memory(4 * keys.nbytes, "the row kernel's list of keys")
    variant = row_variant(work.variant, rows.shape[1], work.d, work.dv)
    entry, row, _ = (BACKWARD_TIMES_FORWARD * cost for cost in row_costs(variant, work.d, work.dv))
    return Items(mask, variant, rows, offsets, keys, keys + 1, bits, entry, row)


def total_cost(all_items: Sequence[Items]) -> float:
    return sum(x.key_cost * float((x.stops - x.starts).sum()) + x.item_cost * len(x.rows) for x in all_items)
