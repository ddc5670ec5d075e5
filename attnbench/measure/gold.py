"""Plain float64 attention in bounded memory, on NumPy or CuPy. It shares no code with any plan or kernel."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from attnbench.devices.device import Device
from attnbench.measure.blocks import Band, Singles, cut_into_blocks
from attnbench.measure.progress import announce
from attnbench.measure.spread import spread
from attnbench.problem.dtypes import BF16
from attnbench.problem.inputs import Inputs, bits
from attnbench.problem.problem import Problem
from attnbench.problem.usage import row_lengths

ROOM = {"cpu": 1 << 18, "gpu": 1 << 24}  # elements of one working array: within a CPU's cache, or few GPU launches
_INT8_TILE, _INT8_LEVELS = 128, 255
_LOWEST = float(np.finfo(np.float64).min)


class Gold(NamedTuple):
    """Host arrays indexed (batch, head, checked row)."""

    rows: NDArray[Any] | None  # the checked rows; None for all
    out: NDArray[np.float64]  # with channels as a last axis
    spread: NDArray[np.float64]  # sqrt(sum_j p_j^2 |v_j|^2): the size of the output when its terms do not line up
    lengths: NDArray[np.int64]  # keys in the row
    top_score: float  # the largest size of any row's highest score
    score_bound: float  # |scale| max|q| max|k|, which no partial sum of a score passes
    rounded_weight: float  # int8: the most weight that a row gains or loses in one tile of 8-bit probabilities


def widened(array: Any, scale: float = 1.0) -> Any:
    """A new float64 array of the values that a stored array stands for."""
    if array.dtype == BF16.stored:
        array = (bits(array).astype(np.uint32) << 16).view(np.float32)
    wide = array.astype(np.float64)
    if scale != 1:
        wide *= scale
    return wide


def compute_gold(problem: Problem, inputs: Inputs, device: Device, rows: NDArray[Any] | None = None) -> Gold:
    """The exact output for these inputs, of all rows or of some."""
    shape = (problem.batch, problem.heads, problem.m if rows is None else len(rows))
    device.require_memory(2 * sum(x.nbytes for x in inputs.arrays) + 64 * ROOM[device.backend], "gold")
    solver, room = _Solver(problem, inputs, device, rows), ROOM[device.backend]
    out, spreads, lengths = np.zeros((*shape, problem.dv)), np.zeros(shape), np.empty(shape, np.int64)
    channels = max(problem.d, problem.dv)

    def jobs() -> Iterator[tuple[Band | Singles, NDArray[Any], NDArray[Any]]]:
        for whole, heads in problem.heads_by_mask.items():
            mask = whole if rows is None else whole.take_rows(rows)
            lengths[:, heads] = row_lengths(problem, mask)[:, None]
            items, item_heads = np.repeat(np.arange(problem.batch), len(heads)), np.tile(heads, problem.batch)
            for block in cut_into_blocks(mask, channels, room):
                groups, height = block.rows.shape
                step = max(1, room // (groups * max(height * block.width, max(height, block.width) * channels)))
                for first in range(0, len(items), step):
                    yield block, items[first : first + step], item_heads[first : first + step]

    def solve(job: tuple[Band | Singles, NDArray[Any], NDArray[Any]]) -> tuple[int, NDArray[np.float64]]:
        block, items, heads = job
        place = items[:, None, None], heads[:, None, None], block.rows
        out[place], spreads[place], extremes = solver.solve(block, items, heads)
        return len(items) * block.rows.size, extremes

    extremes, done = np.zeros(4), 0
    large = problem.pairs * shape[2] / problem.m * channels > 16 * room
    for count, found in spread(solve, jobs(), parallel=large and device.backend == "cpu"):
        extremes, done = np.maximum(extremes, found), done + count
        announce(f"computing gold, {done / spreads.size:.0%}")
    top_score, rounded_weight, query_squares, key_squares = extremes.tolist()
    return Gold(rows, out, spreads, lengths, top_score, (query_squares * key_squares) ** 0.5, rounded_weight)


class _Solver:
    def __init__(self, problem: Problem, inputs: Inputs, device: Device, rows: NDArray[Any] | None) -> None:
        self.problem, self.scales, self.device, self.rows = problem, inputs.scales, device, rows
        self.quantised, self.stored = inputs.q.dtype == np.int8, [x.dtype for x in inputs.arrays]
        self.tables = [device.upload(bits(x).reshape(-1, x.shape[3])) for x in inputs.arrays]
        if device.backend == "cpu" and rows is None and inputs.k.dtype == np.float16:
            # NumPy widens float16 slowly, and a key is fetched many times.
            self.tables[1:] = [table.view(np.float16).astype(np.float32) for table in self.tables[1:]]
            self.stored[1:] = [np.dtype(np.float32)] * 2

    def _fetch(self, tensor: int, places: NDArray[Any], scale: float) -> Any:
        return widened(self.tables[tensor].take(self.device.upload(places), axis=0).view(self.stored[tensor]), scale)

    def solve(self, block: Band | Singles, items: NDArray[Any], heads: NDArray[Any]) -> tuple[Any, Any, Any]:
        """Output, spread and extremes. The axes of a working array are (head, group, row, key or channel)."""
        problem, xp, upload = self.problem, self.device.xp, self.device.upload
        rows = block.rows if self.rows is None else self.rows[block.rows]
        first_query = ((items * problem.heads + heads) * problem.m)[:, None, None]
        first_key = ((items * problem.kv_heads + heads // problem.group) * problem.n)[:, None, None]
        q = self._fetch(0, first_query + rows, self.scales.q * self.scales.k * problem.scale)
        top = xp.full((*q.shape[:3], 1), _LOWEST)
        total, squares, rounded = (xp.zeros_like(top) for _ in range(3))
        out, key_squares = xp.zeros((*q.shape[:3], problem.dv)), xp.zeros(())
        for keys, dropped in block.chunks():
            k, v = self._fetch(1, first_key + keys, 1.0), self._fetch(2, first_key + keys, 1.0)
            hidden = None if dropped is None else upload(dropped)
            if problem.key_padding is not None:
                padded = upload(np.ascontiguousarray(problem.key_padding[items[:, None, None], keys]))
                k[padded] = v[padded] = 0  # they may hold NaN
                hidden = padded[:, :, None] if hidden is None else hidden | padded[:, :, None]
            scores = q @ k.swapaxes(2, 3)
            if hidden is not None:
                scores += xp.where(hidden, -np.inf, 0.0)
            highest = scores.max(axis=3, keepdims=True)
            new_top = xp.maximum(top, highest)
            fade, top = xp.exp(top - new_top), new_top
            scores -= top
            weights = xp.exp(scores, out=scores)
            total = total * fade + weights.sum(axis=3, keepdims=True)
            out = out * fade + weights @ v
            if self.quantised:
                rounded = xp.maximum(rounded * fade, _rounded_weight(xp, weights, xp.exp(highest - top)))
            weights *= weights
            squares = squares * fade**2 + weights @ square_norms(xp, v)[..., None]
            key_squares = xp.maximum(key_squares, square_norms(xp, k).max())
        share = xp.where(total > 0, 1 / xp.maximum(total, 1), 0)  # the highest score alone weighs 1
        extremes = [(abs(top) * (total > 0)).max(), (rounded * share).max(), square_norms(xp, q).max(), key_squares]
        share *= self.scales.v
        found = out * share, (xp.sqrt(squares) * share)[..., 0], xp.stack(extremes)
        return tuple(map(self.device.download, found))  # type: ignore[return-value]


def square_norms(xp: Any, x: Any) -> Any:
    return np.vecdot(x, x) if xp is np else (x * x).sum(axis=-1)


def _rounded_weight(xp: Any, weights: Any, heaviest: Any) -> Any:
    """What a tile of these keys gains or loses, on average, when weights are rounded against the heaviest."""
    step = xp.maximum(heaviest, 1e-300) / _INT8_LEVELS
    steps = weights / step
    change = xp.rint(steps, out=steps).sum(axis=3, keepdims=True) * step - weights.sum(axis=3, keepdims=True)
    return abs(change) * _INT8_TILE / xp.maximum((weights > 0).sum(axis=3, keepdims=True), _INT8_TILE)
