"""Edge lists, `load_graph`, and the edges that are added on request."""

import re

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from attnbench.errors import InputError
from attnbench.masks.files import lines
from attnbench.masks.graphs import load_graph
from attnbench.masks.load import load_mask
from attnbench.masks.text import files_of

EDGES = [(10, 30, 0.5), (30, 20, -2.0), (20, 20, 4.0), (10, 20, 1.5)]
KEEP = np.array([[0, 0, 0], [1, 1, 1], [1, 0, 0]], bool)
VALUES = [1.5, 4.0, -2.0, 0.5]


def listed(line, above=""):
    return above + "".join(line.format(a=a, b=b, w=w, i=i) + "\n" for i, (a, b, w) in enumerate(EDGES))


@pytest.fixture
def load(tmp_path):
    def load(text, **options):
        (tmp_path / "graph.csv").write_text(text, newline="")
        return load_mask(tmp_path / "graph.csv", **options)

    return load


PAIRS = {
    "SNAP": listed("{a}\t{b}", "# Directed graph\n# Nodes: 3 Edges: 4\n# FromNodeId\tToNodeId\n"),
    "OGB": listed("{a},{b}"),
    "aligned, with no last newline": listed("{a:6} {b:6} ")[:-1],
    "Windows": "\ufeff" + listed("{a}, {b}\r", "id_1,id_2\r\n"),
    "a spreadsheet": listed("{a};{b};;\n;;;", "sep=;\nGraph of 2024;;;\n;;;\nA;B;;\n"),
    "a sentence above": listed("{a} {b}", "Edges to target from source\n"),
    "quotes": listed('"{a}","{b}"', '"from","to"\n'),
    "numpy.savetxt": listed("{a:.18e} {b:.18e}"),
    "NetworkX": listed("{a} {b} {{}}"),
    "comments": listed("{a} {b} # edge {i}\n// next\n"),
    "labels": listed("{a},{b},50% sure"),
    "repeats": 2 * listed("{a} {b}"),
    "targets first": listed("{b},{a}", "Target,Source\n"),
    "pandas": listed("{i},{a},{b}", ",u,v\n"),
    "ids far apart": listed("{a}000000000 {b}000000000"),
    "ids of 62 bits": listed("{a}00000000000000000 {b}00000000000000000"),
    "ids beyond 64 bits": listed("1000000000000000000{a} 1000000000000000000{b}"),
}
WEIGHTED = {
    "Network Repository": listed("{a} {b} {w} 1089632772", "% asym weighted\n% 4 3 3\n"),
    "decimal commas": listed("{a};{b};{w}").replace(".", ","),
    "Gephi": listed("{a},{b},Directed,{i},,{w:+}", "Source,Target,Type,Id,Label,Weight\n"),
    "R": listed('"{i}",{a},{b},{w}', '"","a","b","w"\n'),
}


@pytest.mark.parametrize("chunk", [1, 1000])
@pytest.mark.parametrize("form", PAIRS | WEIGHTED)
def test_every_form_of_a_list_gives_the_same_graph(load, form, chunk, monkeypatch):
    monkeypatch.setattr(lines, "_CHUNK", chunk)
    assert np.array_equal(load((PAIRS | WEIGHTED)[form]).to_dense(), KEEP)
    if form in WEIGHTED:
        assert load(WEIGHTED[form], keep_values=True).values.tolist() == VALUES
    else:
        with pytest.raises(InputError, match="has no values"):
            load(PAIRS[form], keep_values=True)


@settings(max_examples=40, deadline=None, derandomize=True)
@given(st.lists(st.tuples(st.integers(0, 12), st.integers(0, 12), st.integers(0, 2)), min_size=1), st.booleans())
def test_a_list_against_a_table(tmp_path_factory, edges, sized):
    path = tmp_path_factory.getbasetemp() / "drawn.tsv"
    path.write_text("a\tb\tw\n" + "".join(f"{a}\t{b}\t{w}\n" for a, b, w in edges))
    ids = list(range(15)) if sized else sorted({node for edge in edges for node in edge[:2]})
    keep, table = np.zeros((len(ids),) * 2, bool), np.zeros((len(ids),) * 2)
    for a, b, weight in edges:
        keep[ids.index(b), ids.index(a)] = True
        table[ids.index(b), ids.index(a)] += weight
    text = f"{path}:n=15" if sized else str(path)
    mask = load_mask(text)
    assert np.array_equal(mask.to_dense(), keep)
    assert mask.stored_zeros == np.count_nonzero(table[keep] == 0)
    assert np.array_equal(load_mask(text, keep_values=True).values, table[keep])
    assert files_of(text) == [str(path)]


