"""From the action values of any number of agents to the team's."""

from __future__ import annotations

import torch
from tensordict import TensorDictBase
from tensordict.nn import TensorDictModule
from torch import nn

from graphrl.agents.groups import AgentGroup, SingleAgent
from graphrl.agents.rows import AgentRows
from graphrl.agents.schema import EnvSchema
from graphrl.policy.features import join, output_layer, project
from graphrl.policy.own_features import OwnFeatures
from graphrl.policy.pooling import ReadoutFactory
from graphrl.policy.trunk import Trunk

TEAM_VALUE = "chosen_action_value"


class SumMixer(TensorDictModule):
    """VDN: the sum over the agents that act."""

    def __init__(self, group: AgentGroup) -> None:
        keys = [group.key("chosen_action_value"), group.key("mask")]
        super().__init__(_masked_sum, keys, [TEAM_VALUE])


def _masked_sum(values: torch.Tensor, mask: torch.Tensor) -> torch.Tensor:
    return values.where(mask.unsqueeze(-1), 0).sum(-2)


class MonotonicMixer(TensorDictModule):  # QMixerLoss takes no other kind of module
    """QMIX. An agent's weights come from its own node, so none depends on the agent count."""

    def __init__(
        self,
        env_schema: EnvSchema,
        group: AgentGroup,
        encoder: nn.Module,
        *,
        readout: ReadoutFactory | None = None,
    ) -> None:
        trunk = Trunk(env_schema, SingleAgent(()), encoder, readout=readout)
        super().__init__(
            trunk, [group.key("chosen_action_value"), *env_schema.in_keys(group)], [TEAM_VALUE]
        )
        self._group, width = group, trunk.width
        self.own_features = OwnFeatures(env_schema, group, encoder)
        self.agent_weights = nn.Linear(
            trunk.widths[group.node_type] + self.own_features.width + width, width
        )
        self.team_weights = nn.Linear(width, 2 * width)
        self.base = nn.Sequential(nn.Linear(width, width), nn.ReLU(), output_layer(width, 1))

    def normalize(self, users_code: bool) -> None:
        self.module.normalize(users_code)
        self.own_features.normalize(users_code)

    def forward(self, tensordict: TensorDictBase) -> TensorDictBase:
        embedded, group = self.module(tensordict), self._group
        state, agents = (
            embedded.agents,
            AgentRows.from_steps(tensordict, embedded.agent_rows.graphs, group),
        )
        inputs = [embedded.rows[group.node_type][agents.node], state[agents.graph]]
        inputs += self.own_features.read(agents, state.dtype)
        values = agents.read(tensordict, "chosen_action_value").where(agents.acts.unsqueeze(-1), 0)
        bias, weights = self.team_weights(state).chunk(2, -1)
        shares = project(self.agent_weights, join(inputs)).abs()
        hidden = bias.index_add(0, agents.graph, shares * values)
        team = (nn.functional.elu(hidden) * weights.abs()).mean(-1, keepdim=True) + self.base(state)
        return tensordict.set(TEAM_VALUE, embedded.agent_rows.place(team))
