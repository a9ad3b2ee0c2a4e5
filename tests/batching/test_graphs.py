"""The mega-graph, from arrays and back to packed fields."""

import numpy as np
import pytest
import torch
from tensordict import TensorDict

import graphrl as gr
from graphrl.batching.graphs import Graphs
from graphrl.ragged.tensor import store_and_index
from graphrl.specs.convert import to_arrays
from graphrl.specs.graph import schema_of

SCHEMA = schema_of(gr.GraphSpec({"x": 1, "boss": gr.NodeIndex()}, context={"goal": gr.NodeIndex()}))


def ring(size, **changes):
    rows = np.arange(size)
    graph = {"x": rows, "boss": rows - 1, "edge_index": [rows, np.roll(rows, 1)], "goal": size - 1}
    return to_arrays(SCHEMA, graph | changes)


def test_nodes_count_through_the_batch_and_from_each_graph_again_when_packed():
    arrays = [ring(2), ring(0), ring(3)]
    graphs = Graphs.from_arrays(arrays, SCHEMA)
    assert graphs.values["edge_index",].tolist() == [[0, 1, 2, 3, 4], [1, 0, 4, 2, 3]]
    assert graphs.values["boss",].tolist() == [-1, 0, -1, 2, 3]
    assert graphs.values["goal",].tolist() == [1, -1, 4]
    packed = graphs.to_ragged()
    assert packed["goal",].tolist() == [1, -1, 2]
    for key in [("x",), ("boss",), ("edge_index",)]:
        assert [x.tolist() for x in packed[key].to_list()] == [a[key].tolist() for a in arrays]
    again = Graphs.from_steps(TensorDict(graph=packed, batch_size=[3]), SCHEMA, ("graph",))
    torch.testing.assert_close(again.values, graphs.values)


def test_a_field_that_did_not_change_is_stored_once():
    first = Graphs.from_arrays([ring(2), ring(3)], SCHEMA).to_ragged()
    second = Graphs.from_arrays([ring(2, x=[5, 6]), ring(3)], SCHEMA).to_ragged(first)
    shared = [
        store_and_index(first[key])[0] is store_and_index(second[key])[0]
        for key in [("x",), ("edge_index",)]
    ]
    assert shared == [False, True]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"x": [0, np.inf]}, "'x': expected finite values"),
        ({"boss": [0]}, "'boss': expected 2 rows"),
        ({"boss": [0, -2]}, "'boss': .* 0 to 1, or -1, got -2"),
        ({"goal": 2}, "'goal': .* 0 to 1, or -1, got 2"),
        ({"edge_index": [[0], [2]]}, "'edge_index': .* 0 to 1, got 2"),
        ({"edge_index": [[-1], [0]]}, "'edge_index': .* 0 to 1, got -1"),
    ],
)
def test_a_fault_names_its_field_and_its_graph(change, message):
    with pytest.raises(ValueError, match=rf"{message}.*\(In graph 1\.\)"):
        Graphs.from_arrays([ring(3), ring(2, **change), ring(3)], SCHEMA)
