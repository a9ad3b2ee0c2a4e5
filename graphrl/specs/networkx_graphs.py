"""Read a NetworkX graph by a spec, and keep the labels of its rows."""

from __future__ import annotations

from collections.abc import Hashable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import networkx as nx
import numpy as np

from graphrl.specs.fields import EDGE, NODE, GraphSchema, Key, RowType


@dataclass
class Labels:
    """How a NetworkX env knows the rows of its nodes or edges.

    Attributes:
        names: each row's label: a node's own, ``(a, b)`` or, in a multigraph, ``(a, b, key)``.
        places: each row's place in ``graph.nodes`` or ``graph.edges``. The two directions of an
            undirected edge share one.
    """

    names: list[Hashable]
    places: np.ndarray

    @cached_property
    def _rows(self) -> dict[Hashable, int]:
        return {name: row for row, name in enumerate(self.names)}

    def row(self, label: Any, user: str) -> int:
        if not isinstance(label, Hashable) or label not in self._rows:
            raise ValueError(f"{user}: {label!r} is not the label of a node of the NetworkX graph.")
        return self._rows[label]

    def references(self, value: Any, ndim: int, user: str) -> Any:
        """A ``NodeIndex`` value of ``ndim`` axes, from labels with None for no node."""
        if ndim and isinstance(value, list | tuple | np.ndarray):
            return [self.references(own, ndim - 1, user) for own in value]
        return -1 if value is None else self.row(value, user)


def read_networkx(
    graph: nx.Graph, schema: GraphSchema, context: Mapping[str, Any] | None = None
) -> tuple[dict[Key, Any], dict[RowType, Labels]]:
    """The attributes that the spec names, and the labels of the nodes and edges.

    Edges come in the order of ``graph.edges``, and undirected ones then again, reversed.
    """
    if schema.heterogeneous:
        raise ValueError(
            "A NetworkX graph needs a GraphSpec. For a heterogeneous graph, return HeteroData."
        )
    edges, places = _directed_edges(graph)
    nodes = Labels(list(graph), np.arange(len(graph)))
    owners = {
        "node": list(graph.nodes(data=True)),
        "edge": edges,
        "context": [("graph", {**graph.graph, **(context or {})})],
    }
    fields: dict[Key, Any] = {}
    for field in schema.fields:
        if field.role == "edge_index":
            ends = [(nodes._rows[label[0]], nodes._rows[label[1]]) for label, _ in edges]
            fields[field.key] = np.array(ends, np.int64).reshape(-1, 2).T
            continue
        name, values = field.key[0], []
        for label, attributes in owners[field.role]:
            if name not in attributes:
                raise ValueError(f"The NetworkX {field.role} {label!r} has no attribute {name!r}.")
            values.append(attributes[name])
        if field.target is not None:
            values = [nodes.references(own, len(field.shape), field.label) for own in values]
        fields[field.key] = values[0] if field.role == "context" else values
    edge_labels = Labels([label for label, _ in edges], np.array(places, np.int64))
    return fields, {NODE: nodes, EDGE: edge_labels}


def _directed_edges(graph: nx.Graph) -> tuple[list[tuple[Any, Any]], list[int]]:
    """The label and the attributes of each row, and its place in ``graph.edges``."""
    listed = graph.edges(data=True, keys=True) if graph.is_multigraph() else graph.edges(data=True)
    edges = [(edge[:-1], edge[-1]) for edge in listed]
    places = list(range(len(edges)))
    if not graph.is_directed():
        for place, ((a, b, *key), attributes) in enumerate(list(edges)):
            if a != b:
                edges.append(((b, a, *key), attributes))
                places.append(place)
    return edges, places
