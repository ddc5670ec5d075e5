"""What the BLAS kernels share: their types, their thread count and their idea of too slow."""

from contextlib import AbstractContextManager
from functools import cache
from typing import Any

from threadpoolctl import ThreadpoolController

from attnbench.kernels.protocol import LONGEST_CALL_SECONDS, Kernel
from attnbench.problem.dtypes import INT8
from attnbench.problem.problem import Problem

_SOFTMAX_FLOPS = 150  # NumPy's passes over one score take about as long as this many fp32 flops of BLAS


class BlasKernel(Kernel):
    def unsupported(self, problem: Problem) -> str | None:
        return "BLAS has no int8 products; use a float --dtype" if problem.dtype == INT8 else None

    def flops_per_second(self, problem: Problem) -> float:
        """A modest guess at the fp32 rate, good enough to tell seconds from minutes."""
        return 6e10 * problem.threads

    def too_slow(self, problem: Problem, scores: int) -> str | None:
        flops = scores * (2 * (problem.d + problem.dv) + _SOFTMAX_FLOPS) * problem.dtype.summed.itemsize / 4
        if flops < LONGEST_CALL_SECONDS * self.flops_per_second(problem):
            return None
        return f"computing {scores:.2g} scores in every call would take minutes"


def blas_threads(count: int) -> AbstractContextManager[Any]:
    return _blas_libraries().limit(limits=count)


@cache
def _blas_libraries() -> ThreadpoolController:
    return ThreadpoolController().select(user_api="blas")  # the search takes milliseconds
