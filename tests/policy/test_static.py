"""``GraphEncoder(static=...)``."""

import copy
import pickle
from functools import partial

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch_geometric import nn as pyg
from torch_geometric.data import Batch, Data
from torch_geometric.explain.algorithm.utils import set_masks

import graphrl as gr
from graphrl.tasks import MaxCut
from tests import puzzles
from tests.formats.envs import Fleet
from tests.support import RICH, randomize, rich, steps

BATCHER = gr.GraphBatcher(RICH)
FIELDS = ["x", "kind", "parent", "edge_attr", "clock"]


def encoder_of(static=("x", "edge_attr"), **options):
    return gr.GraphEncoder(RICH, hidden=8, depth=2, static=static, **options)


def batch(graphs):
    return BATCHER(steps(graphs)).data


def later(graph, static=("x", "edge_attr")):
    """The same instance in another state."""
    return rich(len(graph["x"])).update(graph.select("edge_index", *static))


def unshared(encoder, data):
    twin = copy.deepcopy(encoder)
    twin._encode_once = lambda graphs, encode, modules: encode(graphs)
    return twin, twin(data)


def nodes_encoded(encoder):
    counts, encode = [], encoder._pass_messages
    encoder._pass_messages = lambda graphs: (
        counts.append(graphs.segments["node"].total) or encode(graphs)
    )
    return counts


@settings(max_examples=15)
@given(
    st.sets(st.sampled_from(FIELDS)),
    st.lists(st.lists(st.integers(0, 3), min_size=1, max_size=5), min_size=2, max_size=3),
    st.sampled_from(["sage", "gatv2", pyg.TransformerConv]),
)
def test_sharing_changes_no_value_and_no_gradient(static, calls, conv):
    encoder = encoder_of(["edge_index", *static], conv=conv, reverse=True)
    instances = [rich(n) for n in (0, 3, 3, 5)]
    for numbers in calls:
        data = batch([later(instances[number], static) for number in numbers])
        twin, expected = unshared(encoder, data)
        with torch.no_grad():
            torch.testing.assert_close(encoder(data), expected, atol=1e-4, rtol=1e-4)
        if len(expected):
            gradients = (
                torch.autograd.grad(out.sin().sum(), list(own.parameters()), materialize_grads=True)
                for own, out in [(encoder, encoder(data)), (twin, expected)]
            )
            torch.testing.assert_close(*gradients, atol=1e-3, rtol=1e-3)


def test_an_instance_is_encoded_once_in_a_batch_and_once_over_steps():
    encoder, first, second = encoder_of(), rich(3), rich(5)
    counts = nodes_encoded(encoder)
    encoder(batch([later(first), later(second), later(first), later(first)]))
    with torch.no_grad():
        for graphs in ([first, first], [first], [second, first], [first, second]):
            encoder(batch(list(map(later, graphs))))
    assert counts == [8, 3, 5]


def test_a_rollout_encodes_each_episode_once():
    env = MaxCut(nodes=6, num_envs=3)
    actor = gr.GraphActor(
        env, encoder=gr.GraphEncoder(env.observation_spec["graph"], static=["edge_index"])
    )
    counts = nodes_encoded(actor.network.trunk.encoder)
    with torch.no_grad():
        env.rollout(24, actor, break_when_any_done=False)  # two episodes of 12 steps
    assert len(counts) == 2


@pytest.mark.parametrize(
    "change",
    [
        lambda encoder, data: encoder.embedding.inputs[0].weight.data.numpy().fill(0.5),
        lambda encoder, data: encoder.load_state_dict(encoder_of().state_dict()),
        lambda encoder, data: encoder.bfloat16(),
        lambda encoder, data: encoder.fields.normalize(),
        lambda encoder, data: setattr(encoder.norms[0][0], "eps", np.float32(3)),
        lambda encoder, data: encoder.updates[0].__setitem__(0, torch.nn.Tanh()),
        lambda encoder, data: encoder.updates[0][0].register_forward_hook(lambda *a: -a[2]),
        lambda encoder, data: set_masks(encoder, torch.zeros(8), data.edge_index),
        lambda encoder, data: data.x.numpy().fill(1),
        lambda encoder, data: data.edge_attr[0].add_(1),
        lambda encoder, data: data.edge_index[1].fill_(0),
    ],
)
def test_nothing_is_stale(change):
    encoder, data = encoder_of(), batch([rich(4)])
    with torch.no_grad():
        before = encoder(data)
        change(encoder, data)
        after = encoder(data)
        encoder._encode_once = lambda graphs, encode, modules: encode(graphs)
        torch.testing.assert_close(after, encoder(data))
    assert not torch.allclose(before, after.float(), atol=1e-4)


