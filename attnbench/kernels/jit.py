"""Numba, set up once: cached on disk, free of the GIL, and with its time charged to the "compile" stage."""

from contextlib import AbstractContextManager
from threading import get_ident
from typing import Any

import numba
from numba.core import event

from attnbench.stages import stage

# Numba's disk cache watches only the file that defines a function, and two processes that add different signatures of
# one function at once can swap them. So: call jitted code of the same file only, and always with the same types.
jit = numba.njit(cache=True, nogil=True, error_model="numpy")


class _ChargeCompilation(event.Listener):
    def __init__(self) -> None:
        self._open: dict[int, list[AbstractContextManager[None]]] = {}

    def on_start(self, _: Any) -> None:
        self._open.setdefault(get_ident(), []).append(charge := stage("compile"))
        charge.__enter__()

    def on_end(self, _: Any) -> None:
        self._open[get_ident()].pop().__exit__(None, None, None)


event.register("numba:compiler_lock", _ChargeCompilation())
