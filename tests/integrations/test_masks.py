import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces
from pettingzoo.utils import BaseParallelWrapper
from torchrl.data import Categorical

import graphrl as gr
from tests.integrations.scripted import Still, Team, distinct, labelled, path_of, select_node
from tests.support import FLAG, PLAIN

UNEVEN = spaces.MultiDiscrete([2, 3], start=[5, 0])
PARTS = spaces.Tuple([spaces.Discrete(2, start=5), spaces.Discrete(3)])


def taken(inner, steps=30, **options):
    gr.from_gymnasium(inner, **options).rollout(steps)
    return distinct(inner.unwrapped.taken)


def masked(kind, nodes, action_space, mask, place):
    seen, space, spec = path_of(kind, nodes)
    if place == "observation":
        seen = {"graph": seen, "action_mask": mask}
        space = space and spaces.Dict(graph=space, action_mask=spaces.MultiBinary(nodes))
    inner = Still(seen, action_space, space, {"action_mask": mask} if place == "info" else None)
    if "method" in place:
        inner.action_masks = lambda: mask
    if "wrapped" in place:
        inner = gym.wrappers.RecordEpisodeStatistics(gym.wrappers.TimeLimit(inner, 99))
    return inner, spec


@pytest.mark.parametrize(
    ("kind", "place"),
    [
        ("space", "observation"),
        ("dict", "observation"),
        ("networkx", "observation"),
        ("pyg", "info"),
        ("heterogeneous", "method"),
        ("strings", "wrapped method"),
    ],
)
def test_each_kind_of_action_obeys_a_mask_from_each_place(kind, place):
    for action in (None, select_node(kind), gr.SelectEdge()):
        inner, spec = masked(kind, 4, spaces.Discrete(6), np.int8([1, 0, 1, 0, 0, 0]), place)
        assert taken(inner, 20, spec=spec, action=action) == {0, 2}


@pytest.mark.parametrize("kind", ["dict", "pyg", "heterogeneous", "networkx"])
def test_a_mask_may_be_part_of_the_graph(kind):
    seen, _, spec = path_of(kind, 3)
    mask = torch.tensor([False, True, False])
    (seen.graph if kind == "networkx" else seen)["action_mask"] = mask
    for observation in (seen, {"graph": seen}):
        inner = Still(observation, spaces.Discrete(3))
        assert taken(inner, 9, spec=spec, action=select_node(kind)) == {1}


def test_info_may_use_the_methods_name():
    inner, _ = masked("none", 1, spaces.Discrete(3), None, "info")
    inner.info = {"action_masks": [0, 1, 0]}
    assert taken(inner) == {1}


FORMS = [
    (spaces.Discrete(3, start=1), torch.tensor([1.0, 0, 1]), {1, 3}),
    (spaces.Discrete(3), (True, False, True), {0, 2}),
    (UNEVEN, [0, 1, 1, 0, 1], {(6, 0), (6, 2)}),
    (UNEVEN, [[0, 1], [1, 0, 1]], {(6, 0), (6, 2)}),
    (UNEVEN, (np.int8([0, 1]), torch.tensor([1, 0, 1])), {(6, 0), (6, 2)}),
    (spaces.MultiDiscrete([2, 2]), np.array([[0, 1], [1, 0]]), {(1, 0)}),
    (spaces.MultiDiscrete([[2], [3]]), (([0, 1],), ([0, 0, 1],)), {(1, 2)}),
    (spaces.Box(-1, 1, (2,), np.int32), [1, 0, 0, 0, 1, 1], {(-1, 0), (-1, 1)}),
    (spaces.MultiBinary(3), np.int8([0, 1, 2]), {(0, 1, 0), (0, 1, 1)}),
    (spaces.MultiBinary(2), [False, True, True, True], {(1, 0), (1, 1)}),
    (PARTS, [0, 1, 1, 0, 1], {(6, 0), (6, 2)}),
    (PARTS, [None, [0, 0, 1]], {(5, 2), (6, 2)}),
    (spaces.Dict(a=UNEVEN, b=spaces.Discrete(1)), {"a": [1, 0, 0, 1, 0]}, {(5, 1, 0)}),
]


@pytest.mark.parametrize(("space", "mask", "expected"), FORMS)
def test_both_adapters_read_each_standard_form(space, mask, expected):
    assert taken(masked("none", 1, space, mask, "method")[0], 20) == expected
    team = Team(actions=space)
    team.info = {"action_mask": mask}
    gr.from_pettingzoo(team, []).rollout(7)
    assert distinct(team.taken) == expected


