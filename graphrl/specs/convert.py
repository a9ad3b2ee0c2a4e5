"""Read graphs by their schema: a dict, PyG data or NetworkX as arrays, and steps as columns."""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NoReturn

import networkx as nx
import numpy as np
import torch
from tensordict import TensorDict, TensorDictBase, lazy_stack
from tensordict.utils import is_non_tensor
from torch import Tensor
from torch_geometric.data import Batch, Data, HeteroData

from graphrl.errors import MissingFieldError
from graphrl.ragged.stacks import FlatStack
from graphrl.ragged.tensor import Ragged, store_and_index
from graphrl.specs.fields import EDGE, NODE, Field, GraphSchema, Key, RowType


def flatten_graph(graph: object) -> dict[Key, Any]:
    """The leaves of a dict, ``Data`` or ``HeteroData``, under the keys that a spec uses."""
    if type(graph) is dict and set(map(type, graph.values())) == {np.ndarray}:
        return {(name,): leaf for name, leaf in graph.items()}  # the common case, kept fast
    if isinstance(graph, HeteroData):
        stores = graph.to_dict()
        graph = {**stores.pop("_global_store", {}), **stores}
    elif isinstance(graph, Data):
        return {(name,): leaf for name, leaf in graph.to_dict().items() if name != "num_nodes"}
    if not isinstance(graph, Mapping):
        hint = " None is only for a step that terminates the episode." if graph is None else ""
        raise ValueError(
            "A graph must be a dict of arrays, a PyG Data or HeteroData, or a NetworkX graph; "
            f"got {type(graph).__name__}.{hint}"
        )
    leaves: dict[Key, Any] = {}
    for name, value in graph.items():
        name = "__".join(name) if isinstance(name, tuple) else name
        if isinstance(value, Mapping):
            leaves.update({(name, field): leaf for field, leaf in value.items()})
        else:
            leaves[name,] = value
    return {key: leaf for key, leaf in leaves.items() if key[-1] != "num_nodes"}


def check_names(schema: GraphSchema, leaves: Mapping[Key, object], is_pyg: bool = False) -> None:
    """Refuse undeclared fields, and missing ones unless their whole type is left out.

    PyG data may have other attributes, such as labels. An undeclared type is still refused, as a
    misspelt one would leave the declared one empty.
    """
    present_types = {key[0] for key in leaves}
    declared = [field.key for field in schema.fields]
    owners = {(), *(key[:-1] for key in declared)}
    for key in leaves:
        is_ignored = ".".join(map(str, key)) in schema.hidden or (is_pyg and key[:-1] in owners)
        if key not in declared and not is_ignored:
            raise ValueError(
                f"Graph field {'.'.join(map(str, key))!r} is not in the spec, which has "
                f"{['.'.join(key) for key in declared]}. Declare it or leave it out."
            )
    for field in schema.fields:
        if field.key not in leaves and (len(field.key) == 1 or field.key[0] in present_types):
            hint = " Pass [] for a graph without edges." if field.role == "edge_index" else ""
            raise MissingFieldError(f"{field.label} is missing.{hint}")


def to_arrays(schema: GraphSchema, graph: object) -> dict[Key, np.ndarray]:
    """Copy an env's graph into arrays of the schema's dtypes and ranks."""
    if type(graph) is not dict and isinstance(graph, Batch):  # its metaclass is slow to ask
        if graph.num_graphs > 1:
            _refuse_batch(graph.num_graphs)
        graph = graph.get_example(0)
    leaves = (
        read_networkx(graph, schema)[0] if isinstance(graph, nx.Graph) else flatten_graph(graph)
    )
    if leaves.keys() != schema.keys:
        check_names(schema, leaves, isinstance(graph, Data | HeteroData))
    arrays = {}
    for field in schema.fields:
        value = leaves.get(field.key, ())
        if field.role == "context":
            arrays[field.key] = field.convert_row(value, field.label)
        else:
            arrays[field.key] = field.as_rows(field.convert(value, field.label))
    return arrays


def to_tensordict(schema: GraphSchema, graph: object) -> TensorDict:
    arrays = to_arrays(schema, graph)
    fields = {f.key: torch.from_numpy(arrays[f.key]).to(f.row.dtype) for f in schema.fields}
    return TensorDict(fields)


def empty_graph(schema: GraphSchema) -> dict[str, Any]:
    """A graph without nodes, as an env would give it."""
    graph: dict[str, Any] = {field.key[0]: field.blank() for field in schema.context}
    if schema.heterogeneous:  # a type that is left out is empty
        return graph
    return {field.key[0]: () for field in schema.fields} | graph


def _refuse_batch(count: int) -> NoReturn:
    raise ValueError(
        f"A step holds one graph, but this is a PyG batch of {count}. Split it with "
        "to_data_list(), and stack a step for each graph with tensordict.lazy_stack."
    )


