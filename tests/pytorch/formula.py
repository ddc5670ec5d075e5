"""Attention with every term, in PyTorch's elementary operations, so that autograd gives its gradients."""

import torch


def formula(q, k, v, keep, scale=None, bias=None, edge_bias=None, alibi=None, softcap=None, sinks=None, listed=None):
    """(out, lse) in float64. `keep` broadcasts to the scores, and `listed` is the mask that `edge_bias` follows."""
    (_, heads, m, d), n = q.shape, k.shape[2]
    k, v = (x.double().repeat_interleave(heads // x.shape[1], dim=1) for x in (k, v))
    scores = q.double() @ k.mT * (scale or d**-0.5)
    if softcap:
        scores = softcap * torch.tanh(scores / softcap)
    if bias is not None:
        scores = scores + bias
    if edge_bias is not None:
        spots = listed.expand(heads, m, n)
        scores = scores + torch.zeros(spots.shape).double().masked_scatter(spots, edge_bias.double().expand(heads, -1))
    if alibi is not None:
        scores = scores - alibi[:, None, None] * (torch.arange(n) - torch.arange(n - m, n)[:, None]).abs()
    weights = scores.exp() * keep
    total = weights.sum(-1) + (0 if sinks is None else sinks.double().exp()[:, None])
    return weights @ v / torch.where(total > 0, total, 1)[..., None], total.log()