@pytest.mark.parametrize("place", ["class", "function", "hook"])
def test_nothing_is_kept_of_a_users_code(place):
    gain = [1.0]

    class Scaled(pyg.GraphConv):
        def forward(self, x, edge_index):
            return gain[0] * super().forward(x, edge_index)

    def with_function(inputs, outputs):
        return pyg.GINConv(pyg.MLP([inputs, 8, outputs], act=lambda x: gain[0] * x, norm=None))

    encoder = encoder_of(conv={"class": Scaled, "function": with_function, "hook": "sage"}[place])
    if place == "hook":
        encoder.updates[0][0].register_forward_hook(lambda *given: gain[0] * given[2])
    data, counts = batch([rich(4)] * 2), nodes_encoded(encoder)
    with torch.no_grad():
        before = encoder(data)
        gain[0] = 3.0
        assert not torch.allclose(before, encoder(data), atol=1e-4)
    assert counts == [4, 4]


class Dropping(pyg.GraphConv):
    def forward(self, x, edge_index):
        return torch.nn.functional.dropout(super().forward(x, edge_index), 0.5, self.training)


def test_equal_graphs_get_their_own_input_gradients_and_their_own_dropout():
    graph = rich(4)
    encoder, data = encoder_of(), batch([graph, graph])
    (gradient,) = torch.autograd.grad(encoder(data.requires_grad_("x"))[4:, 0].sum(), data.x)
    assert gradient.abs().sum(1).gt(0).tolist() == [False] * 4 + [True] * 4
    for conv in (partial(pyg.GATConv, dropout=0.5), Dropping):
        assert not torch.allclose(*encoder_of(conv=conv)(batch([graph, graph])).chunk(2))


def test_pygs_own_batch_a_lone_graph_and_a_shuffled_batch_agree():
    spec = gr.GraphSpec({"x": 1, "y": 1})
    encoder = gr.GraphEncoder(spec, hidden=8, static=["x"])
    x, edges = torch.randn(4, 1), torch.randint(4, (2, 6))
    graphs = [Data(x=x, y=torch.randn(4, 1), edge_index=edges) for _ in range(3)]
    data, expected = Batch.from_data_list(graphs), torch.cat([encoder(own) for own in graphs])
    torch.testing.assert_close(encoder(data), expected)
    data.edge_index = data.edge_index.flip(1)
    torch.testing.assert_close(encoder(data), expected)


@pytest.mark.parametrize("static", [["edge_index"], ["x", "clock"], FIELDS])
@pytest.mark.parametrize("key", [*FIELDS, "edge_index"])
def test_every_field_matters(static, key):
    encoder, graph = encoder_of(static), rich(6)
    first, second = encoder(batch([graph, graph.clone().set(key, rich(6)[key])])).split(6)
    assert (first - second).abs().max() > 1e-3


def test_a_heterogeneous_graph_is_the_same_alone_and_among_others():
    env = gr.vectorize(Fleet, 3)
    encoder = gr.GraphEncoder(env.observation_spec["graph"], hidden=8, static=["edge_index"])
    critic, rollout = randomize(gr.GraphCritic(env, encoder=encoder)), env.rollout(3)
    (key,) = critic.out_keys
    with torch.no_grad():
        alone = torch.stack([critic(step)[key] for step in rollout.clone().unbind(1)], 1)
    torch.testing.assert_close(critic(rollout)[key], alone, atol=1e-3, rtol=1e-3)


def test_a_copy_holds_no_graph():
    encoder = encoder_of()
    size = len(pickle.dumps(encoder))
    with torch.no_grad():
        encoder(batch([rich(1000)]))
    assert len(pickle.dumps(encoder)) < size + 1000


@pytest.mark.parametrize(("static", "message"), [(["colour"], "colour"), ("x", "list of names")])
def test_a_wrong_name_is_refused(static, message):
    with pytest.raises(ValueError, match=message):
        encoder_of(static)


@pytest.mark.parametrize(
    "algorithm",
    [
        gr.PPO(frames_per_batch=128, lr=0.01),
        gr.DQN(frames_per_batch=128, warmup_frames=0, updates=6, lr=0.01),
    ],
)
def test_it_learns_and_its_run_loads_and_resumes(algorithm, tmp_path):
    options = {"encoder": {"hidden": 16, "depth": 1, "static": ["edge_index"]}, "validations": 0}
    gr.train(puzzles.PickNode, algorithm, frames=256, out=tmp_path / "run", **options)
    gr.train(puzzles.PickNode, algorithm, frames=640, out=tmp_path / "run", resume=True, **options)
    assert gr.evaluate(gr.load_run(tmp_path / "run").policy, puzzles.PickNode).mean_return > 0.9


def test_a_run_holds_the_names_however_they_were_listed(tmp_path):
    algorithm, options = gr.PPO(frames_per_batch=16), {"out": tmp_path / "run", "validations": 0}
    gr.train(MaxCut, algorithm, frames=16, encoder={"static": ("x", "edge_index")}, **options)
    assert gr.load_run(tmp_path / "run").config["encoder"]["static"] == ["edge_index", "x"]
    encoder = {"static": {"edge_index", "x"}}
    assert (
        gr.train(MaxCut, algorithm, frames=32, encoder=encoder, resume=True, **options).frames == 32
    )
