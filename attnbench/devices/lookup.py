"""Finding the device of a backend."""

from functools import cache

from attnbench.devices.cpu import CpuDevice
from attnbench.devices.device import Device
from attnbench.errors import InputError
from attnbench.kernels.protocol import Backend

BACKENDS: tuple[Backend, ...] = ("gpu", "cpu")  # the GPU first, so that it is the one to compute a shared gold


def get_device(backend: Backend) -> Device:
    """Raises InputError with the reason if the backend cannot be had."""
    if isinstance(found := _look_for(backend), str):
        raise InputError(found)
    return found


def why_unavailable(backend: Backend) -> str | None:
    return found if isinstance(found := _look_for(backend), str) else None


@cache
def _look_for(backend: Backend) -> Device | str:
    if backend == "cpu":
        return CpuDevice()
    from attnbench.devices.gpu import GpuDevice

    try:
        return GpuDevice()
    except InputError as error:
        return str(error)
