"""Windows and rows in one form, so that they are priced and cut in one way."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from attnbench.kernels.cpu.costs import BACKWARD_TIMES_FORWARD, row_costs, tile_costs
from attnbench.kernels.cpu.schedule import Parts, Work
from attnbench.kernels.cpu.variant import Variant
from attnbench.memory import require_memory


class Items(NamedTuple):
    """The windows or the rows that one kernel takes. Item i has the spans `offsets[i]:offsets[i + 1]`."""

    variant: Variant
    rows: NDArray[np.int32]  # (items, height)
    offsets: NDArray[np.int64]
    starts: NDArray[np.int32]
    stops: NDArray[np.int32]
    bits: NDArray[np.uint64] | None  # None for the row kernel, each of whose spans is one key
    key_cost: float  # cycles
    item_cost: float


def items_of(parts: Parts, work: Work) -> list[Items]:
    windows, listed, found = parts.windows, parts.listed, []
    if windows is not None and len(windows.rows):
        variant = replace(work.variant, lanes=windows.rows.shape[1])
        key, window = (BACKWARD_TIMES_FORWARD * cost for cost in tile_costs(variant, work.d, work.dv))
        spans = windows.offsets, windows.starts, windows.stops, windows.bits
        found.append(Items(variant, windows.rows, *spans, key, window))
    if listed is not None and len(listed[0]):
        (rows, offsets, keys), costs = listed, row_costs(work.variant, work.d, work.dv)
        require_memory(4 * keys.nbytes, "the row kernel's list of keys")
        entry, row = BACKWARD_TIMES_FORWARD * costs.entry, BACKWARD_TIMES_FORWARD * costs.row
        found.append(Items(work.variant, rows.astype(np.int32)[:, None], offsets, keys, keys + 1, None, entry, row))
    return found


def total_cost(all_items: Sequence[Items]) -> float:
    return sum(x.key_cost * float((x.stops - x.starts).sum()) + x.item_cost * len(x.rows) for x in all_items)
