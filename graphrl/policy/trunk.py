"""From graphs to one embedding for each agent: the part that all our networks share."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor, nn

from graphrl.agents.core import AgentGroup, AgentRows
from graphrl.agents.schema import EnvSchema, feature_name
from graphrl.batching.graphs import Graphs
from graphrl.policy.encoding import Encoded, EncoderCall
from graphrl.policy.fields import Columns, FieldReader, join, linear, mix_rows, pointed_at, project
from graphrl.policy.gnn.encoder import GraphEncoder, current_defaults, types_behind
from graphrl.policy.modes import Repeatable, evaluating
from graphrl.policy.pairs import Surroundings, pointers_of
from graphrl.policy.probing import build, require_rows_apart, trial_rows
from graphrl.policy.scaling import FeatureScaler
from graphrl.ragged.segments import add_rows
from graphrl.specs.fields import Field, Key, RowType
from graphrl.specs.leaves import NodeIndex

ReadoutFactory = Callable[[int], nn.Module]


@dataclass(frozen=True)
class Embedded:
    """Some agents, with what a head reads of them.

    Attributes:
        encoded: the encoder's embeddings of their graphs.
        hidden: ``[agents, width]``.
    """

    agents: AgentRows
    encoded: Encoded
    hidden: Tensor


class Trunk(Repeatable):
    """Runs the encoder, and mixes what each agent sees into its embedding.

    An agent sees its node and its own features. The single agent, and each agent if ``pooled``,
    also sees a summary of the whole graph.

    Attributes:
        widths: those of the encoder's embeddings.
        width: that of an agent's embedding.
        fields: reads the graph's fields that reach the output without the encoder.
        observed_types: the node type that each pointer among the agents' features points at.
        encoder_scaler: scales the batch for a user's encoder. Ours scales its own.
    """

    def __init__(
        self,
        env_schema: EnvSchema,
        group: AgentGroup,
        encoder: nn.Module | None,
        pooled: bool = False,
        readout: ReadoutFactory | None = None,
    ) -> None:
        super().__init__()
        if encoder is not None and not isinstance(encoder, nn.Module):
            raise TypeError(
                "encoder must be a module, such as GraphEncoder(spec, depth=2). Only train and "
                f"load_run take settings or a function in its place. Got {encoder!r:.60}."
            )
        graph = env_schema.graph
        self.env_schema, self.group = env_schema, group
        if encoder is None:
            settings = current_defaults(env_schema.has_private_nodes)
            encoder = GraphEncoder(env_schema.spec, **settings)
        self.encoder = encoder
        pooled = pooled or group.node_type is None
        in_view = graph.context if pooled else []
        read_later = in_view + _fields_for_heads(env_schema, group)
        for_heads = [f for other in env_schema.groups for f in _fields_for_heads(env_schema, other)]
        self._call = EncoderCall(self.encoder, env_schema, {f.key for f in in_view + for_heads})
        self.widths = self._call.widths
        self.width = max(*(self.widths[name] for name in graph.nodes), 16)
        self.fields = FieldReader({field.key: field.row for field in read_later}, {})
        for_encoder = {field.key: field.row for field in graph.fields if field.role != "edge_index"}
        for_encoder = {} if type(self.encoder) is GraphEncoder else for_encoder
        self.encoder_scaler = FeatureScaler(for_encoder, for_users=for_encoder)
        self.own_features = feature_reader(env_schema, group, self.encoder)
        self.pooling = Pooling(self.widths, readout) if pooled else None
        self._context = [f for f in in_view if self.reader_of(f.key) is self.fields]

        personal = 0
        if group.node_type is not None:
            personal = self.widths[group.node_type] + sum(self.own_features.widths.values())
        shared = self.widths.get(None, 0)
        if self.pooling is not None:
            context = sum(self.fields.widths[field.key] for field in self._context)
            shared += personal + self.pooling.width + context
        self.mix = linear(personal + shared, self.width)

        self.observed_types = {
            path: self._type_pointed_at(row)
            for path, row in group.observation.items()
            if isinstance(row, NodeIndex)
        }
        targets = [(field.target, field.row) for field in self._context if field.target]
        targets += [(name, group.observation[path]) for path, name in self.observed_types.items()]
        pointed = sum(self.widths[name] * row.shape.numel() for name, row in targets)
        self.references = linear(pointed, self.width, bias=False) if pointed else None
        self.pointers = pointers_of(group, self.observed_types)
        self.has_pairs = isinstance(self.encoder, GraphEncoder) and "pairs" in self.encoder.derived
        self.surroundings = None
        if self.has_pairs and (surroundings := Surroundings(graph, group, self.pointers)).width:
            self._surroundings = surroundings
            self.surroundings = linear(surroundings.width, self.width, bias=False)
        self.eval()

    def encode(self, graphs: Graphs) -> Encoded:
        scaler = self.encoder_scaler
        if scaled := {key: scaler(key, graphs.values[key]) for key in scaler.rows}:
            graphs = graphs.with_values(scaled)
        return self._call.run(self.encoder, graphs, self.mix.weight.dtype)

    def forward(
        self, agents: AgentRows, encoded: Encoded, idle_weight: Tensor | float = 0.0
    ) -> Embedded:
        """In the mean of a team, an agent that does not act counts with ``idle_weight``."""
        graphs, dtype = agents.graphs, self.mix.weight.dtype
        inputs: list[Columns] = []  # with a row for each agent
        if agents.node is not None:
            inputs.append(encoded[self.group.node_type].index_select(0, agents.node))
            inputs += read_features(self.own_features, agents, dtype)
        shared: list[Columns] = []  # with a row for each graph
        if self.pooling is not None:
            if inputs:
                shared.append(mix_rows(partial(_team_mean, agents, idle_weight), join(inputs)))
            shared += self.pooling(graphs, encoded)
            for field in self._context:
                shared.append(self.fields.columns(field.key, graphs.values[field.key], dtype))
        if None in encoded:
            shared.append(encoded[None])
        if shared:
            inputs.append(mix_rows(lambda x: x.index_select(0, agents.graph), join(shared)))
        hidden = project(self.mix, join(inputs))
        if self.references is not None:
            hidden = hidden + self.references(self._pointed_at(agents, encoded))
        if self.surroundings is not None:
            hidden = hidden + self.surroundings(self._surroundings(agents).to(dtype))
        return Embedded(agents, encoded, hidden.relu())

    def _pointed_at(self, agents: AgentRows, encoded: Encoded) -> Tensor:
        """For each agent, the nodes that the context and its own observation point at."""
        pointed = [
            pointed_at(encoded[field.target], agents.graphs.values[field.key][agents.graph])
            for field in self._context
            if field.target
        ]
        for path, name in self.observed_types.items():
            nodes = agents.batch_rows(agents.features[path], name)
            pointed.append(pointed_at(encoded[name], nodes))
        return torch.cat(pointed, 1)

    def normalize(self) -> None:
        """Scale what our layers read beside the encoder, and what a user's encoder gets."""
        self.fields.normalize()
        self.own_features.normalize()
        fields = self.env_schema.graph.fields
        self.encoder_scaler.turn_on(weights=[field.key for field in fields if field.role == "edge"])

    def reader_of(self, key: Key) -> FieldReader:
        """A field with a module, say an image, reaches the agents only through the encoder's."""
        if isinstance(self.encoder, GraphEncoder) and self.encoder.fields.has_module(key):
            return self.encoder.fields
        return self.fields

    def _type_pointed_at(self, row: NodeIndex) -> str:
        graph = self.env_schema.graph
        name = row.node_type or (self.group.node_type if graph.heterogeneous else None)
        return graph.node_type(name, f"{self.group.label}'s observation")

    def warn_of_unseen_types(self) -> None:
        """An agent sees its own node and its options. Other types must send messages there."""
        encoder = self.encoder
        if self.pooling is not None or not isinstance(encoder, GraphEncoder) or not encoder.convs:
            return
        seen = {self.group.node_type, *self.observed_types.values()}
        for part in self.group.parts:
            seen |= set(part.row_type[::2]) if isinstance(part.row_type, tuple) else {part.row_type}
        reached = types_behind(encoder, {name for name in seen if name is not None})
        if unseen := sorted(self.env_schema.graph.nodes.keys() - reached):
            warnings.warn(
                f"{self.group.label} cannot see the {unseen} nodes, as no messages reach it from "
                "there. Add edges, or give the encoder reverse=True or more depth.",
                stacklevel=4,
            )


