import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces
from pettingzoo.utils import BaseParallelWrapper, aec_to_parallel, parallel_to_aec
from torchrl.data import Binary, Bounded, Categorical, MultiCategorical

import graphrl as gr
from tests.integrations.scripted import Still, Team, distinct, labelled, path_of, select_node
from tests.support import FLAG, PLAIN, Scripted

GRAPHS = ["space", "dict", "pyg", "heterogeneous", "networkx", "strings"]
PLACES = ["observation", "info", "method", "wrapped method"]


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


@pytest.mark.parametrize("place", PLACES)
@pytest.mark.parametrize("kind", [*GRAPHS, "none"])
def test_a_category_obeys_a_mask_from_each_place(kind, place):
    inner, spec = masked(kind, 3, spaces.Discrete(3), [False, True, False], place)
    assert taken(inner, 12, spec=spec) == {1}


@pytest.mark.filterwarnings("error:The actions")
@pytest.mark.parametrize("place", PLACES)
@pytest.mark.parametrize("kind", GRAPHS)
@pytest.mark.parametrize("what", ["node", "edge"])
def test_a_selection_obeys_a_padded_mask_from_each_place(what, kind, place):
    inner, spec = masked(kind, 4, spaces.Discrete(6), np.int8([1, 0, 1, 0, 0, 0]), place)
    action = select_node(kind) if what == "node" else gr.SelectEdge()
    assert taken(inner, 16, spec=spec, action=action) == {0, 2}


@pytest.mark.parametrize("kind", ["dict", "pyg", "heterogeneous", "networkx"])
def test_a_mask_may_be_part_of_the_graph(kind):
    seen, _, spec = path_of(kind, 3)
    mask = torch.tensor([False, True, False])
    (seen.graph if kind == "networkx" else seen)["action_mask"] = mask
    assert taken(Still(seen, spaces.Discrete(3)), spec=spec, action=select_node(kind)) == {1}


def test_info_may_use_the_methods_name():
    inner, _ = masked("none", 1, spaces.Discrete(3), None, "info")
    inner.info = {"action_masks": [0, 1, 0]}
    assert taken(inner) == {1}


UNEVEN = spaces.MultiDiscrete([2, 3], start=[5, 0])
PARTS = spaces.Tuple([spaces.Discrete(2, start=5), spaces.Discrete(3)])
FORMS = [
    (spaces.Discrete(3, start=1), torch.tensor([1.0, 0, 1]), {1, 3}),
    (spaces.Discrete(3), (True, False, True), {0, 2}),
    (spaces.Discrete(3), np.array([[1], [0], [1]]), {0, 2}),
    (UNEVEN, [0, 1, 1, 0, 1], {(6, 0), (6, 2)}),
    (UNEVEN, (0, 1, 1, 0, 1), {(6, 0), (6, 2)}),
    (UNEVEN, [[0, 1], [1, 0, 1]], {(6, 0), (6, 2)}),
    (UNEVEN, (np.int8([0, 1]), torch.tensor([1, 0, 1])), {(6, 0), (6, 2)}),
    (UNEVEN, np.array([[0, 1, 0], [1, 0, 1]]), {(6, 0), (6, 2)}),
    (spaces.MultiDiscrete([[2], [3]]), (([0, 1],), ([0, 0, 1],)), {(1, 2)}),
    (spaces.Box(-1, 1, (2,), np.int32), [1, 0, 0, 0, 1, 1], {(-1, 0), (-1, 1)}),
    (spaces.MultiBinary(3), np.int8([0, 1, 2]), {(0, 1, 0), (0, 1, 1)}),
    (spaces.MultiBinary(2), [False, True, True, True], {(1, 0), (1, 1)}),
    (PARTS, [0, 1, 1, 0, 1], {(6, 0), (6, 2)}),
    (PARTS, [None, [0, 0, 1]], {(5, 2), (6, 2)}),
    (spaces.Dict(a=UNEVEN, b=spaces.Discrete(1)), {"a": [1, 0, 0, 1, 0]}, {(5, 1, 0)}),
]


