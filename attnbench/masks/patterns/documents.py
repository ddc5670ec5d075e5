"""Documents packed into one sequence."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from attnbench.errors import InputError
from attnbench.masks.mask import Mask
from attnbench.masks.patterns.frame import Frame, one_of


def documents(
    frame: Frame, count: int | None = None, lengths: tuple[int, ...] | None = None, seed: int | None = None
) -> Mask:
    one_of(count=count, lengths=lengths)
    one_of(required=False, lengths=lengths, seed=seed)
    frame.require_positions()
    if lengths is not None:
        cuts = np.cumsum(lengths[:-1], dtype=np.int64)
    elif not count or count > frame.n:
        raise InputError(f"count must be from 1 to n ({frame.n}), not {count}")
    elif seed is None:
        cuts = np.arange(1, count) * frame.n // count
    else:
        cuts = np.sort(np.random.default_rng(seed).choice(frame.n - 1, count - 1, replace=False)) + 1
    bounds = np.concatenate(([0], cuts, [frame.n]))
    document = np.repeat(np.arange(len(cuts) + 1), np.diff(bounds))
    own = document[frame.positions()]
    mask = Mask.from_ranges(frame, bounds[own], bounds[own + 1])
    mask.rule = frame.rule(_in_same_document, document)
    return mask


def total_length(lengths: tuple[int, ...] | None = None, **others: Any) -> int | None:
    return None if lengths is None else sum(lengths)


def _in_same_document(position: Any, key: Any, document: NDArray[np.int64]) -> Any:
    return document[position] == document[key]
