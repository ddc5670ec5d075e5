"""What is left to do for each call, which takes a few microseconds."""

import struct
from array import array
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from attnbench.kernels.cpu.arguments import ARGUMENTS, SPOILED, address_of, call_fields
from attnbench.kernels.cpu.direct.choice import Launch, choose_launch
from attnbench.kernels.cpu.direct.job import OF_CALL
from attnbench.kernels.cpu.direct.words import WORD
from attnbench.kernels.cpu.pool import run_jobs
from attnbench.kernels.cpu.terms import term_fields
from attnbench.kernels.protocol import Prepared
from attnbench.memory import aligned_empty
from attnbench.problem.tensors import Tensors

_pack_sizes = struct.Struct(f"{len(OF_CALL)}q").pack
_PARTIALS = (ARGUMENTS.names or ()).index("partials")

# The address, shape and strides of an array that keeps keys. Of its four axes, each is 1 or whole, and the last is
# whole and contiguous.
Keep = tuple[int, tuple[int, ...], tuple[int, ...]]


class _TermSizes(NamedTuple):
    """What `term_fields` reads of a Problem."""

    heads: int
    m: int
    n: int
    key_padding: NDArray[np.bool_] | None
    softcap: float | None
    edge_bias: None = None


def find_launch(
    dtype: str,
    terms: tuple[tuple[str, int], ...],
    q_shape: tuple[int, ...],
    v_shape: tuple[int, ...],
    low: int,
    high: int,
    keep: Keep | None,
    threads: int,
) -> tuple[Launch | None, bytes]:
    """A launch in which row i attends to those of the keys `i + low <= key < i + high` in `keep`.

    It comes with the part of the block of arguments that follows `call_fields`.
    """
    _, kv_heads, n, dv = v_shape
    row_keys = high - low if (slides := high - low < n) else n
    row_keys |= (1 << row_keys.bit_length() >> 3) - 1 if row_keys > 8 else 0  # rounded up to three significant bits
    if keep is None:
        size = items = heads = 0
        sizes = _pack_sizes(q_shape[2], n, low, high, 0, 0, 0, 0)
    else:
        address, (items, heads, rows, _), (by_item, by_head, by_row, size) = keep
        strides = by_item if items > 1 else 0, by_head if heads > 1 else 0, by_row if rows > 1 else 0
        sizes = _pack_sizes(q_shape[2], n, low, high, address, *strides)
    form = dtype, terms, q_shape, kv_heads, dv, row_keys, slides, size, items, heads, threads
    launch = choose_launch(form, False)
    return launch, launch.plan_fields + sizes + launch.fields if launch else b""


def run_launch(launch: Launch, fields: bytes) -> None:
    block = array("q", fields)
    if launch.merge:
        partials = aligned_empty((launch.partial_bytes,), np.uint8)
        block[_PARTIALS] = address_of(partials)
    run_jobs(launch.function, block.buffer_info()[0], launch.jobs, launch.threads, launch.scratch_size)
    if block[SPOILED] and not launch.careful:
        careful: Any = choose_launch(launch.form, True)
        run_launch(careful, fields[: -len(launch.fields)] + careful.fields)
    elif launch.merge:
        function, plan, jobs = launch.merge
        block = array("q", fields[: ARGUMENTS.itemsize - len(plan)] + plan)
        block[_PARTIALS] = address_of(partials)
        run_jobs(function, block.buffer_info()[0], jobs, 1, 0)


def bind_directly(
    tensors: Tensors,
    dtype: str,
    low: int,
    high: int,
    keep: NDArray[np.bool_] | None,
    padding: NDArray[np.bool_] | None,
    softcap: float | None,
    scale: float,
    threads: int,
) -> Prepared | None:
    """None if a plan made beforehand would be worth its cost."""
    terms: tuple[tuple[str, int], ...] = ()
    if softcap or not (tensors.bias is tensors.slopes is tensors.sinks is tensors.lse is None):
        given = {"alibi": tensors.slopes, "softcap": softcap, "sinks": tensors.sinks, "lse": tensors.lse}
        terms = (("bias", 0 if tensors.bias is None else tensors.bias.itemsize),)
        terms += tuple((name, True) for name, x in given.items() if x is not None)
    q_shape, v_shape = tensors.q.shape, tensors.v.shape
    if terms and keep is None and padding is None and _may_mask(tensors.bias, dtype):
        keep = tensors.bias
    keeps = None if keep is None else (address_of(keep), keep.shape, (*keep.strides[:3], keep.itemsize))
    launch, rest = find_launch(dtype, terms, q_shape, v_shape, low, high, keeps, threads)
    if launch is None:
        return None
    record, record_address = None, 0
    if terms:
        problem: Any = _TermSizes(q_shape[1], q_shape[2], v_shape[2], padding, softcap)
        record = array("q", term_fields(problem, tensors, launch.fold))
        record_address = record.buffer_info()[0]
    fields = call_fields(tensors, address_of(padding), 0, record_address, scale) + rest

    def call(_keep_alive: Any = (tensors, keep, padding, record)) -> None:
        run_launch(launch, fields)

    return Prepared(call)


def _may_mask(bias: Any, dtype: str) -> bool:
    """Whether to look for entries that a bias drops, as models put their masks in it. fp16's minimum is too high."""
    return bias is not None and bias.shape[3] >= WORD and bias.itemsize in ((4,) if dtype == "fp16" else (2, 4))
