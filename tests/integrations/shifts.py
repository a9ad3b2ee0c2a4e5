"""A PettingZoo env whose agents join, terminate and are truncated, with masks in their infos."""

import numpy as np
from gymnasium import spaces
from pettingzoo import ParallelEnv

import graphrl as gr


class Shifts(ParallelEnv):
    def __init__(self):
        self.possible_agents = [f"worker_{number}" for number in range(6)]
        self.seeds, self.taken = [], []

    def observation_space(self, agent):
        return spaces.Box(-np.inf, np.inf, (2,))

    def action_space(self, agent):
        return spaces.Discrete(5, start=1)

    def show(self, agents):
        seen = {agent: self.rng.normal(230, 20, 2).astype(np.float32) for agent in agents}
        return seen, {agent: {"action_mask": self.rng.permutation(5) > 1} for agent in agents}

    def reset(self, seed=None, options=None):
        self.seeds.append(seed)
        self.rng, self.steps = np.random.default_rng(seed), 0
        *self.waiting, first, second = self.rng.permutation(self.possible_agents).tolist()
        self.agents = [first, second]
        return self.show(self.agents)

    def step(self, actions):
        assert set(actions) == set(self.agents)
        self.taken.append(actions)
        self.steps += 1
        shown = self.agents + [self.waiting.pop() for _ in self.waiting[:1]]
        fate = {agent: self.rng.random() if agent in actions else 0.5 for agent in shown}
        ended = {agent: fate[agent] < 0.15 for agent in shown}
        cut = {agent: fate[agent] > 0.8 or self.steps == 8 for agent in shown}
        self.agents = [agent for agent in shown if not (ended[agent] or cut[agent])]
        seen, infos = self.show(shown)
        return seen, {agent: float(own) for agent, own in actions.items()}, ended, cut, infos


def adapted(bare=None):
    edges = [(f"worker_{a}", f"worker_{b}") for a in range(6) for b in range(a)]
    return gr.from_pettingzoo(bare or Shifts(), edges, undirected=True)
