"""Masks of graphs. An edge from a to b means that b attends to a, as messages flow in PyG."""

from typing import Any

import numpy as np

from attnbench.errors import InputError
from attnbench.masks.arrays import on_host
from attnbench.masks.mask import Mask, checked_shape
from attnbench.masks.patterns.bands import window
from attnbench.masks.patterns.frame import Frame
from attnbench.torch_compile import outside_graphs


@outside_graphs
def load_graph(edge_index: Any, nodes: int | None = None, undirected: bool = False, self_loops: bool = False) -> Mask:
    """The mask in which each edge's target attends to its source.

    `edge_index` is (2, edges), as in PyG: the sources, then the targets. `nodes` is one more than the highest id unless
    given. `undirected` adds each edge's reverse, and `self_loops` lets each node attend to itself.
    """
    try:
        edges = np.asarray(on_host(edge_index))
    except ValueError:
        raise InputError("edge_index must hold as many sources as targets") from None
    if edges.ndim != 2 or len(edges) != 2:
        advice = ": transpose it" if edges.shape[1:] == (2,) else "; `load_mask` reads files and adjacency matrices"
        raise InputError(f"edge_index must have the shape (2, edges), not {edges.shape}{advice}")
    if edges.size and edges.dtype.kind not in "iu":
        raise InputError(f"edge_index must hold whole numbers, not {edges.dtype}")
    if nodes is None and not edges.size:
        raise InputError("edge_index holds no edge, so give the number of nodes")
    lowest, highest = (int(edges.min()), int(edges.max())) if edges.size else (0, 0)
    shape = checked_shape((highest + 1 if nodes is None else nodes,) * 2)
    if lowest < 0 or highest >= shape[0]:
        outside = lowest if lowest < 0 else highest
        raise InputError(f"edge_index holds the id {outside}, but the nodes are numbered from 0 to {shape[0] - 1}")
    sources, targets = edges.astype(np.int32)
    mask = Mask.from_entries(shape, targets, sources)
    mask.label = f"graph of {shape[0]:,} nodes"
    return with_edges_added(mask, undirected, self_loops)


def with_edges_added(mask: Mask, undirected: bool, self_loops: bool) -> Mask:
    """An added reverse edge takes the value of its original, and an added self-loop the value 0."""
    if not undirected and not self_loops:
        return mask
    m, n = mask.shape
    if m != n:
        added = "be made undirected" if undirected else "have self-loops"
        raise InputError(f"{mask.label}: only a square mask can {added}, and this one is {m:,} x {n:,}")
    wider = mask | mask.T if undirected else mask
    if self_loops:
        wider |= window(Frame(n, n), radius=0)
    wider.label, wider.stored_zeros = mask.label, mask.stored_zeros
    if mask.values is not None:
        queries, keys = mask.to_scipy().tocoo().coords
        wider.values = np.zeros(wider.nnz)
        if undirected:
            wider.values[wider.entry_indices(keys, queries)] = mask.values
        wider.values[wider.entry_indices(queries, keys)] = mask.values
    return wider
