"""What both GPU plans are built from: the distinct pairs of mask and padding, and one table of keys for all."""

from collections.abc import Callable, Hashable
from typing import Any, NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray

from attnbench.errors import TooLargeError
from attnbench.kernels.cuda.runtime import Gpu
from attnbench.masks.mask import Mask
from attnbench.problem.problem import Problem
from attnbench.stages import stage

T = TypeVar("T")
_PLANS_KEPT = 8  # for each mask; a caller whose padding is new at every step must not fill the GPU with old plans
_LONGEST_TABLE = 2**31 - 2**16  # int32 places, with room for reading ahead


class Share(NamedTuple):
    """These heads of these batch items have one mask and one padding.

    Plans count keys without the padded ones, so a range of keys stays a range, and padding costs no arithmetic.
    """

    mask: Mask
    items: list[int]
    heads: list[int]
    kept: NDArray[np.int32]  # the keys that are not padded
    kept_before: NDArray[np.int32]  # for each key, and for n


def find_shares(problem: Problem) -> list[Share]:
    paddings = np.zeros((1, problem.n), bool) if problem.key_padding is None else problem.key_padding
    items_by_padding: dict[bytes, list[int]] = {}
    for item, padded in enumerate(paddings):
        items_by_padding.setdefault(padded.tobytes(), []).append(item)
    shares = []
    for items in items_by_padding.values():
        keep = ~paddings[items[0]]
        kept, before = np.flatnonzero(keep).astype(np.int32), np.zeros(problem.n + 1, np.int32)
        np.cumsum(keep, out=before[1:])
        sharing = items if len(items_by_padding) > 1 else list(range(problem.batch))
        shares += [Share(mask, sharing, heads, kept, before) for mask, heads in problem.heads_by_mask.items()]
    return shares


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
    key = gpu, settings, problem.batch, problem.heads, tuple(mask.digest for mask in others), padding
    plans: dict[Hashable, Any] = first.cached("GPU plans", dict)
    if (plan := plans.pop(key, None)) is None:
        if len(plans) >= _PLANS_KEPT:
            del plans[next(iter(plans))]  # the one that was used longest ago
        with stage("plan"):
            plan = build()
    plans[key] = plan
    return plan
