"""Keeping the last mask or gold, so that neither a new case nor a new worker makes it again."""

import pickle
from collections.abc import Callable, Hashable
from contextlib import suppress
from typing import Any, TypeVar

T = TypeVar("T")


class LastValue:
    """Holds one value. Given an open file, it also leaves the value there for the next process to hold that file."""

    def __init__(self, descriptor: int | None = None) -> None:
        self._descriptor = descriptor
        self.forget()

    def forget(self) -> None:
        self._key: Hashable = None
        self._value: Any = None

    def get(self, key: Hashable, build: Callable[[], T]) -> T:
        if key != self._key:
            self.forget()  # first, so that two values are never in memory together
            if (value := self._read(key)) is None:
                value = build()
                self._write(key, value)
            self._key, self._value = key, value
        return self._value

    def _read(self, key: Hashable) -> Any:
        if self._descriptor is None:
            return None
        with open(self._descriptor, "rb", closefd=False) as file, suppress(EOFError, pickle.UnpicklingError):
            file.seek(0)
            if pickle.load(file) == key:
                return pickle.load(file)
        return None

    def _write(self, key: Hashable, value: Any) -> None:
        if self._descriptor is None:
            return
        with suppress(OSError), open(self._descriptor, "wb", closefd=False) as file:  # a full disk only costs time
            file.seek(0)
            file.truncate()
            for part in (key, value):
                pickle.dump(part, file, pickle.HIGHEST_PROTOCOL)
