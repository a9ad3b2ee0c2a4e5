"""Turn a graph as an author writes it into arrays that follow a schema."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NoReturn

import networkx as nx
import numpy as np
from torch_geometric.data import Batch, Data, HeteroData

from graphrl.errors import MissingFieldError
from graphrl.specs.fields import GraphSchema, Key
from graphrl.specs.networkx_graphs import read_networkx


def flatten_graph(graph: Any) -> dict[Key, Any]:
    """The leaves of a dict, ``Data`` or ``HeteroData``, under the keys that a spec uses."""
    if type(graph) is dict and set(map(type, graph.values())) == {np.ndarray}:
        return {(name,): leaf for name, leaf in graph.items()}  # the common case, kept fast
    if isinstance(graph, HeteroData):
        stores = graph.to_dict()
        graph = {**stores.pop("_global_store", {}), **stores}
    elif isinstance(graph, Data):
        graph = graph.to_dict()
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


def check_names(schema: GraphSchema, leaves: Mapping[Key, Any]) -> None:
    """Refuse undeclared fields, and missing ones unless their whole type is left out."""
    given_types = {key[0] for key in leaves}
    declared = [field.key for field in schema.fields]
    for key in leaves:
        if key not in declared and ".".join(map(str, key)) not in schema.hidden:
            raise ValueError(
                f"Graph field {'.'.join(map(str, key))!r} is not in the spec, which has "
                f"{['.'.join(key) for key in declared]}. Declare it or leave it out."
            )
    for field in schema.fields:
        if field.key not in leaves and (len(field.key) == 1 or field.key[0] in given_types):
            hint = " Pass [] for a graph without edges." if field.role == "edge_index" else ""
            raise MissingFieldError(f"{field.label} is missing.{hint}")


def to_arrays(schema: GraphSchema, graph: Any) -> dict[Key, np.ndarray]:
    """Copy an author's graph into arrays of the schema's dtypes and ranks."""
    if isinstance(graph, Batch):
        if graph.num_graphs > 1:
            refuse_batch(graph.num_graphs)
        graph = graph.get_example(0)
    leaves = (
        read_networkx(graph, schema)[0] if isinstance(graph, nx.Graph) else flatten_graph(graph)
    )
    if leaves.keys() != schema.keys:
        check_names(schema, leaves)
    arrays = {}
    for field in schema.fields:
        value = leaves.get(field.key, ())
        if field.role == "context":
            arrays[field.key] = field.convert_row(value, field.label)
        else:
            arrays[field.key] = field.as_rows(field.convert(value, field.label))
    return arrays


def empty_graph(schema: GraphSchema) -> dict[str, Any]:
    """A graph without nodes, as an author would write it."""
    graph: dict[str, Any] = {field.key[0]: field.blank() for field in schema.context}
    if schema.heterogeneous:  # a type that is left out is empty
        return graph
    return {field.key[0]: () for field in schema.fields} | graph


def refuse_batch(count: int) -> NoReturn:
    raise ValueError(
        f"A step holds one graph, but this is a PyG batch of {count}. Split it with "
        "to_data_list(), and stack a step for each graph with tensordict.lazy_stack."
    )
