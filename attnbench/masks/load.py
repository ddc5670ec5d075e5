"""`load_mask`: one door for every way of giving a mask."""

import os
from collections.abc import Sequence
from typing import Any

from attnbench.errors import EmptyMaskError, InputError
from attnbench.masks.arrays import Reading, from_array, from_sparse, is_sparse, on_host
from attnbench.masks.block_mask import from_block_mask, is_block_mask
from attnbench.masks.files import suitesparse
from attnbench.masks.files.read import read_mask
from attnbench.masks.graphs import with_edges_added
from attnbench.masks.mask import Mask, checked_shape
from attnbench.masks.patterns.parse import build_pattern
from attnbench.masks.place import Place
from attnbench.masks.text import names_file, path_and_size
from attnbench.masks.user_rule import UserRule, from_rule
from attnbench.stages import stage
from attnbench.torch_compile import outside_graphs


@outside_graphs
def load_mask(
    source: Any,
    drop_zeros: bool = False,
    shape: int | tuple[int, int] | None = None,
    *,
    batch: int | None = None,
    head: int | None = None,
    undirected: bool = False,
    self_loops: bool = False,
    keep_values: bool = False,
) -> Mask:
    """The mask of a path, a pattern, a sparse matrix, a boolean array, a function of indices or a `BlockMask`.

    drop_zeros: leave out stored entries whose value is zero.
    shape: n or (m, n). It sizes a function, an edge list, or a pattern that gives no size.
    batch, head: the indices that a FlexAttention `mask_mod` or `BlockMask` gets.
    undirected, self_loops: add the transpose, or the diagonal, to a square mask.
    keep_values: keep a file's or a sparse matrix's values, as `Mask.values`.

    Raises InputError, a ValueError, for a bad or empty mask, and FileNotFoundError.
    """
    size = None if shape is None else checked_shape(shape if isinstance(shape, tuple | list) else (shape, shape))
    mask = build_mask(
        on_host(source), Reading(size, drop_zeros, undirected, self_loops, keep_values), Place(batch, head)
    )
    if mask is not source:
        require_entries([mask])
    return mask


def build_mask(source: Any, reading: Reading, place: Place) -> Mask:
    """The mask, even an empty one, of a source that has been through `on_host`."""
    with stage("build"):
        mask = _as_given(source, reading, place)
        if reading.drop_zeros and mask.keeps_zeros:
            raise InputError(f"{mask.label}: this Mask holds its stored zeros already: load it with drop_zeros=True")
        if reading.keep_values and mask.values is None:
            raise InputError(
                f"{mask.label}: the mask has no values. They come from a sparse matrix, a Matrix Market file "
                "that is not a pattern, an edge list's third column, or a Mask that was loaded with keep_values=True"
            )
        return with_edges_added(mask, reading.undirected, reading.self_loops)


def require_entries(masks: Sequence[Mask]) -> None:
    if not any(len(mask.starts) for mask in masks):
        mask = masks[0]
        zeros = f" once its {mask.stored_zeros:,} stored zeros are dropped" if mask.stored_zeros else ""
        raise EmptyMaskError(f"{mask.label}: the mask has no entries{zeros}")


def _as_given(source: Any, reading: Reading, place: Place) -> Mask:
    if isinstance(source, Mask):
        return source
    if isinstance(source, str | os.PathLike):
        mask = _from_text(source, reading, place)
        mask.label = os.fspath(source)
        return mask
    if callable(source):
        if reading.shape is None:
            raise InputError("a function has no size of its own: use load_mask(function, shape=(m, n))")
        mask = from_rule(UserRule(source), place, reading.shape)
        mask.label = getattr(source, "__name__", "rule")
        return mask
    if is_block_mask(source):
        return from_block_mask(source, place)
    return from_sparse(source, reading) if is_sparse(source) else from_array(source)


def _from_text(source: str | os.PathLike[str], reading: Reading, place: Place) -> Mask:
    if not isinstance(source, str) or names_file(source):
        if os.fspath(source).endswith(".py"):
            raise InputError(f"{source}: name the rule and the size too, as in {source}:FUNCTION:n=1024")
        path, size = path_and_size(os.fspath(source))
        mask = read_mask(path, reading if size is None else reading._replace(shape=checked_shape((size, size))))
        if size and mask.shape != (size, size):
            raise InputError(f"{source}: n= is for an edge list; this file gives its own size, {mask.shape}")
        return mask
    if source.lower().startswith(suitesparse.PREFIX):
        return suitesparse.load_suitesparse(source, reading)
    return build_pattern(source, reading.shape, place)
