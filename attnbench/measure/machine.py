"""The hardware and software that a result was measured on."""

import os
import platform
import re
from functools import cache
from typing import NamedTuple

import numpy as np

from attnbench.cores import usable_cores
from attnbench.devices.cpu import processor_name
from attnbench.kernels.thread_counts import loaded_libraries
from attnbench.results.record import MachineFields, digest_of
from attnbench.source_files import library_version

# Variables that choose a library's instruction set, and the words by which they name the wide ones.
_INSTRUCTION_LIMITS = {
    "OPENBLAS_CORETYPE": "OpenBLAS",
    "MKL_ENABLE_INSTRUCTIONS": "MKL",
    "ATEN_CPU_CAPABILITY": "PyTorch",
    "ONEDNN_MAX_CPU_ISA": "oneDNN",
    "DNNL_MAX_CPU_ISA": "oneDNN",
}
_VECTOR_BYTES = {64: "avx512|avx10|amx|skylakex|cooperlake|sapphirerapids|^all$", 32: "avx2|haswell|zen|excavator"}


class CpuCode(NamedTuple):
    """Which of the CPU's instructions the libraries use."""

    target: str
    blas: str | None
    warnings: list[str]  # one for each library that the environment holds below the CPU's abilities


@cache
def describe_machine() -> MachineFields:
    host, cpu, cores = platform.node(), processor_name(), usable_cores()
    return MachineFields(
        machine=digest_of([host, cpu, cores]),
        host=host,
        cpu=cpu,
        cores=cores,
        os=f"{platform.system()} {platform.release()}",
        python=platform.python_version(),
        attnbench=library_version("attnbench"),
        numpy=library_version("numpy"),
        numba=library_version("numba"),
        cupy=library_version("cupy-cuda13x") or library_version("cupy-cuda12x") or library_version("cupy"),
        torch=library_version("torch"),
    )


@cache
def describe_cpu_code() -> CpuCode:
    from attnbench.kernels.cpu.target import instruction_set

    target, numba_warning = instruction_set()
    warnings = [f"{numba_warning}."] if numba_warning else []
    features = np._core._multiarray_umath.__cpu_features__  # type: ignore[attr-defined]
    widest = 64 if features.get("AVX512F") else 32 if features.get("AVX2") else 16
    for variable, library in _INSTRUCTION_LIMITS.items():
        value = os.environ.get(variable)
        if value and widest > next(
            (size for size, words in _VECTOR_BYTES.items() if re.search(words, value, re.I)), 16
        ):
            warnings.append(f"{variable}={value} holds {library} below this CPU's abilities.")
            target += "" if library == "OpenBLAS" else f", {variable}={value}"  # `blas` shows OpenBLAS's choice
    return CpuCode(target, _numpy_blas(), warnings)


def _numpy_blas() -> str | None:
    """Such as "openblas 0.3.30 SkylakeX". Other libraries may have loaded a BLAS of their own."""
    built_with = np.show_config("dicts")["Build Dependencies"]["blas"]
    loaded = loaded_libraries().select(user_api="blas").info()
    if not loaded:  # Accelerate
        return built_with.get("name")
    blas = min(loaded, key=lambda one: (one["version"] != built_with.get("version"), "numpy" not in one["filepath"]))
    return " ".join(filter(None, (blas["internal_api"], blas["version"], blas.get("architecture"))))
