"""The second of two passes: each key gathers its dK and dV from the rows that attend to it.

The first pass is the row kernel's, which then keeps each entry's dS and P instead of adding them to the keys. Sums stay
in registers, and any thread can take any key. That suits scattered masks, where a key's sums would leave the cache
between one row and the next.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from attnbench.kernels.cpu.backward.arguments import call_at
from attnbench.kernels.cpu.backward.items import Items
from attnbench.kernels.cpu.backward.steps import finite, real_zeros
from attnbench.kernels.cpu.range_copies import RowLists, cacheable
from attnbench.kernels.cpu.row_steps import Matrix
from attnbench.kernels.cpu.simd import (
    CACHE_LINE,
    I8,
    I32,
    I64,
    Pointer,
    Value,
    Variable,
    fma,
    loop,
    select,
    when,
)
from attnbench.kernels.cpu.variant import Fields, Variant, step
from attnbench.kernels.cpu.vectors import Part, prefetch_row, row_chunks
from attnbench.kernels.jit import jit

_ENTRIES_AHEAD = 32
_KEYS_AHEAD = 4
_PLAN_AHEAD = 256  # entries


def key_variant(variant: Variant) -> Variant:
    """The terms are in dS and P already. It only matters whether one of them may drop an entry."""
    return Variant(variant.dtype, variant.cpu, edge_bias=variant.weighs_dropped_keys, d=variant.d, dv=variant.dv)


def key_fields(items: Items, parts: int) -> dict[str, Any]:
    """The transposed mask, cut into `parts` jobs. `keys_job` explains the arrays."""
    keys, n = items.starts, items.mask.shape[1]
    offsets = np.append(0, np.cumsum(np.bincount(keys, minlength=n)))
    sources = np.zeros((len(keys) + _ENTRIES_AHEAD, 2), np.int32)
    _list_by_key(items.offsets, keys, offsets[:-1].copy(), sources)
    spent = offsets * items.key_cost + np.arange(n + 1) * items.item_cost
    bounds = np.searchsorted(spent, np.linspace(0, spent[-1], parts + 1))
    return {"entry_count": len(keys), "key_offsets": offsets, "key_sources": sources, "key_bounds": bounds}


@jit
def _list_by_key(
    offsets: NDArray[np.int64], keys: NDArray[np.int32], places: NDArray[np.int64], sources: NDArray[np.int32]
) -> None:
    for row in range(len(offsets) - 1):
        for entry in range(offsets[row], offsets[row + 1]):
            place = places[keys[entry]]
            sources[place, 0], sources[place, 1] = row, entry
            places[keys[entry]] = place + 1


class _Vector(NamedTuple):
    """Some channels of dK, summed from Q by dS, or of dV, summed from the gradient by P."""

    which: int  # 0 for dK and 1 for dV
    part: Part


class _Keys:
    """Writes the code of a job."""

    def __init__(self, variant: Variant, args: Fields, unit: Value) -> None:
        self.variant, self.args, self.unit = variant, args, unit
        self.item, self.kv_head = (Pointer(args.units, I64)[2 * unit + i] for i in (0, 1))
        self.channels = variant.d or args.d, variant.dv or args.dv

    def run(self, first_key: Value, end_key: Value, scratch: Value) -> None:
        variant, args, offsets = self.variant, self.args, Pointer(self.args.key_offsets, I64)
        gradients = self._matrices(("grad_k", "grad_v"), self.kv_head)
        # Only one head's rows can be copied, so those of a group are read where they lie.
        end_list = select(args.group > 1, first_key, end_key)
        lists = RowLists(first_key, end_list, lambda j: (offsets[j], offsets[j + 1] - offsets[j]), args.key_sources, 2)
        first_head = cacheable(variant, self._matrices(("q", "grad"), self.kv_head * args.group), lists, scratch)
        for key in loop(first_key, end_key):
            first, end = offsets[key], Variable(offsets[key + 1])
            with when(args.padding > 0):
                end.value = select(Pointer(args.padding, I8)[self.item * args.n + key] > 0, first, end.value)
            for gradient in gradients:
                prefetch_row(gradient.address(key + _KEYS_AHEAD), gradient.channels * variant.stored_bytes)
            for vectors in self._walks():
                sums = [Variable(real_zeros(variant)) for _ in vectors]
                for member in loop(0, args.group):
                    self._add(first_head, member, first, end.value, vectors, sums)
                for (which, part), total in zip(vectors, sums, strict=True):
                    variant.store_reals(Pointer(gradients[which].address(key), variant.stored), part, total.value)

    def _matrices(self, names: tuple[str, str], head: Value) -> list[Matrix]:
        matrices = []
        for name, channels in zip(names, self.channels, strict=True):
            start, batch, heads, rows = (getattr(self.args, name + axis) for axis in ("", "_batch", "_head", "_row"))
            matrices.append(Matrix(start + self.item * batch + head * heads, rows, channels))
        return matrices

    def _walks(self) -> Iterator[list[_Vector]]:
        """What each walk over a key's entries sums. Where the head sizes are compiled in, dK and dV share walks."""
        width, most = self.variant.width, self.variant.cpu.registers // 2
        if self.variant.d:
            vectors = [_Vector(i, part) for i in (0, 1) for (part,) in row_chunks(self.channels[i], width)]
            yield from (vectors[first : first + most] for first in range(0, len(vectors), most))
            return
        for which, channels in enumerate(self.channels):
            for parts in row_chunks(channels, width, (8, 2, 1)):
                yield [_Vector(which, part) for part in parts]

    def _add(
        self,
        first_head: list[Matrix],
        member: Value,
        first: Value,
        end: Value,
        vectors: list[_Vector],
        sums: list[Variable],
    ) -> None:
        """One query head's part of a key's sums."""
        variant, args, sources = self.variant, self.args, Pointer(self.args.key_sources, I32)
        head_strides = zip(first_head, (args.q_head, args.grad_head), strict=True)
        matrices = [matrix._replace(start=matrix.start + member * stride) for matrix, stride in head_strides]
        pairs = Pointer(args.entries, variant.real) + (self.unit * args.group + member) * args.entry_count * 2

        def source(at: Value) -> tuple[list[Pointer], Pointer]:
            rows = [Pointer(matrix.address(sources[2 * at]), variant.stored) for matrix in matrices]
            return rows, pairs + 2 * sources[2 * at + 1].convert("zext", I64)

        for at in loop(first, end):
            sources.prefetch(2 * (at + _PLAN_AHEAD))  # the CPU's own prefetcher is crowded out by the kernel's
            rows, pair = source(at + _ENTRIES_AHEAD)
            pair.prefetch(0, level=1)
            for which, (channel, _) in vectors[:: CACHE_LINE // (variant.width * variant.stored_bytes)]:
                rows[which].prefetch(channel, level=1)
            rows, pair = source(at)
            for (which, part), total in zip(vectors, sums, strict=True):
                x = variant.load_reals(rows[which], part)
                total.value = fma(pair[which], finite(x) if variant.weighs_dropped_keys else x, total.value)


@step
def _run(variant: Variant, args: Fields, unit: Value, part: Value, scratch: Value) -> None:
    bounds = Pointer(args.key_bounds, I64)
    _Keys(variant, args, unit).run(bounds[part], bounds[part + 1], scratch)


def keys_job(variant: Any, address: int, job: int, scratch: int) -> None:
    """Part i of a unit is keys `key_bounds[i]:key_bounds[i + 1]`.

    `key_sources[key_offsets[j]:key_offsets[j + 1]]` has the row and the entry of each use of key j.
    """
    args = call_at(address)
    _run(variant, args, job // args.row_parts, job % args.row_parts, scratch)
