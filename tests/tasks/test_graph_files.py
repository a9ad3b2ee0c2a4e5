import io
import tracemalloc

import networkx as nx
import numpy as np
import pytest
import scipy.io

import graphrl as gr
from graphrl.tasks import MaxCut, VertexCover
from graphrl.tasks.max_cut.instances import read as read_cut
from graphrl.tasks.vertex_cover.instances import read as read_cover

MATRIX = "%%MatrixMarket matrix coordinate "
GRAPHML = (
    '<graphml><key id="w" for="edge" attr.name="{}" attr.type="double"><default>4</default></key>'
    '<graph edgedefault="{}">{}</graph></graphml>'
)
AB, BA = '<edge source="a" target="b"/>', '<edge source="b" target="a"/>'
PATH = {(10, 11): 1, (11, 12): 1}
PEOPLE = {("Ann", "Bob"): 1, ("Bob", "Cy"): 1}


@pytest.fixture
def saved(tmp_path):
    def save(content):
        (tmp_path / "graph").write_bytes(content.encode() if isinstance(content, str) else content)
        return tmp_path / "graph"

    return save


def weights(graph):
    return {tuple(sorted(ends)): weight for *ends, weight in graph.edges(data="weight")}


@pytest.mark.parametrize(
    ("text", "edges", "isolated"),
    [
        (MATRIX + "pattern symmetric\n3 3 2\n2 1\n3 2\n", {(1, 2): 1, (2, 3): 1}, []),
        (
            MATRIX + "real general\n% é\n4 4 4\n1 2 .5\n2 1 .5\n3 2 -2\n1 4 0",
            {(1, 2): 0.5, (2, 3): -2},
            [4],
        ),
        (MATRIX[1:] + "integer symmetric\n2 2 2\n1 1 3\n2 1 7\n", {(1, 1): 3, (1, 2): 7}, []),
        ("%%MatrixMarket matrix array real symmetric\n2 2\n0\n3\n0\n", {(1, 2): 3}, []),
        (MATRIX + "pattern general\r2 2 1\r2 1\r", {(1, 2): 1}, []),
        (",u,v\n0,10,11\n1,11,12\n", PATH, []),
        (",0,1\n0,10,11\n1,11,12\n2,11,10\n", PATH, []),
        ("\tleft\tright\n0\t10\t11\n1\t11\t12\n", PATH, []),
        ("edge_id,left,right\n0,10,11\n1,11,12\n", PATH, []),
        ("#,from_id,to_id\n0,10,11\n1,11,12\n", PATH, []),
        ("Row #,from,to\n0,10,11\n1,11,12\n", PATH, []),
        ("# id source target\n0 10 11\n1 11 12\n", PATH, []),
        ("# Nodes: 3, Edges: 2\n# FromNodeId\tToNodeId\n10\t11\n11\t12\n", PATH, []),
        ("Report,\nsource,target\n10,11\n11,12\n", PATH, []),
        ("sep=;\nsource;target\n10;11\n11;12\n", PATH, []),
        ("Roads of 2024\nsource target\n10 11\n11 12\n", PATH, []),
        ("from,to\n10,11 #ok\n#5,6\nfrom,to\n11.0,12\n4,\n", PATH, [4]),
        ("\t10\t11\n\t11\t12\n", PATH, []),
        ("Report,\n\nu,v\nAnn,Bob\nBob,Cy\nNew York,\n", PEOPLE, ["New York"]),
        (",person,friend\n0,Ann,Bob\n1,Bob,Cy\n", PEOPLE, []),
        ("Ann Bob # friends\n#Ann Cy\nBob Cy\n", PEOPLE, []),
        ("person,friend,weight\nAnn,Bob,2\n", {("Ann", "Bob"): 2}, []),
        ("Source,Target,Type,Id,Weight\na,b,Directed,0,2.5\n", {("a", "b"): 2.5}, []),
        (
            "source,target\nGate #1,Hall\n# a, b\n#ai,Hall\n",
            {("Gate #1", "Hall"): 1, ("#ai", "Hall"): 1},
            [],
        ),
        ("source,target\nsource,a\n", {("a", "source"): 1}, []),
        ("u v\nv w\n", {("u", "v"): 1, ("v", "w"): 1}, []),
        ("007 7\n1.1 1.10\n", {("007", "7"): 1, ("1.1", "1.10"): 1}, []),
        ("1 2 {'weight': 3, 'kind': 'a,b'}\n2 3 {}\n", {(1, 2): 3, (2, 3): 1}, []),
        ("1 2 -1\n2 1 -1\n2 3 2\n", {(1, 2): -1, (2, 3): 2}, []),
        ("5 3\n1 2 1\n2 3 -1\n3 4 2\n", {(1, 2): 1, (2, 3): -1, (3, 4): 2}, [5]),
        ('c "A title that goes\nc on"\np edge 3 1\ne 1 2 5\n', {(1, 2): 5}, [3]),
        ("graph [\nnode [ id 4 ] node [ id 5 ] edge [ source 4 target 5 ] ]", {(4, 5): 1}, []),
        (GRAPHML.format("weight", "directed", AB + BA + '<node id="1"/>'), {("a", "b"): 4}, ["1"]),
    ],
)
def test_both_tasks_read_the_same_graph(saved, text, edges, isolated):
    cover, cut = read_cover(saved(text)), read_cut(saved(text))
    assert weights(cut) == edges
    assert set(weights(cover)) == set(edges)
    assert list(nx.isolates(cover)) == list(nx.isolates(cut)) == isolated


