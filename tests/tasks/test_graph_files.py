import gzip
import io
import tracemalloc

import networkx as nx
import numpy as np
import pytest
import scipy.io
from torch import tensor
from torch_geometric.data import Data

import graphrl as gr
from graphrl.tasks import MaxCut, Routing, VertexCover

read_cut, read_cover = MaxCut().read_instance, VertexCover().read_instance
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
    def save(content, name=None):
        """By default, a Matrix Market, GraphML or GML sample gets its suffix."""
        content = content.encode() if isinstance(content, str) else content
        starts = {b"%%M": "mtx", b"%M": "mtx", b"<": "graphml", b"graph [": "gml"}
        suffix = next(
            (suffix for start, suffix in starts.items() if content.startswith(start)), "txt"
        )
        file = tmp_path / (name or f"graph.{suffix}")
        file.write_bytes(content)
        return file

    return save


def weights(graph):
    return {tuple(sorted(ends)): weight for *ends, weight in graph.edges(data="weight")}


@pytest.mark.parametrize(
    ("text", "edges", "isolated"),
    [
        (MATRIX + "pattern symmetric\n3 3 2\n2 1\n3 2\n", {(1, 2): 1, (2, 3): 1}, []),
        (
            MATRIX + "real general\n% é\n4 4 5\n1 2 .5\n2 1 .5\n3 2 -2\n2 3 -2\n1 4 0",
            {(1, 2): 0.5, (2, 3): -2},
            [4],
        ),
        (MATRIX[1:] + "integer symmetric\n2 2 2\n1 1 3\n2 1 7\n", {(1, 1): 3, (1, 2): 7}, []),
        ("%%MatrixMarket matrix array real symmetric\n2 2\n0\n3\n0\n", {(1, 2): 3}, []),
        (MATRIX + "pattern general\r2 2 1\r2 1\r", {(1, 2): 1}, []),
        (",u,v\n0,10,11\n1,11,12\n", PATH, []),
        ("\tleft\tright\n0\t10\t11\n1\t11\t12\n", PATH, []),
        ("left,right\n10,11\n11,12\n", PATH, []),
        ("Roads, by number\nleft right\n10 11\n11 12\n", PATH, []),
        ("Roads from A to B\nfrom to\n10 11\n11 12\n", PATH, []),
        ("10 11,\n11 12,\n", PATH, []),
        ("10|11\n11|12\n", PATH, []),
        ("#,from_id,to_id\n0,10,11\n1,11,12\n", PATH, []),
        ("Row #,from,to\n0,10,11\n1,11,12\n", PATH, []),
        ("# id source target\n0 10 11\n1 11 12\n", PATH, []),
        ("# Nodes: 3, Edges: 2\n# FromNodeId\tToNodeId\n10\t11\n11\t12\n", PATH, []),
        ("Report,\nsource,target\n10,11\n11,12\n", PATH, []),
        ("sep=;\nsource;target\n10;11\n11;12\n", PATH, []),
        ("Roads of 2024\nsource target\n10 11\n11 12\n", PATH, []),
        ("from,to\n10,11\n#5,6\nfrom,to\n11.0,12\n", PATH, []),
        ("Report,\n\nu,v\nAnn,Bob\nBob,Cy\n", PEOPLE, []),
        (",person,friend\n0,Ann,Bob\n1,Bob,Cy\n", PEOPLE, []),
        ("u,v\n3,1\n1,2\n", {(1, 3): 1, (1, 2): 1}, []),
        ("Ann Bob # friends\n#Ann Cy\nBob Cy\n", PEOPLE, []),
        ("person,friend,weight\nAnn,Bob,2\n", {("Ann", "Bob"): 2}, []),
        ("Source,Target,Type,Id,Weight\na,b,Undirected,0,2.5\n", {("a", "b"): 2.5}, []),
        (
            "source,target\nGate #1,Hall\n# a, b\n#ai,Hall\n",
            {("Gate #1", "Hall"): 1, ("#ai", "Hall"): 1},
            [],
        ),
        ("source,target\nsource,a\n", {("a", "source"): 1}, []),
        ("007 7\n1.1 1.10\n", {("007", "7"): 1, ("1.1", "1.10"): 1}, []),
        ("1 2 {'weight': 3, 'kind': 'a,b'}\n2 3 {}\n", {(1, 2): 3, (2, 3): 1}, []),
        ("1 2 -1\n2 1 -1\n2 3 2\n", {(1, 2): -1, (2, 3): 2}, []),
        ("5 3\n1 2 1\n2 3 -1\n3 4 2\n", {(1, 2): 1, (2, 3): -1, (3, 4): 2}, [5]),
        ("graph [\nnode [ id 4 ] node [ id 5 ] edge [ source 4 target 5 ] ]", {(4, 5): 1}, []),
        (GRAPHML.format("weight", "directed", AB + BA + '<node id="1"/>'), {("a", "b"): 4}, ["1"]),
        (GRAPHML.format("weight", "undirected", AB + BA), {("a", "b"): 8}, []),
        (GRAPHML.replace("edge", "all", 1).format("weight", "", AB), {("a", "b"): 4}, []),
        (GRAPHML.replace('for="edge"', "").format("weight", "", AB), {("a", "b"): 4}, []),
        (GRAPHML.replace("edge", "graph", 1).format("weight", "", AB), {("a", "b"): 1}, []),
        (
            'Creator "graph [ 1e3"\ngraph[ node [id 1 label "2e1"] node [id 2 label "b"]\n'
            "edge [source 1 target 2 weight 25e-2] edge [source 2 target 1 weight 1.5e1] ]",
            {("2e1", "b"): 15.25},
            [],
        ),
        ("p sp 2 2\na 1 2 5\na 2 1 5\n", {(1, 2): 5}, []),
        ("p edge 3 1\nd 2 L2\nv 1 4\nx SEED 1\ne 1 2\n", {(1, 2): 1}, [3]),
        ("\n" + MATRIX + "real general\n3 3 1\n1 3 5\n", {(1, 3): 5}, [2]),
        ("% sym positive\n% 3 3 3\n1 2 2 99\n1 2 3 100\n2 3 1 7\n", {(1, 2): 5, (2, 3): 1}, []),
        ("% bip unweighted\n1 1\n2 1\n", {("L1", "R1"): 1, ("L2", "R1"): 1}, []),
        (MATRIX + "integer general\n1 2 1\n1 1 7\n", {("L1", "R1"): 7}, ["R2"]),
        (MATRIX + "pattern general\n% kind: bipartite graph\n1 1 1\n1 1", {("L1", "R1"): 1}, []),
        ("%%MatrixMarket matrix array real general\n2 1\n0\n3\n", {("L2", "R1"): 3}, ["L1"]),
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
        ("1-2\n2-3\n", "line 1: expected two nodes"),
        ("1 -> 2\n", "line 1: '->' is neither a number nor a name"),
        ("(1, 2)\n(2, 3)\n", "line 1: .*neither a number nor a name"),
        ("1 2\t0.5\n", "line 1: '1 2' is neither"),
        ("1 2 1\n2 3 0,5\n", "line 2: .*decimal point"),
        ("a b 0,5\n", "line 1: .*decimal point"),
        ("a;b;0,5\n", "line 1: .*decimal point"),
        ("#DIV/0!,2\n2,3\n", "line 1: '#DIV/0!' stands among numbers"),
        ("from,to\n1,2\n2,NA\n", "line 3: 'NA' stands among numbers"),
        ("from,to\n1,2\nTotal,1\n", "line 3: 'Total' stands among numbers"),
        ("from,to\n1,2\n2,3 # new\n", "line 3: '3 # new' stands among numbers"),
        ("id,from,to\n0,1,2\n1,2,3\nTotal,3,5\n", "line 4: this last row is a total"),
        ("from,to\n1.23457E+15,2\n", "line 2: .*a spreadsheet has rounded"),
        ("Zo\u00e9 a\nZoe\u0301 a\n", "line 2: .* could be one node or two"),
        ("from,to\nA\u00a0B,c\nA B,c\n", "line 2: .* could be one node or two"),
        ("from,to\n1,2\n,3\n", "line 3: a node is missing"),
        ("from,to\n1,2\n3\n", "line 3: expected 2 columns or more"),
        ("```csv\nsource,target\nAda,Bo\nBo,Cy\n```\n", "line 5: expected 2 columns or more"),
        ("from,to,w\n1,2,0,5\n", "line 2: expected at most 3 columns"),
        ('"u" "v"\n"1" 10 11\n"2" 11 12\n', "line 2: expected at most 2 columns.*--columns"),
        ("1 2 3\n2 3\n3\n", "line 2: expected two nodes in each row"),
        ("1 2 3 4\n2 3 4 5\n", "line 1: .*--columns"),
        ("year,left,right\n2020,1,2\n", "line 1: which two .*--columns"),
        ("who,whom,start,end\na,b,1,2\n", "line 1: which two"),
        ("person,friend\nAnn,Bob\nBob,Cy\n", "line 1: this could be a header or an edge"),
        ("u v\nv w\n", "line 1: this could be a header or an edge"),
        ("s t\ns 1\n1 2\n", "line 1: this could be a header or an edge"),
        ("b,a\nsource,target\nb,c\n", "line 1: this stands above the header"),
        ("1 2 3\n2 1 3\n3 1 2\n", "line 1: this could be an edge .*--format adjlist"),
        ("node,neighbours\n1,2 3\n2,1\n3,1\n", "line 2: '2 3' looks like a list of neighbours"),
        ("a: b\nb: a\nc: a\n", "line 1: 'a:' ends as the first label of an adjacency list"),
        ("*Vertices 2\n1 a\n2 b\n*Edges\n1 2\n", "line 4: .*--format"),
        ("% sym dynamic\n1 2 +1 5\n1 2 -1 6\n", "dynamic network"),
        (MATRIX + "pattern symmetric\n2 3 1\n1 3\n", "line 2: the matrix is not square"),
        (MATRIX + "pattern general\n3 3 2\n1 3\n", "line 2: the header says 2 entries"),
        (MATRIX + "real general\n3 3 1\n1 3 0,5\n", "line 3: .*decimal point"),
        ("<graphml><graph>", "not valid GraphML"),
        (f"<graphml><graph>{AB}</graph><graph>{BA}</graph></graphml>", "holds one graph"),
    ],
)
def test_a_doubtful_file_is_refused_with_the_cause(saved, read, text, message):
    with pytest.raises(ValueError, match=message):
        read(saved(text))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("a b 1\na b 1\n", "line 2: the edge a b is listed twice"),
        ("1 2 1\n1 2.0 1\n", "line 2: the edge 1 2 is listed twice"),
        ("a b 1\nb a 2\n", "line 2: the edge b a is listed twice"),
        (MATRIX + "real skew-symmetric\n2 2 1\n2 1 3\n", "directed"),
        (MATRIX + "real general\n2 2 2\n2 1 3\n1 2 4\n", "directed"),
        (GRAPHML.format("weight", "directed", AB), "directed: the arc from a to b"),
        ("graph [ directed 1 node [id 1] node [id 2] edge [source 1 target 2] ]", "directed"),
        ("Source,Target,Type\na,b,Directed\n", "directed"),
        ("# Directed graph: votes\n1\t2\n", "directed"),
        ("% asym unweighted\n1 2\n", "directed"),
        ("p sp 2 1\na 1 2 5\n", "directed"),
        (GRAPHML.format("cost", "undirected", AB), "'cost', but no 'weight'"),
        ("from,to,cost\na,b,3\n", "line 1: is 'cost' the weight"),
        ("from,to,weight\na,b,\n", "line 2: the weight is missing"),
        ("from;to;weight\na;b;0,5\n", "line 2: .*decimal point"),
    ],
)
def test_weights_in_doubt_stop_only_max_cut(saved, text, message):
    assert read_cover(saved(text)).number_of_edges() == 1
    with pytest.raises(ValueError, match=message):
        read_cut(saved(text))


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.clq", "c from to\np edge 3 2\ne 1 2\ne 2 3\n"),
        ("a.DIMACS", "P EDGE 3 2\nE 1 2\nE 2 3\n"),
        ("a.gr", "p td 3 2\n1 2\n2 3\n"),
        ("a.gset", "3 2\n1 2\n2 3\n"),
        ("G1", "3 2\n1 2 1\n2 3 1\n"),
        (
            "a.gml",
            'comment "mine"\ngraph [node [id 1] node [id 2] node [id 3]\n'
            "edge [source 1 target 2] edge [source 2 target 3]]",
        ),
        ("a.tsv", "1\t2\n2\t3\n"),
        ("C125.9", "c a path\np edge 3 2\ne 1 2\ne 2 3\n"),
        ("out.path", "% sym unweighted\n1 2\n2 3\n"),
        ("a.graph", "% a path\n3 2\n2\n1 3\n2\n"),
        ("a.adjlist", "2: 1, 3\n1: 2\n3:\n"),
    ],
)
def test_the_suffix_names_the_format_under_any_gz(saved, name, text):
    for file in (saved(text, name), saved(gzip.compress(text.encode()), f"{name}.gz")):
        assert weights(read_cut(file)) == {(1, 2): 1, (2, 3): 1}


