"""The threads that run compiled jobs.

Numba's own threading layers do not suit a library: OpenMP kills a forked child and is absent on macOS, and the work
queue aborts when two Python threads use it. These are Python threads that take jobs from a shared counter without the
GIL, so a slow or late thread delays nobody.

Inside a PyTorch model, though, OpenMP's idle threads are spinning on the cores already. There the jobs go to them.
"""

import atexit
import mmap
import os
import threading
from contextlib import suppress
from contextvars import ContextVar
from functools import cache, partial
from time import CLOCK_MONOTONIC
from typing import Any, NamedTuple

import numba
import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic
from numpy.typing import NDArray

from attnbench.affinity import allowed_cpus
from attnbench.kernels.cpu.simd import I8, I32, I64
from attnbench.kernels.cpu.variant import pointer
from attnbench.kernels.jit import c_function, jit
from attnbench.memory import aligned_empty
from attnbench.spare_memory import release_with_spare_memory

# Places on the board. The two counters have cache lines of their own.
_LEFT, _DONE = 0, 16
_FUNCTION, _ARGUMENTS, _JOBS, _THREADS, _SCRATCH, _SCRATCH_SIZE, _DEADLINE, _JOINED = range(32, 40)
_BOARD_SIZE = 48
_IDLE_SPINS = 1500  # about half a millisecond: bridges calls in a loop, and is over before the next kernel is timed
_SPELL_NANOSECONDS = 300_000_000  # a long call returns to Python this often, which is when signals are handled
_PAGE = 4096
KEPT_BYTES = (8 << 20) + 32 * _PAGE  # before each thread's scratch; see `_Pool.run`
_KEPT_IN_SMALL_PAGES = 64 * _PAGE  # those nearest the scratch, which are used first

# The address of `GOMP_parallel` in an OpenMP runtime whose threads should take the jobs. Its default team must have
# as many threads as they ask for.
openmp_parallel: ContextVar[int] = ContextVar("openmp_parallel", default=0)

_yield_core = types.ExternalFunction("sched_yield", types.int32())


def _place(context: Any, builder: Any, signature: Any, values: Any) -> Any:
    return builder.gep(context.make_array(signature.args[0])(context, builder, values[0]).data, [values[1]])


@intrinsic
def _read(_: Any, board: Any, place: Any) -> Any:
    return types.int64(board, types.int64), lambda *a: a[1].load_atomic(_place(*a), "acquire", 8, typ=I64)


@intrinsic
def _add(_: Any, board: Any, place: Any, amount: Any) -> Any:
    signature = types.int64(board, types.int64, types.int64)
    return signature, lambda *a: a[1].atomic_rmw("add", _place(*a), a[3][2], "acq_rel")


