"""The features that the default policy works out from the spec, and its view of the whole graph."""

import math
from itertools import product

import networkx as nx
import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from tensordict import lazy_stack
from torch.autograd import forward_ad
from torch_geometric.data import Batch, Data
from torchrl.data import Categorical, Unbounded
from torchrl.envs import ExplorationType, set_exploration_type

import graphrl as gr
from graphrl.batching.graphs import Graphs
from graphrl.policy.gnn.derived import DERIVED, DerivedFields, edge_lengths
from graphrl.policy.gnn.distances import Paths
from graphrl.specs.graph import schema_of
from tests.policy.towns import WORLD, driving, observation_of, world
from tests.support import FLAG, Scripted, allocations, randomize, seeds

PATH = [[0, 1, 2, 3], [1, 2, 3, 4]]


def graph_of(spec, **fields):
    values = {name: torch.as_tensor(value) for name, value in fields.items()}
    return Graphs.from_pyg(Data(**values), schema_of(spec))


def derive(kinds, spec, **fields):
    """The columns of the nodes and then, if they have any, those of the edges."""
    graph = graph_of(spec, **fields)
    return [*DerivedFields(graph.schema, kinds, graph.schema.keys)(graph).values()]


@given(seeds, st.sampled_from([1, 4, 12]), st.sampled_from([0, 3]))
def test_distances_are_networkxs_over_the_edges_of_all_types(seed, towns, cars):
    rng, schema = np.random.default_rng(seed), schema_of(WORLD)
    fields, nodes = world(rng, towns, cars), towns + cars
    env = Scripted([gr.Observation(fields)], spec=WORLD, action=Categorical(2))
    graph = Graphs.from_steps(env.reset(), schema, ("graph",))
    paths, known = Paths(graph, schema, edge_lengths(schema, schema.keys)), nx.MultiDiGraph()
    town, car, roads = paths.first["town"], paths.first["car"], fields["town__road__town"]
    known.add_nodes_from(range(nodes))
    known.add_weighted_edges_from(
        zip(*roads["edge_index"] + town, roads["km"].clip(0), strict=True)
    )
    known.add_edges_from(fields["car__at__town"]["edge_index"].T + [car, town], weight=0)
    ways = [(known.to_undirected(), None), (known, None), (known, "weight")]
    table = np.stack([nx.floyd_warshall_numpy(way, weight=weight) for way, weight in ways], 2)

    marked = rng.random((nodes, 2)) < 0.2
    nearest = np.where(marked[None, :, None], table[..., None], np.inf).min(1).reshape(nodes, 6)
    has_path = np.isfinite(nearest)
    found, reached = paths.to_marked(torch.from_numpy(marked), to_the_ends=False)
    farthest = nearest.max(0, where=has_path, initial=0)
    np.testing.assert_allclose(found, np.where(has_path, nearest, farthest), 1e-5)
    np.testing.assert_array_equal(reached, has_path[:, :4])

    pairs = rng.integers(-1, nodes, 4), rng.integers(4, size=7), rng.integers(nodes, size=7)
    anchors, others = pairs[0][pairs[1]], pairs[2]
    for outward, expected in enumerate([table[others, anchors], table[anchors, others]]):
        expected[anchors < 0] = np.inf
        found = paths.to_anchors(*map(torch.from_numpy, pairs), bool(outward))
        np.testing.assert_allclose(found, expected, 1e-5)


@given(seeds)
def test_the_shape_of_a_tree_gives_each_nodes_eccentricity(seed):
    tree = nx.random_labeled_tree(12, seed=seed)
    tree.add_edges_from((0, leaf) for leaf in range(12, 24))  # so that one has the highest degree
    nx.add_path(tree, [0, *range(24, 54)])  # and one is the farthest from it
    edges = np.array(tree.edges).T
    (found,) = derive(["shape"], gr.GraphSpec({"x": 1}), x=torch.ones(54, 1), edge_index=edges)
    assert found[:, 2].tolist() == [nx.eccentricity(tree, node) for node in range(54)]


