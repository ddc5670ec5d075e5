"""A case made real: its masks, its problem, its inputs and its gold."""

import base64
import hashlib
from functools import cached_property
from time import perf_counter
from typing import Any, NamedTuple

import numpy as np

from attnbench.bench.shelf import Shelf
from attnbench.devices.device import Device
from attnbench.devices.lookup import get_device
from attnbench.errors import naming
from attnbench.masks.load import load_mask
from attnbench.masks.mask import Mask
from attnbench.masks.picture import density_grid
from attnbench.measure.exam import Exam, place
from attnbench.measure.progress import announce
from attnbench.measure.rates import least_bytes, useful_flops
from attnbench.measure.reference import Reference, answer_for, build_reference, reference_bytes, sample_rows
from attnbench.memory import require_memory
from attnbench.problem.build import build_problem
from attnbench.problem.case import DISTRIBUTIONS, Case
from attnbench.problem.dtypes import INT8
from attnbench.problem.inputs import Inputs, draw_inputs, read_inputs, round_inputs
from attnbench.problem.layouts import tensor_bytes
from attnbench.problem.tensors import Tensors
from attnbench.results.record import digest_of, figure
from attnbench.stages import record_stages

_THUMBNAIL_SIDE = 32


class Loaded(NamedTuple):
    masks: tuple[Mask, ...]
    fields: dict[str, Any]  # of the record


def load_masks(case: Case) -> Loaded:
    announce("reading the mask")
    with record_stages() as seconds:
        distinct = {name: load_mask(case.source(name), case.drop_zeros) for name in dict.fromkeys(case.mask_names)}
    masks = tuple(distinct[name] for name in case.mask_names)
    (m, n), nnz, source = masks[0].shape, sum(mask.nnz for mask in masks), case.source(case.mask_names[0])
    shades = np.ceil(255 * density_grid(masks[0], _THUMBNAIL_SIDE, _THUMBNAIL_SIDE)).astype(np.uint8)
    fields = {
        "m": m,
        "n": n,
        "nnz": nnz,
        "sparsity": figure(1 - nnz / (len(masks) * m * n), 9),
        "mask_hash": masks[0].digest if len(masks) == 1 else digest_of(mask.digest for mask in masks),
        "mask_source": source if isinstance(source, str) else None,
        "thumbnail": base64.b64encode(shades.tobytes()).decode(),
        "read_s": figure(seconds["read"], 4),
        "build_s": figure(seconds["build"], 4),
    }
    return Loaded(masks, fields)


class Workload:
    """Building one refuses a bad or oversized case. Tensors and gold wait until a kernel needs them."""

    def __init__(self, case: Case, masks: Shelf, golds: Shelf) -> None:
        self.case, self._golds, self._exam = case, golds, Shelf()
        loaded = masks.get(case.mask_key, lambda: load_masks(case))
        announce("making the problem")
        self._supplied, inputs_hash = None, case.inputs
        if case.inputs not in DISTRIBUTIONS:
            with naming(f"--inputs {case.inputs}"):
                self._supplied = read_inputs(case.source(case.inputs))
            inputs_hash = digest_of(hashlib.sha256(array.data).hexdigest() for array in self._supplied.arrays)
        problem = self.problem = build_problem(case, loaded.masks, self._supplied)
        sizes = {name: getattr(problem, name) for name in ("batch", "heads", "kv_heads", "d", "dv")}
        needed = reference_bytes(problem, case.sampled_rows) + tensor_bytes(problem)
        shape = f"batch {problem.batch:,}, {problem.heads:,} heads, {problem.m:,} x {problem.n:,}, d = {problem.d:,}"
        require_memory(needed, f"{case.mask_label}: this problem ({shape}) with its gold")
        work = {"pairs": problem.pairs, "flops": useful_flops(problem), "bytes": least_bytes(problem)}
        self.fields = loaded.fields | sizes | work | {"scale": problem.scale, "inputs_hash": inputs_hash}
        self.gold_seconds = 0.0

    @cached_property
    def _both_inputs(self) -> tuple[Inputs, Inputs]:
        announce("making the inputs")
        unrounded = self._supplied or draw_inputs(self.problem, self.case.inputs, self.case.seed)
        return unrounded, round_inputs(unrounded, self.problem.dtype)

    def exam(self, device: Device) -> Exam:
        unrounded, inputs = self._both_inputs

        def solve() -> tuple[Reference, float]:
            start = perf_counter()
            reference = build_reference(self.problem, unrounded, inputs, device, self.case.sampled_rows)
            return reference, perf_counter() - start

        reference, self.gold_seconds = self._golds.get(self.case.gold_key, solve)
        return self._exam.get(device, lambda: Exam(self.problem, inputs, reference, device, self.case.tolerance))

    def tensors(self, device: Device) -> Tensors:
        """For running a kernel with no check. int8's output scale is then calibrated on a few rows."""
        inputs = self._both_inputs[1]
        scales = inputs.scales
        if self.problem.dtype is INT8:
            scales = answer_for(self.problem, inputs, get_device("cpu"), sample_rows(self.problem, 8)).scales
        return place(self.problem, inputs, scales, device)
