"""Host memory: refusing work that cannot fit before anything is allocated, and allocating."""

import math
from pathlib import Path
from typing import Any

import numpy as np
import psutil
from numpy.typing import DTypeLike, NDArray

from attnbench.errors import TooLargeError

_ALWAYS_FITS = 1 << 24  # asking the system costs more than a small attention call does
_CONTAINER_LIMIT = Path("/sys/fs/cgroup/memory.max")


def format_bytes(size: float) -> str:
    for unit in ("B", "kB", "MB", "GB", "TB"):
        if size < 999.5:
            return f"{size:.3g} {unit}"
        size /= 1000
    return f"{size:.3g} PB"


def available_memory() -> int:
    """Bytes that this process can still take. In a container psutil sees the host's memory, not the limit."""
    available = psutil.virtual_memory().available
    if _CONTAINER_LIMIT.exists() and (limit := _CONTAINER_LIMIT.read_text().strip()).isdigit():
        return min(available, int(limit) - psutil.Process().memory_info().rss)
    return available


def require_memory(size: float, what: str) -> None:
    """Raise TooLargeError unless `size` more bytes fit. `what` starts the message: "reading a.mtx"."""
    if size > _ALWAYS_FITS and size > (available := available_memory()):
        raise TooLargeError(f"{what} needs {format_bytes(size)} of memory, and {format_bytes(available)} is available")


def aligned_empty(shape: tuple[int, ...], dtype: DTypeLike, alignment: int = 64) -> NDArray[Any]:
    """NumPy aligns to 16 bytes only, and then every vector load of a row straddles two cache lines."""
    raw = np.empty(math.prod(shape) * np.dtype(dtype).itemsize + alignment, np.uint8)
    return np.ndarray(shape, dtype, raw, -raw.ctypes.data % alignment)
