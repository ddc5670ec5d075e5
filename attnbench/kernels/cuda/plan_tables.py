"""What both GPU plans are built from: the keys that padding keeps, tables laid end to end, and lists of cut rows."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray

from attnbench.errors import TooLargeError
from attnbench.kernels.cuda.runtime import Gpu
from attnbench.problem.problem import HeadGroup, Problem
from attnbench.stages import stage

T = TypeVar("T")
_LONGEST_TABLE = 2**31 - 2**16  # int32 places, with room for reading ahead
CUT = np.dtype(
    [("batch", "i4"), ("head", "i4"), ("row", "i4"), ("pieces", "i4"), ("first_slot", "i8"), ("slot_step", "i8")]
)


class KeptKeys(NamedTuple):
    """Plans count keys without the padded ones, so a range of keys stays a range, and padding costs no arithmetic."""

    keys: NDArray[np.int32]
    before: NDArray[np.int32]  # how many are kept before each key, and before n


def kept_keys(group: HeadGroup) -> KeptKeys:
    keep = np.ones(group.mask.shape[1], bool) if group.padded is None else ~group.padded
    before = np.zeros(len(keep) + 1, np.int32)
    np.cumsum(keep, out=before[1:])
    return KeptKeys(np.flatnonzero(keep).astype(np.int32), before)


def transposed(problem: Problem) -> Problem:
    """What the backward pass by keys plans for. Its kernels skip the padded keys themselves."""
    masks = tuple(mask.T for mask in problem.masks)
    return replace(problem, masks=masks, key_padding=None, bias=None, edge_bias=None, term_gradients=())


class Table:
    """Arrays laid end to end, for a kernel that finds them by int32 places."""

    def __init__(self) -> None:
        self._parts: list[NDArray[Any]] = []
        self.length = 0

    def add(self, part: NDArray[Any]) -> int:
        """Append `part`, and return where it starts."""
        start = self.length
        require_places(start + len(part))
        self._parts.append(part)
        self.length += len(part)
        return start

    def upload(self, gpu: Gpu) -> Any:
        return gpu.upload(np.concatenate(self._parts) if len(self._parts) > 1 else self._parts[0], "the plan")


def require_places(count: int) -> None:
    if count > _LONGEST_TABLE:
        raise TooLargeError(f"the plan needs a list of {count:,} entries, and the most is {_LONGEST_TABLE:,}")


def cached_plan(gpu: Gpu, problem: Problem, settings: Hashable, build: Callable[[], T]) -> T:
    """A plan on the device. It is kept with the first mask, and depends on neither the type nor the head size."""
    first, *others = problem.masks
    padding = None if problem.key_padding is None else np.packbits(problem.key_padding).tobytes()
    digests = tuple(mask.digest for mask in others)
    with stage("plan"):
        return first.cached_plan(
            (gpu, settings, problem.batch, problem.heads, problem.item_masks, digests, padding), build
        )


def list_cuts(batch: Any, head: Any, row: Any, pieces: Any, first_slot: Any, slot_step: int) -> NDArray[np.void]:
    """An array of CUT from fields that broadcast. Those with a negative row are left out."""
    fields: Sequence[NDArray[Any]] = np.broadcast_arrays(batch, head, row, pieces, first_slot, slot_step)
    real = fields[2] >= 0
    cuts = np.empty(np.count_nonzero(real), CUT)
    for name, values in zip(CUT.names or (), fields, strict=True):
        cuts[name] = values[real]
    return cuts
