"""To and from PyG containers that batch each field by its spec, where PyG would go by its name.

Users' pickles name these classes, so they cannot move.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch_geometric.data import Batch, Data, HeteroData
from torch_geometric.data.storage import BaseStorage

from graphrl.errors import MissingFieldError
from graphrl.ragged.segments import Segments
from graphrl.specs.fields import GraphSchema, Key, Owner

GRAPH = 0
"""The target of a field that holds the number of its graph in a batch."""
Targets = dict[tuple[Owner, str], Owner | int]
"""For each field that points at rows, by its type and name: the type that it points at."""


class NodeOffset(Tensor):
    """The increment of a field of node rows: adding or subtracting it leaves -1 alone."""

    @classmethod
    def __torch_function__(
        cls,
        func: Callable[..., Any],
        types: Sequence[type],
        args: Sequence[Any] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        if func in (Tensor.add, Tensor.sub) and type(args[0]) is Tensor:
            rows, offset = args[0], args[1].as_subclass(Tensor)
            return torch.where(rows < 0, rows, func(rows, offset))
        return super().__torch_function__(func, types, args, kwargs)


class _Roles:
    """Tells PyG how to batch each field, from the ``Targets`` in ``_targets``."""

    def __cat_dim__(self, key: str, value: object, *args: object, **kwargs: object) -> int:
        return -1 if key == "edge_index" else 0

    def __inc__(
        self: Data | HeteroData,
        key: str,
        value: object,
        store: BaseStorage | None = None,
        **kwargs: object,
    ) -> int | Tensor:
        if key == "edge_index":
            return super().__inc__(key, value, store)  # type: ignore[misc]
        targets = self.__dict__.get("_targets", {})
        place = (getattr(store, "_key", None), key)
        if place not in targets:
            return 0
        target = targets[place]
        if target == GRAPH:
            return 1
        rows = self if isinstance(self, Data) else self[target]
        count = rows.num_nodes if isinstance(target, str) else rows.edge_index.shape[1]
        return torch.tensor(count).as_subclass(NodeOffset)

    def stores_as(self, data: Data | HeteroData) -> Data | HeteroData:
        # PyG calls this on each new container when it collates or separates.
        self.__dict__["_targets"] = data.__dict__.get("_targets", {})
        return super().stores_as(data)  # type: ignore[misc]


class GraphData(_Roles, Data):
    pass


class HeteroGraphData(_Roles, HeteroData):
    pass


class _BatchType(type(Batch), type(Data)):  # type: ignore[misc]
    pass


class GraphDataBatch(Batch, GraphData, metaclass=_BatchType):
    pass


class HeteroGraphDataBatch(Batch, HeteroGraphData, metaclass=_BatchType):
    pass


def pointer_targets(schema: GraphSchema) -> Targets:
    return {
        (field.owner if schema.heterogeneous else None, field.key[-1]): field.target
        for field in schema.fields
        if field.target is not None
    }


def container(heterogeneous: bool, batched: bool, targets: Targets) -> Data | HeteroData:
    """An empty PyG graph or batch."""
    if batched:
        # Batch's metaclass would build a class on the fly, which other processes cannot unpickle.
        data = type.__call__(HeteroGraphDataBatch if heterogeneous else GraphDataBatch)
    else:
        data = HeteroGraphData() if heterogeneous else GraphData()
    data.__dict__["_targets"] = dict(targets)
    return data


def pyg_storage(data: Data | HeteroData, owner: Owner) -> Data | BaseStorage:
    """Where ``data`` keeps the fields of a node type, an edge type or (None) the context."""
    return data[owner] if owner is not None and isinstance(data, HeteroData) else data


def read_pyg(
    data: Data | HeteroData, schema: GraphSchema
) -> tuple[dict[Key, Tensor], dict[Owner, Segments]]:
    """The ``values`` and ``segments`` of a graph or a batch."""
    values = {}
    for field in schema.fields:
        storage = pyg_storage(data, field.owner)
        if field.key[-1] not in storage:
            raise MissingFieldError(f"{field.label} is missing.")
        values[field.key] = storage[field.key[-1]]
    if not torch.compiler.is_compiling():
        _require_known_nodes(schema, values)
    nodes = {name: pyg_storage(data, name) for name in schema.nodes}
    if not any("batch" in storage for storage in nodes.values()):
        sizes: dict[Owner, int] = {
            field.owner: values[field.key].shape[field.dim]
            for field in reversed(schema.fields)
            if field.role != "context"
        }
        device = values[schema.fields[0].key].device
        return values, {owner: Segments.one(size, device) for owner, size in sizes.items()}

    graph_of: dict[Owner, Tensor] = {name: storage.batch.long() for name, storage in nodes.items()}
    if isinstance(data, Batch):
        count = data.num_graphs
    elif schema.context:
        count = values[schema.context[0].key].shape[0]
    else:
        count = max((int(batch.max()) + 1 for batch in graph_of.values() if len(batch)), default=1)
    for edge_type in schema.edges:
        sources = values[schema.edge_index[edge_type].key][0]
        graph_of[edge_type] = graph_of[edge_type[0]].index_select(0, sources)
    return values, {owner: Segments.from_segment_ids(ids, count) for owner, ids in graph_of.items()}


def _require_known_nodes(schema: GraphSchema, values: Mapping[Key, Tensor]) -> None:
    """Before anything is counted by node: a raw id would size the memory for that."""
    for field in schema.fields:
        rows, lowest = values[field.key], 0 if field.role == "edge_index" else -1
        for nodes, node_type in field.references(rows) if rows.numel() else ():
            count = values[schema.nodes[node_type][0].key].shape[0]
            least, most = map(int, nodes.aminmax())
            if least < lowest or most >= count:
                raise IndexError(
                    f"{field.name} points outside its {count} {node_type!r} rows, at "
                    f"{least if least < lowest else most}. Number the nodes from 0."
                )


def write_pyg(
    schema: GraphSchema, values: Mapping[Key, Tensor], segments: Mapping[Owner, Segments]
) -> Batch:
    """Undo :func:`read_pyg`."""
    data = container(schema.heterogeneous, True, pointer_targets(schema))
    for field in schema.fields:
        pyg_storage(data, field.owner)[field.key[-1]] = values[field.key]
    for node_type, fields in schema.nodes.items():
        nodes = segments[node_type]
        storage = data[node_type] if schema.heterogeneous else data.stores[0]
        storage.batch, storage.ptr = nodes.segment_ids, nodes.ptr
        if all(field.key[-1] != "x" for field in fields):  # else PyG guesses from names
            storage.num_nodes = nodes.total
            if not torch.compiler.is_exporting():
                storage._num_nodes = nodes.lengths.tolist()
    data._num_graphs = nodes.count
    if not torch.compiler.is_exporting():  # an exporter cannot trace these
        data._slice_dict, data._inc_dict = _slices_and_increments(schema, segments)
    return data


def _slices_and_increments(
    schema: GraphSchema, segments: Mapping[Owner, Segments]
) -> tuple[dict[Owner, Any], dict[Owner, Any]]:
    """What ``to_data_list`` reads: where each graph's rows lie, and what was added to them."""
    zeros = torch.zeros_like(next(iter(segments.values())).lengths)
    slices: dict[Owner, Any] = {}
    increments: dict[Owner, Any] = {}
    for field in schema.fields:
        name, is_nested = field.key[-1], len(field.key) > 1
        if field.role == "context":
            bounds = torch.arange(len(zeros) + 1, device=zeros.device)
        else:
            bounds = segments[field.owner].ptr
        increment = zeros
        if field.role == "edge_index":
            sources, targets = (segments[end].ptr[:-1] for end in field.ends)
            increment = torch.stack([sources, targets], 1).unsqueeze(-1) if is_nested else sources
        elif field.target is not None:
            increment = segments[field.target].ptr[:-1].as_subclass(NodeOffset)
        if is_nested:
            slices.setdefault(field.owner, {})[name] = bounds
            increments.setdefault(field.owner, {})[name] = increment
        else:
            slices[name], increments[name] = bounds, increment
    return slices, increments
