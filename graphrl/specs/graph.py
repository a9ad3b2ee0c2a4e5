"""Specs of whole graphs, and how to find one among an env's observations."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any, Self

import torch
from tensordict import NestedKey, TensorDict, TensorDictBase, lazy_stack
from torch import Tensor
from torchrl.data import Categorical, Composite, TensorSpec, Unbounded

from graphrl.ragged.stacks import FlatStack
from graphrl.ragged.tensor import Ragged
from graphrl.specs.convert import graphs_under, read_columns, to_tensordict
from graphrl.specs.fields import EDGE, NODE, EdgeType, Field, GraphSchema, Key, Owner, Role, as_key
from graphrl.specs.leaves import NodeIndex, RowsSpec, row_spec
from graphrl.specs.validation import check_each

Fields = Mapping[str, "int | TensorSpec"]

RESERVED_NAMES = ("batch", "ptr", "num_nodes", "edge_index", "shape", "device", "dtype", "space")
_PYG_NODES, _PYG_EDGES = ("x", "pos"), ("edge_attr", "edge_weight")


class FieldSpec(RowsSpec):
    """A node or edge field. It holds its own role, as TorchRL copies specs leaf by leaf."""

    def __init__(self, row: TensorSpec, role: Role, owner: Owner) -> None:
        super().__init__(row, dim=1 if role == "edge_index" else 0)
        self.role = role
        self.owner = owner

    def _settings(self) -> dict[str, object]:
        return {**super()._settings(), "role": self.role, "owner": self.owner}


def _keeping_class(name: str) -> Callable[..., Any]:
    """Run a Composite method on a plain copy, as it would misread our constructor's arguments."""

    def method(self: BaseGraphSpec, *args: Any, **kwargs: Any) -> Any:
        if name == "__getitem__" and _is_key(args[0]):
            return Composite.__getitem__(self, args[0])
        plain = Composite(dict(self.items()), shape=self.shape, device=self.device)
        out = getattr(plain, name)(*args, **kwargs)
        for spec in out if isinstance(out, tuple) else (out,):
            spec.__class__ = type(self)
        return out

    return method


def _is_key(index: object) -> bool:
    if isinstance(index, tuple) and index:
        return _is_key(index[0])
    return isinstance(index, str)


class BaseGraphSpec(Composite):
    """What ``GraphSpec`` and ``HeteroGraphSpec`` share: all but the constructor."""

    __getitem__ = _keeping_class("__getitem__")
    _reshape = _keeping_class("_reshape")
    clone = _keeping_class("clone")
    expand = _keeping_class("expand")
    squeeze = _keeping_class("squeeze")
    to = _keeping_class("to")
    unbind = _keeping_class("unbind")
    unsqueeze = _keeping_class("unsqueeze")

    def empty(self) -> Composite:
        return Composite(shape=self.shape, device=self.device)

    def set(self, name: NestedKey, spec: TensorSpec) -> Self:
        # A stock transform may swap a field for a stock spec, say of another dtype.
        old = self.get(name, None) if isinstance(name, str) else None
        if isinstance(old, FieldSpec) and not isinstance(spec, FieldSpec):
            row = Unbounded(spec.shape[self.ndim + 1 :], dtype=spec.dtype, device=spec.device)
            spec = FieldSpec(row, old.role, old.owner).expand(spec.shape)
            spec.packed = old.packed
        return super().set(name, spec)

    def validate(self, graph: object) -> None:
        """Raise a ``ValueError`` that names the field, unless ``graph`` fits this spec.

        Args:
            graph: a TensorDict of any batch size (lazy, dense or packed), or one graph as an
                env may give it: a dict, a PyG ``Data`` or ``HeteroData``, or a NetworkX graph.
        """
        schema = schema_of(self)
        if not isinstance(graph, TensorDictBase):
            graph = to_tensordict(schema, graph)
        graphs = graphs_under(FlatStack.of(graph), schema, ())
        check_each(schema, read_columns(schema, graphs), graphs.batch_size)

    def is_in(self, val: object) -> bool:
        """Whether :meth:`validate` passes."""
        try:
            self.validate(val)
        except ValueError:
            return False
        return True

    def rand(self, shape: Sequence[int] | None = None) -> TensorDictBase:
        """Valid graphs of varied size: packed if the spec is, else stacked lazily."""
        schema = schema_of(self)

        def draw(batch: Sequence[int]) -> TensorDictBase:
            if batch:
                return stack([draw(batch[1:]) for _ in range(batch[0])])
            return TensorDict(random_graph(schema, packed), device=self.device)

        packed = any(getattr(leaf, "packed", False) for leaf in self.values(True, True))
        stack: Callable[..., TensorDictBase] = torch.stack if packed else lazy_stack
        return draw((*(shape or ()), *self.shape))


