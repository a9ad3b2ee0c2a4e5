"""Passing and ``After``, against values worked out on paper and a listing of all joint actions."""

import itertools
import json
import math
from collections import Counter

import networkx as nx
import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from tensordict import TensorDict
from torch_geometric.data import Batch
from torchrl.data import Bounded, Categorical
from torchrl.objectives import ClipPPOLoss, DQNLoss
from torchrl.objectives.value import GAE

import graphrl as gr
from graphrl.agents.as_json import dump_env_schema, load_env_schema
from graphrl.agents.schema import EnvSchema
from graphrl.envs.stepper import python_values
from tests import puzzles
from tests.support import FLAG, Scripted, allocations, as_lists, learner_of, randomize, seeds, zero

SPEC = gr.GraphSpec({"x": 1, "a": FLAG, "b": FLAG}, {"w": 1})
NODE, MAYBE = gr.SelectNode(), gr.SelectNode(optional=True)
NEIGHBOUR = {"u": NODE, "v": gr.After("u", NODE, among="neighbors")}
PATH = [(0, 1), (1, 0), (1, 2), (2, 1)]


def graph_of(nodes, edges, a=None, b=None):
    return {
        "x": np.arange(nodes),
        "a": np.ones(nodes, bool) if a is None else a,
        "b": np.ones(nodes, bool) if b is None else b,
        "edge_index": np.array(edges, int).reshape(-1, 2).T,
        "w": np.arange(len(edges)),
    }


def env_on(graph, action, in_group=False, mask=None):
    if not in_group:
        return Scripted([gr.Observation(graph, action_mask=mask)] * 2, spec=SPEC, action=action)
    seen = gr.Observation(graph, {7: 0}, action_mask={7: mask})
    return Scripted([seen] * 2, spec=SPEC, agents=gr.Agents(action, 1))


def copies(env, count):
    return gr.GraphBatcher(SPEC).pack(torch.stack([env.reset()] * count))


def log_prob(env, actor, action):
    step = env.reset().set("action", action)
    return actor.get_dist(step).log_prob(step["action"]).item()


@pytest.mark.parametrize(
    ("nodes", "mask", "action", "expected"),
    [(3, None, 0, 1 / 4), (3, None, -1, 1 / 4), (0, None, -1, 1), (3, False, 2, 1 / 3)],
)
def test_a_pass_is_one_more_option(nodes, mask, action, expected):
    env = env_on(graph_of(nodes, []), MAYBE, mask=mask)
    found = log_prob(env, zero(gr.GraphActor(env)), torch.tensor(action))
    assert found == pytest.approx(math.log(expected), abs=1e-6)


def test_a_node_and_then_a_neighbour_on_a_path_beside_an_isolated_node():
    env = env_on(graph_of(4, PATH), NEIGHBOUR)
    actor = zero(gr.GraphActor(env))
    for (u, v), expected in {(0, 1): 1 / 3, (1, 0): 1 / 6}.items():
        action = {"u": torch.tensor(u), "v": torch.tensor(v)}
        assert math.exp(log_prob(env, actor, action)) == pytest.approx(expected, abs=1e-6)
    assert set(actor(copies(env, 200))["action", "u"].tolist()) == {0, 1, 2}
    with pytest.raises(ValueError, match="illegal value 3"):
        log_prob(env, actor, {"u": torch.tensor(3), "v": torch.tensor(0)})


def later_rows(among, first, graph):
    targets = {v for u, v in graph["edge_index"].T.tolist() if u == first}
    rows = set(np.flatnonzero(graph["b"]).tolist())
    return {
        "all": rows,
        "others": rows - {first},
        "neighbors": rows & targets,
        "non_neighbors": rows - targets - {first},
    }[among]


def joint_actions(amongs, optional, graph, chosen=None):
    """Each legal ``(u, v, ...)`` by plain recursion, with None for a pass and what follows it."""
    if chosen is None:
        rows, rest = set(np.flatnonzero(graph["a"]).tolist()), amongs
    else:
        rows, rest = later_rows(amongs[0], chosen, graph), amongs[1:]
    found = {(None,) * (len(rest) + 1)} if optional[0] else set()
    for row in rows:
        tails = joint_actions(rest, optional[1:], graph, row) if rest else {()}
        found |= {(row, *tail) for tail in tails}
    return found


AMONGS = ["all", "others", "neighbors", "non_neighbors"]


