"""Our actions in a Gymnasium env's ``action_space``."""

import networkx as nx
import numpy as np
import pytest
import torch
from gymnasium import spaces
from torchrl.data import Bounded, Categorical, Unbounded

import graphrl as gr
from tests.integrations.scripted import (
    Still,
    Team,
    distinct,
    labelled,
    on_path,
    path_of,
    select_node,
)
from tests.support import PLAIN

MAYBE = gr.SelectNode(optional=True)


@pytest.mark.parametrize(
    ("space", "expected"),
    [
        (spaces.Box(-1, 1, (), np.int8), {-1, 0, 1}),
        (spaces.Box(np.array([0, 5]), np.array([1, 5]), dtype=np.uint8), {(0, 5), (1, 5)}),
        (spaces.Box(0, 1, (1, 1), np.bool_), {0, 1}),
    ],
)
def test_an_integer_box_is_categories(space, expected):
    env, inner = on_path("none", 1, space, None)
    env.rollout(30)
    assert distinct(inner.taken) == expected
    team = Team(actions=space)
    gr.from_pettingzoo(team, []).rollout(9)
    assert distinct(team.taken) == expected


@pytest.mark.parametrize("space", [spaces.Discrete(2, start=2), spaces.Discrete(9, start=1)])
def test_bounded_integers_reach_the_env_as_they_are(space):
    env, inner = on_path("none", 1, space, Bounded(2, 3, (), dtype=torch.int64))
    assert env.rollout(30)["action"].tolist() == inner.taken
    assert set(inner.taken) == {2, 3}


@pytest.mark.parametrize(
    ("kind", "size", "action", "mask"),
    [
        ("space", 4, gr.SelectNode(), None),
        ("networkx", 4, gr.SelectNode(), [1, 0, 0, 1]),
        ("space", 4, gr.SelectEdge(), [1, 1, 0, 1]),
        ("space", 5, MAYBE, None),
    ],
)
def test_an_allowed_action_that_could_never_be_taken_is_refused(kind, size, action, mask):
    env, inner = on_path(kind, 3, spaces.Discrete(size), action)
    inner.info = {"action_mask": mask}
    with pytest.raises(ValueError, match=r"actions \[3\] of the env's Discrete.*optional=True"):
        env.reset()


def test_the_actions_of_nodes_that_have_gone_need_no_mask():
    env, inner = on_path("space", 3, spaces.Discrete(3), gr.SelectNode())
    state = env.reset()
    inner.seen = path_of("space", 2)[0]
    env.rollout(20, auto_reset=False, tensordict=state)
    assert distinct(inner.taken[1:]) == {0, 1}


@pytest.mark.parametrize(
    ("kind", "space", "expected"),
    [
        ("heterogeneous", spaces.Discrete(2), {0, 1}),
        ("space", spaces.Discrete(2, start=3), {3, 4}),
        ("networkx", spaces.Discrete(2, start=3), {3, 4}),
        ("strings", spaces.MultiDiscrete([2]), {0, 1}),
        ("pyg", spaces.Box(1, 2, (1,), np.int32), {1, 2}),
    ],
)
def test_a_selection_stays_in_a_space_that_is_smaller_than_the_graph(kind, space, expected):
    for action in (select_node(kind), gr.SelectEdge()):
        env, inner = on_path(kind, 6, space, action)
        env.rollout(15)
        assert distinct(inner.taken) == expected


@pytest.mark.parametrize("kind", ["space", "heterogeneous"])
@pytest.mark.parametrize(
    "space",
    [spaces.MultiDiscrete([3, 3], start=[1, 1]), spaces.Tuple([spaces.Discrete(3, start=1)] * 2)],
)
def test_an_edge_is_a_pair_in_a_space_of_pairs(kind, space):
    env, inner = on_path(kind, 5, space, gr.SelectEdge())
    env.rollout(20)
    assert distinct(inner.taken) == {(1, 2), (2, 3)}
    inner.info, inner.taken = {"action_mask": [[0, 1, 1], [1, 1, 1]]}, []
    env.rollout(9)
    assert distinct(inner.taken) == {(2, 3)}


