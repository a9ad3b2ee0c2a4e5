"""The policy: tensors in, a distribution out. Every way to act goes through it."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, cast

import torch
from tensordict import TensorDictBase
from torch import Tensor, nn

from graphrl.agents.as_json import dump_env_schema, load_env_schema
from graphrl.agents.core import AgentGroup, AgentRows, DiscretePart
from graphrl.agents.legal import LegalActions
from graphrl.agents.schema import EnvSchema
from graphrl.policy.choosing import AgentDistribution
from graphrl.policy.distributions import SquashedNormal
from graphrl.policy.encoding import Encoded
from graphrl.policy.fields import output_layer
from graphrl.policy.gnn.encoder import GraphEncoder
from graphrl.policy.heads import Head, HeadFactory, Kind, make_heads
from graphrl.policy.modes import Repeatable
from graphrl.policy.probing import modules_in, require_by_name
from graphrl.policy.scaling import attribute_name
from graphrl.policy.trunk import Trunk


@dataclass(frozen=True)
class PolicyConfig:
    """All that is needed to build a policy again, but for the code of a user's.

    Attributes:
        schema: the env that it was built for.
        group: the name of the group that it acts for; None for a single agent.
        kind: an actor's heads give a distribution, and those of a ``"q"`` give action values.
        encoder: the settings of its ``GraphEncoder``; None if the encoder has a user's code.
        critic_only: the fields of the env that it does not read.
        normal: the name of the distribution of its continuous values.
    """

    schema: EnvSchema
    group: str | None
    kind: Kind
    encoder: Mapping[str, object] | None
    memory: bool
    critic_only: tuple[str, ...]
    normal: str

    def to_json(self) -> dict[str, Any]:
        plain = {"schema": dump_env_schema(self.schema), "critic_only": list(self.critic_only)}
        return vars(self) | plain

    @classmethod
    def from_json(cls, saved: Mapping[str, Any]) -> PolicyConfig:
        schema, critic_only = load_env_schema(saved["schema"]), tuple(saved["critic_only"])
        return cls(**{**saved, "schema": schema, "critic_only": critic_only})


class Policy(Repeatable):
    """The network that acts for one group: a trunk, perhaps a memory, and a head for each part.

    Attributes:
        env_schema: the env as it sees it, without the fields that are for a critic.
        heads: by the part's place in the action, such as ``action/speed``.
        base: for a ``"q"``, the value that an agent's options share. The head then ranks them.
        samples: for an actor, whether it validated better by sampling than by its best action.
    """

    samples: Tensor | None

    def __init__(
        self,
        trunk: Trunk,
        kind: Kind,
        heads: Mapping[str, HeadFactory] | None,
        memory: bool = False,
        normal: type[SquashedNormal] = SquashedNormal,
    ) -> None:
        super().__init__()
        require_by_name(heads, "heads", "{'action': MyHead}")
        env_schema, group = self.env_schema, self.group = trunk.env_schema, trunk.group
        self.trunk = trunk
        trunk.warn_of_unseen_types()
        self.memory = Memory(trunk.width) if memory else None
        self.heads = nn.ModuleDict()
        for head in make_heads(trunk, kind, heads or {}, normal):
            self.heads[attribute_name("action", *head.part.path)] = head
        self.base = output_layer(trunk.width, 1) if kind == "q" else None
        self.register_buffer("samples", torch.tensor(False) if kind == "actor" else None)
        settings = trunk.encoder.settings if type(trunk.encoder) is GraphEncoder else None
        hidden = tuple(sorted(env_schema.hidden))
        self.config = PolicyConfig(
            env_schema.whole, group.name, kind, settings, memory, hidden, normal.name
        )
        self.eval()

    def distribution(
        self, agents: AgentRows, encoded: Encoded, memory: MemoryState | None = None
    ) -> AgentDistribution:
        embedded, remembered = self.trunk(agents, encoded), None
        if self.memory is not None:
            remembered = self.memory(agents, embedded.hidden, memory)
            embedded = replace(embedded, hidden=embedded.hidden + remembered)
        return AgentDistribution(cast(list[Head], self.heads.values()), embedded, remembered)

    def action_values(
        self, agents: AgentRows, encoded: Encoded, turns: bool = False
    ) -> tuple[LegalActions, Tensor]:
        """The legal options of a ``"q"``, and the value of each.

        With ``turns``, an agent that waits has the one option ``PASS``, worth the base alone.
        """
        assert self.base is not None
        embedded = self.trunk(agents, encoded)
        options, scores = cast(Head, self.heads["action"]).scores(embedded)
        if turns:
            kept = options.choices.spread(agents.acts)
            options = options.select(kept).with_pass(~agents.acts)
            zeros = scores.new_zeros(options.choices.total)
            scores = zeros.masked_scatter(options.choices.spread(agents.acts), scores[kept])
        return options, scores + options.choices.spread(self.base(embedded.hidden).squeeze(-1))


def policies_in(module: object) -> list[Policy]:
    return modules_in(module, Policy)


def require_one_choice(group: AgentGroup, user: str) -> None:
    """Action values can be listed only for one discrete choice."""
    first = group.parts[0]
    if first.path or not (isinstance(first, DiscretePart) and first.is_one_choice):
        kinds = ", ".join(type(part.declared).__name__ for part in group.parts)
        raise ValueError(
            f"{user} needs an action that is one discrete choice: SelectNode, SelectEdge or a "
            f"scalar Categorical. {group.label} has {'a dict of ' if first.path else ''}{kinds}. "
            "PPO takes every kind of action."
        )


@dataclass(frozen=True)
class MemoryState:
    """What the agents remember as a step begins.

    Attributes:
        before: ``[agents, width]``.
        follows: for sequences, ``[time - 1, ..., 1]``: whether each slot of a step goes on from
            the step before. Gradients then flow through time.
    """

    before: Tensor
    follows: Tensor | None = None


class Memory(nn.Module):
    """A GRU state per agent that lasts for its trajectory.

    Each step stores the state that it began with as ``"memory"``, and the one that it ended with as
    ``"next_memory"``. ``step_mdp`` carries the second over to the following step, where ``is_init``
    clears it. Training needs no flag to tell sequences from shuffled steps: a step continues the
    one before it on the last batch axis exactly when their stored states match.
    """

    def __init__(self, width: int) -> None:
        super().__init__()
        self.cell = nn.GRUCell(width, width)

    def forward(self, agents: AgentRows, inputs: Tensor, state: MemoryState) -> Tensor:
        """The state of each agent after the step."""
        before, follows = state.before.to(inputs.dtype), state.follows
        if follows is None:
            return self.cell(inputs, before)
        axis, width = len(agents.graphs.batch_size) - 1, before.shape[-1]
        stored = agents.in_slots(before).movedim(axis, 0)
        states: list[Tensor] = []
        for time, step in enumerate(agents.in_slots(inputs).movedim(axis, 0)):
            start = torch.where(follows[time - 1], states[-1], stored[time]) if time else stored[0]
            after = self.cell(step.reshape(-1, width), start.reshape(-1, width))
            states.append(after.view(start.shape))
        return agents.take(torch.stack(states, axis))

    def read(self, steps: TensorDictBase, agents: AgentRows, replayed: bool) -> MemoryState:
        """The state in ``steps`` that are being taken, or that are ``replayed`` for a loss."""
        key = agents.group.key
        if steps.get(key("is_init"), None) is None:
            raise KeyError("Memory needs 'is_init'. Append TorchRL's InitTracker to the env.")
        going = ~agents.read(steps, "is_init").reshape(-1, 1)
        is_stored = replayed and steps.get(key("memory"), None) is not None
        name = "memory" if is_stored else "next_memory"
        before = self.cell.weight_hh.new_zeros(len(agents), self.cell.hidden_size)
        if steps.get(key(name), None) is not None:
            before = torch.where(going, agents.read(steps, name).detach().to(before.dtype), before)
        elif going.any():
            raise KeyError(f"A trajectory is under way, but its state {key(name)!r} is missing.")
        if not (is_stored and steps.ndim and steps.shape[-1] > 1):
            return MemoryState(before)

        axis = steps.ndim - 1
        started = agents.in_slots(before).movedim(axis, 0)
        ended = steps.get(key("next_memory")).to(started).movedim(axis, 0)
        follows = (started[1:] == ended[:-1]).all(-1, keepdim=True)
        follows &= agents.in_slots(going).movedim(axis, 0)[1:]
        return MemoryState(before, follows if follows.any() else None)