def test_the_adjacency_list_that_networkx_writes_comes_back(tmp_path):
    graph = nx.gnm_random_graph(12, 9, seed=0)
    nx.write_adjlist(graph, tmp_path / "a.adjlist")
    assert nx.utils.graphs_equal(read_cover(tmp_path / "a.adjlist"), graph)
    (tmp_path / "a.adjlist").write_text("1 -> 2\n")
    with pytest.raises(ValueError, match="line 1: expected a node and its neighbours"):
        read_cover(tmp_path / "a.adjlist")


def test_metis_has_a_line_for_each_node_with_the_weights_that_its_flags_declare(saved):
    assert list(nx.isolates(read_cover(saved("3 1\n3\n\n1\n", "a.graph")))) == [2]
    graph = read_cut(saved("3 2 11\n7 2 5\n8 1 5 3 6\n9 2 6\n", "a.graph"))
    assert weights(graph) == {(1, 2): 5, (2, 3): 6}
    assert dict(graph.nodes(data="weight")) == {1: 7, 2: 8, 3: 9}
    with pytest.raises(ValueError, match="says 2 edges"):
        read_cut(saved("3 2\n2\n1 3\n", "a.graph"))


def test_the_columns_of_a_table_may_be_two_sides(saved):
    graph = read_cut(saved("user,film,weight\n1,1,5\n2,1,3\n"), format="bipartite")
    assert (len(graph), weights(graph)) == (3, {("L1", "R1"): 5, ("L2", "R1"): 3})


