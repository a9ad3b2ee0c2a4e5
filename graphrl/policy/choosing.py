"""Choose an action part by part, and score it. Everything here has a row for each agent."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any, TypeAlias, cast

import torch
from tensordict import TensorDictBase
from torch import Tensor

from graphrl.agents.core import ActionPart, AgentRows, choose_parts, first_true
from graphrl.agents.selection import SelectionPart
from graphrl.policy.distributions import (
    Choices,
    PartDistribution,
    SquashedNormal,
    UsersDistribution,
)
from graphrl.policy.heads import Head
from graphrl.policy.trunk import Embedded

StoredAction: TypeAlias = Tensor | TensorDictBase
"""An action as a step holds it, in the group's slots."""


class PartChoice:
    """One part of the action, for agents that have chosen the parts before it."""

    def __init__(self, head: Head, embedded: Embedded) -> None:
        self.head, self.embedded = head, embedded
        self.part, self.agents = head.part, embedded.agents

    @cached_property
    def distribution(self) -> PartDistribution:
        return self.head(self.embedded)

    def by_agent(self, values: Tensor) -> Tensor:
        """Add up the numbers that the distribution gave. A part that is skipped counts as 0."""
        units = self.part.units(self.agents)
        per_unit = values.reshape(units, values.numel() // max(units, 1)).sum(1)
        per_agent = self.part.sum_by_agent(self.agents, per_unit)
        if self.part.dependence is None:
            return per_agent
        return per_agent.masked_fill(self.part.is_skipped(self.agents), 0)


Choose = Callable[[PartChoice], Tensor]
"""A way to pick the value of one part."""


def sample(choice: PartChoice) -> Tensor:
    return choice.distribution.sample()


def greedy(choice: PartChoice) -> Tensor:
    return choice.distribution.mode()


def replay(action: StoredAction, choice: PartChoice) -> Tensor:
    """Take an action that was chosen before."""
    part, agents = choice.part, choice.agents
    value = part.take(agents, part_of(action, part))
    if agents.check and isinstance(choice.distribution, Choices):
        _require_legal(agents, part, value)  # else it would get the probability 1
    return value


def part_of(action: StoredAction, part: ActionPart) -> Tensor:
    return action.get(part.path) if isinstance(action, TensorDictBase) else action


def _require_legal(agents: AgentRows, part: ActionPart, action: Tensor) -> None:
    illegal = agents.acts & ~part.is_legal(agents, action)
    if illegal.any():
        illegal = illegal & part.has_option(agents) & ~part.is_skipped(agents)
    if illegal.any():
        agent = first_true(illegal)
        value = "" if part.units(agents) != len(agents) else f" {action[agent].tolist()}"
        raise ValueError(
            f"{agents.name(agent)} has the illegal value{value} for {part.label!r}. Random "
            "actions that a ParallelEnv draws from its spec are not recorded: use "
            "RandomPolicy(env)."
        )


@dataclass(frozen=True)
class Decision:
    """An action of each agent. ``values`` has, by part, a row for each of its units."""

    values: dict[ActionPart, Tensor]
    choices: Sequence[PartChoice]

    def log_prob(self) -> Tensor:
        terms = []
        for choice in self.choices:
            value = self.values[choice.part]
            if value.is_floating_point():  # as a step stores it, so that replaying gives the same
                value = value.to(choice.part.spec.dtype).to(value.dtype)
            terms.append(choice.distribution.log_prob(value))
        return self.total(terms)

    def total(self, terms: Iterable[Tensor]) -> Tensor:
        """``[agents]`` sums of a term for each part. Those who do not act get 0."""
        pairs = zip(self.choices, terms, strict=True)
        first, *others = (choice.by_agent(term) for choice, term in pairs)
        return sum(others, first).where(self.choices[0].agents.acts, 0)


class AgentDistribution:
    """The distribution of the whole action of each agent.

    The entropy and the KL divergence of a later part are those after one draw of the earlier ones.
    They are right on average, and the exact sum would be quadratic in the nodes.

    Attributes:
        independent: the parts that depend on no other. Each head then runs only once.
        memory: ``[agents, width]``, the state after this step, if the policy has one.
    """

    def __init__(self, heads: Iterable[Head], embedded: Embedded, memory: Tensor | None) -> None:
        self.embedded, self.agents, self.memory = embedded, embedded.agents, memory
        self._heads = {head.part: head for head in heads}
        self.independent = {
            part: PartChoice(head, embedded)
            for part, head in self._heads.items()
            if part.dependence is None
        }

    def choice(self, part: ActionPart, agents: AgentRows) -> PartChoice:
        if part in self.independent:
            return self.independent[part]
        return PartChoice(self._heads[part], replace(self.embedded, agents=agents))

    def decide(self, choose: Choose) -> Decision:
        choices = []

        def value_of(part: ActionPart, agents: AgentRows) -> Tensor:
            choices.append(self.choice(part, agents))
            return choose(choices[-1])

        return Decision(choose_parts(self.agents, value_of), choices)

    def log_prob(self, action: StoredAction) -> Tensor:
        """``[agents]``, for an action as a step holds it."""
        return self.decide(partial(replay, action)).log_prob()

    def fit(self, action: StoredAction) -> Tensor:
        """What imitation maximises: ``log_prob``, or the ``fit`` of a squashed normal."""
        decision, terms = self.decide(partial(replay, action)), []
        for choice in decision.choices:
            part, value = choice.distribution, decision.values[choice.part]
            measure = part.fit if isinstance(part, SquashedNormal) else part.log_prob
            terms.append(measure(value))
        return decision.total(terms)

    def entropy(self) -> Tensor:
        drawn = self.decide(_sample_for_later_parts)
        return drawn.total(choice.distribution.entropy() for choice in drawn.choices)

    def kl(self, other: AgentDistribution) -> Tensor:
        drawn = self.decide(_sample_for_later_parts)
        return drawn.total(
            choice.distribution.kl(cast(Any, other.choice(part, choice.agents).distribution))
            for choice, part in zip(drawn.choices, other.agents.group.parts, strict=True)
        )

    def rsample_and_log_prob(self) -> tuple[dict[ActionPart, Tensor], Tensor]:
        """A continuous action with gradients, and its ``[agents]`` log-probability."""
        log_probs = []

        def draw(choice: PartChoice) -> Tensor:
            assert isinstance(choice.distribution, SquashedNormal | UsersDistribution)
            value, log_prob = choice.distribution.draw()
            log_probs.append(log_prob)
            return value

        decision = self.decide(draw)
        return decision.values, decision.total(log_probs)


def _sample_for_later_parts(choice: PartChoice) -> Tensor:
    is_needed = isinstance(choice.part, SelectionPart) and choice.part.later
    return sample(choice) if is_needed else torch.empty(0)
