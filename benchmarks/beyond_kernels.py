"""What no sweep measures: reading, planning, awkward masks and the cost of a call. Needs the torch extra."""

import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import scipy.io
import torch

import attnbench
from attnbench.kernels.plan.windows import plan_windows


def median_seconds(*calls: Callable[[], Any], rounds: int, inner: int = 1) -> list[float]:
    """The calls take turns, so that a drifting machine does not favour one."""
    times: list[list[float]] = [[] for _ in calls]
    for _ in range(rounds):
        for call, own in zip(calls, times, strict=True):
            start = time.perf_counter()
            for _ in range(inner):
                call()
            own.append((time.perf_counter() - start) / inner)
    return [statistics.median(own) for own in times]


def command_seconds(*words: object) -> float:
    command = [sys.executable, "-m", "attnbench", *map(str, words)]
    return median_seconds(partial(subprocess.run, command, check=True, capture_output=True), rounds=1)[0]


def graphs(folder: Path) -> None:
    for nodes in (160_000, 1_600_000):
        path = folder / f"{nodes}.mtx"
        command_seconds("mask", "write", f"powerlaw:n={nodes},degree=32", "-o", path)
        reads = partial(attnbench.load_mask, path), lambda path=path: scipy.io.mmread(path, spmatrix=False).tocsr()
        ours, theirs = median_seconds(*reads, rounds=3)
        show = command_seconds("mask", "show", path)
        auto, peer = attnbench.run(path, kernel=["auto", "torch-sparse"], isolate=True)
        print(
            f"{auto['nnz']:,} entries: load {ours:.2f} s (SciPy {theirs:.2f} s), mask show {show:.1f} s, plan "
            f"{auto['plan_s']:.2f} s, gold {auto['gold_s']:.1f} s, auto {auto['median_ms']:.0f} ms, "
            f"torch-sparse {peer['median_ms']:.0f} ms"
        )


def awkward_masks() -> None:
    n, random = 16384, np.random.default_rng(0)
    q, k, v = (x.numpy() for x in torch.randn(3, 4, n, 64))  # PyTorch aligns to cache lines
    band = attnbench.load_mask(f"window:n={n},radius=128")
    shuffled = band.to_scipy()[random.permutation(n)][:, random.permutation(n)]
    plain, mixed_up = median_seconds(
        *(attnbench.prepare(q, k, v, mask) for mask in (band, shuffled)), rounds=15, inner=5
    )
    print(f"band {1e3 * plain:.1f} ms, shuffled {1e3 * mixed_up:.1f} ms: {mixed_up / plain:.2f}x")
    for result in attnbench.run(
        f"{band.label}+random:density=0.002", heads=4, kernel=["auto", "numba-tile", "numba-rows"]
    ):
        print(f"band and scattered keys: {result['kernel']} {result['median_ms']:.1f} ms")
    grid = attnbench.load_mask("neighborhood:side=96,radius=6")
    print(f"fill of a 96 x 96 grid at 64 rows: {plan_windows(grid, 64).fill:.3f}")


def calls_in_a_loop() -> None:
    for n in (8, 64, 128, 512):
        tensors = torch.randn(3, 1, 1, n, 64)
        arrays = list(tensors.numpy())
        peer = partial(torch.nn.functional.scaled_dot_product_attention, *tensors)
        times = []
        for call in (partial(attnbench.attention, *arrays), attnbench.prepare(*arrays), peer):
            times += median_seconds(call, rounds=15, inner=100)
            time.sleep(0.1)  # its threads stop spinning
        print("n = {}: attention {:.1f} us, prepared {:.1f} us, PyTorch {:.1f} us".format(n, *(1e6 * t for t in times)))


def first_calls() -> None:
    """Every call of a series has a new length or a new mask."""
    q, k, v = tensors = torch.randn(3, 1, 12, 1024, 64)
    series = {
        "one query, 100 to 1,024 keys": [(q[:, :, :1], k[:, :, :n], v[:, :, :n], None) for n in range(100, 1025, 4)],
        "dense, n from 64 to 400": [(*tensors[..., :n, :], None) for n in range(64, 401, 8)],
        "random masks, n = 512, 10% kept": [(*tensors[..., :512, :], x) for x in torch.rand(16, 512, 512) < 0.1],
    }

    def one_by_one(attend: Callable[..., Any], calls: list[Any]) -> None:
        for call in calls:
            attend(*call)

    for name, calls in series.items():
        arrays = [[None if x is None else x.numpy() for x in call] for call in calls]
        times = []
        for attend, given in (attnbench.attention, arrays), (torch.nn.functional.scaled_dot_product_attention, calls):
            times += median_seconds(partial(one_by_one, attend, given), rounds=7)
            time.sleep(0.1)
        print("{}: attention {:.0f} us, PyTorch {:.0f} us".format(name, *(1e6 * t / len(calls) for t in times)))


if __name__ == "__main__":
    calls_in_a_loop()
    first_calls()
    awkward_masks()
    with tempfile.TemporaryDirectory() as scratch:
        graphs(Path(scratch))
