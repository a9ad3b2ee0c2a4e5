"""The GNN that RLlib's module and Stable-Baselines3's extractor share."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn
from torchrl.envs import EnvBase

from graphrl.agents.groups import AgentGroup
from graphrl.agents.schema import EnvSchema
from graphrl.algorithms.networks import NetworkOptions, Networks
from graphrl.envs.base import close
from graphrl.integrations.padded import PaddedFormat, mask_key
from graphrl.policy.heads import DefaultHead
from graphrl.policy.trunk import Trunk


class PaddedNetwork(nn.Module):
    """From padded observations to an embedding of each one's agent, and scores for a selection.

    Attributes:
        width: that of the embeddings.
        options: the number of scores. It is 0 unless the action is one selection.
    """

    def __init__(self, space: Any, env: Any, group: str | None, encoder: Any) -> None:
        super().__init__()
        env_schema = _schema_of(env)
        own = env_schema.group(group)
        self.format = _format_of(space, env_schema, own)
        made = Networks(env_schema, NetworkOptions(encoder), shared_groups=False).encoder(own)
        self.trunk = Trunk(env_schema, own, made)
        self.trunk.warn_of_unseen_types()
        self.width, self.options, self.head = self.trunk.width, 0, None
        if own.parts[0].kind == "selection" and not own.parts[0].path:
            self.options = int(self.format.actions.space.n)
            self.head = DefaultHead(self.trunk, own.parts[0])

    def forward(self, observations: Mapping[str, Tensor]) -> tuple[Tensor, Tensor]:
        """``[batch, width]`` and ``[batch, options]``. What is gone or illegal has zeros."""
        embedded = self.trunk(self.format.steps(observations))
        agents = embedded.agent_rows
        table = embedded.agents.new_zeros(len(agents), self.options)
        if self.head is not None:
            legal, scores = self.head.scores(embedded)
            table = table.index_put((legal.choices.segment_ids, legal.action), scores.to(table))
            table = table * agents.take(observations["action_mask"].view(*agents.shape, -1))
        features, table = (agents.in_slots(own).flatten(1) for own in (embedded.agents, table))
        return features, table


def _schema_of(env: Any) -> EnvSchema:
    if isinstance(env, EnvBase) or not callable(env):
        return EnvSchema.of(env)
    env_schema = EnvSchema.of(made := env())
    close(made)
    return env_schema


def _format_of(space: Any, env_schema: EnvSchema, group: AgentGroup) -> PaddedFormat:
    shapes = {name: box.shape for name, box in getattr(space, "spaces", {}).items()}
    keys = {own: mask_key(env_schema, own) for own in env_schema.graph.row_types}
    if set(keys.values()) <= shapes.keys():
        format = PaddedFormat(env_schema, group, {own: shapes[key][0] for own, key in keys.items()})
        if shapes == {name: box.shape for name, box in format.space.items()}:
            return format
    raise ValueError(
        "The observations must be those that to_gymnasium or to_pettingzoo, with max_nodes and "
        f"max_edges, gives for this env and group. They are {shapes or space}."
    )
