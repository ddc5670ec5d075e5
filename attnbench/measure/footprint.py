"""The memory that a kernel takes."""

from collections.abc import Iterator
from contextlib import contextmanager

from attnbench.devices.device import Device


class Footprint:
    """The most that the device's memory in use grows from now on, apart from loading and compiling code."""

    def __init__(self, device: Device) -> None:
        self._device, self._peak, self._compiling = device, 0, False
        self._baseline = device.restart_memory_peak()

    def peak_bytes(self) -> int | None:
        """None where the system does not say."""
        if self._baseline is None:
            return None
        return max(self._peak, self._device.memory_peak() - self._baseline)

    @contextmanager
    def watch_stage(self, name: str) -> Iterator[None]:
        if name != "compile" or self._compiling or self._baseline is None:
            yield
            return
        self._peak, self._compiling = self.peak_bytes() or 0, True
        before = self._device.restart_memory_peak() or 0
        try:
            yield
        finally:
            self._baseline += (self._device.restart_memory_peak() or 0) - before
            self._compiling = False
