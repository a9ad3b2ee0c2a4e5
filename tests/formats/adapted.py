"""The envs of the runs in ``v1/adapters`` and ``v4/adapters``.

The wrapped envs never change. The runs were trained without ``legal=``, ``mask=`` and
``env_action=``, which are the steps that the changelog gives for going on with them.
"""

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
    return gr.from_gymnasium(Drawn(instance, actions, GRAPH), action=action, legal=False)


def shop(rng):
    graph = {"job": {"x": rng.random(3)}, "tool": {"x": rng.random((2, 2))}}
    return graph | {("job", "on", "tool"): {"edge_index": np.array([[0, 2], [1, 0]])}}


def heterogeneous():
    action = gr.SelectNode(node_type="job")
    return gr.from_gymnasium(Drawn(shop, spaces.Discrete(3)), spec=SHOP, action=action, legal=False)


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


class Strict(Drawn):
    """Gives ``mask`` in its ``info``, and asserts that each action ``is_legal``."""

    def __init__(self, draw, action_space, observation_space=None, *, mask=None, is_legal):
        super().__init__(draw, action_space, observation_space)
        self.info, self.is_legal = {"action_mask": mask}, is_legal

    def reset(self, *, seed=None, options=None):
        return super().reset(seed=seed)[0], self.info

    def step(self, action):
        assert self.is_legal(action), action
        return *super().step(action)[:4], self.info


def masked_type():
    env = Strict(shop, spaces.Discrete(3), mask=[1, 0, 1], is_legal=lambda job: job in (0, 2))
    return gr.from_gymnasium(env, spec=SHOP, action=gr.SelectNode(node_type="job"))


def small_space():
    actions = spaces.MultiDiscrete([3, 2])
    env = Strict(instance, actions, GRAPH, is_legal=actions.contains)
    return gr.from_gymnasium(env, action=(gr.SelectNode(), Categorical(2)))


def one_masked_part():
    actions = spaces.Dict(source=spaces.Discrete(4), target=spaces.Discrete(4))
    mask = {"target": [0, 1, 1, 1]}
    env = Strict(instance, actions, GRAPH, mask=mask, is_legal=lambda action: action["target"] > 0)
    later = gr.After("source", gr.SelectNode(), among="others")
    action = {"source": gr.SelectNode(), "target": later}
    return gr.from_gymnasium(env, action=action, legal=["target"])


def mask_of_the_nodes():
    env = Strict(instance, spaces.Discrete(5), GRAPH, mask=[0, 1, 1, 1], is_legal=lambda a: a > 0)
    action = gr.SelectNode(optional=True)
    return gr.from_gymnasium(env, action=action, mask=lambda _, info: [*info["action_mask"], 1])


def space_of_one_node():
    env = Strict(instance, spaces.Discrete(2, start=1), GRAPH, is_legal=lambda a: {*a} <= {1, 2})
    action = gr.PerNode(Categorical(2))
    return gr.from_gymnasium(env, action=action, env_action=lambda values, _: values + 1)


def mask_method():
    env = simple_adversary_v3.parallel_env(max_cycles=3)
    env.action_masks = lambda agent: [0, 1, 1, 0, agent == "agent_0"]
    return gr.from_pettingzoo(env, [(0, 1)], mask=lambda agent, *_: env.action_masks(agent))


RUNS_OF_VERSION_4 = [
    masked_type,
    small_space,
    one_masked_part,
    mask_of_the_nodes,
    space_of_one_node,
    mask_method,
]