@pytest.mark.parametrize("tag", ["n", "v"])
def test_weights_of_nodes_stop_only_a_cover_that_they_could_change(saved, tag):
    def solved(task, *of_nodes):
        lines = "".join(f"{tag} {node} {weight}\n" for node, weight in enumerate(of_nodes, 1))
        file = saved(f"p edge 3 2\n{lines}e 1 2\ne 2 3\n", "a.clq")
        return gr.solve(task.baseline, task, file).objective

    assert (solved(VertexCover, 4, 4, 4), solved(MaxCut, 1, 9, 1)) == (1, 2)
    with pytest.raises(ValueError, match="unequal weights"):
        solved(VertexCover, 1, 9)


def test_max_cut_adds_up_parallel_edges_and_refuses_one_way_arcs():
    twice = nx.MultiGraph([(0, 1, {"weight": 2}), (0, 1), (1, 2)])
    assert gr.solve(MaxCut.baseline, MaxCut, twice).objective == 4
    mixed = Data(edge_index=tensor([[0, 1, 1], [1, 0, 2]]), num_nodes=3)
    for directed in (mixed, nx.DiGraph([(0, 1)])):
        with pytest.raises(ValueError, match="directed"):
            gr.solve(MaxCut.baseline, MaxCut, directed)


def test_routing_keeps_to_the_direction_and_the_number_of_links(saved):
    def delay(network, *packets):
        env = Routing(5)
        env.new_episode(network)
        env._born, env._at, env._to = np.array([(0, *packet) for packet in packets]).T.copy()
        while (seen := env.observe()).agents:
            hops = seen.graph["packet", "hop", "router"]
            closer = np.flatnonzero(hops["edge_attr"][:, 0] == 1)
            env.act(dict(zip(seen.agents, closer, strict=True)))
        return seen.extras["delay"]

    read = Routing().read_instance
    ring = Data(edge_index=tensor([[0, 1, 2], [1, 2, 0]]), num_nodes=3)
    for one_way in (ring, read(saved("% asym unweighted\n1 2\n2 3\n3 1\n"))):
        assert delay(one_way, (1, 0)) == 2
    assert delay(read(saved("1 2\n2 3\n3 1\n")), (1, 0)) == 1
    links = "edge [source 0 target 1 Speed 10] " * 2 + "edge [source 1 target 2]"
    backbone = read(saved(f"graph [ node [id 0] node [id 1] node [id 2] {links} ]"))
    assert delay(backbone, *[(0, 1)] * 3) == (1 + 1 + 2) / 3
    assert delay(backbone, *[(1, 2)] * 3) == (1 + 2 + 3) / 3
    with pytest.raises(ValueError, match="unequal weights"):
        delay(read(saved("a b 1\nb c 5\n")), (0, 1))
    with pytest.raises(ValueError, match="one-way"):
        delay(nx.DiGraph([(0, 1), (1, 2)]), (0, 1))


