"""The layers and encoders that users bring."""

import re
from functools import partial

import pytest
import torch
from torch_geometric import nn as pyg
from torch_geometric.data import Data

import graphrl as gr
from graphrl.policy.actor import Actors
from graphrl.policy.networks import NetworkOptions, build_actor
from tests.puzzles import Aim
from tests.support import Drift, Scripted, plain, randomize, steps

SPEC = gr.GraphSpec({"x": 2}, {"edge_attr": 3})
NODES_ONLY = gr.GraphSpec({"x": 2})
LAYERS = sorted(name for name in pyg.conv.__all__ if not re.match("Message|CuGraph", name))


def graph(nodes, spec=SPEC):
    out = spec.rand()
    out["x"], out["edge_index"] = (
        torch.randn(nodes, 2),
        torch.randint(max(nodes, 1), (2, 3 * nodes)),
    )
    return out.set("edge_attr", torch.randn(3 * nodes, 3)) if spec is SPEC else out


def assert_keeps_graphs_apart_and_reads_edges(encoder):
    first, batcher = graph(5), gr.GraphBatcher(SPEC)
    changed = first.clone().set("edge_attr", torch.randn(15, 3))
    alone = encoder(batcher(steps([first])).data)
    together = encoder(batcher(steps([first, graph(0), graph(7), changed])).data)
    torch.testing.assert_close(together[:5], alone, atol=1e-4, rtol=0)
    assert (together[-5:] - alone).abs().max() > 1e-3
    together.sum().backward()
    assert all(p.grad.isfinite().all() for p in encoder.parameters() if p.grad is not None)


@pytest.mark.parametrize("name", LAYERS)
def test_each_of_pygs_layers_obeys_law_2_or_is_refused_with_what_to_write(name):
    try:
        encoder = gr.GraphEncoder(SPEC, hidden=8, depth=1, conv=getattr(pyg.conv, name))
    except ValueError as error:
        refusal = str(error)
    else:
        return assert_keeps_graphs_apart_and_reads_edges(encoder)
    assert re.search(rf"conv: {name} .*Pass a function that makes the layer", refusal, re.DOTALL)


@pytest.mark.parametrize(
    ("conv", "cause"),
    [
        (pyg.GatedGraphConv, r"does not start with the arguments \(in_channels"),
        (pyg.ChebConv, "needs other arguments: .*'K'"),
        (pyg.GENConv, "unless it gets norm=None"),
    ],
)
def test_a_refusal_gives_its_cause(conv, cause):
    with pytest.raises(ValueError, match=cause):
        gr.GraphEncoder(SPEC, conv=conv)


@pytest.mark.parametrize(
    "conv",
    [
        partial(pyg.GATConv, heads=4),
        partial(pyg.ChebConv, K=2),
        partial(pyg.GraphSAGE, num_layers=2),
        partial(pyg.GENConv, norm=None),
        lambda inputs, outputs: pyg.SAGEConv(-1, 3),
        lambda inputs, outputs: pyg.GatedGraphConv(outputs, num_layers=2),
        lambda inputs, outputs, edge_dim: pyg.GPSConv(
            inputs, pyg.GATConv(inputs, outputs, edge_dim=edge_dim), norm=None
        ),
    ],
)
def test_layers_with_options_and_other_widths_work(conv):
    assert_keeps_graphs_apart_and_reads_edges(gr.GraphEncoder(SPEC, hidden=8, conv=conv))


def test_a_layer_that_mixes_graphs_is_refused():
    class Centred(pyg.GraphConv):
        def forward(self, x, edge_index):
            return super().forward(x - x.mean(0), edge_index)

    with pytest.raises(ValueError, match="Centred for a graph depends on the other graphs"):
        gr.GraphEncoder(SPEC, conv=Centred)


def env_of(spec, **declaration):
    return Scripted([], spec=spec, **declaration or {"action": gr.SelectNode()})


@pytest.mark.parametrize("model", [pyg.GCN, pyg.GraphSAGE, partial(pyg.GAT, edge_dim=3)])
def test_a_pyg_model_gets_the_fields_that_it_names(model):
    gnn = model(2, 8, 2, norm="graph_norm")
    spec = SPEC if gnn.supports_edge_attr else NODES_ONLY
    actor, batch = gr.GraphActor(env_of(spec), encoder=gnn), steps([graph(3, spec), graph(5, spec)])
    alone = [gnn(**g.to_dict()) for g in batch["graph"]]
    torch.testing.assert_close(
        gr.FlatSteps(batch).encoded(actor.network.trunk)["node"], torch.cat(alone)
    )


