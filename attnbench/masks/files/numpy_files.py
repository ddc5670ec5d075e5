"""NumPy's .npy and SciPy's .npz."""

import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from typing import IO

import numpy as np

from attnbench.errors import InputError
from attnbench.masks.arrays import Reading, from_array, from_sparse
from attnbench.masks.mask import Mask
from attnbench.memory import require_memory
from attnbench.stages import stage


def read_npy(path: str) -> Mask:
    with _as_damage("a plain NumPy array"):
        array = np.load(path, mmap_mode="r", allow_pickle=False)
    with stage("build"):
        return from_array(array)


def read_npz(file: IO[bytes], archive: zipfile.ZipFile, reading: Reading) -> Mask:
    import scipy.sparse

    if "format.npy" not in archive.namelist():
        raise InputError(
            "it holds no SciPy sparse matrix: save one with scipy.sparse.save_npz, or a boolean array with numpy.save"
        )
    require_memory(2 * sum(member.file_size for member in archive.infolist()), "unpacking it")
    with _as_damage("a SciPy sparse matrix"):
        file.seek(0)
        matrix = scipy.sparse.load_npz(file)
    with stage("build"):
        return from_sparse(matrix, reading)


@contextmanager
def _as_damage(expected: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # a damaged header makes these loaders raise a dozen different types
        raise InputError(f"the file is cut off or damaged, or is not {expected} ({error})") from None
