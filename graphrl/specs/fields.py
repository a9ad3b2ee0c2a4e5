"""The key, the form and the role of each field of a graph."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal, TypeVar, cast

import numpy as np
import torch
from tensordict import NestedKey
from torchrl.data import Bounded, Categorical, Composite, MultiCategorical, TensorSpec

from graphrl.specs.leaves import NodeIndex

Key = tuple[str, ...]
EdgeType = tuple[str, str, str]
RowType = str | EdgeType
"""A node type or an edge type."""
Owner = RowType | None
"""The type whose rows a field has; None for context."""
Role = Literal["node", "edge", "edge_index", "context"]
Bounds = tuple[Any, Any]
"""The lowest and the highest value allowed, each an int or an array."""
Array = TypeVar("Array", np.ndarray, torch.Tensor)
_Type = TypeVar("_Type", bound=RowType)

# A homogeneous graph is a heterogeneous graph with these two types.
NODE = "node"
EDGE: EdgeType = (NODE, "to", NODE)

_LARGE = np.float64(2**24)  # where float32 loses whole numbers; map coordinates in metres are below


def as_key(key: NestedKey) -> Key:
    return (key,) if isinstance(key, str) else tuple(key)


def leaves(tree: object, path: Key = ()) -> Iterator[tuple[Key, Any]]:
    """The leaves of nested dicts or Composites, with their paths."""
    if isinstance(tree, Mapping | Composite):
        for name, child in tree.items():
            yield from leaves(child, (*path, name))
    else:
        yield path, tree


def nest(by_path: Mapping[Key, Any]) -> Any:
    """Undo ``leaves``."""
    if () in by_path:
        return by_path[()]
    tree: dict[str, Any] = {}
    for path, value in by_path.items():
        branch = tree
        for name in path[:-1]:
            branch = branch.setdefault(name, {})
        branch[path[-1]] = value
    return tree


def as_array(tensor: torch.Tensor) -> np.ndarray:
    """A tensor's values in NumPy, which holds bfloat16 as float32."""
    if tensor.requires_grad or not tensor.is_cpu:
        tensor = tensor.detach().cpu()
    return (tensor.float() if tensor.dtype == torch.bfloat16 else tensor).numpy()


def reshaped(array: Array, shape: tuple[int, ...], name: str) -> Array:
    """``array`` in ``shape``, if the two differ only in axes of size one."""
    if array.shape == shape:
        return array
    if [size for size in array.shape if size != 1] != [size for size in shape if size != 1]:
        raise ValueError(f"{name}: expected shape {list(shape)}, got {list(array.shape)}.")
    return array.reshape(shape)


def out_of_range(values: torch.Tensor, bounds: Bounds | None) -> torch.Tensor:
    """For each value, whether it is NaN, infinite or outside the ``bounds``."""
    outside = ~values.isfinite()
    if bounds is not None:
        values = values if values.is_floating_point() else values.long()
        low, high = (torch.as_tensor(bound).to(values.device) for bound in bounds)
        outside |= (values < low) | (values > high)
    return outside


