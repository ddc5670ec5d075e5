"""Host memory: refusing work that cannot fit before anything is allocated, and allocating."""

import math
import resource
from typing import Any

import numpy as np
import psutil
from numpy.typing import DTypeLike, NDArray

from attnbench import cgroups
from attnbench.errors import TooLargeError

_ALWAYS_FITS = 1 << 24  # asking the system costs more than a small attention call does


def format_bytes(size: float) -> str:
    for unit in ("B", "kB", "MB", "GB", "TB"):
        if size < 999.5:
            return f"{size:.3g} {unit}"
        size /= 1000
    return f"{size:.3g} PB"


def available_memory() -> int:
    """Bytes that this process can still take, under the machine's memory, `ulimit -v` and `-d`, and its cgroups."""
    room = [psutil.virtual_memory().available, *cgroups.memory_room()]
    for kind, use in ((resource.RLIMIT_AS, "vms"), (resource.RLIMIT_DATA, "data")):
        if (limit := resource.getrlimit(kind)[0]) != resource.RLIM_INFINITY:
            room.append(limit - getattr(psutil.Process().memory_info(), use, 0))
    return max(0, min(room))


def require_memory(size: float, what: str) -> None:
    """Raise TooLargeError unless `size` more bytes fit. `what` starts the message: "reading a.mtx"."""
    if size > _ALWAYS_FITS and size > (available := available_memory()):
        raise TooLargeError(f"{what} needs {format_bytes(size)} of memory, and {format_bytes(available)} is available")


def aligned_empty(shape: tuple[int, ...], dtype: DTypeLike, alignment: int = 64) -> NDArray[Any]:
    """NumPy aligns to 16 bytes only, and then every vector load of a row straddles two cache lines."""
    raw = np.empty(math.prod(shape) * np.dtype(dtype).itemsize + alignment, np.uint8)
    return np.ndarray(shape, dtype, raw, -raw.ctypes.data % alignment)
