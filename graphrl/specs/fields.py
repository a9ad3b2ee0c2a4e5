"""The role of each field of a graph, and the checks that follow from it."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal, TypeVar

import numpy as np
import torch
from torchrl.data import Bounded, Categorical, MultiCategorical, TensorSpec

from graphrl.specs.leaves import NodeIndex

Key = tuple[str, ...]
EdgeType = tuple[str, str, str]
RowType = str | EdgeType
"""A node type or an edge type."""
Role = Literal["node", "edge", "edge_index", "context"]
Array = TypeVar("Array", np.ndarray, torch.Tensor)

# A homogeneous graph is a heterogeneous graph with these two types.
NODE = "node"
EDGE: EdgeType = (NODE, "to", NODE)


def as_array(tensor: torch.Tensor) -> np.ndarray:
    """A tensor's values in NumPy, which holds bfloat16 as float32."""
    tensor = tensor.detach().cpu()
    return (tensor.float() if tensor.dtype == torch.bfloat16 else tensor).numpy()


def reshaped(array: Array, shape: tuple[int, ...], name: str) -> Array:
    """``array`` in ``shape``, if the two differ only in axes of size one."""
    if array.shape == shape:
        return array
    if [size for size in array.shape if size != 1] != [size for size in shape if size != 1]:
        raise ValueError(f"{name}: expected shape {list(shape)}, got {list(array.shape)}.")
    return array.reshape(shape)


@dataclass(frozen=True, eq=False)
class RowFormat:
    """The shape, dtype and range of a spec, for fast checks in NumPy."""

    row: TensorSpec

    @cached_property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.row.shape)

    @cached_property
    def dtype(self) -> np.dtype[Any]:
        return as_array(torch.empty(0, dtype=self.row.dtype)).dtype

    @cached_property
    def bounds(self) -> tuple[Any, Any] | None:
        if isinstance(self.row, MultiCategorical):
            return 0, self.row.nvec.cpu().numpy() - 1
        if isinstance(self.row, Categorical) and self.row.dtype != torch.bool:
            return 0, self.row.space.n - 1
        if isinstance(self.row, Bounded):
            return as_array(self.row.low), as_array(self.row.high)
        return None

    def blank(self, *rows: int) -> np.ndarray:
        """Rows that stand for nothing, and still obey the spec."""
        array = np.full((*rows, *self.shape), -1 if isinstance(self.row, NodeIndex) else 0)
        return (array if self.bounds is None else array.clip(*self.bounds)).astype(self.dtype)

    def convert(self, value: Any, name: str) -> np.ndarray:
        """Copy ``value`` to the spec's dtype, unless that would change it."""
        if type(value) is np.ndarray and value.dtype == self.dtype:
            return value.copy()
        if isinstance(value, torch.Tensor):
            value = as_array(value)
        try:
            given = np.asarray(value)
        except (ValueError, TypeError, RuntimeError):
            raise ValueError(f"{name}: expected numbers in rows of one length.") from None
        if given.dtype.kind not in "biuf":
            raise ValueError(f"{name}: expected numbers, got {value!r:.60}.")
        if self.dtype.kind == "f":
            return given.astype(self.dtype, order="C")
        with np.errstate(invalid="ignore"):
            array = given.astype(self.dtype, order="C")
        if (array != given).any():
            raise ValueError(f"{name}: expected {self.dtype}, got {given[array != given][0]}.")
        return array

    def convert_row(self, value: Any, name: str) -> np.ndarray:
        """Convert and check a single row. Axes of size one may be missing or added."""
        array = reshaped(self.convert(value, name), self.shape, name)
        self.check(array, name)
        return array

    def check(self, array: np.ndarray, name: str) -> None:
        if array.dtype.kind == "f" and np.count_nonzero(np.isfinite(array)) < array.size:
            found = array[~np.isfinite(array)][0]
            raise ValueError(f"{name}: expected finite values, got {found}.")
        if self.bounds is not None:
            low, high = self.bounds
            outside = (array < low) | (array > high)
            if outside.any():
                raise ValueError(
                    f"{name}: expected values from {low} to {high}, got {array[outside][0]}."
                )