class GraphSpec(BaseGraphSpec):
    """Describes graphs with any number of nodes and edges.

    A field is a width (float32) or the TorchRL spec of one row. A node field is ``[N, *row]``,
    an edge field ``[E, *row]``, and ``edge_index``, which every graph has, is ``[2, E]``.

    Args:
        nodes: the node fields; at least one.
        edges: the edge fields.
        context: fields with one row per graph.

    Examples:
        >>> spec = GraphSpec(nodes={"x": 4}, edges={"edge_attr": 2})
        >>> spec["x"].shape, spec["edge_index"].shape
        (torch.Size([-1, 4]), torch.Size([2, -1]))
        >>> spec.is_in(spec.rand())
        True
    """

    def __init__(
        self, nodes: Fields, edges: Fields | None = None, context: Fields | None = None
    ) -> None:
        leaves = _LeafBuilder([NODE], heterogeneous=False)
        super().__init__(
            _unique(leaves.nodes(NODE, nodes), leaves.edges(EDGE, edges), leaves.rows(context))
        )


class HeteroGraphSpec(BaseGraphSpec):
    """Describes graphs with several types of nodes and edges.

    Fields are as in :class:`GraphSpec`. They are stored under their type, such as
    ``("op", "x")`` or ``("op__on__machine", "edge_index")``.

    Args:
        nodes: the fields of each node type.
        edges: the fields of each ``(source, relation, target)`` edge type.
        context: fields with one row per graph.

    Examples:
        >>> spec = HeteroGraphSpec(
        ...     nodes={"op": {"x": 4}, "machine": {"x": 2}}, edges={("op", "on", "machine"): {}}
        ... )
        >>> spec["op__on__machine", "edge_index"].shape
        torch.Size([2, -1])
    """

    def __init__(
        self,
        nodes: Mapping[str, Fields],
        edges: Mapping[EdgeType, Fields] | None = None,
        context: Fields | None = None,
    ) -> None:
        if not (isinstance(nodes, Mapping) and isinstance(edges or {}, Mapping)):
            raise ValueError(
                "The nodes and edges of a HeteroGraphSpec are dicts from each type to its fields, "
                "such as {'op': {'x': 4}} and {('op', 'before', 'op'): {}}."
            )
        if not nodes:
            raise ValueError("A HeteroGraphSpec needs at least one node type.")
        leaves = _LeafBuilder(list(nodes), heterogeneous=True)
        super().__init__(
            _unique(
                {_type_name(name): leaves.nodes(name, fields) for name, fields in nodes.items()},
                {
                    leaves.edge_name(edge): leaves.edges(edge, fields)
                    for edge, fields in (edges or {}).items()
                },
                leaves.rows(context),
            )
        )


class _LeafBuilder:
    """Checks and builds the leaves of a spec whose node types are ``names``."""

    def __init__(self, names: list[str], heterogeneous: bool) -> None:
        self.names = names
        self.heterogeneous = heterogeneous

    def nodes(self, name: str, fields: Fields) -> dict[str, TensorSpec]:
        rows = self.rows(fields, name)
        if not rows:
            raise ValueError(
                f"{f'Node type {name!r}' if self.heterogeneous else 'A graph'} needs at least one "
                "node field, whose rows count the nodes. A constant will do, as in {'x': 1}."
            )
        return {field: FieldSpec(row, "node", name) for field, row in rows.items()}

    def edges(self, name: EdgeType, fields: Fields | None) -> dict[str, TensorSpec]:
        index = FieldSpec(Unbounded((2,), dtype=torch.int64), "edge_index", name)
        rows = self.rows(fields)
        return {"edge_index": index} | {f: FieldSpec(row, "edge", name) for f, row in rows.items()}

    def edge_name(self, name: EdgeType) -> str:
        if not (isinstance(name, tuple) and len(name) == 3):
            raise ValueError(f"An edge type is a (source, relation, target) tuple, got {name!r}.")
        if name[0] not in self.names or name[2] not in self.names:
            raise ValueError(f"Edge type {name} must join two of the node types {self.names}.")
        return "__".join(map(_type_name, name))

    def rows(self, fields: Fields | None, node_type: str | None = None) -> dict[str, TensorSpec]:
        """The spec of one row of each field. ``node_type`` is the type of node fields."""
        if not isinstance(fields, Mapping | None):
            raise ValueError(f"Fields are a dict such as {{'x': 4}}, got {fields!r}.")
        rows = {}
        for name, spec in (fields or {}).items():
            if not isinstance(name, str) or name in RESERVED_NAMES or name[:1] in ("", "_"):
                raise ValueError(
                    f"{name!r} cannot name a field: names are strings that do not start with "
                    f"'_', and {', '.join(RESERVED_NAMES)} are reserved."
                )
            rows[name] = row = row_spec(spec, f"Field {name!r}")
            if isinstance(row, NodeIndex):
                only_type = self.names[0] if len(self.names) == 1 else None
                target = row.node_type or node_type or only_type
                if target not in self.names:
                    raise ValueError(
                        f"Field {name!r}: NodeIndex must name one of the node types {self.names}."
                    )
                row.node_type = target if self.heterogeneous else None
        return rows