@pytest.mark.parametrize(("space", "mask", "expected"), FORMS)
def test_both_adapters_read_each_form(space, mask, expected):
    assert taken(masked("none", 1, space, mask, "method")[0], 16) == expected
    team = Team(actions=space)
    team.info = {"action_mask": mask}
    gr.from_pettingzoo(team, []).rollout(6)
    assert distinct(team.taken) == expected


@pytest.mark.parametrize(
    ("space", "mask", "message"),
    [
        (spaces.Discrete(3), [1, 0], "must have 3 entries"),
        (spaces.Discrete(3), [0, 1, 2], "holds booleans"),
        (UNEVEN, [[1, 1, 0], [1, 0]], "must have 5 entries"),
        (spaces.MultiBinary(2), [True, False], "two flags for each bit"),
        (PARTS, [1, 0, 1], "a mask for each of the parts"),
        (spaces.Box(0, 1, (2,)), [1, 0], "takes no mask"),
    ],
)
def test_a_mask_that_does_not_fit_is_refused(space, mask, message):
    with pytest.raises(ValueError, match=message):
        taken(masked("none", 1, space, mask, "info")[0])


def test_a_mask_on_values_per_node_is_refused():
    inner, _ = masked("space", 2, spaces.MultiDiscrete([2, 2]), [1, 0, 1, 1], "method")
    with pytest.raises(ValueError, match="PerNode 'action' takes no mask"):
        taken(inner, action=gr.PerNode(Categorical(2)))


@pytest.mark.parametrize("by_agent", [False, True])
@pytest.mark.parametrize(
    "wrap",
    [lambda env: env, BaseParallelWrapper, lambda env: aec_to_parallel(parallel_to_aec(env))],
)
def test_a_pettingzoo_env_may_have_the_method(by_agent, wrap):
    team = Team("ab")
    team.metadata, team.render_mode = {}, None
    masks = {"a": [0, 1, 0], "b": [0, 0, 1]}
    team.action_masks = (lambda agent: masks[agent]) if by_agent else (lambda: masks)
    steps = gr.from_pettingzoo(wrap(team), []).rollout(9)
    assert steps["agents", "action"].tolist() == [[1, 2]] * 9


@pytest.mark.parametrize(
    ("labels", "space", "mask", "expected"),
    [
        ([1, 2, 3], spaces.Discrete(3, start=1), [1, 0, 1], {1, 3}),
        ([1, 2, 3], spaces.Discrete(4), [0, 1, 0, 1], {1, 3}),
        ([2, 0, 1], spaces.Discrete(3), [1, 0, 1], {0, 2}),
        ([0, 1, 2, 3], spaces.Discrete(2), [0, 1], {1}),
        ([0, 1, 2], spaces.Discrete(9), [1, 0, 1], {0, 2}),
        ("cab", None, [1, 0, 1], {"c", "b"}),
    ],
)
def test_entry_i_is_about_the_action_start_plus_i(labels, space, mask, expected):
    inner = Still(labelled(labels), space, info={"action_mask": mask})
    assert taken(inner, spec=PLAIN, action=gr.SelectNode()) == expected


@pytest.mark.parametrize("mask", [[1, 0, 1], [0, 1, 1]])
@pytest.mark.parametrize("space", [spaces.Discrete(3), spaces.Discrete(4), None])
def test_a_mask_in_the_order_of_labelled_nodes_is_refused(space, mask):
    inner = Still(labelled([1, 2, 3]), space, info={"action_mask": mask})
    with pytest.raises(
        ValueError, match=r"3 entries does not fit.*labelled 0 \+ i, of \[1, 2, 3\]"
    ):
        taken(inner, spec=PLAIN, action=gr.SelectNode())


def test_a_mask_that_is_too_short_for_a_selection_is_refused():
    inner, _ = masked("space", 4, spaces.Discrete(4), [1, 1], "info")
    with pytest.raises(ValueError, match="2 entries does not fit"):
        taken(inner, action=gr.SelectNode())


