"""`load_mask`: one door for every way of giving a mask."""

import os
import sys
from pathlib import Path
from typing import Any

from attnbench.errors import EmptyMaskError, InputError
from attnbench.masks.arrays import from_array, from_sparse
from attnbench.masks.files import suitesparse
from attnbench.masks.files.read import read_mask
from attnbench.masks.mask import Mask, checked_shape
from attnbench.masks.patterns.parse import build_pattern, looks_like_pattern, with_rules_in
from attnbench.masks.user_rule import UserRule, from_rule
from attnbench.stages import stage


def load_mask(
    source: Any,
    drop_zeros: bool = False,
    shape: int | tuple[int, int] | None = None,
    *,
    batch: int | None = None,
    head: int | None = None,
) -> Mask:
    """The mask of a path, a pattern, a SciPy sparse matrix, a boolean array or a function of query and key indices.

    `drop_zeros` leaves out stored entries whose value is zero. `shape`, n or (m, n), sizes a function, or a pattern
    that gives no size. `batch` and `head` go to a FlexAttention `mask_mod`. Raises InputError, a ValueError, for a bad
    or empty mask, and FileNotFoundError.
    """
    if isinstance(source, Mask):
        return source
    size = None if shape is None else checked_shape(shape if isinstance(shape, tuple | list) else (shape, shape))
    with stage("build"):
        if isinstance(source, str | os.PathLike):
            mask = _from_text(source, drop_zeros, size)
            mask.label = os.fspath(source)
        elif callable(source):
            if size is None:
                raise InputError("a function has no size of its own: use load_mask(function, shape=(m, n))")
            mask = from_rule(UserRule(source, batch=batch, head=head), size)
            mask.label = getattr(source, "__name__", "rule")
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


def relative_to(source: str, folder: Path) -> str:
    """The same mask, where the paths in `source` start from `folder`."""
    path = os.path.join(folder, os.path.expanduser(source))
    return with_rules_in(source, folder) if looks_like_pattern(source) and not os.path.exists(path) else path


def _from_text(source: str | os.PathLike[str], drop_zeros: bool, shape: tuple[int, int] | None) -> Mask:
    if not isinstance(source, str) or names_file(source):
        if os.fspath(source).endswith(".py"):
            raise InputError(f"{source}: name the rule and the size too, as in {source}:FUNCTION:n=1024")
        return read_mask(os.path.expanduser(source), drop_zeros)
    if source.lower().startswith(suitesparse.PREFIX):
        return suitesparse.load_suitesparse(source, drop_zeros)
    return build_pattern(source, shape)
