"""Play episodes of one instance, and keep the best."""

from __future__ import annotations

import math
import time
from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass, field
from typing import Any

import torch
from tensordict import TensorDictBase
from torchrl.envs import EnvBase

from graphrl.envs.hooks import Problem, has_solutions
from graphrl.envs.instances import actions_taken, give
from graphrl.envs.vectorize import bare_envs
from graphrl.inference.episode_stats import EpisodeStats, extras_of
from graphrl.inference.play import in_keys_of, play, with_init
from graphrl.policy.steps import PolicyLike
from graphrl.specs.fields import as_array

_TRIAL_STEPS = 10


@dataclass
class BestEpisode:
    """What :func:`solve` returns.

    Attributes:
        actions: the action of each step, in the form in which ``GraphEnv.act`` gets it. A
            selection is a row of the graph that the instance showed on that step.
        episode_return: the sum of all rewards. A team's reward counts once.
        extras: each extra on the last step: a float, a text or an array.
        solution: for a :class:`Problem`, its solution.
        objective: for a :class:`Problem`, what ``check_solution`` found.
        instance: what the episode started from. That is the caller's instance, or a
            ``Problem.partial_instance``, and then the actions and the return are of the rest.
        seconds: the time that the search took.

    Examples:
        >>> import networkx as nx
        >>> from graphrl.tasks import VertexCover
        >>> found = gr.solve(VertexCover.baseline, VertexCover, nx.star_graph(4))
        >>> found.actions, found.episode_return, found.solution, found.objective
        ([0], 4.0, [0], 1)
        >>> found.baseline
        1
    """

    actions: list[Any]
    episode_return: float
    extras: dict[str, Any]
    solution: Any = None
    objective: float | None = None
    instance: object = field(default=None, repr=False, compare=False)
    seconds: float = field(default=0.0, repr=False, compare=False)

    def __post_init__(self) -> None:
        # The figure, or until it is read the function that computes it.
        self._baseline: Callable[[], float | None] | float | None = None

    @property
    def baseline(self) -> float | None:
        """The objective of ``Problem.baseline_solution``, or None if the env has none.

        It is computed when it is first read, as the baseline may take longer than the policy.
        """
        if callable(self._baseline):
            self._baseline = self._baseline()
        return self._baseline

    def __getstate__(self) -> dict[str, object]:
        # The env may be a lambda, which pickle refuses, so a copy holds the figure itself.
        return vars(self) | {"_baseline": self.baseline}


class Search:
    """Plays rounds of episodes.

    Attributes:
        best: the best episode so far, once one has ended.
        seconds_a_step: the mean of the latest round.
        deadline: the ``time.monotonic`` at which episodes under way are dropped.
        accepts_ties: whether a tie goes to the later episode, so as to cross a plateau.
    """

    best: BestEpisode
    seconds_a_step: float

    def __init__(self, policy: PolicyLike, max_steps: int | None) -> None:
        self._policy, self._max_steps = policy, max_steps
        self._lowest: Any = None  # whatever Problem.episode_cost returns
        self.deadline, self.accepts_ties = math.inf, False

    @property
    def seconds_left(self) -> float:
        return self.deadline - time.monotonic()

    def play(
        self,
        vector: EnvBase,
        instance: Callable[[], object],
        episodes: int,
        seed: int,
        greedy: bool,
        expected_steps: int = 0,
    ) -> None:
        """Share out the episodes among the envs of ``vector``. Each starts from ``instance()``.

        It gives up after a few steps if their pace shows that ``expected_steps`` take too long.
        """
        # For each episode of the batch, its bare env and its index there.
        places = [(env, index) for env in bare_envs(vector) for index in range(env.numel())]
        each, spare = divmod(episodes, len(places))
        shares = torch.full((len(places),), each, dtype=torch.int64)
        shares[:spare] += 1
        played = with_init(vector, in_keys_of(self._policy))
        played.set_seed(seed)
        stats, started_from = EpisodeStats(played), {}

        def pick(place: int) -> object:
            started_from[place] = instance()
            return started_from[place]

        give(vector, pick, keep_actions=True)
        start, started = played.reset(), time.monotonic()
        with closing(play(played, self._policy, shares, greedy=greedy, start=start)) as steps:
            for taken, (step, counted) in enumerate(steps, 1):
                stats.add(step, counted)
                self._require_end(stats.lengths[counted])
                ended = (step["next", "done"].reshape(-1).cpu() & counted).nonzero()[:, 0].tolist()
                for number, episode_return in zip(ended, stats.take().returns, strict=True):
                    env, index = places[number]
                    if self._is_best(env, index, episode_return):
                        extras = _extras(played, step["next"], number)
                        self.best = BestEpisode(actions_taken(env, index), episode_return, extras)
                        self.best.instance = started_from[number]
                        if has_solutions(env):
                            self.best.solution = env.current_solution(index)
                self.seconds_a_step = (time.monotonic() - started) / taken
                if self._is_out_of_time(taken, expected_steps):
                    return

    def _is_out_of_time(self, taken: int, expected_steps: int) -> bool:
        """The pace is judged once, after the trial steps. Otherwise only the deadline counts."""
        if taken == _TRIAL_STEPS and taken < expected_steps:
            return self.seconds_left <= (expected_steps - taken) * self.seconds_a_step
        return self.seconds_left <= 0

    def _require_end(self, lengths: torch.Tensor) -> None:
        if self._max_steps is not None and (lengths >= self._max_steps).any():
            raise RuntimeError(
                f"An episode had not ended after {self._max_steps:,} steps. A greedy policy may "
                "loop for ever, so give the env a step limit. For longer episodes, raise max_steps."
            )

    def _is_best(self, env: EnvBase, index: int, episode_return: float) -> bool:
        cost = -episode_return
        if isinstance(env, Problem):
            cost = env.episode_cost(index, episode_return)
            if cost is None:
                raise TypeError(f"{type(env).__name__}.episode_cost returned None.")
        is_tie = self.accepts_ties and cost == self._lowest
        if self._lowest is None or cost < self._lowest or is_tie:
            self._lowest = cost
            return True
        return False


def _extras(env: EnvBase, following: TensorDictBase, number: int) -> dict[str, Any]:
    extras = {}
    for name in extras_of(env):
        value = following[name][number]
        if isinstance(value, torch.Tensor):
            value = float(value) if value.shape in ((), (1,)) else as_array(value).copy()
        extras[name] = value
    return extras
