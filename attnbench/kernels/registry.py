"""Finding kernels by name. A kernel's module is imported only when it is asked for."""

from difflib import get_close_matches
from importlib import import_module

from attnbench.errors import InputError
from attnbench.kernels.protocol import Backend, Kernel

# name -> "module:object", the module below attnbench.kernels
_BUILT_IN: dict[Backend, dict[str, str]] = {
    "cpu": {
        "auto": "cpu.kernels:AUTO",
        "numba-tile": "cpu.kernels:TILE",
        "numba-rows": "cpu.kernels:ROWS",
        "numpy-flash": "blas.flash:NUMPY_FLASH",
        "numpy-dense": "blas.dense:NUMPY_DENSE",
    },
    "gpu": {},
}


def kernel_names(backend: Backend) -> list[str]:
    """Every kernel that has a name on this backend, whether or not it can run here."""
    return list(_BUILT_IN[backend])


def find_kernel(spec: str, backend: Backend) -> Kernel | None:
    """The kernel that `--kernel spec` means on this backend, or None if it belongs to the other one."""
    if spec in _BUILT_IN[backend]:
        module, name = _BUILT_IN[backend][spec].split(":")
        return getattr(import_module(f"attnbench.kernels.{module}"), name)
    known = {name for names in _BUILT_IN.values() for name in names}
    if spec in known:
        return None
    hint = "".join(f"; did you mean {name}?" for name in get_close_matches(spec, known, 1))
    raise InputError(f"there is no kernel named {spec!r}{hint or '; `attnbench kernels` lists them'}")
