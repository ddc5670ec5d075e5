"""Train a graph-transformer layer whose edges bias its attention: `python examples/graph_transformer.py`."""

import torch
from torch import nn

import attnbench


class GraphTransformerLayer(nn.Module):
    """Each node attends to the nodes that have an edge to it. Each head learns a bias from the edges' features."""

    def __init__(self, width, heads, edge_width):
        super().__init__()
        self.heads = heads
        self.qkv = nn.Linear(width, 3 * width)
        self.edge_bias = nn.Linear(edge_width, heads, bias=False)
        self.output = nn.Linear(width, width)

    def forward(self, nodes, mask, entry_features):
        q, k, v = self.qkv(nodes).view(len(nodes), 3, self.heads, -1).permute(1, 2, 0, 3)
        attended = attnbench.attention(q, k, v, mask, edge_bias=self.edge_bias(entry_features).T)
        return nodes + self.output(attended.transpose(0, 1).flatten(1))


def by_entry(edge_features, edge_index, mask):
    """The edges' features in the order of the mask's entries. Repeated edges add up, and added ones get zeros."""
    sources, targets = edge_index.cpu()
    entries = torch.from_numpy(mask.entry_indices(targets, sources)).to(edge_features.device)
    return edge_features.new_zeros(mask.nnz, edge_features.shape[1]).index_add(0, entries, edge_features)


def made_up_graph(count, classes, width, degree=40):
    """Nodes hold a faint sign of their class. Edges are random, but one feature hints that both ends share a class."""
    labels = torch.randint(classes, (count,))
    edge_index = torch.randint(count, (2, count * degree))
    edge_features = torch.randn(count * degree, 2)
    edge_features[:, 0] += 4 * (labels[edge_index[0]] == labels[edge_index[1]])
    signs = torch.eye(classes)[labels] + torch.randn(count, classes)
    return signs @ torch.randn(classes, width) / width**0.5, edge_index, edge_features, labels


def train(count=2000, classes=4, width=64, steps=60):
    """Returns the accuracy on the half of the nodes whose labels were held back."""
    torch.manual_seed(0)
    nodes, edge_index, edge_features, labels = made_up_graph(count, classes, width)
    mask = attnbench.load_graph(edge_index, nodes=count, self_loops=True)  # once: it keeps its plans
    entry_features = by_entry(edge_features, edge_index, mask)

    layer, classify = GraphTransformerLayer(width, heads=4, edge_width=2), nn.Linear(width, classes)
    optimiser = torch.optim.AdamW([*layer.parameters(), *classify.parameters()], lr=0.03)
    known, held_back = torch.arange(count).chunk(2)
    for step in range(1, steps + 1):
        logits = classify(layer(nodes, mask, entry_features))
        loss = nn.functional.cross_entropy(logits[known], labels[known])
        optimiser.zero_grad()
        loss.backward()
        optimiser.step()
        accuracy = (logits[held_back].argmax(1) == labels[held_back]).float().mean().item()
        if step % 10 == 0:
            print(f"step {step:3}  loss {loss.item():.3f}  accuracy {accuracy:.1%}")
    return accuracy


if __name__ == "__main__":
    train()
