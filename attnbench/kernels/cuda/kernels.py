"""The GPU kernels by name: what each can do, and which one `auto` takes."""

import warnings
from abc import abstractmethod
from functools import cache
from itertools import pairwise
from types import ModuleType
from typing import Any

from attnbench.errors import InputError
from attnbench.kernels.blas.dense import DenseKernel
from attnbench.kernels.cuda import row_plan, tile_blocks
from attnbench.kernels.cuda.launches import Launcher
from attnbench.kernels.cuda.row_launch import RowLauncher
from attnbench.kernels.cuda.runtime import Gpu, current_gpu, why_no_gpu
from attnbench.kernels.cuda.self_check import SelfCheckError, require_proven
from attnbench.kernels.cuda.tile_launch import TileLauncher, places_for_entry, tall_windows_pay
from attnbench.kernels.cuda.variant import flags_of
from attnbench.kernels.plan.groups import folded_problem, folded_tensors
from attnbench.kernels.protocol import LONGEST_CALL_SECONDS, Backend, Kernel, Plan, Prepared, why_unsupported
from attnbench.kernels.tuning import whole_numbers
from attnbench.problem.dtypes import BF16, FP16, FP32, FP64, INT8
from attnbench.problem.problem import Problem
from attnbench.problem.tensors import Tensors

_FORWARD_FEATURES = "item_masks", "bias", "alibi", "softcap", "sinks", "lse"
_ALL_FEATURES = *_FORWARD_FEATURES, "edge_bias", "backward", "term_gradients"
_ROW_BYTES_A_SECOND = 2e10  # of K and V, for each multiprocessor: a modest guess, to tell seconds from minutes
# Tiles win while they compute fewer scores than this for each one that is kept.
_BREAK_EVEN = {FP32: 10, FP16: 22, BF16: 22, INT8: 22}


class _GpuKernel(Kernel):
    backend: Backend = "gpu"
    libraries: tuple[str, ...] = ("cupy",)

    def unavailable(self) -> str | None:
        return why_no_gpu()


class _FusedKernel(_GpuKernel):
    features: tuple[str, ...] = _ALL_FEATURES

    def unsupported(self, problem: Problem) -> str | None:
        for_floats = [feature for feature in problem.features if feature != "item_masks"]
        return f"it does not take {', '.join(for_floats)} in int8" if for_floats and problem.dtype is INT8 else None

    @abstractmethod
    def plan_on(self, gpu: Gpu, problem: Problem, **tuning: int) -> Plan: ...

    def plan(self, problem: Problem, **tuning: Any) -> Plan:
        settings, folded = whole_numbers(tuning, least=1), folded_problem(problem)
        # Which GPU is current, and whether the tensors' strides allow folding, is known only when they are bound.
        plan_for = cache(lambda gpu, shaped: self.plan_on(gpu, shaped, **settings))
        plan_for(current_gpu(), folded or problem)

        def bind(tensors: Tensors) -> Prepared:
            if folded and (same_memory := folded_tensors(problem, tensors)):
                return plan_for(current_gpu(), folded)(same_memory)
            return plan_for(current_gpu(), problem)(tensors)

        return bind


def _proving(launcher: Launcher) -> Plan:
    def bind(tensors: Tensors) -> Prepared:
        variant = launcher.variant_for(tensors)
        require_proven(launcher, variant)
        return launcher.bind(variant, tensors)

    return bind


class _Rows(_FusedKernel):
    name = "cuda-rows"
    summary = "fused, pieces of rows on CUDA cores, for scattered masks"
    tunables = ("piece",)

    def impractical(self, problem: Problem) -> str | None:
        passes = 2 if problem.backward else 1
        size = passes * problem.pairs * (problem.d + problem.dv) * problem.dtype.stored.itemsize
        rate = _ROW_BYTES_A_SECOND * current_gpu().specs.processors
        return "it would take minutes on this many entries" if size > LONGEST_CALL_SECONDS * rate else None

    def plan_on(self, gpu: Gpu, problem: Problem, **tuning: int) -> Plan:
        longest = tuning.get("piece")
        if longest and longest > row_plan.LONGEST:
            raise InputError(f"piece must be at most {row_plan.LONGEST} keys, not {longest!r}")
        return _proving(RowLauncher(gpu, problem, longest))


