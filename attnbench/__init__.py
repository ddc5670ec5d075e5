"""A benchmark for masked attention, and the kernels to beat."""

from importlib import import_module
from typing import Any

from attnbench.platforms import require_posix

# Imported on first use, so that `attnbench --help` loads neither NumPy nor Numba.
_HOMES = {
    "InputError": "errors",
    "Kernel": "kernels.protocol",
    "Mask": "masks.mask",
    "Prepared": "kernels.protocol",
    "Problem": "problem.problem",
    "Quantised": "problem.quantise",
    "Tensors": "problem.tensors",
    "attention": "api.functions",
    "attention_backward": "api.functions",
    "load_graph": "masks.graphs",
    "load_mask": "masks.load",
    "prepare": "api.functions",
    "quantise": "problem.quantise",
    "run": "bench.run",
}
__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    require_posix()
    globals()[name] = value = getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
    return value


def __dir__() -> list[str]:
    return __all__