def test_pygs_sequential_and_mlp_are_encoders():
    layer, mlp, one = pyg.GraphConv(2, 8), pyg.MLP([2, 8], norm=None), graph(4, NODES_ONLY)
    chain = pyg.Sequential("x, edge_index", [(layer, "x, edge_index -> x")])
    for encoder, expected in [(chain, layer(one["x"], one["edge_index"])), (mlp, mlp(one["x"]))]:
        trunk = gr.GraphActor(env_of(NODES_ONLY), encoder=encoder).network.trunk
        torch.testing.assert_close(gr.FlatSteps(steps([one])).encoded(trunk)["node"], expected)


def test_a_heterogeneous_model_gets_dicts_by_type():
    edges = {("a", "to", "b"): {}, ("b", "to", "a"): {}}
    spec = gr.HeteroGraphSpec({"a": {"x": 1}, "b": {"x": 2}}, edges)
    gnn = pyg.HGTConv({"a": 1, "b": 2}, 8, (["a", "b"], list(edges)))
    actor = gr.GraphActor(env_of(spec, action=gr.SelectNode(node_type="b")), encoder=gnn)
    batch = steps([spec.rand(), spec.rand()])
    data = gr.GraphBatcher(spec)(batch).data
    torch.testing.assert_close(
        gr.FlatSteps(batch).encoded(actor.network.trunk), gnn(data.x_dict, data.edge_index_dict)
    )


def test_an_argument_that_is_no_field_is_named():
    class Mine(torch.nn.Module):
        def forward(self, features, edge_index):
            return features

    with pytest.raises(ValueError, match=r"needs 'features'.*'edge_attr', 'edge_index', 'x'"):
        gr.GraphActor(env_of(SPEC), encoder=Mine())


class Vandal(torch.nn.Module):
    """Notes the largest feature that it gets, and then changes its input in every way."""

    def __init__(self, seen):
        super().__init__()
        self.layer, self.note = torch.nn.Linear(1, 4), lambda value: seen.append(value)

    def forward(self, data):
        self.note(data.x.max().item())
        data.x /= 2
        data.x = data.x / 5
        out = self.layer(data.x)
        data.batch.zero_()
        del data.edge_index
        return out


@pytest.mark.parametrize(
    "algorithm",
    [
        gr.DQN(frames_per_batch=4, warmup_frames=0, updates=2),
        gr.SAC(frames_per_batch=4, warmup_frames=0, updates=2),
        gr.PPO(frames_per_batch=4, shared_critic=False),
    ],
)
def test_each_call_sees_the_envs_values_whatever_an_encoder_does_to_them(algorithm):
    observations, seen = [gr.Observation(plain([10, 10]).to_dict())] * 3, []
    env = partial(Scripted, observations, action=gr.SelectNode())
    options = {"encoder": lambda spec: Vandal(seen), "num_envs": 2, "validations": 0}
    options["normalize"] = False

    def forget_the_trials_on_random_graphs(frames, metrics, policy):
        if frames == 4:
            seen.clear()

    gr.train(env, algorithm, frames=8, callback=forget_the_trials_on_random_graphs, **options)
    assert set(seen) == {10}


def test_a_hook_on_our_encoder_changes_only_its_own_input():
    env = Drift()
    critics = [randomize(gr.GraphCritic(env)) for _ in range(2)]
    critics[0].trunk.encoder.register_forward_pre_hook(
        lambda _, args: setattr(args[0], "x", -args[0].x)
    )
    state = env.reset()
    expected = critics[1](state.clone())["state_value"]
    torch.testing.assert_close(Actors(critics)(state)["state_value"], expected)


@pytest.mark.filterwarnings("ignore:Full backward hook")
def test_a_hook_on_our_encoder_gets_its_gradient():
    env, gradients = Drift(), []
    critic = gr.GraphCritic(env)
    critic.trunk.encoder.register_full_backward_pre_hook(lambda _, grad: gradients.append(grad))
    critic(env.reset())["state_value"].sum().backward()
    assert len(gradients) == 1


