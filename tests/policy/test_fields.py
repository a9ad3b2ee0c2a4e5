"""Law 10: every declared field can change the policy's output. And fields of any dtype or size."""

import copy
from itertools import product

import pytest
import torch
from tensordict import TensorDict
from torch_geometric import nn as pyg
from torchrl.data import Binary, Bounded, Categorical, MultiCategorical, Unbounded
from torchrl.envs import InitTracker

import graphrl as gr
from tests.formats.cases import OwnEncoder
from tests.formats.envs import EveryPart, Everything, Fleet
from tests.support import LOCAL, PLAIN, Scripted, allocations, randomize, steps

# Each kind of row, with two of its values.
ROWS = {
    "float": (Unbounded((1,)), [0.5], [2.0]),
    "bfloat16": (Unbounded((1,), dtype=torch.bfloat16), [0.5], [2.0]),
    "float64": (Unbounded((1,), dtype=torch.float64), [0.5], [2.0]),
    "integer": (Bounded(0, 9, (1,), dtype=torch.int64), [1], [3]),
    "flag": (Binary(1, dtype=torch.bool), [False], [True]),
    "category": (Categorical(3), 0, 2),
    "many": (Categorical(500), 7, 499),
    "several": (MultiCategorical([2, 100]), [1, 3], [1, 99]),
    "node": (gr.NodeIndex(), 0, 2),
}
RING = [[0, 1, 2, 3, 2], [1, 2, 3, 0, 0]]


def logits(actor, env):
    return actor.get_dist(env.reset()).logits


def with_field(place, row, value, action, alone):
    fields = {"nodes": {"x": 1}, "edges": {}, "context": {}, "agents": {}}
    fields[place]["field"] = row
    graph = {"x": [0.0, 1, 2, 3], "edge_index": RING}
    graph |= {"nodes": {"field": [value] * 4}, "edges": {"field": [value] * 5}}.get(place, {})
    graph |= {"field": value} if place == "context" else {}
    spec = gr.GraphSpec(fields["nodes"], fields["edges"], fields["context"])
    if alone:
        return Scripted([gr.Observation(graph)], spec=spec, action=action)
    agents = gr.Agents(action, 1, observation=fields["agents"].get("field"))
    own = {"a": value} if place == "agents" else None
    return Scripted([gr.Observation(graph, {"a": 0}, features=own)], spec=spec, agents=agents)


PLACES = [("agents", False), *product(("nodes", "edges", "context"), (True, False))]
CONVS = ["sage", "gatv2", pyg.GraphConv]
# Only edge fields pass through a layer's own code, so elsewhere the layers take turns.
CASES = [
    (kind, conv, *place)
    for turn, (kind, place) in enumerate(product(ROWS, PLACES))
    for conv in (CONVS if place == ("edges", False) else [CONVS[turn % 3]])
]


@pytest.mark.parametrize(("kind", "conv", "place", "alone"), CASES)
def test_every_kind_of_field_in_every_place_changes_the_policy(kind, conv, place, alone):
    row, *values = ROWS[kind]
    first, second = (with_field(place, row, value, Categorical(3), alone) for value in values)
    encoder = gr.GraphEncoder(first.observation_spec["graph"], hidden=8, depth=2, conv=conv)
    actor = randomize(gr.GraphActor(first, encoder=encoder))
    assert (logits(actor, first) - logits(actor, second)).abs().max() > 1e-5


@pytest.mark.parametrize("place", ["edges", "context"])
def test_a_reference_reaches_the_choice_past_an_encoder_that_ignores_it(place):
    envs = [with_field(place, gr.NodeIndex(), node, gr.SelectEdge(), True) for node in (0, 2)]
    actor = randomize(gr.GraphActor(envs[0], encoder=pyg.GCN(1, 8, 1)))
    assert (logits(actor, envs[0]) - logits(actor, envs[1])).abs().max() > 1e-5


def test_the_node_that_is_meant_stands_out_among_equal_nodes():
    spec = gr.GraphSpec({"x": 1}, context={"here": gr.NodeIndex()})
    graphs = [{"x": [1.0] * 3, "edge_index": [], "here": here} for here in (0, 2, -1)]
    envs = [Scripted([gr.Observation(g)], spec=spec, action=gr.SelectNode()) for g in graphs]
    actor = randomize(gr.GraphActor(envs[0]))
    first, last, nowhere = actor.get_dist(torch.stack([env.reset() for env in envs])).probs
    torch.testing.assert_close(first, last.flip(0))
    assert abs(first[0] - first[1]) > 1e-4
    torch.testing.assert_close(nowhere, torch.full((3,), 1 / 3))