@dataclass(frozen=True, eq=False)
class RowFormat:
    """The shape, dtype and range of a spec, for fast checks in NumPy."""

    row: TensorSpec

    @cached_property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.row.shape)

    @cached_property
    def dtype(self) -> np.dtype:
        return as_array(torch.empty(0, dtype=self.row.dtype)).dtype

    @cached_property
    def bounds(self) -> Bounds | None:
        if isinstance(self.row, MultiCategorical):
            return 0, self.row.nvec.cpu().numpy() - 1
        if isinstance(self.row, Categorical) and self.row.dtype != torch.bool:
            return 0, self.row.space.n - 1
        if isinstance(self.row, Bounded):
            return as_array(self.row.low), as_array(self.row.high)
        return None

    @cached_property
    def _takes_any_float(self) -> bool:
        return self.dtype.kind == "f" and self.bounds is None and self.row.shape.numel() == 1

    @cached_property
    def _blank_row(self) -> np.ndarray:
        row = np.full(self.shape, -1 if isinstance(self.row, NodeIndex) else 0)
        return np.asarray(row if self.bounds is None else row.clip(*self.bounds), self.dtype)

    def blank(self, *rows: int) -> np.ndarray:
        """Filler rows that obey the spec: zero or the nearest bound, and -1 for a node index."""
        array = np.empty((*rows, *self.shape), self.dtype)
        array[...] = self._blank_row
        return array

    def convert(self, value: object, name: str) -> np.ndarray:
        """A copy of ``value`` in the spec's dtype. Floats may round, but integers must fit."""
        if type(value) is np.ndarray and value.dtype == self.dtype:
            return value.copy()
        if isinstance(value, torch.Tensor):
            value = as_array(value)
        try:
            original = np.asarray(value)
        except (ValueError, TypeError, RuntimeError):
            raise ValueError(f"{name}: expected numbers in rows of one length.") from None
        if original.dtype.kind not in "biuf":
            raise ValueError(f"{name}: expected numbers, got {value!r:.60}.")
        if self.dtype.kind == "f":
            if self.dtype.itemsize < 8 and original.dtype != self.dtype and original.ndim:
                self._require_precision(original, name)
            return original.astype(self.dtype, order="C")
        with np.errstate(invalid="ignore"):
            array = original.astype(self.dtype, order="C")
        if (array != original).any():
            raise ValueError(
                f"{name}: expected {self.dtype}, got {original[array != original][0]}."
            )
        return array

    def _require_precision(self, rows: np.ndarray, name: str) -> None:
        """Refuse large values, such as timestamps, whose differences rounding would erase."""
        if len(rows) < 3 or not np.count_nonzero(np.abs(rows[0]) > _LARGE):
            return
        columns = rows.reshape(len(rows), -1).astype(np.float64)
        size, spread = np.abs(columns[0]), np.ptp(columns, axis=0)
        # Less than this is float64's own rounding, and two values may be close by chance.
        is_lost = (size > _LARGE) & (spread > 1e-14 * size) & (spread < 1e-6 * size)
        for column in columns.T[is_lost]:
            if len(np.unique(column)) > 2:
                raise ValueError(
                    f"{name}: {self.dtype} cannot tell values from {column.min()} to "
                    f"{column.max()} apart. Declare it as Unbounded({self.shape}, "
                    "dtype=torch.float64), or subtract an origin, such as the current time."
                )

    def convert_row(self, value: object, name: str) -> np.ndarray:
        """Convert and check a single row. Axes of size one may be missing or added."""
        if type(value) is float and self._takes_any_float and abs(value) < 6e4:  # fits a float16
            return np.array(value, self.dtype).reshape(self.shape)
        array = reshaped(self.convert(value, name), self.shape, name)
        self.check(array, name)
        return array

    def has_fault(self, values: torch.Tensor) -> torch.Tensor:
        """Whether :meth:`check` would raise, as a flag that stays on the device."""
        return out_of_range(values, self.bounds).any()

    def check(self, array: np.ndarray, name: str) -> None:
        if array.dtype.kind == "f" and np.count_nonzero(np.isfinite(array)) < array.size:
            found = array[~np.isfinite(array)][0]
            raise ValueError(f"{name}: expected finite values, got {found}.")
        if self.bounds is not None:
            low, high = self.bounds
            outside = (array < low) | (array > high)
            if np.count_nonzero(outside):
                raise ValueError(
                    f"{name}: expected values from {low} to {high}, got {array[outside][0]}."
                )


