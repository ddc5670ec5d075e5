"""Writing a file that a user named, without losing what is there."""

import mmap
import os
import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO

from attnbench.errors import InputError


def check_output(path: Path, signature: bytes) -> None:
    """Refuse, before any work is done, a path that cannot be written or that holds anything but an earlier output.

    `signature` is a regular expression that is found in every output of this kind.
    """
    if path.is_file() and path.stat().st_size:
        with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
            if not re.search(signature, content):
                raise InputError(f"{path} is not an earlier output of this kind, so it is kept; name another file")
    nearest = next(place for place in (path, *path.absolute().parents) if place.exists())
    if nearest.is_dir() == (nearest is path) or not os.access(nearest, os.W_OK):
        raise InputError(f"{path} cannot be written")


@contextmanager
def replacing(path: Path) -> Iterator[IO[bytes]]:
    """A file that takes the place of `path` only once it is complete. Missing folders are made."""
    target = Path(os.path.realpath(path))  # a link stays a link
    partial = target.with_name(f".{os.urandom(8).hex()}.part")
    try:
        if path.exists() and not path.is_file():  # a pipe, or /dev/stdout
            with path.open("wb") as file:
                yield file
            return
        target.parent.mkdir(parents=True, exist_ok=True)
        with partial.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())  # some filesystems say only now that they are full
        if target.exists():
            shutil.copymode(target, partial)
        partial.replace(target)
    except OSError as error:
        raise InputError(f"{path} cannot be written: {error.strerror or error}") from None
    finally:
        if os.path.exists(partial):
            partial.unlink()
