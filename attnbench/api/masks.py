"""From a caller's `mask` and `key_padding` to a problem's."""

from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from attnbench.api.arrays import on_host
from attnbench.errors import InputError
from attnbench.masks.load import load_mask, names_file
from attnbench.masks.mask import Mask


class LoadedMasks(NamedTuple):
    """A caller's mask, before causal. It may be given as `mask` again, which spares the backward pass reading it."""

    masks: tuple[Mask, ...]
    item_masks: bool = False


def load_masks(given: Any, batch: int, heads: int, m: int, n: int) -> LoadedMasks:
    if type(given) is LoadedMasks:
        return given
    sources = given if isinstance(given, list | tuple) else [given]
    loaded: dict[int, Mask] = {}
    for source in sources:
        if id(source) in loaded:
            continue
        if source is None or (isinstance(source, str) and not names_file(source) and ".py:" not in source):
            mask = _pattern("dense" if source is None else source, (m, n))
        else:
            mask = load_mask(source, shape=(m, n))
        if mask.shape != (m, n):
            raise InputError(f"the mask is {mask.shape[0]} x {mask.shape[1]}, but q and k have {m} and {n} rows")
        loaded[id(source)] = mask
    return LoadedMasks(tuple(loaded[id(source)] for source in sources))


@lru_cache(maxsize=8)
def _pattern(text: str, shape: tuple[int, int]) -> Mask:
    """Kept, with its plans, for callers who pass the same pattern or no mask in a loop. Files may change."""
    return load_mask(text, shape=shape)


def checked_padding(given: Any, batch: int, n: int) -> NDArray[np.bool_]:
    padding = np.array(on_host(given), order="C", ndmin=2)
    if padding.dtype != bool:  # in a mask of ones and zeros, one usually means the opposite: keep this key
        raise InputError(f"key_padding must be booleans, true for a key to ignore, not {padding.dtype}")
    if padding.shape != (batch, n):
        raise InputError(f"key_padding must be (batch, n) = {(batch, n)}, not {padding.shape}")
    return padding
