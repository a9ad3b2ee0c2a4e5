"""What a head knows of the nodes or edges that an action is about."""

from __future__ import annotations

import torch
from torch import Tensor, nn

from graphrl.policy.added import fill_added_weights
from graphrl.policy.features import Columns, join, pointed_at, project
from graphrl.policy.trunk import Embedded, Trunk
from graphrl.specs.fields import RowType


class RowInputs:
    """A node is its embedding. An edge is those of its ends, its fields, and its own if any."""

    def __init__(self, trunk: Trunk, row_type: RowType) -> None:
        self.row_type, graph = row_type, trunk.env_schema.graph
        self.fields = [] if isinstance(row_type, str) else graph.edges[row_type]
        self._readers = {field.key: trunk.reader_of(field.key) for field in self.fields}
        self.width = trunk.widths.get(row_type, 0)
        self.width += sum(reader.widths[key] for key, reader in self._readers.items())
        if isinstance(row_type, tuple):
            self.width += trunk.widths[row_type[0]] + trunk.widths[row_type[2]]
        pointers = [field for field in self.fields if field.target]
        self.pointed_width = sum(trunk.widths[f.target] * f.row.shape.numel() for f in pointers)

    def read(self, embedded: Embedded, rows: Tensor, lookups: bool = True) -> list[Columns]:
        graphs, dtype = embedded.agent_rows.graphs, embedded.agents.dtype
        columns: list[Columns] = []
        if isinstance(self.row_type, tuple):
            ends = graphs.edges(self.row_type)[:, rows]
            for node_type, nodes in zip(self.row_type[::2], ends, strict=True):
                columns.append(embedded.rows[node_type].index_select(0, nodes))
        if (own := embedded.rows.get(self.row_type)) is not None:
            takes_all = rows is graphs.segments[self.row_type].all_rows
            columns.append(own if takes_all else own.index_select(0, rows))
        for key, reader in self._readers.items():
            columns.append(reader.columns(key, graphs.values[key][rows], dtype, lookups))
        return columns

    def pointed_at(self, embedded: Embedded, rows: Tensor) -> list[Tensor]:
        """The nodes in the ``NodeIndex`` fields of these edges."""
        values = embedded.agent_rows.graphs.values
        return [
            pointed_at(embedded.rows[f.target], values[f.key][rows])
            for f in self.fields
            if f.target
        ]


class RowLayer(nn.Module):
    """A linear layer on a row and the agent that sees it, which runs once for each agent."""

    def __init__(self, trunk: Trunk, row_type: RowType) -> None:
        super().__init__()
        self.inputs = RowInputs(trunk, row_type)
        self.rows = nn.Linear(self.inputs.width, trunk.width)
        self.agents = nn.Linear(trunk.width, trunk.width, bias=False)
        pointed = self.inputs.pointed_width
        self.references = nn.Linear(pointed, trunk.width, bias=False) if pointed else None
        self.register_load_state_dict_pre_hook(fill_added_weights)

    def forward(self, embedded: Embedded, rows: Tensor, agent: Tensor) -> Tensor:
        hidden = project(self.rows, join(self.inputs.read(embedded, rows)))
        if self.references is not None:
            hidden = hidden + self.references(torch.cat(self.inputs.pointed_at(embedded, rows), 1))
        return hidden + self.agents(embedded.agents).index_select(0, agent)
