"""One variant of one of our .cu files, as the text that is compiled."""

import re
from functools import cache
from pathlib import Path
from typing import NamedTuple

_FOLDER = Path(__file__).parent


class Program(NamedTuple):
    name: str  # of the kernel, and of its file
    constants: tuple[tuple[str, int | str], ...] = ()
    threads: int = 128
    shared: int = 0  # bytes of dynamic shared memory

    @property
    def source(self) -> str:
        return _source(self.name, self.constants)

    @property
    def options(self) -> tuple[str, ...]:
        # CuPy adds its own -arch after ours, and NVRTC takes the first.
        return ("-arch=sm_90a",) * (self.name == "hopper") + ("--use_fast_math",)


@cache
def _source(name: str, constants: tuple[tuple[str, int | str], ...]) -> str:
    return "".join(f"#define {key} {value}\n" for key, value in constants) + _with_headers(f"{name}.cu")


def _with_headers(file: str) -> str:
    """Headers are pasted in because CuPy's disk cache would not notice a change in one."""
    text = (_FOLDER / file).read_text()
    return re.sub(r'^#include "(.+)"$', lambda found: _with_headers(found[1]), text, flags=re.MULTILINE)
