"""The hardware and software that a result was measured on."""

import platform
from contextlib import suppress
from functools import cache
from importlib.metadata import PackageNotFoundError, version
from typing import Any

from attnbench.cores import usable_cores
from attnbench.devices.cpu import processor_name
from attnbench.results.record import digest_of

_PACKAGES = {"attnbench": (), "numpy": (), "numba": (), "torch": (), "cupy": ("cupy-cuda13x", "cupy-cuda12x")}


@cache
def describe_machine() -> dict[str, Any]:
    """The record's fields. Versions come from the packages' metadata, since importing them takes seconds."""
    hardware = {"host": platform.node(), "cpu": processor_name(), "cores": usable_cores()}
    found = {"machine": digest_of(hardware.values()), **hardware}
    found |= {"os": f"{platform.system()} {platform.release()}", "python": platform.python_version()}
    for name, aliases in _PACKAGES.items():
        for distribution in (name, *aliases):
            with suppress(PackageNotFoundError):
                found[name] = version(distribution)
    return found