@pytest.mark.parametrize(
    ("text", "options", "message"),
    [
        ("# nothing\n", {}, "has no edges"),
        ("alice,bob\nbob,carol\n", {}, "no edges as pairs of whole numbers, but lines such as 'bob,carol'"),
        ("1O 2\n3 4\n", {}, "line 1, '1O 2': an edge is two whole numbers"),
        ("1\n2\n", {}, "line 1, '1': an edge is two whole numbers"),
        ("1 2\n\n3", {}, "line 3, '3': the first edge has 2 columns, and this line 1"),
        ("1 2\n2 3 4 5\n", {}, "the first edge has 2 columns, and this line 4"),
        ("1,2\n3,,4\n", {}, "line 2"),
        ("1,2\n,3,4\n", {}, "line 2"),
        ("1,2\nTotal,4\n", {}, "'Total' is not a whole number"),
        ("1 2\n3 4.5\n", {}, "'4.5' is not a whole number"),
        ("1 2\n-1 4\n", {}, "'-1' is not a whole number from 0 up"),
        ("1,234\t5,678\n", {}, "is not a whole number"),
        ('"from" "to"\n"1" 5 7\n', {}, "one column more than the line above"),
        ("a,b,w\n1,2,0,5\n", {}, "one column more than the line above"),
        ("1\xa0001\t1\xa0002\n", {}, "an edge is two whole numbers"),
        ("1 2 3\n2 3 NA\n", {"keep_values": True}, "'NA' is not a number"),
        ("1\t2\t0,0\n2\t3\t1,5\n", {"drop_zeros": True}, "'0,0' is not a number"),
        ("1,0,0\n1,1,0\n0,0,1\n", {}, "looks like a matrix"),
        ("0 1 2 3 4\n1 2 3 4 0\n", {}, "looks like a matrix"),
        ("1 2\n2 3\n", {"shape": 3}, "the id 3 lies outside a 3 x 3 mask"),
    ],
)
def test_a_bad_list(load, text, options, message):
    with pytest.raises(InputError, match=f"graph.csv: .*{re.escape(message)}"):
        load(text, **options)


@pytest.mark.parametrize("self_loops", [False, True])
@pytest.mark.parametrize("undirected", [False, True])
def test_added_edges(load, undirected, self_loops):
    added = {"undirected": undirected, "self_loops": self_loops}
    keep = KEEP | (KEEP.T & undirected) | (np.eye(3, dtype=bool) & self_loops)
    assert np.array_equal(load_graph([[0, 2, 1, 0], [2, 1, 1, 1]], **added).to_dense(), keep)
    assert np.array_equal(load_mask(KEEP, **added).to_dense(), keep)
    table = np.zeros((3, 3))
    table[KEEP] = VALUES
    mask = load(listed("{a} {b} {w}"), keep_values=True, **added)
    assert np.array_equal(mask.values, np.where(KEEP, table, table.T * undirected)[keep])


def test_added_edges_keep_a_patterns_rule_and_need_a_square():
    mask = load_mask("window:n=9,left=2", undirected=True, self_loops=True)
    assert np.array_equal(mask.rule(np.asarray)(*np.indices((9, 9))), load_mask("window:n=9,radius=2").to_dense())
    with pytest.raises(InputError, match="only a square mask can have self-loops"):
        load_mask("dense:m=2,n=3", self_loops=True)


def test_nodes_need_no_edge():
    assert load_graph(np.array([[0], [1]], np.uint8), nodes=4).shape == (4, 4)
    assert load_graph([[], []], nodes=4, self_loops=True).nnz == 4


@pytest.mark.parametrize(
    ("edge_index", "nodes", "message"),
    [
        ([[0, 1], [1, 2], [2, 0]], None, "transpose it"),
        ([[0, 1], [1]], None, "as many sources as targets"),
        ([[0.5], [1]], None, "whole numbers"),
        ([[0], [-1]], None, "the id -1"),
        ([[0], [3]], 3, "the id 3"),
        ([[0], [2**40]], None, "rows and columns"),
        ([[], []], None, "give the number of nodes"),
        ("graph.txt", None, "`load_mask` reads files"),
    ],
)
def test_a_bad_edge_index(edge_index, nodes, message):
    with pytest.raises(InputError, match=message):
        load_graph(edge_index, nodes)
