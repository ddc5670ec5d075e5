"""Graph attention beside PyG, and edge lists beside Matrix Market. It needs torch and torch_geometric.

python benchmarks/graphs.py step pubmed.mtx ca-AstroPh.txt.gz --heads 4 --d 64
python benchmarks/graphs.py load --edges 10000000
"""

import argparse
import statistics
import tempfile
import time
from pathlib import Path

import numpy as np
import scipy.io
import scipy.sparse

import attnbench


def median_ms(call, times):
    call()
    samples = []
    for _ in range(times):
        start = time.perf_counter()
        call()
        samples.append(1e3 * (time.perf_counter() - start))
    return statistics.median(samples)


def time_step(graph, heads, d):
    """One attention with an edge bias, and the gradients of q, k, v and the bias. Both sides get PyG's layout."""
    import torch
    from torch_geometric.utils import scatter, softmax

    mask = attnbench.load_mask(graph, undirected=True, self_loops=True)
    nodes, edges = mask.shape[0], mask.to_scipy()
    targets, sources = (torch.from_numpy(ids).long() for ids in edges.tocoo().coords)
    torch.manual_seed(0)
    q, k, v, grad = (torch.randn(nodes, heads, d, requires_grad=True) for _ in range(4))
    bias = torch.randn(mask.nnz, heads, requires_grad=True)

    def ours():
        return attnbench.attention(*(x.transpose(0, 1) for x in (q, k, v)), mask, edge_bias=bias.T).transpose(0, 1)

    def pyg():
        """As in TransformerConv."""
        scores = (q.index_select(0, targets) * k.index_select(0, sources)).sum(-1) / d**0.5 + bias
        weights = softmax(scores, targets, num_nodes=nodes)
        return scatter(v.index_select(0, sources) * weights[..., None], targets, dim_size=nodes)

    def step(forward):
        out = forward()
        return out, *torch.autograd.grad(out, (q, k, v, bias), grad)

    torch.testing.assert_close(step(ours), step(pyg), rtol=1e-3, atol=1e-4)
    our_ms, their_ms = median_ms(lambda: step(ours), 21), median_ms(lambda: step(pyg), 5)
    times = f"attnbench {our_ms:6.2f} ms  PyG {their_ms:6.1f} ms  {their_ms / our_ms:5.1f}x"
    print(f"{Path(graph).name:20} {mask.nnz:9,} edges  {times}")


def time_load(edges):
    """A random graph, with its edges in the order of their sources, as SNAP lists them."""
    rng, nodes = np.random.default_rng(0), edges // 10
    sources, targets = np.sort(rng.integers(nodes, size=edges)), rng.integers(nodes, size=edges)
    with tempfile.TemporaryDirectory() as folder:
        listed, matrix = Path(folder, "graph.txt"), Path(folder, "graph.mtx")
        listed.write_text("".join(map("{}\t{}\n".format, sources.tolist(), targets.tolist())))
        scipy.io.mmwrite(matrix, scipy.sparse.coo_array((np.ones(edges), (targets, sources))), field="pattern")
        list_ms, matrix_ms = (median_ms(lambda file=file: attnbench.load_mask(file), 3) for file in (listed, matrix))
    print(f"{edges:,} edges  edge list {list_ms:.0f} ms  Matrix Market {matrix_ms:.0f} ms  {list_ms / matrix_ms:.2f}x")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("what", choices=["step", "load"])
    parser.add_argument("graphs", nargs="*", default=["powerlaw:n=20000"], help="files or patterns")
    parser.add_argument("--heads", type=int, default=4)
    parser.add_argument("--d", type=int, default=64)
    parser.add_argument("--edges", type=int, default=10_000_000)
    options = parser.parse_args()
    if options.what == "load":
        time_load(options.edges)
    else:
        for graph in options.graphs:
            time_step(graph, options.heads, options.d)
