"""Turn a graph as an author writes it into arrays that follow a schema."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
from torch_geometric.data import Data, HeteroData

from graphrl.data.schema import Key, Schema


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
        raise ValueError(
            "A graph must be a dict of arrays, or a PyG Data or HeteroData; "
            f"got {type(graph).__name__}."
        )
    leaves: dict[Key, Any] = {}
    for name, value in graph.items():
        name = "__".join(name) if isinstance(name, tuple) else name
        if isinstance(value, Mapping):
            leaves.update({(name, field): leaf for field, leaf in value.items()})
        else:
            leaves[name,] = value
    return {key: leaf for key, leaf in leaves.items() if key[-1] != "num_nodes"}


def check_names(schema: Schema, leaves: Mapping[Key, Any]) -> None:
    """Refuse undeclared fields, and missing ones unless their whole type is left out."""
    declared = [field.key for field in schema.fields]
    for key in leaves:
        if key not in declared:
            raise ValueError(
                f"Graph field {'.'.join(map(str, key))!r} is not in the spec, which has "
                f"{['.'.join(key) for key in declared]}. Declare it or leave it out."
            )
    for field in schema.fields:
        if field.key not in leaves and (
            len(field.key) == 1 or any(key[0] == field.key[0] for key in leaves)
        ):
            hint = " Pass [] for a graph without edges." if field.dim else ""
            raise ValueError(f"{field.label} is missing.{hint}")


def to_arrays(schema: Schema, graph: Any) -> dict[Key, np.ndarray]:
    """Copy an author's graph into arrays of the schema's dtypes and ranks."""
    leaves = flatten_graph(graph)
    if leaves.keys() != schema.keys:
        check_names(schema, leaves)
    arrays = {}
    for field in schema.fields:
        value = leaves.get(field.key, ())
        if field.role == "context":
            arrays[field.key] = field.convert_row(value, field.label)
            continue
        array = field.convert(value, field.label)
        if array.shape == (0,) or (field.dim and array.shape == (0, 2)):
            array = array.reshape((2, 0) if field.dim else (0, *field.shape))
        elif array.ndim == 1 and field.shape == (1,):
            array = array[:, None]
        arrays[field.key] = array
    return arrays
