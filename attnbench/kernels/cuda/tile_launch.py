"""Launching tile.cu, hopper.cu and tile_backward.cu, and choosing the height of their windows."""

import struct
from dataclasses import replace
from functools import partial
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from attnbench.kernels.cuda.backward import add_backward, backward_helpers
from attnbench.kernels.cuda.key_tiles import TILE_KEYS
from attnbench.kernels.cuda.launches import Launcher, Launches, as_struct, strides_of
from attnbench.kernels.cuda.plan_tables import transposed
from attnbench.kernels.cuda.program import Program
from attnbench.kernels.cuda.runtime import Gpu, Specs
from attnbench.kernels.cuda.tile_blocks import backward_programs, forward_program
from attnbench.kernels.cuda.tile_plan import TilePlan, plan_tiles
from attnbench.kernels.cuda.variant import CHUNK, SCORE_TERMS, Flag, Variant, align_program, merge_program
from attnbench.kernels.plan.windows import plan_windows, sample_windows
from attnbench.kernels.protocol import Prepared
from attnbench.masks.mask import Mask
from attnbench.problem.problem import Problem
from attnbench.problem.tensors import Tensors
from attnbench.stages import stage

_SHORT_WINDOW_COST = 1.2  # of a place in a window of 64 rows against one of 128, which reads K and V half as often
_SELF_CHECK_PIECE = 3  # tiles


def places_for_entry(problem: Problem, height: int, exact: bool = False) -> float:
    """The scores that windows of this height compute for each one kept: from a sample, unless `exact`."""
    places = entries = 0.0
    for mask, items, heads, _ in problem.mask_groups:
        tiles = mask.cached(("GPU tiles", height, exact), partial(_count_tiles, mask, height, exact))
        places += len(items) * len(heads) * tiles * height * TILE_KEYS
        entries += len(items) * len(heads) * mask.nnz
    return places / max(1, entries)


def _count_tiles(mask: Mask, height: int, exact: bool) -> float:
    with stage("plan"):
        windows, weights = (plan_windows(mask, height), 1) if exact else sample_windows(mask, height)[:2]
    return float((weights * -(-windows.key_counts // TILE_KEYS)).sum())


def tall_windows_pay(problem: Problem, specs: Specs) -> bool:
    """Whether windows of 128 rows are enough to fill the GPU, and nearly as full as those of 64."""
    if problem.batch * problem.heads * -(-problem.m // 128) < specs.processors:
        return False
    return places_for_entry(problem, 128) <= _SHORT_WINDOW_COST * places_for_entry(problem, 64)


class TileLauncher(Launcher):
    def __init__(self, gpu: Gpu, problem: Problem, kernel: str, height: int, longest: int | None = None) -> None:
        super().__init__(gpu, problem)
        self._kernel, self._height = kernel, height
        self._plans = [plan_tiles(gpu, problem, height, longest)]
        if problem.backward:
            self._plans.append(plan_tiles(gpu, transposed(problem), height, longest))

    def for_self_check(self, problem: Problem) -> Self:
        return type(self)(self.gpu, problem, self._kernel, self._height, _SELF_CHECK_PIECE)

    @staticmethod
    def programs(variant: Variant, specs: Specs) -> list[Program]:
        copies = [align_program(variant.dtype, variant.d if x in ("q", "k") else variant.dv) for x in variant.copied]
        if Flag.BACKWARD in variant.flags:
            passes = [backward_programs(variant.of_pass(x), specs.shared_bytes) for x in (False, True)]
            return [*passes[0], *passes[1], *backward_helpers(variant), *copies]
        return [forward_program(variant, specs.shared_bytes), merge_program(variant), *copies]

    def variant_for(self, tensors: Tensors) -> Variant:
        problem, alignment = self.problem, min(map(self.alignment, self.outputs(tensors)))
        copied = tuple(name for name, array in self.inputs(tensors).items() if not self._is_in_chunks(array))
        sign, _ = self._sign_and_scale(tensors)
        shape = problem.dtype, problem.d, problem.dv
        return Variant(self._kernel, *shape, self.flags, alignment, self._height, sign, copied)

    def _is_in_chunks(self, array: Any) -> bool:
        return self.alignment(array) == CHUNK and abs(strides_of(array)[2]) < 2**31

    def _sign_and_scale(self, tensors: Tensors) -> tuple[int, float]:
        """With no terms, the forward kernels take a row's maximum and mask it before they scale: both need a scale
        that is positive."""
        scale = self.score_scale(tensors)
        if self.flags & (SCORE_TERMS | Flag.BACKWARD):
            return 1, scale
        return (1 if scale > 0 else -1, abs(scale)) if abs(scale) > 1e-37 else (0, 1)

    def bind(self, variant: Variant, tensors: Tensors) -> Prepared:
        launches, plan, shared_limit = Launches(self.gpu, self.problem), self._plans[0], self.gpu.specs.shared_bytes
        tensors = replace(tensors, **{name: launches.aligned_copy(getattr(tensors, name)) for name in variant.copied})
        _, scale = self._sign_and_scale(tensors)

        def add(program: Program, plan: TilePlan, *arguments: Any) -> None:
            launches.add(
                program, plan.jobs, *arguments, as_struct(struct.pack("5Q", *map(launches.address, plan.arrays)))
            )

        if self.problem.backward:
            operands = launches.operands(tensors, scale)

            def add_pass(by_keys: bool, backward: NDArray[np.void]) -> None:
                for program in backward_programs(variant.of_pass(by_keys), shared_limit):
                    add(program, self._plans[by_keys], operands, backward)

            add_backward(launches, variant, tensors, operands, self._plans, add_pass)
        else:
            operands = launches.operands(tensors, scale, plan.slots)
            add(forward_program(variant, shared_limit), plan, operands)
            launches.merge(variant, operands, plan.cuts)
        return launches.prepared(f"{self._height} rows, fill {plan.fill:.2f}")