def embeddings(actor, graphs):
    return gr.FlatSteps(steps(graphs)).encoded(actor.network.trunk)["node"]


def test_an_encoder_that_mixes_graphs_gets_them_one_at_a_time():
    class Centred(pyg.GraphConv):
        def forward(self, x, edge_index):
            return super().forward(x - x.mean(0), edge_index)

    encoder, graphs = Centred(2, 4), [graph(nodes, NODES_ONLY) for nodes in (3, 6, 2)]
    with pytest.warns(UserWarning, match="one at a time"):
        actor = gr.GraphActor(env_of(NODES_ONLY), encoder=encoder)
    found, expected = embeddings(actor, graphs), [encoder(**g.to_dict()) for g in graphs]
    torch.testing.assert_close(found, torch.cat(expected))
    assert found.requires_grad


@pytest.mark.parametrize("options", [{"dropout": 0.5}, {"norm": "batch_norm"}, {"cached": True}])
def test_a_graph_has_one_embedding_while_collecting_and_learning(options):
    first, second = graph(5, NODES_ONLY), graph(5, NODES_ONLY)
    gnn = pyg.GCN(2, 8, 2, **options)
    gnn(**first.to_dict())  # as in pretraining, which fills a cache
    reference = pyg.GCN(2, 8, 2, norm=options.get("norm")).eval()
    reference.load_state_dict(gnn.state_dict())
    actor = gr.GraphActor(env_of(NODES_ONLY), encoder=gnn).train()
    torch.testing.assert_close(
        embeddings(actor, [first, second])[5:], reference(**second.to_dict())
    )


def test_an_encoder_that_is_random_in_eval_mode_is_refused():
    class Noisy(torch.nn.Module):
        def forward(self, data):
            return torch.nn.functional.dropout(data.x)

    with pytest.raises(ValueError, match="Noisy gives another output each time"):
        gr.GraphActor(env_of(SPEC), encoder=Noisy())


@pytest.mark.parametrize(
    ("model", "field"),
    [(pyg.GCN, "edge_attr"), (pyg.GAT, "edge_attr"), (pyg.GraphSAGE, "edge_weight")],
)
def test_a_model_that_drops_a_field_is_refused_unless_it_is_stored(model, field):
    env = env_of(gr.GraphSpec({"x": 2}, {field: 1}))
    with pytest.raises(ValueError, match=rf"does not take the fields \['{field}'\]"):
        gr.GraphActor(env, encoder=model(2, 8, 1))
    gnn, config = model(2, 8, 1), gr.GraphActor(env).network.config
    with pytest.warns(UserWarning, match="stored policy can act"):
        stored = build_actor(config, NetworkOptions(lambda spec: gnn))
    one = graph(4, NODES_ONLY)
    expected = gnn(**one.to_dict())
    torch.testing.assert_close(embeddings(stored, [one.set(field, torch.rand(12, 1))]), expected)


@pytest.mark.parametrize("node", [-1, 2, 10**12])
def test_our_encoder_checks_the_edges_of_a_pyg_graph_before_it_counts(node):
    data = Data(x=torch.ones(2, 2), edge_index=torch.tensor([[0], [node]]))
    with pytest.raises(IndexError, match=f"edge_index points outside its 2 .* at {node}"):
        gr.GraphEncoder(NODES_ONLY, depth=1)(data)


class Unreachable(torch.nn.Linear):
    def forward(self, agents):
        made = torch.distributions.Uniform(-0.5 + 0 * super().forward(agents), 0.5)
        made.has_rsample = False
        return made


def test_sac_refuses_a_head_that_no_gradient_can_reach():
    heads = {"action": lambda spec, width: Unreachable(width, spec.shape[0])}
    sac = gr.SAC(frames_per_batch=4, warmup_frames=0, updates=1)
    with pytest.raises(ValueError, match="Uniform, which has no rsample"):
        gr.train(Aim, sac, frames=4, num_envs=2, validations=0, heads=heads)


def test_a_users_layer_gets_only_the_declared_edge_fields():
    spec = gr.GraphSpec({"x": 2}, {"weight": 1})
    widths = []
    gr.GraphEncoder(
        spec, conv=lambda i, o, edge_dim: widths.append(edge_dim) or pyg.GraphConv(i, o)
    )
    assert set(widths) == {1}
