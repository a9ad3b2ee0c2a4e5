"""Self-play on tictactoe, and predators against fixed prey."""

from __future__ import annotations

from collections import Counter
from itertools import permutations

import numpy as np
import pettingzoo
from mpe2 import simple_tag_v4
from pettingzoo import AECEnv

import graphrl as gr
from benchmarks.graphs import BARE
from benchmarks.results.experiment import SEED, Experiment, Table, Trial

GAMES = 1000


def tictactoe() -> gr.GraphEnv:
    return gr.from_pettingzoo(pettingzoo.make("aec", "classic/tictactoe_v3"), edges=[])


def self_play(trial: Trial) -> Table:
    """Both players are one group, so one network plays itself."""
    algorithm = gr.DQN(eps_end=0.4, n_steps=1, gamma=0.95, minibatch_size=128, tau=0.05)
    options = {"seed": trial.seed, "encoder": BARE | {"hidden": 128, "depth": 2}}
    run = gr.train(tictactoe, algorithm, frames=120_000, validations=0, **options)
    trial.note_time("DQN", run)
    env, rng = tictactoe(), np.random.default_rng(SEED)
    control, bare = gr.Controller(run.policy, env), env.inner_env()
    table = {}
    for name, side in zip(("moving first", "moving second"), bare.possible_agents, strict=True):
        results = Counter(play_random_player(control, bare, side, rng) for _ in range(GAMES))
        endings = {"wins, %": 1, "draws, %": 0, "losses, %": -1}
        table[name] = {title: 100 * results[reward] / GAMES for title, reward in endings.items()}
    return table


def play_random_player(
    control: gr.Controller, bare: AECEnv, side: str, rng: np.random.Generator
) -> int:
    """The reward of ``side`` in one game, in PettingZoo's own loop."""
    bare.reset()
    control.reset()
    earned = 0
    for agent in bare.agent_iter():
        observation, reward, terminated, truncated, info = bare.last()
        earned += reward if agent == side else 0
        if terminated or truncated:
            bare.step(None)
        elif agent == side:
            bare.step(control(observation, info))
        else:
            bare.step(rng.choice(np.flatnonzero(observation["action_mask"])))
    return earned


def tag() -> gr.GraphEnv:
    bare = simple_tag_v4.parallel_env()
    predators, prey = bare.possible_agents[:3], bare.possible_agents[3:]
    edges = list(permutations(predators, 2)) + [(prey[0], predator) for predator in predators]
    return gr.from_pettingzoo(bare, edges, groups={"predators": predators, "prey": prey})


def hunt(trial: Trial) -> Table:
    """The prey first learns to flee from random predators, and is then fixed."""
    algorithm = gr.PPO(lr=2e-3, gamma=0.9, lmbda=0.95, epochs=4, minibatch_size=256)
    options = {"seed": trial.seed, "encoder": BARE | {"depth": 2}, "validations": 0}
    prey = gr.train(tag, algorithm, frames=40_000, fixed={"predators": "random"}, **options)
    run = gr.train(tag, algorithm, frames=100_000, fixed={"prey": prey}, **options)
    trial.note_time("the prey", prey)
    trial.note_time("the predators", run)

    def earned(**fixed: object) -> float:
        result = gr.evaluate(run.policy, tag, episodes=200, seed=SEED, fixed=fixed)
        return result.means()["predators/return"]

    preys = {"trained prey": prey, "random prey": "random"}
    return {
        "trained predators": {name: earned(prey=prey) for name, prey in preys.items()},
        "random predators": {
            name: earned(prey=prey, predators="random") for name, prey in preys.items()
        },
    }


EXPERIMENTS = {"tictactoe": Experiment(self_play), "simple_tag": Experiment(hunt)}
