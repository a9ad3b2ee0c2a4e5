"""The policy: tensors in, a decision out. Every way to act goes through it."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, Literal, cast

from torch import Tensor, nn

from graphrl.agents.as_json import dump_env_schema, load_env_schema
from graphrl.agents.core import AgentGroup, AgentRows, DiscretePart
from graphrl.agents.legal import LegalActions
from graphrl.agents.schema import EnvSchema
from graphrl.batching.graphs import Graphs
from graphrl.policy.choosing import AgentDistribution, Choose, Decision
from graphrl.policy.columns import output_layer
from graphrl.policy.encoding import Encoded
from graphrl.policy.gnn.encoder import GraphEncoder
from graphrl.policy.heads import Head, HeadFactory, make_heads
from graphrl.policy.memory import Memory, MemoryState
from graphrl.policy.normals import SquashedNormal
from graphrl.policy.scaling import attribute_name
from graphrl.policy.trunk import ReadoutFactory, Trunk

Kind = Literal["actor", "q"]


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


class Policy(nn.Module):
    """The network that acts for one group: a trunk, perhaps a memory, and a head for each part.

    Attributes:
        env_schema: the env as it sees it, without the fields that are for a critic.
        heads: by the part's place in the action, such as ``action/speed``.
        base: for a ``"q"``, the value that an agent's options share. The head then ranks them.
    """

    def __init__(
        self,
        env_schema: EnvSchema,
        group: AgentGroup,
        kind: Kind,
        *,
        encoder: nn.Module | None = None,
        memory: bool = False,
        heads: Mapping[str, HeadFactory] | None = None,
        readout: ReadoutFactory | None = None,
        normal: type[SquashedNormal] = SquashedNormal,
    ) -> None:
        super().__init__()
        if kind == "q":
            require_one_choice(group, "GraphQ")
        self.env_schema, self.group = env_schema, group
        self.trunk = trunk = Trunk(env_schema, group, encoder, readout=readout)
        trunk.warn_of_unseen_types()
        self.memory = Memory(trunk.width) if memory else None
        self.heads = nn.ModuleDict()
        for head in make_heads(trunk, heads or {}, normal):
            self.heads[attribute_name("action", *head.part.path)] = head
        self.base = output_layer(trunk.width, 1) if kind == "q" else None
        settings = trunk.encoder.settings if type(trunk.encoder) is GraphEncoder else None
        hidden = tuple(sorted(env_schema.hidden))
        self.config = PolicyConfig(
            env_schema.whole, group.name, kind, settings, memory, hidden, normal.name
        )

    def encode(self, graphs: Graphs) -> Encoded:
        """The embeddings, which serve every network that has the same encoder."""
        return self.trunk.encode(graphs)

    def distribution(
        self, agents: AgentRows, encoded: Encoded, memory: MemoryState | None = None
    ) -> AgentDistribution:
        embedded, remembered = self.trunk(agents, encoded), None
        if self.memory is not None:
            remembered = self.memory(agents, embedded.hidden, memory)
            embedded = replace(embedded, hidden=embedded.hidden + remembered)
        return AgentDistribution(cast(list[Head], self.heads.values()), embedded, remembered)

    def act(
        self, agents: AgentRows, encoded: Encoded, choose: Choose, memory: MemoryState | None = None
    ) -> Decision:
        """``choose`` is one of the functions in ``choosing.py``, such as ``sample``."""
        return self.distribution(agents, encoded, memory).decide(choose)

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
    """A plain function has none."""
    modules = module.modules() if isinstance(module, nn.Module) else ()
    return [member for member in modules if isinstance(member, Policy)]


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
