"""Envs of other libraries, as they come. Foraging needs ``pip install lbforaging``."""

from itertools import permutations
from typing import Any

import gymnasium
from mpe2 import simple_spread_v4
from pettingzoo import ParallelEnv

import graphrl as gr


class Numbered(ParallelEnv):
    """A Gymnasium env with a tuple of agents."""

    def __init__(self, env: gymnasium.Env) -> None:
        self.env, self.possible_agents = env, list(range(len(env.action_space)))

    def observation_space(self, agent: int) -> gymnasium.Space:
        return self.env.observation_space[agent]

    def action_space(self, agent: int) -> gymnasium.Space:
        return self.env.action_space[agent]

    def reset(self, seed: int | None = None, options: Any = None) -> tuple[dict, dict]:
        self.agents = list(self.possible_agents)
        return dict(enumerate(self.env.reset(seed=seed)[0])), {}

    def step(self, actions: dict) -> tuple[dict, ...]:
        seen, rewards, terminated, truncated, _ = self.env.step([actions[a] for a in self.agents])
        ends = [dict.fromkeys(self.agents, flag) for flag in (terminated, truncated)]
        self.agents = [] if terminated or truncated else self.agents
        return dict(enumerate(seen)), dict(enumerate(rewards)), *ends, {}


def _all_joined(env: ParallelEnv) -> gr.GraphEnv:
    return gr.from_pettingzoo(env, list(permutations(env.possible_agents, 2)))


def foraging() -> gr.GraphEnv:
    name = "lbforaging:Foraging-8x8-2p-2f-v3"
    return _all_joined(Numbered(gymnasium.make(name, disable_env_checker=True)))


def spread() -> gr.GraphEnv:
    return _all_joined(simple_spread_v4.parallel_env())


def cart_pole() -> gr.GraphEnv:
    return gr.from_gymnasium(gymnasium.make("CartPole-v1"))


def pendulum() -> gr.GraphEnv:
    return gr.from_gymnasium(gymnasium.make("Pendulum-v1"))


ENVS = {"Foraging": foraging, "Spread": spread, "CartPole": cart_pole, "Pendulum": pendulum}
