"""What the head of a later part knows of the choices before it."""

from __future__ import annotations

from dataclasses import replace

import torch
from torch import Tensor, nn

from graphrl.agents.dependence import Dependence
from graphrl.agents.legal import PASS, LegalActions
from graphrl.policy.features import join, project
from graphrl.policy.row_inputs import RowInputs
from graphrl.policy.trunk import Embedded, Trunk
from graphrl.ragged.kernels import count_each
from graphrl.ragged.segments import add_rows


class EarlierChoices(nn.Module):
    """Adds to an agent's embedding what it chose, and the edges that lead on from there.

    A part sees the whole chain that it depends on: its earlier part, that of this one, and so on.
    """

    def __init__(self, trunk: Trunk, dependence: Dependence) -> None:
        super().__init__()
        self._chain = [dependence]
        while (before := self._chain[-1].earlier.dependence) is not None:
            self._chain.append(before)
        self._inputs = [RowInputs(trunk, own.earlier.row_type) for own in self._chain]
        self.chosen = nn.ModuleList(nn.Linear(own.width, trunk.width) for own in self._inputs)
        self.links: nn.Linear | None = None
        if dependence.reads_links:
            assert dependence.edge_type is not None
            self._link_inputs = RowInputs(trunk, dependence.edge_type)
            self.links = nn.Linear(self._link_inputs.width, trunk.width)

    def forward(self, embedded: Embedded) -> Embedded:
        agents = embedded.agents
        for dependence, inputs, layer in zip(self._chain, self._inputs, self.chosen, strict=True):
            rows = dependence.chosen_rows(embedded.agent_rows)
            choosers = (rows != PASS).nonzero().squeeze(1)
            seen = project(layer, join(inputs.read(embedded, rows[choosers])))
            agents = agents + add_rows(seen, choosers, agents.shape[0])
        return replace(embedded, agents=agents)

    def by_option(self, embedded: Embedded, options: LegalActions) -> tuple[Embedded, Tensor]:
        """The agents' embeddings, and for each option the row of its own among them."""
        agent = options.choices.segment_ids
        if self.links is None:
            return embedded, agent
        edges, targets = self._chain[0].links_from_chosen(embedded.agent_rows, options)
        return self.with_links(embedded, agent, edges, targets)

    def with_links(
        self, embedded: Embedded, agent: Tensor, edges: Tensor, targets: Tensor
    ) -> tuple[Embedded, Tensor]:
        """The same from each option's ``agent``, and the option that each edge leads to."""
        links = project(self.links, join(self._link_inputs.read(embedded, edges)))
        options = agent.shape[0]
        count = count_each(targets, options).clamp(min=1).unsqueeze(1)
        own = embedded.agents.index_select(0, agent) + add_rows(links, targets, options) / count
        return replace(embedded, agents=own), torch.arange(options, device=agent.device)
