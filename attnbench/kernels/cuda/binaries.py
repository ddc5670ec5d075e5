"""Compiling our programs with NVRTC, and what is kept of that between runs.

CuPy's own way to compile adds its -arch to ours, which NVRTC 12.8 and older refuse, and never shows the binary.
"""

from pathlib import Path
from types import ModuleType

from attnbench.folders import cache_folder
from attnbench.kernels.cache_files import name_for, recall, remember
from attnbench.kernels.cuda.program import Program


def binary_of(nvrtc: ModuleType, program: Program, capability: tuple[int, int]) -> bytes:
    """`nvrtc` is CuPy's binding. A GPU that is newer than the compiler runs the code of the one before it."""
    architecture = max(x for x in nvrtc.getSupportedArchs() if x <= 10 * capability[0] + capability[1])
    options = program.options(architecture)
    file = kept_file("cubin", program.source, options, nvrtc.getVersion())
    if (binary := recall(file)) is None:
        unit = nvrtc.createProgram(program.source, f"{program.name}.cu", (), ())
        try:
            nvrtc.compileProgram(unit, options)
            binary = nvrtc.getCUBIN(unit) + b"\0"  # CuPy takes the last byte for the end of a string, and drops it
        except nvrtc.NVRTCError as error:
            raise RuntimeError(f"{program.name}.cu does not compile: {nvrtc.getProgramLog(unit)}") from error
        finally:
            nvrtc.destroyProgram(unit)
        remember(file, binary)
    return binary


def kept_file(suffix: str, *facts: object) -> Path:
    """Where to keep something that follows from these facts alone."""
    return cache_folder() / "gpu" / f"{name_for(*facts)}.{suffix}"
