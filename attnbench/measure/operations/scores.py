"""Gold's scores: plain float64, a block at a time in bounded memory, on NumPy or CuPy."""

from collections.abc import Callable, Iterator
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from attnbench.devices.device import Device
from attnbench.measure.operations.blocks import Band, Singles, cut_into_blocks
from attnbench.measure.parallel import parallel_map
from attnbench.measure.progress import announce
from attnbench.problem.dtypes import BF16
from attnbench.problem.inputs import Inputs, bits
from attnbench.problem.problem import Problem

ROOM = {"cpu": 1 << 18, "gpu": 1 << 24}  # elements of one working array: within a CPU's cache, or few GPU launches


def widened(array: Any, scale: float = 1.0) -> Any:
    """A new float64 array of the values that a stored array stands for."""
    if array.dtype == BF16.stored:
        array = (bits(array).astype(np.uint32) << 16).view(np.float32)
    wide = array.astype(np.float64)
    if scale != 1:
        wide *= scale
    return wide


def square_norms(xp: Any, x: Any) -> Any:
    return np.vecdot(x, x) if xp is np else (x * x).sum(axis=-1)


class Job(NamedTuple):
    """A block of rows in some heads. The axes of its working arrays are (head, group, row, key or channel)."""

    block: Band | Singles
    items: NDArray[Any]  # (head, 1, 1)
    heads: NDArray[Any]  # (head, 1, 1)
    rows: NDArray[Any]  # (group, row): the block's rows as the problem numbers them


class Chunk(NamedTuple):
    """A job's rows against some of their keys."""

    key_places: NDArray[Any]  # (head, group, key): rows of K and V, counted over all heads
    k: Any
    v: Any
    scores: Any  # with every term; minus infinity where a pair is dropped
    cap_slope: Any  # the derivative of soft-capping, or None
    term_places: dict[str, NDArray[Any]]  # for each pair, its flat place in the bias and in the edge bias


class Scorer:
    def __init__(self, problem: Problem, inputs: Inputs, device: Device, rows: NDArray[Any] | None) -> None:
        device.require_memory(2 * sum(x.nbytes for x in inputs.arrays.values()) + 64 * ROOM[device.backend], "gold")
        self.problem, self.inputs, self.device, self.rows = problem, inputs, device, rows
        self._tables: dict[str, tuple[Any, np.dtype[Any]]] = {}
        for name in inputs.arrays.keys() & {"q", "k", "v", "grad"}:
            array = inputs.arrays[name]
            if name in ("k", "v") and device.backend == "cpu" and rows is None and array.dtype == np.float16:
                array = array.astype(np.float32)  # NumPy widens float16 slowly, and a key is fetched many times
            self._tables[name] = device.upload(bits(array).reshape(-1, array.shape[3])), array.dtype

    def for_each_job(self, solve: Callable[[Job], None]) -> None:
        """The jobs hold each row with a key once, and may run on several threads."""
        problem, room, channels = self.problem, ROOM[self.device.backend], max(self.problem.d, self.problem.dv)
        height = problem.m if self.rows is None else len(self.rows)

        def jobs() -> Iterator[Job]:
            for whole, group_items, group_heads, _ in problem.mask_groups:
                items, heads = (x.reshape(-1, 1, 1) for x in np.meshgrid(group_items, group_heads, indexing="ij"))
                for block in cut_into_blocks(
                    whole if self.rows is None else whole.take_rows(self.rows), channels, room
                ):
                    groups, tall = block.rows.shape
                    step = max(1, room // (groups * max(tall * block.width, max(tall, block.width) * channels)))
                    rows = block.rows if self.rows is None else self.rows[block.rows]
                    for first in range(0, len(items), step):
                        yield Job(block, items[first : first + step], heads[first : first + step], rows)

        def count_solved(job: Job) -> int:
            solve(job)
            return len(job.items) * job.rows.size

        done, large = 0, problem.pairs * height / problem.m * channels > 16 * room
        for count in parallel_map(count_solved, jobs(), parallel=large and self.device.backend == "cpu"):
            done += count
            announce(f"computing gold, {done / (problem.batch * problem.heads * height):.0%}")

    def query_rows(self, name: str, job: Job, scale: float = 1.0) -> Any:
        """The job's rows of Q, or of the output's gradient."""
        return self._fetch(name, (job.items * self.problem.heads + job.heads) * self.problem.m + job.rows, scale)

    def _fetch(self, name: str, places: NDArray[Any], scale: float = 1.0) -> Any:
        table, dtype = self._tables[name]
        return widened(table.take(self.device.upload(places), axis=0).view(dtype), scale)

    def chunks(self, job: Job, scaled_q: Any) -> Iterator[Chunk]:
        problem, arrays, xp, upload = self.problem, self.inputs.arrays, self.device.xp, self.device.upload
        first_key = (job.items * problem.kv_heads + job.heads // problem.group) * problem.n
        for keys, dropped in job.block.chunks():
            k, v = self._fetch("k", first_key + keys), self._fetch("v", first_key + keys)
            hidden = None if dropped is None else upload(dropped)
            if problem.key_padding is not None:
                padded = upload(np.ascontiguousarray(problem.key_padding[job.items, keys]))
                k[padded] = v[padded] = 0  # they may hold NaN
                hidden = padded[:, :, None] if hidden is None else hidden | padded[:, :, None]
            scores, cap_slope = scaled_q @ k.swapaxes(2, 3), None
            if problem.softcap:
                capped = xp.tanh(scores / problem.softcap)
                scores, cap_slope = problem.softcap * capped, 1 - capped**2
            term_places = self._term_places(job, keys)
            for name, places in term_places.items():
                scores += upload(np.ascontiguousarray(widened(arrays[name].reshape(-1)[places])))
            if problem.alibi:
                distances = abs(keys[:, None] - (job.rows[..., None] + problem.n - problem.m))
                scores -= upload(np.ascontiguousarray(widened(arrays["slopes"])[job.heads[..., None]] * distances))
            if hidden is not None:
                scores += xp.where(hidden, -np.inf, 0.0)
            yield Chunk(first_key + keys, k, v, scores, cap_slope, term_places)

    def _term_places(self, job: Job, keys: NDArray[Any]) -> dict[str, NDArray[Any]]:
        problem, places = self.problem, {}
        item, head, row, key = job.items[..., None], job.heads[..., None], job.rows[..., None], keys[:, None]
        if problem.bias:  # an index wraps to 0 along an axis that is broadcast
            places["bias"] = np.ravel_multi_index((item, head, row, key), problem.bias.shape, mode="wrap")
        if problem.edge_bias:
            (heads, entries), offsets = problem.edge_bias.shape, problem.edge_bias.offsets
            ranks = self._entries_before(row, key) - self._entries_before(row, 0)
            places["edge_bias"] = head % heads * entries + (offsets[row] + ranks).clip(max=entries - 1)
        return places

    def _entries_before(self, row: Any, key: Any) -> NDArray[np.int64]:
        """How many of the mask's entries come before these places, with its rows laid end to end."""
        starts, lengths, before = self._runs
        place = row.astype(np.int64) * self.problem.n + key
        run = (np.searchsorted(starts, place, side="right") - 1).clip(0)
        return before[run] + (place - starts[run]).clip(0, lengths[run])

    @cached_property
    def _runs(self) -> tuple[NDArray[np.int64], ...]:
        mask = self.problem.masks[0]
        lengths = (mask.stops - mask.starts).astype(np.int64)
        return mask.run_rows() * self.problem.n + mask.starts, lengths, np.cumsum(lengths) - lengths
