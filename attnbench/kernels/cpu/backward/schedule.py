"""Cutting a mask's windows and rows along a grid, into the arrays that the backward kernels read."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from attnbench.kernels.cpu.backward.grid import Grid
from attnbench.kernels.cpu.backward.items import Items
from attnbench.kernels.cpu.backward.rows import row_buffers, rows_job
from attnbench.kernels.cpu.backward.tile import tile_buffers, tile_job
from attnbench.kernels.cpu.fetching import is_scattered, new_keys
from attnbench.kernels.cpu.row_batches import BITS_SLACK
from attnbench.kernels.cpu.schedule import Work
from attnbench.kernels.cpu.variant import Variant
from attnbench.kernels.jit import jit
from attnbench.kernels.plan.ranks import keys_before
from attnbench.masks.mask import concatenated_ranges

_SECOND_CACHE = 1 << 20  # bytes


class Stage(NamedTuple):
    """One kernel's part of a mask. The job's docstring explains its arrays."""

    job: Callable[..., None]
    variant: Variant
    fields: dict[str, Any]  # of its STAGE: integers, and arrays that stand for their addresses
    buffers: list[int]


class Schedule(NamedTuple):
    """Row `split_rows[i]` of dQ is the sum of partials `split_offsets[i]:split_offsets[i + 1]`."""

    stages: list[Stage]
    split_rows: NDArray[np.int64]
    split_offsets: NDArray[np.int64]


def make_schedule(all_items: Sequence[Items], grid: Grid, work: Work) -> Schedule:
    stages = [_stage(items, grid, work) for items in all_items]
    owners = np.concatenate([stage.fields["rows"].ravel() for stage in stages])
    pieces = np.bincount(owners + 1)
    pieces[0] = 0  # unused lanes
    shared, slots = np.flatnonzero(pieces[owners + 1] > 1), np.full(len(owners), -1, np.int32)
    slots[shared[np.argsort(owners[shared], kind="stable")]] = np.arange(len(shared))
    for stage in stages:
        stage.fields["slots"], slots = np.split(slots, [stage.fields["rows"].size])
    split_rows = np.flatnonzero(pieces[1:] > 1)
    return Schedule(stages, split_rows, np.concatenate(([0], np.cumsum(pieces[split_rows + 1]))))


def _stage(items: Items, grid: Grid, work: Work) -> Stage:
    spans = items.offsets, items.starts, items.stops, grid.edges
    pieces = np.empty((_cut_at_edges(*spans, np.empty((0, 5), np.int64)), 5), np.int64)
    _cut_at_edges(*spans, pieces)
    pieces = pieces[np.argsort(pieces[:, 0], kind="stable")]
    band, item, span, first_key, length = pieces.T

    costs, parts = items.key_cost * length + items.item_cost, grid.row_parts * grid.rounds
    spent, band_costs = np.cumsum(costs), np.bincount(band, costs, grid.bands)
    part_ends = np.cumsum(np.repeat(band_costs / parts, parts))
    fields: dict[str, Any] = {
        "rows": items.rows[item],
        "bounds": np.append(0, np.searchsorted(spent - costs / 2, part_ends)),
    }
    if items.variant.edge_bias and grid.bands > 1:
        fields["ranks"] = keys_before(items.mask, fields["rows"], first_key[:, None])
    if items.are_tiles:
        fields |= {
            "pieces": pieces[:, 2:].copy(),
            "starts": np.pad(items.starts, (0, 1)),
            "stops": items.stops,
            "bits": items.bits,
        }
        return Stage(tile_job, items.variant, fields, tile_buffers(items.variant, work.d, work.dv))
    return _row_stage(items, fields, concatenated_ranges(span, length) if grid.bands > 1 else slice(None), length, work)


def _row_stage(items: Items, fields: dict[str, Any], order: Any, lengths: NDArray[np.int64], work: Work) -> Stage:
    """The keys are put in the order in which they are used, so that the kernel can look ahead."""
    keys, offsets, n = items.starts[order], np.append(0, np.cumsum(lengths)), items.mask.shape[1]
    fields |= {"pieces": np.stack([offsets[:-1], lengths], axis=1), "keys": keys, "n": n, "d": work.d, "dv": work.dv}
    if items.bits is not None:
        fields["bits"] = np.pad(items.bits[order], (0, BITS_SLACK))
    if n * (work.d + work.dv) * (items.variant.stored_bytes + items.variant.real_bytes) > _SECOND_CACHE:
        if is_scattered(keys):
            fields["streamed"] = len(keys)
        else:
            fields["offsets"], fields["fetch"] = new_keys(offsets, keys, n)
    return Stage(rows_job, items.variant, fields, row_buffers(items.variant, work.d))


@jit
def _cut_at_edges(
    offsets: NDArray[np.int64],
    starts: NDArray[np.int32],
    stops: NDArray[np.int32],
    edges: NDArray[np.int64],
    pieces: NDArray[np.int64],
) -> int:
    """Count the pieces, and write them if there is room: band, item, first span, first key, and number of keys.

    An item with no key has one piece, since its rows' gradients must be cleared.
    """
    count, items = 0, len(offsets) - 1
    for item in range(items):
        if offsets[item] == offsets[item + 1]:
            if len(pieces):
                pieces[count] = item * (len(edges) - 1) // items, item, 0, 0, 0
            count += 1
        band, band_end = -1, 0
        for span in range(offsets[item], offsets[item + 1]):
            key = starts[span]
            while key < stops[span]:
                if key >= band_end:
                    while key >= band_end:
                        band, band_end = band + 1, edges[band + 2]
                    if len(pieces):
                        pieces[count] = band, item, span, key, 0
                    count += 1
                end = min(stops[span], band_end)
                if len(pieces):
                    pieces[count - 1, 4] += end - key
                key = end
    return count
