"""The GNN that RLlib's module and Stable-Baselines3's extractor share."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import TypeAlias

from gymnasium import Space
from torch import Tensor, nn
from torchrl.envs import EnvBase

from graphrl.agents.core import AgentGroup
from graphrl.agents.schema import EnvSchema
from graphrl.envs.base import close
from graphrl.integrations.padded import PaddedFormat, mask_key
from graphrl.policy.networks import EncoderChoice, NetworkOptions, Networks
from graphrl.policy.steps import FlatSteps

EnvSource: TypeAlias = EnvBase | Callable[[], EnvBase]


class PaddedNetwork(nn.Module):
    """Runs a :class:`Policy` on padded observations. The framework chooses from its outputs.

    Attributes:
        width: that of an agent's embedding.
        options: the size of the action space if the action is one selection, and else 0.
    """

    def __init__(
        self, space: Space, env: EnvSource, group: str | None, encoder: EncoderChoice
    ) -> None:
        super().__init__()
        env_schema = _schema_of(env)
        networks = Networks(env_schema, NetworkOptions(encoder), shared_groups=False)
        self.policy = networks.actor(env_schema.group(group), share=None).network
        self.format = _format_of(space, env_schema, self.policy.group)
        self.width, part = self.policy.trunk.width, self.policy.group.parts[0]
        is_selection = part.kind == "selection" and not part.path
        self.options = int(self.format.actions.space.n) if is_selection else 0

    def forward(self, observations: Mapping[str, Tensor]) -> tuple[Tensor, Tensor]:
        """Each agent's ``[width]`` embedding, and the outputs of the head if there is one.

        A selection has a score for each action. What is gone or illegal has zeros.
        """
        flat, trunk = FlatSteps(self.format.steps(observations)), self.policy.trunk
        agents = flat.agents(trunk)
        distribution = self.policy.distribution(agents, flat.encoded(trunk))
        embedded = distribution.embedded
        outputs = embedded.hidden.new_zeros(len(agents), self.options)
        for choice in distribution.independent.values():
            if self.options:
                legal, scores = choice.head.scores(embedded)
                outputs = outputs.index_put(
                    (legal.choices.segment_ids, legal.action), scores.to(outputs)
                )
                outputs = outputs * agents.take(observations["action_mask"].view(*agents.shape, -1))
            else:
                outputs = choice.head.unit_outputs(embedded)
        return agents.in_slots(embedded.hidden).flatten(1), agents.in_slots(outputs).flatten(1)


def _schema_of(env: EnvSource) -> EnvSchema:
    if isinstance(env, EnvBase) or not callable(env):
        return EnvSchema.of(env)
    env_schema = EnvSchema.of(made := env())
    close(made)
    return env_schema


def _format_of(space: Space, env_schema: EnvSchema, group: AgentGroup) -> PaddedFormat:
    shapes = {name: box.shape for name, box in getattr(space, "spaces", {}).items()}
    keys = {rows: mask_key(env_schema, rows) for rows in env_schema.graph.row_types}
    if set(keys.values()) <= shapes.keys():
        format = PaddedFormat(
            env_schema, group, {rows: shapes[key][0] for rows, key in keys.items()}
        )
        if shapes == {name: box.shape for name, box in format.space.items()}:
            return format
    raise ValueError(
        "The observations must be those that to_gymnasium or to_pettingzoo, with max_nodes and "
        f"max_edges, gives for this env and group. They are {shapes or space}."
    )
