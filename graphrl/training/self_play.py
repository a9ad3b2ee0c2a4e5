"""Self-play: the seats of a game, a pool of earlier policies, and the results against them."""

from __future__ import annotations

import copy
from collections.abc import Iterator, Sequence

import numpy as np
import torch
from torch import nn
from torchrl.envs import EnvBase

from graphrl.agents.core import AgentGroup
from graphrl.agents.schema import EnvSchema
from graphrl.algorithms.imitation import Imitation
from graphrl.envs.base import RandomPolicy
from graphrl.errors import InputError
from graphrl.inference.fixed import FixedActor
from graphrl.inference.seats import Rivals
from graphrl.policy.policy import policies_in
from graphrl.policy.steps import PolicyLike
from graphrl.runs.checkpoint import Tensors, add_prefix, strip_prefix
from graphrl.runs.train_config import TrainConfig

_POOL_SIZE, _SNAPSHOTS, _MOST_SEATS = 8, 20, 8


def seats_of(env: EnvBase, groups: Sequence[AgentGroup]) -> list[str]:
    """Each of the ``groups`` that learn is a seat or, if there is only one, each of its slots."""
    if len(groups) == 1 and groups[0].name is not None and not groups[0].team:
        capacity = env.full_observation_spec[groups[0].key("id")].shape[-1]
        return [f"seat_{slot}" for slot in range(capacity)]
    return [str(group.name) for group in groups]


def fewest_envs(config: TrainConfig, seats: int) -> int:
    """Each process needs envs for each seat against the pool, and as many without the pool."""
    return 2 * seats * max(config.algorithm.episodes_per_instance, 1) * max(config.workers, 1)


class SelfPlay:
    """Keeps the pool, and plays one of its members in the rivals' seats.

    Args:
        actors: those of the ``groups``, which learn.

    Attributes:
        seats: their names.
    """

    def __init__(
        self,
        config: TrainConfig,
        env: EnvBase,
        groups: Sequence[AgentGroup],
        actors: Sequence[nn.Module],
    ) -> None:
        self._env_schema, self._groups = EnvSchema.of(env), groups
        self.seats = seats_of(env, groups)
        _require_game(config, self.seats, [group.name for group in self._env_schema.groups])
        self._envs_each = max(config.algorithm.episodes_per_instance, 1)
        self._learning = nn.ModuleList(actors)
        self._earlier = copy.deepcopy(self._learning)
        self._pool, self._stage = [self._snapshot()], 0

    def _snapshot(self) -> Tensors:
        return copy.deepcopy(self._learning.state_dict())

    def _rivals(
        self, policies: Sequence[PolicyLike], learners: Sequence[int], envs_each: int = 1
    ) -> list[FixedActor]:
        seats = [None] if len(self._groups) == 1 else range(len(self._groups))
        return [
            FixedActor(self._env_schema, group, policy, Rivals(tuple(learners), envs_each, seat))
            for group, policy, seat in zip(self._groups, policies, seats, strict=True)
        ]

    def rivals_in_training(self) -> list[FixedActor]:
        """In every second env, the policy plays itself, and learns from all seats."""
        learners = [place for seat in range(len(self.seats)) for place in (seat, -1)]
        return self._rivals(list(self._earlier), learners, self._envs_each)

    def random_rivals(self, seat: int) -> list[FixedActor]:
        return self._rivals([RandomPolicy(self._env_schema)] * len(self._groups), [seat])

    def earlier_rivals(self, seat: int, most: int) -> Iterator[list[FixedActor]]:
        """Members from all over the pool. They sample if they can, so that their games differ."""
        for place in np.unique(np.linspace(len(self._pool) - 1, 0, most).round().astype(int)):
            self._earlier.load_state_dict(self._pool[place])
            for network in policies_in(self._earlier):
                if network.samples is not None:
                    network.samples.fill_(True)
            yield self._rivals(list(self._earlier), [seat])

    def draw_rival(self) -> None:
        """For the next batch."""
        self._earlier.load_state_dict(self._pool[int(torch.randint(len(self._pool), ()))])

    def remember(self, progress: float) -> None:
        """At each twentieth of the run, the policy joins the pool, and may push another out."""
        if (stage := int(progress * _SNAPSHOTS)) != self._stage:
            if len(self._pool) == _POOL_SIZE:
                del self._pool[int(torch.randint(_POOL_SIZE, ()))]
            self._pool.append(self._snapshot())
            self._stage = stage

    def state(self) -> Tensors:
        pool = {
            name: weight
            for number, member in enumerate(self._pool)
            for name, weight in add_prefix(str(number), member).items()
        }
        return pool | {"stage": torch.tensor(self._stage)}

    def load_state(self, state: Tensors) -> None:
        members = (strip_prefix(str(number), state) for number in range(_POOL_SIZE))
        self._pool = [copy.deepcopy(member) for member in members if member]
        self._stage = int(state["stage"])


def standing(leads: np.ndarray) -> dict[str, float]:
    """The shares of the episodes in which a seat was ahead of the others, level, or behind."""
    signs = np.sign(leads.round(6))
    ends = {"wins": 1, "draws": 0, "losses": -1}
    return {name: float((signs == sign).mean()) for name, sign in ends.items() if len(signs)}


def _require_game(config: TrainConfig, seats: Sequence[str], groups: Sequence[str | None]) -> None:
    if not 2 <= len(seats) <= _MOST_SEATS:
        raise InputError(
            f"self_play needs from 2 to {_MOST_SEATS} seats, and this env has {len(seats)}. Each "
            "group that learns is a seat. In a single group with a reward for each agent, each "
            "slot is."
        )
    if config.num_envs < (needed := fewest_envs(config, len(seats))):
        raise InputError(
            f"For each seat to meet the pool and itself, self_play needs num_envs={needed} or more."
        )
    if any(name not in groups for name in config.fixed or ()):
        raise InputError("In self_play each seat learns, so a single agent cannot be fixed.")
    if isinstance(config.algorithm, Imitation):
        raise InputError(
            "Imitation does not learn from who wins, so it does not go with self_play."
        )
