"""Law 11: a `GraphEnv` and a `BatchedGraphEnv` of one task give the same rollout and errors."""

import itertools

import numpy as np
import pytest
import torch
from torchrl.data import Bounded, Categorical

import graphrl as gr
from tests.support import FLAG, as_lists

LINK = ("a", "to", "b")
SPEC = gr.GraphSpec({"x": 1, "ok": FLAG, "boss": gr.NodeIndex()}, {"w": 1}, {"time": 1})
ACTIONS = {
    "node": gr.SelectNode(mask="ok"),
    "edge": gr.SelectEdge(),
    "category": Categorical(3),
    "integers": Bounded(-1, 1, (2,), dtype=torch.int64),
    "per node": gr.PerNode(Bounded(0, 1, (1,))),
    "list": [Bounded(0, 1, (2, 1)), Categorical(2)],
}


def graph_of(size, time):
    rows = np.arange(size)
    return {
        "x": rows + time,
        "ok": rows != 1,
        "boss": rows - 1,
        "edge_index": np.stack([rows, np.roll(rows, 1)]),
        "w": rows * 2.0,
        "time": time,
    }


def total(action):
    return (
        sum(map(total, action)) if isinstance(action, list) else float(np.sum(np.asarray(action)))
    )


class One(gr.GraphEnv):
    """Has ``size`` nodes, lasts ``size`` steps or at most 3, and pays the sum of the action."""

    def __init__(self, size, action, graph=None, outcome=None):
        super().__init__(SPEC, action=action, max_steps=3, extras={"size": 1})
        self.size, self.graph, self.outcome = size, graph or dict, outcome or {}

    def new_episode(self):
        self.time = 0

    def observe(self):
        return gr.Observation(
            self.graph(graph_of(self.size, self.time)), extras={"size": self.size}
        )

    def act(self, action):
        self.time += 1
        return gr.Outcome(
            **{"reward": total(action), "terminated": self.time == self.size} | self.outcome
        )


class Many(gr.BatchedGraphEnv):
    """Instance ``i`` is ``One(i + 2)``."""

    def __init__(self, num_envs, action, graph=None, outcome=None):
        super().__init__(SPEC, action=action, num_envs=num_envs, max_steps=3, extras={"size": 1})
        self.kind, self.graph, self.outcome = action, graph or dict, outcome or {}
        self.sizes, self.time = np.arange(num_envs) + 2, np.zeros(num_envs, int)
        self.starts = self.sizes.cumsum() - self.sizes

    def new_episodes(self, which):
        self.time[which.numpy()] = 0

    def observe(self):
        graphs = list(map(graph_of, self.sizes, self.time))
        for graph, start in zip(graphs, self.starts, strict=True):
            graph["edge_index"] += start
            graph["boss"] += start * (graph["boss"] >= 0)
        whole = {name: np.hstack([graph[name] for graph in graphs]) for name in graphs[0]}
        whole["batch"] = np.repeat(np.arange(self.num_envs), self.sizes)
        return gr.Observation(self.graph(whole), extras={"size": self.sizes})

    def act(self, action):
        self.time += 1
        if isinstance(self.kind, gr.SelectNode | gr.SelectEdge):
            each = action.numpy() - self.starts
        elif isinstance(self.kind, gr.PerNode):
            each = action.split(self.sizes.tolist())
        else:
            each = map(list, zip(*action, strict=True)) if isinstance(action, list) else action
        rewards = [total(own) for own in each]
        return gr.Outcome(
            **{"reward": rewards, "terminated": self.time == self.sizes} | self.outcome
        )


def twins(action, count=3, **faults):
    sizes = itertools.count(2)
    return gr.vectorize(lambda: One(next(sizes), action, **faults), count), Many(
        count, action, **faults
    )


def play(env, policy=None):
    torch.manual_seed(0)
    return env.rollout(7, policy or gr.RandomPolicy(env), break_when_any_done=False)


@pytest.mark.parametrize("action", ACTIONS)
def test_the_rollouts_are_equal(action):
    one, many = map(play, twins(ACTIONS[action]))
    torch.testing.assert_close(one.pop(("next", "reward")), many.pop(("next", "reward")))
    assert as_lists(one) == as_lists(many)
    assert one["next", "truncated"].any() and one["next", "terminated"].any()  # noqa: PT018


def test_an_empty_list_stands_for_no_edges_in_both():
    one, many = map(play, twins(Categorical(2), graph=lambda g: g | {"edge_index": [], "w": []}))
    assert as_lists(one) == as_lists(many)


def test_a_type_may_be_left_out_of_a_batched_env():
    class Lone(gr.BatchedGraphEnv):
        def new_episodes(self, which):
            pass

        def observe(self):
            return gr.Observation({"a": {"x": [1, 2, 3], "batch": [0, 1, 1]}})

        def act(self, action):
            return gr.Outcome()

    spec = gr.HeteroGraphSpec({"a": {"x": 1}, "b": {"x": 1}}, {LINK: {}})
    graph = Lone(spec, action=Categorical(2), num_envs=2).reset()["graph"]
    assert [graph[name, "x"].lengths().tolist() for name in "ab"] == [[1, 2], [0, 0]]


