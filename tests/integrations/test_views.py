"""``to_gymnasium`` and ``to_pettingzoo``."""

from functools import partial

import numpy as np
import pytest
import torch
from gymnasium import spaces
from gymnasium.utils.env_checker import check_env
from gymnasium.wrappers import FlattenObservation
from mpe2 import simple_adversary_v3
from pettingzoo.test import parallel_api_test, parallel_seed_test
from torch_geometric.data import Data
from torchrl.data import Binary, Bounded, Categorical, Composite, MultiCategorical, NonTensor

import graphrl as gr
from graphrl.tasks import FlexibleJobShop, JobShop, ParallelMaxCut, Routing, Swarm, VertexCover
from tests import puzzles
from tests.formats.envs import EveryPart, Fleet, HalfOpen
from tests.integrations.scripted import distinct
from tests.support import PLAIN, Drift, Foreign, Scripted, cast, seen

LIMITS = {"max_nodes": 30, "max_edges": 200}
as_gymnasium = partial(gr.to_gymnasium, **LIMITS)
as_pettingzoo = partial(gr.to_pettingzoo, **LIMITS)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "make_env",
    [Drift, EveryPart, HalfOpen, puzzles.Mixed, partial(JobShop, 3, 3), partial(ParallelMaxCut, 8)],
)
def test_a_single_agent_passes_gymnasiums_checker(make_env):
    view = as_gymnasium(make_env())
    assert all(isinstance(space, spaces.Box) for space in view.observation_space.values())
    check_env(view, skip_render_check=True)


def test_it_replays_the_env():
    env, view = EveryPart(), as_gymnasium(EveryPart())
    env.set_seed(3)
    view.reset(seed=3)
    for step in env.rollout(3):
        action = view.action_space.sample()
        action |= {"edge": int(step["action", "edge"]), "gears": step["action", "gears"].numpy()}
        observed, reward, *_ = view.step(action)
        x, edges = step["next", "graph", "x"], step["next", "graph", "edge_index"]
        assert np.array_equal(observed["x"][observed["masks/node"] == 1], x)
        assert np.array_equal(observed["edge_index"][:, observed["masks/edge"] == 1], edges)
        assert reward == step["next", "reward"]


def test_an_action_for_each_node_loses_its_padding():
    graph = gr.Observation({"x": [1, 2], "edge_index": []})
    env = Scripted([graph, graph], action=gr.PerNode(Categorical(5)))
    view = gr.to_gymnasium(env, max_nodes=4, max_edges=1)
    view.reset()
    assert view.action_masks().tolist() == [True] * 20
    view.step(np.array([4, 3, 2, 1]))
    assert env.taken[0].tolist() == [4, 3]


def test_integers_count_from_zero_and_a_wrong_shape_is_named():
    graph = gr.Observation({"x": [1], "edge_index": []})
    env = Scripted([graph, graph], action=Bounded(2, 5, (2,), dtype=torch.int64))
    view = as_gymnasium(env)
    view.reset()
    assert view.action_space == spaces.MultiDiscrete([4, 4])
    with pytest.raises(ValueError, match=r"'action': expected shape \[2\], got \[3\]"):
        view.step([0, 0, 0])
    view.step([0, 3])
    assert env.taken[0].tolist() == [2, 5]


def adversaries():
    return gr.from_pettingzoo(simple_adversary_v3.parallel_env(max_cycles=5), [(0, 1), (1, 2)])


@pytest.mark.filterwarnings("ignore:No agents present")
@pytest.mark.parametrize(
    "make_view",
    [
        lambda: as_pettingzoo(Fleet()),
        lambda: as_pettingzoo(adversaries()),
        lambda: as_pettingzoo(Swarm(3), possible_agents=range(6)),
        lambda: as_pettingzoo(Routing(6, ticks=3), possible_agents=range(50)),
    ],
)
def test_agents_pass_pettingzoos_checkers(make_view):
    view = make_view()
    parallel_api_test(view, 20)
    for name, observed in view.reset(seed=0)[0].items():
        assert observed in view.observation_space(name)


@pytest.mark.filterwarnings("ignore")
def test_a_seed_repeats_an_episode():
    parallel_seed_test(lambda: as_pettingzoo(adversaries()))