def test_distances_follow_edges_and_marks_that_change_in_place():
    spec = gr.GraphSpec({"goal": FLAG})
    fields = DerivedFields(schema_of(spec), ["distances"], schema_of(spec).keys)
    goal, edges = torch.tensor([[True], [False], [False]]), torch.tensor([[1, 2], [0, 1]])

    def hops():
        graphs = Graphs.from_tensors({("goal",): goal, ("edge_index",): edges}, schema_of(spec))
        (columns,) = fields(graphs).values()
        return columns[:, 0].tolist()

    assert hops() == hops() == [0, 1, 2]
    edges[1, 1] = 0
    assert hops() == [0, 1, 1]
    goal[:2] = ~goal[:2]
    assert hops() == [1, 0, 2]


def test_offsets_and_differences_are_those_on_paper():
    spec = gr.GraphSpec({"at": 2, "here": FLAG, "next": gr.NodeIndex()}, context={"wind": 2})
    fields = {"at": [[0.0, 0], [3, 4], [6, 8]], "here": [[True], [False], [False]]}
    fields |= {"next": [2, -1, 1], "wind": [[3.0, 0]], "edge_index": [[2], [1]]}
    nodes, edges = derive(["relative", "differences"], spec, **fields)
    expected = [  # the flag; less the mean, the flagged node, the context, and the next node
        [1, -3, -4, 5, 0, 0, 0, -3, 0, 3, -6, -8, 10],
        [0, 0, 0, 0, 3, 4, 5, 0, 4, 4, 0, 0, 0],
        [0, 3, 4, 5, 6, 8, 10, 3, 8, math.sqrt(73), 3, 4, 5],
    ]
    torch.testing.assert_close(nodes, torch.tensor(expected))
    assert edges.tolist() == [[3, 4, 5]]


def test_equal_values_leave_no_rounding_error_and_large_integers_keep_their_last_digit():
    spec = gr.GraphSpec({"x": 1, "time": Unbounded((1,), dtype=torch.int64)})
    fields = {"x": torch.full((999, 1), 0.1), "time": 1_700_000_000 + torch.arange(999)[:, None]}
    nodes, edges = derive(["relative", "differences"], spec, **fields, edge_index=[[1], [0]])
    assert nodes.tolist() == [[0, offset] for offset in range(-499, 500)]
    assert edges.tolist() == [[0, 1]]


def drivers(*arguments):
    return Scripted([observation_of(*arguments)], spec=WORLD, agents=driving())


@settings(max_examples=8)
@given(seeds, st.lists(st.sampled_from([1, 2, 9]), max_size=3))
@pytest.mark.parametrize("options", [{}, {"whole": "attention", "static": ["town.place"]}])
def test_a_policy_gives_the_same_however_nodes_are_numbered_and_batched(options, seed, counts):
    rng = np.random.default_rng(seed)
    order = rng.permutation(7)
    env, moved = (drivers(np.random.default_rng(seed), 7, 3, way) for way in (None, order))
    others = [drivers(rng, towns, 2).reset() for towns in counts]
    actor = randomize(gr.GraphActor(env, encoder=gr.GraphEncoder(WORLD, hidden=8, **options)))
    with set_exploration_type(ExplorationType.DETERMINISTIC):
        alone = actor(env.reset())["agents"]
        among = actor(lazy_stack([*others, moved.reset()]))[-1]["agents"]
    for key in ("action_log_prob", ("action", "speed")):
        torch.testing.assert_close(among[key], alone[key], atol=1e-4, rtol=1e-3)
    assert order[among["action", "first"]].tolist() == alone["action", "first"].tolist()


MARKED = gr.GraphSpec({"x": 1, "on": FLAG}, {"w": 1}, {"goal": gr.NodeIndex()})


def marked(nodes):
    edges = torch.randint(max(nodes, 1), (2, 2 * nodes))
    fields = {"x": torch.randn(nodes, 1), "on": torch.rand(nodes, 1) < 0.3, "edge_index": edges}
    return Data(**fields, w=torch.rand(2 * nodes, 1), goal=torch.tensor([nodes - 1]))


