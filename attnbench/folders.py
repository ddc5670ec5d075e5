"""Where attnbench keeps things between runs."""

import os
from pathlib import Path


def cache_folder() -> Path:
    import pooch

    return Path(os.environ.get("ATTNBENCH_CACHE") or pooch.os_cache("attnbench")).expanduser()
