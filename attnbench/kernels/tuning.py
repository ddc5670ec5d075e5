"""Checking `--kernel-arg` values."""

from typing import Any

from attnbench.errors import InputError


def whole_numbers(tuning: dict[str, Any], least: int) -> dict[str, int]:
    for name, value in tuning.items():
        if not str(value).isdecimal() or int(value) < least:
            raise InputError(f"{name} must be a whole number from {least} up, not {value!r}")
    return {name: int(value) for name, value in tuning.items()}
