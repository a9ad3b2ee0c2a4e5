import itertools
from functools import partial

import networkx as nx
import numpy as np
import pytest

import graphrl as gr
from graphrl.tasks import MaxCut
from graphrl.tasks.max_cut import reference
from graphrl.tasks.max_cut.env import generate


def test_the_best_cut_seen_equals_a_replay_of_the_flips_in_networkx():
    edges, weights, *_ = generate(np.random.default_rng(0), 12)
    graph = nx.empty_graph(12)
    graph.add_weighted_edges_from(zip(*edges.tolist(), weights * 2.5, strict=True))
    found = gr.solve(gr.RandomPolicy(MaxCut()), partial(MaxCut, 5), graph, seed=3)
    side = set(np.flatnonzero(np.random.default_rng(3).choice([-1, 1], 12) > 0).tolist())
    cuts = [nx.cut_size(graph, side, weight="weight")]
    for node in found.actions:
        side ^= {node}
        cuts.append(nx.cut_size(graph, side, weight="weight"))
    assert len(found.actions) == 24
    assert found.extras["cut"] == found.objective == max(cuts) > cuts[0]
    gr.check_env(MaxCut(8))


def test_enough_starts_find_the_exhaustive_optimum_in_the_graphs_labels():
    graph = nx.Graph()
    graph.add_weighted_edges_from(
        [("a", "b", 2), ("b", "c", -1), ("c", "d", 0.5), ("a", "c", 3), ("d", "d", 9)]
    )
    sides = [side for size in range(5) for side in itertools.combinations(graph, size)]
    best = max(nx.cut_size(graph, side, weight="weight") for side in sides)
    found = gr.solve(gr.RandomPolicy(MaxCut()), MaxCut, graph, samples=20)
    assert found.objective == found.baseline == best == 5.5
    assert set(found.solution) in ({"a", "d"}, {"b", "c"})


@pytest.mark.parametrize("weight", [1, 1e-12])
def test_local_search_ends_where_no_flip_gains(weight):
    graph = nx.gnm_random_graph(20, 60, seed=0)
    nx.set_edge_attributes(graph, weight, "weight")
    side = set(reference.local_search(graph, []))
    assert all(nx.cut_size(graph, side ^ {node}) <= nx.cut_size(graph, side) for node in graph)


@pytest.mark.parametrize(
    "text",
    [
        "4 2\n1 2 1\n2 3 -0.001\n",
        "\ufeff# née\r\nn,m\r\n4,2\r\n\r\nu,v,w\r\n1,2,1.0\r\n2,3,-1e-3\r\n",
        "4\t4\n1\t2\t1\n2\t1\t1\n2\t3\t-0.001\n3\t2\t-0.001",
    ],
)
def test_a_gset_file_reads_the_same_however_it_was_saved(text, tmp_path):
    (tmp_path / "g").write_bytes(text.encode())
    graph = MaxCut().read_instance(tmp_path / "g")
    assert (list(graph), list(graph.edges(data="weight"))) == (
        [1, 2, 3, 4],
        [(1, 2, 1), (2, 3, -0.001)],
    )


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("4 3\n1 2 1\n", "says 3 edges"),
        ("4 2\n1 2 1\n2 3", "line 3: expected 'U V WEIGHT'"),
        ("4 2\n1 2 1\n2 1 5\n", "line 3: .* listed twice"),
        ("4 1\n1 9 1\n", "line 2: a node"),
        ("1000000000000 1\n1 2 1\n", "number of nodes"),
    ],
)
def test_a_bad_gset_file_is_refused_with_its_line(text, message, tmp_path):
    (tmp_path / "g").write_text(text)
    with pytest.raises(ValueError, match=message):
        MaxCut().read_instance(tmp_path / "g")
