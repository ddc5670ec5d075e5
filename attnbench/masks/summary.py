"""The numbers that describe a mask."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from attnbench.masks.mask import Mask


def summarise(mask: Mask) -> dict[str, Any]:
    m, n = mask.shape
    return {
        "mask": mask.label,
        "m": m,
        "n": n,
        "nnz": mask.nnz,
        "sparsity": 1 - mask.nnz / (m * n),
        "runs": len(mask.starts),
        "row_degrees": _statistics(mask.degrees),
        "key_degrees": _statistics(mask.key_degrees),
        "empty_rows": m - int(np.count_nonzero(mask.degrees)),
        "unused_keys": n - int(np.count_nonzero(mask.key_degrees)),
        "stored_zeros": mask.stored_zeros,
        "hash": mask.digest,
    }


def _statistics(degrees: NDArray[np.int64]) -> dict[str, float]:
    return {
        "min": int(degrees.min()),
        "median": float(np.median(degrees)),
        "mean": float(degrees.mean()),
        "max": int(degrees.max()),
    }
