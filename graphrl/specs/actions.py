"""Actions whose options come from the graph."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torchrl.data import TensorSpec

from graphrl.specs.fields import EdgeType, GraphSchema, RowType
from graphrl.specs.leaves import LeafSpec, RowsSpec, row_spec


def placeholder(dtype: torch.dtype) -> float:
    """What ``rand`` gives, since a spec cannot see the graph. The env draws a legal action."""
    return (torch.finfo if dtype.is_floating_point else torch.iinfo)(dtype).min


def is_placeholder(values: Tensor) -> bool:
    if values.dtype in (torch.bool, torch.uint8) or not values.numel():
        return False
    return bool((values == placeholder(values.dtype)).all())


class _OnRows:
    """An action about the rows of ``row_type``, which is None if the graph has only one."""

    row_type: RowType | None

    def row_type_in(self, graph: GraphSchema, who: str) -> RowType:
        if isinstance(self, SelectEdge | PerEdge):
            return graph.edge_type(self.row_type, who)
        return graph.node_type(self.row_type, who)


class Selection(_OnRows, LeafSpec):
    """The choice of one row of the graph."""

    def __init__(self, mask: str | None, row_type: RowType | None) -> None:
        super().__init__()
        self.mask_field = mask
        self.row_type = row_type

    def _settings(self) -> dict[str, Any]:
        return {"mask": self.mask_field, "type": self.row_type}

    def is_in(self, val: Tensor) -> bool:
        return val.dtype == self.dtype and bool(((val >= 0) | (val == self.rand())).all())

    def rand(self, shape: Sequence[int] | None = None) -> Tensor:
        return self.zero(shape).fill_(placeholder(self.dtype))


class SelectNode(Selection):
    """Choose a node. The action is its row in its own graph.

    Args:
        mask: the name of a boolean node field that is true for the legal nodes.
        node_type: in a heterogeneous graph, the type to choose from.
    """

    def __init__(self, *, mask: str | None = None, node_type: str | None = None) -> None:
        super().__init__(mask, node_type)


class SelectEdge(Selection):
    """Choose an edge: for an agent in a group, one that leaves its node.

    The action is the edge's column in the ``edge_index`` of its own graph.

    Args:
        mask: the name of a boolean edge field that is true for the legal edges.
        edge_type: in a heterogeneous graph, the type to choose from.
    """

    row_type: EdgeType | None

    def __init__(self, *, mask: str | None = None, edge_type: EdgeType | None = None) -> None:
        super().__init__(mask, edge_type)


class PerRow(_OnRows, RowsSpec):
    """One value for each row of the graph."""

    def __init__(self, spec: TensorSpec, row_type: RowType | None) -> None:
        super().__init__(row_spec(spec, f"The spec of {type(self).__name__}"), packed=True)
        self.row_type = row_type

    def _settings(self) -> dict[str, Any]:
        return {"spec": self.row, "type": self.row_type}

    def rand(self, shape: Sequence[int] | None = None) -> Tensor:
        if self.dtype in (torch.bool, torch.uint8):  # no value to spare for a placeholder
            return self.zero(shape)
        return self._repeat(self.row.zero([1]).fill_(placeholder(self.dtype)), shape)

    def is_in(self, val: Tensor) -> bool:
        return super().is_in(val) or (
            type(val) is type(self.rand()) and bool((val == self.rand()).all())
        )


class PerNode(PerRow):
    """Give each node a value of ``spec``: one ``Ragged`` action with one log-probability.

    Args:
        spec: the TorchRL spec of one node's value.
        node_type: in a heterogeneous graph, the type that gets values.
    """

    def __init__(self, spec: TensorSpec, *, node_type: str | None = None) -> None:
        super().__init__(spec, node_type)


class PerEdge(PerRow):
    """Give each edge a value of ``spec``: one ``Ragged`` action with one log-probability.

    Args:
        spec: the TorchRL spec of one edge's value.
        edge_type: in a heterogeneous graph, the type that gets values.
    """

    def __init__(self, spec: TensorSpec, *, edge_type: EdgeType | None = None) -> None:
        super().__init__(spec, edge_type)
