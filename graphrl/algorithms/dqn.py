"""Double DQN, VDN and QMIX, with a value for each legal option.

TorchRL's losses read a table of all agents by all actions. For agents that each choose among a
few of a large graph's edges, that table would be nearly all padding.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, cast

import torch
from tensordict import NestedKey, TensorDictBase
from tensordict.nn import TensorDictModuleBase
from torch import Tensor, nn
from torch.nn.functional import smooth_l1_loss

from graphrl.agents.core import AgentGroup
from graphrl.agents.schema import SlotGroup
from graphrl.algorithms.base import Learner, metric_names
from graphrl.algorithms.off_policy import (
    STEPS,
    OffPolicy,
    OffPolicyLearner,
    largest_by_step,
    taken_value,
    weighted_mean,
)
from graphrl.envs.accounts import discount
from graphrl.policy.actor import join_actors
from graphrl.policy.networks import Networks
from graphrl.policy.policy import require_one_choice
from graphrl.policy.steps import FlatSteps
from graphrl.policy.values import GraphQ
from graphrl.settings import require_range


@dataclass(frozen=True, kw_only=True)
class QLearning(OffPolicy):
    """What the three share. :class:`DQN` explains the settings."""

    action_kinds = ("categorical", "selection")

    eps_init: float = 1.0
    eps_end: float = 0.05
    eps_fraction: float = 0.3

    def __post_init__(self) -> None:
        super().__post_init__()
        require_range(self, 0, 1, "eps_init", "eps_end")
        require_range(self, 1e-9, 1, "eps_fraction")

    def check_groups(self, groups: Sequence[AgentGroup]) -> None:
        for group in groups:
            require_one_choice(group, type(self).__name__)
        super().check_groups(groups)

    def make_actor(self, networks: Networks, group: AgentGroup) -> TensorDictModuleBase:
        return networks.q(group, share="policy").policy()


@dataclass(frozen=True, kw_only=True)
class DQN(QLearning):
    """Double DQN with n-step returns, for one discrete choice per agent.

    The agents of a group share their weights and learn from their own rewards. The arguments up
    to ``shared_groups`` are those of :class:`Algorithm`.

    Args:
        minibatch_size: env steps per gradient step.
        updates: gradient steps per batch.
        buffer_size: env steps kept for replay.
        warmup_frames: env steps collected before the first update.
        n_steps: the most rewards in one target. A target stays within its batch.
        tau: how far the target network moves at each gradient step.
        prioritized: replay steps with a large TD error more often.
        eps_init: the chance of a random legal action at first.
        eps_end: that chance after annealing.
        eps_fraction: the share of the run over which it anneals.

    Examples:
        >>> from graphrl.tasks import MaxCut
        >>> dqn = gr.DQN(frames_per_batch=32, warmup_frames=0, updates=1)
        >>> "train/loss" in gr.train(MaxCut, dqn, frames=64, validations=0).metrics
        True
    """

    name = "dqn"
    takes_turns = True

    def make_learner(self, networks: Networks, actors: list[TensorDictModuleBase]) -> Learner:
        return DQNLearner(self, networks, actors)


@dataclass(frozen=True, kw_only=True)
class TeamQLearning(QLearning):
    def check_groups(self, groups: Sequence[AgentGroup]) -> None:
        names = [group.name for group in groups if isinstance(group, SlotGroup)]
        if len(names) != 1 or len(groups) != 1:
            raise ValueError(
                f"{type(self).__name__} mixes one group of agents, and this env has "
                f"{names or 'a single agent'}. Use DQN, or make all groups but one fixed."
            )
        super().check_groups(groups)


@dataclass(frozen=True, kw_only=True)
class VDN(TeamQLearning):
    """Team Q-learning for one group: the team's value is the sum of its agents'.

    The team earns the root reward, or else the sum of its agents' rewards. An agent that
    is truncated leaves the team, as one that terminates does. A step without agents has a learned
    value. The arguments are those of :class:`DQN`.

    Examples:
        >>> from graphrl.tasks import Routing
        >>> vdn = gr.VDN(frames_per_batch=8, warmup_frames=0, updates=1)
        >>> run = gr.train(Routing, vdn, frames=16, num_envs=2, validations=0)
    """

    name = "vdn"

    def make_learner(self, networks: Networks, actors: list[TensorDictModuleBase]) -> Learner:
        return TeamLearner(self, networks, actors, networks.sum_mixer(networks.groups[0]))


@dataclass(frozen=True, kw_only=True)
class QMIX(TeamQLearning):
    """As :class:`VDN`, with a learned monotonic mixer that takes any number of agents.

    Examples:
        >>> from graphrl.tasks import Routing
        >>> qmix = gr.QMIX(frames_per_batch=8, warmup_frames=0, updates=1)
        >>> run = gr.train(Routing, qmix, frames=16, num_envs=2, validations=0)
    """

    name = "qmix"

    def make_learner(self, networks: Networks, actors: list[TensorDictModuleBase]) -> Learner:
        return TeamLearner(self, networks, actors, networks.mixer(networks.groups[0]))


class QLearner(OffPolicyLearner):
    """Explores epsilon-greedily, and keeps a target of each group's action values."""

    algorithm: QLearning

    def __init__(
        self, algorithm: QLearning, networks: Networks, actors: list[TensorDictModuleBase]
    ) -> None:
        super().__init__(algorithm, networks, actors)
        self.qs: list[GraphQ] = [actor.q for actor in actors]
        self.targets = cast(list[GraphQ], self.target_of(nn.ModuleList(self.qs)))
        self._exploring = [q.policy(algorithm.eps_init) for q in self.qs]
        self.explorer = join_actors(self._exploring)
        self.metric_names = metric_names(self.groups, "loss")

    def update(self, batch: TensorDictBase, progress: float) -> None:
        algorithm = self.algorithm
        left = max(1 - progress / algorithm.eps_fraction, 0)
        epsilon = algorithm.eps_end + (algorithm.eps_init - algorithm.eps_end) * left
        for actor in self._exploring:
            actor.epsilon.fill_(epsilon)
        super().update(batch, progress)
        self.report(epsilon=epsilon)


