"""`load_mask`: one door for every way of giving a mask."""

import os
import sys
from typing import Any

from attnbench.errors import EmptyMaskError
from attnbench.masks.arrays import from_array, from_sparse
from attnbench.masks.mask import Mask
from attnbench.masks.patterns.parse import build_pattern, looks_like_pattern
from attnbench.stages import stage


def load_mask(source: Any, drop_zeros: bool = False, shape: tuple[int, int] | None = None) -> Mask:
    """The mask of a path, a pattern, a SciPy sparse matrix, a boolean array or a function of query and key indices.

    `drop_zeros` leaves out stored entries whose value is zero. `shape` is the (m, n) of a function, or of a pattern
    that gives no size. Raises InputError, a ValueError, for a bad or empty mask, and FileNotFoundError.
    """
    if isinstance(source, Mask):
        return source
    with stage("build"):
        if isinstance(source, str | os.PathLike):
            mask = _from_text(source, drop_zeros, shape)
            mask.label = os.fspath(source)
        elif "scipy.sparse" in sys.modules and sys.modules["scipy.sparse"].issparse(source):
            mask = from_sparse(source, drop_zeros)
        else:
            mask = from_array(source)
    if not len(mask.starts):
        zeros = f" once its {mask.stored_zeros:,} stored zeros are dropped" if mask.stored_zeros else ""
        raise EmptyMaskError(f"{mask.label}: the mask has no entries{zeros}")
    return mask


def names_file(source: str) -> bool:
    """Whether `load_mask` takes this text for a path, existing or not."""
    return os.path.exists(source) or not looks_like_pattern(source)


def _from_text(source: str | os.PathLike[str], drop_zeros: bool, shape: tuple[int, int] | None) -> Mask:
    if isinstance(source, str) and not names_file(source):
        return build_pattern(source, shape)
    from attnbench.masks.files.read import read_mask

    return read_mask(os.path.expanduser(source), drop_zeros)
