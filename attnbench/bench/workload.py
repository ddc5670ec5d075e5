"""A case made real: its masks, its problem, its inputs and its gold."""

import base64
import hashlib
from functools import cached_property
from time import perf_counter
from typing import Any

import numpy as np

from attnbench.bench.last_value import LastValue
from attnbench.devices.device import Device
from attnbench.devices.lookup import get_device
from attnbench.errors import InputError, naming
from attnbench.masks.per_head import HeadMasks, load_masks
from attnbench.masks.picture import density_grid
from attnbench.masks.text import files_of
from attnbench.measure.buffers import Buffers
from attnbench.measure.harness import Harness
from attnbench.measure.operations import operation_of
from attnbench.measure.progress import announce
from attnbench.measure.reference import Golds, answer_for, build_reference, compute_golds, reference_bytes, sample_rows
from attnbench.memory import require_memory
from attnbench.problem.build import build_problem, stated_sizes
from attnbench.problem.case import DISTRIBUTIONS, Case
from attnbench.problem.dtypes import INT8
from attnbench.problem.inputs import Arrays, Inputs, draw_inputs, round_inputs
from attnbench.problem.layouts import check_layout
from attnbench.problem.supplied import Supplied, check_supplied, read_supplied
from attnbench.problem.tensors import Tensors
from attnbench.results.record import MaskFields, ProblemFields, digest_of, rounded
from attnbench.stages import record_stages

_THUMBNAIL_SIDE = 32


class Workload:
    """Building one refuses a bad or oversized case. Tensors and gold wait until a kernel needs them."""

    def __init__(self, case: Case, last_masks: LastValue, last_golds: LastValue) -> None:
        self.case, self._last_golds, self._last_harness = case, last_golds, LastValue()
        supplied = None
        if case.inputs not in DISTRIBUTIONS:
            announce("reading the inputs")
            with naming(f"--inputs {case.inputs}"):
                supplied = read_supplied(case.source(case.inputs))
        masks, self.mask_fields = _masks_of(case, supplied, last_masks)
        announce("making the problem")
        problem = self.problem = build_problem(case, masks, supplied)
        operation = self.operation = operation_of(problem)
        self._supplied: Arrays = dict(supplied.arrays) if supplied else {}
        if supplied:
            with naming(f"--inputs {case.inputs}"):
                check_supplied(problem, supplied.arrays, operation.inputs)
        if case.edge_bias == "values":
            self._supplied["edge_bias"] = _edge_values(masks, problem.dtype.summed)
        check_layout(problem, operation.inputs)
        shape = f"batch {problem.batch:,}, {problem.heads:,} heads, {problem.m:,} x {problem.n:,}, d = {problem.d:,}"
        needed = reference_bytes(operation, case.sampled_rows)
        require_memory(needed, f"{case.mask_label}: this problem ({shape}) with its gold")
        hashes = [hashlib.sha256(array.data).hexdigest() for array in self._supplied.values()]
        self.problem_fields = ProblemFields(
            batch=problem.batch,
            heads=problem.heads,
            kv_heads=problem.kv_heads,
            d=problem.d,
            dv=problem.dv,
            scale=problem.scale,
            causal=case.causal or bool(supplied and supplied.causal),
            bias="inputs" if "bias" in self._supplied else case.bias,
            inputs_hash=digest_of(hashes if supplied else [case.inputs, *hashes]) if hashes else case.inputs,
            pairs=problem.pairs,
            flops=operation.flops_a_pair * problem.pairs,
            bytes=operation.least_bytes(),
        )
        self.unused_inputs = supplied.unused if supplied else []
        self.gold_seconds = 0.0

    @cached_property
    def _inputs(self) -> tuple[Arrays, Inputs]:
        """Before and after rounding."""
        announce("making the inputs")
        specs = self.operation.inputs
        unrounded = draw_inputs(self.problem, specs, self.case.inputs, self.case.seed, self._supplied)
        return unrounded, round_inputs(unrounded, specs)

    def harness(self, device: Device) -> Harness:
        def solve() -> tuple[Golds, float]:
            start = perf_counter()
            return compute_golds(self.operation, *self._inputs, device, self.case.sampled_rows), perf_counter() - start

        def build() -> Harness:
            # By content, since a file may have changed after another process left its gold.
            key = repr((self.case.gold_key, self.mask_fields["mask_hash"], self.problem_fields))
            golds, self.gold_seconds = self._last_golds.get(key, solve)
            reference = build_reference(self.operation, self._inputs[1], golds)
            return Harness(self.operation, reference, device, self.case.tolerance)

        return self._last_harness.get(device, build)

    def tensors(self, device: Device) -> Tensors:
        """For running a kernel with no check. int8's output scale is then calibrated on a few rows."""
        inputs, buffers = self._inputs[1], Buffers(self.operation, device)
        if self.problem.dtype is INT8 or self.problem.backward:
            gold = self.operation.gold(inputs, get_device("cpu"), sample_rows(self.problem, 8))
            inputs = answer_for(self.problem, inputs, gold).inputs
        buffers.write(inputs)
        return buffers.scaled(inputs.scales)


