"""Writing a model's attention calls as inputs files, with a sweep that benchmarks them."""

import os
import threading
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from attnbench.api.arrays import unexpanded
from attnbench.errors import InputError
from attnbench.masks.arrays import on_host
from attnbench.pytorch.additive import entries_that_count
from attnbench.pytorch.redirect import Call, Redirect, pass_on
from attnbench.pytorch.sdpa import translate
from attnbench.pytorch.tensors import Arguments

_SWEEP = """\
# Each file holds one attention call of the model. Run them with: attnbench sweep sweep.yaml -o results.jsonl
inputs: "call-*.npz"
backend: {backend}
dtype: [fp32, bf16, fp16, int8]
kernel: [auto, torch-sdpa]
baseline: torch-sdpa
"""


class capture(Redirect):
    """Inside this block, each call of `scaled_dot_product_attention` is also written to `folder`.

    At most `most_calls` files and `most_bytes` bytes are written. `files` lists them, and `skipped` counts the calls
    that were left out.
    """

    def __init__(self, folder: str | os.PathLike[str], most_calls: int = 64, most_bytes: float = 1e9) -> None:
        self.folder, self.most_calls, self._bytes_left = Path(folder).expanduser(), most_calls, most_bytes
        self.files: list[Path] = []
        self.skipped = 0
        self._lock = threading.Lock()

    def __enter__(self) -> Self:
        if (self.folder / "sweep.yaml").exists() or any(self.folder.glob("call-*.npz")):
            raise InputError(f"{self.folder} holds an earlier capture or sweep: remove it, or name another folder")
        self.folder.mkdir(parents=True, exist_ok=True)
        return super().__enter__()

    def attend(self, call: Call, outer: list[Redirect]) -> Tensor:
        out = pass_on(call, outer)
        if not torch.compiler.is_compiling():
            with self._lock, torch.no_grad():
                self.skipped += not (len(self.files) < self.most_calls and out.numel() and self._write(call))
        return out

    def _write(self, call: Call) -> bool:
        try:
            arguments, _ = translate(*call)
        except InputError:
            return False
        if sum(arguments[name].nbytes for name in "qkv") > self._bytes_left:
            return False
        arrays = _as_arrays(arguments)
        if (size := sum(array.nbytes + 512 for array in arrays.values())) > self._bytes_left:  # with their headers
            return False
        path = self.folder / f"call-{len(self.files):04}.npz"
        unfinished = path.with_stem(".unfinished")  # a full disk must not leave half a file for the sweep to find
        try:
            np.savez(unfinished, **arrays)  # type: ignore[arg-type]
            unfinished.replace(path)
        finally:
            unfinished.unlink(missing_ok=True)
        if not self.files:
            (self.folder / "sweep.yaml").write_text(_SWEEP.format(backend="gpu" if arguments["q"].is_cuda else "cpu"))
        self.files.append(path)
        self._bytes_left -= size
        return True


def _as_arrays(arguments: Arguments) -> dict[str, NDArray[Any]]:
    if arguments["bias"] is not None and not (keep := entries_that_count(arguments["bias"])).all():
        arguments["mask"] = keep if arguments["mask"] is None else keep & arguments["mask"]
    arrays = {name: np.asarray(on_host(x)) for name, x in arguments.items() if x is not None}
    return arrays | {name: unexpanded(arrays[name]) for name in arrays.keys() & {"mask", "bias"}}