class _Tile(_FusedKernel):
    name = "cuda-tile"
    summary = "fused, over windows of similar rows, on tensor cores (mma.sync)"
    tunables = ("tile",)
    source = "tile"
    dtypes: tuple[str, ...] = ("fp32", "fp16", "bf16", "int8")
    features: tuple[str, ...] = (*_FORWARD_FEATURES, "backward", "term_gradients")
    hardware = "Ampere or later (compute capability 8.0)"

    def runs_on(self, capability: tuple[int, int]) -> bool:
        return capability >= (8, 0)

    def unavailable(self) -> str | None:
        if reason := why_no_gpu():
            return reason
        specs = current_gpu().specs
        found = "{} is {}.{}".format(specs.name, *specs.capability)
        return None if self.runs_on(specs.capability) else f"needs {self.hardware}, and {found}"

    def unsupported(self, problem: Problem) -> str | None:
        if max(problem.d, problem.dv) > tile_blocks.WIDEST:
            return f"it takes d and dv up to {tile_blocks.WIDEST}"
        if problem.backward and problem.dtype not in (FP16, BF16):
            return "its backward pass takes only fp16, bf16; use --dtype"
        if "bias" in problem.term_gradients:
            return "it gives no gradient for the bias"
        return super().unsupported(problem)

    def plan_on(self, gpu: Gpu, problem: Problem, **tuning: int) -> Plan:
        height = tuning.get("tile")
        allowed = tile_blocks.heights(self.source, problem.dtype, problem.d, problem.dv, flags_of(problem))
        if height is None:
            height = 128 if 128 in allowed and tall_windows_pay(problem, gpu.specs) else 64
        elif height not in allowed:
            raise InputError(f"tile must be {' or '.join(map(str, allowed))} for this problem, not {height!r}")
        return _proving(TileLauncher(gpu, problem, self.source, height))


class _Hopper(_Tile):
    name = "cuda-hopper"
    summary = "fused, over windows of similar rows, on Hopper's wgmma"
    source = "hopper"
    dtypes = ("fp16", "bf16")
    features = _FORWARD_FEATURES
    hardware = "Hopper (compute capability 9.0)"

    def runs_on(self, capability: tuple[int, int]) -> bool:
        return capability == (9, 0)  # later GPUs have no wgmma


class _Auto(_FusedKernel):
    name = "auto"
    summary = "picks cuda-hopper, cuda-tile or cuda-rows from the mask's structure"

    def ranking(self, problem: Problem) -> list[Kernel]:
        """The kernels that can compute the problem, the likely fastest first."""

        def able(*kernels: Kernel) -> list[Kernel]:
            return [x for x in kernels if not x.unavailable() and not why_unsupported(x, problem)]

        tiled = able(HOPPER, TILE)
        fused = [*tiled, ROWS] if tiled and _tiles_pay(problem) else [ROWS, *tiled]
        return fused + able(DENSE)

    def impractical(self, problem: Problem) -> str | None:
        return self.ranking(problem)[0].impractical(problem)

    def plan_on(self, gpu: Gpu, problem: Problem, **tuning: int) -> Plan:
        ranking = self.ranking(problem)
        plan_of = cache(lambda kernel: kernel.plan(problem))
        plan_of(ranking[0])

        def bind_with(kernel: Kernel, tensors: Tensors) -> Prepared:
            prepared = plan_of(kernel)(tensors)
            return prepared._replace(detail=f"{kernel.name}, {prepared.detail}")

        def bind(tensors: Tensors) -> Prepared:
            for kernel, next_kernel in pairwise(ranking):
                try:
                    return bind_with(kernel, tensors)
                except SelfCheckError as error:
                    warnings.warn(f"auto moves on to {next_kernel.name}: {error}", RuntimeWarning, stacklevel=2)
            return bind_with(ranking[-1], tensors)

        return bind


def _tiles_pay(problem: Problem) -> bool:
    limit, places = _BREAK_EVEN[problem.dtype], places_for_entry(problem, 64)
    if limit / 3 < places < limit:  # on graphs the sampled windows are the fullest ones
        places = places_for_entry(problem, 64, exact=True)
    return places < limit


class _CupyDense(_GpuKernel, DenseKernel):
    name = "cupy-dense"
    summary = "scores in memory: GEMM, masked softmax, GEMM on cuBLAS"
    scores_at_once = 1 << 28

    def array_module(self) -> ModuleType:
        return current_gpu().xp

    def require_memory(self, size: float, what: str) -> None:
        current_gpu().require_memory(size, what)

    def flops_per_second(self, problem: Problem) -> float:
        return (1e10 if problem.dtype is FP64 else 1e11) * current_gpu().specs.processors


AUTO, TILE, HOPPER, ROWS, DENSE = _Auto(), _Tile(), _Hopper(), _Rows(), _CupyDense()
