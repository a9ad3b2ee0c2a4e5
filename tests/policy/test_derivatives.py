"""Law 9: a cache or a fused kernel changes no value and no derivative of any order."""

import pytest
import torch
from torch.autograd import gradcheck, gradgradcheck
from torch_geometric.data import Data
from torch_geometric.explain import Explainer, GNNExplainer
from torch_geometric.explain.algorithm.utils import clear_masks, set_hetero_masks, set_masks

import graphrl as gr
from graphrl.policy.actor import Actors
from graphrl.policy.gnn.convs import make_conv
from graphrl.policy.gnn.messages import Adjacency
from tests.support import LOCAL, RICH, Drift, randomize, rich, steps

FUSED = ["sage", "gin", "gcn"]
EDGES = torch.tensor([[0, 1, 1, 2, 3, 3], [1, 2, 2, 2, 0, 1]])


def test_the_second_derivative_of_a_neighbour_sum_is_the_one_on_paper():
    x = torch.ones(2, 1, requires_grad=True)
    y = Adjacency(torch.tensor([[0], [1]]), 2, 2).sum(x).square().sum() + x.square().sum()
    (first,) = torch.autograd.grad(y, x, create_graph=True)  # y = 2 x0^2 + x1^2
    assert torch.autograd.grad(first.sum(), x)[0].flatten().tolist() == [4, 2]


@pytest.mark.parametrize("name", FUSED)
def test_a_fused_layer_has_pygs_derivatives_up_to_the_third(name):
    layer = randomize(make_conv(name, 4, 0, False)).double()
    x = torch.randn(5, 4, dtype=torch.float64, requires_grad=True)
    ours, pygs = layer(x, x, Adjacency(EDGES, 5, 5), None), layer.conv(x, EDGES)
    for _ in range(3):
        ours, pygs = (
            torch.autograd.grad(out.sin().sum(), x, create_graph=True)[0] for out in (ours, pygs)
        )
        torch.testing.assert_close(ours, pygs)


@pytest.mark.parametrize("edges", [{}, {"w": 1}])
@pytest.mark.parametrize("conv", ["balanced", *FUSED])
def test_every_way_to_differentiate_the_encoder_agrees_with_finite_differences(conv, edges):
    spec = gr.GraphSpec({"x": 1}, edges)
    encoder = gr.GraphEncoder(spec, hidden=4, depth=2, conv=conv, reverse=True).double()
    x, w = (torch.randn(n, 1, dtype=torch.float64, requires_grad=True) for n in (4, 6))

    def score(x, w):
        return encoder(Data(x=x, w=w, edge_index=EDGES))[:, 0].square().sum()

    assert gradcheck(score, (x, w), check_forward_ad=True, check_batched_grad=True)
    assert gradgradcheck(score, (x, w))
    expected = torch.autograd.functional.hessian(score, (x, w))
    torch.testing.assert_close(torch.func.hessian(score, (0, 1))(x, w), expected)


def test_sharing_an_encoders_pass_changes_no_value_or_gradient():
    env, encoder = Drift(), gr.GraphEncoder(RICH, hidden=8)
    critics = [randomize(gr.GraphCritic(env, encoder=encoder)) for _ in range(2)]
    batch = gr.GraphBatcher(RICH).pack(steps([rich(3), rich(5)]))

    def value_and_gradient(read):
        with torch.no_grad():
            critics[0].values(read())
        total = sum(critic.values(read()).square().sum() for critic in critics)
        return total, torch.autograd.grad(total, list(encoder.parameters()))

    expected, shared = value_and_gradient(lambda: gr.FlatSteps(batch)), gr.FlatSteps(batch)
    torch.testing.assert_close(value_and_gradient(lambda: shared), expected)
    alone = critics[1](batch)["state_value"]
    torch.testing.assert_close(Actors(critics)(batch)["state_value"], alone)


@pytest.mark.parametrize("name", FUSED)
def test_an_explanations_mask_acts_as_on_pygs_layer(name):
    layer, x = randomize(make_conv(name, 4, 0, False)), torch.randn(5, 4)
    plain = layer.conv(x, EDGES)
    set_masks(layer, torch.randn(6), EDGES)
    torch.testing.assert_close(layer(x, x, Adjacency(EDGES, 5, 5), None), layer.conv(x, EDGES))
    assert not torch.allclose(plain, layer.conv(x, EDGES))


@pytest.mark.parametrize("conv", ["balanced", "sage", "gin", "gatv2"])
def test_a_mask_of_zeros_removes_the_edges_of_its_type(conv):
    there, back = ("a", "to", "b"), ("b", "to", "a")
    edges = {there: {"w": 1, "via": gr.NodeIndex("a")}, back: {}}
    spec = gr.HeteroGraphSpec({"a": {"x": 1}, "b": {"x": 1}}, edges)
    graph = spec.rand()
    graph["a", "x"], graph["b", "x"] = torch.randn(4, 1), torch.randn(4, 1)
    graph["a__to__b"] = {"edge_index": EDGES, "w": torch.randn(6, 1), "via": EDGES[0]}
    graph["b__to__a", "edge_index"] = EDGES
    bare = graph.clone()
    bare["a__to__b"] = {"edge_index": EDGES[:, :0], "w": torch.ones(0, 1), "via": EDGES[0, :0]}
    data, without = (gr.GraphBatcher(spec)(steps([own])).data for own in (graph, bare))
    encoder = gr.GraphEncoder(spec, hidden=8, conv=conv, derived=())  # a mask is for messages
    whole, expected = encoder(data), encoder(without)
    set_hetero_masks(encoder, {there: torch.zeros(6)}, {there: EDGES}, apply_sigmoid=False)
    torch.testing.assert_close(encoder(data), expected)
    clear_masks(encoder)
    torch.testing.assert_close(encoder(data), whole)
    assert not torch.allclose(whole["b"], expected["b"])


def test_pygs_explainer_finds_the_edges_that_reach_a_node():
    class Score(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.encoder = gr.GraphEncoder(
                gr.GraphSpec({"x": 1}), hidden=8, depth=1, conv="sage", **LOCAL
            )

        def forward(self, x, edge_index):
            return self.encoder(Data(x=x, edge_index=edge_index))[:, 0]

    task = {"mode": "regression", "task_level": "node", "return_type": "raw"}
    explainer = Explainer(Score(), GNNExplainer(3), "model", task, edge_mask_type="object")
    mask = explainer(torch.randn(4, 1), EDGES, index=1).edge_mask
    # The edge from 3 to 0 counts too, as node 0 sends its in-degree.
    assert (mask > 0).tolist() == [True, False, False, False, True, True]
