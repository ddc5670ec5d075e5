"""The graph-transformer example, against dense float64 attention that is built straight from the edges."""

from pathlib import Path

import pytest

import attnbench
from attnbench.user_code import load_module

torch = pytest.importorskip("torch")
example = load_module(Path(__file__).parents[2] / "examples/graph_transformer.py")
COUNT = 600  # in both tests, so that they share their compiled kernels


def dense_layer(nodes, edge_index, edge_features, qkv, qkv_bias, edge_weights, output, output_bias):
    count, heads = len(nodes), len(edge_weights)
    q, k, v = (nodes @ qkv.T + qkv_bias).view(count, 3, heads, -1).unbind(1)
    keep, (sources, targets) = torch.eye(count, dtype=bool), edge_index
    keep[targets, sources] = True
    bias = nodes.new_zeros(count, count, heads).index_put((targets, sources), edge_features @ edge_weights.T, True)
    scores = torch.einsum("ihd,jhd->ijh", q, k) / q.shape[2] ** 0.5 + bias
    weights = scores.masked_fill(~keep[..., None], -torch.inf).softmax(1)
    return nodes + torch.einsum("ijh,jhd->ihd", weights, v).flatten(1) @ output.T + output_bias


def test_the_layer_and_its_gradients():
    torch.manual_seed(0)
    nodes, edge_index, edge_features, _ = example.made_up_graph(COUNT, classes=3, width=64)
    layer, mask = example.GraphTransformerLayer(64, 4, 2), attnbench.load_graph(edge_index, COUNT, self_loops=True)
    assert edge_index.unique(dim=1).shape[1] < edge_index.shape[1]  # some edges repeat
    exact = [x.detach().double().requires_grad_() for x in layer.parameters()]
    found = layer(nodes, mask, example.by_entry(edge_features, edge_index, mask))
    wanted = dense_layer(nodes.double(), edge_index, edge_features.double(), *exact)
    for out in (found, wanted):
        out.sin().mean(0).sum().backward()
    pairs = [found, *(x.grad for x in layer.parameters())], [wanted, *(x.grad for x in exact)]
    torch.testing.assert_close(*pairs, rtol=1e-4, atol=1e-4, check_dtype=False)


def test_it_learns_more_than_the_nodes_alone_can_tell():
    assert example.train(count=COUNT, steps=20) > 0.7  # a node's own features give 0.55 at best
