"""Action values, and the policy that explores with them."""

from __future__ import annotations

from collections.abc import Mapping

import torch
from tensordict import TensorDictBase
from tensordict.nn import TensorDictModuleBase
from torch import Tensor, nn
from torchrl.envs import EnvBase

from graphrl.agents.groups import AgentGroup
from graphrl.agents.legal import LegalActions
from graphrl.agents.part import DiscretePart
from graphrl.agents.rows import AgentRows
from graphrl.agents.schema import EnvSchema
from graphrl.policy.actor import exploring
from graphrl.policy.distributions import ILLEGAL, padded
from graphrl.policy.features import Columns, as_columns, join, output_layer, width_of
from graphrl.policy.heads import HeadFactory, make_heads
from graphrl.policy.pooling import ReadoutFactory
from graphrl.policy.trunk import Trunk


def one_choice(group: AgentGroup, user: str) -> DiscretePart:
    """The group's action, if action values can be listed for it."""
    first = group.parts[0]
    if first.path or not (isinstance(first, DiscretePart) and first.is_one_choice):
        kinds = ", ".join(type(part.declared).__name__ for part in group.parts)
        raise ValueError(
            f"{user} needs an action that is one discrete choice: SelectNode, SelectEdge or a "
            f"scalar Categorical. {group.label} has {'a dict of ' if first.path else ''}{kinds}. "
            "PPO takes every kind of action."
        )
    return first


class GraphQ(TensorDictModuleBase):
    """A GNN action-value function, for TorchRL's ``DQNLoss`` and ``QMixerLoss``.

    It writes the greedy ``"action"``, its ``"chosen_action_value"``, and ``"action_value"``,
    padded to the largest graph of the call with -1e9 for what is illegal. An agent without
    options, as in a final graph, gets zeros. Passing is the last column. To collect, use
    :meth:`policy`.

    Args:
        env: an env whose action is ``SelectNode``, ``SelectEdge`` or one ``Categorical``.
        group: the group to act for, if the env has several.
        encoder: a module from a PyG batch to node embeddings; by default a ``GraphEncoder``.
        heads: as in :class:`GraphActor`, with action values for logits.
        readout: as in :class:`GraphActor`.

    Examples:
        >>> from graphrl.tasks import VertexCover
        >>> env = VertexCover(nodes=12, num_envs=4)
        >>> q = GraphQ(env)
        >>> q(env.rollout(2, q.policy(epsilon=0.1)))["chosen_action_value"].shape
        torch.Size([4, 2, 1])
    """

    action_space = "categorical"

    def __init__(
        self,
        env: EnvBase,
        *,
        group: str | None = None,
        encoder: nn.Module | None = None,
        heads: Mapping[str, HeadFactory] | None = None,
        readout: ReadoutFactory | None = None,
    ) -> None:
        super().__init__()
        env_schema = EnvSchema.of(env)
        own = env_schema.group(group)
        self._part = one_choice(own, "GraphQ")
        self.trunk = Trunk(env_schema, own, encoder, readout=readout)
        self.trunk.warn_of_unseen_types()
        (self.head,) = make_heads(self.trunk, heads)
        # What all options share goes here, which leaves the head to rank them.
        self.base = output_layer(self.trunk.width, 1)
        self.in_keys = env_schema.in_keys(own)
        self.out_keys = [own.key(n) for n in ("action", "action_value", "chosen_action_value")]

    def _values(
        self, td: TensorDictBase, turns: bool = False
    ) -> tuple[AgentRows, LegalActions, Tensor]:
        """With ``turns``, an agent that waits has the one option ``PASS``, worth the base alone."""
        embedded = self.trunk(td)
        options, scores = self.head.scores(embedded)
        if turns:
            acts = embedded.agent_rows.acts
            kept = options.choices.spread(acts)
            options = options.select(kept).with_pass(~acts)
            zeros = scores.new_zeros(options.choices.total)
            scores = zeros.masked_scatter(options.choices.spread(acts), scores[kept])
        base = options.choices.spread(self.base(embedded.agents).squeeze(-1))
        return embedded.agent_rows, options, scores + base

    def forward(self, tensordict: TensorDictBase) -> TensorDictBase:
        agent_rows, options, values = self._values(tensordict)
        part = self._part
        outputs = (
            agent_rows.place(options.best(values.detach())),
            padded(agent_rows, part, options, values, ILLEGAL),
            agent_rows.place(options.choices.max(values).unsqueeze(-1)),
        )
        for key, value in zip(self.out_keys, outputs, strict=True):
            tensordict.set(key, value)
        return tensordict

    def policy(self, epsilon: float = 0.0) -> TensorDictModuleBase:
        """A policy that shares these weights and writes only ``"action"``.

        Each agent takes a random legal action with probability ``epsilon``, except under
        ``ExplorationType.DETERMINISTIC``. To anneal, call ``policy.epsilon.fill_(value)``.
        """
        if not 0 <= epsilon <= 1:
            raise ValueError(f"epsilon must be from 0 to 1, got {epsilon}.")
        return EpsilonGreedy(self, epsilon)


class EpsilonGreedy(TensorDictModuleBase):
    epsilon: Tensor

    def __init__(self, q: GraphQ, epsilon: float) -> None:
        super().__init__()
        self.q = q
        self.register_buffer("epsilon", torch.tensor(float(epsilon), device=q.base.bias.device))
        self.in_keys, self.out_keys = q.in_keys, q.out_keys[:1]

    @torch.no_grad()
    def forward(self, tensordict: TensorDictBase) -> TensorDictBase:
        agent_rows, options, values = self.q._values(tensordict)
        part = self.q._part
        part.require_options(agent_rows, options)
        if exploring():
            wandering = torch.rand(len(agent_rows), device=values.device) < self.epsilon
            values = torch.where(options.choices.spread(wandering), torch.rand_like(values), values)
        return tensordict.set(self.out_keys[0], part.place(agent_rows, options.best(values)))


class ContinuousQ(TensorDictModuleBase):
    """The value of each agent's continuous action, as ``"state_action_value"``."""

    def __init__(
        self,
        env_schema: EnvSchema,
        group: AgentGroup,
        encoder: nn.Module,
        readout: ReadoutFactory | None = None,
    ) -> None:
        super().__init__()
        self.trunk = Trunk(env_schema, group, encoder, pooled=True, readout=readout)
        width, actions = self.trunk.width, width_of([part.spec for part in group.parts])
        layers: list[nn.Module] = [nn.Linear(width + actions, 2 * width), nn.ReLU()]
        self.head = nn.Sequential(*layers, nn.Linear(2 * width, width), nn.ReLU())
        self.out = output_layer(width, 1)
        action_keys = [group.key("action", *part.path) for part in group.parts]
        self.in_keys = env_schema.in_keys(group) + action_keys
        self.out_keys = [group.key("state_action_value")]

    def forward(self, tensordict: TensorDictBase) -> TensorDictBase:
        embedded = self.trunk(tensordict)
        agent_rows = embedded.agent_rows
        inputs: list[Columns] = [embedded.agents]
        for part in agent_rows.group.parts:
            action = agent_rows.read(tensordict, "action", *part.path)
            inputs.append(as_columns(part.spec, action, embedded.agents.dtype))
        value = self.out(self.head(join(inputs)))
        return tensordict.set(self.out_keys[0], agent_rows.place(value))
