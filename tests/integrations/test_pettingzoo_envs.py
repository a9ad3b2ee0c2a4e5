"""PettingZoo envs and edges that were written without graphrl in mind."""

import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import gymnasium as gym
import networkx as nx
import numpy as np
import pytest
import torch
from gymnasium import spaces

import graphrl as gr
from tests import puzzles
from tests.integrations.scripted import GRAPH, Team

COLUMNS = [[0, 0, 2], [1, 2, 1]]
PAIRS = [[0, 1], [0, 2], [2, 1]]


def places(graph):
    """The edges of a ``Team``'s graph, as places in its ``possible_agents``."""
    return graph["x"][graph["edge_index"].T, 0].tolist()


def read(edges, names="abc", **options):
    return places(gr.from_pettingzoo(Team(names), edges, **options).reset()["graph"])


@pytest.mark.parametrize(
    "edges",
    [
        np.array(COLUMNS),
        torch.tensor(COLUMNS, dtype=torch.int32),
        PAIRS,
        list(torch.tensor(PAIRS)),
        np.array([["a", "b"], ["a", "c"], ["c", "b"]]),
        nx.MultiDiGraph(PAIRS).edges,
    ],
)
def test_edges_may_be_places(edges):
    assert read(edges) == read(lambda seen: edges) == PAIRS


@pytest.mark.parametrize("edges", [torch.empty(2, 0), np.zeros((0, 2), int), np.array([])])
def test_an_empty_array_is_no_edges(edges):
    assert read(edges) == []


def test_places_may_be_undirected_and_have_features():
    assert read(torch.tensor([[0], [2]]), undirected=True) == [[0, 2], [2, 0]]
    graph = gr.from_pettingzoo(Team(), [(2, 0, [0.5])], edge_features=1).reset()["graph"]
    assert (places(graph), graph["edge_attr"].tolist()) == ([[2, 0]], [[0.5]])


def test_with_int_names_pairs_are_names_and_an_edge_index_is_places():
    names = [2, 0, 1]
    assert read([(2, 0)], names) == [[0, 1]]
    assert read(np.array(COLUMNS), names) == PAIRS
    with pytest.raises(ValueError, match=r"\(0, 1\) must join two of \[1, 2, 3\]"):
        read([(0, 1)], [1, 2, 3])


@pytest.mark.parametrize("names", ["abc", range(3)])
@pytest.mark.parametrize("array", [np.array, torch.tensor])
def test_two_edges_are_columns_as_any_other_number(array, names):
    assert read(array([[0, 1], [2, 0]]), names) == [[0, 2], [1, 0]]


@pytest.mark.parametrize(
    ("edges", "message"),
    [
        (torch.tensor([[0], [3]]), "from 0 to 2; got 3"),
        ([(0, -1)], "from 0 to 2; got -1"),
        (np.array(PAIRS), r"shape \[2, E\]; got \[3, 2\]. If each row is an edge"),
        (torch.tensor(PAIRS[:1]), r"shape \[2, E\]; got \[1, 2\]"),
        (COLUMNS, "must be an array or tensor of ints"),
        (np.array(COLUMNS, float), "must be an array or tensor of ints"),
    ],
)
def test_bad_places_are_refused(edges, message):
    with pytest.raises(ValueError, match=message):
        read(edges)


class Gossip(Team):
    """Each agent is paid for naming the secret of the one after it."""

    def __init__(self):
        super().__init__("dcba", spaces.Discrete(2))

    def reset(self, seed=None, options=None):
        if seed is not None:
            self.rng = np.random.default_rng(seed)
        self.secrets = self.rng.integers(2, size=4)
        return super().reset()

    def see(self):
        return dict(zip(self.possible_agents, np.float32(self.secrets)[:, None], strict=True))

    def step(self, actions):
        wanted = dict(zip(self.possible_agents, np.roll(self.secrets, -1), strict=True))
        rewards = {agent: (actions[agent] == wanted[agent]) / 4 for agent in actions}
        self.agents = []
        return self.each(None), rewards, self.each(True), self.each(False), {}


