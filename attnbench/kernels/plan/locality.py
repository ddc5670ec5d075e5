"""How near to each other a mask's rows find their keys."""

from typing import NamedTuple

import numpy as np

from attnbench.kernels.plan.spans import find_spans, sum_over_rows
from attnbench.masks.mask import Mask

_PLACES = 32
_BAND = 256  # rows
_SHARED_USES = 4


class Locality(NamedTuple):
    """What says from which cache a row kernel reads its keys."""

    row_keys: float  # in a typical row
    repeated: float  # the share of a row's keys that the row before it has too
    working_keys: float  # that sixteen adjacent rows use or, if they share few of them, that they draw from
    density: float  # of a band of adjacent rows, between their first key and their last
    band_rows: int


def locality_of(mask: Mask) -> Locality:
    return mask.cached(locality_of, lambda: _sampled(mask))


def _sampled(mask: Mask) -> Locality:
    m = mask.shape[0]
    firsts = np.random.default_rng(0).integers(max(1, m - 15), size=_PLACES)
    rows = (firsts[:, None] + np.arange(16)).astype(np.int32)
    rows[rows >= m] = -1
    pairs = np.ascontiguousarray(rows[:, :2])
    entries = int(sum_over_rows(mask.degrees, pairs).sum())
    repeated = 2 * (entries - find_spans(mask, pairs).key_counts.sum()) / max(1, entries)
    bands = [mask.slice_rows(first, first + _BAND) for first in firsts[:3]]
    area = sum(band.shape[0] * int(band.stops.max() - band.starts.min()) for band in bands if band.nnz)
    density = sum(band.nnz for band in bands) / max(1, area)
    row_keys, nearby_keys = entries / (pairs >= 0).sum(), find_spans(mask, rows[:3]).key_counts.mean()
    are_shared = 16 * row_keys >= _SHARED_USES * nearby_keys or not density
    return Locality(row_keys, repeated, nearby_keys if are_shared else row_keys / density, density, min(m, _BAND))