def test_an_observed_node_is_one_of_the_agents_own_graph():
    envs = [with_field("agents", gr.NodeIndex(), n, Categorical(3), False) for n in (2, -1, 0)]
    actor, states = randomize(gr.GraphActor(envs[0])), torch.stack([env.reset() for env in envs])
    states["graph", "x"] = torch.randn(3, 4, 1)
    alone = torch.stack([actor.get_dist(state).logits for state in states])
    torch.testing.assert_close(actor.get_dist(states).logits, alone)
    states["agents", "observation"][0] = 4
    with pytest.raises(ValueError, match=r"observes node \[4\], outside its graph"):
        actor(states)


def test_a_node_type_that_no_message_brings_to_the_agents_is_warned_of(recwarn):
    spec = gr.HeteroGraphSpec({"car": {"x": 1}, "sign": {"x": 1}}, {("car", "sees", "sign"): {}})
    env = Scripted([], spec=spec, agents=gr.Agents(Categorical(2), 1, node_type="car"))
    gr.GraphActor(env, encoder=gr.GraphEncoder(spec, **LOCAL | {"reverse": True}))
    gr.GraphActor(env)
    assert not [warning for warning in recwarn if "cannot see" in str(warning.message)]
    with pytest.warns(UserWarning, match=r"cannot see the \['sign'\] nodes.*reverse=True"):
        gr.GraphActor(env, encoder=gr.GraphEncoder(spec, **LOCAL))


@pytest.mark.parametrize("conv", ["sage", "gatv2"])
@pytest.mark.parametrize("make_env", [Everything, Fleet])
def test_a_lookup_gives_the_values_and_gradients_of_one_hot_codes(make_env, conv, monkeypatch):
    env = gr.vectorize(make_env, 3)
    encoder = gr.GraphEncoder(make_env().observation_spec["graph"], hidden=8, conv=conv)
    critic, state = randomize(gr.GraphCritic(env, encoder=encoder)), env.reset()

    def value_and_gradient():
        value = critic(state.clone())[critic.out_keys[0]]
        return value, torch.autograd.grad(value.sum(), list(critic.parameters()))

    looked_up = value_and_gradient()
    monkeypatch.setattr("graphrl.policy.fields._MOST_ONE_HOT", 1000)
    torch.testing.assert_close(looked_up, value_and_gradient(), atol=1e-4, rtol=1e-4)


def test_a_category_with_20000_values_is_looked_up():
    codes, rows = Categorical(20_000), torch.arange(2000)
    spec = gr.GraphSpec({"item": codes}, {"link": codes}, {"shop": codes})
    graph = {"item": rows, "link": rows, "shop": 5, "edge_index": torch.stack([rows, rows.roll(1)])}
    on_nodes = {agent: agent for agent in range(2000)}
    agents = gr.Agents(gr.SelectEdge(), 2000, observation=codes)
    env = Scripted([gr.Observation(graph, on_nodes, features=on_nodes)], spec=spec, agents=agents)
    actor, critic, state = gr.GraphActor(env), gr.GraphCritic(env), env.reset()
    used = allocations(lambda: critic(actor(state))["agents", "state_value"].sum().backward())
    assert 0 < max(used) < 20e6  # the one-hot codes of one field would take 160 MB


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float64, 1e-4), (torch.bfloat16, 0.3)])
@pytest.mark.parametrize("conv", ["sage", "gin", "gatv2", "gcn", pyg.TransformerConv, None])
def test_a_policy_in_another_dtype_acts_and_agrees_with_float32(dtype, tolerance, conv):
    env, spec = gr.vectorize(EveryPart, 2), EveryPart().observation_spec["graph"]
    env = env.append_transform(InitTracker())
    encoder = OwnEncoder(spec) if conv is None else gr.GraphEncoder(spec, hidden=8, conv=conv)
    actor = gr.GraphActor(env, encoder=encoder, memory=True)
    moved = copy.deepcopy(actor).to(dtype)
    played = env.rollout(3, moved)
    assert env.full_action_spec.is_in(played[:, 0].select("action"))
    log_probs = [own.get_dist(played).log_prob(played["action"]) for own in (actor, moved)]
    torch.testing.assert_close(*log_probs, atol=tolerance, rtol=0, check_dtype=False)
    log_probs[1].sum().backward()
    torch.testing.assert_close(
        *(gr.FlatSteps(played).encoded(own.network.trunk) for own in (actor, moved)),
        atol=tolerance,
        rtol=0,
        check_dtype=False,
    )


def test_a_mean_over_many_nodes_is_right_in_bfloat16():
    critic = randomize(gr.GraphCritic(Scripted([], spec=PLAIN, action=Categorical(2))))
    edges = torch.zeros(2, 0, dtype=torch.int64)
    state = steps([TensorDict(x=torch.ones(3000, 1), edge_index=edges)])

    def hidden(trunk):
        flat = gr.FlatSteps(state)
        return trunk(flat.agents(trunk), flat.encoded(trunk)).hidden.float()

    expected, found = hidden(critic.trunk), hidden(critic.bfloat16().trunk)
    assert (found - expected).norm() < 0.05 * expected.norm()
