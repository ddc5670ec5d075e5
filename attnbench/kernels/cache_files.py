"""Compiled code that is kept between runs. A cache that is read-only, full or damaged costs only time.

Each entry is one checksummed file, named by a hash of all that shaped it. Every upgrade leaves dead entries, so a large
folder loses those that were used longest ago.
"""

import hashlib
import os
from contextlib import suppress
from functools import cache
from pathlib import Path

from attnbench.errors import InputError
from attnbench.output_files import replacing

_MOST_BYTES = 256_000_000  # about 3,000 kernels
_CHECKSUM_BYTES = 32


def name_for(*facts: object) -> str:
    return hashlib.sha256(repr(facts).encode()).hexdigest()[:32]


def recall(file: Path) -> bytes | None:
    """None if the file is missing or damaged."""
    kept = b""
    with suppress(OSError):
        kept = file.read_bytes()
        os.utime(file)
    checksum, content = kept[:_CHECKSUM_BYTES], kept[_CHECKSUM_BYTES:]
    return content if hashlib.sha256(content).digest() == checksum else None


def remember(file: Path, content: bytes) -> None:
    _prune(file.parent, file.suffix)
    with suppress(InputError), replacing(file) as writing:
        writing.write(hashlib.sha256(content).digest() + content)


@cache
def _prune(folder: Path, suffix: str) -> None:
    """Once in a process. Another that is reading an entry still gets all of it, or else compiles it again."""
    with suppress(OSError):  # another process is pruning too, or the files are another user's
        entries = sorted((file.stat().st_mtime, file.stat().st_size, file) for file in folder.glob(f"*{suffix}"))
        excess = sum(size for _, size, _ in entries) - _MOST_BYTES
        for _, size, file in entries:
            if excess > 0:
                file.unlink()
            excess -= size
