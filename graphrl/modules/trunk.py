"""From a TensorDict to one embedding per agent: the part that all our modules share."""

from __future__ import annotations

import warnings
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from tensordict import TensorDict, TensorDictBase
from tensordict.utils import is_non_tensor
from torch import Tensor, nn

from graphrl.actions.env_schema import EnvSchema
from graphrl.actions.legal import AgentRows
from graphrl.batching.collate import Graphs
from graphrl.modules.added import fill_added_weights
from graphrl.modules.encoder_inputs import argument_names, call_encoder
from graphrl.modules.features import (
    Columns,
    as_columns,
    join,
    mix_rows,
    pointed_at,
    project,
    width_of,
)
from graphrl.modules.gnn.encoder import GraphEncoder
from graphrl.modules.probing import evaluating, warn_if_batch_dependent
from graphrl.modules.reuse import once
from graphrl.ragged.segments import add_rows
from graphrl.specs.fields import NODE
from graphrl.specs.groups import AgentGroup
from graphrl.specs.leaves import NodeIndex
from graphrl.specs.stacks import FlatStack


@dataclass
class Embedded:
    """The embeddings of a batch: ``nodes`` by type, and ``agents`` with a row per decider."""

    agent_rows: AgentRows
    nodes: dict[str, Tensor]
    agents: Tensor


