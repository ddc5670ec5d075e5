import subprocess
import sys

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.testing import assert_close

import attnbench
from attnbench.kernels.torch_arrays import as_array, as_tensor
from tests.pytorch.formula import formula


def normal(*shapes, dtype=torch.float32, seed=0):
    random = torch.Generator().manual_seed(seed)
    return [torch.randn(shape, generator=random).to(dtype).requires_grad_() for shape in shapes]


def gradients(results, inputs):
    results = results if isinstance(results, tuple) else (results,)
    loss = sum((x * torch.linspace(-1, 2, x.numel()).view(x.shape)).sum() for x in results)
    return torch.autograd.grad(loss, list(inputs))


def test_arrays_never_import_pytorch():
    code = "import attnbench, numpy, sys; attnbench.prepare(*numpy.ones((3, 0, 4))); sys.exit('torch' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.float16, torch.bfloat16])
def test_tensors_and_arrays_share_memory(dtype):
    tensor = torch.arange(24.0).to(dtype).view(2, 3, 4).transpose(0, 1).requires_grad_()
    back = as_tensor(as_array(tensor))
    assert (back.data_ptr(), back.stride(), back.dtype) == (tensor.data_ptr(), tensor.stride(), dtype)
    assert as_array(tensor).astype(float).tolist() == tensor.tolist()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_prepared_call_reads_tensors_in_place_and_keeps_their_layout(dtype):
    q, k, v = (x.detach().transpose(1, 2) for x in normal(*[(2, 20, 3, 8)] * 3, dtype=dtype))
    call = attnbench.prepare(q, k, v, causal=True)
    k *= -2
    assert call().transpose(1, 2).is_contiguous()
    want = formula(q, k, v, torch.ones(20, 20).tril())[0]
    assert_close(call(), want.to(dtype), rtol=0, atol=1e-5 if dtype is torch.float32 else 4e-2)


@pytest.mark.parametrize(("m", "n"), [(1, 30), (20, 30), (30, 20)])
def test_without_gradients_the_triangle_still_ends_at_the_bottom_right(m, n):
    q, k, v = (x.detach() for x in normal((2, 4, m, 8), (2, 2, n, 8), (2, 2, n, 8)))
    keep = (torch.arange(n) % 3 > torch.tensor([[0], [1]]))[:, None, None]
    want = formula(q, k, v, keep & torch.ones(m, n, dtype=torch.bool).tril(n - m))[0]
    assert_close(attnbench.attention(q, k, v, keep, causal=True), want.float())


@settings(max_examples=40, deadline=None, derandomize=True)
@given(
    terms=st.sets(st.sampled_from(["bias", "edge_bias", "alibi", "softcap", "sinks"])),
    return_lse=st.booleans(),
    causal=st.booleans(),
    seed=st.integers(0, 1000),
)
def test_every_term_has_the_formulas_value_and_gradient(terms, return_lse, causal, seed):
    random = np.random.default_rng(seed)
    listed = torch.from_numpy(random.random((5, 7)) < 0.6) | (torch.arange(7) == 0)
    padding = torch.from_numpy(random.random((2, 7)) < 0.3) & (torch.arange(7) > 0)
    shapes = {
        "bias": [size if random.random() < 0.6 else 1 for size in (2, 4, 5, 7)[random.integers(4) :]],
        "edge_bias": (4, int(listed.sum()))[random.integers(2) :],
        "sinks": (4,),
    }
    shapes = {"q": (2, 4, 5, 8), "k": (2, 2, 7, 8), "v": (2, 2, 7, 3)} | {x: shapes[x] for x in shapes if x in terms}
    inputs = dict(zip(shapes, normal(*shapes.values(), seed=seed), strict=True))
    fixed = {name: x for name, x in {"alibi": torch.linspace(0.1, 0.4, 4), "softcap": 1.5}.items() if name in terms}
    options = {"causal": causal, "key_padding": padding, "return_lse": return_lse, "kernel": "numpy-dense"}
    got = attnbench.attention(**inputs, mask=listed, **fixed, **options)
    want = formula(**inputs, keep=listed.tril(2 if causal else 7) & ~padding[:, None, None], listed=listed, **fixed)
    want = want if return_lse else want[0]
    assert_close(got, want, check_dtype=False, rtol=0, atol=1e-5)
    assert_close(gradients(got, inputs.values()), gradients(want, inputs.values()), rtol=0, atol=3e-5)


def test_the_backward_pass_uses_the_mask_and_padding_that_the_forward_pass_saw():
    inputs = normal(*[(1, 2, 6, 8)] * 3)
    keep, padding = np.tri(6, dtype=bool), np.arange(6) == 3
    want = gradients(formula(*inputs, torch.from_numpy(keep & ~padding))[0], inputs)
    out = attnbench.attention(*inputs, keep, key_padding=padding, kernel="numpy-dense")
    keep[:], padding[:] = True, False
    assert_close(gradients(out, inputs), want)


def test_attention_backward_takes_tensors():
    *inputs, grad = normal(*[(1, 2, 6, 8)] * 4)
    out, lse = attnbench.attention(*inputs, return_lse=True, kernel="numpy-dense")
    found = attnbench.attention_backward(grad, *inputs, out, lse, kernel="numpy-dense")
    assert_close(found[:3], torch.autograd.grad(formula(*inputs, True)[0], inputs, grad))