def test_agents_keep_their_names_and_rows_while_they_come_and_go():
    shown = [seen({"b": 2, "a": 1, 7: 7}), seen({"c": 3, "a": 1, "b": 2}), seen({}), seen({"d": 4})]
    outcomes = [
        gr.Outcome({"a": 0.5, 7: -1}, truncated={"b"}),
        gr.Outcome({"c": 2}),
        gr.Outcome(),
        gr.Outcome({"d": 1}, truncated=True),
    ]
    env = cast([*shown, shown[-1]], outcomes, capacity=3)
    view = as_pettingzoo(env, possible_agents=[*"abcd", 7])

    def own_x(observations):
        rows = {name: (own, own["agent/node"][0]) for name, own in observations.items()}
        return {name: own["x"][row, 0] if row >= 0 else None for name, (own, row) in rows.items()}

    assert own_x(view.reset()[0]) == {"a": 1, "b": 2, "agents_7": 7}
    observed, rewards, terminated, truncated, _ = view.step({"b": 1, "agents_7": 1, "a": 0})
    assert env.taken == [{"a": 0, "b": 1, 7: 1}]
    assert own_x(observed) == {"a": 1, "b": 2, "agents_7": None, "c": 3}
    assert rewards == {"a": 0.5, "b": 0, "agents_7": -1, "c": 0}
    assert [[name for name in own if own[name]] for own in (terminated, truncated)] == [
        ["agents_7"],
        ["b"],
    ]
    observed, rewards, *_ = view.step({"a": 0, "c": 1})  # and a step with nobody is skipped
    assert (own_x(observed), rewards["c"]) == ({"a": None, "c": None, "d": 4}, 2)
    assert view.step({"d": 0})[1:4] == ({"d": 1}, {"d": False}, {"d": True})
    assert view.agents == []


def test_an_agents_illegal_action_is_refused_unless_it_is_to_be_replaced():
    masks = {"a": [[False, True, False], [True, False, True]]}
    shown = seen({"a": 1, "b": 2}, action_mask=masks)
    env = cast([shown, shown], action=MultiCategorical([2, 3]))
    view, actions = as_pettingzoo(env), {"a": np.array([0, 2]), "b": np.array([0, 0])}
    assert view.reset()[0]["a"]["action_masks"].tolist() == [0, 1, 1, 0, 1]
    with pytest.raises(ValueError, match=r"Agent 'a'.*\[0, 2\], which is illegal.*replace_illegal"):
        view.step(actions)
    assert env.taken == []
    view = as_pettingzoo(env, replace_illegal=True)
    view.reset()
    assert view.step(actions)[4] == {"a": {"illegal_action": True}, "b": {}}
    assert {name: own.tolist() for name, own in env.taken[0].items()} == {"a": [1, 2], "b": [0, 0]}


def test_an_illegal_action_is_a_step_with_a_random_legal_one_and_costs_as_much():
    shown = gr.Observation({"x": [0], "edge_index": []}, action_mask=[0, 1, 1])
    env = Scripted([shown] * 14, [gr.Outcome(-1.0)] * 13, action=Categorical(3))
    view = as_gymnasium(env)
    view.reset(seed=0)
    with pytest.warns(UserWarning, match="illegal"):
        assert [view.step(0)[1] for _ in range(12)] == [-1] * 12
    assert distinct(env.taken) == {1, 2}
    view = as_gymnasium(env, replace_illegal=False)
    view.reset()
    with pytest.raises(ValueError, match="is 0, which is illegal"):
        view.step(0)


@pytest.mark.parametrize(
    ("row", "counts", "action", "expected"),
    [
        (Binary(1, dtype=torch.bool), [2] * 3, [1, 0, 1], [[True], [False]]),
        (Bounded(4, 6, (1,), dtype=torch.int64), [3] * 3, [2, 0, 1], [[6], [4]]),
        (MultiCategorical([2, 3]), [2, 3] * 3, [1, 2, 0, 1, 0, 0], [[1, 2], [0, 1]]),
    ],
)
def test_categories_for_each_node_are_one_row_of_a_discrete_space(row, counts, action, expected):
    graph = gr.Observation({"x": [1, 2], "edge_index": []})
    env = Scripted([graph, graph], action=gr.PerNode(row))
    view = gr.to_gymnasium(env, max_nodes=3, max_edges=1)
    view.reset()
    assert view.action_space == spaces.MultiDiscrete(counts)
    with pytest.raises(ValueError, match="not in MultiDiscrete"):
        view.step(np.array(action) + 0.5)
    view.step(action)
    assert env.taken[0].tolist() == expected


def test_a_table_of_categories_is_one_row_and_keeps_its_mask():
    mask = [[[0, 1], [1, 0]], [[1, 1], [0, 1]]]
    shown = gr.Observation({"x": [0], "edge_index": []}, action_mask=mask)
    env = Scripted([shown, shown], action=Binary(shape=(2, 2), dtype=torch.bool))
    view = as_gymnasium(env, replace_illegal=False)
    assert view.reset()[0]["action_masks"].tolist() == np.ravel(mask).tolist()
    assert view.action_space == spaces.MultiDiscrete([2] * 4)
    view.step([1, 0, 0, 1])
    assert env.taken[0].tolist() == [[True, False], [False, True]]


def test_gymnasium_flattens_a_graph_without_edges():
    shown = gr.Observation({"x": [3, 4], "edge_index": []})
    view = gr.to_gymnasium(Scripted([shown], action=Categorical(2)))
    graph = FlattenObservation(view).reset()[0]["graph"]
    assert (graph.nodes.ravel().tolist(), graph.edge_links) == ([3, 4], None)


