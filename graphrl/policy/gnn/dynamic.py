"""The light network that adds the changing fields to the embeddings of the static ones."""

from __future__ import annotations

from collections.abc import Collection, Mapping

import torch
from torch import Tensor, nn

from graphrl.policy.gnn.embedding import FieldEmbedding, Reading, States, each, updated
from graphrl.policy.gnn.inputs import Inputs, Route
from graphrl.ragged.kernels import count_each
from graphrl.ragged.segments import add_rows
from graphrl.specs.fields import GraphSchema, Key


class DynamicNetwork(FieldEmbedding):
    """A node sees its own fields, those of its edges, the context, and the mean of its graph."""

    def __init__(
        self,
        schema: GraphSchema,
        keys: Collection[Key],
        widths: Mapping[Key, int],
        routes: list[Route],
        hidden: int,
    ) -> None:
        super().__init__()
        routes = [r for r in routes if any(f.key in keys for f in schema.edges[r.edge_type])]
        self._add_inputs(schema, keys, widths, routes, hidden)
        self._add_references_and_edges(range(len(routes)))
        self.summary = nn.Linear(hidden * len(schema.nodes), hidden)
        self.updates = nn.ModuleList(nn.Linear(hidden, hidden) for _ in schema.nodes)
        self.norms = nn.ModuleList(nn.LayerNorm(hidden) for _ in schema.nodes)

    def forward(self, reading: Reading, static: States) -> States:
        graphs, state = reading.graphs, self._embed(reading, static)
        activated = {name: own.relu() for name, own in state.items()}
        means = [_mean_by_graph(graphs, name, own) for name, own in activated.items()]
        summary, state = self.summary(torch.cat(means, 1)), updated(state, self.updates, activated)
        state = {name: own.add_(graphs.at_nodes(summary, name)) for name, own in state.items()}
        return each(self.norms, state)


def _mean_by_graph(graphs: Inputs, node_type: str, values: Tensor) -> Tensor:
    batch = graphs.batch[node_type]
    if batch is None:
        return values.sum(0, keepdim=True) / max(values.shape[0], 1)
    sizes = count_each(batch, graphs.count).clamp(min=1).unsqueeze(1)
    return add_rows(values, batch, graphs.count) / sizes