def _fields_for_heads(env_schema: EnvSchema, group: AgentGroup) -> list[Field]:
    graph, fields = env_schema.graph, []
    for part in group.parts:
        if isinstance(part.row_type, tuple):
            fields += graph.edges[part.row_type]
        if part.dependence is not None and part.dependence.reads_links:
            assert part.dependence.edge_type is not None
            fields += graph.edges[part.dependence.edge_type]
        if part.mask_field is not None:
            fields.append(part.mask_field)
    return fields


def _team_mean(agents: AgentRows, idle_weight: Tensor | float, values: Tensor) -> Tensor:
    """The mean of ``[agents, width]`` values in each graph."""
    weights = torch.where(agents.acts, 1.0, idle_weight).unsqueeze(-1).to(values.dtype)
    total = add_rows(torch.cat([values * weights, weights], 1), agents.graph, agents.graphs.count)
    return total[:, :-1] / total[:, -1:].clamp(min=1)


def feature_reader(env_schema: EnvSchema, group: AgentGroup, encoder: nn.Module) -> FieldReader:
    """Reads the agents' own features, with the modules that a ``GraphEncoder`` names for them."""
    factories = encoder.field_factories if isinstance(encoder, GraphEncoder) else {}
    known = [field.name for field in env_schema.graph.fields]
    known += [feature_name(path) for other in env_schema.groups for path in other.observation]
    if unknown := factories.keys() - known:
        raise ValueError(f"fields names {min(unknown)!r}, which is not one of {known}.")
    rows = {("observation", *path): row for path, row in group.observation.items()}
    return FieldReader(rows, factories, str(group.name))


