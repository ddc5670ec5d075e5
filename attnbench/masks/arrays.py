"""Masks from SciPy sparse matrices and dense arrays."""

import copy
from typing import Any

import numpy as np
from numpy.typing import NDArray

from attnbench.errors import InputError
from attnbench.masks.mask import Mask, checked_shape
from attnbench.memory import require_memory


def from_array(source: Any) -> Mask:
    """From booleans, or numbers that are all 0 or 1, in anything that NumPy or CuPy calls an array."""
    try:
        array = np.asarray(source.get() if type(source).__module__ == "cupy" else source)
    except (ValueError, TypeError) as error:
        raise InputError(f"the mask cannot be read as an array: {error}") from None
    if array.dtype.kind not in "biuf":
        found = f"an array of {array.dtype}" if array.ndim else type(source).__name__
        raise InputError(f"a mask is a path, a pattern, a function, a SciPy sparse or a boolean array, not {found}")
    _require_two_axes(array.shape)
    if array.dtype == bool:
        return Mask.from_dense(array)

    def build(first: int, end: int) -> Mask:
        block = array[first:end]
        if (other := block[(block != 0) & (block != 1)]).size:
            raise InputError(
                f"a mask array holds booleans (true = attend), but this one holds {other[0]}: "
                "pass `array != 0`, or `array == 0` for an additive mask"
            )
        return Mask.from_dense(block != 0)

    return Mask.from_row_blocks(array.shape, array.size // 8, build)


def from_sparse(matrix: Any, drop_zeros: bool) -> Mask:
    """Every stored entry counts, but for a stored False and the zeros that fill out a BSR block or a DIA diagonal."""
    _require_two_axes(matrix.shape)
    shape = checked_shape(matrix.shape)
    require_memory(24 * (shape[0] + matrix.nnz), f"a {shape[0]:,} x {shape[1]:,} mask of {matrix.nnz:,} entries")
    if not matrix.nnz:
        return Mask.from_ranges(shape, 0, 0)
    drop_zeros = drop_zeros or matrix.dtype == bool or matrix.format in ("bsr", "dia")
    if hasattr(matrix, "check_format"):
        # SciPy's conversions trust their indices, and its check replaces the arrays of the object that it is given.
        matrix = copy.copy(matrix)
        try:
            matrix.check_format(full_check=True)
        except ValueError as error:
            raise InputError(f"the sparse matrix is damaged: {error}") from None
    if matrix.format == "csr" and matrix.data.all():
        return Mask.from_csr(shape, matrix.indptr, matrix.indices)
    entries = matrix.tocoo(copy=False)
    return from_stored(shape, entries.row, entries.col, entries.data == 0, drop_zeros)


def from_stored(
    shape: tuple[int, int], rows: NDArray[Any], keys: NDArray[Any], zero: NDArray[np.bool_], drop_zeros: bool
) -> Mask:
    """From stored values' places, and which of them are zero. A repeated entry is a zero if all its values are."""
    mask = Mask.from_entries(shape, rows, keys)
    zeros = int(np.count_nonzero(zero))
    if zeros and (drop_zeros or mask.nnz < len(keys)):
        others = Mask.from_entries(shape, rows[~zero], keys[~zero])
        mask, zeros = others if drop_zeros else mask, mask.nnz - others.nnz
    mask.stored_zeros = zeros
    return mask


def _require_two_axes(shape: tuple[int, ...]) -> None:
    if len(shape) != 2:
        advice = "; for a mask for each head, give a list of masks" if len(shape) > 2 else ""
        raise InputError(f"a mask has two axes, queries and keys, but this one has shape {shape}{advice}")
