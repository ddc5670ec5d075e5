"""From what the user names, or hands over, to a Kernel."""

import inspect
import re
from importlib.metadata import EntryPoint
from pathlib import Path
from typing import Any, get_args

from attnbench.errors import InputError
from attnbench.kernels.external.cuda_file import CudaFileKernel
from attnbench.kernels.external.function import FunctionKernel
from attnbench.kernels.external.library import LibraryKernel
from attnbench.kernels.protocol import Backend, Kernel, Prepared
from attnbench.problem.problem import Problem
from attnbench.problem.tensors import Tensors
from attnbench.user_code import describe_error, load_object

_PYTHON_FILE = re.compile(r"(?P<path>.+\.py)(:(?P<name>\w+))?")
_LIBRARY_FILE = re.compile(r".+\.(so(\.\d+)*|dylib)")
_C_SOURCE = re.compile(r".+\.(c|cc|cpp|cxx)")


def kernel_in_file(spec: str) -> Kernel | None:
    """None unless `spec` has the form of a file's name."""
    if python := _PYTHON_FILE.fullmatch(spec):
        path = _existing(python["path"])
        return as_kernel(load_object(python["path"], python["name"] or "attention"), spec, path)
    if _LIBRARY_FILE.fullmatch(spec):
        return LibraryKernel(spec, _existing(spec))
    if spec.endswith(".cu"):
        return CudaFileKernel(spec, _existing(spec))
    if _C_SOURCE.fullmatch(spec):
        raise InputError(f"{spec} is source code: build a library (cc -O3 -shared -fPIC -o libmine.so) and name that")
    return None


def kernel_of_package(entry: EntryPoint) -> Kernel:
    """A package that fails to load must not stop the other kernels, so its error becomes its `unavailable`."""
    try:
        return as_kernel(entry.load(), entry.name)
    except (Exception, SystemExit) as error:
        return _BrokenPackage(entry.name, f"{entry.value} failed to load: {type(error).__name__}: {error}")


def as_kernel(thing: Any, name: str, file: Path | None = None) -> Kernel:
    """From a Kernel, a subclass of Kernel, or a plain function."""
    if inspect.isclass(thing):
        if not issubclass(thing, Kernel):
            raise InputError(f"{name} is a class, so it must derive from attnbench.Kernel")
        try:
            thing = thing()
        except Exception as error:
            raise InputError(f"{name} cannot be created: {describe_error(error, file or '')}") from error
    if isinstance(thing, Kernel):
        if type(thing).plan is Kernel.plan and type(thing).prepare is Kernel.prepare:
            raise InputError(f"{name} must define plan or prepare")
        thing.name = getattr(thing, "name", name)
    elif callable(thing):
        thing = FunctionKernel(name, thing, file or Path(getattr(inspect.getmodule(thing), "__file__", None) or ""))
    else:
        raise InputError(f"{name} is of type {type(thing).__name__}, not a function or an attnbench.Kernel")
    if thing.backend not in get_args(Backend):
        raise InputError(f"{name}: backend must be 'cpu' or 'gpu', not {thing.backend!r}")
    return thing


def _existing(text: str) -> Path:
    if not (path := Path(text).expanduser()).is_file():
        raise FileNotFoundError(f"{text}: no such kernel file")
    return path.resolve()


class _BrokenPackage(Kernel):
    def __init__(self, name: str, error: str) -> None:
        self.name, self._error = name, error

    def unavailable(self) -> str:
        return self._error

    def prepare(self, problem: Problem, tensors: Tensors, **tuning: Any) -> Prepared:
        raise InputError(self._error)
