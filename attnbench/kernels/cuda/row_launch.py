"""Launching rows.cu and rows_backward.cu: how threads share a row's channels."""

import struct
from functools import cache
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from attnbench.kernels.cuda.backward import add_backward, backward_helpers
from attnbench.kernels.cuda.launches import Launcher, Launches, as_struct
from attnbench.kernels.cuda.program import Program
from attnbench.kernels.cuda.row_plan import RowPlan, plan_rows
from attnbench.kernels.cuda.runtime import Gpu, Specs
from attnbench.kernels.cuda.variant import CHUNK, SCORE_TERMS, Flag, Variant, merge_program
from attnbench.kernels.protocol import Prepared
from attnbench.problem.dtypes import FP64, INT8
from attnbench.problem.problem import Problem
from attnbench.problem.tensors import Tensors

_MOST_LANES = 256
_SELF_CHECK_PIECE = 64  # keys


class RowProgram(NamedTuple):
    program: Program
    pieces_in_block: int
    slices: int  # of the result's columns, each with blocks of its own


@cache
def row_program(variant: Variant) -> RowProgram:
    """The forward kernel, or one pass of the backward one."""
    dtype, alignment, backward = variant.dtype, variant.alignment, Flag.BACKWARD in variant.flags
    wide = alignment // dtype.stored.itemsize
    k_chunks, v_chunks = variant.d // wide, variant.dv // wide
    chunks = max(k_chunks, v_chunks)
    # A lane likes 16 bytes of a row, and takes more only to keep a piece within one warp, as far as registers allow.
    most_held = min(4, CHUNK // wide)
    lanes = min(32, _fewest_lanes(chunks, min(most_held, CHUNK // alignment)))
    lanes = min(_MOST_LANES, max(lanes, _fewest_lanes(chunks, most_held)))
    k_held, v_held = (min(most_held, -(-count // lanes)) for count in (k_chunks, v_chunks))
    held_bytes = (k_held + v_held) * alignment
    unroll = 4 if held_bytes <= 64 else 2
    # Told how many blocks to make room for, ptxas starts all of a turn's loads before it waits for one.
    is_light = held_bytes <= 2 * CHUNK and dtype is not FP64 and not backward and not variant.flags & SCORE_TERMS
    blocks = 1 if lanes > 32 or not is_light else 5 if dtype is INT8 else 6
    constants = ("WIDE", wide), ("LANES", lanes), ("K_HELD", k_held), ("V_HELD", v_held), ("UNROLL", unroll)
    dots = 2 * unroll if backward else unroll
    threads, shared = (lanes, 2 * dots * lanes // 32 * dtype.summed.itemsize) if lanes > 32 else (128, 0)
    name = "rows_backward" if backward else "rows"
    program = Program(name, (*variant.constants, *constants, ("BLOCKS", blocks)), threads, shared)

    k_parts, v_parts = -(-k_chunks // (lanes * k_held)), -(-v_chunks // (lanes * v_held))
    slices = max(k_parts, v_parts) if Flag.BY_KEYS in variant.flags else k_parts if backward else v_parts
    return RowProgram(program, threads // lanes, slices)


def _fewest_lanes(chunks: int, held: int) -> int:
    """The smallest power of two that covers these chunks."""
    return 1 << (-(-chunks // held) - 1).bit_length()


class RowLauncher(Launcher):
    def __init__(self, gpu: Gpu, problem: Problem, longest: int | None = None) -> None:
        super().__init__(gpu, problem)
        self._plans = [plan_rows(gpu, problem, longest)]
        if problem.backward:
            self._plans.append(plan_rows(gpu, problem, longest, by_keys=True))

    def for_self_check(self, problem: Problem) -> Self:
        return type(self)(self.gpu, problem, _SELF_CHECK_PIECE)

    @staticmethod
    def programs(variant: Variant, specs: Specs) -> list[Program]:
        if Flag.BACKWARD in variant.flags:
            return [*(row_program(variant.of_pass(x)).program for x in (False, True)), *backward_helpers(variant)]
        return [row_program(variant).program, merge_program(variant)]

    def variant_for(self, tensors: Tensors) -> Variant:
        alignment = min(map(self.alignment, [*self.inputs(tensors).values(), *self.outputs(tensors)]))
        return Variant("rows", self.problem.dtype, self.problem.d, self.problem.dv, self.flags, alignment)

    def bind(self, variant: Variant, tensors: Tensors) -> Prepared:
        launches, plan, scale = Launches(self.gpu, self.problem), self._plans[0], self.score_scale(tensors)
        if self.problem.backward:
            operands = launches.operands(tensors, scale)

            def add_pass(by_keys: bool, backward: NDArray[np.void]) -> None:
                self._add(launches, variant.of_pass(by_keys), self._plans[by_keys], operands, backward)

            add_backward(launches, variant, tensors, operands, self._plans, add_pass)
        else:
            operands = launches.operands(tensors, scale, plan.slots)
            self._add(launches, variant, plan, operands)
            launches.merge(variant, operands, plan.cuts)
        return launches.prepared(f"pieces of {plan.longest} keys")

    def _add(self, launches: Launches, variant: Variant, plan: RowPlan, *arguments: Any) -> None:
        program, pieces_in_block, slices = row_program(variant)
        plan_items, plan_heads, count, _ = plan.pieces.shape
        steps = plan_heads * count if plan_items > 1 else 0, count if plan_heads > 1 else 0
        blocks, slots = -(-count // pieces_in_block), plan.slots // (self.problem.batch * self.problem.heads)
        tables = struct.pack("QQqqIII", *map(launches.address, (plan.pieces, plan.keys)), *steps, count, blocks, slots)
        items, heads = self._at_once(variant.flags)
        for first_item in range(0, self.problem.batch, items):
            for first_head in range(0, self.problem.heads, heads):
                packed = as_struct(tables + struct.pack("III", first_item, first_head, heads))
                launches.add(program, blocks * slices * items * heads, *arguments, packed)

    def _at_once(self, flags: Flag) -> tuple[int, int]:
        """The batch items and heads in one launch. Those that add to the same gradient must take turns."""
        items, heads = self.problem.batch, self.problem.heads
        if self.problem.bias and Flag.BIAS_GRADIENT in flags:
            items, heads = self.problem.bias.shape[:2]
        if self.problem.edge_bias and Flag.EDGE_BIAS_GRADIENT in flags:
            items, heads = 1, min(heads, self.problem.edge_bias.heads)
        return items, heads