def write_matrix(graph, file):
    scipy.io.mmwrite(file, nx.to_scipy_sparse_array(graph, sorted(graph)))


@pytest.mark.parametrize(
    "write",
    [
        nx.write_edgelist,
        nx.write_weighted_edgelist,
        nx.write_gml,
        nx.write_graphml,
        write_matrix,
    ],
)
def test_what_networkx_and_scipy_write_comes_back(saved, write):
    graph, file = nx.convert_node_labels_to_integers(nx.les_miserables_graph(), 1), io.BytesIO()
    write(graph, file)
    assert weights(nx.relabel_nodes(read_cut(saved(file.getvalue())), int)) == weights(graph)


@pytest.mark.parametrize("read", [read_cover, read_cut])
@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("1|2\n2|3\n", "line 1: .*one separator"),
        ("1-2\n2-3\n", "no line holds two nodes"),
        ("1 -> 2\n", "line 1: '->' looks like a separator"),
        ("(1, 2)\n(2, 3)\n", "line 1: .*bracket"),
        ("1 2 1\n2 3 0,5\n", "line 2: .*decimal point"),
        ("a b 0,5\n", "line 1: .*decimal point"),
        ("a;b;0,5\n", "line 1: .*decimal point"),
        ("3 1\n1 2 0,5\n", "line 2: .*decimal point"),
        ("1 2\t0.5\n", "line 1: '1 2' looks like several numbers"),
        ("a 2\nb 2.0\n", "line 2: '2.0' and '2' could be one node or two"),
        ("Zo\u00e9 a\nZoe\u0301 a\n", "line 2: .* could be one node or two"),
        ("1E+00,2\n1,3\n", "line 2: '1' and '1E.00' could be one node or two"),
        ("#DIV/0!,2\n2,3\n", "line 1: '#DIV/0!' is a spreadsheet's error"),
        (",u\n0,10\n1,11\n", "line 1: a column has no title"),
        ("user,item\nAnn,5\nBob,6\n", "line 1: this could be a header or an edge"),
        ("from,to\n1,2\n2,NA\n", "line 3: 'NA' stands among numbers"),
        ("from,to\n1,2\nTotal,1\n", "line 3: 'Total' stands among numbers"),
        ("frames: 100\nseed: 1\n", "line 1: .*YAML"),
        ("edges:\n  - [1, 2]\n", "looks like YAML"),
        ('{"edges": [[1, 2]]}', "looks like JSON"),
        ("graph G {\n1 -- 2\n}", "looks like Graphviz"),
        (b"19\nc one\np edge 3 2\n\x00\x80\x40", "looks like binary DIMACS"),
        ("p sp 2 1\na 1 2 5\n", "line 1: expected 'p edge"),
        ("1 2 3\n2 3\n3\n", "line 2: .*Adjacency lists"),
        ("year,left,right\n2020,1,2\n", "line 1: which two .*--columns"),
        ("who,whom,start,end\na,b,1,2\n", "line 1: which two"),
        ('"u" "v"\n"1" 10 11\n"2" 11 12\n', "line 1: the rows seem to start with their numbers"),
        ("person,friend\nAnn,Bob\nBob,Cy\n", "line 1: this could be a header or an edge"),
        ("node1 node2\nnode2 node3\n", "line 1: this could be a header or an edge"),
        ("a,b\nsource,target\nb,c\n", "line 2: .*rows stand above it"),
        ("Gate,Hall\n#ai,Hall\n", "line 2: this could be a comment or an edge"),
        ("from,to\nHall,Gate # 1\n", "line 2: # could start a comment"),
        ("Hall #ai\n", "line 1: # could start a comment"),
        ("from,to,w\n1,2,0,5\n", "line 2: expected 3 columns"),
        ("3 3 2\n2 1 5\n3 2 7\n", "line 1: .*no %%MatrixMarket line"),
        (MATRIX + "pattern general\n2 3 1\n1 3\n", "line 2: the matrix is not square"),
        (MATRIX + "pattern general\n3 3 2\n1 3\n", "line 2: the header says 2 entries"),
        (MATRIX + "real general\n3 3 1\n1 3 0,5\n", "line 3: .*decimal point"),
        ("*Vertices 2\n1 a\n2 b\n*Edges\n1 2\n", "looks like Pajek"),
        (",a,b\na,0,1\nb,1,0\n", "line 1: this looks like an adjacency matrix"),
        ("0 1 1\n1 0 0\n1 0 0\n", "line 1: this looks like an adjacency matrix"),
        ("0,10,11\n1,11,12\n", "line 1: the first column could hold nodes or row numbers"),
        ("0.5,10,11\n2.5,11,12\n", "line 1: one of the first two columns holds fractions"),
        ("1 2\n2 3\n3 1\nthe end\n", "line 4: 'the' looks like a caption or a footer"),
        ("from,to\n1.23457E+15,2\n", "line 2: .*a spreadsheet has rounded"),
        (f"<graphml><graph>{AB}</graph><graph>{BA}</graph></graphml>", "holds one graph"),
    ],
)
def test_a_doubtful_file_is_refused_with_the_cause(saved, read, text, message):
    with pytest.raises(ValueError, match=message):
        read(saved(text))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("a b 1\na b 1\n", "line 2: the edge a b was listed before"),
        ("1 2 1\n1 2.0 1\n", "line 2: the edge 1 2 was listed before"),
        ("a b 1\nb a 2\n", "line 2: the edge b a was listed before"),
        (MATRIX + "real skew-symmetric\n2 2 1\n2 1 3\n", "listed before"),
        (GRAPHML.format("weight", "undirected", AB + BA), "listed before"),
        (GRAPHML.format("cost", "undirected", AB), "'cost', but no 'weight'"),
        ("from,to,cost\na,b,3\n", "line 1: is 'cost' the weight"),
        ("from,to,\na,b,0\n", "line 1: a column has no title"),
        ("from,to,weight\na,b,\n", "line 2: the weight is missing"),
        ("from;to;weight\na;b;0,5\n", "line 2: .*decimal point"),
    ],
)
def test_weights_in_doubt_stop_only_max_cut(saved, text, message):
    assert read_cover(saved(text)).number_of_edges() == 1
    with pytest.raises(ValueError, match=message):
        read_cut(saved(text))


