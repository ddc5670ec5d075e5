"""Foreseeing which keys a kernel will find outside its cache, so that it can fetch them early."""

import numpy as np
from numpy.typing import NDArray

from attnbench.kernels.jit import jit
from attnbench.kernels.plan.windows import Windows

_STRETCH = 8192  # entries
_CACHED_KEYS = 512


def new_spans(windows: Windows) -> NDArray[np.bool_]:
    """Those whose middle key the window before did not use."""
    line = np.repeat(np.arange(len(windows.rows)) << 32, np.diff(windows.offsets))
    middle_before = line + windows.starts + (windows.stops - windows.starts) // 2 - (1 << 32)
    holder = np.searchsorted(line + windows.stops, middle_before, side="right")
    return (line + windows.starts)[holder] > middle_before


def is_scattered(keys: NDArray[np.int32]) -> bool:
    """Whether rows use many keys that the rows just before them did not."""
    stretches = [keys[first : first + _STRETCH] for first in range(0, len(keys), max(_STRETCH, len(keys) // 8))]
    return sum(len(np.unique(stretch)) for stretch in stretches) > 0.35 * sum(map(len, stretches))


def new_keys(
    offsets: NDArray[np.int64], keys: NDArray[np.int32], n: int
) -> tuple[NDArray[np.int64], NDArray[np.int32]]:
    """Each list's keys that the lists shortly before it did not use, with their own offsets."""
    new_offsets, found = np.zeros_like(offsets), np.empty_like(keys)
    _list_new(offsets, keys, np.full(n, -_CACHED_KEYS), new_offsets, found)
    return new_offsets, found[: new_offsets[-1]].copy()


@jit
def _list_new(
    offsets: NDArray[np.int64],
    keys: NDArray[np.int32],
    last_used: NDArray[np.int64],
    new_offsets: NDArray[np.int64],
    found: NDArray[np.int32],
) -> None:
    """Time is counted in keys fetched."""
    count = 0
    for item in range(len(offsets) - 1):
        for entry in range(offsets[item], offsets[item + 1]):
            found[count] = key = keys[entry]
            count += count - last_used[key] >= _CACHED_KEYS
            last_used[key] = count
        new_offsets[item + 1] = count
