"""The joint distribution of an agent's action."""

from __future__ import annotations

from functools import cached_property
from typing import Any

import torch
from tensordict import TensorDict, TensorDictBase
from torch import Tensor
from torch.distributions import Distribution, register_kl

from graphrl.actions.env_schema import ActionPart
from graphrl.actions.legal import AgentRows, LegalActions

# Finite, so that probability times log-probability is 0 for an illegal option, not NaN.
ILLEGAL = -1e9


class Choices:
    """Independent categorical choices, each over its own legal options."""

    def __init__(self, options: LegalActions, scores: Tensor) -> None:
        self.options = options
        self.log_probs = options.choices.log_softmax(scores)

    def sample(self) -> Tensor:
        noise = torch.empty_like(self.log_probs).exponential_().log()
        return self.options.best(self.log_probs.detach() - noise)

    def mode(self) -> Tensor:
        return self.options.best(self.log_probs.detach())

    def log_prob(self, action: Tensor) -> Tensor:
        return self.options.choices.sum(self.log_probs * self.options.taken(action))

    def entropy(self) -> Tensor:
        return -self.options.choices.sum(self.log_probs.exp() * self.log_probs)

    def kl(self, other: Choices) -> Tensor:
        return self.options.choices.sum(self.log_probs.exp() * (self.log_probs - other.log_probs))


class ActionDistribution(Distribution):
    """The parts of an action, independent given the state, with one log-probability per agent.

    The batch shape is ``[*batch]``, or ``[*batch, capacity]`` with zeros for empty slots.
    """

    arg_constraints: dict[str, Any] = {}  # noqa: RUF012

    def __init__(self, agent_rows: AgentRows, parts: dict[ActionPart, Any]) -> None:
        super().__init__(agent_rows.shape, validate_args=False)
        self.agent_rows, self.parts = agent_rows, parts
        self.has_rsample = all(part.continuous and not part.per_row for part in parts)

    def _action(self, flat: dict[ActionPart, Tensor]) -> Any:
        placed = {part.path: self.agent_rows.place_action(part, v) for part, v in flat.items()}
        return placed[()] if () in placed else TensorDict(placed, self.batch_shape)

    def _total(self, per_value: dict[ActionPart, Tensor]) -> Tensor:
        total: Any = 0
        for part, values in per_value.items():
            per_unit = values.reshape(
                self.agent_rows.units(part), part.format.row.shape.numel()
            ).sum(1)
            total += (
                self.agent_rows.graphs.segments[part.owner].sum(per_unit)
                if part.per_row
                else per_unit
            )
        return self.agent_rows.place(total)

    def _repeat(self, draw: Any, sample_shape: Any) -> Any:
        if not len(sample_shape):
            return draw()
        return torch.stack([self._repeat(draw, sample_shape[1:]) for _ in range(sample_shape[0])])

    def rsample(self, sample_shape: Any = ()) -> Any:
        return self._repeat(
            lambda: self._action({part: dist.sample() for part, dist in self.parts.items()}),
            sample_shape,
        )

    def sample(self, sample_shape: Any = ()) -> Any:
        with torch.no_grad():
            return self.rsample(sample_shape)

    def rsample_and_log_prob(self, sample_shape: Any = ()) -> tuple[Any, Tensor]:
        if len(sample_shape) or not self.has_rsample:
            raise NotImplementedError("Only one continuous action can be drawn with gradients.")
        drawn = {part: dist.draw() for part, dist in self.parts.items()}
        action, log_prob = ({part: pair[i] for part, pair in drawn.items()} for i in (0, 1))
        return self._action(action), self._total(log_prob)

    @property
    def mode(self) -> Any:
        return self._action({part: dist.mode() for part, dist in self.parts.items()})

    deterministic_sample = mode

    def log_prob(self, value: Tensor | TensorDictBase) -> Tensor:
        log_probs = {}
        for part, dist in self.parts.items():
            action = self.agent_rows.take_action(part, value.get(part.path) if part.path else value)  # type: ignore[union-attr]
            if isinstance(dist, Choices):
                self._require_legal(part, dist, action)
            log_probs[part] = dist.log_prob(action)
        return self._total(log_probs)

    def _require_legal(self, part: ActionPart, dist: Choices, action: Tensor) -> None:
        choices = dist.options.choices
        illegal = (choices.lengths > 0) & ~choices.any(dist.options.taken(action))
        for choice in illegal.nonzero()[:, 0] if illegal.any() else ():
            unit = choice // part.format.row.shape.numel()
            agent = (
                self.agent_rows.graphs.segments[part.owner].owner[unit] if part.per_row else unit
            )
            if self.agent_rows.alive[agent]:
                raise ValueError(
                    f"{self.agent_rows.name(agent)} has the illegal value "
                    f"{action.reshape(-1)[choice]} for {part.label!r}. Random actions that a "
                    "ParallelEnv draws from its spec are not recorded: use RandomPolicy(env)."
                )

    def entropy(self) -> Tensor:
        return self._total({part: dist.entropy() for part, dist in self.parts.items()})

    @cached_property
    def logits(self) -> Tensor:
        """For an action that is one discrete choice: log-probabilities, padded to the widest."""
        ((part, dist), *others) = self.parts.items()
        if others or not is_one_choice(part):
            raise AttributeError("Only an action that is one discrete choice has logits.")
        return padded(self.agent_rows, part, dist.options, dist.log_probs, ILLEGAL)

    @property
    def probs(self) -> Tensor:
        return self.logits.exp()


@register_kl(ActionDistribution, ActionDistribution)
def _kl(p: ActionDistribution, q: ActionDistribution) -> Tensor:
    pairs = zip(p.parts.items(), q.parts.values(), strict=True)
    return p._total({part: mine.kl(theirs) for (part, mine), theirs in pairs})


def is_one_choice(part: ActionPart) -> bool:
    return not (part.continuous or part.per_row) and part.format.row.shape.numel() == 1


def padded(
    agent_rows: AgentRows, part: ActionPart, options: LegalActions, values: Tensor, fill: float
) -> Tensor:
    """A value per option as ``[*shape, actions]``. An agent with no option gets zeros."""
    if part.selects:
        lengths = agent_rows.graphs.segments[part.owner].lengths
        width = max(int(lengths.max()) if len(lengths) else 0, 1)
    elif part.lowest.item() < 0:
        raise ValueError(
            "Action values and logits are indexed by the action, which must not be negative. "
            "Use a Categorical spec, or train with gr.train."
        )
    else:
        width = part.lowest.item() + part.choices
    table = (options.choices.lengths > 0).to(values.dtype).mul(fill).unsqueeze(1).repeat(1, width)
    return agent_rows.place(table.index_put((options.choices.owner, options.action), values))