class Trunk(nn.Module):
    """Runs the encoder, and reads out each agent's node and own features.

    The single agent, and each agent if ``pooled``, also sees a summary of the whole graph.
    """

    def __init__(
        self,
        env_schema: EnvSchema,
        group: AgentGroup,
        encoder: nn.Module | None,
        pooled: bool = False,
    ) -> None:
        super().__init__()
        self.env_schema, self.group = env_schema, group
        self.encoder = GraphEncoder(env_schema.spec) if encoder is None else encoder
        self.pooled = pooled or group.name is None
        warn_if_batch_dependent(self.encoder)
        self._arguments = argument_names(self.encoder, env_schema.graph, self._fields_read_later())
        self.widths = self._probe()
        self.width = max(*self.widths.values(), 16)
        own = [] if group.observation is None else [group.observation]
        inputs = 0 if group.node_type is None else self.widths[group.node_type] + width_of(own)
        if self.pooled:
            context = width_of([field.row for field in env_schema.graph.context])
            inputs += inputs + sum(width + 1 for width in self.widths.values()) + context
        self.readout: Any = nn.Sequential(nn.Linear(inputs, self.width), nn.ReLU())
        self._pointers = [f for f in env_schema.graph.context if f.target and self.pooled]
        pointed = sum(self.widths[str(f.target)] * f.row.shape.numel() for f in self._pointers)
        self._observed_type = None
        if isinstance(group.observation, NodeIndex):
            name = group.observation.node_type or (
                group.node_type if env_schema.graph.heterogeneous else None
            )
            self._observed_type = env_schema.graph.node_type(name, f"{group.label}'s observation")
            pointed += self.widths[self._observed_type] * group.observation.shape.numel()
        self.references = nn.Linear(pointed, self.width, bias=False) if pointed else None
        self.register_load_state_dict_pre_hook(fill_added_weights)

    def _fields_read_later(self) -> set[str]:
        """The fields that reach the output without the encoder."""
        schema, parts = self.env_schema.graph, self.group.parts
        fields = [part.mask_field for part in parts if part.mask_field is not None]
        fields += [field for part in parts for field in schema.edges.get(part.owner, [])]
        fields += schema.context if self.pooled else []
        return {field.key[-1] for field in fields}

    def warn_of_unseen_types(self) -> None:
        """An agent sees its own node and its options. Other types must send messages there."""
        if self.pooled or not isinstance(self.encoder, GraphEncoder) or not self.encoder.convs:
            return
        seen = {self.group.node_type, self._observed_type}
        for part in self.group.parts:
            seen |= set(part.owner[::2]) if isinstance(part.owner, tuple) else {part.owner}
        reached = self.encoder._types_behind({name for name in seen if name is not None})
        if unseen := sorted(self.env_schema.graph.nodes.keys() - reached):
            warnings.warn(
                f"{self.group.label} cannot see the {unseen} nodes, as no messages reach it from "
                "there. Add edges, or give the encoder reverse=True or more depth.",
                stacklevel=3,
            )

    def _probe(self) -> dict[str, int]:
        """Learn the widths of any encoder by running it once."""
        weight = next(self.encoder.parameters(), torch.empty(0))
        with torch.random.fork_rng(devices=[]):
            sample = TensorDict({self.env_schema.key: self.env_schema.spec.rand([2])}, [2])
        graphs = self.env_schema.read_graphs(sample).to(weight.device)
        try:
            with evaluating(self.encoder):
                nodes = self._encode(graphs, weight.dtype)
        except Exception as error:
            shapes = {".".join(key): list(value.shape) for key, value in graphs.values.items()}
            given = "the PyG batch" if self._arguments is None else ", ".join(self._arguments)
            error.add_note(f"The encoder was called with {given}. The shapes were {shapes}.")
            raise
        if not isinstance(self.encoder, GraphEncoder):  # that one has tried its layers
            self._warn_if_graphs_mix(sample, nodes, weight)
        return {name: embedding.shape[1] for name, embedding in nodes.items()}

    def _warn_if_graphs_mix(
        self, sample: TensorDictBase, nodes: dict[str, Tensor], weight: Tensor
    ) -> None:
        first = self.env_schema.read_graphs(sample[:1]).to(weight.device)
        with evaluating(self.encoder):
            alone = self._encode(first, weight.dtype)
        for name, own in alone.items():
            if not torch.allclose(own, nodes[name][: len(own)], 0.02, 0.02, equal_nan=True):
                warnings.warn(
                    "The encoder's output for a graph depends on the other graphs of its batch, so "
                    "it will differ between collection and training. Pass `batch` to its "
                    "normalisation and pooling.",
                    stacklevel=4,
                )
                return

    def _graphs(self, td: TensorDictBase) -> Graphs:
        device = self.readout[0].weight.device
        try:
            return once(
                f"graphs on {device}",
                self._leaves(td),
                lambda: self.env_schema.read_graphs(td).to(device),
            )
        except ValueError as error:
            if "is missing" in str(error):
                error.add_note("The module was built for an env with another graph spec.")
            raise

    def _leaves(self, td: TensorDictBase) -> list[Any] | None:
        """The tensors that hold the graphs, if they are the same objects at each reading."""
        schema, stack = self.env_schema.graph, FlatStack.of(td)
        if is_non_tensor(stack.first(self.env_schema.key)):
            return None
        graphs = stack.child(self.env_schema.key)
        parents = [graphs.child(field.key[:-1]) for field in schema.fields]
        if any(parent.position is not None for parent in parents):
            return None
        return [p.tds[0].get(f.key[-1], None) for p, f in zip(parents, schema.fields, strict=True)]

    def _encode(self, graphs: Graphs, dtype: torch.dtype) -> dict[str, Tensor]:
        out = call_encoder(self.encoder, self._arguments, graphs, dtype)
        nodes = out if isinstance(out, dict) else {NODE: out}
        for name in graphs.schema.nodes:
            rows, found = graphs.segments[name].total, nodes.get(name)
            if not isinstance(found, Tensor) or found.ndim != 2 or len(found) != rows:
                raise ValueError(
                    "An encoder must return [nodes, width] embeddings, in a dict by node type "
                    f"for a heterogeneous graph. For {rows} {name!r} rows it gave "
                    f"{list(found.shape) if isinstance(found, Tensor) else found!r}."
                )
        return {name: nodes[name] for name in graphs.schema.nodes}

    def forward(self, td: TensorDictBase) -> Embedded:
        graphs, group, dtype = self._graphs(td), self.group, self.readout[0].weight.dtype
        encode = partial(self._encode, graphs, dtype)
        nodes = once("nodes", [graphs, self.encoder], encode, learned=True)
        agent_rows = AgentRows(td, graphs, group)
        inputs: list[Columns] = []
        if group.node_type is not None:
            inputs.append(nodes[group.node_type].index_select(0, agent_rows.node))
            if group.observation is not None:
                inputs.append(as_columns(group.observation, agent_rows.read("observation"), dtype))
        if self.pooled:
            summary = self._summary(agent_rows, nodes, inputs, dtype)
            inputs.append(mix_rows(lambda rows: rows.index_select(0, agent_rows.graph), summary))
        hidden = project(self.readout[0], join(inputs))
        if self.references is not None:
            hidden = hidden + self.references(self._pointed_at(agent_rows, nodes))
        return Embedded(agent_rows, nodes, self.readout[1](hidden))

    def _summary(
        self,
        agent_rows: AgentRows,
        nodes: dict[str, Tensor],
        own: list[Columns],
        dtype: torch.dtype,
    ) -> Columns:
        """A row for each graph."""
        graphs = agent_rows.graphs
        summary = [mix_rows(partial(mean_over_team, agent_rows), join(own))] if own else []
        for name, embedding in nodes.items():
            rows = graphs.segments[name]
            # The count saturates, so that graphs larger than any in training look familiar.
            count = rows.lengths.to(dtype).unsqueeze(-1)
            summary += [rows.mean(embedding), count / (count + 16)]
        summary += [as_columns(f.row, graphs.values[f.key], dtype) for f in graphs.schema.context]
        return join(summary)

    def _pointed_at(self, agent_rows: AgentRows, nodes: dict[str, Tensor]) -> Tensor:
        """For each agent, the nodes that the context and its own observation point at."""
        rows = [
            (str(f.target), agent_rows.graphs.values[f.key][agent_rows.graph])
            for f in self._pointers
        ]
        if self._observed_type is not None:
            rows.append((self._observed_type, agent_rows.observed_nodes(self._observed_type)))
        return torch.cat([pointed_at(nodes[name], own) for name, own in rows], 1)


def mean_over_team(agent_rows: AgentRows, values: Tensor) -> Tensor:
    """The mean of ``[agents, width]`` values over each graph's living agents."""
    weights = agent_rows.alive.unsqueeze(-1).to(values.dtype)
    weighted = torch.cat([values * weights, weights], 1)
    total = add_rows(weighted, agent_rows.graph, agent_rows.graphs.count)
    return total[:, :-1] / total[:, -1:].clamp(min=1)
