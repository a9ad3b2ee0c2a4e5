"""Stable-Baselines3's PPO on the flat form of a problem, with no code of ours in its way."""

import time
from collections.abc import Callable
from statistics import fmean
from typing import Any

import numpy as np
from gymnasium.spaces import Box
from sb3_contrib import MaskablePPO
from stable_baselines3 import PPO
from stable_baselines3.common.vec_env import VecEnv, VecNormalize

from benchmarks.plain.base import TEST_SEED
from benchmarks.plain.flat import Team
from graphrl.envs.seeding import evaluation_seed

COPIES, STEPS_PER_BATCH = 8, 2048  # the batch is Stable-Baselines3's default


class Agents(VecEnv):
    """Each agent of each copy counts as an env, so that they share a policy."""

    def __init__(self, make_team: Callable[[], Team], seed: int) -> None:
        self.teams = [make_team() for _ in range(COPIES)]
        first = [team.reset(COPIES * seed + copy) for copy, team in enumerate(self.teams)]
        agents, width = first[0].shape
        super().__init__(COPIES * agents, Box(-np.inf, np.inf, (width,)), self.teams[0].space)

    def reset(self) -> np.ndarray:
        return np.vstack([team.reset(None) for team in self.teams])

    def step_async(self, actions: np.ndarray) -> None:
        self.actions = np.split(actions, COPIES)

    def step_wait(self) -> tuple[np.ndarray, np.ndarray, np.ndarray, list[dict[str, Any]]]:
        observations, rewards, ends, infos = [], [], [], []
        for team, actions in zip(self.teams, self.actions, strict=True):
            seen, reward, terminated, truncated = team.step(actions)
            is_cut_off, has_ended = truncated and not terminated, terminated or truncated
            end = {"TimeLimit.truncated": is_cut_off}
            infos += [end | {"terminal_observation": row} if has_ended else {} for row in seen]
            observations.append(team.reset(None) if has_ended else seen)
            rewards.append(reward)
            ends += [has_ended] * len(seen)
        return np.vstack(observations), np.concatenate(rewards), np.array(ends), infos

    def env_method(self, method_name: str, *args: Any, **kwargs: Any) -> list[np.ndarray]:
        assert method_name == "action_masks"
        return [row for team in self.teams for row in team.masks()]

    def get_attr(self, attr_name: str, indices: Any = None) -> list[None]:
        return [None] * COPIES

    def set_attr(self, attr_name: str, value: Any, indices: Any = None) -> None:
        raise NotImplementedError

    def env_is_wrapped(self, wrapper_class: type, indices: Any = None) -> list[bool]:
        return [False] * self.num_envs

    def close(self) -> None:
        pass


def mean_return(team: Team, choose: Callable[[np.ndarray], Any], episodes: int) -> float:
    """On the episodes that ``gr.evaluate`` plays for ``TEST_SEED``."""
    returns = []
    for episode in range(episodes):
        seen, total, ends = team.reset(evaluation_seed(TEST_SEED, episode)), 0.0, []
        while not any(ends):
            seen, rewards, *ends = team.step(choose(seen))
            total += rewards.sum()
        returns.append(total)
    return fmean(returns)


def trained_return(
    make_team: Callable[[], Team], seed: int, seconds: float, episodes: int
) -> float:
    """The better of greedy and sampled play, with scaled observations and rewards."""
    agents, team = Agents(make_team, seed), make_team()
    env, is_masked = VecNormalize(agents), agents.teams[0].masks() is not None
    algorithm, steps = MaskablePPO if is_masked else PPO, STEPS_PER_BATCH // env.num_envs
    model = algorithm("MlpPolicy", env, n_steps=steps, seed=seed, device="cpu")
    deadline = time.monotonic() + seconds
    model.learn(10**9, callback=lambda *_: time.monotonic() < deadline)

    def play(greedy: bool) -> float:
        def choose(seen: np.ndarray) -> np.ndarray:
            masks = {"action_masks": team.masks()} if is_masked else {}
            return model.predict(env.normalize_obs(seen), deterministic=greedy, **masks)[0]

        return mean_return(team, choose, episodes)

    return max(play(greedy=True), play(greedy=False))
