"""From a caller's `mask` and `key_padding` to a problem's."""

import math
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from attnbench.api.arrays import unexpanded, with_four_axes
from attnbench.errors import InputError
from attnbench.masks.arrays import on_host
from attnbench.masks.mask import Mask
from attnbench.masks.per_head import HeadMasks, load_masks

_MOST_REMEMBERED = 1 << 27  # booleans; a larger array is read again for each call

Scores = tuple[int, int, int, int]  # (batch, heads, m, n)


class Loaded(NamedTuple):
    """A caller's mask, before causal. It may be given as `mask` again, which spares the backward pass reading it."""

    given: HeadMasks
    padding: NDArray[np.bool_] | None = None  # (batch, n), if that is all that told the batch items' masks apart


def as_booleans(given: Any, scores: Scores) -> NDArray[np.bool_] | None:
    """A view with four axes and no repeats, if `given` is a NumPy array of booleans that broadcasts to the scores."""
    if type(given) is not np.ndarray or given.dtype != bool or not given.ndim or not broadcasts(given.shape, scores):
        return None
    return with_four_axes(unexpanded(given))


def broadcasts(shape: tuple[int, ...], to: tuple[int, ...]) -> bool:
    sizes = zip(shape[::-1], to[::-1], strict=False)
    return len(shape) <= len(to) and all(size == 1 or size == full for size, full in sizes)


def load(given: Any, scores: Scores, find_padding: bool) -> Loaded:
    if type(given) is Loaded:
        return given
    if type(given) is Mask and given.shape == scores[2:]:  # the commonest call, in which each microsecond counts
        return Loaded(HeadMasks((given,), False, scores[0], scores[1]))
    if type(given).__module__.startswith("cupy"):
        given = on_host(given)
    keep = as_booleans(given, scores)
    if keep is not None and keep.size <= _MOST_REMEMBERED:
        return _from_bits(np.packbits(keep).tobytes(), keep.shape, scores, find_padding)
    return Loaded(load_masks(given, scores[0], scores[1], scores[2:], reuse_patterns=True))


@lru_cache(maxsize=4)
def _from_bits(bits: bytes, shape: tuple[int, ...], scores: Scores, find_padding: bool) -> Loaded:
    """Remembered by content, so that the layers of a model share one plan, and a changed array gets a new one."""
    keep, padding = np.unpackbits(np.frombuffer(bits, np.uint8), count=math.prod(shape)).view(bool).reshape(shape), None
    if find_padding and len(keep) > 1:
        common, used = np.any(keep, axis=0, keepdims=True), np.any(keep, axis=(1, 2), keepdims=True)
        if np.array_equal(keep, common & used):
            keep, padding = common, np.ascontiguousarray(np.broadcast_to(~used[:, 0, 0], (len(used), scores[3])))
    return Loaded(load_masks(keep, scores[0], scores[1], scores[2:]), padding)


def band_of(masks: HeadMasks) -> tuple[int, int] | None:
    """(low, high), if there is one mask and its row i is the keys `i + low <= key < i + high`."""
    mask = masks.masks[0]
    if len(masks.masks) > 1 or not 0 < len(mask.starts) <= mask.shape[0]:
        return None

    def find() -> tuple[int, int] | None:
        (m, n), rows = mask.shape, mask.run_rows()
        low, high = int((mask.starts - rows).min()), int((mask.stops - rows).max())
        entries = np.arange(high, m + high).clip(0, n).sum() - np.arange(low, m + low).clip(0, n).sum()
        return (low, high) if entries == mask.nnz else None

    return mask.cached(band_of, find)


def checked_padding(given: Any, batch: int, n: int) -> NDArray[np.bool_]:
    padding = np.array(on_host(given), order="C", ndmin=2)
    if padding.dtype != bool:  # in a mask of ones and zeros, one usually means the opposite: keep this key
        raise InputError(f"key_padding must be booleans, true for a key to ignore, not {padding.dtype}")
    if padding.shape != (batch, n):
        raise InputError(f"key_padding must be (batch, n) = {(batch, n)}, not {padding.shape}")
    return padding


def either(first: NDArray[np.bool_] | None, second: NDArray[np.bool_] | None) -> NDArray[np.bool_] | None:
    return first if second is None else second if first is None else first | second
