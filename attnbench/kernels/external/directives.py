"""The `// attnbench: key = value` lines in which a .cu file states its types and launch shape."""

import math
import re
from numbers import Real
from typing import Any

from attnbench.errors import InputError
from attnbench.problem.dtypes import DTYPES

_LINE = re.compile(r"\s*//\s*attnbench:(.*)")
_DEFAULTS = {"dtypes": "fp32", "shared": "0", "require": "True"}
_KEYS = ("grid", "block", *_DEFAULTS)
_FUNCTIONS = {"__builtins__": {}, "ceil": math.ceil, "min": min, "max": max}


class Directives:
    def __init__(self, name: str, source: str) -> None:
        self._name = name
        self._lines: dict[str, int] = {}
        self.texts = dict(_DEFAULTS)
        self.tunables: dict[str, int] = {}
        for number, line in enumerate(source.splitlines(), 1):
            if found := _LINE.match(line):
                self._read(number, *(part.strip() for part in found[1].partition("=")[::2]))
        if not {"grid", "block"} <= set(self.texts):
            raise InputError(
                f"{name} must state its launch shape, in lines such as "
                "`// attnbench: grid = ceil(m / 4), heads` and `// attnbench: block = 128`"
            )
        self.dtypes = self.texts["dtypes"].replace(",", " ").split()
        if not self.dtypes or set(self.dtypes) - set(DTYPES):
            raise self._error("dtypes", f"dtypes are among {', '.join(DTYPES)}")

    def _read(self, number: int, key: str, value: str) -> None:
        repeated, self._lines[key] = key in self._lines, number
        if repeated:
            raise self._error(key, f"{key} is given twice")
        if tunable := re.fullmatch(r"tunable\s+(\w+)", key):
            if not value.isdecimal():
                raise self._error(key, "a tunable's default is a whole number")
            self.tunables[tunable[1]] = int(value)
        elif key in _KEYS:
            self.texts[key] = value
        else:
            raise self._error(key, f"{key!r} is none of {', '.join(_KEYS)} and `tunable NAME`")

    def evaluate(self, key: str, names: dict[str, int]) -> Any:
        """The file is the user's own code, and its expressions are Python."""
        try:
            return eval(self.texts[key], _FUNCTIONS | names)
        except Exception as error:
            raise self._error(key, f"{error}; the names are {', '.join(names)}, ceil, min and max") from error

    def sizes(self, key: str, names: dict[str, int], least: int = 1) -> tuple[int, ...]:
        value = self.evaluate(key, names)
        sizes = value if isinstance(value, tuple) else (value,)
        if not 1 <= len(sizes) <= 3 or not all(isinstance(x, Real) and x == int(x) >= least for x in sizes):  # type: ignore
            raise self._error(key, f"{key} is {value!r}, not one to three whole numbers from {least} up")
        return tuple(map(int, sizes))

    def _error(self, key: str, message: str) -> InputError:
        return InputError(f"{self._name}, line {self._lines[key]}: {message}")