def errors(action, value=None, **faults):
    """The message of each."""
    policy = None if value is None else lambda step: step.set("action", torch.tensor([value]))
    found = []
    for env in twins(action, 1, **faults):
        with pytest.raises((ValueError, TypeError)) as caught:
            play(env, policy)
        found.append(str(caught.value).removesuffix(" (In graph 0.)"))
    return found


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"x": [0, np.nan]}, "finite"),
        ({"x": ["a", "b"]}, "expected numbers"),
        ({"x": np.zeros((2, 2))}, "expected shape"),
        ({"w": [1.0]}, "expected 2 rows"),
        ({"boss": [0.5, 0]}, "expected int64"),
        ({"boss": [7, 0]}, "got 7"),
        ({"edge_index": [[0, 1], [1, 9]]}, "got 9"),
        ({"ok": [False, False]}, "no legal option"),
        ({"colour": [1, 2]}, "not in the spec"),
    ],
)
def test_a_faulty_graph_gives_the_same_error(change, cause):
    one, many = errors(ACTIONS["node"], graph=lambda graph: graph | change)
    assert cause in one
    assert one == many


@pytest.mark.parametrize(
    ("outcome", "cause"),
    [
        ({"reward": np.inf}, "finite"),
        ({"reward": {"ada": 1}}, "finite"),
        ({"terminated": 0.5}, "must be a bool"),
        ({"truncated": None}, "must be a bool"),
    ],
)
def test_a_faulty_outcome_gives_the_same_error(outcome, cause):
    one, many = errors(ACTIONS["node"], outcome=outcome)
    assert cause in one
    assert one == many


@pytest.mark.parametrize(
    ("action", "value"),
    [("node", 1), ("node", 2), ("edge", -1), ("category", 3), ("integers", [0, 2])],
)
def test_an_illegal_action_gives_the_same_error(action, value):
    one, many = errors(ACTIONS[action], value)
    assert one == many


def test_an_action_of_another_dtype_meets_the_same_bounds():
    one, many = errors(Bounded(0.5, 2.5, ()), 0)
    assert one == many
    for env in twins(Bounded(0, np.inf, ()), 1):
        step = env.step(env.reset().set("action", torch.tensor([1])))
        assert step["next", "reward"].item() == 1
    for env in twins(gr.PerNode(FLAG), 1):
        with pytest.raises(ValueError, match="expected bool, got 7"):
            env.step(env.reset().set("action", torch.tensor([[[0], [7]]])))


class OneMatch(gr.GraphEnv):
    """Pays 10 times the first node, plus the second, or -1 for a pass."""

    ACTION = {
        "u": gr.SelectNode(optional=True),
        "v": gr.After("u", gr.SelectNode(mask="ok"), among="neighbors"),
    }

    def __init__(self):
        super().__init__(SPEC, action=self.ACTION, max_steps=3)

    def new_episode(self):
        pass

    def observe(self):
        return gr.Observation(graph_of(4, 0))

    def act(self, action):
        return gr.Outcome(-1 if action["u"] is None else 10 * action["u"] + action["v"])


class ManyMatches(gr.BatchedGraphEnv):
    def __init__(self, num_envs):
        super().__init__(SPEC, action=OneMatch.ACTION, num_envs=num_envs, max_steps=3)

    def new_episodes(self, which):
        pass

    def observe(self):
        one, starts = graph_of(4, 0), 4 * np.arange(self.num_envs)
        graph = {name: np.tile(one[name], self.num_envs) for name in ("x", "ok", "w")}
        graph["boss"] = np.concatenate([np.r_[-1, start + np.arange(3)] for start in starts])
        graph["edge_index"] = np.hstack([one["edge_index"] + start for start in starts])
        return gr.Observation(graph | {"time": 0 * starts, "batch": (starts // 4).repeat(4)})

    def act(self, action):
        assert torch.equal(action["u"] < 0, action["v"] < 0)
        return gr.Outcome(
            torch.where(action["u"] < 0, -1, 10 * (action["u"] % 4) + action["v"] % 4)
        )


def test_a_pass_and_a_dependent_choice_are_the_same_in_both():
    rewards = []
    for env in (gr.vectorize(OneMatch, 8), ManyMatches(8)):
        torch.manual_seed(0)
        rewards.append(env.rollout(3, gr.RandomPolicy(env))["next", "reward"].flatten().tolist())
        with pytest.raises(ValueError, match="not among the neighbors of node 0"):
            env.step(env.reset().update({"action": {"u": [0] * 8, "v": [2] * 8}}))
        with pytest.raises(ValueError, match=r"node 2 .* \['v'\] cannot be completed"):
            env.step(env.reset().update({"action": {"u": [2] * 8, "v": [1] * 8}}))
    assert rewards[0] == rewards[1]
    assert set(rewards[0]) == {-1, 3, 10, 32}
