"""Numba, set up once: cached on disk, free of the GIL, and with its time charged to the "compile" stage."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from threading import get_ident
from typing import Any

import numba
from numba.core import event
from numba.core.ccallback import CFunc

from attnbench.kernels.code_cache import CodeCache
from attnbench.stages import stage


def jit(function: Callable[..., Any]) -> Any:
    """`numba.njit` with attnbench's disk cache."""
    compiled: Any = numba.njit(nogil=True, error_model="numpy")(function)
    compiled._cache = CodeCache(function)
    return compiled


def c_function(function: Callable[..., Any], signature: Any) -> Any:
    """`numba.cfunc` with attnbench's disk cache."""
    compiled = CFunc(function, (signature.args, signature.return_type), {}, {"error_model": "numpy"})
    compiled._cache = CodeCache(function)
    compiled.compile()
    return compiled


class _ChargeCompilation(event.Listener):
    def __init__(self) -> None:
        self._open: dict[int, list[AbstractContextManager[None]]] = {}

    def on_start(self, _: Any) -> None:
        self._open.setdefault(get_ident(), []).append(charge := stage("compile"))
        charge.__enter__()

    def on_end(self, _: Any) -> None:
        self._open[get_ident()].pop().__exit__(None, None, None)


event.register("numba:compiler_lock", _ChargeCompilation())