@dataclass(frozen=True, eq=False)
class Field(RowFormat):
    """One leaf of a graph. ``owner`` is its node type, its edge type, or None for context."""

    key: Key
    role: Role
    owner: Any

    @cached_property
    def label(self) -> str:
        return f"Graph field {'.'.join(self.key)!r}"

    @cached_property
    def dim(self) -> int:
        """The axis along which the rows lie."""
        return int(self.role == "edge_index")

    @cached_property
    def target(self) -> str | None:
        """The node type that a ``NodeIndex`` field points at."""
        return (self.row.node_type or NODE) if isinstance(self.row, NodeIndex) else None

    def as_rows(self, array: Array) -> Array:
        """Give ``[]``, or a flat list of single values, the axes of this node or edge field."""
        if array.shape == (0,) or (self.dim and array.shape == (0, 2)):
            return array.reshape((2, 0) if self.dim else (0, *self.shape))
        if array.ndim == 1 and self.shape == (1,):
            return array[:, None]
        return array

    def check_form(self, shape: tuple[int, ...], dtype: Any) -> None:
        rows = self.role != "context"
        if rows and dtype is self.dtype and len(shape) == 2 == len(self.shape) + 1:
            if shape[1 - self.dim] == self.shape[0]:  # the common case, kept fast
                return
        if (shape[: self.dim] + shape[self.dim + rows :] != self.shape) or (
            len(shape) != len(self.shape) + rows
        ):
            expected = [str(size) for size in self.shape]
            if rows:
                expected.insert(self.dim, "N" if self.role == "node" else "E")
            flipped = self.dim == 1 and len(shape) == 2 and shape[1] == 2
            raise ValueError(
                f"{self.label}: expected shape [{', '.join(expected)}], got {list(shape)}."
                + (" Transpose a list of pairs." if flipped else "")
            )
        wanted = self.row.dtype if isinstance(dtype, torch.dtype) else self.dtype
        if dtype != wanted:
            raise ValueError(f"{self.label}: expected dtype {wanted}, got {dtype}.")


class GraphSchema:
    """The fields of a graph spec, grouped by the type that owns them."""

    def __init__(self, fields: list[Field], heterogeneous: bool) -> None:
        self.heterogeneous = heterogeneous
        self.keys = {field.key for field in fields}
        self.nodes: dict[str, list[Field]] = {}
        self.edges: dict[EdgeType, list[Field]] = {}
        self.edge_index = {f.owner: f for f in fields if f.role == "edge_index"}
        self.context = [field for field in fields if field.role == "context"]
        for field in fields:
            if field.role == "node":
                self.nodes.setdefault(field.owner, []).append(field)
        for edge_type in self.edge_index:
            self.edges[edge_type] = [f for f in fields if f.role == "edge" and f.owner == edge_type]
        # Nodes come first, since the other fields are checked against their counts.
        order = ["node", "edge_index", "edge", "context"]
        self.fields = sorted(fields, key=lambda field: order.index(field.role))

    def node_type(self, name: str | None, user: str) -> str:
        """Resolve a node type, which may be left out when there is only one."""
        return self._resolve(name, list(self.nodes), user, "node_type")

    def edge_type(self, name: EdgeType | None, user: str) -> EdgeType:
        return self._resolve(name, list(self.edges), user, "edge_type")

    def _resolve(self, name: Any, known: list[Any], user: str, argument: str) -> Any:
        if name is None and len(known) == 1:
            return known[0]
        if name not in known:
            choices = f"one of {known}" if self.heterogeneous else "None, as the graph has no types"
            raise ValueError(f"{user}: {argument} must be {choices}; got {name!r}.")
        return name

    def row_count_error(self, field: Field, expected: int, found: int) -> ValueError:
        first = next(other for other in self.fields if other.owner == field.owner)
        return ValueError(
            f"{field.label}: expected {expected} rows, as in {'.'.join(first.key)!r}, got {found}."
        )

    def check(self, graph: Mapping[Key, np.ndarray]) -> dict[Any, int]:
        """Check one graph, and return the number of rows of each node and edge type."""
        counts: dict[Any, int] = {}
        for field in self.fields:
            array = graph[field.key]
            field.check_form(array.shape, array.dtype)
            if field.role != "context":
                rows = array.shape[field.dim]
                if counts.setdefault(field.owner, rows) != rows:
                    raise self.row_count_error(field, counts[field.owner], rows)
            field.check(array, field.label)
        for field in self.fields:
            array = graph[field.key]
            if field.target is not None:
                _check_nodes(field, array, -1, counts[field.target])
            elif field.role == "edge_index":
                source, _, target = field.owner
                if source == target:
                    _check_nodes(field, array, 0, counts[source])
                else:
                    _check_nodes(field, array[0], 0, counts[source], "source")
                    _check_nodes(field, array[1], 0, counts[target], "target")
        return counts


def _check_nodes(field: Field, nodes: np.ndarray, low: int, count: int, end: str = "") -> None:
    # As an unsigned number, a negative one is huge.
    if np.count_nonzero((nodes - low if low else nodes).view(np.uint64) >= count - low):
        found = nodes[(nodes < low) | (nodes >= count)][0]
        kind = f"{end} {field.owner[0 if end == 'source' else 2]!r} " if end else ""
        raise ValueError(
            f"{field.label}: expected rows of this graph's {count} {kind}nodes"
            f"{', or -1' if low else ''}, got {found}."
        )
