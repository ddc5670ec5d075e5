"""The `// attnbench: key = value` lines in which a .cu file states its types, its features and its launch shape."""

import math
import re
from numbers import Real
from typing import Any

from attnbench.errors import InputError, naming
from attnbench.kernels.external.declarations import COMPILED_FEATURES, checked_dtypes, checked_features

_LINE = re.compile(r"\s*//\s*attnbench:(.*)")
_DEFAULTS = {"dtypes": "fp32", "features": "", "shared": "0", "require": "True"}
_KEYS = ("grid", "block", *_DEFAULTS, "backward_grid", "backward_block", "backward_shared")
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
        with naming(self._place("dtypes")):
            self.dtypes = checked_dtypes(self.texts["dtypes"])
        if not self.dtypes:
            raise self._error("dtypes", "dtypes needs at least one type")
        with naming(self._place("features")):
            self.features = checked_features(self.texts["features"], COMPILED_FEATURES)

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

    def launch_shape(self, names: dict[str, int], backward: bool) -> tuple[tuple[int, ...], tuple[int, ...], int]:
        """The grid, the block and the shared bytes. A backward pass has the forward one's, unless it states its own."""
        grid, block, shared = (
            f"backward_{key}" if backward and f"backward_{key}" in self.texts else key
            for key in ("grid", "block", "shared")
        )
        return self.sizes(grid, names), self.sizes(block, names), self.sizes(shared, names, least=0)[0]

    def _place(self, key: str) -> str:
        return f"{self._name}, line {self._lines.get(key)}"

    def _error(self, key: str, message: str) -> InputError:
        return InputError(f"{self._place(key)}: {message}")
