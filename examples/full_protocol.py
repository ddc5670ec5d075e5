"""A kernel with an untimed prepare step: SDDMM, softmax and SpMM on SciPy.

attnbench run --mask random:n=2048,density=0.01 --kernel examples/full_protocol.py:SparseKernel --kernel-arg chunk=4096
"""

import numpy as np

from attnbench import Kernel, Prepared
from attnbench.stages import stage


class SparseKernel(Kernel):
    summary = "SDDMM, softmax and SpMM on SciPy"
    tunables = ("chunk",)
    dtypes = ("fp64", "fp32")

    def unsupported(self, problem):
        if problem.key_padding is not None:
            return "key padding is not implemented"
        return None

    def prepare(self, problem, tensors, chunk=1024):
        q, k, v, out, _ = tensors
        with stage("plan"):  # anything that depends on the mask alone
            matrices = {mask: mask.to_scipy().astype(q.dtype) for mask in problem.masks}
            rows = {mask: np.repeat(np.arange(problem.m), mask.degrees) for mask in problem.masks}

        def call():  # anything that depends on Q, K or V
            for item, head in np.ndindex(problem.batch, problem.heads):
                mask, kv_head = problem.mask_of(head), head // problem.group
                weights, row = matrices[mask], rows[mask]
                for first in range(0, mask.nnz, chunk):
                    part = slice(first, first + chunk)
                    weights.data[part] = np.vecdot(q[item, head, row[part]], k[item, kv_head, weights.indices[part]])
                weights.data *= problem.scale
                top = np.full(problem.m, -np.inf, q.dtype)
                np.maximum.at(top, row, weights.data)
                np.exp(weights.data - top[row], out=weights.data)
                out[item, head] = weights @ v[item, kv_head] / np.maximum(weights.sum(axis=1), 1)[:, None]
            return out

        return Prepared(call, detail=f"{chunk} entries at a time")
