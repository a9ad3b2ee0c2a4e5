"""Self-play on tictactoe, and predators against fixed prey: python -m benchmarks.games GAME."""

from __future__ import annotations

import argparse
import time
from collections import Counter
from itertools import permutations
from typing import Any

import numpy as np
import pettingzoo
from mpe2 import simple_tag_v4

import graphrl as gr

GAMES = 2000


def tictactoe() -> gr.GraphEnv:
    return gr.from_pettingzoo(pettingzoo.make("aec", "classic/tictactoe_v3"), edges=[])


def self_play(seed: int) -> None:
    """Both players are one group, so one network plays itself."""
    algorithm = gr.DQN(eps_end=0.4, n_steps=1, gamma=0.95, minibatch_size=128, tau=0.05)
    encoder = {"hidden": 128, "depth": 2}
    run = gr.train(tictactoe, algorithm, frames=120_000, seed=seed, encoder=encoder, validations=0)
    print(f"Trained for {run.metrics['seconds'][-1][1]:.0f} s.")
    env, rng = tictactoe(), np.random.default_rng(seed)
    control, bare = gr.Controller(run.policy, env), env.inner_env()
    for side in bare.possible_agents:
        results = Counter(play_random_player(control, bare, side, rng) for _ in range(GAMES))
        print(f"As {side}: {results[1]} wins, {results[0]} draws, {results[-1]} losses.")


def play_random_player(
    control: gr.Controller, bare: Any, side: str, rng: np.random.Generator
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


def hunt(seed: int) -> None:
    """The prey first learns to flee from random predators, and is then fixed."""
    started, algorithm = time.monotonic(), gr.PPO(lr=2e-3, gamma=0.9)
    options: dict[str, Any] = {"seed": seed, "encoder": {"depth": 2}, "validations": 0}
    prey = gr.train(tag, algorithm, frames=40_000, fixed={"predators": "random"}, **options)
    run = gr.train(tag, algorithm, frames=100_000, fixed={"prey": prey}, **options)
    print(f"Trained for {time.monotonic() - started:.0f} s.")
    for name, opponent in (("trained", prey), ("random", "random")):
        for who, fixed in (("Trained", {}), ("Random", {"predators": "random"})):
            result = gr.evaluate(run.policy, tag, episodes=200, fixed={"prey": opponent} | fixed)
            mean, error = (
                own["predators/return"] for own in (result.means(), result.standard_errors())
            )
            print(f"{who} predators against {name} prey: {mean:.1f} ± {error:.1f} each.")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("game", choices=["tictactoe", "simple_tag"])
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    (self_play if arguments.game == "tictactoe" else hunt)(arguments.seed)
