"""The joint distribution of an agent's action."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cached_property
from typing import Any, Protocol, TypeAlias

import torch
from tensordict import TensorDict, TensorDictBase
from torch import Tensor
from torch.distributions import (
    ComposeTransform,
    Distribution,
    TransformedDistribution,
    kl_divergence,
    register_kl,
)

from graphrl.agents.legal import LegalActions
from graphrl.agents.part import ActionPart, DiscretePart
from graphrl.agents.rows import AgentRows, first_true
from graphrl.agents.selection import SelectionPart
from graphrl.policy.normals import Squashed
from graphrl.policy.trust import must_check

# Finite, so that probability times log-probability is 0 for an illegal option, not NaN.
ILLEGAL = -1e9

Action: TypeAlias = Tensor | TensorDictBase
Term: TypeAlias = tuple[ActionPart, AgentRows, Tensor]
"""A part, the agents with their choices before it, and its numbers to add up."""


class PartDistribution(Protocol):
    """The distribution of one part. The numbers that it gives for a unit are summed."""

    has_rsample: bool

    def sample(self) -> Tensor: ...
    def mode(self) -> Tensor: ...
    def log_prob(self, action: Tensor) -> Tensor: ...
    def entropy(self) -> Tensor: ...
    def kl(self, other: Any) -> Tensor: ...


class Choices:
    """Independent categorical choices, each over its own legal options."""

    has_rsample = False

    def __init__(self, options: LegalActions, scores: Tensor) -> None:
        self.options, self._scores, self._records = options, scores, torch.is_grad_enabled()

    @cached_property
    def log_probs(self) -> Tensor:
        with torch.set_grad_enabled(self._records):  # the first to ask may be sampling
            return self.options.choices.log_softmax(self._scores)

    def sample(self) -> Tensor:
        noise = torch.empty_like(self.log_probs).exponential_().log()
        return self.options.best(self.log_probs.detach() - noise)

    def mode(self) -> Tensor:
        return self.options.best(self._scores)

    def log_prob(self, action: Tensor) -> Tensor:
        return self.options.choices.sum(self.log_probs * self.options.taken(action))

    def entropy(self) -> Tensor:
        return -self.options.choices.sum(self.log_probs.exp() * self.log_probs)

    def kl(self, other: Choices) -> Tensor:
        return self.options.choices.sum(self.log_probs.exp() * (self.log_probs - other.log_probs))


class UsersDistribution:
    """The torch distribution that a user's head gave for a continuous part."""

    def __init__(self, part: ActionPart, dist: object, units: int) -> None:
        self.part, self.shape = part, (units, *part.format.shape)
        expected = f"The head of {part.name!r} must return a torch distribution"
        if not isinstance(dist, Distribution):
            raise ValueError(f"{expected}, got a {type(dist).__name__}.")
        if (found := (*dist.batch_shape, *dist.event_shape)) != self.shape:
            raise ValueError(f"{expected} of shape {list(self.shape)}, got {list(found)}.")
        self.dist, self.has_rsample = dist, dist.has_rsample

    def sample(self) -> Tensor:
        return self._within_bounds(self.dist.rsample() if self.has_rsample else self.dist.sample())

    def draw(self) -> tuple[Tensor, Tensor]:
        action = self.sample()
        return action, self.dist.log_prob(action)

    def mode(self) -> Tensor:
        return self._within_bounds(greedy_value(self.dist))

    def log_prob(self, action: Tensor) -> Tensor:
        return self.dist.log_prob(action.reshape(self.shape))

    def entropy(self) -> Tensor:
        try:
            return self.dist.entropy()
        except NotImplementedError:  # as for a transformed distribution
            if not self.has_rsample:
                raise
            return -self.dist.log_prob(self.dist.rsample())

    def kl(self, other: UsersDistribution) -> Tensor:
        return kl_divergence(self.dist, other.dist)

    def _within_bounds(self, action: Tensor) -> Tensor:
        """Clamping would give the action another density than the one that is learned from."""
        if self.part.format.bounds is not None:
            low, high = (torch.as_tensor(bound).to(action) for bound in self.part.format.bounds)
            if ((action < low) | (action > high)).any():
                raise ValueError(
                    f"The head of {self.part.name!r} gave a value outside the action's bounds. Use "
                    "a distribution with that support, such as Beta or TorchRL's TanhNormal."
                )
        return action


def greedy_value(dist: Distribution) -> Tensor:
    """The mean, as many distributions have no finite mode. TorchRL's name their own."""
    if (own := getattr(dist, "deterministic_sample", None)) is not None:
        return own
    if not isinstance(dist, TransformedDistribution):
        return dist.mean
    return ComposeTransform(dist.transforms)(greedy_value(dist.base_dist))