def test_an_unknown_suffix_needs_the_format(saved):
    file = saved("p edge 3 1\ne 1 2 5\n", "graph.dat")
    with pytest.raises(ValueError, match=r"the suffix \.dat names no format .*--format"):
        read_cut(file)
    assert weights(read_cut(file, format="dimacs")) == {(1, 2): 5}
    with pytest.raises(ValueError, match=r"must be one of dimacs, .*'pajek'"):
        read_cut(file, format="pajek")
    with pytest.raises(ValueError, match="only a table has columns"):
        read_cut(file, (1, 2), "dimacs")


@pytest.mark.parametrize("read", [read_cover, read_cut])
@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.txt", "4 2\n1 2\n2 3\n"),
        ("a.txt", "4 2\n1 2\n2 1\n2 3\n3 2\n"),
        ("a.txt", "nodes edges\n4 2\n1 2\n2 3\n"),
        ("a.csv", "4,2\n1,2,1\n2,3,1\n"),
        ("a.csv", "4,2\nu,v,w\n1,2,1\n2,3,1\n"),
    ],
)
def test_a_gset_file_is_never_read_as_a_table(saved, read, name, text):
    with pytest.raises(ValueError, match="--format"):
        read(saved(text, name))
    graph = read(saved(text, name), format="gset")
    assert (list(graph), list(graph.edges)) == ([1, 2, 3, 4], [(1, 2), (2, 3)])


