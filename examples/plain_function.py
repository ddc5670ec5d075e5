"""A kernel as a plain function.

attnbench run --mask causal:n=1024 --kernel examples/plain_function.py:attention --kernel auto
"""

import numpy as np


def attention(q, k, v, mask, scale):
    """One row at a time, over the mask's CSR."""
    indptr, indices = mask.csr()
    wide = np.promote_types(q.dtype, np.float32)
    q, k, v = (x.astype(wide, copy=False) for x in (q, k, v))
    batch, heads, m, d = q.shape
    q = q.reshape(batch, k.shape[1], -1, m, d)  # the heads that share a KV head, side by side
    out = np.zeros((*q.shape[:4], v.shape[3]), wide)
    for row in np.flatnonzero(mask.degrees):
        keys = indices[indptr[row] : indptr[row + 1]]
        scores = scale * q[:, :, :, row] @ k[:, :, keys].swapaxes(2, 3)
        weights = np.exp(scores - scores.max(axis=3, keepdims=True))
        out[:, :, :, row] = weights @ v[:, :, keys] / weights.sum(axis=3, keepdims=True)
    return out.reshape(batch, heads, m, -1)
