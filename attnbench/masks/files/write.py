"""Saving a mask in the format that the file's name asks for."""

import bz2
import gzip
import io
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from attnbench.errors import InputError
from attnbench.masks.files.smtx import write_smtx
from attnbench.masks.mask import Mask
from attnbench.memory import require_memory
from attnbench.output_files import replacing

Writer = Callable[[Mask, Any], None]


def write_mask(mask: Mask, path: Path) -> None:
    writer = writer_for(path)
    with replacing(path) as file:
        writer(mask, file)


def writer_for(path: Path) -> Writer:
    for suffix, writer in _WRITERS.items():
        if path.name.lower().endswith(suffix):
            return writer
    raise InputError(f"{path}: the name should end in one of {', '.join(_WRITERS)}")


def _write_matrix_market(mask: Mask, file: Any) -> None:
    import scipy.io

    require_memory(48 * mask.nnz, f"writing {mask.nnz:,} entries")
    text = io.BytesIO()  # mmwrite seeks, which a compressed file cannot do
    entries = mask.to_scipy().astype(np.int8)
    scipy.io.mmwrite(text, entries, comment=f" {mask.label!a}", field="pattern", symmetry="general")
    file.write(text.getbuffer())


def _write_gzip(mask: Mask, file: Any) -> None:
    with gzip.GzipFile("", "wb", 6, file, mtime=0) as packed:
        _write_matrix_market(mask, packed)


def _write_bzip2(mask: Mask, file: Any) -> None:
    with bz2.open(file, "wb") as packed:
        _write_matrix_market(mask, packed)


def _write_npz(mask: Mask, file: Any) -> None:
    import scipy.sparse

    scipy.sparse.save_npz(file, mask.to_scipy())


_WRITERS: dict[str, Writer] = {
    ".mtx": _write_matrix_market,
    ".mtx.gz": _write_gzip,
    ".mtx.bz2": _write_bzip2,
    ".smtx": write_smtx,
    ".npy": lambda mask, file: np.save(file, mask.to_dense()),
    ".npz": _write_npz,
}