def test_counts_above_edges_without_weights_are_gset_only_to_max_cut(saved):
    file = saved("4 2\n1 2\n2 3\n")
    assert weights(read_cut(file)) == {(1, 2): 1, (2, 3): 1}
    with pytest.raises(ValueError, match="line 1: this could be an edge, or the numbers"):
        read_cover(file)
    assert set(weights(read_cover(file, (1, 2)))) == {(2, 4), (1, 2), (2, 3)}


def test_solve_takes_columns_by_title_or_number(saved):
    file = saved("Trips,2024\nyear,cost,left,right\n1,5,a,b\n1,-2,b,c\n")
    cut = MaxCut.solve(
        gr.RandomPolicy(MaxCut()), file, samples=9, columns=("left", "right", "cost")
    )
    assert cut.objective == 5
    policy = gr.RandomPolicy(VertexCover())
    with pytest.raises(ValueError, match=r"line 2: expected a header with .*'rihgt'"):
        VertexCover.solve(policy, file, columns=("left", "rihgt"))
    file = saved("0,a,b\n1,b,c\n")
    assert VertexCover.solve(policy, file, samples=20, columns=(2, 3)).solution == ["b"]
    for columns in ("ab", (2, 2), (0, 1), (1, "b")):
        with pytest.raises(ValueError, match="columns must be"):
            read_cover(file, columns)
    with pytest.raises(ValueError, match="not for a graph in memory"):
        VertexCover.solve(policy, nx.path_graph(3), columns=(1, 2))
    with pytest.raises(ValueError, match="only a table has columns"):
        read_cover(saved("p edge 2 1\ne 1 2\n"), (1, 2))


def test_a_long_edge_list_takes_at_most_20_times_its_size(saved):
    ends = np.random.default_rng(0).integers(10_000, 15_000, (40_000, 2)).tolist()
    file = saved("".join(f"{u} {v}\n" for u, v in ends))
    tracemalloc.start()
    try:
        graph = read_cover(file)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert nx.utils.graphs_equal(graph, nx.Graph(ends))
    assert peak < 20 * file.stat().st_size