def test_the_envs_mask_narrows_a_named_field():
    seen = {"x": [0, 1, 2, 3], "legal": [False, True, True, True], "edge_index": []}
    inner = Still(seen, spaces.Discrete(3), info={"action_mask": [1, 1, 0]})
    spec = gr.GraphSpec({"x": 1, "legal": FLAG})
    assert taken(inner, spec=spec, action=gr.SelectNode(mask="legal")) == {1}
    with pytest.raises(ValueError, match="pass mask='legal'"):
        gr.from_gymnasium(inner, spec=spec, action=gr.SelectNode())


@pytest.mark.parametrize("kind", ["space", "heterogeneous", "networkx"])
@pytest.mark.parametrize("space", [PARTS, UNEVEN])
def test_a_selection_may_be_one_part_of_the_action(kind, space):
    inner, spec = masked(kind, 4, space, ([0, 1], [1, 0, 1]), "info")
    parts = Categorical(2), select_node(kind)
    assert taken(inner, spec=spec, action=parts) == {(6, 0), (6, 2)}
    assert taken(inner, spec=spec, action=dict(enumerate(parts))) == {(6, 0), (6, 2)}


def test_a_mask_that_comes_after_the_trial_reset_needs_a_field():
    seen, _, spec = path_of("heterogeneous", 3)
    inner = Still(seen, spaces.Discrete(3))
    env = gr.from_gymnasium(inner, spec=spec, action=select_node("heterogeneous"))
    inner.info = {"action_mask": [1, 0, 0]}
    with pytest.raises(ValueError, match="needs a boolean field"):
        env.reset()
    assert inner.seeds[0] == 0
    assert inner.seeds[1] not in (None, 0)


class Gears(gr.GraphEnv):
    def __init__(self):
        action = {"gears": MultiCategorical([2, 3]), "bits": Binary(2, dtype=torch.bool)}
        super().__init__(PLAIN, action=action, max_steps=99)
        self.taken = []

    def new_episode(self):
        pass

    def observe(self):
        masks = {"gears": [[0, 1, 0], [1, 0, 1]], "bits": [[1, 0], [1, 1]]}
        return gr.Observation({"x": [0], "edge_index": []}, action_mask=masks)

    def act(self, action):
        self.taken.append((action["gears"], action["bits"]))
        return gr.Outcome(1.0)


def test_the_reverse_wrapper_shows_and_enforces_masks_of_several_components():
    env = Gears()
    view = gr.to_gymnasium(env)
    seen, _ = view.reset()
    assert seen in view.observation_space
    assert view.action_masks().tolist() == [1, 0, 1, 1, 0, 1, 1, 0, 1]  # bits, then gears
    with pytest.warns(UserWarning, match="illegal"):
        assert view.step({"gears": [0, 0], "bits": [0, 0]})[4] == {"illegal_action": True}
    legal = {(1, gear, 0, bit) for gear in (0, 2) for bit in (0, 1)}
    view.action_space.seed(0)
    assert all(view.step(view.action_space.sample(seen["action_mask"]))[1] for _ in range(30))
    assert distinct(env.taken) == legal
    assert gr.from_gymnasium(view).rollout(20)["next", "reward"].all()


@pytest.mark.parametrize("shape", [(), (1,)])
def test_the_reverse_wrapper_masks_bounded_integers(shape):
    seen = gr.Observation({"x": [0], "edge_index": []}, action_mask=[1, 0, 1])
    env = Scripted([seen] * 32, action=Bounded(4, 6, shape, dtype=torch.int64))
    view = gr.to_gymnasium(env)
    mask = view.reset()[0]["action_mask"]
    with pytest.warns(UserWarning, match="illegal"):
        view.step(np.full(shape, 5))
    view.action_space.seed(0)
    for _ in range(30):
        view.step(view.action_space.sample(mask))
    assert (len(env.taken), distinct(env.taken)) == (30, {4, 6})
