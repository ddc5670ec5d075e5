"""Hashing the code that a kernel runs, so that a sweep never takes an old kernel's result as done."""

import sys
from collections.abc import Iterable
from functools import cache
from pathlib import Path

from attnbench.source_files import code_in, digest_of_facts, file_hash, files_digest, library_version

_KERNELS = Path(__file__).parent


def class_digest(kernel_class: type, libraries: Iterable[str]) -> str:
    """For a built-in kernel, its families' code; for a user's, its files and what they use."""
    modules = {ancestor.__module__ for ancestor in kernel_class.__mro__} - sys.stdlib_module_names
    files = [Path(file) for name in modules if (file := getattr(sys.modules.get(name), "__file__", None))]
    families = sorted({file.parent.name for file in files if file.parent.parent == _KERNELS})
    own = [file for file in files if _KERNELS not in file.parents]
    return digest_of_facts([*map(_family_digest, families), files_digest(own), library_versions(libraries)])


def library_versions(libraries: Iterable[str]) -> str:
    """Such as "numba 0.62.1, llvmlite 0.45.1", for those that are installed."""
    return ", ".join(f"{name} {version}" for name in libraries if (version := library_version(name)))


@cache
def _family_digest(family: str) -> str:
    files = [*code_in(_KERNELS / family), *code_in(_KERNELS / "plan"), *code_in(_KERNELS, "*")]
    return digest_of_facts(list(map(file_hash, files)))
