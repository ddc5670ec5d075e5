"""Large outputs are made from the memory of earlier ones that the caller has dropped.

Otherwise the system clears new pages for each call, which takes a third of a training step on a thin graph.
"""

import math
import weakref
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from attnbench.memory import aligned_empty

_LEAST_BYTES = 4 << 20  # malloc reuses smaller blocks by itself
_MOST_SPARE_BYTES = 256 << 20
_MOST_SPARE_BLOCKS = 8
_ROOMIEST = 1.25

# By id, oldest first. It has no lock, since a block may come back in the middle of any line: only copying the dict and
# popping from it are relied on.
_spare: dict[int, NDArray[np.uint8]] = {}
_releases: list[Callable[[], None]] = [_spare.clear]


class _Loan:
    """The base of every view of a lent block, so it is dropped after the last of them."""

    def __init__(self, block: NDArray[np.uint8]) -> None:
        self.__array_interface__ = block.__array_interface__
        weakref.finalize(self, _take_back, block).atexit = False


def _take_back(block: NDArray[np.uint8]) -> None:
    _spare[id(block)], kept = block, 0
    for age, (key, spare) in enumerate(reversed(_spare.copy().items())):
        kept += len(spare)
        if kept > _MOST_SPARE_BYTES or age >= _MOST_SPARE_BLOCKS:
            _spare.pop(key, None)


def reused_empty(shape: tuple[int, ...], dtype: DTypeLike) -> NDArray[Any]:
    """As `aligned_empty`."""
    size = math.prod(shape) * np.dtype(dtype).itemsize
    if not _LEAST_BYTES <= size <= _MOST_SPARE_BYTES:
        return aligned_empty(shape, dtype)
    return np.ndarray(shape, dtype, np.asarray(_Loan(_block_for(size))))


def _block_for(size: int) -> NDArray[np.uint8]:
    for key, block in reversed(_spare.copy().items()):
        if size <= len(block) <= _ROOMIEST * size and _spare.pop(key, None) is not None:
            return block
    return aligned_empty((size,), np.uint8)


def release_with_spare_memory(release: Callable[[], None]) -> None:
    """For other memory that is only kept from one call to the next."""
    _releases.append(release)


def release_spare_memory() -> None:
    for release in _releases:
        release()
