"""What the BLAS kernels share: their types, their idea of too slow, and products that keep NaN within the mask."""

from types import ModuleType
from typing import Any

import numpy as np

from attnbench.kernels.impractical import too_slow
from attnbench.kernels.protocol import Kernel
from attnbench.problem.problem import Problem

_SOFTMAX_FLOPS = 150  # NumPy's passes over one score take about as long as this many fp32 flops of BLAS


class BlasKernel(Kernel):
    dtypes = ("fp64", "fp32", "fp16", "bf16")
    libraries: tuple[str, ...] = ("numpy",)

    def flops_per_second(self, problem: Problem) -> float:
        """In fp32."""
        return 6e10 * problem.threads

    def too_slow(self, problem: Problem, scores: int) -> str | None:
        flops = (2 * (problem.d + problem.dv) + _SOFTMAX_FLOPS) * problem.dtype.summed.itemsize / 4
        return too_slow(problem, scores, flops / self.flops_per_second(problem))


def by_kv_head(array: Any, kv_heads: int) -> Any:
    """(batch, heads, rows, columns) with the rows of the heads that share a KV head stacked, for one product."""
    return array.reshape(len(array), kv_heads, -1, array.shape[3])


def weighted_sums(xp: ModuleType, weights: Any, values: Any) -> Any:
    """`weights @ values`, in which a weight of zero leaves its value out even if that is NaN or infinite."""
    sums = xp.matmul(weights, values)
    if xp.isfinite(sums).all():
        return sums
    sums = xp.matmul(weights, xp.where(xp.isfinite(values), values, 0))
    attended = (weights != 0).astype(sums.dtype)
    for special, found in ((np.inf, values == np.inf), (-np.inf, values == -np.inf), (np.nan, xp.isnan(values))):
        if found.any():
            sums[xp.matmul(attended, found.astype(sums.dtype)) > 0] += special
    return sums
