"""From a TensorDict to one embedding per agent: the part that all our modules share."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch
from tensordict import TensorDict, TensorDictBase
from torch import Tensor, nn

from graphrl.data.collate import Graphs
from graphrl.data.layout import Group, Layout
from graphrl.data.options import Deciders
from graphrl.data.schema import NODE
from graphrl.data.stacks import Blocks
from graphrl.modules.convs import warn_if_batch_dependent
from graphrl.modules.encoder import GraphEncoder
from graphrl.modules.features import as_columns, join, width_of
from graphrl.modules.reuse import once


@dataclass
class Embedded:
    """The embeddings of a batch: ``nodes`` by type, and ``agents`` with a row per decider."""

    deciders: Deciders
    nodes: dict[str, Tensor]
    agents: Tensor


class Trunk(nn.Module):
    """Runs the encoder, and reads out each agent's node and own features.

    The single agent, and each agent if ``pooled``, also sees a summary of the whole graph.
    """

    def __init__(
        self, layout: Layout, group: Group, encoder: nn.Module | None, pooled: bool = False
    ) -> None:
        super().__init__()
        self.layout, self.group = layout, group
        self.encoder = GraphEncoder(layout.spec) if encoder is None else encoder
        warn_if_batch_dependent(self.encoder)
        self.widths = self._probe()
        self.width = max(*self.widths.values(), 16)
        self.pooled = pooled or group.name is None
        own = [] if group.observation is None else [group.observation]
        inputs = 0 if group.node_type is None else self.widths[group.node_type] + width_of(own)
        if self.pooled:
            context = width_of([field.row for field in layout.schema.context])
            inputs += inputs + sum(width + 1 for width in self.widths.values()) + context
        self.readout = nn.Sequential(nn.Linear(inputs, self.width), nn.ReLU())

    def _probe(self) -> dict[str, int]:
        """Learn the widths of any encoder by running it once."""
        parameter = next(self.encoder.parameters(), None)
        modes = {module: module.training for module in self.encoder.modules()}
        with torch.random.fork_rng(devices=[]):
            sample = TensorDict({self.layout.key: self.layout.spec.rand([2])}, [2])
        graphs = self._graphs(sample if parameter is None else sample.to(parameter.device))
        self.encoder.eval()
        with torch.no_grad():
            nodes = self._encode(graphs)
        for module, training in modes.items():
            module.training = training
        return {name: embedding.shape[1] for name, embedding in nodes.items()}

    def _graphs(self, td: TensorDictBase) -> Graphs:
        try:
            return self._read(td)
        except ValueError as error:
            if "is missing" in str(error):
                error.add_note("The module was built for an env with another graph spec.")
            raise

    def _read(self, td: TensorDictBase) -> Graphs:
        schema, blocks = self.layout.schema, Blocks.of(td).child(self.layout.key)
        parents = [blocks.child(field.key[:-1]) for field in schema.fields]
        if any(parent.position is not None for parent in parents):
            return Graphs(schema, blocks)
        leaves = [
            p.tds[0].get(f.key[-1], None) for p, f in zip(parents, schema.fields, strict=True)
        ]
        return once("graphs", leaves, lambda: Graphs(schema, blocks))

    def _encode(self, graphs: Graphs) -> dict[str, Tensor]:
        out: Any = self.encoder(graphs.data)
        nodes = out if isinstance(out, dict) else {NODE: out}
        for name in graphs.schema.nodes:
            rows, found = graphs.segments[name].total, nodes.get(name)
            if not isinstance(found, Tensor) or found.ndim != 2 or len(found) != rows:
                raise ValueError(
                    "An encoder must return [nodes, width] embeddings, in a dict by node type "
                    f"for a typed graph. For {rows} {name!r} rows it gave "
                    f"{list(found.shape) if isinstance(found, Tensor) else found!r}."
                )
        return {name: nodes[name] for name in graphs.schema.nodes}

    def deciders(self, td: TensorDictBase) -> Deciders:
        return Deciders(td, self._graphs(td), self.group)

    def forward(self, td: TensorDictBase) -> Embedded:
        graphs, group = self._graphs(td), self.group
        nodes = once("nodes", [graphs, self.encoder], lambda: self._encode(graphs), learned=True)
        deciders = Deciders(td, graphs, group)
        inputs = []
        if group.node_type is not None:
            inputs.append(nodes[group.node_type].index_select(0, deciders.node))
            if group.observation is not None:
                inputs.append(as_columns(group.observation, deciders.read("observation")))
        if self.pooled:
            summary = [mean_over_team(deciders, join(inputs))] if inputs else []
            for name, embedding in nodes.items():
                rows = graphs.segments[name]
                # The count saturates, so that graphs larger than any in training look familiar.
                summary += [rows.mean(embedding), (rows.lengths / (rows.lengths + 16))[:, None]]
            summary += [as_columns(f.row, graphs.values[f.key]) for f in graphs.schema.context]
            inputs.append(join(summary).index_select(0, deciders.graph))
        return Embedded(deciders, nodes, self.readout(join(inputs)))


def mean_over_team(deciders: Deciders, values: Tensor) -> Tensor:
    """The mean of ``[agents, width]`` values over each graph's living agents."""
    weights = deciders.alive.unsqueeze(-1).to(values.dtype)
    total = values.new_zeros(deciders.graphs.count, values.shape[1] + 1)
    total = total.index_add(0, deciders.graph, torch.cat([values * weights, weights], 1))
    return total[:, :-1] / total[:, -1:].clamp(min=1)
