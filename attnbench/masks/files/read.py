"""Opening a mask file. Its first bytes say what it is, since downloads and unpacking often leave a wrong name."""

import bz2
import gzip
import io
import lzma
import re
import tarfile
import zlib
from collections.abc import Callable
from pathlib import PurePosixPath
from typing import Any

from attnbench.errors import InputError, naming
from attnbench.masks.arrays import Reading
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


def read_mask(path: str, reading: Reading) -> Mask:
    with stage("read"), naming(path):
        try:
            with open(path, "rb") as file:
                if file.peek().startswith(b"\x93NUMPY"):
                    return read_npy(path)
                if file.peek().startswith(b"PK"):
                    return read_npz(file, reading)
                return _read_stream(file, path, reading)
        except (FileNotFoundError, NotADirectoryError):
            raise FileNotFoundError(f"{path}: no such file") from None
        except IsADirectoryError:
            raise InputError("it is a folder: name a file in it, or list the folder in a sweep's config") from None
        except EOFError:
            raise InputError("the compressed file is cut off: download or copy it again") from None
        except (tarfile.TarError, zlib.error, lzma.LZMAError, OSError) as error:
            if reason := getattr(error, "strerror", None):
                raise InputError(f"it cannot be read: {reason}") from None
            raise InputError(f"the file is damaged or cut off ({error}): download or copy it again") from None


def _read_stream(stream: Any, name: str, reading: Reading) -> Mask:
    head = stream.peek(512)
    for magic, decompress in _DECOMPRESSORS.items():
        if head.startswith(magic):
            return _read_stream(io.BufferedReader(decompress(stream)), name, reading)
    if head[257:262] == b"ustar":
        return _read_archive(stream, reading)
    if not head:
        raise InputError("the file is empty")
    for start, reason in _NOT_MASKS.items():
        if re.match(start, head):
            raise InputError(reason)
    suffixes = PurePosixPath(name.lower()).suffixes
    if ".rb" in suffixes:
        raise InputError(f"it is in {_RUTHERFORD_BOEING}")
    if b"\0" in head[:16]:
        raise InputError("it is not a mask file: the formats are .mtx (also .gz, .bz2, .tar.gz), .smtx, .npy and .npz")
    text = io.TextIOWrapper(stream, encoding="utf-8-sig", errors="replace")
    try:
        is_smtx = ".smtx" in suffixes and b"matrixmarket" not in head.lower()
        return read_smtx(text) if is_smtx else read_matrix_market(text, reading)
    finally:
        text.detach()


def _read_archive(stream: Any, reading: Reading) -> Mask:
    """SuiteSparse keeps the matrix in NAME/NAME.mtx, beside right-hand sides and other auxiliary files."""
    with tarfile.open(fileobj=stream, mode="r:") as archive:
        files: dict[PurePosixPath, tarfile.TarInfo] = {}
        for member in archive:
            path = PurePosixPath(member.name)
            if member.isfile() and not path.name.startswith("."):
                files[path] = member
                if path.name == f"{path.parent.name}.mtx":
                    files = {path: member}
                    break
        matrices = [path for path in files if path.suffix.lower() in (".mtx", ".smtx")]
        if not matrices and any(path.suffix == ".rb" for path in files):
            raise InputError(f"the archive holds the matrix in {_RUTHERFORD_BOEING}")
        if len(matrices) != 1:
            raise InputError(
                f"the archive has no NAME/NAME.mtx, and {len(matrices)} other matrix files: unpack it and name one"
            )
        with naming(str(matrices[0])):
            mask = _read_stream(archive.extractfile(files[matrices[0]]), matrices[0].name, reading)
    while stream.read(1 << 20):  # the checksum comes last
        pass
    return mask