@pytest.mark.parametrize("whole", ["mean", "attention"])
def test_empty_graphs_an_unsorted_batch_other_dtypes_and_a_transform_change_nothing(whole):
    encoder = randomize(gr.GraphEncoder(MARKED, hidden=8, depth=1, whole=whole))
    graphs = [marked(nodes) for nodes in (3, 0, 5)]
    expected, data = torch.cat([encoder(graph) for graph in graphs]), Batch.from_data_list(graphs)
    order = torch.randperm(8)
    row = order.argsort()
    data.update({key: data[key][order] for key in ("x", "on", "batch")})
    data.edge_index, data.goal = row[data.edge_index], torch.tensor([row[2], -1, row[7]])
    torch.testing.assert_close(encoder(data), expected[order])
    with forward_ad.dual_level():
        torch.testing.assert_close(encoder(data), expected[order])
    torch.testing.assert_close(encoder.double()(data).float(), expected[order])
    torch.testing.assert_close(encoder.bfloat16()(data).float(), expected[order], atol=0.1, rtol=0)


@pytest.mark.parametrize("on", [None, *DERIVED[:-1], "mean", "attention"])
def test_each_part_shows_something_that_is_unseen_without_it(on):
    """Each change lies beyond the reach of one layer from the first node."""
    whole, derived = (None, [on]) if on in DERIVED else (on, [])
    spec = gr.GraphSpec({"x": 1, "on": FLAG})
    encoder = randomize(gr.GraphEncoder(spec, hidden=8, depth=1, whole=whole, derived=derived))
    start = {"x": torch.zeros(5, 1), "on": torch.arange(5)[:, None] == 4}
    start["edge_index"] = torch.tensor(PATH)
    changes = {
        "value": {"x": start["on"].float()},
        "flag": {"on": start["on"].roll(-1)},
        "edge": {"edge_index": torch.tensor([[0, 1, 2, 2], [1, 2, 3, 4]])},
    }
    before = encoder(Data(**start))[0]
    seen = {
        name
        for name, change in changes.items()
        if not torch.allclose(encoder(Data(**start | change))[0], before, atol=1e-6)
    }
    expected = {"relative": {"value"}, "distances": {"flag", "edge"}, "shape": {"edge"}}
    assert seen == (set(changes) if whole else expected.get(on, set()))
    owners = [field.role for field in encoder.derivations[0].fields]
    assert owners == (["edge"] if on == "differences" else ["node"] * (on in expected))


@pytest.mark.parametrize("derived", [["pairs"], []])
def test_pairs_tell_options_apart_by_their_way_from_the_earlier_choice(derived):
    action = {"from": gr.SelectNode(mask="on"), "to": gr.After("from", gr.SelectNode())}
    spec = gr.GraphSpec({"on": FLAG})
    ring = np.stack([np.arange(6), np.roll(np.arange(6), -1)])
    env = Scripted(
        [gr.Observation({"on": np.ones(6, bool), "edge_index": ring})], None, spec, action=action
    )
    encoder = gr.GraphEncoder(spec, hidden=8, derived=derived)
    dist, table = randomize(gr.GraphActor(env, encoder=encoder)).get_dist(env.reset()), {}
    for first, steps in product((0, 4), range(1, 6)):
        chosen = dist.mode.update(
            {"from": torch.tensor(first), "to": torch.tensor((first + steps) % 6)}
        )
        table[first, steps] = dist.log_prob(chosen).item()
    assert all(table[0, steps] == pytest.approx(table[4, steps]) for steps in range(1, 6))
    assert len({round(table[0, steps], 5) for steps in range(1, 6)}) == (5 if derived else 1)


