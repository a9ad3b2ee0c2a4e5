import networkx as nx
import numpy as np
import pytest
from gymnasium import spaces
from mpe2 import simple_adversary_v3, simple_spread_v4
from pettingzoo import ParallelEnv

import graphrl as gr
from graphrl.integrations.mpe import simple_spread

GRAPH = spaces.Graph(spaces.Box(-9, 9, (1,)), spaces.Discrete(1))


class Relay(ParallelEnv):
    """b ends on step 1 and leaves, d appears on step 3, c is cut on step 4, and all on step 5."""

    possible_agents = ["d", "c", "b", "a"]
    space = spaces.Box(0, 9, (1,))

    def observation_space(self, agent):
        return self.space

    def action_space(self, agent):
        return spaces.Discrete(3)

    def see(self, agent):
        return np.array(["abcd".index(agent)], np.float32)

    def reset(self, seed=None, options=None):
        self.t, self.agents, self.asked = 0, ["c", "a", "b"], []
        return {a: self.see(a) for a in self.agents}, {a: {} for a in self.agents}

    def step(self, actions):
        self.t += 1
        self.asked.append("".join(sorted(actions)))
        names = self.agents[::-1] + ["d"] * (self.t == 3)
        ended = {a: a == "b" for a in names}
        cut = {a: self.t == 5 or (a, self.t) == ("c", 4) for a in names}
        self.agents = [a for a in names if not (ended[a] or cut[a])]
        rewards = {a: 5.0 if a == "b" else float(a in actions) for a in names}
        infos = {a: {"action_mask": np.arange(3) == 2} for a in names}
        return {a: self.see(a) for a in names}, rewards, ended, cut, infos


def test_agents_leave_and_join_and_edges_go_by_name():
    env = gr.from_pettingzoo(Relay(), [("a", "b"), ("c", "a"), ("d", "c")])
    steps = env.rollout(9)
    assert env.env.asked == ["abc", "ac", "ac", "acd", "ad"]
    assert steps["next", "agents", "reward"].sum((1, 2)).tolist() == [7, 2, 2, 3, 2]
    assert steps["next", "truncated"].flatten().tolist() == [False] * 4 + [True]
    assert steps["next", "agents", "terminated"].nonzero().tolist() == [[0, 1, 0]]
    assert steps["agents", "action"][1:][steps["agents", "mask"][1:]].eq(2).all()
    edges = [step["graph", "x"][step["graph", "edge_index"].T, 0].tolist() for step in steps]
    assert edges == [[[0, 1], [2, 0]], [[2, 0]], [[2, 0]], [[2, 0], [3, 2]], [[2, 0], [3, 2]]]


@pytest.mark.parametrize("module", [simple_spread_v4, simple_adversary_v3])
@pytest.mark.parametrize("continuous", [False, True])
def test_the_adapter_replays_the_bare_env(module, continuous):
    inner, bare = (
        module.parallel_env(max_cycles=4, continuous_actions=continuous) for _ in range(2)
    )
    env = gr.from_pettingzoo(inner, [tuple(inner.possible_agents[:2])], undirected=True)
    groups = ["agents"] if module is simple_spread_v4 else ["adversary", "agent"]
    gr.check_env(env)
    env.set_seed(7)
    steps, (seen, _) = env.rollout(9), bare.reset(seed=7)
    for step in steps:
        slots = {env.agent_name(i): (g, s) for g in groups for s, i in enumerate(step[g, "id"])}
        for name, (group, slot) in slots.items():
            x = step["graph", "x"] if len(groups) == 1 else step["graph", group, "x"]
            assert np.array_equal(x[step[group, "node"][slot]], seen[name])
        seen, *outcome, _ = bare.step(
            {n: step[g, "action"][s].numpy()[()] for n, (g, s) in slots.items()}
        )
        for key, expected in zip(("reward", "terminated", "truncated"), outcome, strict=True):
            assert {
                n: step["next", g, key][s].item() for n, (g, s) in slots.items()
            } == pytest.approx(expected)
    assert not bare.agents


class WithState(Relay):
    state_space = GRAPH

    def state(self):
        return spaces.GraphInstance(np.arange(5.0)[::-1, None], None, None)


class WithOwnGraphs(Relay):
    space = GRAPH

    def see(self, agent):
        nodes = np.array([[9], super().see(agent)])
        return spaces.GraphInstance(nodes, np.array([0]), np.array([[0, 1]]))


@pytest.mark.parametrize(
    ("inner", "node"),
    [(WithState, lambda agent, seen: 4 - int(seen[0])), (WithOwnGraphs, lambda *_: 1)],
)
def test_the_envs_own_graph_space_is_used(inner, node):
    env = gr.from_pettingzoo(inner(), node=node)
    for step in env.rollout(9):
        batch = gr.GraphBatcher(env.observation_spec)(step)
        agents = batch.agents["agents"]
        assert batch.data.x[agents.node, 0].tolist() == [
            "abcd".index(env.agent_name(i)) for i in agents.id
        ]
        assert inner is WithState or set(batch.data.edge_index[1].tolist()) >= set(
            agents.node.tolist()
        )


def test_an_agent_and_its_edges_stay_within_its_own_graph():
    with pytest.raises(ValueError, match="at row 2 of its 2 nodes"):
        gr.from_pettingzoo(WithOwnGraphs(), node=lambda *_: 2).reset()
    inner = WithOwnGraphs()
    inner.see = lambda agent: spaces.GraphInstance(np.ones((1, 1)), [0], [[0, int(agent == "a")]])
    with pytest.raises(ValueError, match=r"agents' observations: .*edge_index"):
        gr.from_pettingzoo(inner, node=lambda *_: 0).reset()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"edges": [("a", "z")]}, r"\('a', 'z'\) must join"),
        ({"edges": [("a", "b", 1.0)]}, "edge_features=0"),
        ({}, "either edges="),
        ({"node": lambda *_: 0}, "needs a Graph"),
    ],
)
def test_a_bad_graph_is_refused(arguments, message):
    with pytest.raises(ValueError, match=message):
        gr.from_pettingzoo(Relay(), **arguments)


def test_a_spread_policy_fits_more_agents():
    steps = simple_spread(5, landmarks=False).rollout(
        2, gr.GraphActor(simple_spread(3, landmarks=False))
    )
    assert steps[0]["graph", "edge_attr"].shape == (20, 3)


def test_networkx_edges_are_a_fixed_list():
    env = gr.from_pettingzoo(Relay(), nx.path_graph("ab").edges, undirected=True)
    assert env.reset()["graph", "edge_index"].tolist() == [[1, 2], [2, 1]]


def test_a_spread_policy_with_landmarks_fits_more_agents():
    actor = gr.GraphActor(simple_spread(3, landmarks=True))
    steps = simple_spread(5, landmarks=True).rollout(2, actor)
    assert steps[0]["graph", "agents__near__agents", "offset"].shape == (10, 3)
