"""Changing a library's thread count for the length of one call.

The count belongs to the whole process. So such calls take turns, or one would restore the count that another had set.
"""

import os
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache, lru_cache
from types import ModuleType

from threadpoolctl import ThreadpoolController

from attnbench.cores import usable_cores

_turn = threading.RLock()
# A fork waits for its turn too, so that the child inherits neither a held lock nor a changed count.
os.register_at_fork(before=_turn.acquire, after_in_parent=_turn.release, after_in_child=_turn.release)


@contextmanager
def blas_threads(count: int) -> Iterator[None]:
    with _turn, _blas_libraries().limit(limits=count):
        yield


def blas_threads_granted(count: int) -> int:
    """OpenBLAS has a built-in maximum, and Apple's Accelerate keeps the count that it read as it loaded."""
    with blas_threads(count):
        granted = [library.num_threads for library in _blas_libraries().lib_controllers]
    return max(granted) if granted else int(os.environ.get("VECLIB_MAXIMUM_THREADS") or usable_cores())


@contextmanager
def torch_threads(torch: ModuleType, count: int) -> Iterator[None]:
    with _turn:
        if (before := torch.get_num_threads()) == count:
            yield
            return
        torch.set_num_threads(count)
        try:
            yield
        finally:
            torch.set_num_threads(before)


def loaded_libraries() -> ThreadpoolController:
    return _search_libraries(len(sys.modules))


@lru_cache(maxsize=1)
def _search_libraries(modules: int) -> ThreadpoolController:
    """It takes milliseconds, so it is repeated only after an import."""
    return ThreadpoolController()


@cache  # NumPy's is among the first to load, and a call must not pay for another search
def _blas_libraries() -> ThreadpoolController:
    return loaded_libraries().select(user_api="blas")