@pytest.mark.parametrize(
    ("space", "row", "offset", "padding"),
    [
        (spaces.MultiDiscrete([2] * 3, start=[1] * 3), Categorical(2), 1, []),
        (spaces.MultiDiscrete([2] * 5, start=[1] * 5), Categorical(2), 1, [1, 1]),
        (spaces.Tuple([spaces.Discrete(2, start=1)] * 4), Categorical(2), 1, [1]),
        (spaces.Sequence(spaces.Discrete(2, start=1)), Categorical(2), 1, []),
        (spaces.Box(-1, 0, (3, 1), np.int8), Categorical(2), -1, []),
        (spaces.MultiBinary(3), Categorical(2), 0, []),
        (spaces.Box(0, 1, (3,), np.float64), Bounded(0, 1, (1,)), 0, []),
    ],
)
def test_values_per_node_are_in_the_envs_space(space, row, offset, padding):
    env, inner = on_path("space", 3, space, gr.PerNode(row))
    for step, action in zip(env.rollout(5), inner.taken, strict=True):
        assert (
            np.ravel(action).tolist()
            == (step["action"].concat().ravel() + offset).tolist() + padding
        )


@pytest.mark.parametrize(
    ("space", "action"),
    [
        (spaces.MultiDiscrete([2, 2]), gr.PerNode(Categorical(2))),
        (spaces.MultiDiscrete([2, 2, 2]), gr.PerNode(Categorical(3))),
        (spaces.MultiDiscrete([2, 2, 2]), gr.PerNode(Unbounded((1,)))),
        (spaces.Discrete(2), gr.PerNode(Categorical(2))),
        (spaces.Discrete(2), Categorical(3)),
        (spaces.Discrete(2, start=1), Bounded(0, 1, (), dtype=torch.int64)),
    ],
)
def test_an_action_that_cannot_be_in_the_space_is_refused(space, action):
    with pytest.raises(ValueError, match=r"do not fit the env's.*pass env_action="):
        on_path("space", 3, space, action)[0].rollout(30)


@pytest.mark.parametrize(
    ("kind", "expected"),
    [
        (nx.MultiDiGraph, {("a", "b", 0): 1, ("a", "b", "toll"): 2}),
        (nx.MultiGraph, {(*e, key): w for e in ("ab", "ba") for key, w in ((0, 1), ("toll", 2))}),
    ],
)
def test_an_edge_of_a_multigraph_has_its_key(kind, expected):
    graph = kind([("a", "b", 0, {"w": 1}), ("a", "b", "toll", {"w": 2})])
    nx.set_node_attributes(graph, 0, "x")
    inner, spec = Still(graph, None), gr.GraphSpec({"x": 1}, {"w": 1})
    steps = gr.from_gymnasium(inner, spec=spec, action=gr.SelectEdge()).rollout(30)
    weights = [step["graph", "w"][step["action"]].item() for step in steps]
    assert set(zip(inner.taken, weights, strict=True)) == set(expected.items())


def taken(space, action, mask=None):
    """What an env on the path 0 -> 1 -> 2 gets, and the steps."""
    env, inner = on_path("space", 3, space, action)
    inner.info = {"action_mask": mask}
    torch.manual_seed(0)
    return inner.taken, env.rollout(30)