def test_messages_along_an_edge_index_are_learned():
    def make_env():
        return gr.from_pettingzoo(Gossip(), np.array([[1, 2, 3, 0], [0, 1, 2, 3]]))

    assert puzzles.score(make_env, gr.PPO(frames_per_batch=128, lr=0.01), 1280) > 0.95  # blind: 0.5


class Ending(Team):
    def __init__(self, final, terminated):
        super().__init__()
        self.final, self.terminated = final, terminated

    def step(self, actions):
        self.agents = []
        ends = self.each(self.terminated), self.each(not self.terminated)
        return self.final, self.each(1.0), *ends, None


class EndingState(Ending):
    state_space = GRAPH

    def state(self):
        return spaces.GraphInstance(np.zeros((3, 1)), None, None) if self.agents else None


@pytest.mark.parametrize("final", [None, {}, dict.fromkeys("abc")])
@pytest.mark.parametrize(
    ("kind", "options"),
    [
        (Ending, {"edges": lambda seen: [(min(seen), max(seen))]}),
        (EndingState, {"node": lambda agent, seen: int(seen[0])}),
    ],
)
def test_none_is_an_empty_graph_only_after_a_termination(kind, options, final):
    last = gr.from_pettingzoo(kind(final, True), **options).rollout(3)[-1]["next"]
    assert (len(last["graph", "x"]), last["terminated"].item()) == (0, True)
    assert last["agents", "reward"].sum() == 3
    with pytest.raises(ValueError, match="A truncated agent needs one"):
        gr.from_pettingzoo(kind(final, False), **options).rollout(3)


def test_each_wrong_kind_of_env_gets_its_own_message():
    nameless = Team()
    del nameless.possible_agents
    for env, message in [
        (nameless, "Team has no possible_agents. Set it in the constructor"),
        (Team, "Expected an instance"),
        (gym.make("CartPole-v1"), "Use from_gymnasium"),
    ]:
        with pytest.raises(TypeError, match=message):
            gr.from_pettingzoo(env, [])


def test_the_old_api_is_named():
    team = Team("ab")
    env = gr.from_pettingzoo(team, [])
    team.step = lambda actions: (team.see(), team.each(0.0), team.each(False), team.each({}))
    with pytest.raises(TypeError, match=r"got 4 values.*PettingZoo 1.25"):
        env.rollout(2)
    team.reset = lambda seed: team.see()
    with pytest.raises(TypeError, match=r"must return \(observation, info\).*PettingZoo 1.25"):
        env.reset()


def cologne():
    import pettingzoo.utils
    import sumo  # noqa: F401 (it sets SUMO_HOME)
    import sumo_rl

    # sumo-rl 1.4.5 uses this class by a name that PettingZoo has given to a module since.
    sumo_rl.environment.env.agent_selector = pettingzoo.utils.AgentSelector
    files = Path(sumo_rl.__file__).parent / "nets/RESCO/cologne3"
    env = sumo_rl.parallel_env(
        net_file=str(files / "cologne3.net.xml"),
        route_file=str(files / "cologne3.rou.xml"),
        begin_time=25200,
        num_seconds=60,
        sumo_warnings=False,
    )
    return gr.from_pettingzoo(env, [(0, 1), (1, 2)], undirected=True)


def train_on_cologne():
    os.environ["LIBSUMO_AS_TRACI"] = "quiet"
    multiprocessing.set_start_method("fork", force=True)  # which saves the worker its imports
    # libsumo holds one simulation, so a worker trains and this process validates.
    options = {"num_envs": 1, "workers": 1, "validations": 2, "validation_episodes": 1}
    encoder = {"hidden": 8, "depth": 1}
    run = gr.train(cologne, gr.PPO(frames_per_batch=16), frames=48, encoder=encoder, **options)
    return dict(run.metrics)


def test_sumo_rl_trains_on_cologne():
    with ProcessPoolExecutor(1) as other_process:  # traci chooses libsumo once, on import
        metrics = other_process.submit(train_on_cologne).result()
    assert [frames for frames, _ in metrics["train/grad_norm"]] == [16, 32, 48]
    assert all(norm > 0 for _, norm in metrics["train/grad_norm"])
    assert metrics["validation/length"] == [(32, 12), (48, 12)]  # 60 s in steps of 5 s
    assert {"validation/group_0/return", "validation/group_1/return"} <= metrics.keys()
