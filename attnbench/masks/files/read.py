"""Opening a mask file. Its first bytes say what it is, since downloads and unpacking often leave a wrong name."""

import bz2
import gzip
import io
import lzma
import re
import tarfile
import zipfile
import zlib
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from pathlib import PurePosixPath
from types import SimpleNamespace
from typing import Any

from attnbench.errors import InputError, naming
from attnbench.masks.arrays import Reading
from attnbench.masks.files import edge_list
from attnbench.masks.files.matrix_market import read_matrix_market
from attnbench.masks.files.numpy_files import read_npy, read_npz
from attnbench.masks.files.smtx import read_smtx
from attnbench.masks.mask import Mask
from attnbench.stages import stage

_DECOMPRESSORS: dict[bytes, Callable[[Any], Any]] = {b"\x1f\x8b": gzip.open, b"BZh": bz2.open, b"\xfd7zXZ": lzma.open}
_NOT_MASKS = {
    rb"(?i)\s*<(!doctype|html|head|body|\?xml)": "it is a web page, not a matrix: the download probably failed",
    rb"version https://git-lfs": "it is a Git LFS pointer, not the file itself: run `git lfs pull`",
    rb"MATLAB \d": "it is a MATLAB file: download the matrix in Matrix Market form instead",
    rb"\xff\xfe|\xfe\xff": "it is UTF-16 text: save it as UTF-8",
}
_RUTHERFORD_BOEING = "Rutherford-Boeing form: download the Matrix Market form instead"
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
_LARGEST_TAR_READ = 1 << 24


def read_mask(path: str, reading: Reading) -> Mask:
    with stage("read"), naming(path), _opened(path) as file:
        if file.peek().startswith(b"\x93NUMPY"):
            return read_npy(path)
        if file.peek().startswith(b"PK"):
            return _read_zip(file, reading)
        return _read_stream(file, path, reading)


def require_whole_archive(path: str) -> None:
    """Refuse a download that is not a compressed tar file with the right checksum."""
    with _opened(path) as file:
        stream = _decompressed(file)
        _refuse_known_mistakes(head := stream.peek(512))
        if not _is_tar(head):
            raise InputError("it is not an archive")
        _read_to_end(stream)


@contextmanager
def _opened(path: str) -> Iterator[Any]:
    """The file, with the system's and the decompressors' errors put into words."""
    try:
        with open(path, "rb") as file:
            yield file
    except (FileNotFoundError, NotADirectoryError):
        raise FileNotFoundError(f"{path}: no such file") from None
    except IsADirectoryError:
        raise InputError("it is a folder: name a file in it, or give the folder to `attnbench sweep --mask`") from None
    except EOFError:
        raise InputError("the compressed file is cut off: download or copy it again") from None
    except (tarfile.TarError, zipfile.BadZipFile, zlib.error, lzma.LZMAError, OSError) as error:
        if reason := getattr(error, "strerror", None):
            raise InputError(f"it cannot be read: {reason}") from None
        raise InputError(f"the file is damaged or cut off ({error}): download or copy it again") from None


def _is_tar(head: bytes) -> bool:
    return head[257:262] == b"ustar"


def _read_to_end(stream: Any) -> None:
    """A compressed file's checksum comes last."""
    while stream.read(1 << 20):
        pass


def _refuse_known_mistakes(head: bytes) -> None:
    if not head:
        raise InputError("the file is empty")
    for start, reason in _NOT_MASKS.items():
        if re.match(start, head):
            raise InputError(reason)


def _decompressed(stream: Any) -> Any:
    for magic, decompress in _DECOMPRESSORS.items():
        if stream.peek(8).startswith(magic):
            return _decompressed(io.BufferedReader(decompress(stream)))
    return stream


def _read_stream(stream: Any, name: str, reading: Reading) -> Mask:
    stream = _decompressed(stream)
    head = stream.peek(512)
    if _is_tar(head):
        return _read_tar(stream, reading)
    _refuse_known_mistakes(head)
    suffixes = PurePosixPath(name.lower()).suffixes
    if ".rb" in suffixes:
        raise InputError(f"it is in {_RUTHERFORD_BOEING}")
    if b"\0" in head[:16]:
        raise InputError(
            "it is not a mask file: the formats are .mtx, .smtx, edge lists, their archives, .npy and .npz"
        )
    text = io.TextIOWrapper(stream, encoding="utf-8-sig", errors="replace")
    try:
        if b"matrixmarket" not in head.lower():
            if ".smtx" in suffixes:
                return read_smtx(text)
            if ".mtx" not in suffixes and set(suffixes) & set(edge_list.SUFFIXES):
                return edge_list.read_edge_list(text, reading)
        return read_matrix_market(text, reading)
    finally:
        text.detach()


def _read_tar(stream: Any, reading: Reading) -> Mask:
    def read(size: int) -> bytes:
        if size > _LARGEST_TAR_READ:  # tarfile reads a member's name whole, whatever its length
            raise tarfile.ReadError(f"a header of {size:,} bytes")
        return stream.read(size)

    bounded: Any = SimpleNamespace(read=read, seek=stream.seek, tell=stream.tell, seekable=stream.seekable)
    with tarfile.open(fileobj=bounded, mode="r:") as archive:
        files: dict[str, tarfile.TarInfo] = {}
        for member in filter(tarfile.TarInfo.isfile, archive):
            files[member.name] = member
            if _MEMBERS[0].fullmatch(member.name):
                break
        mask = _read_member(files, lambda name: archive.extractfile(files[name]), reading)
    _read_to_end(stream)
    return mask


def _read_zip(file: Any, reading: Reading) -> Mask:
    try:
        with zipfile.ZipFile(file) as archive:
            if all(name.endswith(".npy") for name in archive.namelist()):
                return read_npz(file, archive, reading)
            return _read_member(archive.namelist(), lambda name: io.BufferedReader(archive.open(name)), reading)  # type: ignore[type-var]
    except (RuntimeError, UnicodeError, OverflowError) as error:  # a password, or a compression that Python lacks
        raise InputError(f"it cannot be unpacked here: {error}") from None


def _read_member(names: Collection[str], open_member: Callable[[str], Any], reading: Reading) -> Mask:
    visible = [name for name in names if not PurePosixPath(name).name.startswith(".")]
    found = next(filter(None, (list(filter(kind.fullmatch, visible)) for kind in _MEMBERS)), [])
    if any(name.endswith(".rb") for name in visible) and not any("mtx" in name.lower() for name in found):
        raise InputError(f"the archive holds the matrix in {_RUTHERFORD_BOEING}")
    if not found:
        raise InputError("the archive holds no matrix and no edge list")
    if len(found) > 1:
        raise InputError(
            f"the archive holds {len(found)} masks, such as {found[0]} and {found[1]}: unpack it and name one"
        )
    # OGB keeps the number of nodes apart, since a node need not have an edge.
    if (counts := found[0].replace("raw/edge.csv", "raw/num-node-list.csv")) != found[0] and counts in names:
        nodes = _decompressed(open_member(counts)).read(64).split()
        if len(nodes) != 1 or not nodes[0].isdigit():
            raise InputError(f"the archive holds many graphs, going by {counts}: give one to load_graph")
        reading = reading._replace(shape=reading.shape or (int(nodes[0]),) * 2)
    with naming(found[0]):
        return _read_stream(open_member(found[0]), PurePosixPath(found[0]).name, reading)
