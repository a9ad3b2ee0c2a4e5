"""PPO for one agent, IPPO and MAPPO."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial, reduce
from typing import Any, Literal, cast

import torch
from tensordict import TensorDictBase
from tensordict.nn import TensorDictModuleBase
from tensordict.utils import expand_as_right
from torch import Tensor, nn
from torchrl.objectives.value.functional import generalized_advantage_estimate

from graphrl.agents.core import AgentGroup
from graphrl.agents.schema import SlotGroup
from graphrl.algorithms.base import (
    ACTION_KINDS,
    Algorithm,
    EnvTraits,
    Learner,
    draw_minibatches,
    metric_names,
)
from graphrl.algorithms.limits import Multiplier, checked_limits
from graphrl.envs.accounts import cost_of, discount, duration_of
from graphrl.inference.seats import fixed_seats
from graphrl.policy.actor import Actors, distribution_of
from graphrl.policy.networks import Networks
from graphrl.policy.scaling import moments_of, pooled
from graphrl.policy.steps import FlatSteps
from graphrl.policy.values import GraphCritic
from graphrl.settings import as_names, require_range
from graphrl.specs.leaves import EMPTY

_REPORTED = ("loss_objective", "loss_critic", "entropy", "kl_approx", "clip_fraction")


@dataclass(frozen=True, kw_only=True)
class PPO(Algorithm):
    """Proximal policy optimisation, for every kind of action.

    The agents of a group share their weights. Advantages and value targets are normalised over
    the agents that are present. If they are left out, ``train`` fits the sizes, ``gamma`` and
    ``lmbda`` to the env. The arguments up to ``shared_groups`` are those of :class:`Algorithm`.

    Args:
        minibatch_size: env steps per gradient step.
        epochs: passes over each batch.
        lmbda: GAE's trace decay.
        clip_epsilon: the clip range of an agent's joint probability ratio.
        entropy_coeff: the weight of the entropy bonus.
        critic_coeff: the weight of the value loss.
        centralized: an agent's value sees the pooled graph (MAPPO), not only its node (IPPO).
        pooling: the critic's ``pooling``.
        shared_critic: the critic uses the actor's encoder, which halves the cost of an update.
        recenter: before each update, add the critic's mean error to its output. Gradients would
            else go to that error, and drown the policy's in a shared encoder.
        memory: give each agent a GRU state, trained through the steps of a batch.
        critic_only: the names of fields that the actor never sees. The critic then has an encoder
            of its own.
        limits: by the name of one of ``Outcome.costs``, the most that an episode may cost on
            average. Each gets a critic and a Lagrange multiplier.

    Examples:
        >>> from graphrl.tasks import Swarm
        >>> ippo = gr.PPO(frames_per_batch=32, centralized=False)
        >>> run = gr.train(Swarm, ippo, frames=32, validations=0)
    """

    name = "ppo"
    action_kinds = ACTION_KINDS
    takes_turns = data_parallel = True

    frames_per_batch: int = 1024
    lr: float = 3e-3
    minibatch_size: int = 128
    epochs: int = 2
    lmbda: float = 0.8
    clip_epsilon: float = 0.2
    entropy_coeff: float = 0.01
    critic_coeff: float = 0.5
    centralized: bool = True
    pooling: Literal["mean", "sum"] = "mean"
    shared_critic: bool = True
    recenter: bool = True
    memory: bool = False
    critic_only: Sequence[str] = ()
    limits: Mapping[str, float] | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        object.__setattr__(self, "critic_only", as_names(self.critic_only, "critic_only"))
        object.__setattr__(self, "limits", checked_limits(self.limits))
        require_range(self, 1, math.inf, "minibatch_size", "epochs")
        require_range(self, 0, 1, "lmbda", "clip_epsilon")
        require_range(self, 0, math.inf, "entropy_coeff", "critic_coeff")

    def suited_to(self, env: EnvTraits) -> dict[str, Any]:
        suited: dict[str, float] = {}
        if env.pays_on_the_way and env.has_groups:  # the others make distant rewards mostly noise
            suited = {"gamma": 0.9, "lmbda": 0.6}
        elif env.pays_for_lasting:  # only an episode's end tells actions apart
            suited = {"lmbda": 0.95}
        elif env.pays_on_the_way and env.is_cut_off:  # values would else look far past the end
            suited = {"gamma": round(min(max(1 - 1 / env.episode_steps, 0.9), 0.99), 3)}
            suited |= {"lmbda": 0.95} if env.episode_steps >= 100 else {}
        elif env.pays_at_the_end and not env.pays_on_the_way:  # which the critic must carry far
            suited = {"lmbda": 0.9}
        if env.is_self_play and not env.pays_on_the_way:  # its rivals must try every opening
            suited |= {"entropy_coeff": 0.25, "epochs": 4}
        # A subclass keeps the defaults that it has changed.
        kept = {name for name in suited if getattr(self, name) != getattr(PPO, name)}
        return super().suited_to(env) | {name: suited[name] for name in suited.keys() - kept}

    def make_actor(self, networks: Networks, group: AgentGroup) -> TensorDictModuleBase:
        return networks.actor(group, memory=self.memory, critic_only=self.critic_only)

    def make_learner(self, networks: Networks, actors: list[TensorDictModuleBase]) -> Learner:
        return PPOLearner(self, networks, actors)


class PPOLearner(Learner):
    algorithm: PPO

    def __init__(
        self, algorithm: PPO, networks: Networks, actors: list[TensorDictModuleBase]
    ) -> None:
        super().__init__(algorithm, actors)
        self.groups, self.actors = networks.groups, actors
        share = "policy" if algorithm.shared_critic else "critic"
        make_critic = partial(
            networks.critic,
            share=share,
            centralized=algorithm.centralized,
            pooling=algorithm.pooling,
        )
        critics = list(map(make_critic, self.groups))
        self.critics = cast(list[GraphCritic], nn.ModuleList(critics))
        self.value_scales = nn.ModuleList(ValueScale() for _ in critics)
        limits = (
            Limit(Multiplier(name, limit), list(map(make_critic, self.groups)))
            for name, limit in (algorithm.limits or {}).items()
        )
        self.limits = cast(list[Limit], nn.ModuleList(limits))
        # Values are nearly free while collecting, as the encoder has just run for the actor.
        self.explorer = Actors([*actors, *critics])
        self.metric_names = metric_names(self.groups, *_REPORTED)

    def make_optimizers(self) -> list[torch.optim.Optimizer]:
        return [torch.optim.Adam(self.parameters(), self.algorithm.lr, eps=1e-5, fused=True)]

    def update(self, batch: TensorDictBase, progress: float) -> None:
        batch = batch.copy()
        for limit in self.limits:
            self._adjust(limit.multiplier, batch)
        for number in range(len(self.groups)):
            self.add_advantages(batch, number)
            self._prepare_targets(batch, number)
        items = batch.exclude("next", "collector")
        if not self.algorithm.memory:  # which needs whole sequences
            items = items.reshape(-1)
        agents = torch.stack([_count_agents(group, items) for group in self.groups], 1)
        size, epochs = self.algorithm.minibatch_size, self.algorithm.epochs
        for index, _, counts in draw_minibatches(self, agents, batch.numel(), size, epochs):
            self._step(FlatSteps(items[index], check=False), counts.tolist())

    def _adjust(self, multiplier: Multiplier, batch: TensorDictBase) -> None:
        episodes, mean_cost, _ = self._moments(multiplier.totals(batch))
        if episodes:
            multiplier.follow(mean_cost)
        self.report(**{f"multiplier/{multiplier.name}": multiplier.value.clone()})

    def _step(self, flat: FlatSteps, counts: list[list[float]]) -> None:
        """``counts`` has each group's acting and present agents, averaged over the learners."""
        losses = [
            self.loss(flat, number, acting, present)
            for number, (acting, present) in enumerate(counts)
            if acting  # with nobody there, even a zero gradient would move Adam
        ]
        if losses:
            self.descend(sum(losses[1:], losses[0]))

    def loss(self, flat: FlatSteps, number: int, acting: float, present: float) -> Tensor:
        """One group's loss. ``acting`` divides the policy's terms, and ``present`` the value's.

        An agent that waits has a ratio of 1 and no advantage or entropy, but its value is learned.
        """
        ppo, group, critic = self.algorithm, self.groups[number], self.critics[number]
        agents = flat.agents(critic.trunk)
        old_log_prob, advantage, value_target = (
            agents.read(flat.steps, name).reshape(-1)
            for name in ("action_log_prob", "advantage", "value_target")
        )
        distribution = distribution_of(self.actors[number], flat, group)
        log_prob = distribution.log_prob(flat.steps[group.key("action")])

        log_ratio = (log_prob - old_log_prob).where(agents.acts, 0)
        ratio = log_ratio.exp()
        clipped = ratio.clamp(1 - ppo.clip_epsilon, 1 + ppo.clip_epsilon)
        policy_loss = -torch.minimum(ratio * advantage, clipped * advantage).sum() / acting
        entropy = distribution.entropy().where(agents.acts, 0).sum() / acting
        value_loss = _squared_errors(critic, flat, value_target) / present
        for place, limit in enumerate(self.limits):
            target = agents.read(flat.steps, "cost_targets")[:, place]
            value_loss = value_loss + _squared_errors(limit.critics[number], flat, target) / present

        self.report(
            group,
            loss_objective=policy_loss,
            loss_critic=value_loss,
            entropy=entropy,
            kl_approx=-log_ratio.sum() / acting,
            clip_fraction=(ratio != clipped).sum() / acting,
        )
        return policy_loss - ppo.entropy_coeff * entropy + ppo.critic_coeff * value_loss

    @torch.no_grad()
    def add_advantages(self, batch: TensorDictBase, number: int) -> None:
        """Write a group's GAE and value targets, from the values that the explorer wrote."""
        group, critic = self.groups[number], self.critics[number]
        group.fill_signals(batch)
        if fixed_seats(batch, group) is not None:  # the explorer still saw those agents
            batch.set(group.key("state_value"), self._values(critic, batch))
        reward, values = batch["next", group.key("reward")], batch[group.key("state_value")]
        advantage, target = self._estimate(batch, critic, values, reward)
        batch.set(group.key("advantage"), advantage).set(group.key("value_target"), target)

    def _values(self, critic: GraphCritic, steps: TensorDictBase) -> Tensor:
        chunks = steps.select(*critic.in_keys).reshape(-1).split(self.algorithm.minibatch_size)
        values = torch.cat([critic(chunk)[critic.out_keys[0]] for chunk in chunks])
        return values.unflatten(0, steps.shape)

    def _estimate(
        self, batch: TensorDictBase, critic: GraphCritic, values: Tensor, reward: Tensor
    ) -> tuple[Tensor, Tensor]:
        """The advantages and the value targets, by GAE.

        The trace decays once for each action, so an action gets all rewards up to the agent's next
        one, discounted by the time between. The values of the steps on which it waits cancel out,
        unless the batch or a truncation ends on one.
        """
        ppo, group, following = self.algorithm, critic.group, batch["next"]
        # A next graph is the following step's graph, so only the others need their own pass.
        next_values, cut = values.roll(-1, 1), following["done"].squeeze(-1).clone()
        cut[:, -1] = True
        next_values[cut] = self._values(critic, following[cut])

        done, terminated = (following[group.key(name)] for name in ("done", "terminated"))
        gamma = expand_as_right(discount(ppo.gamma, duration_of(batch)), reward)
        decay = torch.where(group.acts(following).unsqueeze(-1), ppo.lmbda, 1.0)
        return generalized_advantage_estimate(
            gamma, decay, values, next_values, reward, done, terminated, time_dim=1
        )

    @torch.no_grad()
    def _prepare_targets(self, batch: TensorDictBase, number: int) -> None:
        """Scale the advantages and the critics, and empty the slots that have nothing to teach."""
        group, critic = self.groups[number], self.critics[number]
        estimates = batch[group.key("advantage")], batch[group.key("value_target")]
        advantage = self._fit_scale(batch, critic, self.value_scales[number], *estimates)
        cost_targets = []
        for limit in self.limits:
            critic = limit.critics[number]
            cost = expand_as_right(cost_of(batch, limit.multiplier.name), estimates[0])
            estimates = self._estimate(batch, critic, self._values(critic, batch), cost)
            of_cost = self._fit_scale(batch, critic, limit.value_scales[number], *estimates)
            advantage = advantage - limit.multiplier.value * of_cost
            cost_targets.append(estimates[1])
        if cost_targets:
            _, _, deviation = self._moments(advantage[group.counts_in_loss(batch)])
            advantage = advantage / (deviation + 1e-6)
            batch.set(group.key("cost_targets"), torch.cat(cost_targets, -1))
        batch.set(group.key("advantage"), advantage)
        if isinstance(group, SlotGroup):
            batch.set(group.key("id"), batch[group.key("id")].where(group.takes_part(batch), EMPTY))

    def _fit_scale(
        self,
        batch: TensorDictBase,
        critic: GraphCritic,
        scale: nn.Module,
        advantage: Tensor,
        target: Tensor,
    ) -> Tensor:
        """Fit a critic's units to its targets, and give the advantages mean 0 and deviation 1."""
        acts, advantage = critic.group.counts_in_loss(batch), advantage.squeeze(-1)
        count, mean, deviation = self._moments(target[critic.group.takes_part(batch)])
        if count:
            critic.rescale(*scale(mean, deviation))
        _, mean, deviation = self._moments(advantage[acts])
        if self.algorithm.recenter:  # an advantage is a target less its value
            critic.shift += mean
        return ((advantage - mean) / (deviation + 1e-6)).where(acts, 0)

    def _moments(self, values: Tensor) -> list[float]:
        """The count, mean and deviation over all learners."""
        return reduce(pooled, self.from_each_learner(moments_of(values.reshape(-1)))).tolist()