def _type_name(name: str) -> str:
    if not isinstance(name, str) or "__" in name or name in ("", *RESERVED_NAMES):
        raise ValueError(
            f"{name!r} cannot name a type: names are strings without '__', and "
            f"{', '.join(RESERVED_NAMES)} are reserved."
        )
    return name


def _unique(*groups: Mapping[str, object]) -> dict[str, object]:
    merged: dict[str, object] = {}
    for group in groups:
        if repeated := merged.keys() & group.keys():
            raise ValueError(f"The name {min(repeated)!r} is used twice in one graph spec.")
        merged.update(group)
    return merged


def schema_of(spec: BaseGraphSpec) -> GraphSchema:
    if not isinstance(spec, BaseGraphSpec):
        raise TypeError(f"Expected a GraphSpec or HeteroGraphSpec, got {type(spec).__name__}.")
    fields = []
    for name, leaf in spec.items(True, True):
        key = as_key(name)
        if isinstance(leaf, FieldSpec):
            fields.append(Field(leaf.row.to("cpu"), key, leaf.role, leaf.owner))
        elif len(key) == 1 and -1 not in leaf.shape:
            fields.append(Field(unbatched(leaf, spec.ndim).to("cpu"), key, "context", None))
        else:
            raise ValueError(f"{name!r} was added to a graph spec as neither node nor edge field.")
    return GraphSchema(fields, heterogeneous=isinstance(spec, HeteroGraphSpec))


def unbatched(spec: TensorSpec, ndim: int) -> TensorSpec:
    """``spec`` without its ``ndim`` leading axes."""
    for _ in range(ndim):
        spec = spec[0]
    return spec


def packed_spec(spec: BaseGraphSpec) -> BaseGraphSpec:
    """The spec of the same graphs with ``Ragged`` leaves."""
    out: BaseGraphSpec = spec.clone()
    for leaf in out.values(True, True):
        if isinstance(leaf, FieldSpec):
            leaf.packed = True
    return out


def find_graph_spec(observed: Composite, key: Key | None = None) -> tuple[Key, BaseGraphSpec]:
    """The key and the unbatched spec of the graph in an env's ``observation_spec``."""
    entries = {as_key(name): spec for name, spec in observed.items(True)}
    if key is not None:
        entries = {key: entries[key]} if key in entries else {}
    found = {name: spec for name, spec in entries.items() if isinstance(spec, BaseGraphSpec)}
    if not found:
        found = {name: spec for name, spec in entries.items() if _has_pyg_fields(spec)}
    if len(found) > 1:
        raise ValueError(f"The env must observe one graph, and has these: {list(found)}.")
    if not found:
        raise ValueError(
            f"The env's observation_spec has no GraphSpec{f' under {key}' if key else ''}. If it "
            "observes a graph, as tensors or as a PyG object, describe that with "
            "env.append_transform(gr.PackGraphs(gr.GraphSpec(...))). For groups of agents without "
            "a graph, append gr.ProximityGraph. Give a Gymnasium env itself to gr.from_gymnasium. "
            "A GraphEnv calls super().__init__(spec, ...)."
        )
    ((key, spec),) = found.items()
    spec = unbatched(spec, observed.ndim).to("cpu")
    return key, spec if isinstance(spec, BaseGraphSpec) else _from_pyg_fields(spec)


def _has_pyg_fields(spec: TensorSpec) -> bool:
    """Whether PyG's conventions give each field of a plain spec its role."""
    if not isinstance(spec, Composite):
        return False
    return {"x", "edge_index"} <= set(spec.keys()) <= {*_PYG_NODES, "edge_index", *_PYG_EDGES}


def _from_pyg_fields(spec: Composite) -> GraphSpec:
    def rows(names: tuple[str, ...]) -> dict[str, TensorSpec]:
        return {name: _row_of(spec[name]) for name in names if name in spec.keys()}

    return GraphSpec(rows(_PYG_NODES), rows(_PYG_EDGES))


def _row_of(rows: TensorSpec) -> TensorSpec:
    if type(rows) is Categorical:
        return Categorical(rows.space.n, rows.shape[1:], dtype=rows.dtype)
    return Unbounded(rows.shape[1:], dtype=rows.dtype)


def random_graph(schema: GraphSchema, packed: bool) -> dict[Key, Tensor]:
    counts: dict[Owner, int] = {name: int(torch.randint(1, 9, ())) for name in schema.nodes}
    counts |= {name: int(torch.randint(0, 17, ())) for name in schema.edges}
    graph = {}
    for field in schema.fields:
        rows = () if field.role == "context" else (counts[field.owner],)
        if field.role == "edge_index":
            value = torch.stack([torch.randint(counts[end], rows) for end in field.ends])
        elif field.target is not None:
            value = torch.randint(-1, counts[field.target], (*rows, *field.shape))
        else:
            value = field.row.rand(rows)
        graph[field.key] = Ragged.from_list([value], field.dim)[0] if packed and rows else value
    return graph
