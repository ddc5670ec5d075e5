"""Opening a mask file. Its first bytes say what it is, since downloads and unpacking often leave a wrong name."""

import io
import lzma
import re
import tarfile
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import PurePosixPath
from typing import Any

from attnbench.errors import InputError, naming
from attnbench.masks.arrays import Reading
from attnbench.masks.files import archives, edge_list
from attnbench.masks.files.matrix_market import read_matrix_market
from attnbench.masks.files.numpy_files import read_npy
from attnbench.masks.files.smtx import read_smtx
from attnbench.masks.mask import Mask
from attnbench.stages import stage

_NOT_MASKS = {
    rb"(?i)\s*<(!doctype|html|head|body|\?xml)": "it is a web page, not a matrix: the download probably failed",
    rb"version https://git-lfs": "it is a Git LFS pointer, not the file itself: run `git lfs pull`",
    rb"MATLAB \d": "it is a MATLAB file: download the matrix in Matrix Market form instead",
    rb"\xff\xfe|\xfe\xff": "it is UTF-16 text: save it as UTF-8",
}


def read_mask(path: str, reading: Reading) -> Mask:
    with stage("read"), naming(path), _opened(path) as file:
        if file.peek().startswith(b"\x93NUMPY"):
            return read_npy(path)
        if file.peek().startswith(b"PK"):
            return archives.read_zip(file, reading, _read_stream)
        return _read_stream(file, path, reading)


def require_whole_archive(path: str) -> None:
    """Refuse a download that is not a compressed tar file with the right checksum."""
    with _opened(path) as file:
        stream = archives.decompressed(file)
        _refuse_known_mistakes(head := stream.peek(512))
        if not archives.is_tar(head):
            raise InputError("it is not an archive")
        archives.read_to_end(stream)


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


def _refuse_known_mistakes(head: bytes) -> None:
    if not head:
        raise InputError("the file is empty")
    for start, reason in _NOT_MASKS.items():
        if re.match(start, head):
            raise InputError(reason)


def _read_stream(stream: Any, name: str, reading: Reading) -> Mask:
    stream = archives.decompressed(stream)
    head = stream.peek(512)
    if archives.is_tar(head):
        return archives.read_tar(stream, reading, _read_stream)
    _refuse_known_mistakes(head)
    suffixes = PurePosixPath(name.lower()).suffixes
    if ".rb" in suffixes:
        raise InputError(f"it is in {archives.RUTHERFORD_BOEING}")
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