@pytest.mark.parametrize(
    ("space", "mask", "expected"),
    [
        (spaces.Discrete(4), None, {0: 0, 1: 1, 2: 2, -1: 3}),
        (spaces.Discrete(4), [1, 0, 1, 0], {0: 0, 2: 2}),
        (spaces.Discrete(4), [0, 0, 0, 1], {-1: 3}),
        (spaces.Discrete(6), [1, 0, 0, 0, 0, 1], {0: 0, -1: 5}),
        (spaces.Discrete(6), [1, 0, 0, 1, 0, 0], {0: 0, -1: 3}),
        (spaces.Discrete(4, start=-1), None, {0: 0, 1: 1, 2: 2, -1: -1}),
        (spaces.Discrete(4, start=-1), [0, 1, 0, 1], {0: 0, 2: 2}),
    ],
)
def test_the_action_beyond_the_nodes_passes(space, mask, expected):
    actions, steps = taken(space, MAYBE, mask)
    assert set(zip(steps["action"].tolist(), actions, strict=True)) == set(expected.items())


@pytest.mark.parametrize(
    ("space", "action", "message"),
    [
        (spaces.Discrete(3), MAYBE, "needs one more"),
        (spaces.MultiDiscrete([3, 3]), gr.SelectEdge(optional=True), "has no pass"),
    ],
)
def test_a_space_without_room_for_a_pass_is_refused(space, action, message):
    with pytest.raises(ValueError, match=message):
        taken(space, action)


def test_a_later_part_obeys_the_envs_mask_and_is_filled_in_after_a_pass():
    space = spaces.Tuple([spaces.Discrete(4), spaces.Discrete(3)])
    action = (MAYBE, gr.After(0, gr.SelectNode(), among="neighbors"))
    assert set(taken(space, action)[0]) == {(0, 1), (1, 2), (3, 0)}
    assert set(taken(space, action, ([1, 1, 1, 1], [1, 0, 1]))[0]) == {(1, 2), (3, 0)}


def test_a_controller_needs_no_entry_that_only_the_critic_read():
    graph, space, _ = path_of("space", 3)
    space, info = (
        spaces.Dict(graph=space, luck=spaces.Box(0, 1, (1,))),
        {"action_mask": [0, 0, 0, 1]},
    )

    def env():
        inner = Still({"graph": graph, "luck": [1.0]}, spaces.Discrete(4), space, info)
        return gr.from_gymnasium(inner, action=MAYBE)

    algorithm = gr.PPO(frames_per_batch=4, critic_only=["luck"])
    run = gr.train(env, algorithm, frames=4, num_envs=1, validations=0)
    assert gr.Controller(run.policy, env())({"graph": graph}, info) == 3


def test_env_action_gets_the_label_and_the_observation():
    inner = Still(labelled([70, 50, 60]), spaces.Discrete(3), info={"action_mask": [1, 0, 1]})
    options = {"spec": PLAIN, "action": gr.SelectNode()}
    options["env_action"] = lambda node, graph: list(graph).index(node)
    with pytest.raises(ValueError, match=r"must be about action=.*Pass mask="):
        gr.from_gymnasium(inner, **options).reset()
    env = gr.from_gymnasium(inner, **options, mask=lambda _, info: info["action_mask"])
    assert env.rollout(30)["action"].tolist() == inner.taken
    assert set(inner.taken) == {0, 2}
    control = gr.Controller(gr.GraphActor(env), env)
    assert [control(inner.seen, {"action_mask": mask}) for mask in np.eye(3)] == [0, 1, 2]


def test_env_action_gets_the_parts_as_they_were_declared():
    seen, space, _ = path_of("space", 3)
    inner = Still(seen, None, space)
    action = {"move": (MAYBE, Categorical(2)), "stay": [Categorical(1)]}
    masks = {"move": ([0, 1, 0, 1], [0, 1])}  # the last flag of a selection is its pass
    env = gr.from_gymnasium(
        inner, action=action, env_action=lambda action, _: repr(action), mask=lambda *_: masks
    )
    env.rollout(30)
    assert set(inner.taken) == {repr({"move": (node, 1), "stay": [0]}) for node in (1, None)}
    masks["mvoe"] = masks.pop("move")
    with pytest.raises(ValueError, match=r"each of the parts \['move', 'stay'\]"):
        env.reset()
