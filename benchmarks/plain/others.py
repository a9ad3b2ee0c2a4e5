"""Envs of other libraries, as they come. Two need ``pip install lbforaging rware``."""

from itertools import permutations

import gymnasium
from mpe2 import simple_spread_v4

import graphrl as gr


def foraging() -> gr.GraphEnv:
    env = gymnasium.make("lbforaging:Foraging-8x8-2p-2f-v3", disable_env_checker=True)
    return gr.from_gymnasium(env, edges="all")


def warehouse() -> gr.GraphEnv:
    env = gymnasium.make("rware:rware-tiny-4ag-easy-v2", disable_env_checker=True)
    return gr.from_gymnasium(env, edges="all")


def spread() -> gr.GraphEnv:
    env = simple_spread_v4.parallel_env()
    return gr.from_pettingzoo(env, list(permutations(env.possible_agents, 2)))


def cart_pole() -> gr.GraphEnv:
    return gr.from_gymnasium(gymnasium.make("CartPole-v1"))


def pendulum() -> gr.GraphEnv:
    return gr.from_gymnasium(gymnasium.make("Pendulum-v1"))


ENVS = {
    "Foraging": foraging,
    "Spread": spread,
    "CartPole": cart_pole,
    "Pendulum": pendulum,
    "Warehouse": warehouse,
}
