"""`suitesparse:Group/Name`: a matrix of the SuiteSparse Matrix Collection, downloaded once."""

import os
import re
from pathlib import Path

from attnbench.errors import InputError, TooLargeError, naming
from attnbench.folders import cache_folder
from attnbench.masks.arrays import Reading
from attnbench.masks.files.read import read_mask, require_whole_archive
from attnbench.masks.mask import Mask
from attnbench.output_files import replacing
from attnbench.stages import stage

PREFIX = "suitesparse:"
_DEFAULT_URL = "https://sparse.tamu.edu/MM"
_TIMEOUT_SECONDS = 30  # of silence, not for the whole transfer


def load_suitesparse(source: str, reading: Reading) -> Mask:
    name = source[len(PREFIX) :].strip()
    with naming(source):
        if not re.fullmatch(r"\w[\w.+-]*/\w[\w.+-]*", name, re.ASCII):
            raise InputError("give the matrix's group and name, as in suitesparse:HB/bcsstk33")
        path = cache_folder() / "suitesparse" / f"{name}.tar.gz"
        url = f"{(os.environ.get('ATTNBENCH_SUITESPARSE_URL') or _DEFAULT_URL).rstrip('/')}/{name}.tar.gz"
        if not os.path.exists(path):
            with stage("download"):
                _download(url, path)
        try:
            return read_mask(str(path), reading)
        except TooLargeError:
            raise
        except InputError as error:
            # It stays, since it may be the only copy, or merely out of this user's reach.
            raise type(error)(f"{error}; once that file is deleted, it will be downloaded again") from None


def _download(url: str, path: Path) -> None:
    import pooch
    import requests
    from rich.console import Console
    from rich.text import Text

    try:
        path.parent.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(f"{path.parent} cannot be made ({error.strerror}): set ATTNBENCH_CACHE to a folder") from None
    with replacing(path) as file, Console(stderr=True).status(Text(f"downloading {url}")):
        try:
            pooch.HTTPDownloader(chunk_size=1 << 20, timeout=_TIMEOUT_SECONDS)(url, file, None)
        except requests.HTTPError as error:
            if error.response is not None and error.response.status_code == 404:
                raise InputError(f"there is no such matrix (404 from {url}); names are case-sensitive") from None
            raise InputError(f"the server refused the download: {error}") from None
        except requests.exceptions.ChunkedEncodingError:
            raise InputError(f"the transfer of {url} was cut off: try again") from None
        except requests.RequestException as error:
            raise InputError(
                f"{url} cannot be reached ({type(error).__name__}): check the network, "
                f"set ATTNBENCH_SUITESPARSE_URL to a mirror, or put the file at {path}"
            ) from None
        file.flush()
        try:
            require_whole_archive(file.name)
        except InputError as error:
            raise InputError(f"the copy of {url} was discarded: {error}") from None
