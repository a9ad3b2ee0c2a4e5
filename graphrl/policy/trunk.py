"""From a TensorDict to one embedding per agent: the part that all our modules share."""

from __future__ import annotations

import warnings
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from tensordict import TensorDictBase
from tensordict.utils import is_non_tensor
from torch import Tensor, nn

from graphrl.agents.groups import AgentGroup
from graphrl.agents.rows import AgentRows
from graphrl.agents.schema import EnvSchema
from graphrl.batching.graphs import Graphs
from graphrl.errors import MissingFieldError
from graphrl.policy.added import fill_added_weights
from graphrl.policy.encoding import Encoded, Encoding
from graphrl.policy.features import Columns, join, mix_rows, pointed_at, project, width_of
from graphrl.policy.field_modules import FieldModules, scale_as_stored
from graphrl.policy.gnn.encoder import GraphEncoder
from graphrl.policy.own_features import OwnFeatures
from graphrl.policy.pooling import Pooling, ReadoutFactory
from graphrl.policy.reuse import is_reusing, once
from graphrl.policy.trust import must_check
from graphrl.ragged.segments import add_rows
from graphrl.ragged.stacks import FlatStack
from graphrl.specs.fields import Field, Key
from graphrl.specs.leaves import NodeIndex


@dataclass
class Embedded:
    """The embeddings of a batch: ``rows`` from the encoder, and ``agents`` with a row for each."""

    agent_rows: AgentRows
    rows: Encoded
    agents: Tensor


