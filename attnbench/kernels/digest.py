"""Hashing the code that a kernel runs, so that a sweep never takes an old kernel's result as done."""

import ast
import hashlib
import re
import sys
from collections.abc import Iterable, Iterator
from functools import cache
from importlib import metadata
from importlib.machinery import PathFinder
from importlib.util import find_spec
from pathlib import Path

_KERNELS = Path(__file__).parent
_C_SUFFIXES = {".c", ".cc", ".cpp", ".cu", ".cuh", ".h", ".hpp"}
_CODE_SUFFIXES = {".py", ".so", ".dylib", ".ptx", ".cubin", *_C_SUFFIXES}
_INCLUDE = re.compile(rb'^\s*#\s*include\s*"([^"]+)"', re.MULTILINE)
# Libraries that shape a built-in kernel's speed, by the folder of its family.
_LIBRARIES = {"blas": ("numpy",), "cpu": ("numba", "llvmlite"), "cuda": ("cupy",), "peers": ("torch", "triton")}


def class_digest(kernel_class: type) -> str:
    """For a built-in kernel, its families' code and libraries; for a user's, its files and what they use."""
    modules = {ancestor.__module__ for ancestor in kernel_class.__mro__} - sys.stdlib_module_names
    files = [Path(file) for name in modules if (file := getattr(sys.modules.get(name), "__file__", None))]
    families = sorted({file.parent.name for file in files if file.parent.parent == _KERNELS})
    own = [file for file in files if _KERNELS not in file.parents]
    return _digest([*map(_family_digest, families), files_digest(own)])


def files_digest(files: Iterable[Path]) -> str:
    """These files, the local code that they import, include or name, and the versions of the libraries they import."""
    pending, seen, facts = list(files), set(), set()
    while pending:
        if (file := pending.pop().resolve()) in seen or not file.is_file():
            continue
        seen.add(file)
        content = file.read_bytes()
        facts.add(hashlib.sha256(content).hexdigest())
        if file.suffix in _C_SUFFIXES:
            pending += (file.parent / name.decode() for name in _INCLUDE.findall(content))
        elif file.suffix == ".py":
            for used in _uses(file, content):
                if isinstance(used, Path):
                    pending.append(used)
                else:
                    facts.add(used)
    return _digest(sorted(facts))


def _uses(file: Path, content: bytes) -> Iterator[Path | str]:
    try:
        tree = ast.parse(content)
    except SyntaxError:
        return  # a file that Python cannot run uses nothing
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            for alias in node.names:
                yield from _imported(alias.name.partition(".")[0], file.parent)
        elif isinstance(node, ast.ImportFrom) and node.level:
            yield from _code_in(file.parents[node.level - 1])
        elif isinstance(node, ast.ImportFrom) and node.module:
            yield from _imported(node.module.partition(".")[0], file.parent)
        elif isinstance(node, ast.Constant) and _names_code(node.value):
            yield from (file.parent / str(node.value), Path(str(node.value)))


def _names_code(constant: object) -> bool:
    """Whether this may be the path of a library for ctypes, or of a source to compile."""
    return isinstance(constant, str) and len(constant) < 200 and Path(constant).suffix in _CODE_SUFFIXES


def _imported(name: str, beside: Path) -> Iterator[Path | str]:
    """A library stands as its version. A package that is being worked on changes without one, so its files count."""
    if name in sys.stdlib_module_names or name in ("attnbench", "__main__"):
        return
    if (spec := PathFinder.find_spec(name, [str(beside)]) or find_spec(name)) is None:
        return
    places = [Path(place) for place in spec.submodule_search_locations or [spec.origin or ""]]
    if any({"site-packages", "dist-packages"} & set(place.parts) for place in places):
        yield from _versions(name)
    else:
        for place in places:
            yield from _code_in(place) if spec.submodule_search_locations else [place]


def _code_in(folder: Path, pattern: str = "**/*") -> list[Path]:
    return sorted(file for file in folder.glob(pattern) if file.suffix in _CODE_SUFFIXES)


@cache
def _family_digest(family: str) -> str:
    files = [*_code_in(_KERNELS / family), *_code_in(_KERNELS / "plan"), _KERNELS / "jit.py"]
    versions = [version for library in _LIBRARIES.get(family, ()) for version in _versions(library)]
    return _digest([*(hashlib.sha256(file.read_bytes()).hexdigest() for file in files), *versions])


@cache
def _versions(module: str) -> list[str]:
    """Empty for a library that is not installed."""
    if not (found := list(metadata.distributions(name=module))) and find_spec(module):
        found = [metadata.distribution(name) for name in metadata.packages_distributions().get(module, [])]
    return [f"{module} {distribution.version}" for distribution in found]


def _digest(facts: list[str]) -> str:
    return hashlib.sha256("\n".join(facts).encode()).hexdigest()[:16]
