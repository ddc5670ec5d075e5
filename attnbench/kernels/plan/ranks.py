"""Where a piece that starts in the middle of a row stands among that row's entries."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from attnbench.masks.mask import Mask


def keys_before(mask: Mask, rows: NDArray[Any], keys: NDArray[Any]) -> NDArray[np.int32]:
    """How many keys each row has below the matching key. The two broadcast, and a row of -1 gives some number."""
    rows, lines = np.maximum(rows, 0).astype(np.int64), mask.run_rows() << 32
    run = np.searchsorted(lines + mask.stops, (rows << 32) + keys, side="right")  # the first that ends past the key
    before = np.concatenate(([0], np.cumsum(mask.stops - mask.starts, dtype=np.int64)))
    inside = np.maximum(keys - np.append(mask.starts, 0)[run], 0) * (run < mask.offsets[rows + 1])
    return (before[run] - before[mask.offsets[rows]] + inside).astype(np.int32)
