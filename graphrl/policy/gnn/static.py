"""``static=``: encode each distinct graph once, and add the fields that change afterwards."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from itertools import pairwise
from typing import NamedTuple

import torch
from torch import Tensor, nn

from graphrl.batching.graphs import Graphs, shift_references
from graphrl.policy.fields import linear
from graphrl.policy.gnn.embedding import GraphInputs, NodeEmbedding, Route, States, by_type
from graphrl.policy.gnn.offsets import at_rows
from graphrl.policy.probing import has_hooks, is_transformed
from graphrl.ragged.segments import Segments
from graphrl.ragged.store import Store
from graphrl.specs.fields import Field, GraphSchema, Key, as_array

Content = tuple[object, ...]
"""One graph's node counts, and the bytes of its static fields."""


class DynamicNetwork(nn.Module):
    """A node sees its own fields, those of its edges, the context, and the mean of its graph."""

    def __init__(
        self, schema: GraphSchema, widths: Mapping[Key, int], routes: Sequence[Route], hidden: int
    ) -> None:
        super().__init__()
        routes = [r for r in routes if any(f.key in widths for f in schema.edges[r.edge_type])]
        self.embedding = NodeEmbedding(schema, widths, routes, range(len(routes)), hidden)
        self.summary = linear(hidden * len(schema.nodes), hidden)
        self.updates = nn.ModuleList(linear(hidden, hidden) for _ in schema.nodes)
        self.norms = nn.ModuleList(nn.LayerNorm(hidden) for _ in schema.nodes)

    def forward(self, inputs: GraphInputs, static: States) -> States:
        state, rows = self.embedding(inputs, static), inputs.graphs.segments
        activated = {name: nodes.relu() for name, nodes in state.items()}
        means = [rows[name].mean(nodes) for name, nodes in activated.items()]
        summary, updates = self.summary(torch.cat(means, 1)), by_type(self.updates, activated)
        for name in state:
            state[name] = state[name] + updates[name] + at_rows(summary, rows[name])
        return by_type(self.norms, state)


class Snapshot(NamedTuple):
    """Our own layers at one moment. While two are equal, the layers compute the same."""

    layers: list[object]
    weights: Tensor

    @classmethod
    def of(cls, modules: Sequence[nn.Module]) -> Snapshot | None:
        """None if there is a hook, whose result may depend on anything."""
        if any(map(has_hooks, modules)):
            return None
        tensors = [
            tensor
            for module in modules
            for tensor in (*module._parameters.values(), *module._buffers.values())
            if tensor is not None
        ]
        kinds = {(tensor.device, tensor.dtype) for tensor in tensors}
        layers = [kinds, *modules, *(vars(module).get("eps") for module in modules)]
        return cls(layers, torch.cat([tensor.flatten() for tensor in tensors]))

    def equals(self, other: Snapshot) -> bool:
        return self.layers == other.layers and torch.equal(self.weights, other.weights)


class EncodeOnce:
    """Shares embeddings among equal graphs, and keeps those of the last call for the next."""

    def __init__(self, keys: Collection[Key]) -> None:
        self._keys = keys
        self._last: tuple[Snapshot, dict[Content, States]] | None = None

    def __reduce__(self) -> tuple[type, tuple[Collection[Key]]]:
        return EncodeOnce, (self._keys,)

    def __call__(
        self, graphs: Graphs, encode: Callable[[Graphs], States], snapshot: Snapshot | None
    ) -> States:
        """``encode(graphs)``, which reads only the edges and our fields.

        Without a ``snapshot`` of its layers, nothing is taken from the last call or kept.
        """
        fields = [f for f in graphs.schema.fields if f.key in self._keys or f.role == "edge_index"]
        needs_gradients = any(graphs.values[field.key].requires_grad for field in fields)
        if is_transformed() or needs_gradients or not _are_apart(graphs, fields):
            return encode(graphs)
        stores = {field.key: _by_graph(graphs, field) for field in fields}
        contents = _contents(graphs, stores.values())
        known: dict[Content, States] = {}
        last = self._last  # read once, as another thread may replace it
        if snapshot is not None and last is not None and snapshot.equals(last[0]):
            kept = last[1]
            known = {content: kept[content] for content in contents if content in kept}

        new = {content: number for number, content in enumerate(contents) if content not in known}
        if new:
            distinct = _select(graphs, fields, stores, list(new.values()))
            before, encoded = _random_state(graphs.device), encode(distinct)
            if not torch.equal(before, _random_state(graphs.device)):
                return encode(graphs)  # each graph needs its own noise
            split = {
                name: nodes.split(distinct.segments[name].lengths.tolist())
                for name, nodes in encoded.items()
            }
            for number, content in enumerate(new):
                known[content] = {name: pieces[number] for name, pieces in split.items()}
        if snapshot is not None:
            self._last = snapshot, known
        in_order = [known[content] for content in contents]
        return {name: torch.cat([states[name] for states in in_order]) for name in in_order[0]}


def _random_state(device: torch.device) -> Tensor:
    module = torch.get_device_module(device)
    if hasattr(module, "get_rng_state"):
        return module.get_rng_state(device)
    return torch.get_rng_state()


def _are_apart(graphs: Graphs, fields: Sequence[Field]) -> bool:
    """Whether the rows come graph by graph, and no graph points into another."""
    if graphs.count < 2:
        return graphs.count > 0
    graph_of = {owner: rows.segment_ids for owner, rows in graphs.segments.items()}
    if any((ids[1:] < ids[:-1]).any() for ids in graph_of.values()):
        return False
    for field in fields:
        rows = graphs.values[field.key]
        if field.role == "edge_index":
            if not torch.equal(graph_of[field.ends[1]][rows[1]], graph_of[field.owner]):
                return False
        elif field.target is not None:
            used = (rows >= 0).nonzero(as_tuple=True)
            homes = used[0] if field.owner is None else graph_of[field.owner][used[0]]
            if not torch.equal(graph_of[field.target][rows[used]], homes):
                return False
    return True


def _by_graph(graphs: Graphs, field: Field) -> Store:
    """A field with an element for each graph, whose nodes are counted from its own first."""
    rows = graphs.values[field.key]
    if field.role == "edge_index" or field.target is not None:
        rows = rows.to(torch.int64, copy=True, memory_format=torch.contiguous_format)
        shift_references(field, rows, graphs.segments, back=True)
    if field.role == "context":
        return Store(rows, torch.arange(graphs.count + 1, device=rows.device), 0)
    return Store(rows, graphs.segments[field.owner].ptr, field.dim)


def _contents(graphs: Graphs, stores: Iterable[Store]) -> list[Content]:
    columns: list[Sequence[object]] = [
        graphs.segments[name].lengths.tolist() for name in graphs.schema.nodes
    ]
    for store in stores:
        array, bounds = as_array(store.values), list(pairwise(store.offsets.tolist()))
        columns.append([array.dtype] * len(bounds))
        for line in array if store.dim else [array]:
            columns.append([line[start:end].tobytes() for start, end in bounds])
    return list(zip(*columns, strict=True))


def _select(
    graphs: Graphs, fields: Sequence[Field], stores: Mapping[Key, Store], numbers: list[int]
) -> Graphs:
    """These ``fields`` of some of the graphs."""
    index = torch.tensor(numbers, device=graphs.device)
    segments = {owner: Segments(rows.lengths[index]) for owner, rows in graphs.segments.items()}
    values = {field.key: stores[field.key].select(index).values for field in fields}
    for field in fields:
        shift_references(field, values[field.key], segments)
    return Graphs(graphs.schema, values, segments, index.shape)
