"""What every pattern is built from: its size, its formula, and runs given row by row."""

from bisect import bisect_left
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from attnbench.errors import InputError
from attnbench.masks.cells import lookup_rule
from attnbench.masks.mask import Mask, Rule
from attnbench.memory import require_memory


class Frame(NamedTuple):
    """m queries and n keys. Query i stands at position `i + n - m`, so the last query is level with the last key."""

    m: int
    n: int

    def positions(self) -> NDArray[np.int64]:
        return np.arange(self.n - self.m, self.n)

    def rule(self, formula: Callable[..., Any], *arguments: Any) -> Rule:
        """The rule `formula(position, key, *arguments)`. It gets a Mask among them as a function."""
        return partial(_bind, formula, self.n - self.m, arguments)

    def from_runs(self, runs_per_row: int, runs: Callable[[NDArray[np.int64]], tuple[Any, Any]]) -> Mask:
        """`runs` turns a column of positions into their runs' starts and stops, at most `runs_per_row` to a line."""
        self.require_runs(self.m * runs_per_row)

        def build(first: int, end: int) -> Mask:
            rows = np.arange(end - first)[:, None]
            return Mask.from_runs((end - first, self.n), rows, *runs(rows + first + self.n - self.m))

        return Mask.from_row_blocks(self, self.m * runs_per_row, build)

    def require_runs(self, runs: int) -> None:
        require_memory(16 * runs, f"a mask with {runs:,} runs of keys")

    def require_positions(self) -> None:
        """For patterns in which a position before the first key has no meaning."""
        if self.m > self.n:
            raise InputError(f"m ({self.m}) cannot be more than n ({self.n})")

    def nearest(self, sparsity: float, build: Callable[[int], Mask]) -> Mask:
        """Of `build(0)`, `build(1)`, ..., which never shrink, the one nearest to this sparsity that is not empty."""
        wanted = (1 - sparsity) * self.m * self.n
        size = bisect_left(range(max(self)), wanted, key=lambda size: build(size).nnz)
        return min(build(size), build(max(size - 1, 0)), key=lambda mask: (not mask.nnz, abs(mask.nnz - wanted)))


def one_of(required: bool = True, **choices: Any) -> None:
    """Refuse keys that say the same thing in two ways."""
    given = [f"{key}=" for key, value in choices.items() if value is not None]
    if len(given) > 1:
        raise InputError(f"{' and '.join(given)} cannot be given together")
    if required and not given:
        raise InputError(f"give one of {', '.join(f'{key}=' for key in choices)}")


def _bind(
    formula: Callable[..., Any], shift: int, arguments: tuple[Any, ...], convert: Callable[[NDArray[Any]], Any]
) -> Callable[[Any, Any], Any]:
    values = tuple(
        lookup_rule(x, convert) if isinstance(x, Mask) else convert(x) if isinstance(x, np.ndarray) else x
        for x in arguments
    )
    return lambda query, key: formula(query + shift, key, *values)
