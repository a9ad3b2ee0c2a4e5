"""``graph=`` on both adapters."""

import gymnasium
import networkx as nx
import numpy as np
import pytest
from gymnasium import spaces
from mpe2 import simple_adversary_v3, simple_spread_v4

import graphrl as gr
from tests.support import PLAIN


class Matrix(gymnasium.Env):
    """The path 0 -> 1 -> 2, whose node 0 may not be chosen."""

    observation_space = spaces.Dict(
        matrix=spaces.MultiBinary((3, 3)), action_mask=spaces.MultiBinary(3)
    )
    action_space = spaces.Discrete(3)
    seen = {"matrix": np.eye(3, k=1, dtype=np.int8), "action_mask": np.array([0, 1, 1], np.int8)}

    def reset(self, *, seed=None, options=None):
        return self.seen, {}

    def step(self, action):
        return self.seen, float(action), False, False, {}


def as_arrays(seen):
    return {"x": seen["matrix"].sum(1), "edge_index": np.stack(seen["matrix"].nonzero())}


def as_networkx(seen):
    graph = nx.DiGraph(seen["matrix"])
    nx.set_node_attributes(graph, dict(graph.out_degree), "x")
    return graph


@pytest.mark.parametrize("build", [as_arrays, as_networkx])
def test_an_adjacency_matrix_becomes_a_graph_and_keeps_its_mask(build):
    env = gr.from_gymnasium(Matrix(), spec=PLAIN, graph=build, action=gr.SelectNode())
    steps = env.rollout(20)
    assert steps[0]["graph", "edge_index"].tolist() == [[0, 1], [1, 2]]
    assert steps[0]["graph", "x"].ravel().tolist() == [1, 1, 0]
    assert set(steps["next", "reward"].ravel().tolist()) == {1, 2}
    assert gr.Controller(gr.GraphActor(env), env)(Matrix.seen, {}) in (1, 2)


def spread():
    def build(seen):  # a landmark, and then the agents from last to first
        x = [0.0, *(seen[f"agent_{number}"][2] for number in (2, 1, 0))]
        return {"x": x, "edge_index": [[0, 0, 0], [1, 2, 3]]}

    bare = simple_spread_v4.parallel_env(max_cycles=3)
    return gr.from_pettingzoo(bare, spec=PLAIN, graph=build, node=lambda name, _: 3 - int(name[-1]))


def test_agents_sit_where_node_puts_them():
    env, bare = spread(), simple_spread_v4.parallel_env()
    env.set_seed(5)
    step, (seen, infos) = env.reset(), bare.reset(seed=5)
    for number, node in zip(step["agents", "id"], step["agents", "node"], strict=True):
        assert step["graph", "x"][node] == seen[env.agent_name(number)][2]
    run = gr.train(spread, gr.PPO(frames_per_batch=8), frames=8, num_envs=2, validations=0)
    assert gr.Controller(run.policy, env)(seen, infos).keys() == seen.keys()


def test_each_group_sits_on_the_node_type_of_its_name():
    spec = gr.HeteroGraphSpec({"adversary": {"x": 1}, "agent": {"x": 1}}, {})
    graph = {"adversary": {"x": [1.0]}, "agent": {"x": [2.0, 3.0]}}
    bare = simple_adversary_v3.parallel_env(max_cycles=3)
    env = gr.from_pettingzoo(bare, spec=spec, graph=lambda _: graph, node=lambda a, _: int(a[-1]))
    assert env.rollout(5)[-1]["agent", "node"].tolist() == [0, 1]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: gr.from_gymnasium(Matrix(), graph=as_arrays), "needs spec="),
        (lambda: gr.from_gymnasium(Matrix(), spec=PLAIN, graph=lambda _: None).reset(), "None"),
        (
            lambda: gr.from_pettingzoo(simple_spread_v4.parallel_env(), spec=PLAIN, graph=dict),
            "spec= and node=",
        ),
    ],
)
def test_a_wrong_call_is_refused(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()
