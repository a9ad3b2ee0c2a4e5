"""Each agent's own features as input columns."""

from __future__ import annotations

import torch
from torch import nn

from graphrl.agents.groups import AgentGroup
from graphrl.agents.hiding import feature_name
from graphrl.agents.rows import AgentRows
from graphrl.agents.schema import EnvSchema
from graphrl.policy.features import Columns
from graphrl.policy.field_modules import FieldModules
from graphrl.policy.gnn.encoder import GraphEncoder
from graphrl.policy.probing import warn_if_batch_dependent


class OwnFeatures(FieldModules):
    """A field gets the module that a ``GraphEncoder``'s ``fields`` names for it."""

    def __init__(self, env_schema: EnvSchema, group: AgentGroup, encoder: nn.Module) -> None:
        factories = encoder._field_factories if isinstance(encoder, GraphEncoder) else {}
        known = [".".join(field.key) for field in env_schema.graph.fields]
        known += [feature_name(p) for g in env_schema.groups for p in g.observation]
        if unknown := factories.keys() - known:
            raise ValueError(f"fields names {min(unknown)!r}, which is not one of {known}.")
        rows = {("observation", *path): row for path, row in group.observation.items()}
        super().__init__(rows, factories, str(group.name))
        warn_if_batch_dependent(self)
        self.width = sum(self.widths.values())

    def read(self, agents: AgentRows, dtype: torch.dtype) -> list[Columns]:
        return [self.columns(key, agents.features[key[1:]], dtype) for key in self.rows]
