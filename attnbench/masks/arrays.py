"""Masks from dense arrays and sparse matrices, of NumPy, SciPy, CuPy or PyTorch."""

import copy
import sys
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from attnbench.errors import InputError
from attnbench.masks.mask import ROW_BYTES, Mask, checked_shape
from attnbench.memory import require_memory


class Reading(NamedTuple):
    """What `load_mask` is asked to make of its source."""

    shape: tuple[int, int] | None = None
    drop_zeros: bool = False
    undirected: bool = False
    self_loops: bool = False
    keep_values: bool = False


def on_host(source: Any) -> Any:
    """A tensor or a CuPy array as NumPy or SciPy holds it. Anything else, or a stack of sparse tensors, as it is."""
    if type(source).__module__.startswith("cupy"):
        return source.get()
    if (torch := sys.modules.get("torch")) is None or not isinstance(source, torch.Tensor):
        return source
    tensor = source.detach().cpu()
    if tensor.dtype == torch.bfloat16:
        tensor = tensor.float()
    if tensor.layout == torch.strided:
        return tensor.numpy()
    if tensor.dense_dim():
        raise InputError("the sparse tensor has dense axes: give one that holds a single value for each entry")
    if tensor.ndim != 2:
        return tensor

    import scipy.sparse

    try:
        if tensor.layout == torch.sparse_coo:  # `indices()` would need duplicates merged first
            return scipy.sparse.coo_array((_stored(tensor._values()), tensor._indices().numpy()), tensor.shape)
        by_row = tensor.layout in (torch.sparse_csr, torch.sparse_bsr)
        rows = tensor if by_row else tensor.t()
        kind = scipy.sparse.csr_array if rows.layout == torch.sparse_csr else scipy.sparse.bsr_array
        matrix = kind((_stored(rows.values()), rows.col_indices().numpy(), rows.crow_indices().numpy()), rows.shape)
    except ValueError as error:
        raise InputError(f"the sparse tensor is damaged: {error}") from None
    return matrix if by_row else matrix.T


def _stored(values: Any) -> NDArray[Any]:
    array = values.numpy()
    return array.astype(np.float32) if array.dtype == np.float16 else array  # SciPy has no fp16


def is_sparse(source: Any) -> bool:
    return "scipy.sparse" in sys.modules and sys.modules["scipy.sparse"].issparse(source)


def as_array(source: Any) -> NDArray[Any]:
    try:
        array = np.asarray(source)
    except (ValueError, TypeError) as error:
        raise InputError(f"the mask cannot be read as an array: {error}") from None
    if not array.ndim or not np.can_cast(array.dtype, np.longdouble):
        found = f"an array of {array.dtype}" if array.ndim else type(source).__name__
        raise InputError(f"a mask is a path, a pattern, a function, a sparse matrix or a boolean array, not {found}")
    if array.dtype.kind in "iu" and array.ndim == 2 and 2 in array.shape and array.size and array.max() > 1:
        raise InputError("this array lists a graph's edges, so it is no mask yet: use attnbench.load_graph(edge_index)")
    return array


def from_array(source: Any) -> Mask:
    """From booleans, or numbers that are all 0 or 1. Leading axes of length 1 are ignored."""
    array = as_array(source)
    while array.ndim > 2 and len(array) == 1:
        array = array[0]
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


def from_sparse(matrix: Any, reading: Reading) -> Mask:
    """Every stored entry counts, but for a stored False and the zeros that fill out a BSR block or a DIA diagonal."""
    _require_two_axes(matrix.shape)
    shape = checked_shape(matrix.shape)
    require_memory(ROW_BYTES * shape[0] + 24 * matrix.nnz, f"a {shape[0]:,} x {shape[1]:,} mask")
    if not matrix.nnz:
        return Mask.from_ranges(shape, 0, 0)
    if matrix.dtype == bool or matrix.format in ("bsr", "dia"):
        reading = reading._replace(drop_zeros=True)
    if hasattr(matrix, "check_format"):
        # SciPy's conversions trust their indices, and its check replaces the arrays of the object that it is given.
        matrix = copy.copy(matrix)
        try:
            matrix.check_format(full_check=True)
        except ValueError as error:
            raise InputError(f"the sparse matrix is damaged: {error}") from None
    if matrix.format == "csr" and not reading.keep_values and matrix.data.all():
        return Mask.from_csr(shape, matrix.indptr, matrix.indices)
    entries = matrix.tocoo(copy=False)
    return from_stored(shape, entries.row, entries.col, entries.data, reading)


def from_stored(
    shape: tuple[int, int], rows: NDArray[Any], keys: NDArray[Any], values: NDArray[Any], reading: Reading
) -> Mask:
    """From stored values and their places. Booleans stand for no values, and say only which entries are not zero.

    A repeated entry is a zero if all its values are, and its value is their sum.
    """
    mask = Mask.from_entries(shape, rows, keys)
    zeros = len(values) - int(np.count_nonzero(values))
    if zeros and (reading.drop_zeros or mask.nnz < len(keys)):
        nonzero = values != 0
        others = Mask.from_entries(shape, rows[nonzero], keys[nonzero])
        zeros = mask.nnz - others.nnz
        if reading.drop_zeros:
            mask, rows, keys, values = others, rows[nonzero], keys[nonzero], values[nonzero]
    mask.stored_zeros, mask.keeps_zeros = zeros, zeros > 0 and not reading.drop_zeros
    if reading.keep_values and values.dtype != bool:
        import scipy.sparse

        if values.dtype.kind == "c":
            raise InputError("its values are complex, and an edge bias is real")
        require_memory(32 * len(keys), f"keeping {len(keys):,} values")
        mask.values = scipy.sparse.coo_array((values.astype(np.float64), (rows, keys)), shape).tocsr().data
    return mask


def _require_two_axes(shape: tuple[int, ...]) -> None:
    if len(shape) != 2:
        advice = "; only `attention` and `run` take a mask for each head or batch item" if len(shape) > 2 else ""
        raise InputError(f"a mask has two axes, queries and keys, but this one has shape {shape}{advice}")
