"""The drop-in function against PyTorch's own, in its plain implementation."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.testing import assert_close

from attnbench import InputError
from attnbench.pytorch import scaled_dot_product_attention
from attnbench.pytorch.additive import split_additive
from attnbench.stages import record_stages


def pytorch_attention(*args, **kwargs):
    with sdpa_kernel(SDPBackend.MATH):
        return torch.nn.functional.scaled_dot_product_attention(*args, **kwargs)


@settings(max_examples=150, deadline=None, derandomize=True)
@given(
    leading=st.sampled_from([(), (6,), (2, 6), (2, 6), (3, 2, 6)]),
    kind=st.sampled_from(["none", "causal", "boolean", "infinite", "minimum", "bias"]),
    enable_gqa=st.booleans(),
    seed=st.integers(0, 1000),
)
def test_it_broadcasts_and_masks_as_pytorch_does(leading, kind, enable_gqa, seed):
    random, enable_gqa = np.random.default_rng(seed), enable_gqa and bool(leading)
    m, n = random.choice([1, 3, 9, 20], 2).tolist()

    def some_of(shape, least):
        sizes = [size if random.random() < 0.75 else 1 for size in shape]
        return sizes[random.integers(len(shape) - least + 1) if random.random() < 0.3 else 0 :]

    shapes = [some_of(leading, enable_gqa) for _ in range(3)]
    if enable_gqa:
        shapes[0][-1], shapes[1][-1], shapes[2][-1] = 6, *random.choice([1, 2, 3, 3, 3, 6], 2)
    ends = (m, 8), (n, 8), (n, 5)
    q, k, v = (torch.from_numpy(random.standard_normal((*a, *b), "f")) for a, b in zip(shapes, ends, strict=True))
    scores = *torch.broadcast_shapes(shapes[0], [*shapes[1][:-1], 1] if enable_gqa else shapes[1]), m, n
    keep = torch.from_numpy(random.random(some_of(scores, 2)) < 0.6)
    mask = {
        "boolean": keep,
        "infinite": torch.where(keep, 0, -torch.inf),
        "minimum": ~keep * torch.finfo(torch.float32).min,
        "bias": torch.from_numpy(random.standard_normal(keep.shape, "f")).masked_fill(~keep, -torch.inf),
    }.get(kind)
    options = {"is_causal": kind == "causal", "enable_gqa": enable_gqa, "scale": [None, 0.7][seed % 2]}
    assert_close(scaled_dot_product_attention(q, k, v, mask, **options), pytorch_attention(q, k, v, mask, **options))


@pytest.mark.parametrize(("m", "n"), [(5, 9), (9, 5), (7, 7)])
@pytest.mark.parametrize("kind", ["causal", "padded", "bias"])
def test_gradients_are_pytorchs(m, n, kind):
    torch.manual_seed(0)
    q, k, v, bias = (torch.randn(shape, requires_grad=True) for shape in [(2, 4, m, 8), *[(2, 2, n, 8)] * 2, (m, n)])
    mask = {"padded": (torch.arange(n) < torch.tensor([[n], [3]]))[:, None, None], "bias": bias}.get(kind)
    inputs, grad = [q, k, v, bias] if kind == "bias" else [q, k, v], torch.randn(2, 4, m, 8)
    ours, theirs = (
        torch.autograd.grad(attend(q, k, v, mask, is_causal=kind == "causal", enable_gqa=True), inputs, grad)
        for attend in (scaled_dot_product_attention, pytorch_attention)
    )
    assert_close(ours, theirs)


@pytest.mark.parametrize("shapes", [[(0, 2, 3, 8)] * 3, [(1, 2, 0, 8), *[(1, 2, 3, 8)] * 2], [(3, 8), (0, 8), (0, 8)]])
def test_empty_tensors(shapes):
    tensors = [torch.ones(shape) for shape in shapes]
    assert_close(scaled_dot_product_attention(*tensors), pytorch_attention(*tensors))


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.float16, torch.bfloat16])
def test_a_mask_that_only_masks_becomes_booleans(dtype):
    keep, least = torch.ones(4, 6, dtype=torch.bool).tril(), torch.finfo(dtype).min
    zeros = torch.zeros(4, 6, dtype=dtype)
    for mask in (zeros.masked_fill(~keep, least), zeros.masked_fill(~keep, -torch.inf), (~keep).to(dtype) * least):
        found, bias = split_additive(mask)
        assert torch.equal(found, keep)
        assert bias is None
        mask[3, 1] = 0.5
        assert split_additive(mask)[1] is mask
    assert split_additive(zeros) == (None, None)


def test_a_mask_that_layers_share_is_planned_once():
    torch.manual_seed(0)
    q, mask = torch.randn(2, 2, 30, 8, requires_grad=True), torch.where(torch.rand(2, 1, 30, 30) < 0.5, 0, -torch.inf)
    planned = []
    for _ in range(2):
        with record_stages() as stages:
            scaled_dot_product_attention(q, q, q, mask).sum().backward()
        planned.append("plan" in stages or "build" in stages)
    assert planned == [True, False]


X = torch.zeros(2, 4, 3, 8)


@pytest.mark.parametrize(
    ("tensors", "options", "message"),
    [
        ((X, X, X), {"dropout_p": 0.1}, "no dropout"),
        ((X, X[:, :2], X[:, :2]), {}, "enable_gqa=True"),
        ((X, X[:, :3], X[:, :3]), {"enable_gqa": True}, "must divide"),
        ((X, X, X, torch.ones(3, 3, dtype=torch.int64)), {}, "attn_mask must be booleans"),
        ((X, X, X, torch.ones(3, 4)), {}, "attn_mask must broadcast"),
        ((X, X, X.double()), {}, "one type"),
        ((X.long(),) * 3, {}, "floats"),
        ((X.numpy(),) * 3, {}, "plain dense tensors"),
    ],
)
def test_what_it_cannot_do_is_refused(tensors, options, message):
    with pytest.raises(InputError, match=message):
        scaled_dot_product_attention(*tensors, **options)