def test_a_team_is_paid_what_comes_while_it_is_away():
    def view_of(present, rewards):
        outcomes = [gr.Outcome(reward) for reward in rewards[:-1]]
        outcomes.append(gr.Outcome(rewards[-1], terminated=True))
        shown = [seen(dict.fromkeys(names, 0)) for names in present]
        team = gr.Agents(Categorical(2), 2, reward="team")
        return as_pettingzoo(Scripted(shown, outcomes, agents=team), possible_agents=[*"abc"])

    view = view_of(["", "ab", "", "c", "", ""], [1, 2, 4, 8, 16])
    view.reset()
    assert view.step({"a": 0, "b": 0})[1] == {"a": 1 + 2 + 4, "b": 1 + 2 + 4, "c": 0}
    assert view.step({"c": 0})[1] == {"c": 8 + 16}
    with pytest.raises(ValueError, match=r"team reward of 3.0 came while no team had an agent"):
        view_of(["", ""], [3]).reset()


@pytest.mark.parametrize(
    ("later", "message"),
    [
        ([seen({"a": 1, "b": 2, "z": 0})], "'z' has appeared.*possible_agents="),
        ([seen({"a": 1, "b": 2}, acting={"a"})], "'b' waits for its turn"),
        ([seen({"a": 1}), seen({"a": 1, "b": 2})], "'b' has ended and came back"),
    ],
)
def test_what_a_parallel_env_cannot_be_is_refused(later, message):
    view = as_pettingzoo(cast([seen({"a": 1, "b": 2}), *later, later[-1]]))
    view.reset()
    with pytest.raises(ValueError, match=message):
        [view.step(dict.fromkeys(view.agents, 0)) for _ in later]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: as_gymnasium(VertexCover(31)).reset(seed=0), "has 31 nodes, and max_nodes is 30"),
        (lambda: as_gymnasium(FlexibleJobShop()), "no After"),
        (lambda: as_gymnasium(Fleet()), "use to_pettingzoo"),
        (lambda: as_pettingzoo(Drift()), "use to_gymnasium"),
        (lambda: gr.to_gymnasium(Drift(), max_nodes=5), "both max_nodes and max_edges"),
        (lambda: as_pettingzoo(Fleet(), possible_agents={"x": [0]}), "ids of each of"),
    ],
)
def test_a_wrong_call_is_refused(call, message):
    with pytest.raises(ValueError, match=message):
        call()


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "make_env", [Drift, puzzles.Patience, puzzles.Mixed, puzzles.Aim, partial(VertexCover, 8)]
)
def test_a_graph_space_passes_gymnasiums_checker(make_env):
    check_env(gr.to_gymnasium(make_env(), max_options=8), skip_render_check=True)


def test_a_graph_space_replays_the_env():
    env, view = Drift(), gr.to_gymnasium(Drift(), max_options=8)
    env.set_seed(3)
    view.reset(seed=3)
    for step in env.rollout(9)[:]:
        seen, *outcome, _ = view.step(int(step["action"]))
        assert np.array_equal(seen["graph"].nodes["x"], step["next", "graph", "x"])
        assert outcome == [
            step["next", key].item() for key in ("reward", "terminated", "truncated")
        ]


def test_a_graph_space_takes_an_env_that_observes_pyg_objects():
    class Objects(Foreign):
        def __init__(self):
            super().__init__()
            self.observation_spec = Composite(graph=NonTensor(shape=()))

        def emit(self):
            step = super().emit()
            graph = Data(**step["graph"].to_dict())
            return step.exclude("cars", "graph").set_non_tensor("graph", graph)

        def close(self):
            self.t = None

    env = Objects()
    view = gr.to_gymnasium(env.append_transform(gr.PackGraphs(PLAIN)))
    assert view.reset()[0]["graph"].edge_links.tolist() == [[0, 1], [1, 2]]
    assert view.step(0)[0]["graph"].nodes.ravel().tolist() == [0, 1, 2, 3, 4]
    view.close()
    assert env.t is None


def test_to_gymnasium_passes_with_the_action_after_the_last_option():
    view = gr.to_gymnasium(puzzles.PickOrPass(), max_options=6)
    check_env(view, skip_render_check=True)
    for seed in range(4):
        seen, _ = view.reset(seed=seed)
        marks = seen["graph"].nodes
        assert seen["action_mask"].tolist() == [1] * len(marks) + [0] * (6 - len(marks)) + [1]
        assert view.step(6)[1] == -marks.max()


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


def test_a_graph_space_shows_and_enforces_masks_of_several_components():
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
def test_a_graph_space_masks_bounded_integers(shape):
    seen = gr.Observation({"x": [0], "edge_index": []}, action_mask=[1, 0, 1])
    env = Scripted([seen] * 33, action=Bounded(4, 6, shape, dtype=torch.int64))
    view = gr.to_gymnasium(env)
    mask = view.reset()[0]["action_mask"]
    with pytest.warns(UserWarning, match="illegal"):
        view.step(np.full(shape, 5))
    view.action_space.seed(0)
    for _ in range(30):
        view.step(view.action_space.sample(mask))
    assert (len(env.taken), distinct(env.taken)) == (31, {4, 6})


def test_a_row_of_bits_is_a_multibinary_of_an_int_as_stable_baselines_needs():
    view = as_gymnasium(Scripted([], action=Binary(3, dtype=torch.bool)))
    assert view.action_space.n == 3