class DQNLearner(QLearner):
    # In a group that was seen to wait, waiting is an action with a value of its own. In the
    # others, an agent that does not act is truncated, and is worth its best action.
    _taking_turns: frozenset[str | None] = frozenset()

    def loss(self, number: int, flat: FlatSteps, following: FlatSteps) -> tuple[Tensor, Tensor]:
        group, q, target_q = self.groups[number], self.qs[number], self.targets[number]
        turns = group.name in self._taking_turns
        agents, options, values = q.values(flat, turns=turns)
        value = taken_value(agents, options, values, flat.steps)
        with torch.no_grad():
            next_agents, next_options, next_values = q.values(following, turns=turns)
            best = next_options.taken(next_options.best(next_values))
            _, _, target_values = target_q.values(following, turns=turns)
            next_value = next_options.choices.sum(target_values * best)
            target = self.td_target(agents, flat.steps, next_agents.in_slots(next_value))

        counted = agents.acts | turns
        distance = smooth_l1_loss(value, target, reduction="none")
        loss = weighted_mean(distance, counted, agents.graph, flat.steps)
        self.report(group, loss=loss)
        return loss, largest_by_step(value - target, counted, agents)

    def counted(self, group: AgentGroup, steps: TensorDictBase) -> Tensor:
        if group.name in self._taking_turns:
            return group.is_present(steps)
        return super().counted(group, steps)

    def update(self, batch: TensorDictBase, progress: float) -> None:
        self._taking_turns |= {group.name for group in self.groups if group.waits(batch).any()}
        super().update(batch, progress)

    def extra_state(self) -> tuple[dict[str, Any], dict[str, Tensor]]:
        values, tensors = super().extra_state()
        return values | {"turns": sorted(map(str, self._taking_turns))}, tensors

    def load_extra_state(self, values: dict[str, Any], tensors: dict[str, Tensor]) -> None:
        super().load_extra_state(values, tensors)
        self._taking_turns = frozenset(values["turns"])


class TeamLearner(QLearner):
    """Learns from the team's reward. ``mixer`` makes the team's value of those of its agents."""

    def __init__(
        self,
        algorithm: TeamQLearning,
        networks: Networks,
        actors: list[TensorDictModuleBase],
        mixer: nn.Module,
    ) -> None:
        super().__init__(algorithm, networks, actors)
        self.mixer, self.target_mixer = mixer, self.target_of(mixer)

    def loss(self, number: int, flat: FlatSteps, following: FlatSteps) -> tuple[Tensor, Tensor]:
        steps = flat.steps
        agents, options, values = self.qs[0].values(flat)
        value = self.mixer(flat, agents, taken_value(agents, options, values, steps))
        with torch.no_grad():
            next_agents, next_options, next_values = self.targets[0].values(following)
            best = next_options.choices.max(next_values)
            next_value = self.target_mixer(following, next_agents, best)
            weight = discount(self.algorithm.gamma, steps[STEPS]) * ~steps["next", "terminated"]
            target = steps["next", "reward"].reshape(-1) + weight.reshape(-1) * next_value

        distance = smooth_l1_loss(value, target.to(value.dtype), reduction="none")
        weights = steps.get("priority_weight", torch.ones_like(distance)).to(distance)
        loss = (distance * weights).sum() / weights.sum()
        self.report(self.groups[0], loss=loss)
        return loss, (value - target).detach().abs().float()

    def reward_key(self, group: AgentGroup) -> NestedKey:
        return "reward"

    def transitions(self, batch: TensorDictBase) -> TensorDictBase:
        (group,), following = self.groups, batch["next"]
        rewards = following.get(group.key("reward"), None)
        # Beside a fixed group, the root's reward may count that group's too.
        if rewards is not None and ("reward" not in following or len(self.env_schema.groups) > 1):
            reward = rewards.sum(-2)
            if group.team:
                reward = reward / group.acts(batch).sum(-1, keepdim=True).clamp(min=1)
            batch = batch.copy().set(("next", "reward"), reward)
        return super().transitions(batch)