def test_autocast_lowers_the_inputs_and_gradients_come_back_in_their_type():
    inputs = normal(*[(1, 2, 6, 8)] * 3)
    with torch.autocast("cpu", torch.bfloat16):
        out = attnbench.attention(*inputs, kernel="numpy-dense")
        assert attnbench.attention(*(x.double() for x in inputs), kernel="numpy-dense").dtype is torch.float64
    assert out.dtype is torch.bfloat16
    assert_close(gradients(out, inputs), gradients(formula(*inputs, True)[0], inputs), rtol=0, atol=0.1)


def test_a_compiled_function_is_one_graph_with_the_same_gradients():
    mask = attnbench.load_mask("window:n=12,radius=2")

    def layers(q, k, v, bias):
        first = attnbench.attention(2 * q, k, v, mask, bias=bias, kernel="numpy-dense")
        return attnbench.attention(first, k, v, causal=True, scale=0.3, return_lse=True, kernel="numpy-dense")

    inputs = normal(*[(2, 2, 12, 8)] * 3, (12, 12))
    got, want = torch.compile(layers, fullgraph=True, backend="aot_eager")(*inputs), layers(*inputs)
    assert_close((got, gradients(got, inputs)), (want, gradients(want, inputs)))


def test_a_function_as_a_mask_runs_between_compiled_graphs():
    def layer(q, rule):
        return attnbench.attention(q + 1, q, q, rule, kernel="numpy-dense") * 2

    q, compiled = torch.arange(48.0).sin().view(6, 8), torch.compile(layer, backend="eager")
    for rule in [lambda query, key, radius=radius: abs(query - key) <= radius for radius in (1, 2)]:
        assert_close(compiled(q, rule), layer(q, rule))


def test_the_compiler_traces_none_of_the_planning():
    q, edges, graphs = torch.arange(48.0).sin().view(6, 8), torch.tensor([[0, 1, 5], [1, 2, 0]]), []
    options = {"kernel": "numpy-dense", "return_lse": True}
    sparse = torch.eye(6).to_sparse()

    def layer(q):
        mask = attnbench.load_graph(edges, self_loops=True)
        out, lse = attnbench.prepare(q, q, q, attnbench.load_mask(mask), **options)()
        grad = attnbench.attention_backward(out, q, q, q, out, lse, mask, **options).q
        return attnbench.attention(grad, q, q, sparse, **options)[0] + grad

    assert_close(torch.compile(layer, backend=lambda graph, _: graphs.append(graph) or graph)(q), layer(q))
    assert not [graph.code for graph in graphs if "numpy" in graph.code]


def test_a_compiled_function_takes_a_scale_from_numpy():
    def layer(q):
        return attnbench.attention(q, q, q, scale=1 / np.sqrt(5), kernel="numpy-dense")

    q = torch.arange(48.0).sin().view(6, 8)
    assert_close(torch.compile(layer, fullgraph=True, backend="eager")(q), layer(q))


def test_a_second_derivative_is_refused_and_not_zero():
    q, k, v = normal(*[(1, 2, 6, 8)] * 3)
    (grad,) = torch.autograd.grad(attnbench.attention(q, k, v, kernel="numpy-dense").sum(), q, create_graph=True)
    assert_close(grad, torch.autograd.grad(formula(q, k, v, True)[0].sum(), q)[0])
    with pytest.raises(attnbench.InputError, match="no second derivative"):
        torch.autograd.grad(grad.square().sum() + k.sum(), k)


X = torch.zeros(2, 4, 8)


@pytest.mark.parametrize(
    ("tensors", "options", "message"),
    [
        ((X, X.numpy(), X), {}, "k must be one too"),
        ((X.numpy(), X, X), {}, "all PyTorch tensors"),
        ((X.to("meta"),) * 3, {}, "not on meta"),
        ((X, X, X), {"bias": torch.zeros(4, 4, device="meta")}, "bias is on meta"),
        ((X, X, X.to_sparse()), {}, "v cannot be read as a dense array"),
        ((X.to(torch.float8_e5m2),) * 3, {}, "Float8"),
        ((X, X, X), {"alibi": torch.ones(2, requires_grad=True)}, "no gradient for alibi"),
    ],
)
def test_bad_tensors_are_named(tensors, options, message):
    with pytest.raises(attnbench.InputError, match=message):
        attnbench.attention(*tensors, **options, kernel="numpy-dense").sum().backward()


ON_OPENMP = """
import os, threading, numpy, torch, attnbench
torch.set_num_threads(2)
torch.manual_seed(0)
q = torch.randn(4, 256, 32)
want = attnbench.attention(q, q, q).numpy()
assert threading.active_count() == 1, "attnbench started threads of its own"
assert numpy.allclose(want, torch.nn.functional.scaled_dot_product_attention(q, q, q), atol=1e-5)
if (child := os.fork()) == 0:
    os._exit(0 if numpy.array_equal(attnbench.attention(q, q, q).numpy(), want) else 1)
assert os.waitpid(child, 0)[1] == 0
"""


@pytest.mark.skipif(sys.platform != "linux", reason="PyTorch may have no GOMP_parallel elsewhere")
def test_tensors_run_on_pytorchs_threads_except_in_a_forked_child():
    subprocess.run([sys.executable, "-c", ON_OPENMP], check=True, timeout=600)
