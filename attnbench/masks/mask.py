"""The Mask type: for each query, the runs of consecutive keys that it attends to."""

from __future__ import annotations

import hashlib
import operator
from collections.abc import Callable, Hashable, Iterable
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np
from numpy.typing import ArrayLike, NDArray

from attnbench.errors import InputError
from attnbench.memory import require_memory

if TYPE_CHECKING:
    import scipy.sparse

T = TypeVar("T")
_RANGES_AT_ONCE = 1 << 16  # so that the temporary arrays stay in the cache
MAX_SIDE = 2**31 - 2  # keys are int32, and a run's stop is one past its last key
ROW_BYTES = 200  # what describing or planning a mask takes for each row, even an empty one; loaders require it
_PITCH = 1 << 32
_BLOCK_WORK = 1 << 16
_PLANS_KEPT = 16

# rule(convert) gives a function of query and key indices. `convert` turns each NumPy table that the function looks
# things up in into the caller's kind of array, so one formula serves NumPy and FlexAttention.
Rule = Callable[[Callable[[NDArray[Any]], Any]], Callable[[Any, Any], Any]]


class Mask:
    """An m x n attention mask; rows are queries. Make one with `attnbench.load_mask`, and never change its arrays.

    Row i attends to keys `starts[r] <= key < stops[r]` for r in `offsets[i]:offsets[i + 1]`. A row's runs are sorted,
    not empty and never touch, so equal masks have equal arrays, and memory follows structure instead of entry count.
    """

    def __init__(self, shape: tuple[int, int], offsets: ArrayLike, starts: ArrayLike, stops: ArrayLike) -> None:
        self.shape = checked_shape(shape)
        self.offsets = np.ascontiguousarray(offsets, np.int64)
        self.starts = np.ascontiguousarray(starts, np.int32)
        self.stops = np.ascontiguousarray(stops, np.int32)
        self.label = f"{self.shape[0]}x{self.shape[1]} array"  # the path or pattern, where there is one
        self.rule: Rule | None = None
        self.stored_zeros = 0  # in its file or matrix, whether kept or dropped
        self.keeps_zeros = False  # whether some entry came from a stored zero
        self.values: NDArray[np.float64] | None = None  # with `keep_values`: one an entry, in the order of `to_scipy`
        self._derived: dict[Hashable, Any] = {}
        self._plans: dict[Hashable, Any] = {}  # the one that was used longest ago comes first

    @classmethod
    def from_csr(cls, shape: tuple[int, int], indptr: NDArray[Any], indices: NDArray[Any]) -> Mask:
        """From CSR whose columns are in range. Within a row they may repeat or be out of order, at some cost."""

        def build(first: int, end: int) -> Mask:
            keys = indices[indptr[first] : indptr[end]].astype(np.int32, copy=False)
            row_starts = indptr[first : end + 1] - indptr[first]
            steps = np.empty(len(keys) + 1, np.int32)
            np.subtract(keys[1:], keys[:-1], out=steps[1:-1])
            steps[row_starts] = 2
            if steps.min() < 1:
                rows = np.repeat(np.arange(end - first), np.diff(row_starts))
                return cls._from_unsorted((end - first, shape[1]), rows, keys)
            edges = np.flatnonzero(steps != 1)
            offsets = np.searchsorted(edges, row_starts)
            return cls((end - first, shape[1]), offsets, keys.take(edges[:-1]), keys.take(edges[1:] - 1) + 1)

        return cls.from_row_blocks(shape, len(indices), build)

    @classmethod
    def from_entries(cls, shape: tuple[int, int], rows: NDArray[Any], keys: NDArray[Any]) -> Mask:
        """From (row, key) pairs that are in range, in any order and with any repeats."""
        require_memory(ROW_BYTES * checked_shape(shape)[0] + 20 * len(keys), f"a {shape[0]:,} x {shape[1]:,} mask")
        if (rows[1:] < rows[:-1]).any():
            return cls._from_unsorted(shape, rows, keys)
        return cls.from_csr(shape, np.searchsorted(rows, np.arange(shape[0] + 1, dtype=rows.dtype)), keys)

    @classmethod
    def _from_unsorted(cls, shape: tuple[int, int], rows: NDArray[Any], keys: NDArray[Any]) -> Mask:
        places = _flat(rows, keys)
        places.sort()

        def build(first: int, end: int) -> Mask:
            low, high = np.searchsorted(places, (first * _PITCH, end * _PITCH))
            part = places[low:high] - first * _PITCH
            edge = np.ones(len(part) + 1, bool)
            np.greater(np.diff(part), 1, out=edge[1:-1])
            return cls._from_flat((end - first, shape[1]), part[edge[:-1]], part[edge[1:]] + 1)

        return cls.from_row_blocks(shape, len(places), build)

    @classmethod
    def from_ranges(cls, shape: tuple[int, int], starts: ArrayLike, stops: ArrayLike) -> Mask:
        """Row i attends to `starts[i] <= key < stops[i]`, clipped to the shape. Scalars stand for every row."""
        m, n = checked_shape(shape)
        require_memory(48 * m, f"a mask of {m:,} rows")
        first, end = (np.broadcast_to(np.clip(x, 0, n), m) for x in (starts, stops))
        kept = first < end
        return cls(shape, np.concatenate(([0], np.cumsum(kept))), first[kept], end[kept])

    @classmethod
    def from_runs(cls, shape: tuple[int, int], rows: ArrayLike, starts: ArrayLike, stops: ArrayLike) -> Mask:
        """The union of runs in any order, which may overlap, be empty or reach past the shape's sides."""
        n = checked_shape(shape)[1]
        row, first, end = np.broadcast_arrays(np.asarray(rows, np.int64), np.clip(starts, 0, n), np.clip(stops, 0, n))
        kept = first < end
        row = row[kept]
        return cls._covered(shape, _flat(row, first[kept]), _flat(row, end[kept]), times=1)

    @classmethod
    def from_dense(cls, keep: NDArray[np.bool_]) -> Mask:
        """From a boolean array, which may be a memory map: only a few rows are in memory at a time."""
        m, n = checked_shape(keep.shape)
        if m > 1 and not keep.strides[0]:  # one row, broadcast
            return cls.from_dense(keep[:1]).take_rows(np.zeros(m, np.int64))

        def build(first: int, end: int) -> Mask:
            framed = np.zeros((end - first) * (n + 1) + 1, bool)
            # A transposed array is first copied as it lies, so that it is turned round within the cache.
            framed[1:].reshape(-1, n + 1)[:, :n] = keep[first:end].copy("K") if keep.strides[1] > 1 else keep[first:end]
            edges = np.flatnonzero(framed[1:] != framed[:-1])
            row_starts = np.arange(end - first + 1) * (n + 1)
            offsets = np.searchsorted(edges, row_starts)
            edges -= row_starts[:-1].repeat(offsets[1:] - offsets[:-1])
            return cls((end - first, n), offsets // 2, edges[::2], edges[1::2])

        return cls.from_row_blocks((m, n), m * n // 8, build)

    @classmethod
    def from_row_blocks(cls, shape: tuple[int, int], work: int, build: Callable[[int, int], Mask]) -> Mask:
        """Stack `build(first_row, end_row)` over blocks so small that their temporaries stay in the cache.

        `work` is about how many 8-byte numbers one temporary would hold if all rows were built at once.
        """
        m = checked_shape(shape)[0]
        step = max(1, m * _BLOCK_WORK // max(work, 1))
        if step >= m:
            return build(0, m)
        return cls.stack(build(first, min(first + step, m)) for first in range(0, m, step))

    @classmethod
    def stack(cls, masks: Iterable[Mask]) -> Mask:
        """Masks of one width, each below the one before."""
        offsets, starts, stops, runs = [np.zeros(1, np.int64)], [], [], 0
        for mask in masks:
            offsets.append(mask.offsets[1:] + runs)
            starts.append(mask.starts)
            stops.append(mask.stops)
            runs += len(mask.starts)
            require_memory(8 * runs, f"a mask with over {runs:,} runs of keys")
        shape = sum(map(len, offsets)) - 1, mask.shape[1]
        return cls(shape, np.concatenate(offsets), np.concatenate(starts), np.concatenate(stops))

    @classmethod
    def _from_flat(cls, shape: tuple[int, int], starts: NDArray[np.int64], stops: NDArray[Any]) -> Mask:
        offsets = np.searchsorted(starts, np.arange(shape[0] + 1) * _PITCH)
        return cls(shape, offsets, starts.astype(np.int32), stops.astype(np.int32))

    @classmethod
    def _covered(cls, shape: tuple[int, int], starts: NDArray[Any], stops: NDArray[Any], times: int) -> Mask:
        """The places that at least `times` of these flat runs cover."""
        # With both ends sorted, that holds exactly between start i + times - 1 and stop i.
        starts = np.sort(starts, kind="stable")[times - 1 :]
        stops = np.sort(stops, kind="stable")[: len(starts)]
        kept = starts < stops
        starts, stops = starts[kept], stops[kept]
        edge = np.ones(len(starts) + 1, bool)
        edge[1:-1] = starts[1:] > stops[:-1]
        return cls._from_flat(shape, starts[edge[:-1]], stops[edge[1:]])

    def _combine(self, other: Mask, times: int, join: Callable[[Any, Any], Any]) -> Mask:
        if self.shape != other.shape:
            raise InputError(f"masks of shapes {self.shape} and {other.shape} cannot be combined")
        runs = len(self.starts) + len(other.starts)
        require_memory(16 * runs, "combining these masks")

        def build(first: int, end: int) -> Mask:
            parts = self.slice_rows(first, end), other.slice_rows(first, end)
            rows = np.concatenate([part.run_rows() for part in parts])
            starts = _flat(rows, np.concatenate([part.starts for part in parts]))
            stops = _flat(rows, np.concatenate([part.stops for part in parts]))
            return Mask._covered(parts[0].shape, starts, stops, times)

        combined = Mask.from_row_blocks(self.shape, runs, build)
        combined.keeps_zeros = self.keeps_zeros or other.keeps_zeros
        if self.rule and other.rule:
            combined.rule = partial(_joined_rule, self.rule, other.rule, join)
        return combined

    def __invert__(self) -> Mask:
        rows = np.repeat(np.arange(self.shape[0]), np.diff(self.offsets) + 1)
        starts = np.insert(self.stops, self.offsets[:-1], 0)
        stops = np.insert(self.starts, self.offsets[1:], self.shape[1])
        return Mask.from_runs(self.shape, rows, starts, stops)

    def __or__(self, other: Mask) -> Mask:
        return self._combine(other, 1, operator.or_)

    def __and__(self, other: Mask) -> Mask:
        return self._combine(other, 2, operator.and_)

    def __repr__(self) -> str:
        return f"<Mask {self.label}: {self.shape[0]} x {self.shape[1]}, {self.nnz} entries>"

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"_derived": {}, "_plans": {}}

    def cached(self, key: Hashable, build: Callable[[], T]) -> T:
        """Keep something derived from this mask alone, for as long as the mask lives."""
        if key not in self._derived:
            self._derived[key] = build()
        return self._derived[key]

    def cached_plan(self, key: Hashable, build: Callable[[], T]) -> T:
        """Like `cached`, for keys without end, such as those that hold a batch size. Only the last few used stay."""
        if (plan := self._plans.pop(key, None)) is None:
            plan = build()
            for old in list(self._plans)[: 1 - _PLANS_KEPT]:
                self._plans.pop(old, None)  # another thread may have come first
        self._plans[key] = plan
        return plan

    @property
    def T(self) -> Mask:
        """The transpose: each key attends to the queries that attended to it."""
        return self.cached(Mask._transposed, self._transposed)

    def _transposed(self) -> Mask:
        m, n = self.shape
        require_memory(24 * n + 64 * len(self.starts), f"transposing {self.label}")
        if self.nnz <= 8 * len(self.starts):
            transposed = Mask.from_csr((n, m), *self._csc())
        else:
            # A column's run starts at an entry with none above it, and stops below an entry with none below it.
            offsets = self.offsets
            here = Mask((m + 1, n), np.append(offsets, offsets[-1]), self.starts, self.stops)
            above = Mask((m + 1, n), np.append(0, offsets), self.starts, self.stops)
            transposed = Mask((n, m), *(here & ~above)._csc(), (above & ~here)._csc()[1])
        transposed.label, transposed.keeps_zeros = f"{self.label}, transposed", self.keeps_zeros
        transposed.rule = partial(_transposed_rule, self.rule) if self.rule else None
        return transposed

    def _csc(self) -> tuple[NDArray[Any], NDArray[Any]]:
        by_column = self.to_scipy().tocsc()
        return by_column.indptr, by_column.indices

    def causal(self) -> Mask:
        """This mask cut to `key <= query + n - m`."""

        def build() -> Mask:
            m, n = self.shape
            triangle = Mask.from_ranges(self.shape, 0, np.arange(m) + n - m + 1)
            triangle.rule = partial(_causal_rule, n - m)
            cut = self & triangle
            cut.label = self.label
            return cut

        return self.cached(Mask.causal, build)

    def run_rows(self) -> NDArray[np.int64]:
        """The row of each run."""
        return np.repeat(np.arange(self.shape[0]), np.diff(self.offsets))

    def _row_sums(self, per_run: NDArray[Any]) -> NDArray[np.int64]:
        before = np.zeros(len(per_run) + 1, np.int64)
        np.cumsum(per_run, out=before[1:])
        return np.diff(before[self.offsets])

    @cached_property
    def degrees(self) -> NDArray[np.int64]:
        """The number of keys in each row."""
        return self._row_sums(self.stops - self.starts)

    @cached_property
    def nnz(self) -> int:
        return int(self.degrees.sum())

    @cached_property
    def key_degrees(self) -> NDArray[np.int64]:
        """The number of rows that attend to each key."""
        size = self.shape[1] + 1
        require_memory(24 * size, f"counting the uses of {size - 1:,} keys")
        return np.cumsum(np.bincount(self.starts, minlength=size) - np.bincount(self.stops, minlength=size))[:-1]

    @cached_property
    def digest(self) -> str:
        """A hash of the shape and entries: the same whichever file or pattern they came from."""
        state = hashlib.sha256(repr(self.shape).encode())
        for array in (self.offsets, self.starts, self.stops):
            state.update(array.data)
        return state.hexdigest()[:16]

    def degrees_without(self, padded: NDArray[np.bool_]) -> NDArray[np.int64]:
        """The number of keys in each row when the keys marked in `padded` are ignored."""
        kept_before = np.concatenate(([0], np.cumsum(~padded)))
        return self._row_sums(kept_before[self.stops] - kept_before[self.starts])

    def slice_rows(self, first: int, end: int) -> Mask:
        """Rows `first <= row < end`, sharing this mask's memory."""
        offsets = self.offsets[first : end + 1]
        runs = slice(offsets[0], offsets[-1])
        return Mask((len(offsets) - 1, self.shape[1]), offsets - offsets[0], self.starts[runs], self.stops[runs])

    def take_rows(self, rows: NDArray[Any]) -> Mask:
        """The mask made of these rows, in this order."""
        counts = self.offsets[rows + 1] - self.offsets[rows]
        runs = concatenated_ranges(self.offsets[rows], counts)
        offsets = np.concatenate(([0], np.cumsum(counts)))
        return Mask((len(rows), self.shape[1]), offsets, self.starts[runs], self.stops[runs])

    def csr(self) -> tuple[NDArray[np.int64], NDArray[np.int32]]:
        """Row offsets and sorted keys, kept with the mask: do not change them."""

        def build() -> tuple[NDArray[np.int64], NDArray[np.int32]]:
            require_memory(8 * self.nnz, f"listing the {self.nnz:,} entries of {self.label}")
            indptr = np.concatenate(([0], np.cumsum(self.degrees)))
            return indptr, concatenated_ranges(self.starts, self.stops - self.starts)

        return self.cached(Mask.csr, build)

    def entry_indices(self, queries: ArrayLike, keys: ArrayLike) -> NDArray[np.int64]:
        """Where each of these entries comes in `to_scipy()`, which is the order of an edge bias."""
        queries, keys = (x.astype(np.int64, casting="same_kind") for x in np.broadcast_arrays(queries, keys))
        places, run_rows = _flat(queries, keys), self.run_rows()
        run = np.searchsorted(_flat(run_rows, self.stops), places, side="right")
        absent = places < np.append(_flat(run_rows, self.starts), np.iinfo(np.int64).max)[run]
        absent |= (np.minimum(queries, keys) < 0) | (queries >= self.shape[0]) | (keys >= self.shape[1])
        if absent.any():
            raise InputError(f"{self.label} has no entry for query {queries[absent][0]} and key {keys[absent][0]}")
        return np.cumsum(self.stops - self.starts, dtype=np.int64)[run] - (self.stops[run] - keys)

    def to_scipy(self) -> scipy.sparse.csr_array:
        """A new boolean CSR array."""
        import scipy.sparse

        indptr, indices = self.csr()
        index_type = np.int32 if self.nnz < 2**31 else np.int64
        arrays = np.ones(self.nnz, bool), indices.astype(index_type), indptr.astype(index_type)
        return scipy.sparse.csr_array(arrays, shape=self.shape)

    def to_dense(self) -> NDArray[np.bool_]:
        """A new boolean array. For part of a large mask, use `take_rows` first."""
        m, n = self.shape
        require_memory(2 * m * n, f"{self.label} as a dense array")
        edges, rows = np.zeros((m, n + 1), bool), self.run_rows()
        edges[rows, self.starts] = edges[rows, self.stops] = True
        return np.logical_xor.accumulate(edges[:, :n], axis=1)


def concatenated_ranges(starts: NDArray[Any], lengths: NDArray[Any]) -> NDArray[Any]:
    """`concatenate([arange(s, s + l) for s, l in zip(starts, lengths)])`, in the type of `starts`."""
    out, done = np.ones(lengths.sum(dtype=np.int64), starts.dtype), 0
    for first in range(0, len(starts), _RANGES_AT_ONCE):
        part = slice(first, first + _RANGES_AT_ONCE)
        kept = lengths[part] > 0
        begins, sizes = starts[part][kept], lengths[part][kept]
        steps = out[done : done + sizes.sum(dtype=np.int64)]
        steps[:1] = begins[:1]
        steps[np.cumsum(sizes[:-1], dtype=np.int64)] = begins[1:] - (begins[:-1] + sizes[:-1] - 1)
        np.cumsum(steps, dtype=steps.dtype, out=steps)
        done += len(steps)
    return out


def _flat(rows: NDArray[Any], keys: NDArray[Any]) -> NDArray[np.int64]:
    """Places on one line that lays the rows end to end, far apart. The low 32 bits of a place are its key."""
    places = np.multiply(rows, _PITCH, dtype=np.int64)
    places += keys
    return places


def checked_shape(shape: tuple[int, ...]) -> tuple[int, int]:
    m, n = map(int, shape)
    if not (1 <= m <= MAX_SIDE and 1 <= n <= MAX_SIDE):
        raise InputError(f"a mask has 1 to {MAX_SIDE:,} rows and columns, not {m:,} x {n:,}")
    return m, n


def _causal_rule(shift: int, convert: Callable[[NDArray[Any]], Any]) -> Callable[[Any, Any], Any]:
    return lambda query, key: key <= query + shift


def _transposed_rule(rule: Rule, convert: Callable[[NDArray[Any]], Any]) -> Callable[[Any, Any], Any]:
    original = rule(convert)
    return lambda query, key: original(key, query)


def _joined_rule(
    first: Rule, second: Rule, join: Callable[[Any, Any], Any], convert: Callable[[NDArray[Any]], Any]
) -> Callable[[Any, Any], Any]:
    one, other = first(convert), second(convert)
    return lambda query, key: join(one(query, key), other(query, key))
