"""PyG containers that take the role of a field from the spec, never from its name."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch_geometric.data import Batch, Data, HeteroData

from graphrl.specs.fields import GraphSchema, Owner

GRAPH = 0
"""As the target of a field: it holds the number of its graph."""
Targets = dict[tuple[Owner, str], Owner | int]
"""For each field that points at rows, by its type and name: the type that it points at."""


class NodeOffset(Tensor):
    """The increment of a field of node rows: adding or subtracting it leaves -1 alone."""

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in (Tensor.add, Tensor.sub) and type(args[0]) is Tensor:
            rows, offset = args[0], args[1].as_subclass(Tensor)
            return torch.where(rows < 0, rows, func(rows, offset))
        return super().__torch_function__(func, types, args, kwargs)


class _Roles:
    """Tells PyG how to batch each field, from the ``Targets`` in ``_targets``."""

    def __cat_dim__(self, key: str, value: Any, *args: Any, **kwargs: Any) -> int:
        return -1 if key == "edge_index" else 0

    def __inc__(self: Any, key: str, value: Any, store: Any = None, **kwargs: Any) -> Any:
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

    def stores_as(self: Any, data: Any) -> Any:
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


def container(heterogeneous: bool, batched: bool, targets: Targets) -> Any:
    """An empty PyG graph or batch."""
    if batched:
        # Batch's metaclass would build a class on the fly, which other processes cannot unpickle.
        data = type.__call__(HeteroGraphDataBatch if heterogeneous else GraphDataBatch)
    else:
        data = HeteroGraphData() if heterogeneous else GraphData()
    data.__dict__["_targets"] = dict(targets)
    return data


def pyg_storage(data: Any, owner: Owner) -> Any:
    """Where ``data`` keeps the fields of a node type, an edge type or (None) the context."""
    return data[owner] if owner is not None and isinstance(data, HeteroData) else data
