"""A function that opts in to a bias, a soft cap, the log-sum-exp and the backward pass.

attnbench run --mask causal:n=512 --bias normal --softcap 30 --mode forward --mode backward \
    --kernel examples/terms_and_backward.py --kernel auto
"""

import numpy as np


def scores_of(q, k, mask, scale, bias, softcap):
    """The scores, and their derivative by q . k."""
    scores, derivative = scale * q @ k.swapaxes(2, 3), scale
    if softcap:
        squashed = np.tanh(scores / softcap)
        scores, derivative = softcap * squashed, scale * (1 - squashed**2)
    if bias is not None:
        scores += bias
    return np.where(mask.cached("dense", mask.to_dense), scores, -np.inf), derivative


def weights_of(scores, lse):
    return np.exp(scores - np.nan_to_num(lse)[..., None])  # an empty row's lse is -inf


def for_each_query_head(q, k, v, mask):
    """K and V, with zeros for the keys that no row uses, since they may hold NaN."""
    used = mask.key_degrees[:, None] > 0
    return (np.where(used, x, 0).repeat(q.shape[1] // k.shape[1], axis=1) for x in (k, v))


def attention(q, k, v, mask, scale, bias=None, softcap=None, return_lse=False):
    """All the scores in memory."""
    k, v = for_each_query_head(q, k, v, mask)
    scores, _ = scores_of(q, k, mask, scale, bias, softcap)
    lse = np.logaddexp.reduce(scores.astype(np.float64), axis=3)
    out = weights_of(scores, lse) @ v
    return (out, lse) if return_lse else out


def attention_backward(grad, q, k, v, out, lse, mask, scale, bias=None, softcap=None):
    by_kv_head = (*k.shape[:2], -1, k.shape[2])
    k, v = for_each_query_head(q, k, v, mask)
    scores, derivative = scores_of(q, k, mask, scale, bias, softcap)
    weights = weights_of(scores, lse)
    grad_scores = weights * (grad @ v.swapaxes(2, 3) - np.vecdot(grad, out)[..., None]) * derivative
    grad_k, grad_v = grad_scores.swapaxes(2, 3) @ q, weights.swapaxes(2, 3) @ grad
    return grad_scores @ k, *(x.reshape(*by_kv_head, x.shape[3]).sum(axis=2) for x in (grad_k, grad_v))


attention.dtypes = ("fp64", "fp32")
attention.features = ("bias", "softcap", "lse", "backward")
attention.backward = attention_backward