@dataclass
class Labels:
    """The NetworkX label of each node row, or of each edge row.

    Attributes:
        names: each row's label: a node's own, ``(a, b)`` or, in a multigraph, ``(a, b, key)``.
        places: each row's place in ``graph.nodes`` or ``graph.edges``. The two directions of an
            undirected edge share one.
    """

    names: list[Hashable]
    places: np.ndarray
    noun: str = "a node"

    @cached_property
    def _rows(self) -> dict[Hashable, int]:
        return {name: row for row, name in enumerate(self.names)}

    def row(self, label: object, user: str) -> int:
        if not isinstance(label, Hashable) or label not in self._rows:
            raise ValueError(
                f"{user}: {label!r} is not the label of {self.noun} of the NetworkX graph."
            )
        return self._rows[label]

    def references(self, value: object, ndim: int, user: str) -> object:
        """A ``NodeIndex`` value of ``ndim`` axes, from labels with None for no node."""
        if ndim and isinstance(value, list | tuple | np.ndarray):
            return [self.references(label, ndim - 1, user) for label in value]
        return -1 if value is None else self.row(value, user)


def read_networkx(
    graph: nx.Graph, schema: GraphSchema, context: Mapping[str, object] | None = None
) -> tuple[dict[Key, Any], dict[RowType, Labels]]:
    """The attributes that the spec names, and the labels of the nodes and edges.

    Edges come in the order of ``graph.edges``, and undirected ones then again, reversed.
    """
    if schema.heterogeneous:
        raise ValueError(
            "A NetworkX graph needs a GraphSpec. For a heterogeneous graph, return HeteroData."
        )
    listed = graph.edges(data=True, keys=True) if graph.is_multigraph() else graph.edges(data=True)
    edges = [(edge[:-1], edge[-1]) for edge in listed]  # each row's label and attributes
    places = list(range(len(edges)))
    if not graph.is_directed():
        for place, ((a, b, *key), attributes) in enumerate(list(edges)):
            if a != b:
                edges.append(((b, a, *key), attributes))
                places.append(place)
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
            values = [nodes.references(value, len(field.shape), field.label) for value in values]
        fields[field.key] = values[0] if field.role == "context" else values
    edge_labels = Labels([label for label, _ in edges], np.array(places, np.int64), "an edge")
    return fields, {NODE: nodes, EDGE: edge_labels}


def read_steps(steps: TensorDictBase, schema: GraphSchema, key: Key) -> FlatStack:
    """The steps, with TensorDicts where they hold graphs as objects, such as a PyG ``Data``."""
    if not isinstance(steps, TensorDictBase):
        raise TypeError(
            f"Expected a TensorDict, got {type(steps).__name__}. Join a list of steps with "
            "tensordict.lazy_stack."
        )
    stack = FlatStack.of(steps)
    if is_non_tensor(stack.first(key)):
        return FlatStack.of(_without_objects(steps, schema, key))
    return stack


def _without_objects(steps: TensorDictBase, schema: GraphSchema, key: Key) -> TensorDictBase:
    if steps.ndim:
        return lazy_stack([_without_objects(step, schema, key) for step in steps.unbind(0)])
    step = steps.copy()
    for path in (key, ("next", *key)):
        if is_non_tensor(step.get(path, None)):
            graph = to_tensordict(schema, step[path])
            del step[path]
            step[path] = graph
    return step


def graphs_under(steps: FlatStack, schema: GraphSchema, key: Key) -> FlatStack:
    """The graphs under ``key``. Each step must hold one, and not a PyG batch of several."""
    graphs = steps.child(key)
    for fields in schema.nodes.values():
        path = (*fields[0].key[:-1], "batch")
        if graphs.tds[0].get(path, None) is not None:
            batch = graphs.read(path).concat()
            if batch.any():
                _refuse_batch(int(batch.max()) + 1)
    return graphs


def read_columns(schema: GraphSchema, graphs: FlatStack) -> dict[Key, Tensor]:
    """Each field, of the spec's shape and dtype: ``Ragged``, or dense for context."""
    return {field.key: read_column(graphs, field) for field in schema.fields}


def read_column(graphs: FlatStack, field: Field) -> Tensor:
    stack = graphs.child(field.key[:-1])
    try:
        values = stack.entries(field.key[-1])
    except ValueError:
        raise MissingFieldError(f"{field.label} is missing.") from None
    try:
        if field.role == "context":
            if Ragged in set(map(type, values)):
                raise ValueError(
                    f"{field.label} is context, so expected a plain tensor and not a Ragged. If "
                    "these steps were loaded into a GraphStorage, pass spec= to it. If it was "
                    "unpickled, move them to one with spec= by state_dict and load_state_dict."
                )
            column = stack.dense(values)
            field.check_form(tuple(column.shape[len(graphs.batch_size) :]), column.dtype)
        else:
            column = stack.ragged(values, field.dim)
            store = store_and_index(column)[0]
            field.check_form(tuple(store.values.shape), store.values.dtype)
            if store.dim != field.dim:
                raise ValueError(f"{field.label} must be ragged along axis {field.dim}.")
    except (ValueError, RuntimeError, IndexError):
        _explain_fault(field, values, stack.ndims)
        raise
    return column


def _explain_fault(field: Field, values: Sequence[object], ndims: Sequence[int]) -> None:
    """Raise a clearer error for the first entry of the wrong form, if there is one."""
    for value, ndim in zip(values, ndims, strict=True):
        if not isinstance(value, Tensor):
            raise ValueError(f"{field.label}: expected a tensor, got {type(value).__name__}.")
        if torch._C._functorch.is_batchedtensor(value):
            raise ValueError(
                "A GraphBatcher cannot read graphs under vmap. For a network of your own, pass "
                "deactivate_vmap=True to the value estimator, and call that before the loss."
            )
        if not isinstance(value, Ragged):
            field.check_form(tuple(value.shape[ndim:]), value.dtype)
