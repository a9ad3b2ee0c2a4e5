"""Small Gymnasium and PettingZoo envs that show what they are given and note what they get."""

import gymnasium as gym
import networkx as nx
import numpy as np
import torch
from gymnasium import spaces
from pettingzoo import ParallelEnv
from torch_geometric.data import Data, HeteroData

import graphrl as gr
from tests.support import PLAIN

GRAPH = spaces.Graph(spaces.Box(0, 9, (1,)), spaces.Discrete(1))
LINK = ("job", "on", "tool")
SHOP = gr.HeteroGraphSpec({"tool": {"x": 1}, "job": {"x": 1}}, {LINK: {}})


class Still(gym.Env):
    """Always observes the same, and asserts that each action is in its space."""

    def __init__(self, seen, action_space, observation_space=None, info=None):
        self.seen, self.info, self.taken, self.seeds = seen, info or {}, [], []
        self.action_space, self.observation_space = action_space, observation_space

    def reset(self, *, seed=None, options=None):
        self.seeds.append(seed)
        return self.seen, self.info

    def step(self, action):
        assert self.action_space is None or action in self.action_space, action
        self.taken.append(action)
        return self.seen, 0.0, False, False, self.info


def path_of(kind, nodes):
    """An observation of a path whose ``x`` counts the nodes, its space and the spec to pass."""
    x = torch.arange(nodes, dtype=torch.float32)[:, None]
    edges = torch.stack([torch.arange(nodes - 1), torch.arange(1, nodes)])
    if kind == "none":
        return np.zeros(2, np.float32), spaces.Box(0, 1, (2,)), None
    if kind == "space":
        return (
            spaces.GraphInstance(x.numpy(), np.zeros(nodes - 1, int), edges.T.numpy()),
            GRAPH,
            None,
        )
    if kind == "dict":
        return {"x": x, "edge_index": edges}, None, PLAIN
    if kind == "pyg":
        return Data(x=x, edge_index=edges), None, PLAIN
    if kind == "heterogeneous":
        stores = {"job": {"x": x}, "tool": {"x": x}, LINK: {"edge_index": edges}}
        return HeteroData(stores), None, SHOP
    return labelled(range(nodes) if kind == "networkx" else "zyxwvu"[:nodes]), None, PLAIN


def labelled(labels):
    graph = nx.path_graph(labels)
    nx.set_node_attributes(graph, {label: place for place, label in enumerate(labels)}, "x")
    return graph


def select_node(kind):
    return gr.SelectNode(node_type="job" if kind == "heterogeneous" else None)


class Team(ParallelEnv):
    """Each agent observes its place in ``possible_agents``."""

    def __init__(self, names="abc", actions=None):
        self.possible_agents, self.actions = list(names), actions or spaces.Discrete(3)
        self.taken, self.seeds, self.info = [], [], {}

    def observation_space(self, agent):
        return spaces.Box(0, 9, (1,))

    def action_space(self, agent):
        return self.actions

    def see(self):
        return {agent: np.float32([place]) for place, agent in enumerate(self.possible_agents)}

    def each(self, value):
        return dict.fromkeys(self.possible_agents, value)

    def reset(self, seed=None, options=None):
        self.seeds.append(seed)
        self.agents = self.possible_agents[::-1]
        return self.see(), self.each(self.info)

    def step(self, actions):
        assert all(action in self.actions for action in actions.values())
        self.taken += actions.values()
        return self.see(), self.each(0.0), self.each(False), self.each(False), self.each(self.info)


def distinct(actions):
    """The actions as a set of ints, or of flat tuples of ints."""

    def flat(action):
        if isinstance(action, dict | tuple):
            parts = action.values() if isinstance(action, dict) else action
            return [number for part in parts for number in flat(part)]
        return np.ravel(action).tolist()

    return {numbers[0] if len(numbers) == 1 else tuple(numbers) for numbers in map(flat, actions)}


def on_path(kind, nodes, action_space, action):
    seen, space, spec = path_of(kind, nodes)
    inner = Still(seen, action_space, space)
    return gr.from_gymnasium(inner, spec=spec, action=action), inner
