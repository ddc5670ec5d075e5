"""The window plan: groups of similar rows, each with the spans of keys that its rows use."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray


@dataclass(frozen=True, eq=False)
class Windows:
    """Window w holds rows `rows[w]` and the spans `offsets[w]:offsets[w + 1]`, sorted by key.

    A span is a range of keys that the same rows of the window attend to, so a plan never has more than two spans for
    each run of its mask. Every row of the mask, empty or not, is in exactly one window.
    """

    rows: NDArray[np.int32]  # (windows, height); -1 marks an unused lane
    offsets: NDArray[np.int64]  # (windows + 1,)
    starts: NDArray[np.int32]  # (spans,)
    stops: NDArray[np.int32]  # (spans,)
    bits: NDArray[np.uint64]  # (spans, ceil(height / 64)); bit `lane % 64` of word `lane // 64` keeps that lane
    key_counts: NDArray[np.int64]  # (windows,)
    fill: float  # entries / (keys * height)
