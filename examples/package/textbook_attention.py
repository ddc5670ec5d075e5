import numpy as np


def attention(q, k, v, mask, scale):
    """The textbook formula, with every score in memory."""
    keep = mask.cached("dense", mask.to_dense)
    k, v = (x.repeat(q.shape[1] // x.shape[1], axis=1) for x in (k, v))
    v = np.where(keep.any(axis=0)[:, None], v, 0)  # a weight of 0 would not hide a NaN
    scores = np.where(keep, scale * q @ k.swapaxes(2, 3), -np.inf)
    weights = np.exp(scores - scores.max(axis=3, keepdims=True, initial=np.finfo(q.dtype).min))
    return weights @ v / np.maximum(weights.sum(axis=3, keepdims=True), 1)


attention.dtypes = ("fp64", "fp32")
