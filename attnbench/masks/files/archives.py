"""Compressed files, and finding the mask in a .tar or a .zip."""

import bz2
import gzip
import io
import lzma
import re
import tarfile
import zipfile
from collections.abc import Callable, Collection
from pathlib import PurePosixPath
from types import SimpleNamespace
from typing import Any

from attnbench.errors import InputError, naming
from attnbench.masks.arrays import Reading
from attnbench.masks.files.numpy_files import read_npz
from attnbench.masks.mask import Mask

_DECOMPRESSORS: dict[bytes, Callable[[Any], Any]] = {b"\x1f\x8b": gzip.open, b"BZh": bz2.open, b"\xfd7zXZ": lzma.open}
RUTHERFORD_BOEING = "Rutherford-Boeing form: download the Matrix Market form instead"
# What an archive's mask may be called, the surest first.
_MEMBERS = [
    re.compile(f"(?i)(.*/)?{name}([.](gz|bz2|xz))?")
    for name in (
        r"(?P<folder>[^/]+)/(?P=folder)[.]mtx",  # SuiteSparse keeps right-hand sides and the like beside it
        r".*[.]s?mtx",
        r"(.*[.](el|edges|edgelist)|raw/edge[.]csv)",
        r"[^/]*edge[^/]*[.](txt|csv|tsv)",
        r"(?!readme|licen[cs]e|citing)[^/]*[.](txt|csv|tsv)",
    )
]
_LARGEST_TAR_HEADER = 1 << 20
ReadStream = Callable[[Any, str, Reading], Mask]  # from an open file and its name


def decompressed(stream: Any) -> Any:
    for magic, decompress in _DECOMPRESSORS.items():
        if stream.peek(8).startswith(magic):
            return decompressed(io.BufferedReader(decompress(stream)))
    return stream


def is_tar(head: bytes) -> bool:
    return head[257:262] == b"ustar"


def read_to_end(stream: Any) -> None:
    """A compressed file's checksum comes last."""
    while stream.read(1 << 20):
        pass


def read_tar(stream: Any, reading: Reading, read_stream: ReadStream) -> Mask:
    def read_header(size: int) -> bytes:
        if size > _LARGEST_TAR_HEADER:  # tarfile reads a member's name whole, whatever its length
            raise tarfile.ReadError(f"a header of {size:,} bytes")
        return stream.read(size)

    file: Any = SimpleNamespace(read=read_header, seek=stream.seek, tell=stream.tell, seekable=stream.seekable)
    with tarfile.open(fileobj=file, mode="r:") as archive:
        files: dict[str, tarfile.TarInfo] = {}
        for member in filter(tarfile.TarInfo.isfile, archive):
            files[member.name] = member
            if _MEMBERS[0].fullmatch(member.name):
                break
        file.read = stream.read
        mask = _read_member(files, lambda name: archive.extractfile(files[name]), reading, read_stream)
    read_to_end(stream)
    return mask


def read_zip(file: Any, reading: Reading, read_stream: ReadStream) -> Mask:
    try:
        with zipfile.ZipFile(file) as archive:
            if all(name.endswith(".npy") for name in archive.namelist()):
                return read_npz(file, archive, reading)
            return _read_member(archive.namelist(), archive.open, reading, read_stream)
    except (RuntimeError, UnicodeError, OverflowError) as error:  # a password, or a compression that Python lacks
        raise InputError(f"it cannot be unpacked here: {error}") from None


def _read_member(
    names: Collection[str], open_member: Callable[[str], Any], reading: Reading, read_stream: ReadStream
) -> Mask:
    visible = [name for name in names if not PurePosixPath(name).name.startswith(".")]
    found = next(filter(None, (list(filter(kind.fullmatch, visible)) for kind in _MEMBERS)), [])
    if any(name.endswith(".rb") for name in visible) and not any("mtx" in name.lower() for name in found):
        raise InputError(f"the archive holds the matrix in {RUTHERFORD_BOEING}")
    if not found:
        raise InputError("the archive holds no matrix and no edge list")
    if len(found) > 1:
        raise InputError(
            f"the archive holds {len(found)} masks, such as {found[0]} and {found[1]}: unpack it and name one"
        )
    # OGB keeps the number of nodes apart, since a node need not have an edge.
    if (counts := found[0].replace("raw/edge.csv", "raw/num-node-list.csv")) != found[0] and counts in names:
        nodes = decompressed(open_member(counts)).read(64).split()
        if len(nodes) != 1 or not nodes[0].isdigit():
            raise InputError(f"the archive holds many graphs, going by {counts}: give one to load_graph")
        reading = reading._replace(shape=reading.shape or (int(nodes[0]),) * 2)
    with naming(found[0]):
        return read_stream(open_member(found[0]), PurePosixPath(found[0]).name, reading)
