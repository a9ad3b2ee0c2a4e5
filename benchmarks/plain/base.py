"""What the problems share, and how a policy is scored on one."""

import abc
from statistics import fmean
from typing import Any

import networkx as nx
import numpy as np
import torch
from torchrl.data import Binary

import graphrl as gr
from graphrl.envs.seeding import evaluation_seed

FLAG = Binary(1, dtype=torch.bool)
TEST_SEED = 1000


class Plain(gr.GraphEnv):
    """``horizon`` is its step limit, if it needs one."""

    horizon: int | None = None

    def __init__(self, spec: Any, **declared: Any) -> None:
        super().__init__(spec, max_steps=self.horizon, **declared)

    @abc.abstractmethod
    def rule(self) -> Any:
        """The action of a rule that a person writes in a few lines."""


def edges_of(graph: nx.Graph) -> np.ndarray:
    """Each edge, and then each edge backwards."""
    forwards = np.array(graph.edges, np.int64).T
    return np.hstack([forwards, forwards[::-1]])


def only(index: int, size: int) -> np.ndarray:
    return np.arange(size) == index


def best_among(allowed: np.ndarray, scores: np.ndarray) -> int:
    return int(np.where(allowed, scores, -np.inf).argmax())


def rule_return(problem: type[Plain], episodes: int) -> float:
    """On the episodes that ``gr.evaluate`` plays for ``TEST_SEED``."""
    env, returns = problem(), []
    for episode in range(episodes):
        env.set_seed(evaluation_seed(TEST_SEED, episode))
        env.new_episode()
        returns.append(0.0)
        for _ in range(problem.horizon or 10_000):
            env.observe()
            outcome = env.act(env.rule())
            by_agent = outcome.reward if isinstance(outcome.reward, dict) else {0: outcome.reward}
            returns[-1] += sum(by_agent.values())
            if outcome.terminated is True:
                break
    return fmean(returns)


def score(problem: type[Plain], policy: Any, episodes: int = 200) -> float:
    """0 is as good as random play, and 1 as the rule."""
    ours, random = (
        gr.evaluate(player, problem, episodes=episodes, seed=TEST_SEED, num_envs=50).mean_return
        for player in (policy, gr.RandomPolicy(problem()))
    )
    return (ours - random) / (rule_return(problem, episodes) - random)
