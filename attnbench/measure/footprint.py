"""The memory that a kernel takes."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager

from attnbench.devices.device import Device

_LITTLE_CODE = 256 << 10  # bytes


class Footprint:
    """The most that the device's memory in use has grown inside `watching` blocks, apart from compiling.

    If the figure `may_be_low`, a second block can be watched. It starts from what the first one kept.
    """

    def __init__(self, device: Device) -> None:
        self.peak_bytes: int | None = None  # stays None where the system does not say
        self.may_be_low = False  # libraries' code was read in, which hides as much of an earlier peak
        self._device, self._kept, self._code = device, 0, 0
        self._baseline: int | None = None  # None unless a block is being watched
        self._was_collecting = False

    @contextmanager
    def watching(self) -> Iterator[None]:
        self._start()
        try:
            yield
        finally:
            self._stop(is_pause=False)

    @contextmanager
    def watch_stage(self, name: str) -> Iterator[None]:
        if name != "compile" or self._baseline is None:
            yield
            return
        self._stop(is_pause=True)
        try:
            yield
        finally:
            self._start()

    def note_peak(self) -> None:
        """Read the peak so far, before more code is read in."""
        if self._baseline is not None:
            self.peak_bytes = max(self.peak_bytes or 0, self._kept + self._device.memory_peak() - self._baseline)

    def _start(self) -> None:
        self._baseline, self._code = self._device.restart_memory_peak(), self._device.code_bytes()
        if self._baseline is not None:
            self._was_collecting = gc.isenabled()
            gc.disable()  # or an earlier kernel's garbage could make room for this one

    def _stop(self, is_pause: bool) -> None:
        if self._baseline is None:
            return
        if self._was_collecting:
            gc.enable()
        self.note_peak()
        self.may_be_low |= self._device.code_bytes() - self._code > _LITTLE_CODE
        if is_pause or self.may_be_low:  # otherwise nothing follows, and allocators keep their caches for the timing
            self._kept += (self._device.restart_memory_peak() or 0) - self._baseline
        self._baseline = None
