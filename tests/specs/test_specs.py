import pickle

import pytest
import torch
from tensordict import TensorDict
from torch_geometric.data import Data
from torchrl.data import Composite

import graphrl as gr
from tests.support import RICH, rich, steps

SPEC = gr.GraphSpec(nodes={"x": 4}, edges={"edge_attr": 2})
TYPED = gr.HeteroGraphSpec(
    nodes={"op": {"x": 4, "on": gr.NodeIndex("machine")}, "machine": {"x": 2}},
    edges={("op", "uses", "machine"): {"edge_attr": 1}},
)
GOOD = {
    "x": torch.ones(3, 4),
    "edge_index": torch.tensor([[0], [2]]),
    "edge_attr": torch.ones(1, 2),
}


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (
            {"edge_index": torch.tensor([[0], [7]])},
            "'edge_index'.*3 nodes, so expected 0 to 2, got 7",
        ),
        ({"edge_index": torch.tensor([[-1], [0]])}, "'edge_index'.*got -1"),
        ({"edge_attr": torch.ones(5, 2)}, "'edge_attr'.*1 rows.*got 5"),
        ({"x": torch.ones(3, 5)}, r"'x'.*\[N, 4\], got \[3, 5\]"),
        ({"edge_index": torch.zeros(5, 2).long()}, r"'edge_index'.*got \[5, 2\]"),
        ({"x": torch.full((3, 4), torch.nan)}, "'x'.*finite.*nan"),
        ({"edge_index": torch.tensor([[0.5], [1]])}, "'edge_index'.*int64"),
    ],
)
def test_a_malformed_graph_is_refused_by_field(change, message):
    bad = GOOD | change
    assert SPEC.is_in(GOOD)
    for form in (bad, Data(**bad), TensorDict(bad)):
        assert not SPEC.is_in(form)
        with pytest.raises(ValueError, match=message):
            SPEC.validate(form)
    with pytest.raises(ValueError, match=message):
        gr.GraphBatcher(SPEC)(steps([TensorDict(GOOD), TensorDict(bad)]))


@pytest.mark.parametrize("nodes", [0, 1, 7])
def test_any_size_is_valid(nodes):
    assert RICH.is_in(rich(nodes))


@pytest.mark.parametrize("spec", [RICH, TYPED])
@pytest.mark.parametrize(
    "operation",
    [
        lambda s: s.clone(),
        lambda s: s.to("cpu"),
        lambda s: s.expand(2, 3)[1][0],
        lambda s: s.unsqueeze(0).squeeze(0),
        lambda s: torch.stack([s, s]).unbind(0)[1],
        lambda s: pickle.loads(pickle.dumps(s)),
        lambda s: Composite(graph=s).expand(4).clone()[2]["graph"],
    ],
)
def test_a_spec_survives(spec, operation):
    result = operation(spec)
    assert type(result) is type(spec)
    assert result.to("cpu") == spec.to("cpu")
    assert spec.is_in(result.rand())


def test_rand_varies_in_size():
    graphs = RICH.rand([20])
    assert RICH.is_in(graphs)
    assert len({len(graph["x"]) for graph in graphs}) > 3


def test_typed_references_are_checked_against_their_own_type():
    graph = {"op": {"x": torch.ones(3, 4), "on": [0, -1, 1]}, "machine": {"x": torch.ones(1, 2)}}
    with pytest.raises(ValueError, match=r"'op.on'.*1 nodes, so expected 0 to 0, or -1, got 1"):
        TYPED.validate(graph)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: gr.GraphSpec({"batch": 1}), "reserved"),
        (lambda: gr.GraphSpec({"x": 1}, {"x": 1}), "twice"),
        (lambda: gr.GraphSpec({}), "at least one node field"),
        (lambda: gr.GraphSpec({"x": 0}), "positive width"),
        (lambda: gr.HeteroGraphSpec({"a__b": {"x": 1}}), "without '__'"),
        (lambda: gr.HeteroGraphSpec({"a": {"x": 1}}, {("a", "to", "b"): {}}), "must join"),
        (lambda: gr.HeteroGraphSpec({"a": {"x": 1}}, [("a", "to", "a")]), "are dicts"),
        (lambda: gr.HeteroGraphSpec(["a"]), "are dicts"),
    ],
)
def test_a_bad_declaration_is_refused(make, message):
    with pytest.raises(ValueError, match=message):
        make()