def _masks_of(case: Case, supplied: Supplied | None, last_masks: LastValue) -> tuple[HeadMasks, MaskFields]:
    sizes, sources = stated_sizes(case, supplied), [case.source(name) for name in case.mask_names]
    counts = sizes.get("batch"), None if case.head_mask else sizes.get("heads")
    shape = supplied and (supplied.arrays["q"].shape[2], supplied.arrays["k"].shape[2])
    if supplied and not sources:
        with naming(f"--inputs {case.inputs}"):
            return _load(case, supplied.mask, counts, shape)
    # A file or a pattern is the same for any counts, and is read once for all. A rule may tell them apart.
    if all(isinstance(x, str) and not any(file.endswith(".py") for file in files_of(x)) for x in sources):
        counts = None, None
    source = sources if case.head_mask else sources[0]
    return last_masks.get((case.mask_key, counts), lambda: _load(case, source, counts))


def _load(
    case: Case, source: Any, counts: tuple[int | None, int | None], shape: tuple[int, int] | None = None
) -> tuple[HeadMasks, MaskFields]:
    announce("reading the mask")
    reading = {"drop_zeros": case.drop_zeros, "undirected": case.undirected, "self_loops": case.self_loops}
    with record_stages() as seconds:
        loaded = load_masks(source, *counts, shape, keep_values=case.edge_bias == "values", **reading)
    loaded.require_entries()
    masks = loaded.masks * (len(case.head_mask) if len(loaded.masks) == 1 and case.head_mask else 1)
    (m, n), nnz, first_source = masks[0].shape, sum(mask.nnz for mask in masks), source[0] if case.head_mask else source
    shades = np.ceil(255 * density_grid(masks[0], _THUMBNAIL_SIDE, _THUMBNAIL_SIDE)).astype(np.uint8)
    digests = [mask.digest for mask in masks] + (["by batch item"] if loaded.item_masks else [])
    return loaded, MaskFields(
        m=m,
        n=n,
        nnz=nnz,
        sparsity=rounded(1 - nnz / (len(masks) * m * n), 9),
        mask_hash=digests[0] if len(digests) == 1 else digest_of(digests),
        mask_source=first_source if isinstance(first_source, str) else None,
        read_s=rounded(seconds["read"], 4),
        build_s=rounded(seconds["build"], 4),
        thumbnail=base64.b64encode(shades.tobytes()).decode(),
    )


def _edge_values(masks: HeadMasks, dtype: np.dtype[Any]) -> Any:
    assert masks.masks[0].values is not None
    values = masks.masks[0].values[None]
    if not (values <= np.finfo(dtype).max).all():
        raise InputError(f"--edge-bias values: the mask holds NaN, or a value too large for {dtype}")
    return values
