"""The GPU kernels by name: what each can do, and which one `auto` takes."""

from abc import abstractmethod
from types import ModuleType
from typing import Any

from attnbench.errors import InputError
from attnbench.kernels.blas.dense import DenseKernel
from attnbench.kernels.cuda import row_plan, tiles
from attnbench.kernels.cuda.rows import prepare_rows
from attnbench.kernels.cuda.runtime import current_gpu, why_no_gpu
from attnbench.kernels.plan.groups import fold_groups
from attnbench.kernels.protocol import LONGEST_CALL_SECONDS, Backend, Kernel, Prepared
from attnbench.kernels.tuning import whole_numbers
from attnbench.problem.dtypes import BF16, FP16, FP32, FP64, INT8
from attnbench.problem.problem import Problem
from attnbench.problem.tensors import Tensors

_ROW_BYTES_A_SECOND = 2e10  # of K and V, for each multiprocessor: a modest guess, to tell seconds from minutes
# Tiles win while they compute fewer scores than this for each one that is kept.
_BREAK_EVEN = {FP32: 10, FP16: 22, BF16: 22, INT8: 22}


class _GpuKernel(Kernel):
    backend: Backend = "gpu"

    def unavailable(self) -> str | None:
        return why_no_gpu()


class _FusedKernel(_GpuKernel):
    @abstractmethod
    def launch(self, problem: Problem, tensors: Tensors, **tuning: int) -> Prepared: ...

    def prepare(self, problem: Problem, tensors: Tensors, **tuning: Any) -> Prepared:
        problem, folded = fold_groups(problem, tensors)
        prepared = self.launch(problem, folded, **whole_numbers(tuning, least=1))

        def call() -> Any:
            prepared.call()
            return tensors.out

        return prepared._replace(call=call)


class _Rows(_FusedKernel):
    name = "cuda-rows"
    summary = "fused, pieces of rows on CUDA cores, for scattered masks"
    tunables = ("piece",)

    def impractical(self, problem: Problem) -> str | None:
        size = problem.pairs * (problem.d + problem.dv) * problem.dtype.stored.itemsize
        rate = _ROW_BYTES_A_SECOND * current_gpu().specs.processors
        return "it would take minutes on this many entries" if size > LONGEST_CALL_SECONDS * rate else None

    def launch(self, problem: Problem, tensors: Tensors, **tuning: int) -> Prepared:
        gpu, longest = current_gpu(), tuning.get("piece")
        if longest is None:
            longest = row_plan.piece_length(problem, gpu.specs)
        elif longest > row_plan.LONGEST:
            raise InputError(f"piece must be at most {row_plan.LONGEST} keys, not {longest!r}")
        return prepare_rows(gpu, problem, tensors, longest)


class _Tile(_FusedKernel):
    name = "cuda-tile"
    summary = "fused, over windows of similar rows, on tensor cores (mma.sync)"
    tunables = ("tile",)
    source = "tile"
    dtypes: tuple[str, ...] = ("fp32", "fp16", "bf16", "int8")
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
        if problem.dtype.name not in self.dtypes:
            return f"takes {', '.join(map(str, self.dtypes))}; use --dtype fp16"
        if max(problem.d, problem.dv) > tiles.WIDEST:
            return f"takes d and dv up to {tiles.WIDEST}"
        return None

    def launch(self, problem: Problem, tensors: Tensors, **tuning: int) -> Prepared:
        gpu, height = current_gpu(), tuning.get("tile")
        allowed = tiles.heights(self.source, problem.dtype, problem.d, problem.dv)
        if height is None:
            height = tiles.best_height(self.source, problem, gpu.specs)
        elif height not in allowed:
            raise InputError(f"tile must be {' or '.join(map(str, allowed))} for this type and d, not {height!r}")
        return tiles.prepare_tiles(self.source, gpu, problem, tensors, height)


class _Hopper(_Tile):
    name = "cuda-hopper"
    summary = "fused, over windows of similar rows, on Hopper's wgmma"
    source = "hopper"
    dtypes = ("fp16", "bf16")
    hardware = "Hopper (compute capability 9.0)"

    def runs_on(self, capability: tuple[int, int]) -> bool:
        return capability == (9, 0)  # later GPUs have no wgmma


class _Auto(_FusedKernel):
    name = "auto"
    summary = "picks cuda-tile or cuda-rows from the mask's structure"

    def choose(self, problem: Problem) -> _FusedKernel:
        # Not cuda-hopper until it has passed on hardware: ptxas has miscompiled wgmma code, which no model can see.
        if TILE.unavailable() or TILE.unsupported(problem):
            return ROWS
        limit, places = _BREAK_EVEN[problem.dtype], tiles.places_for_entry(problem, 64)
        if limit / 3 < places < limit:  # on graphs the sampled windows are the fullest ones
            places = tiles.places_for_entry(problem, 64, exact=True)
        return TILE if places < limit else ROWS

    def impractical(self, problem: Problem) -> str | None:
        return self.choose(problem).impractical(problem)

    def launch(self, problem: Problem, tensors: Tensors, **tuning: int) -> Prepared:
        kernel = self.choose(problem)
        prepared = kernel.launch(problem, tensors)
        return prepared._replace(detail=f"{kernel.name}, {prepared.detail}")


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
