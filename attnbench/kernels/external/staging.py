"""The tensors as C and CUDA kernels are promised them. The copies that this takes are part of the timed call."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from operator import setitem
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from attnbench.problem.problem import Problem
from attnbench.problem.tensors import Tensors

Step = Callable[[], object]
# attnbench_extras.h is the other side of this.
_EXTRAS = np.dtype(
    [
        ("softcap", np.float64),
        *((name, np.int64) for name in ("bias", "bias_row_stride", "bias_key_stride", "bias_itemsize", "edge_bias")),
        *((name, np.int64) for name in ("slope", "sink", "lse", "grad", "grad_q", "grad_k", "grad_v")),
    ]
)


class Staging:
    def __init__(
        self,
        problem: Problem,
        given: Tensors,
        is_as_promised: Callable[[Any], bool],
        allocate: Callable[[tuple[int, ...], np.dtype[Any]], Any],
        address: Callable[[Any], int],
    ) -> None:
        """`allocate` gives an array that is as promised, with all bits set: NaN, so that an unwritten output shows."""
        self._problem, self._given, self._allocate, self._address = problem, given, allocate, address
        self._before: list[Step] = []
        self._after: list[Step] = []
        self.tensors = replace(given)
        self.copied: list[str] = []
        self.may_allocate = False  # in the call
        output = "grad_q" if problem.backward else "out"
        for name in ("q", "k", "v", "out", *(("grad", "grad_q") if problem.backward else ())):
            if not is_as_promised(array := getattr(given, name)):
                copy = self._replace(name, array.shape, array.dtype)
                if name == output:
                    self._after.append(partial(setitem, array, Ellipsis, copy))
                else:
                    self._before.append(partial(setitem, copy, Ellipsis, array))
        for name in ("grad_k", "grad_v") if problem.backward else ():
            array = by_head = getattr(given, name)
            if problem.group > 1 or array.dtype != problem.dtype.summed or not is_as_promised(array):
                by_head = self._replace(name, (problem.batch, problem.heads, *array.shape[2:]), problem.dtype.summed)
                self._after.append(partial(_sum_groups, by_head, array))
                self.may_allocate = True
            self._before.append(partial(by_head.fill, 0))

    def _replace(self, name: str, shape: tuple[int, ...], dtype: np.dtype[Any]) -> Any:
        setattr(self.tensors, name, copy := self._allocate(shape, dtype))
        self.copied.append(name)
        return copy

    def edge_bias(self, entries: Any) -> Any:
        """These entries of the edge bias, or all of it for None."""
        whole = self._given.edge_bias
        if entries is None:
            return whole
        if not len(entries):
            return whole  # none will be read
        kept = self._allocate((1, len(whole), 1, len(entries)), whole.dtype)[0, :, 0]
        self._before.append(lambda: setitem(kept, Ellipsis, whole.take(entries, axis=1)))
        self.may_allocate = True
        return kept

    def addresses(self, array: Any, items: ArrayLike, heads: ArrayLike, head_axis: int = 1) -> NDArray[np.int64]:
        """Where each of these heads starts in each of these items. A term that all items share has its heads first."""
        strides = [stride if size > 1 else 0 for stride, size in zip(array.strides, array.shape, strict=True)]
        item_stride = strides[0] if head_axis else 0
        offsets = np.add.outer(np.multiply(items, item_stride), np.multiply(heads, strides[head_axis]))
        return self._address(array) + offsets.ravel()

    def extras(self, items: ArrayLike, heads: ArrayLike, edge_bias: Any) -> NDArray[Any]:
        """An attnbench_extras for each of these heads in each of these items."""
        tensors, table = self.tensors, np.zeros(np.size(items) * np.size(heads), _EXTRAS)
        table["softcap"] = self._problem.softcap or 0
        for name in ("bias", "lse", "grad", "grad_q", "grad_k", "grad_v"):
            if (array := getattr(tensors, name)) is not None:
                table[name] = self.addresses(array, items, heads)
        for name, array in (("edge_bias", edge_bias), ("slope", tensors.slopes), ("sink", tensors.sinks)):
            if array is not None:
                table[name] = self.addresses(array, items, heads, head_axis=0)
        if (bias := tensors.bias) is not None:
            table["bias_itemsize"] = bias.itemsize
            for name, axis in (("bias_row_stride", 2), ("bias_key_stride", 3)):
                table[name] = bias.strides[axis] // bias.itemsize if bias.shape[axis] > 1 else 0
        return table

    def around(self, steps: Sequence[Step]) -> Callable[[], Any]:
        """The whole call. It keeps every array alive whose address was handed out."""

        def call() -> Any:
            for step in (*self._before, *steps, *self._after):
                step()
            return None if self._problem.backward else self._given.out

        return call


def _sum_groups(by_head: Any, total: Any) -> None:
    if by_head.shape != total.shape:
        by_head = by_head.reshape(*total.shape[:2], -1, *total.shape[2:]).sum(axis=2)
    total[...] = by_head
