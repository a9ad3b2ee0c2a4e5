"""What version 1 was asked to write into ``v1/adapters``. These envs never change."""

import gymnasium as gym
import networkx as nx
import numpy as np
from gymnasium import spaces
from mpe2 import simple_adversary_v3
from torchrl.data import Categorical

import graphrl as gr

GRAPH = spaces.Graph(spaces.Box(-1, 1, (2,)), spaces.Discrete(3, start=1))
SHOP = gr.HeteroGraphSpec({"job": {"x": 1}, "tool": {"x": 2}}, {("job", "on", "tool"): {}})
SETTINGS = {"encoder": {"hidden": 4, "depth": 1}, "num_envs": 2, "validations": 0}
PPO = gr.PPO(frames_per_batch=8, lr=0.05)


class Drawn(gym.Env):
    def __init__(self, draw, action_space, observation_space=None):
        self.draw, self.action_space, self.observation_space = draw, action_space, observation_space

    def reset(self, *, seed=None, options=None):
        # Version 1 passed on seeds of 32 bits.
        super().reset(seed=None if seed is None else seed % 2**31)
        self.steps = 0
        return self.draw(self.np_random), {}

    def step(self, action):
        self.steps += 1
        return self.draw(self.np_random), self.np_random.normal(), False, self.steps == 3, {}


def instance(rng):
    links = rng.integers(4, size=(5, 2))
    return spaces.GraphInstance(rng.random((4, 2)), rng.integers(1, 4, 5), links)


def context():
    seen = spaces.Dict(net=GRAPH, day=spaces.Discrete(3), action_mask=spaces.MultiBinary(2))
    pair = spaces.Tuple([spaces.MultiDiscrete([2, 3]), spaces.MultiBinary(2)])

    def draw(rng):
        return {"net": instance(rng), "day": rng.integers(3), "action_mask": {"gear": [0, 1]}}

    actions = spaces.Dict(gear=spaces.Discrete(2), pair=pair, push=spaces.Box(0, 1, (2,)))
    return gr.from_gymnasium(Drawn(draw, actions, seen))


def nodes():
    return gr.from_gymnasium(Drawn(instance, spaces.Discrete(4), GRAPH), action=gr.SelectNode())


def edges():
    return gr.from_gymnasium(Drawn(instance, spaces.Discrete(5), GRAPH), action=gr.SelectEdge())


def parts():
    actions = spaces.Dict(node=spaces.Discrete(4), gear=spaces.Discrete(2))
    action = {"node": gr.SelectNode(), "gear": Categorical(2)}
    return gr.from_gymnasium(Drawn(instance, actions, GRAPH), action=action)


def heterogeneous():
    def draw(rng):
        graph = {"job": {"x": rng.random(3)}, "tool": {"x": rng.random((2, 2))}}
        return graph | {("job", "on", "tool"): {"edge_index": np.array([[0, 2], [1, 0]])}}

    action = gr.SelectNode(node_type="job")
    return gr.from_gymnasium(Drawn(draw, spaces.Discrete(3)), spec=SHOP, action=action)


def labelled():
    def draw(rng):
        graph = nx.Graph([(3, 1), (1, 2)], clock=rng.random())
        nx.set_node_attributes(graph, {node: rng.random() for node in graph}, "x")
        return graph

    spec = gr.GraphSpec({"x": 1}, context={"clock": 1})
    env = Drawn(draw, spaces.Discrete(3, start=1))
    return gr.from_gymnasium(env, spec=spec, action=gr.SelectNode())


def groups():
    env = simple_adversary_v3.parallel_env(max_cycles=3)
    return gr.from_pettingzoo(env, [("adversary_0", "agent_1")], undirected=True)


RUNS = [context, nodes, edges, parts, heterogeneous, labelled, groups]
