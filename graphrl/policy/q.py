"""Action values: of discrete options, of a continuous action, and of a team."""

from __future__ import annotations

from collections.abc import Mapping

import torch
from tensordict.nn import TensorDictModuleBase
from torch import Tensor, nn
from torchrl.envs import EnvBase

from graphrl.agents.core import AgentGroup, AgentRows
from graphrl.agents.groups import SingleAgent
from graphrl.agents.legal import LegalActions
from graphrl.agents.schema import EnvSchema
from graphrl.policy.actor import in_slots, padded
from graphrl.policy.choosing import epsilon_greedy, greedy
from graphrl.policy.columns import join, output_layer, project
from graphrl.policy.heads import HeadFactory
from graphrl.policy.policy import Policy
from graphrl.policy.steps import FlatSteps, GraphModule
from graphrl.policy.trunk import ReadoutFactory, Trunk, feature_reader, read_features


class GraphQ(GraphModule):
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
        env: EnvBase | EnvSchema,
        *,
        group: str | None = None,
        encoder: nn.Module | None = None,
        heads: Mapping[str, HeadFactory] | None = None,
        readout: ReadoutFactory | None = None,
    ) -> None:
        super().__init__()
        env_schema = EnvSchema.of(env)
        self.group = env_schema.group(group)
        self.network = Policy(
            env_schema, self.group, "q", encoder=encoder, heads=heads, readout=readout
        )
        self.in_keys = env_schema.in_keys(self.group)
        names = ("action", "action_value", "chosen_action_value")
        self.out_keys = [self.group.key(name) for name in names]

    def values(
        self, flat: FlatSteps, *, turns: bool = False
    ) -> tuple[AgentRows, LegalActions, Tensor]:
        """The present agents, their legal options as one list, and the value of each option.

        With ``turns``, an agent that waits has one option, which is to pass.
        """
        agents, encoded = flat.agents(self.network.trunk), flat.encoded(self.network.trunk)
        return agents, *self.network.action_values(agents, encoded, turns)

    def write(self, flat: FlatSteps, explore: bool) -> FlatSteps:
        agents, options, values = self.values(flat)
        outputs = (
            agents.place(options.best(values.detach())),
            padded(agents, self.group.parts[0], options, values),
            agents.place(options.choices.max(values).unsqueeze(-1)),
        )
        for key, value in zip(self.out_keys, outputs, strict=True):
            flat.steps.set(key, value)
        return flat

    def policy(self, epsilon: float = 0.0) -> TensorDictModuleBase:
        """A policy that shares these weights and writes only ``"action"``.

        Each agent takes a random legal action with probability ``epsilon``, except under
        ``ExplorationType.DETERMINISTIC``. To anneal, call ``policy.epsilon.fill_(value)``.
        """
        if not 0 <= epsilon <= 1:
            raise ValueError(f"epsilon must be from 0 to 1, got {epsilon}.")
        return QActor(self, epsilon)


class QActor(GraphModule):
    """Acts on the values of a :class:`GraphQ`."""

    epsilon: Tensor

    def __init__(self, q: GraphQ, epsilon: float) -> None:
        super().__init__()
        self.q = q
        device = q.network.trunk.mix.weight.device
        self.register_buffer("epsilon", torch.tensor(float(epsilon), device=device))
        self.in_keys, self.out_keys = q.in_keys, q.out_keys[:1]

    @torch.no_grad()
    def write(self, flat: FlatSteps, explore: bool) -> FlatSteps:
        network, choose = self.q.network, epsilon_greedy(self.epsilon) if explore else greedy
        agents = flat.agents(network.trunk)
        decision = network.act(agents, flat.encoded(network.trunk), choose)
        flat.steps.set(self.out_keys[0], in_slots(agents, decision.values))
        return flat


class ContinuousQ(nn.Module):
    """The value of each agent's continuous action."""

    def __init__(
        self,
        env_schema: EnvSchema,
        group: AgentGroup,
        encoder: nn.Module,
        readout: ReadoutFactory | None = None,
    ) -> None:
        super().__init__()
        self.trunk = Trunk(env_schema, group, encoder, pooled=True, readout=readout)
        width, actions = self.trunk.width, sum(part.spec.shape.numel() for part in group.parts)
        layers: list[nn.Module] = [nn.Linear(width + actions, 2 * width), nn.ReLU()]
        self.head = nn.Sequential(*layers, nn.Linear(2 * width, width), nn.ReLU())
        self.out = output_layer(width, 1)

    def embed(self, flat: FlatSteps) -> Tensor:
        """``[agents, width]``, which serves for any number of actions."""
        return self.trunk(flat.agents(self.trunk), flat.encoded(self.trunk)).hidden

    def forward(self, hidden: Tensor, action: Tensor) -> Tensor:
        """``[agents]`` values of an ``[agents, values]`` action, whose parts are side by side."""
        return self.out(self.head(torch.cat([hidden, action.to(hidden.dtype)], 1))).squeeze(-1)


class MonotonicMixer(nn.Module):
    """QMIX's value of a team. An agent's weights come from its node, so their number is free."""

    def __init__(
        self,
        env_schema: EnvSchema,
        group: AgentGroup,
        encoder: nn.Module,
        readout: ReadoutFactory | None = None,
    ) -> None:
        super().__init__()
        self.trunk = Trunk(env_schema, SingleAgent(()), encoder, readout=readout)
        self.group, width = group, self.trunk.width
        self.own_features = feature_reader(env_schema, group, encoder)
        personal = self.trunk.widths[group.node_type] + sum(self.own_features.widths.values())
        self.agent_weights = nn.Linear(personal + width, width)
        self.team_weights = nn.Linear(width, 2 * width)
        self.base = nn.Sequential(nn.Linear(width, width), nn.ReLU(), output_layer(width, 1))

    def normalize(self, users_code: bool) -> None:
        self.trunk.normalize(users_code)
        self.own_features.normalize(users_code)

    def forward(self, flat: FlatSteps, agents: AgentRows, values: Tensor) -> Tensor:
        """From ``[agents]`` values to ``[steps]`` ones. Only the agents that act count."""
        encoded = flat.encoded(self.trunk)
        state = self.trunk(flat.agents(self.trunk), encoded).hidden
        inputs = [encoded[self.group.node_type][agents.node], state[agents.graph]]
        features = read_features(self.own_features, agents, state.dtype)
        shares = project(self.agent_weights, join([*inputs, *features])).abs()
        bias, weights = self.team_weights(state).chunk(2, -1)
        hidden = bias.index_add(
            0, agents.graph, shares * values.where(agents.acts, 0).unsqueeze(-1)
        )
        return (nn.functional.elu(hidden) * weights.abs()).mean(-1) + self.base(state).squeeze(-1)
