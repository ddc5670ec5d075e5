import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn.attention.bias import causal_lower_right
from torch.nn.functional import scaled_dot_product_attention
from torch.testing import assert_close

from attnbench import InputError
from attnbench.pytorch import use_attnbench

Q, K, V = torch.arange(3 * 96.0).sin().view(3, 1, 2, 6, 8)


def test_every_name_of_the_function_is_rebound_and_restored():
    before, want = scaled_dot_product_attention, scaled_dot_product_attention(Q, K, V)
    with pytest.raises(KeyError), use_attnbench() as calls:  # noqa: PT012
        assert_close(scaled_dot_product_attention(Q, K, V), want)
        assert_close(torch.nn.functional.scaled_dot_product_attention(query=Q, key=K, value=V), want)
        raise KeyError
    assert (calls.taken, calls.passed_on) == (2, 0)
    assert scaled_dot_product_attention is torch.nn.functional.scaled_dot_product_attention is before


@pytest.mark.filterwarnings("ignore:There is a performance drop")
@pytest.mark.parametrize(
    "call",
    [
        lambda: scaled_dot_product_attention(Q, K, V, dropout_p=0.5),
        lambda: scaled_dot_product_attention(Q[:, :, :2], K, V, causal_lower_right(2, 6)),
        lambda: torch.vmap(scaled_dot_product_attention)(Q, K, V),
        lambda: make_fx(lambda q: scaled_dot_product_attention(q, K, V))(Q)(2 * Q),
    ],
    ids=["dropout", "subclass", "vmap", "make_fx"],
)
def test_what_attnbench_cannot_do_goes_to_pytorch(call):
    torch.manual_seed(0)
    want = call()
    torch.manual_seed(0)
    with use_attnbench() as calls:
        assert torch.equal(call(), want)
    assert (calls.taken, calls.passed_on, len(calls.reasons)) == (0, 1, 1)


def test_another_thread_may_close_the_block_during_a_call(monkeypatch):
    def close_and_refuse(*call):
        block.__exit__()
        raise InputError("no")

    want, block = scaled_dot_product_attention(Q, K, V), use_attnbench().__enter__()
    monkeypatch.setattr("attnbench.pytorch.redirect.scaled_dot_product_attention", close_and_refuse)
    assert torch.equal(scaled_dot_product_attention(Q, K, V), want)


def test_a_wrong_call_gets_pytorchs_own_error():
    with use_attnbench(), pytest.raises(RuntimeError):
        scaled_dot_product_attention(Q, K[..., :4], V)


def test_pytorchs_own_layer_is_taken():
    torch.manual_seed(0)
    layer, x = torch.nn.MultiheadAttention(16, 2), torch.randn(6, 2, 16)
    options = {"key_padding_mask": torch.arange(6) >= torch.tensor([[6], [4]]), "need_weights": False}
    with use_attnbench() as calls:
        got = layer(x, x, x, **options)[0]
    assert calls.taken == 1
    assert_close(got, layer(x, x, x, **options)[0])


def test_compiled_code_follows_the_block():
    graphs, mask = [], torch.where(torch.ones(6, 6).tril(-1) > 0, 0, torch.finfo(torch.float32).min)

    def layer(q):
        return torch.nn.functional.scaled_dot_product_attention(q, K, V, mask) + 1

    compiled = torch.compile(layer, fullgraph=True, backend=lambda graph, _: graphs.append(graph) or graph)
    want = layer(Q)
    for _ in range(2):
        with use_attnbench():
            assert_close(compiled(Q), want)
        assert_close(compiled(Q), want)
    assert ["attnbench" in graph.code for graph in graphs] == [True, False]
