"""A device's peak arithmetic rates and bandwidth, measured once and kept for the roofline."""

import json
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from pydantic import BaseModel, PositiveFloat, TypeAdapter, ValidationError

from attnbench.devices.device import Device
from attnbench.errors import InputError
from attnbench.folders import cache_folder
from attnbench.kernels.cuda.runtime import current_gpu
from attnbench.kernels.protocol import Prepared
from attnbench.output_files import replacing
from attnbench.problem.dtypes import DTYPES

_GPU_SAMPLES = 8


class Peaks(BaseModel):
    device: str
    threads: int | None  # None on a GPU
    gflops: dict[str, PositiveFloat]  # by type
    gbps: PositiveFloat

    def suits(self, result: Mapping[str, Any]) -> bool:
        return self.device == result["device"] and self.threads in (None, result["threads"])


def measure_peaks(device: Device, threads: int) -> Peaks:
    if device.backend == "gpu":
        peaks = library_peaks(device, side=4096, copied_bytes=1 << 29)
        if current_gpu().specs.capability >= (8, 0):
            # Tensor cores take TF32 at half the rate of fp16, and three such products make one of fp32.
            peaks.gflops["fp32"] = max(peaks.gflops["fp32"], peaks.gflops["fp16"] / 2 / 3)
        return peaks
    from attnbench.kernels.cpu.peak import bandwidth_gbps, peak_gflops

    gflops = {name: peak_gflops(name, threads) for name in DTYPES}
    return Peaks(device=device.describe()["device"], threads=threads, gflops=gflops, gbps=bandwidth_gbps(threads))


def library_peaks(device: Device, side: int, copied_bytes: int) -> Peaks:
    """The array library's large matrix product and copy. It has no product for bf16 or int8."""

    def seconds(call: Callable[[], Any]) -> float:
        call()
        stopwatch = device.stopwatch(Prepared(call), "warm")
        return min(stopwatch.sample() for _ in range(_GPU_SAMPLES)) / 1e3

    def product_gflops(name: str) -> float:
        # Not zeros, which draw less power and so run at a higher clock.
        a, b, c = (device.xp.random.default_rng(0).random((3, side, side)) - 0.5).astype(DTYPES[name].stored)
        return 2 * side**3 / seconds(lambda: device.xp.matmul(a, b, out=c)) / 1e9

    device.require_memory(max(2 * copied_bytes, 72 * side**2), "measuring the peaks")
    gflops = {name: product_gflops(name) for name in ("fp64", "fp32", "fp16")}
    source, target = device.xp.ones((2, copied_bytes), "u1")
    gbps = 2 * copied_bytes / seconds(lambda: device.xp.copyto(target, source)) / 1e9
    return Peaks(device=device.describe()["device"], threads=None, gflops=gflops, gbps=gbps)


def kept_peaks_file() -> Path:
    return cache_folder() / "peaks.json"


def read_peaks(path: Path) -> list[Peaks]:
    """From what `attnbench machine --format json` prints, or `keep_peaks` writes."""
    try:
        return TypeAdapter(list[Peaks]).validate_python(json.loads(path.read_bytes())["peaks"])
    except (ValidationError, ValueError, KeyError, TypeError):
        raise InputError(f"{path} does not hold the output of `attnbench machine --format json`") from None


def kept_peaks() -> list[Peaks]:
    try:
        return read_peaks(kept_peaks_file())
    except (OSError, InputError):
        return []  # a cache: the next measurement replaces it


def keep_peaks(measured: list[Peaks]) -> None:
    latest = {(peaks.device, peaks.threads): peaks for peaks in (*kept_peaks(), *measured)}
    with replacing(kept_peaks_file()) as file:
        file.write(json.dumps({"peaks": [peaks.model_dump() for peaks in latest.values()]}).encode())
