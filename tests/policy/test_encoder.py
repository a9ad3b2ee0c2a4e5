import pytest
import torch
from hypothesis import given, settings
from torch_geometric import nn as pyg

import graphrl as gr
from graphrl.policy.gnn.convs import make_conv
from graphrl.policy.gnn.messages import Adjacency, EdgeColumns
from tests.support import LOCAL, RICH, randomize, rich, sizes, steps

BATCHER = gr.GraphBatcher(RICH)
CONVS = ["balanced", "sage", "gin", "gatv2", "gcn", pyg.TransformerConv]


@pytest.mark.parametrize("name", ["sage", "gin", "gcn"])
@pytest.mark.parametrize("edges", [0, 40])
def test_fused_layers_equal_pygs_in_value_and_gradient(name, edges):
    layer = randomize(make_conv(name, 8, 0, False))
    x, edge_index = torch.randn(9, 8, requires_grad=True), torch.randint(8, (2, edges))
    outputs = layer(x, x, Adjacency(edge_index, 9, 9), None), layer.conv(x, edge_index)
    torch.testing.assert_close(*outputs)
    weights = torch.randn(9, 8)
    torch.testing.assert_close(
        *(torch.autograd.grad(out, [x, *layer.parameters()], weights) for out in outputs)
    )


def test_edge_features_enter_as_in_gine():
    layer = randomize(make_conv("gin", 8, 3, False))
    x, edge_index, features = torch.randn(9, 8), torch.randint(9, (2, 30)), torch.randn(30, 3)
    gine = pyg.GINEConv(torch.nn.Identity(), eps=layer.conv.eps.item())
    expected = layer.conv.nn(gine(x, edge_index, layer.embed(features)))
    edges = EdgeColumns([features], 30, x)
    torch.testing.assert_close(layer(x, x, Adjacency(edge_index, 9, 9), edges), expected)


@pytest.mark.parametrize("conv", CONVS)
@settings(max_examples=10)
@given(sizes)
def test_a_graph_gives_the_same_alone_in_a_batch_and_relabelled(conv, counts):
    encoder = gr.GraphEncoder(RICH, hidden=8, depth=2, conv=conv, reverse=True)
    graph, others = rich(5), [rich(n) for n in counts]
    order, edge_order = torch.randperm(5), torch.randperm(10)
    row = torch.cat([order.argsort(), torch.tensor([-1])])
    moved = graph.clone().update({key: graph[key][order] for key in ("x", "kind")})
    moved["parent"] = row[graph["parent"][order]]
    moved["edge_index"] = row[graph["edge_index"][:, edge_order]]
    moved["edge_attr"] = graph["edge_attr"][edge_order]
    alone = encoder(BATCHER(steps([graph])).data)
    together = encoder(BATCHER(steps([*others, moved])).data)[-5:]
    torch.testing.assert_close(together, alone[order], atol=1e-4, rtol=0)


@pytest.mark.parametrize("conv", CONVS)
@pytest.mark.parametrize("key", ["x", "kind", "parent", "edge_attr", "edge_index", "clock"])
def test_every_field_matters(conv, key):
    encoder, graph = gr.GraphEncoder(RICH, hidden=8, conv=conv), rich(6)
    changed = graph.clone().set(key, rich(6)[key])
    first, second = encoder(BATCHER(steps([graph, changed])).data).split(6)
    assert (first - second).abs().max() > 1e-3


@pytest.mark.parametrize("conv", ["balanced", "sage", "gin", "gatv2"])
def test_typed_messages_follow_their_edges(conv):
    spec = gr.HeteroGraphSpec({"a": {"x": 1}, "b": {"x": 2}}, {("a", "to", "b"): {"w": 1}})
    graph = spec.rand()
    graph["a", "x"], graph["b", "x"] = torch.randn(2, 1), torch.randn(3, 2)
    graph["a__to__b"] = {"edge_index": torch.tensor([[1], [2]]), "w": torch.ones(1, 1)}
    changed = graph.clone()
    changed["a", "x"][1] += 1
    out = gr.GraphEncoder(spec, conv=conv, **LOCAL)(
        gr.GraphBatcher(spec)(steps([graph, changed])).data
    )
    assert ((out["b"][:3] - out["b"][3:]).abs().amax(1) > 1e-5).tolist() == [False, False, True]