def test_nested_masks_and_open_bounds_give_legal_random_actions():
    space = spaces.Tuple([spaces.Discrete(2), UNEVEN, spaces.Box(0, np.inf, (2,))])
    inner, _ = masked("none", 1, space, ([0, 1], ([1, 0], [0, 0, 1]), None), "info")
    gr.from_gymnasium(inner).rollout(10)
    assert {(a, *b, bool(np.isfinite(c).all())) for a, b, c in inner.taken} == {(1, 5, 2, True)}


@pytest.mark.parametrize(
    ("space", "mask", "form"),
    [
        (spaces.Discrete(3), [1, 0], "one row of 3 flags"),
        (spaces.Discrete(3), [0, 1, 2], "booleans, or 0 and 1"),
        (spaces.Discrete(3), [0, -np.inf, 0], "booleans, or 0 and 1"),
        (spaces.Discrete(2), {0, 1}, "one row of 2 flags"),
        (spaces.Discrete(3), [[1], [0], [1]], "one row of 3 flags"),
        (UNEVEN, [[1, 1, 0], [1, 0]], "a row of flags for each component"),
        (UNEVEN, [[0, 1, 0], [1, 0, 1]], "a row of flags for each component"),
        (spaces.MultiBinary(2), [True, False], "an int for each bit"),
        (PARTS, [1, 0], "a tuple with a mask for each of the parts"),
        (spaces.Dict(a=UNEVEN), {"b": None}, "a dict with a mask for each of the parts"),
        (spaces.Box(0, 1, (2,)), [1, 0], "takes no mask"),
    ],
)
def test_both_adapters_refuse_another_form_and_name_the_argument(space, mask, form):
    team = Team(actions=space)
    team.info = {"action_mask": mask}
    inner, _ = masked("none", 1, space, mask, "info")
    for env in (gr.from_gymnasium(inner), gr.from_pettingzoo(team, [])):
        with pytest.raises(ValueError, match=f"{form}.*Pass mask="):
            env.reset()


def test_a_mask_on_values_per_node_is_refused():
    inner, _ = masked("space", 2, spaces.MultiDiscrete([2, 2]), [1, 0, 1, 1], "method")
    with pytest.raises(ValueError, match="PerNode 'action' must be None"):
        taken(inner, action=gr.PerNode(Categorical(2)))


def test_the_users_function_replaces_the_envs_mask():
    def as_flags(observation, info):
        return np.isin(range(3), observation["action_mask"] + info.get("also", []))

    inner, _ = masked("space", 3, spaces.Discrete(3), [2], "observation")
    assert taken(inner, 9, mask=as_flags) == {2}
    assert taken(inner, 40, mask=lambda *_: None) == {0, 1, 2}
    env = gr.from_gymnasium(inner, action=gr.SelectNode(), mask=as_flags)
    control = gr.Controller(gr.GraphActor(env), env)
    assert control(inner.seen, {}) == 2
    with pytest.raises(TypeError, match="got no info"):
        control(inner.seen)
    assert control(inner.seen | {"action_mask": []}, {"also": [1]}) == 1


@pytest.mark.parametrize("wrap", [lambda env: env, BaseParallelWrapper])
def test_a_pettingzoo_envs_method_needs_the_function(wrap):
    team, masks = Team("ab"), {"a": [0, 1, 0], "b": [0, 0, 1]}
    team.action_masks = masks.get
    with pytest.raises(ValueError, match="mask=lambda agent, observation, info"):
        gr.from_pettingzoo(wrap(team), []).reset()
    env = gr.from_pettingzoo(wrap(team), [], mask=lambda agent, *_: team.action_masks(agent))
    assert env.rollout(9)["agents", "action"].tolist() == [[1, 2]] * 9


def test_masks_beside_the_agents_infos_are_refused():
    team = Team("ab")
    env = gr.from_pettingzoo(team, [])
    team.each = lambda info: {"action_mask": {"a": [0, 1, 0], "b": [0, 0, 1]}}
    with pytest.raises(ValueError, match="mask=lambda agent, observation, info"):
        env.reset()


def test_a_pettingzoo_function_gets_each_agents_observation_and_info():
    team = Team("ab")
    team.info = {"shift": 1}
    env = gr.from_pettingzoo(team, [], mask=lambda _, x, info: np.arange(3) == x + info["shift"])
    assert env.rollout(9)["agents", "action"].tolist() == [[1, 2]] * 9
    control = gr.Controller(gr.GraphActor(env), env)
    assert control(team.see(), team.each({"shift": 0})) == {"a": 0, "b": 1}
    with pytest.raises(TypeError, match="got no info"):
        control(team.see())


