"""Setting the scores outside a mask to minus infinity."""

from collections.abc import Callable
from types import ModuleType
from typing import Any

import numpy as np

from attnbench.masks.mask import Mask

Masking = Callable[[Any], None]  # changes contiguous scores of shape (..., m, n) in place

_SCATTERED = 32  # below one entry in this many, saving the kept scores beats reading a bias for all of them


def masking_bytes(area: int, entries: int, dtype: np.dtype[Any]) -> int:
    """What `make_masking` keeps, at most, for masks of this total area."""
    return 0 if entries == area else min(area, _SCATTERED * entries) * dtype.itemsize


def make_masking(mask: Mask, dtype: np.dtype[Any], xp: ModuleType) -> Masking:
    m, n = mask.shape
    if mask.nnz == m * n:
        return lambda scores: None
    if mask.nnz * _SCATTERED >= m * n:
        bias = xp.asarray(np.where(mask.to_dense(), dtype.type(0), dtype.type(-np.inf)))
        return lambda scores: xp.add(scores, bias, out=scores)
    places = xp.asarray(np.repeat(np.arange(m) * n, mask.degrees) + mask.csr()[1])

    def keep_places(scores: Any) -> None:
        flat = scores.reshape(-1, m * n)
        kept = flat.take(places, axis=1)
        flat.fill(-np.inf)
        flat[:, places] = kept

    return keep_places