class ActionDistribution(Distribution):
    """The parts of an action, with one log-probability per agent.

    The batch shape is ``[*batch]``, or ``[*batch, capacity]`` with zeros for those who do not act.
    The entropy and the KL divergence of a later part are those after one draw of the earlier ones.
    Their values are right on average, and the exact sum would be quadratic in the nodes.

    Args:
        agent_rows: the agents.
        parts: the distributions of the parts that depend on no other.
        later: for each other part, a function from the agents with their choices so far.
    """

    arg_constraints: dict[str, Any] = {}  # noqa: RUF012

    def __init__(
        self,
        agent_rows: AgentRows,
        parts: dict[ActionPart, PartDistribution],
        later: dict[ActionPart, Callable[[AgentRows], PartDistribution]],
    ) -> None:
        super().__init__(agent_rows.shape, validate_args=False)
        self.agent_rows, self.parts, self._later = agent_rows, parts, later
        self.has_rsample = all(
            own.has_rsample and part.row_type is None for part, own in parts.items()
        )

    def _of(self, part: ActionPart, agents: AgentRows) -> PartDistribution:
        return self.parts[part] if part.dependence is None else self._later[part](agents)

    def _choose(self, pick: Callable[[PartDistribution], Tensor]) -> Action:
        agents, flat = self.agent_rows, {}
        for part in agents.group.parts:
            flat[part] = pick(self._of(part, agents))
            agents = part.seen_by_later(agents, flat[part])
        return self._action(flat)

    def _action(self, flat: dict[ActionPart, Tensor]) -> Action:
        placed = {part.path: part.place(self.agent_rows, v) for part, v in flat.items()}
        return placed[()] if () in placed else TensorDict(placed, self.batch_shape)

    def _total(self, terms: Iterable[Term]) -> Tensor:
        totals = []
        for part, agents, values in terms:
            units = part.units(agents)
            per_unit = values.reshape(units, values.numel() // max(units, 1)).sum(1)
            per_agent = part.sum_by_agent(agents, per_unit)
            if part.dependence is not None:
                per_agent = per_agent.masked_fill(part.is_skipped(agents), 0)
            totals.append(per_agent)
        return self.agent_rows.place(sum(totals[1:], totals[0]).where(self.agent_rows.acts, 0))

    def rsample(self, sample_shape: Sequence[int] = ()) -> Action:
        if len(sample_shape):
            return torch.stack([self.rsample(sample_shape[1:]) for _ in range(sample_shape[0])])
        return self._choose(lambda dist: dist.sample())

    def sample(self, sample_shape: Sequence[int] = ()) -> Action:
        with torch.no_grad():
            return self.rsample(sample_shape)

    def rsample_and_log_prob(self, sample_shape: Sequence[int] = ()) -> tuple[Action, Tensor]:
        if len(sample_shape) or not self.has_rsample:
            raise NotImplementedError("Only one continuous action can be drawn with gradients.")
        action, terms = {}, []
        for part, dist in self.parts.items():
            assert isinstance(dist, Squashed | UsersDistribution)
            action[part], log_prob = dist.draw()
            terms.append((part, self.agent_rows, log_prob))
        return self._action(action), self._total(terms)

    @property
    def mode(self) -> Action:
        """The best value of each part in turn."""
        return self._choose(lambda dist: dist.mode())

    deterministic_sample = mode

    def log_prob(self, value: Any) -> Tensor:
        return self._total(self._terms(value, fitting=False))

    def fit(self, value: Any) -> Tensor:
        """What imitation maximises: ``log_prob``, but for the weights of :meth:`Squashed.fit`."""
        return self._total(self._terms(value, fitting=True))

    def _terms(self, value: Any, fitting: bool) -> list[Term]:
        agents, terms = self.agent_rows, []
        for part in agents.group.parts:
            dist = self._of(part, agents)
            action = part.take(agents, value.get(part.path) if part.path else value)
            # Choices would give an illegal value the log-probability 0.
            if isinstance(dist, Choices) and must_check():
                _require_legal(agents, part, action)
            measure = dist.fit if fitting and isinstance(dist, Squashed) else dist.log_prob
            terms.append((part, agents, measure(action)))
            agents = part.seen_by_later(agents, action)
        return terms

    def _along_a_draw(self) -> Iterator[tuple[ActionPart, AgentRows, PartDistribution]]:
        agents = self.agent_rows
        for part in agents.group.parts:
            dist = self._of(part, agents)
            yield part, agents, dist
            if isinstance(part, SelectionPart) and part.later:
                agents = part.seen_by_later(agents, dist.sample())

    def entropy(self) -> Tensor:
        return self._total((part, own, dist.entropy()) for part, own, dist in self._along_a_draw())

    @cached_property
    def logits(self) -> Tensor:
        """For an action that is one discrete choice: log-probabilities, padded to the widest."""
        ((part, dist), *others) = self.parts.items()
        if others or self._later or not (part.is_one_choice and isinstance(dist, Choices)):
            raise AttributeError("Only an action that is one discrete choice has logits.")
        return padded(self.agent_rows, part, dist.options, dist.log_probs, ILLEGAL)

    @property
    def probs(self) -> Tensor:
        return self.logits.exp()


@register_kl(ActionDistribution, ActionDistribution)
def _kl(p: ActionDistribution, q: ActionDistribution) -> Tensor:
    terms = []
    for (part, agents, mine), same in zip(p._along_a_draw(), q.agent_rows.group.parts, strict=True):
        terms.append((part, agents, mine.kl(q._of(same, agents))))
    return p._total(terms)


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


def padded(
    agents: AgentRows, part: ActionPart, legal: LegalActions, values: Tensor, fill: float
) -> Tensor:
    """A value per option as ``[*shape, actions]``. An agent with no option gets zeros."""
    assert isinstance(part, DiscretePart)
    fills = fill * (legal.choices.lengths > 0).to(values.dtype)
    table = fills.unsqueeze(1).repeat(1, part.table_width(agents))
    return agents.place(table.index_put((legal.choices.segment_ids, legal.action), values))