@pytest.mark.parametrize(
    ("labels", "space", "mask", "expected"),
    [
        ([1, 2, 3], spaces.Discrete(3, start=1), [1, 0, 1], {1, 3}),
        ([1, 2, 3], spaces.Discrete(4), [0, 1, 0, 1], {1, 3}),
        ([2, 0, 1], spaces.Discrete(3), [1, 0, 1], {0, 2}),
        ([0, 1, 2, 3], spaces.Discrete(2), [0, 1], {1}),
    ],
)
def test_entry_i_is_about_the_action_start_plus_i(labels, space, mask, expected):
    inner = Still(labelled(labels), space, info={"action_mask": mask})
    assert taken(inner, spec=PLAIN, action=gr.SelectNode()) == expected


@pytest.mark.parametrize(
    ("labels", "space", "mask", "message"),
    [
        ([1, 2, 3], spaces.Discrete(3), [0, 1, 1], r"labelled 0 \+ i.*env_action= and mask="),
        ([1, 2, 3], spaces.Discrete(2), [1, 1], r"labelled 0 \+ i.*env_action= and mask="),
        ([1, 2, 3], spaces.Discrete(4), [1, 0, 1], "one row of 4 flags.*Pass mask="),
        ([0, 1, 2], spaces.Discrete(9), [1, 0, 1], "one row of 9 flags.*Pass mask="),
        ([2, 0, 1], None, [1, 0, 1], "no standard mask. Pass mask="),
    ],
)
def test_a_mask_that_may_list_the_nodes_and_not_the_actions_is_refused(
    labels, space, mask, message
):
    inner = Still(labelled(labels), space, info={"action_mask": mask})
    with pytest.raises(ValueError, match=message):
        taken(inner, spec=PLAIN, action=gr.SelectNode())


def test_without_a_space_the_function_gives_a_flag_for_each_node():
    inner, options = Still(labelled("cab"), None), {"spec": PLAIN, "action": gr.SelectNode()}
    assert taken(inner, mask=lambda *_: [1, 0, 1], **options) == {"c", "b"}
    with pytest.raises(ValueError, match="3 flags, one for each node in order"):
        taken(inner, mask=lambda *_: [1, 0], **options)


def test_the_envs_mask_narrows_a_named_field():
    seen = {"x": [0, 1, 2, 3], "legal": [False, True, True, True], "edge_index": []}
    inner = Still(seen, spaces.Discrete(3), info={"action_mask": [1, 1, 0]})
    spec = gr.GraphSpec({"x": 1, "legal": FLAG})
    assert taken(inner, spec=spec, action=gr.SelectNode(mask="legal")) == {1}
    with pytest.raises(ValueError, match="pass mask='legal'"):
        gr.from_gymnasium(inner, spec=spec, action=gr.SelectNode())


@pytest.mark.parametrize(
    ("kind", "space", "mask"),
    [
        ("space", PARTS, ([0, 1], [1, 0, 1])),
        ("heterogeneous", UNEVEN, ([0, 1], [1, 0, 1])),
        ("networkx", UNEVEN, [0, 1, 1, 0, 1]),
    ],
)
def test_a_selection_may_be_one_part_of_the_action(kind, space, mask):
    inner, spec = masked(kind, 4, space, mask, "info")
    parts = Categorical(2), select_node(kind)
    assert taken(inner, spec=spec, action=parts) == {(6, 0), (6, 2)}
    assert taken(inner, spec=spec, action=dict(enumerate(parts))) == {(6, 0), (6, 2)}


def test_a_mask_may_come_late_and_the_env_is_not_reset_to_find_out():
    seen, _, spec = path_of("heterogeneous", 3)
    inner = Still(seen, spaces.Discrete(3))
    env = gr.from_gymnasium(inner, spec=spec, action=select_node("heterogeneous"))
    assert inner.seeds == []
    assert env.reset()["graph", "job", "legal"].all()
    inner.info = {"action_mask": [0, 1, 0]}
    env.rollout(9)
    assert set(inner.taken) == {1}


def test_legal_says_which_selections_get_a_field():
    def adapted(legal, mask=None):
        space = spaces.Dict(a=spaces.Discrete(3), b=spaces.Discrete(3))
        inner, _ = masked("pyg", 3, space, mask, "info")
        action = {"a": gr.SelectNode(), "b": gr.After("a", gr.SelectNode(), among="others")}
        return gr.from_gymnasium(inner, spec=PLAIN, action=action, legal=legal)

    for legal, fields in [(True, {"legal_a", "legal_b"}), (["b"], {"legal_b"}), (False, set())]:
        assert set(adapted(legal).reset()["graph"].keys()) == {"x", "edge_index", *fields}
    with pytest.raises(ValueError, match=r"'action.a' needs a boolean field.*Leave out legal="):
        adapted(["b"], {"a": [1, 0, 1]}).reset()
    with pytest.raises(ValueError, match=r"a list from \['a', 'b'\]; got \['c'\]"):
        adapted(["c"])
