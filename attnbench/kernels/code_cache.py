"""Compiled code on disk, in place of Numba's own cache.

Numba's watches only the file that defines a function, lets two processes swap each other's code through a shared
index, and raises if its folder is read-only, full or damaged.
"""

import hashlib
import pickle
import re
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

import llvmlite
import numba
from numba.core import config
from numba.core.caching import NullCache
from numba.core.compiler import CompileResult
from numba.core.serialize import dumps
from numba.misc.appdirs import user_cache_dir

from attnbench.kernels.cache_files import name_for, recall, remember

_PACKAGE = Path(__file__).parents[1]
_IMPORT = re.compile(r"^from attnbench\.([\w.]+) import (\([^)]*\)|.*)", re.MULTILINE)
_STARTED = time.time()


class CodeCache(NullCache):
    """The entries of one function, behind the interface that Numba's compiled functions use."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self._name, self._file = function.__qualname__, Path(function.__code__.co_filename)

    def load_overload(self, signature: Any, context: Any) -> Any:
        context.refresh()
        with suppress(OSError):
            if code := recall(self._path(signature, context.codegen())):
                return CompileResult._rebuild(context, *pickle.loads(code))
        return None

    def save_overload(self, signature: Any, compiled: Any) -> None:
        if compiled.library.has_dynamic_globals:  # it holds addresses of this process
            return
        with suppress(OSError):
            remember(self._path(signature, compiled.codegen), dumps(compiled._reduce()))

    def _path(self, signature: Any, codegen: Any) -> Path:
        compiler = sys.version, numba.__version__, llvmlite.__version__, config.OPT, config.BOUNDSCHECK
        name = f"{self._name}-{name_for(_source_digest(self._file), signature, codegen.magic_tuple(), compiler)}.nbc"
        return Path(config.CACHE_DIR or user_cache_dir("numba"), "attnbench", name)


@cache
def _source_digest(file: Path) -> str:
    """Of a file, and of what it imports, directly or not, from its own folder and from the kernels."""
    pending, sources = [file], {}
    while pending:
        if (source := pending.pop()) in sources:
            continue
        sources[source] = source.read_text(encoding="utf-8")
        if source.stat().st_mtime > _STARTED:
            raise OSError(f"{source} may have changed since it was imported")
        for module, names in _IMPORT.findall(sources[source]):
            place = _PACKAGE / module.replace(".", "/")
            files = place.with_suffix(".py"), *(place / f"{name}.py" for name in re.findall(r"\w+", names))
            pending += (x for x in files if {file.parent, _PACKAGE / "kernels"} & set(x.parents) and x.exists())
    return hashlib.sha256("\0".join(sorted(sources.values())).encode()).hexdigest()
