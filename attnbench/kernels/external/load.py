"""From what the user names, or hands over, to a Kernel."""

import inspect
import os
import shlex
import sys
from importlib.metadata import EntryPoint
from pathlib import Path
from typing import Any, get_args

from attnbench.errors import InputError, naming
from attnbench.kernels.external.cuda_file import CudaFileKernel
from attnbench.kernels.external.declarations import checked_dtypes, checked_features
from attnbench.kernels.external.files import KernelFile
from attnbench.kernels.external.function import FunctionKernel
from attnbench.kernels.external.library import LibraryKernel
from attnbench.kernels.protocol import Backend, Kernel, Plan
from attnbench.problem.problem import Problem
from attnbench.user_code import describe_error, load_object


def kernel_in_file(spec: str, file: KernelFile) -> Kernel:
    if not file.path.is_file():
        raise FileNotFoundError(f"{file.path}: no such kernel file")
    path = file.path.resolve()
    match file.kind:
        case "python":
            return as_kernel(load_object(file.path, file.member or "attention"), spec, path)
        case "library":
            return LibraryKernel(spec, path)
        case "cuda":
            return CudaFileKernel(spec, path)
        case "c source":
            raise InputError(f"{spec} is source code. Build a library, and name that:\n{_build_command(file.path)}")


def _build_command(source: Path) -> str:
    compiler = "cc" if source.suffix == ".c" else "c++"
    openmp = [] if sys.platform == "darwin" else ["-fopenmp"]  # Apple's compiler has none
    files = [os.path.join(".", source), "-o", f"lib{source.stem}.so"]
    return shlex.join([compiler, "-O3", *openmp, "-shared", "-fPIC", "-I", str(Path(__file__).parent), *files, "-lm"])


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
        _check_declarations(thing)
    elif callable(thing):
        thing = FunctionKernel(name, thing, file or Path(getattr(inspect.getmodule(thing), "__file__", None) or ""))
    else:
        raise InputError(f"{name} is of type {type(thing).__name__}, not a function or an attnbench.Kernel")
    if thing.backend not in get_args(Backend):
        raise InputError(f"{name}: backend must be 'cpu' or 'gpu', not {thing.backend!r}")
    return thing


def _check_declarations(kernel: Kernel) -> None:
    with naming(kernel.name):
        for attribute, checked in (("dtypes", checked_dtypes), ("features", checked_features)):
            declared = getattr(kernel, attribute)
            names = checked(declared)
            if isinstance(declared, str):  # ("edge_bias") lacks a comma, and would seem to hold "bias"
                setattr(kernel, attribute, names)


class _BrokenPackage(Kernel):
    def __init__(self, name: str, error: str) -> None:
        self.name, self._error = name, error

    def unavailable(self) -> str:
        return self._error

    def plan(self, problem: Problem, **tuning: Any) -> Plan:
        raise InputError(self._error)