@pytest.mark.parametrize(
    ("text", "columns", "edges"),
    [
        ("Trips,2024\nyear,cost,Left,Right\n1,5,a,b\n", ("left", "right", "cost"), {("a", "b"): 5}),
        ("person,friend\nAnn,Bob\nBob,Cy\n", ("person", "friend"), PEOPLE),
        ("edge_id,left,right\n0,10,11\n1,11,12\n", (2, 3), PATH),
        (",0,1\n0,10,11\n1,11,12\n", (2, 3), PATH),
        ("0,Ann,Bob\n1,Bob,Cy\n", (2, 3), PEOPLE),
        ("from,to\n1,2,5\n", (1, 2, 3), {(1, 2): 5}),
        ("4 2\n1 2\n2 3\n", (1, 2), {(2, 4): 1, (1, 2): 1, (2, 3): 1}),
        ("a b\nc d\n", (1, 2), {("a", "b"): 1, ("c", "d"): 1}),
    ],
)
def test_columns_are_chosen_by_title_or_number(saved, text, columns, edges):
    assert weights(read_cut(saved(text), columns)) == edges


def test_wrong_columns_are_refused(saved):
    file = saved("Trips\nleft,right\na,b\n")
    with pytest.raises(ValueError, match=r"line 2: expected a header with .*'rihgt'"):
        read_cover(file, ("left", "rihgt"))
    for columns in ("ab", (2, 2), (0, 1), (1, "b")):
        with pytest.raises(ValueError, match="columns must be"):
            read_cover(file, columns)


@pytest.mark.parametrize("separator", [",", ";", "\t", " ", ", "])
@pytest.mark.parametrize("title", ["", "Friends\n", "Friends of Ann, as of 2024\n\n"])
def test_separators_case_empty_rows_and_a_title_make_no_difference(saved, separator, title):
    rows = [
        ("Id", "SOURCE", "Target", "Weight"),
        ("", "", "", ""),
        (0, "Ann", "Bob", 2),
        (),
        (1, "Bob", "Cy", -0.5),
    ]
    file = saved(title + "\n".join(separator.join(map(str, row)) for row in rows), "friends.csv")
    assert weights(read_cut(file)) == {("Ann", "Bob"): 2, ("Bob", "Cy"): -0.5}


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
