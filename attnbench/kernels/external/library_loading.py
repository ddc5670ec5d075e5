"""Loading a C library, and learning what it takes without loading it into this process."""

import ctypes
import json
import os
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

from attnbench.cores import default_threads, thread_environment
from attnbench.errors import InputError
from attnbench.kernels.external import library_exports


class Build(NamedTuple):
    """A library's file as it is now. A rebuilt library is another one."""

    path: Path
    stamp: tuple[int, ...]

    @classmethod
    def of(cls, path: Path) -> "Build":
        status = path.stat()
        return cls(path, (status.st_ino, status.st_size, status.st_mtime_ns))


_loaded: dict[Build, ctypes.CDLL] = {}


def load(build: Build, threads: int) -> ctypes.CDLL:
    if build not in _loaded:
        # For a name that it has seen, dlopen gives the code that it loaded then. So each build gets its own spelling.
        earlier_builds = sum(other.path == build.path for other in _loaded)
        name = os.path.join(build.path.parent, *["."] * earlier_builds, build.path.name)
        try:
            with _thread_variables(threads):
                _loaded[build] = ctypes.CDLL(name)
        except OSError as error:
            raise InputError(f"cannot load {build.path.name}: {error}") from error
    return _loaded[build]


@cache
def exports_of(build: Build) -> dict[str, Any]:
    """A library reads its thread count once, as it loads, and no count is known yet. So another process asks it."""
    command = [sys.executable, "-I", "-S", library_exports.__file__, str(build.path)]
    asked = subprocess.run(
        command, env=os.environ | thread_environment(1), capture_output=True, stdin=subprocess.DEVNULL
    )
    if asked.returncode:  # it may rely on something that this process has loaded; if not, this gives its real error
        return library_exports.read_exports(load(build, default_threads()))
    return json.loads(asked.stdout.splitlines()[-1])


@contextmanager
def _thread_variables(threads: int) -> Iterator[None]:
    names = thread_environment(threads)
    before = {name: os.environ[name] for name in names if name in os.environ}
    os.environ.update(names)
    try:
        yield
    finally:
        for name in names:
            del os.environ[name]
        os.environ.update(before)