def _squared_errors(critic: GraphCritic, flat: FlatSteps, target: Tensor) -> Tensor:
    """Their sum, in the units in which the critic works."""
    return ((critic.values(flat) - target) / critic.scale).square().sum()


def _count_agents(group: AgentGroup, items: TensorDictBase) -> Tensor:
    """``[items, 2]``: how many act and how many are present."""
    flags = torch.stack([group.counts_in_loss(items), group.is_present(items)], -1)
    return flags.reshape(len(items), -1, 2).sum(1)


class Limit(nn.Module):
    """What PPO keeps for one cost, with a critic for each group."""

    def __init__(self, multiplier: Multiplier, critics: list[GraphCritic]) -> None:
        super().__init__()
        self.multiplier, self.critics = multiplier, cast(list[GraphCritic], nn.ModuleList(critics))
        self.value_scales = nn.ModuleList(ValueScale() for _ in critics)


class ValueScale(nn.Module):
    """The running mean and deviation of the value targets, in whose units a critic works."""

    moments: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("moments", torch.zeros(3))  # running 1, target and target squared

    def forward(self, mean: float, deviation: float) -> tuple[Tensor, Tensor]:
        seen = self.moments.new_tensor([1, mean, mean**2 + deviation**2])
        _, shift, square = self.moments.lerp_(seen, 0.1) / self.moments[0]
        return shift, (square - shift**2).clamp(min=1e-4).sqrt()