@settings(max_examples=50)
@given(st.booleans(), seeds)
def test_the_policy_the_random_policy_and_the_env_allow_just_the_joint_actions(in_group, seed):
    rng = np.random.default_rng(seed)
    nodes, amongs = int(rng.integers(1, 5)), rng.choice(AMONGS, rng.integers(1, 3)).tolist()
    edges = rng.integers(nodes, size=(rng.integers(8), 2))  # with loops and parallel edges
    graph = graph_of(nodes, edges, *(rng.random((2, nodes)) < 0.8))
    optional = (rng.random(len(amongs) + 1) < 0.3).tolist()
    action = [gr.SelectNode(mask="a", optional=optional[0])]
    for place, among in enumerate(amongs):
        later = gr.SelectNode(mask="b", optional=optional[place + 1])
        action.append(gr.After(place, later, among=among))
    env, legal = env_on(graph, tuple(action), in_group), joint_actions(amongs, optional, graph)
    if not legal:
        with pytest.raises(ValueError, match="no legal option"):
            env.reset()
        return
    key = ("agents", "action") if in_group else ("action",)

    def as_tuples(steps):
        columns = [steps[*key, str(place)].flatten().tolist() for place in range(len(action))]
        return [tuple(None if v == -1 else v for v in row) for row in zip(*columns, strict=True)]

    listed = torch.tensor([[-1 if row is None else row for row in joint] for joint in legal])
    steps = copies(env, len(listed))
    for place, column in enumerate(listed.T):
        steps[*key, str(place)] = column.unsqueeze(1) if in_group else column
    actor = randomize(gr.GraphActor(env, encoder=gr.GraphEncoder(SPEC, hidden=4, depth=1)))
    chances = actor.get_dist(steps).log_prob(steps[key]).exp().flatten().tolist()
    chances = dict(zip(legal, chances, strict=True))
    assert sum(chances.values()) == pytest.approx(1, abs=1e-5)

    drawn = Counter(as_tuples(actor(copies(env, 1).expand(2000).clone())))
    assert drawn.keys() <= legal
    assert max(abs(drawn[joint] / 2000 - p) for joint, p in chances.items()) < 0.05
    assert set(as_tuples(gr.RandomPolicy(env)(copies(env, 1).expand(2000).clone()))) == legal

    env.reset()
    accepted, shape, group = set(), (1,) if in_group else (), key[0] if in_group else None
    observed = env._last_observed
    for row in torch.tensor(list(itertools.product(range(-1, nodes), repeat=len(action)))):
        step = TensorDict({(*key, str(at)): value.reshape(shape) for at, value in enumerate(row)})
        try:
            taken = observed.take_action(group, step)
        except ValueError:
            continue
        decoded = python_values(observed.agents[group], taken)
        accepted.add(tuple(value for (value,) in decoded.values()))
    assert accepted == legal


SHOP = gr.HeteroGraphSpec(
    {"op": {"x": 1}, "machine": {"x": 1}},
    {("op", "fits", "machine"): {}, ("op", "ran_on", "machine"): {}},
)


def shop(**options):
    graph = {
        "op": {"x": [0, 1]},
        "machine": {"x": [0, 1, 2]},
        ("op", "fits", "machine"): {"edge_index": [[1, 1], [0, 2]]},
    }
    action = {
        "op": gr.SelectNode(node_type="op", optional=True),
        "machine": gr.After("op", gr.SelectNode(node_type="machine"), among="neighbors", **options),
        "speed": gr.After("machine", Bounded(0, 1, (1,))),
    }
    return Scripted([gr.Observation(graph)] * 2, spec=SHOP, action=action)


@pytest.mark.parametrize("chooser", ["actor", "random", "placeholder"])
def test_after_a_pass_act_gets_none_for_the_later_parts(chooser):
    env = shop(edge_type=("op", "fits", "machine"))
    policy = {"actor": gr.GraphActor(env), "random": gr.RandomPolicy(env), "placeholder": None}
    taken = set()
    for _ in range(30):
        env.rollout(1, policy[chooser])
        (action,) = env.taken
        taken.add((action["op"], action["machine"], action["speed"] is None))
    assert taken == {(None, None, True), (1, 0, False), (1, 2, False)}


def test_a_part_that_a_pass_leaves_out_has_no_probability():
    env = shop(edge_type=("op", "fits", "machine"))
    action = {"op": torch.tensor(-1), "machine": torch.tensor(-1), "speed": torch.tensor([0.3])}
    assert log_prob(env, zero(gr.GraphActor(env)), action) == pytest.approx(math.log(1 / 2))