def read_features(reader: FieldReader, agents: AgentRows, dtype: torch.dtype) -> list[Columns]:
    return [reader.columns(key, agents.features[key[1:]], dtype) for key in reader.rows]


class Pooling(nn.ModuleList):
    """For each node and edge type with embeddings: their mean or a user's readout, and a count."""

    def __init__(
        self, widths: Mapping[RowType | None, int], readout: ReadoutFactory | None
    ) -> None:
        super().__init__()
        self._types = [name for name in widths if name is not None]
        pooled = [widths[name] for name in self._types]
        if readout is not None:
            self.extend(build(readout, "readout", width=width) for width in pooled)
            pooled = list(map(_output_width, self, pooled))
        self.width = sum(pooled) + len(pooled)

    def forward(self, graphs: Graphs, encoded: Encoded) -> list[Tensor]:
        summary = []
        for number, name in enumerate(self._types):
            rows, embeddings = graphs.segments[name], encoded[name]
            if len(self):
                summary.append(self[number](embeddings, rows.segment_ids, dim_size=rows.count))
            else:
                summary.append(rows.mean(embeddings))
            # The count saturates, so that graphs larger than any in training look familiar.
            count = rows.lengths.to(embeddings.dtype).unsqueeze(-1)
            summary.append(count / (count + 16))
        return summary


def _output_width(readout: nn.Module, width: int) -> int:
    rows, graph = trial_rows(7, width), torch.tensor([0, 0, 0, 1, 1, 2, 2])
    with evaluating(readout):
        out = readout(rows[:5], graph[:5], dim_size=2)
        batched = readout(rows, graph, dim_size=3)
    if out.ndim != 2 or len(out) != 2:
        raise ValueError(
            "A readout maps (x, index, dim_size=graphs) to [graphs, width], as PyG's aggregations "
            f"do. For 2 graphs it gave {list(out.shape)}."
        )
    require_rows_apart("the readout", out, batched)
    return int(out.shape[1])
