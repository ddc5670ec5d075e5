"""One variant of one of our .cu files, as the text that is compiled."""

import re
from functools import cache
from pathlib import Path
from typing import NamedTuple

_FOLDER = Path(__file__).parent
# Those of --use_fast_math, less its tanh: that has 11 bits, too few for a soft cap.
_OPTIONS = "--std=c++17", "--ftz=true", "--prec-div=false", "--fmad=true"

Constants = tuple[tuple[str, int | str], ...]


class Program(NamedTuple):
    name: str  # of the kernel, and of its file
    constants: Constants = ()
    threads: int = 128
    shared: int = 0  # bytes of dynamic shared memory

    @property
    def source(self) -> str:
        return _source(self.name, self.constants)

    def options(self, architecture: int) -> tuple[str, ...]:
        suffix = "a" if self.name == "hopper" else ""  # wgmma is not carried forward to later GPUs
        return f"-arch=sm_{architecture}{suffix}", *_OPTIONS


@cache
def _source(name: str, constants: Constants) -> str:
    return "".join(f"#define {key} {value}\n" for key, value in constants) + _with_headers(f"{name}.cu", set())


def _with_headers(file: str, pasted: set[str]) -> str:
    """Each header is pasted in once, so that the text alone says what the binary is made from."""
    if file in pasted:
        return ""
    pasted.add(file)
    text = (_FOLDER / file).read_text()
    return re.sub(r'^#include "(.+)"$', lambda found: _with_headers(found[1], pasted), text, flags=re.MULTILINE)