def test_an_edge_may_follow_its_source_and_labels_come_back():
    graph = nx.DiGraph([("a", "b"), ("a", "c")])
    nx.set_node_attributes(graph, 0, "x")
    action = {"u": NODE, "e": gr.After("u", gr.SelectEdge(), among="neighbors")}
    env = Scripted([gr.Observation(graph)] * 2, action=action)
    taken = set()
    for _ in range(20):
        env.rollout(1, gr.GraphActor(env))
        taken.add(tuple(env.taken[0].values()))
    assert taken == {("a", ("a", "b")), ("a", ("a", "c"))}


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (shop, "edge_type of After must be one of"),
        (lambda: env_on({}, {"v": gr.After("u", NODE), "u": NODE}), "comes before it"),
        (lambda: env_on({}, {"u": Categorical(2), "v": gr.After("u", NODE)}), "must name a Select"),
        (lambda: gr.After("u", NODE, among="neighbours"), "Did you mean 'neighbors'"),
        (lambda: gr.After("u", Categorical(2), among="others"), "is for a SelectNode"),
        (lambda: gr.After("u", gr.PerNode(Categorical(2))), "After takes one"),
        (lambda: gr.to_gymnasium(env_on({}, NEIGHBOUR), max_options=3), "takes no After"),
    ],
)
def test_a_dependence_that_makes_no_sense_is_refused(make, message):
    with pytest.raises(ValueError, match=message):
        make()


@pytest.mark.parametrize(
    ("action", "mask", "taken", "message"),
    [
        (NODE, None, -1, "only a selection with optional=True may pass"),
        (MAYBE, False, -1, "action_mask forbids"),
        (NEIGHBOUR, None, {"u": 0, "v": 2}, "not among the neighbors of node 0"),
    ],
)
def test_the_env_refuses_an_illegal_action(action, mask, taken, message):
    env = env_on(graph_of(3, PATH), action, mask=mask)
    state = env.reset().update({"action": taken})
    with pytest.raises(ValueError, match=message):
        env.step(state)


@pytest.mark.parametrize("algorithm", [gr.DQN, gr.SAC, gr.VDN])
def test_an_algorithm_without_dependent_parts_says_so_when_it_is_built(algorithm):
    with pytest.raises(ValueError, match="PPO takes every kind"):
        learner_of(algorithm(), env_on({}, NEIGHBOUR, in_group=True))


def test_the_cost_is_linear_in_the_nodes():
    def largest(nodes):
        action = {"u": NODE, "v": gr.After("u", NODE, among="non_neighbors")}
        env = env_on(graph_of(nodes, puzzles.ring(nodes).T), action)
        actor, state = gr.GraphActor(env), env.reset()
        return max(allocations(lambda: actor(state)))

    assert largest(4000) < 11 * largest(400)


def test_the_encoder_runs_once():
    env, calls = shop(edge_type=("op", "fits", "machine")), []
    actor = gr.GraphActor(env)
    actor.network.trunk.encoder.register_forward_hook(lambda *_: calls.append(1))
    actor(env.reset())
    assert len(calls) == 1


def test_the_stock_ppo_loss_starts_at_a_ratio_of_one():
    env = gr.vectorize(lambda: shop(edge_type=("op", "fits", "machine")), 8)
    # Narrow, as large outputs would saturate the speed, whose log-probability then rounds badly.
    actor = randomize(gr.GraphActor(env, encoder=gr.GraphEncoder(SHOP, hidden=4)))
    critic = gr.GraphCritic(env)
    steps = env.rollout(4, actor, break_when_any_done=False)
    GAE(gamma=0.9, lmbda=0.9, value_network=critic, deactivate_vmap=True)(steps)
    out = ClipPPOLoss(actor, critic)(steps)
    assert out["kl_approx"].item() == pytest.approx(0, abs=1e-5)


def test_a_stock_loss_that_looks_actions_up_in_a_table_is_refused_a_pass():
    env = puzzles.PickOrPass()
    with pytest.raises(TypeError, match="value of a pass"):
        gr.set_keys(env, DQNLoss(gr.GraphQ(env), action_space="categorical"))


def test_files_the_dataset_and_check_env_take_both(tmp_path):
    action = {"u": MAYBE, "v": gr.After("u", NODE, among="neighbors")}
    env = gr.vectorize(lambda: env_on(graph_of(4, PATH), action), 4)
    gr.check_env(lambda: env_on(graph_of(4, PATH), action), episodes=3)
    schema = EnvSchema.of(env)
    loaded = load_env_schema(json.loads(json.dumps(dump_env_schema(schema))))
    assert [part.declared for part in loaded.groups[0].parts] == list(action.values())
    steps = env.rollout(6, gr.RandomPolicy(env), break_when_any_done=False)
    gr.save_rollout(tmp_path / "steps.safetensors", steps, env)
    assert as_lists(gr.load_rollout(tmp_path / "steps.safetensors").steps) == as_lists(steps)
    batch = Batch.from_data_list(list(gr.RolloutDataset(tmp_path / "steps.safetensors")))
    local = steps["action", "v"].flatten()
    assert -1 in local
    assert batch.action_v.tolist() == torch.where(local < 0, -1, local + batch.ptr[:-1]).tolist()
