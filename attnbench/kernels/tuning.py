"""Checking `--kernel-arg` values."""

from collections.abc import Mapping
from typing import Any

from attnbench.errors import InputError
from attnbench.kernels.protocol import Kernel


def require_tunable(kernel: Kernel, tuning: Mapping[str, Any]) -> None:
    if unknown := [name for name in tuning if name not in kernel.tunables]:
        raise InputError(f"{kernel.name} has no tuning value {unknown[0]!r}; it has {list(kernel.tunables) or 'none'}")


def whole_numbers(tuning: dict[str, Any], least: int) -> dict[str, int]:
    for name, value in tuning.items():
        if not str(value).isdecimal() or int(value) < least:
            raise InputError(f"{name} must be a whole number from {least} up, not {value!r}")
    return {name: int(value) for name, value in tuning.items()}
