import gymnasium as gym
import networkx as nx
import numpy as np
import pytest
import torch
from gymnasium import spaces
from torch_geometric.data import Data

import graphrl as gr
from tests import puzzles
from tests.support import PLAIN

GRAPH = spaces.Graph(spaces.Box(-1, 1, (2,)), spaces.Discrete(3, start=1))


class Sampled(gym.Env):
    """Observes random members of a space, and pays for the action's last number."""

    def __init__(self, observation_space=GRAPH, action_space=None):
        self.observation_space = observation_space
        self.action_space = action_space or spaces.Discrete(3, start=-1)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.observation_space.seed(int(self.np_random.integers(1000)))
        self.t, self.taken = 0, []
        return self.observation_space.sample(), {}

    def step(self, action):
        assert action in self.action_space
        self.t += 1
        self.taken.append(action)
        reward = self.np_random.random() + spaces.flatten(self.action_space, action)[-1]
        return (
            self.observation_space.sample(),
            reward,
            self.np_random.random() < 0.2,
            self.t == 4,
            {},
        )


class Fixed(gym.Env):
    def __init__(self, observation, info=None, observation_space=GRAPH, action_space=None):
        self.observation, self.info, self.observation_space = (
            observation,
            info or {},
            observation_space,
        )
        self.action_space, self.taken = action_space or spaces.Discrete(9), []

    def reset(self, *, seed=None, options=None):
        return self.observation, self.info

    def step(self, action):
        self.taken.append(action)
        return self.observation, 0.0, False, False, self.info


ACTIONS = spaces.Dict(
    box=spaces.Box(-0.1, 0.1, (2, 1), np.float64),
    pair=spaces.Tuple([spaces.MultiDiscrete([2, 3], start=[5, 1]), spaces.MultiBinary(2)]),
)


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize(
    ("space", "path", "action_space"),
    [
        (GRAPH, None, None),
        (spaces.Dict(net=GRAPH, clock=spaces.Box(0, 1, (1,)), note=spaces.Text(5)), "net", ACTIONS),
        (spaces.Tuple([spaces.Discrete(4, start=2), GRAPH]), 1, spaces.Box(-1, 1, (2,))),
    ],
)
def test_the_adapter_replays_the_bare_env(space, path, action_space, seed):
    env, bare = gr.from_gymnasium(Sampled(space, action_space)), Sampled(space, action_space)
    env.set_seed(seed)
    steps = env.rollout(9, gr.GraphActor(env))
    seen, _ = bare.reset(seed=seed)
    for step, action in zip(steps, env.env.taken, strict=True):
        graph = seen if path is None else seen[path]
        assert np.array_equal(step["graph", "x"], graph.nodes)
        if graph.edges is not None:
            assert np.array_equal(step["graph", "edge_index"].T, graph.edge_links)
            assert np.array_equal(step["graph", "edge_attr"] + 1, graph.edges)
        if path == "net":
            assert (step["graph", "clock"].item(), step["note"]) == (seen["clock"][0], seen["note"])
        assert path != 1 or step["graph", "context_0"] + 2 == seen[0]
        seen, *outcome, _ = bare.step(action)
        assert [
            step["next", k].item() for k in ("reward", "terminated", "truncated")
        ] == pytest.approx(outcome)


@pytest.mark.parametrize(
    ("links", "expected"), [([(0, 1), (2, 3)], [[0, 2], [1, 3]]), (None, [[], []])]
)
def test_two_links_are_transposed_and_none_are_empty(links, expected):
    graph = spaces.GraphInstance(
        np.zeros((4, 2)), links and np.array([1, 2]), links and np.array(links)
    )
    assert gr.from_gymnasium(Fixed(graph)).reset()["graph", "edge_index"].tolist() == expected


def test_a_networkx_env_gets_its_own_labels_back():
    graph = nx.Graph([(7, 2), (2, 4)])
    nx.set_node_attributes(graph, {node: float(node) for node in graph}, "x")
    inner = Fixed(graph, {"action_mask": np.isin(range(9), [4, 7])})
    steps = gr.from_gymnasium(inner, spec=PLAIN, action=gr.SelectNode()).rollout(20)
    assert steps[0]["graph", "edge_index"].tolist() == [[0, 1, 1, 2], [1, 2, 0, 1]]
    assert inner.taken == [step["graph", "x"][step["action"]].item() for step in steps]
    assert set(inner.taken) == {7, 4}
    inner = Fixed(graph, action_space=spaces.MultiDiscrete([9, 9]))
    gr.from_gymnasium(inner, spec=PLAIN, action=gr.SelectEdge()).rollout(30)
    assert set(inner.taken) == {(7, 2), (2, 7), (2, 4), (4, 2)}
    with pytest.raises(ValueError, match="node 0 has no attribute 'x'"):
        gr.from_gymnasium(Fixed(nx.path_graph(2)), spec=PLAIN).reset()


def test_a_pyg_env_needs_its_spec():
    data = Data(x=torch.ones(2, 1), edge_index=torch.tensor([[0], [1]]))
    inner = Fixed(data, observation_space=spaces.Space(), action_space=spaces.Discrete(2))
    with pytest.raises(ValueError, match="pass spec="):
        gr.from_gymnasium(inner)
    gr.from_gymnasium(inner, spec=PLAIN, action=gr.SelectNode()).rollout(20)
    assert set(inner.taken) == {0, 1}


def test_a_gymnasium_env_is_learned():
    def make_env():
        return gr.from_gymnasium(
            gr.to_gymnasium(puzzles.PickNode(), max_options=6), action=gr.SelectNode()
        )

    assert puzzles.score(make_env, gr.PPO(frames_per_batch=256, lr=0.01), 768) > 0.9


def test_one_env_behind_several_wrappers_is_refused():
    shared = Sampled()
    with pytest.raises(ValueError, match="the wrapped one too"):
        gr.vectorize(lambda: gr.from_gymnasium(shared), 2)
