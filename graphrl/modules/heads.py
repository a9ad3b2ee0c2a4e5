"""From embeddings to a score per legal option, or to the parameters of a normal."""

from __future__ import annotations

import torch
from torch import Tensor, nn

from graphrl.actions.env_schema import ActionPart
from graphrl.actions.legal import LegalActions
from graphrl.modules.added import fill_added_weights
from graphrl.modules.features import (
    Columns,
    as_columns,
    join,
    output_layer,
    pointed_at,
    project,
    width_of,
)
from graphrl.modules.normals import Clamped, Squashed, open_side
from graphrl.modules.trunk import Embedded, Trunk


class _Rows(nn.Module):
    """Describes chosen nodes or edges of one type, as seen by an agent."""

    def __init__(self, trunk: Trunk, owner: str | tuple[str, str, str]) -> None:
        super().__init__()
        self.owner = owner
        self.ends = [owner] if isinstance(owner, str) else [owner[0], owner[2]]
        self.fields = [] if isinstance(owner, str) else trunk.env_schema.graph.edges[owner]
        inputs = sum(trunk.widths[end] for end in self.ends)
        self.rows = nn.Linear(inputs + width_of([f.row for f in self.fields]), trunk.width)
        self.agents = nn.Linear(trunk.width, trunk.width, bias=False)
        self.pointers = [field for field in self.fields if field.target]
        pointed = sum(trunk.widths[str(f.target)] * f.row.shape.numel() for f in self.pointers)
        self.references = nn.Linear(pointed, trunk.width, bias=False) if pointed else None
        self.register_load_state_dict_pre_hook(fill_added_weights)

    def forward(self, embedded: Embedded, rows: Tensor, agent: Tensor) -> Tensor:
        graphs = embedded.agent_rows.graphs
        nodes = rows.unsqueeze(0)
        if not isinstance(self.owner, str):
            nodes = graphs.values[graphs.schema.edge_index[self.owner].key][:, rows]
        inputs: list[Columns] = [
            embedded.nodes[e].index_select(0, n) for e, n in zip(self.ends, nodes, strict=True)
        ]
        dtype = self.rows.weight.dtype
        inputs += [as_columns(f.row, graphs.values[f.key][rows], dtype) for f in self.fields]
        hidden = project(self.rows, join(inputs))
        if self.references is not None:
            pointed = [
                pointed_at(embedded.nodes[str(field.target)], graphs.values[field.key][rows])
                for field in self.pointers
            ]
            hidden = hidden + self.references(torch.cat(pointed, 1))
        return torch.relu(hidden + self.agents(embedded.agents).index_select(0, agent))


class Head(nn.Module):
    """The outputs for one part of an action."""

    def __init__(self, trunk: Trunk, part: ActionPart) -> None:
        super().__init__()
        self.part = part
        width = trunk.width
        self.hidden = nn.Linear(width, width) if part.owner is None else _Rows(trunk, part.owner)
        per_value = 1 if part.selects else part.choices or 2
        self.out = output_layer(width, part.format.row.shape.numel() * per_value)
        # Zero in a policy from the first release, which clamps an action at a single bound.
        half_open = part.continuous and bool(open_side(part).any())
        self.register_buffer("smooth_bounds", torch.ones(()) if half_open else None)
        self.register_load_state_dict_pre_hook(fill_added_weights)

    smooth_bounds: Tensor | None

    def _output(self, hidden: Tensor) -> Tensor:
        """In at least float32, since sampling in bfloat16 is biased."""
        out = self.out(hidden)
        return out.to(torch.promote_types(out.dtype, torch.float32))

    def _per_unit(self, embedded: Embedded) -> Tensor:
        if self.part.owner is None:
            return self._output(self.hidden(embedded.agents).relu())
        rows = embedded.agent_rows.graphs.segments[self.part.owner]
        every = torch.arange(rows.total, device=rows.ptr.device)
        return self._output(self.hidden(embedded, every, rows.owner))

    def scores(self, embedded: Embedded) -> tuple[LegalActions, Tensor]:
        """The legal options of a discrete part, and a score for each."""
        options = embedded.agent_rows.options(self.part)
        if self.part.selects:
            hidden = self.hidden(embedded, options.source, options.choices.owner)
            return options, self._output(hidden).squeeze(-1)
        return options, self._per_unit(embedded).reshape(-1).index_select(0, options.source)

    def normal(self, embedded: Embedded) -> Squashed:
        """The distribution of a continuous part, with ``[units, values]`` parameters."""
        loc, raw = self._per_unit(embedded).chunk(2, -1)
        clamps = self.smooth_bounds is not None and not self.smooth_bounds
        return (Clamped if clamps else Squashed)(self.part, loc, nn.functional.softplus(raw) + 1e-3)