@dataclass(frozen=True, eq=False)
class Field(RowFormat):
    """One leaf of a graph."""

    key: Key
    role: Role
    owner: Owner

    @cached_property
    def name(self) -> str:
        return ".".join(self.key)

    @cached_property
    def label(self) -> str:
        return f"Graph field {self.name!r}"

    @cached_property
    def dim(self) -> int:
        """The axis along which the rows lie."""
        return 1 if self.role == "edge_index" else 0

    @cached_property
    def ends(self) -> tuple[str, str]:
        """The node types of the sources and the targets of an edge field."""
        source, _, target = cast(EdgeType, self.owner)
        return source, target

    @cached_property
    def target(self) -> str | None:
        """The node type that a ``NodeIndex`` field points at."""
        return (self.row.node_type or NODE) if isinstance(self.row, NodeIndex) else None

    def references(self, rows: torch.Tensor) -> list[tuple[torch.Tensor, str]]:
        """The nodes that ``rows`` name, as views of shape ``[..., rows]``, each with their type."""
        if self.role != "edge_index":
            return [] if self.target is None else [(rows.movedim(0, -1), self.target)]
        source, target = self.ends
        return [(rows, source)] if source == target else [(rows[0], source), (rows[1], target)]

    def as_rows(self, array: Array) -> Array:
        """Give ``[]``, or a flat list of single values, the axes of this node or edge field."""
        if self.role == "edge_index" and array.shape in ((0,), (0, 2)):
            return array.reshape(2, 0)
        if array.shape == (0,):
            return array.reshape(0, *self.shape)
        if array.ndim == 1 and self.shape == (1,):
            return array[:, None]
        return array

    def check_form(self, shape: tuple[int, ...], dtype: np.dtype | torch.dtype) -> None:
        expected: tuple[int | str, ...]
        if self.role == "context":
            expected, fits = self.shape, shape == self.shape
        elif self.role == "edge_index":
            expected, fits = (2, "E"), len(shape) == 2 and shape[0] == 2
        else:
            expected = ("N" if self.role == "node" else "E", *self.shape)
            fits = len(shape) > 0 and shape[1:] == self.shape
        if not fits:
            flipped = self.role == "edge_index" and shape[1:] == (2,)
            raise ValueError(
                f"{self.label}: expected shape [{', '.join(map(str, expected))}], got "
                f"{list(shape)}.{' Transpose a list of pairs.' if flipped else ''}"
            )
        wanted = self.row.dtype if isinstance(dtype, torch.dtype) else self.dtype
        if dtype != wanted:
            raise ValueError(f"{self.label}: expected dtype {wanted}, got {dtype}.")


class GraphSchema:
    """The fields of a graph spec, grouped by node and edge type.

    Attributes:
        hidden: the names of further fields that a graph may have, and that are not read.
    """

    def __init__(
        self, fields: list[Field], heterogeneous: bool, hidden: Collection[str] = ()
    ) -> None:
        self.heterogeneous, self.hidden = heterogeneous, hidden
        self.keys = {field.key for field in fields}
        self.nodes: dict[str, list[Field]] = {}
        self.edges: dict[EdgeType, list[Field]] = {}
        self.edge_index = {f.owner: f for f in fields if f.role == "edge_index"}
        self.context = [field for field in fields if field.role == "context"]
        for field in fields:
            if field.role == "node":
                self.nodes.setdefault(str(field.owner), []).append(field)
        for edge_type in self.edge_index:
            edge_fields = [f for f in fields if f.role == "edge" and f.owner == edge_type]
            self.edges[cast(EdgeType, edge_type)] = edge_fields
        # Nodes come first, since the other fields are checked against their counts.
        order = ["node", "edge_index", "edge", "context"]
        self.fields = sorted(fields, key=lambda field: order.index(field.role))

    @property
    def row_types(self) -> list[RowType]:
        return [*self.nodes, *self.edges]

    def without(self, hidden: Collection[str]) -> GraphSchema:
        if not hidden:
            return self
        kept = [field for field in self.fields if field.name not in hidden]
        return GraphSchema(kept, self.heterogeneous, hidden)

    def node_type(self, name: RowType | None, user: str) -> str:
        """Resolve a node type, which may be None if there is only one. Errors name ``user``."""
        return self._resolve(name, list(self.nodes), user, "node_type")

    def edge_type(self, name: RowType | None, user: str) -> EdgeType:
        return self._resolve(name, list(self.edges), user, "edge_type")

    def _resolve(self, name: object, known: list[_Type], user: str, argument: str) -> _Type:
        if name is None and len(known) == 1:
            return known[0]
        if name not in known:
            allowed = f"one of {known}" if self.heterogeneous else "None, as the graph has no types"
            raise ValueError(f"{user}: {argument} must be {allowed}; got {name!r}.")
        return name
