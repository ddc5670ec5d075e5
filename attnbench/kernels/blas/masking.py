"""Leaving out the keys that no row uses, and setting the other scores outside a mask to minus infinity."""

from collections.abc import Callable
from types import ModuleType
from typing import Any

import numpy as np
from numpy.typing import NDArray

from attnbench.masks.mask import Mask
from attnbench.memory import require_memory
from attnbench.problem.problem import HeadGroup

Masking = Callable[[Any], None]  # changes contiguous scores, any number of m x n matrices, in place
Keys = slice | Any  # a slice where they are consecutive, which costs no copy, or else an array of indices

_SCATTERED = 32  # below one entry in this many, saving the kept scores beats reading a ceiling for all of them


def masking_bytes(area: int, entries: int, dtype: np.dtype[Any]) -> int:
    """What `make_masking` keeps, at most, for masks of this total area."""
    return 0 if entries == area else min(area, _SCATTERED * entries) * dtype.itemsize


def make_masking(mask: Mask, dtype: np.dtype[Any], xp: ModuleType) -> Masking:
    m, n = mask.shape
    if mask.nnz == m * n:
        return lambda scores: None
    if mask.nnz * _SCATTERED >= m * n:
        ceilings = xp.where(xp.asarray(mask.to_dense()), dtype.type(np.inf), dtype.type(-np.inf))

        def lower_to_ceilings(scores: Any) -> None:
            # Adding minus infinity would leave a NaN. Here a kept NaN becomes infinity, which still spoils its own row.
            matrices = scores.reshape(-1, m, n)
            xp.fmin(matrices, ceilings, out=matrices)

        return lower_to_ceilings
    places = xp.asarray(entry_places(mask))

    def keep_places(scores: Any) -> None:
        flat = scores.reshape(-1, m * n)
        kept = flat.take(places, axis=1)
        flat.fill(-np.inf)
        flat[:, places] = kept

    return keep_places


def entry_places(mask: Mask) -> NDArray[np.int64]:
    """Where the entries lie in a flat m x n array."""
    require_memory(16 * mask.nnz, f"listing the {mask.nnz:,} entries of {mask.label}")
    return np.repeat(np.arange(mask.shape[0]) * mask.shape[1], mask.degrees) + mask.csr()[1]


def without_idle_keys(group: HeadGroup, xp: ModuleType) -> tuple[Keys, Mask]:
    """The keys in use, and the mask over those alone. Where none is in use, one stays, masked in every row."""
    mask = group.mask
    used = mask.key_degrees > 0 if group.padded is None else (mask.key_degrees > 0) & ~group.padded
    if used.all():
        return slice(None), mask

    def narrowed() -> Mask:
        before = np.concatenate(([0], np.cumsum(used)))
        shape = mask.shape[0], max(1, before[-1])
        return Mask.from_runs(shape, mask.run_rows(), before[mask.starts], before[mask.stops])

    keys = as_keys(np.flatnonzero(used), xp) if used.any() else slice(0, 1)
    return keys, mask.cached((__name__, "without idle keys"), narrowed) if group.padded is None else narrowed()


def as_keys(rising: NDArray[Any], xp: ModuleType) -> Keys:
    if rising[-1] - rising[0] + 1 == len(rising):
        return slice(int(rising[0]), int(rising[-1]) + 1)
    return xp.asarray(rising.astype(np.intp))


def take_keys(array: Any, keys: Keys, dtype: np.dtype[Any], axis: int = 2) -> Any:
    """These keys of K, V or a bias, as BLAS needs them. This reads their values, so it belongs in the timed call."""
    taken = array[(slice(None),) * axis + (keys,)] if isinstance(keys, slice) else array.take(keys, axis=axis)
    return taken.astype(dtype, copy=False)