class Trunk(nn.Module):
    """Runs the encoder, and reads out each agent's node and own features.

    The single agent, and each agent if ``pooled``, also sees a summary of the whole graph.

    Attributes:
        widths: those of the encoder's embeddings.
        width: that of an agent's embedding.
        fields: reads the graph's fields that reach the output without the encoder.
        encoder_inputs: scales the batch for a user's encoder. Ours scales its own.
        pools_waiting: whether the summary of a team counts the agents that do not act.
    """

    pools_waiting = False

    def __init__(
        self,
        env_schema: EnvSchema,
        group: AgentGroup,
        encoder: nn.Module | None,
        pooled: bool = False,
        readout: ReadoutFactory | None = None,
    ) -> None:
        super().__init__()
        self.env_schema, self.group = env_schema, group
        if encoder is not None and not isinstance(encoder, nn.Module):
            raise TypeError(
                "encoder must be a module, such as GraphEncoder(spec, depth=2). Only train and "
                f"load_run take settings or a function in its place. Got {encoder!r:.60}."
            )
        self.encoder = GraphEncoder(env_schema.spec) if encoder is None else encoder
        self.pooled = pooled or group.node_type is None
        read_later = self._fields_read_later()
        self._encoding = Encoding(self.encoder, env_schema, {field.key[-1] for field in read_later})
        self.fields = FieldModules({field.key: field.row for field in read_later}, {})
        inputs_of_encoder = [] if type(self.encoder) is GraphEncoder else env_schema.graph.fields
        self.encoder_inputs = FieldModules({f.key: f.row for f in inputs_of_encoder}, {})
        self.widths = self._encoding.widths
        self.width = max(*(self.widths[name] for name in env_schema.graph.nodes), 16)
        self.own_features = OwnFeatures(env_schema, group, self.encoder)
        own = (
            0 if group.node_type is None else self.widths[group.node_type] + self.own_features.width
        )
        inputs = own + self.widths.get(None, 0)
        self._context = [
            f for f in env_schema.graph.context if self.pooled and not self._has_module(f.key)
        ]
        if self.pooled:
            self.pooling = Pooling(self.widths, readout)
            inputs += own + self.pooling.width + width_of([field.row for field in self._context])
        self.readout: Any = nn.Sequential(nn.Linear(inputs, self.width), nn.ReLU())
        self._observed_types = {
            path: self._type_pointed_at(row)
            for path, row in group.observation.items()
            if isinstance(row, NodeIndex)
        }
        pointers = [(field.target, field.row) for field in self._context if field.target]
        pointers += [(name, group.observation[path]) for path, name in self._observed_types.items()]
        pointed = sum(self.widths[name] * row.shape.numel() for name, row in pointers)
        self.references = nn.Linear(pointed, self.width, bias=False) if pointed else None
        self.register_load_state_dict_pre_hook(partial(scale_as_stored, "readout.0"))
        self.register_load_state_dict_pre_hook(fill_added_weights)

    def normalize(self, users_code: bool) -> None:
        """Scale what our layers read beside the encoder and, if asked, what a user's code gets."""
        self.fields.normalize(users_code)
        self.own_features.normalize(users_code)
        if users_code:
            self.encoder_inputs.normalize(users_code)

    def reader_of(self, key: Key) -> FieldModules:
        """What turns a field of the graph into columns after the encoder."""
        return self.encoder.fields if self._has_module(key) else self.fields  # type: ignore[return-value]

    def _has_module(self, key: Key) -> bool:
        """Such a field, say an image, reaches the agents only through the encoder."""
        return isinstance(self.encoder, GraphEncoder) and self.encoder.fields.has_module(key)

    def _type_pointed_at(self, row: NodeIndex) -> str:
        graph = self.env_schema.graph
        name = row.node_type or (self.group.node_type if graph.heterogeneous else None)
        return graph.node_type(name, f"{self.group.label}'s observation")

    def _fields_read_later(self) -> list[Field]:
        graph = self.env_schema.graph
        fields = list(graph.context) if self.pooled else []
        for part in self.group.parts:
            if isinstance(part.row_type, tuple):
                fields += graph.edges[part.row_type]
            if part.dependence is not None and part.dependence.reads_links:
                assert part.dependence.edge_type is not None
                fields += graph.edges[part.dependence.edge_type]
            if part.mask_field is not None:
                fields.append(part.mask_field)
        return fields

    def warn_of_unseen_types(self) -> None:
        """An agent sees its own node and its options. Other types must send messages there."""
        if self.pooled or not isinstance(self.encoder, GraphEncoder) or not self.encoder.convs:
            return
        seen = {self.group.node_type, *self._observed_types.values()}
        for part in self.group.parts:
            seen |= set(part.row_type[::2]) if isinstance(part.row_type, tuple) else {part.row_type}
        reached = self.encoder._types_behind({name for name in seen if name is not None})
        if unseen := sorted(self.env_schema.graph.nodes.keys() - reached):
            warnings.warn(
                f"{self.group.label} cannot see the {unseen} nodes, as no messages reach it from "
                "there. Add edges, or give the encoder reverse=True or more depth.",
                stacklevel=3,
            )

    def _graphs(self, td: TensorDictBase) -> tuple[Graphs, torch.device]:
        device = self.readout[0].weight.device

        def read() -> tuple[Graphs, torch.device]:
            graphs = self.env_schema.read_graphs(td, check=must_check())
            return graphs.to(device), graphs.device

        try:
            return once(f"graphs on {device}", self._leaves(td), read)
        except MissingFieldError as error:
            error.add_note("The module was built for an env with another graph spec.")
            raise

    def _leaves(self, td: TensorDictBase) -> list[Any] | None:
        """The tensors that hold the graphs, if they are the same objects at each reading."""
        if not is_reusing():
            return None
        schema, stack = self.env_schema.graph, FlatStack.of(td)
        if is_non_tensor(stack.first(self.env_schema.key)):
            return None
        graphs = stack.child(self.env_schema.key)
        parents = [graphs.child(field.key[:-1]) for field in schema.fields]
        if any(parent.position is not None for parent in parents):
            return None
        return [p.tds[0].get(f.key[-1], None) for p, f in zip(parents, schema.fields, strict=True)]

    def _encode(self, graphs: Graphs, dtype: torch.dtype) -> Encoded:
        inputs = self.encoder_inputs
        if scaled := [key for key in inputs.rows if inputs.is_scaled(key)]:
            graphs = graphs.with_values({k: inputs.scaled(k, graphs.values[k]) for k in scaled})
        return self._encoding.run(self.encoder, graphs, dtype)

    def forward(self, td: TensorDictBase) -> Embedded:
        graphs, home = self._graphs(td)
        agents = AgentRows.from_steps(td, graphs, self.group, check=must_check(), home=home)
        return self.embed(graphs, agents)

    def embed(self, graphs: Graphs, agents: AgentRows) -> Embedded:
        dtype = self.readout[0].weight.dtype
        encode = partial(self._encode, graphs, dtype)
        rows = once("embeddings", [graphs, self.encoder], encode, learned=True)
        own: list[Columns] = []
        if agents.node is not None:
            own = [rows[self.group.node_type].index_select(0, agents.node)]
            own += self.own_features.read(agents, dtype)
        of_graph: list[Columns] = []
        if self.pooled:
            if own:
                of_graph.append(
                    mix_rows(partial(mean_over_team, agents, self.pools_waiting), join(own))
                )
            of_graph += self.pooling(graphs, rows)
            of_graph += [
                self.fields.columns(f.key, graphs.values[f.key], dtype) for f in self._context
            ]
        if None in rows:
            of_graph.append(rows[None])
        if of_graph:
            own.append(mix_rows(lambda x: x.index_select(0, agents.graph), join(of_graph)))
        hidden = project(self.readout[0], join(own))
        if self.references is not None:
            hidden = hidden + self.references(self._pointed_at(agents, rows))
        return Embedded(agents, rows, self.readout[1](hidden))

    def _pointed_at(self, agents: AgentRows, rows: Encoded) -> Tensor:
        """For each agent, the nodes that the context and its own observation point at."""
        pointed = [
            pointed_at(rows[field.target], agents.graphs.values[field.key][agents.graph])
            for field in self._context
            if field.target
        ]
        for path, name in self._observed_types.items():
            nodes = agents.batch_rows(agents.features[path], name)
            pointed.append(pointed_at(rows[name], nodes))
        return torch.cat(pointed, 1)


def trunks_of(policy: object) -> list[Trunk]:
    """A plain function has none."""
    modules = policy.modules() if isinstance(policy, nn.Module) else ()
    return [module for module in modules if isinstance(module, Trunk)]


def normalization_of(policy: nn.Module) -> bool | None:
    """The ``normalize`` with which ``train`` makes a policy that scales what this one does."""
    readers = [module for module in policy.modules() if isinstance(module, FieldModules)]
    scaled = [(own, key) for own in readers for key in own.rows if own.is_scaled(key)]
    for_encoders = [trunk.encoder_inputs for trunk in trunks_of(policy)]
    if any(key in own.for_users_code or own in for_encoders for own, key in scaled):
        return True
    return None if scaled else False


def mean_over_team(agent_rows: AgentRows, everyone: bool, values: Tensor) -> Tensor:
    """The mean of ``[agents, width]`` values over each graph's agents that act, or over all."""
    weights = (agent_rows.acts | everyone).unsqueeze(-1).to(values.dtype)
    weighted = torch.cat([values * weights, weights], 1)
    total = add_rows(weighted, agent_rows.graph, agent_rows.graphs.count)
    return total[:, :-1] / total[:, -1:].clamp(min=1)