@intrinsic
def _count_down(_: Any, board: Any, place: Any, seen: Any) -> Any:
    """Take one off a counter if it still is `seen`, and say whether it was."""

    def lower(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        place, less = _place(context, builder, signature, values), builder.sub(values[2], I64(1))
        return builder.extract_value(builder.cmpxchg(place, values[2], less, "acq_rel", "acquire"), 1)

    return types.boolean(board, types.int64, types.int64), lower


@intrinsic
def call_job(_: Any, function: Any, arguments: Any, index: Any, scratch: Any) -> Any:
    def lower(context: Any, builder: Any, _: Any, values: Any) -> Any:
        kind = ir.FunctionType(ir.VoidType(), [I8.as_pointer(), I64, I64, I64])
        builder.call(builder.inttoptr(values[0], kind.as_pointer()), [I8.as_pointer()(None), *values[1:]])
        return context.get_dummy_value()

    return types.none(*[types.int64] * 4), lower


@intrinsic
def _call_parallel(_: Any, parallel: Any, member: Any, board_address: Any) -> Any:
    """On the default team: asking for a smaller one would make GNU OpenMP end the other threads."""

    def lower(context: Any, builder: Any, _: Any, values: Any) -> Any:
        kind = ir.FunctionType(ir.VoidType(), [I64, I64, I32, I32])
        builder.call(builder.inttoptr(values[0], kind.as_pointer()), [*values[1:], I32(0), I32(0)])
        return context.get_dummy_value()

    return types.none(*[types.int64] * 3), lower


@intrinsic
def _take_all(_: Any, board: Any, place: Any) -> Any:
    """Set a counter to zero, and give what it was."""
    return types.int64(board, types.int64), lambda *a: a[1].atomic_rmw("xchg", _place(*a), I64(0), "acq_rel")


@intrinsic
def _nanoseconds(_: Any) -> Any:
    def lower(context: Any, builder: Any, *_: Any) -> Any:
        time = cgutils.alloca_once(builder, ir.LiteralStructType([I64, I64]))
        clock = cgutils.get_or_insert_function(builder.module, ir.FunctionType(I32, [I32, time.type]), "clock_gettime")
        builder.call(clock, [I32(CLOCK_MONOTONIC), time])
        seconds, nanoseconds = cgutils.unpack_tuple(builder, builder.load(time), 2)
        return builder.add(builder.mul(seconds, I64(10**9)), nanoseconds)

    return types.int64(), lower


@numba.njit(inline="always")
def _take_job(board: NDArray[np.int64], thread: int) -> bool:
    left = _read(board, _LEFT)
    if left == 0 or thread >= _read(board, _THREADS):
        _yield_core()
    elif _count_down(board, _LEFT, left):  # from here until _DONE counts this job, the board cannot change
        scratch = board[_SCRATCH] + thread * board[_SCRATCH_SIZE]
        call_job(board[_FUNCTION], board[_ARGUMENTS], board[_JOBS] - left, scratch)
        _add(board, _DONE, 1)
        return True
    return False


@jit
def _lead(
    board_address: int,
    scratch: int,
    scratch_size: int,
    function: int,
    arguments: int,
    jobs: int,
    left: int,
    team: int,
    parallel: int,
    member: int,
) -> int:
    """Post the last `left` jobs and work on them for one spell. Returns how many were not started.

    No job is running when this returns, so whatever Python then does, such as raise KeyboardInterrupt, is safe.
    """
    board = numba.carray(pointer(board_address, np.int64), _BOARD_SIZE)  # Numba is slow to take an array from Python
    board[_SCRATCH], board[_SCRATCH_SIZE], board[_THREADS] = scratch, KEPT_BYTES + scratch_size, team
    for thread in range(team):
        pointer(scratch + thread * board[_SCRATCH_SIZE], np.int64)[-1] = 0
    board[_FUNCTION], board[_ARGUMENTS], board[_JOBS], board[_DONE] = function, arguments, jobs, 0
    board[_DEADLINE], board[_JOINED] = _nanoseconds() + _SPELL_NANOSECONDS, 0
    _add(board, _LEFT, left)
    if parallel:
        _call_parallel(parallel, member, board_address)
        return _take_all(board, _LEFT)
    withdrawn = 0
    while _read(board, _DONE) < left - withdrawn:
        if _take_job(board, 0) and _nanoseconds() > board[_DEADLINE]:
            withdrawn += _take_all(board, _LEFT)
    return withdrawn


def _team_member(board_pointer: Any) -> None:
    """What each of OpenMP's threads does."""
    board = numba.carray(board_pointer, _BOARD_SIZE)
    thread = _add(board, _JOINED, 1)
    while thread < board[_THREADS] and _read(board, _LEFT):
        if _take_job(board, thread) and _nanoseconds() > board[_DEADLINE]:
            return


@cache
def _compiled_team_member() -> Any:
    return c_function(_team_member, types.void(types.CPointer(types.int64)))


@jit
def _help(board: NDArray[np.int64], thread: int) -> None:
    """Returns after a while with nothing to do."""
    idle = 0
    while idle < _IDLE_SPINS:
        idle = 0 if _take_job(board, thread) else idle + 1


class _Scratch(NamedTuple):
    address: int
    size: int  # for each thread
    threads: int
    memory: Any


_NO_SCRATCH = _Scratch(0, 0, 0, None)


def _new_scratch(threads: int, least_size: int) -> _Scratch:
    size = (least_size // _PAGE + 1) * _PAGE
    # Pages that are never touched cost nothing. Unused lanes are computed too, and stray subnormals would be slow.
    memory = mmap.mmap(-1, threads * (KEPT_BYTES + size), mmap.MAP_PRIVATE)
    with suppress(AttributeError, OSError):  # where the system has no huge pages
        memory.madvise(mmap.MADV_NOHUGEPAGE)  # or the smallest call would take 2 MB a thread
        for start in range(0, len(memory), KEPT_BYTES + size):
            memory.madvise(mmap.MADV_HUGEPAGE, start, KEPT_BYTES - _KEPT_IN_SMALL_PAGES)
    return _Scratch(np.frombuffer(memory, np.uint8).ctypes.data + KEPT_BYTES, size, threads, memory)


class _Pool:
    def __init__(self, forked: bool = False) -> None:
        self.forked = forked  # OpenMP's threads are gone then, and it would wait for them for ever
        self.turn = threading.Lock()
        self.boards = aligned_empty((2, _BOARD_SIZE), np.int64)  # for the workers, and for OpenMP's threads
        self.boards[:] = 0
        self.board_addresses = [board.ctypes.data for board in self.boards]
        self.scratch = _NO_SCRATCH
        self.workers: list[tuple[threading.Thread, threading.Lock]] = []
        self.closed = False

    def run(self, function: int, arguments: int, jobs: int, threads: int, scratch_size: int) -> None:
        """Call a compiled job for each index below `jobs`, in rising order.

        Each job has `scratch_size` bytes, in which nothing lasts until the next. The `KEPT_BYTES` before them do last
        from job to job, and their last word is cleared whenever they may be stale. Ctrl-C waits for running jobs.
        """
        threads, left = threads if threads < jobs else jobs, jobs
        parallel = 0 if threads == 1 or self.forked else openmp_parallel.get()
        board, member = self.board_addresses[parallel != 0], parallel and _compiled_team_member().address
        while left:
            with self.turn:
                scratch, size, rows, _ = held = self.scratch  # `held` keeps it mapped if it is released meanwhile
                if threads > rows or scratch_size >= size:
                    self.scratch = held = _new_scratch(max(threads, rows), max(scratch_size, size - 1))
                    scratch, size, _, _ = held
                if threads > 1 and not parallel:
                    self._wake(threads - 1)
                left = _lead(board, scratch, size, function, arguments, jobs, left, threads, parallel, member)

    def release_scratch(self) -> None:
        """It takes no lock, since compiling inside `run` may lead here. `run` holds on to the memory that it uses."""
        self.scratch = _NO_SCRATCH

    def _wake(self, count: int) -> None:
        """KeyboardInterrupt may stop this at any line, so a worker is listed only once it runs."""
        while len(self.workers) < count and not self.closed:
            # Compiled here, since a fork must not find a worker holding the compiler's lock.
            _help.compile((numba.typeof(self.boards[0]), types.int64))
            (bell := threading.Lock()).acquire()
            worker = threading.Thread(target=self._serve, args=(len(self.workers) + 1, bell), daemon=True)
            worker.start()
            self.workers.append((worker, bell))
            if hasattr(os, "sched_setaffinity") and (cpus := allowed_cpus()) != os.sched_getaffinity(0):
                os.sched_setaffinity(worker.native_id or 0, cpus)
        for _, bell in self.workers[:count]:
            if bell.locked():
                bell.release()

    def _serve(self, thread: int, bell: threading.Lock) -> None:
        while bell.acquire() and not self.closed:
            _help(self.boards[0], thread)

    def close(self) -> None:
        """A worker that still spins when the interpreter frees its code would crash the process."""
        with self.turn:
            self.closed = True
            for worker, bell in self.workers:
                if bell.locked():
                    bell.release()
                worker.join()


_pool = _Pool()
atexit.register(_pool.close)
release_with_spare_memory(_pool.release_scratch)
os.register_at_fork(after_in_child=partial(_pool.__init__, forked=True))  # type: ignore[misc]
run_jobs = _pool.run
