"""Soft actor-critic, for continuous actions and for one discrete choice."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, cast

import torch
from tensordict.nn import TensorDictModuleBase
from torch import Tensor, nn
from torch.nn.functional import smooth_l1_loss

from graphrl.agents.core import AgentGroup, AgentRows
from graphrl.algorithms.base import Learner, metric_names
from graphrl.algorithms.off_policy import (
    OffPolicy,
    OffPolicyLearner,
    largest_by_step,
    taken_value,
    weighted_mean,
)
from graphrl.policy.actor import distribution_of
from graphrl.policy.choosing import AgentDistribution
from graphrl.policy.distributions import Choices
from graphrl.policy.networks import Networks
from graphrl.policy.policy import require_one_choice
from graphrl.policy.steps import FlatSteps
from graphrl.policy.values import GraphContinuousQ, GraphQ
from graphrl.settings import as_names, require_range


@dataclass(frozen=True, kw_only=True)
class SAC(OffPolicy):
    """Soft actor-critic, for an action of continuous tensors or of one discrete choice.

    Each agent has its own soft value. The arguments up to ``prioritized`` are those of
    :class:`DQN`.

    Args:
        alpha_init: the first weight of the entropy, which is then tuned.
        target_entropy_weight: for a discrete action, the entropy to aim at, as a share of that
            of a uniform choice among the legal options. A continuous one aims at -1 per value.
        critic_only: the names of fields that the actor never sees.

    Examples:
        >>> from graphrl.tasks import Swarm
        >>> sac = gr.SAC(frames_per_batch=8, warmup_frames=0, updates=1)
        >>> run = gr.train(Swarm, sac, frames=8, num_envs=2, validations=0)
    """

    name = "sac"
    action_kinds = ("categorical", "continuous", "selection")

    n_steps: int = 1
    alpha_init: float = 0.1
    target_entropy_weight: float = 0.3
    critic_only: Sequence[str] = ()

    def __post_init__(self) -> None:
        super().__post_init__()
        object.__setattr__(self, "critic_only", as_names(self.critic_only, "critic_only"))
        require_range(self, 1e-9, math.inf, "alpha_init")
        require_range(self, 0, 1, "target_entropy_weight")

    def check_groups(self, groups: Sequence[AgentGroup]) -> None:
        for group in groups:
            if not _is_continuous(group):
                require_one_choice(group, "SAC takes continuous tensors, or else")
        super().check_groups(groups)

    def make_actor(self, networks: Networks, group: AgentGroup) -> TensorDictModuleBase:
        """An actor that does not read the ``critic_only`` fields."""
        return networks.actor(group, critic_only=self.critic_only)

    def make_learner(self, networks: Networks, actors: list[TensorDictModuleBase]) -> Learner:
        return SACLearner(self, networks, actors)


def _is_continuous(group: AgentGroup) -> bool:
    return all(part.kind == "continuous" for part in group.parts)


class Estimates(NamedTuple):
    """What the losses need of some steps, with a row for each agent.

    Attributes:
        soft_value: the lower of the twins' values of the policy's action, plus ``alpha * entropy``.
        wanted_entropy: the entropy that ``alpha`` is tuned towards.
        taken: ``[twins, agents]``, the values of the stored action; None if there is none.
    """

    agents: AgentRows
    soft_value: Tensor
    entropy: Tensor
    wanted_entropy: Tensor | float
    taken: Tensor | None


class SACLearner(OffPolicyLearner):
    algorithm: SAC

    def __init__(
        self, algorithm: SAC, networks: Networks, actors: list[TensorDictModuleBase]
    ) -> None:
        super().__init__(algorithm, networks, actors)
        self.actors = actors
        self.critics: Any = nn.ModuleList()
        for group in self.groups:
            make = networks.continuous_q if _is_continuous(group) else networks.q
            self.critics.append(nn.ModuleList([make(group), make(group)]))
        self.targets: Any = self.target_of(self.critics)
        log_alpha = math.log(algorithm.alpha_init)
        self.log_alphas = nn.ParameterList(torch.tensor(log_alpha) for _ in self.groups)
        reported = ("loss_actor", "loss_qvalue", "alpha", "entropy")
        self.metric_names = metric_names(self.groups, *reported)

    def loss(self, number: int, flat: FlatSteps, following: FlatSteps) -> tuple[Tensor, Tensor]:
        group, log_alpha = self.groups[number], self.log_alphas[number]
        alpha, is_continuous = log_alpha.detach().exp(), _is_continuous(group)
        estimate = self._estimate_continuous if is_continuous else self._estimate_discrete
        with torch.no_grad():
            later = estimate(number, self.targets[number], following, alpha)
        now = estimate(number, self.critics[number], flat, alpha)
        agents, taken = now.agents, now.taken
        assert taken is not None
        target = self.td_target(agents, flat.steps, later.agents.in_slots(later.soft_value))

        def mean(losses: Tensor) -> Tensor:
            return weighted_mean(losses, agents.acts, agents.graph, flat.steps)

        value_loss = mean(smooth_l1_loss(taken, target.expand_as(taken), reduction="none").sum(0))
        actor_loss = mean(-now.soft_value)
        alpha_loss = mean(log_alpha * (now.entropy - now.wanted_entropy))

        entropy = now.entropy.sum() / agents.acts.sum()
        self.report(
            group, loss_actor=actor_loss, loss_qvalue=value_loss, alpha=alpha, entropy=entropy
        )
        errors = largest_by_step((taken - target).abs().amax(0), agents.acts, agents)
        return actor_loss + value_loss + alpha_loss, errors

    def _estimate_continuous(
        self, number: int, twins: Sequence[GraphContinuousQ], flat: FlatSteps, alpha: Tensor
    ) -> Estimates:
        group, agents = self.groups[number], flat.agents(twins[0].trunk)
        drawn, log_prob = distribution_of(self.actors[number], flat, group).rsample_and_log_prob()
        size = sum(part.spec.shape.numel() for part in group.parts)
        hidden = [(twin, twin.embed(flat)) for twin in twins]
        values = [twin.values(rows, drawn.values(), frozen=True) for twin, rows in hidden]
        soft_value = torch.stack(values).amin(0) - alpha * log_prob

        taken = None
        if agents.group.key("action") in flat.steps:
            stored = twins[0].stored_action(flat)
            taken = torch.stack([twin.values(rows, stored) for twin, rows in hidden])
        return Estimates(agents, soft_value, -log_prob.detach(), -size, taken)

    def _estimate_discrete(
        self, number: int, twins: Sequence[GraphQ], flat: FlatSteps, alpha: Tensor
    ) -> Estimates:
        """The entropy to aim at is one that each state's legal options can reach."""
        distribution = distribution_of(self.actors[number], flat, self.groups[number])
        (agents, options, first), (_, _, second) = (twin.values(flat) for twin in twins)
        if isinstance(distribution, AgentDistribution):
            (choice,) = distribution.independent.values()
            choices = cast(Choices, choice.distribution)
        else:  # a user's actor, whose table has a column for each action
            logits = distribution.logits[options.choices.segment_ids, options.action]
            choices = Choices(options, logits)
        values, entropy = torch.stack([first, second]), choices.entropy()
        expected = options.choices.sum(choices.log_probs.exp() * values.detach().amin(0))
        uniform = options.choices.lengths.clamp(min=1).log()

        taken = None
        if agents.group.key("action") in flat.steps:
            taken = torch.stack([taken_value(agents, options, row, flat.steps) for row in values])
        wanted = self.algorithm.target_entropy_weight * uniform
        return Estimates(agents, expected + alpha * entropy, entropy.detach(), wanted, taken)