def test_torch_func_gives_the_gradients_of_autograd():
    env = drivers(np.random.default_rng(0), 5, 2)
    actor = randomize(gr.GraphActor(env, encoder=gr.GraphEncoder(WORLD, hidden=8, depth=1)))
    trunk, flat = actor.network.trunk, gr.FlatSteps(env.reset())
    inputs, weights = (flat.agents(trunk), flat.encoded(trunk)), trunk.surroundings.weight

    def total(weight):
        found = torch.func.functional_call(trunk, {"surroundings.weight": weight}, inputs)
        return found.hidden.square().sum()

    (expected,) = torch.autograd.grad(total(weights), weights)
    torch.testing.assert_close(torch.func.grad(total)(weights), expected)


def test_the_memory_for_many_agents_with_goals_is_linear():
    def largest(count):
        ring = np.stack([np.arange(count), np.roll(np.arange(count), -1)])
        goals = {agent: {"goal": (agent + 3) % count} for agent in range(count)}
        graph = {"x": np.ones(count), "edge_index": ring}
        observation = gr.Observation(graph, {agent: agent for agent in goals}, features=goals)
        agents = gr.Agents(gr.SelectEdge(), count, observation={"goal": gr.NodeIndex()})
        env = Scripted([observation], agents=agents)
        actor, step = gr.GraphActor(env), env.reset()
        return max(allocations(lambda: actor(step)))

    assert largest(2000) < 5 * largest(500)


def test_an_actor_and_a_critic_derive_their_features_once(monkeypatch):
    env, calls = drivers(np.random.default_rng(0), 4, 2), []
    actor, critic, flat = gr.GraphActor(env), gr.GraphCritic(env), gr.FlatSteps(env.reset())
    search = Paths.to_marked
    monkeypatch.setattr(Paths, "to_marked", lambda *a, **k: calls.append(1) or search(*a, **k))
    actor.distribution(flat)
    shared = critic.values(flat)
    assert len(calls) == 1
    torch.testing.assert_close(shared, critic.values(gr.FlatSteps(flat.steps)))


def test_a_time_is_taken_from_the_clock_whatever_their_names():
    time = Unbounded((1,), dtype=torch.int64)
    schema = schema_of(gr.GraphSpec({"since": time}, context={"now": time}))
    now = 1_790_000_000_000
    rows = {("since",): torch.tensor([[now - 7], [now - 3]]), ("now",): torch.tensor([now])}
    rows["edge_index",] = torch.zeros(2, 0, dtype=torch.int64)
    rows = {field.key: rows[field.key[-1:]] for field in schema.fields}
    (found,) = DerivedFields(schema, ["relative"], schema.keys)(
        Graphs.from_tensors(rows, schema)
    ).values()
    assert found.tolist() == [[-2, -7], [2, -3]]  # less the graph's mean, and less the clock


def test_a_flat_observation_gets_the_length_and_direction_of_each_two_numbers():
    schema = schema_of(gr.GraphSpec({"x": 6}))
    rows = {"x": torch.tensor([[3.0, 4, 0, 0, 0, -2]]), "edge_index": torch.zeros(2, 0).long()}
    graphs = Graphs.from_tensors(
        {field.key: rows[field.key[-1]] for field in schema.fields}, schema
    )
    (found,) = DerivedFields(schema, ["polar"], schema.keys)(graphs).values()
    torch.testing.assert_close(found, torch.tensor([[5, 0.6, 0.8, 0, 0, 0, 2, 0, -1]]))


@given(seeds, st.sampled_from([1, 12]), st.sampled_from([0, 3]))
def test_the_compiled_features_are_those_of_plain_torch(seed, towns, cars):
    rng, schema = np.random.default_rng(seed), schema_of(WORLD)
    script = [gr.Observation(world(rng, towns, cars)) for _ in range(4)]
    steps = Scripted(script, spec=WORLD, action=Categorical(2)).rollout(3)
    graphs = Graphs.from_steps(steps, schema, ("graph",))
    derive = DerivedFields(schema, DERIVED, schema.keys)
    with forward_ad.dual_level():  # which needs plain torch
        plain = derive(graphs)
    torch.testing.assert_close(derive(graphs), plain)
