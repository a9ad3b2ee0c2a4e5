"""Specs as plain JSON values, so that files hold them without pickle."""

from __future__ import annotations

from typing import Any, cast

import torch
from torchrl.data import (
    Binary,
    Bounded,
    Categorical,
    MultiCategorical,
    OneHot,
    TensorSpec,
    Unbounded,
)

from graphrl.specs.actions import After, PerEdge, PerNode, PerRow, SelectEdge, Selection, SelectNode
from graphrl.specs.fields import EDGE, NODE, EdgeType, Field
from graphrl.specs.graph import BaseGraphSpec, GraphSpec, HeteroGraphSpec, schema_of
from graphrl.specs.leaves import NodeIndex

SavedSpec = dict[str, Any]

_PLAIN = (Binary, MultiCategorical, Categorical, OneHot, Bounded, Unbounded)  # subclasses first


def dump_leaf(spec: TensorSpec) -> SavedSpec:
    if isinstance(spec, NodeIndex):
        return {"kind": "NodeIndex", "type": spec.node_type, "shape": list(spec.shape)}
    name = next((kind.__name__ for kind in _PLAIN if isinstance(spec, kind)), None)
    if name is None:
        raise ValueError(f"A {type(spec).__name__} spec cannot be saved.")
    dtype = str(spec.dtype).removeprefix("torch.")
    out: SavedSpec = {"kind": name, "shape": list(spec.shape), "dtype": dtype}
    if name == "Bounded":
        out |= {"low": spec.low.tolist(), "high": spec.high.tolist()}
    elif name == "MultiCategorical":
        out["nvec"] = spec.nvec.tolist()
    elif name in ("Categorical", "OneHot"):
        out["n"] = int(spec.space.n)
    return out


def load_leaf(saved: SavedSpec) -> TensorSpec:
    name = saved["kind"]
    if name == "NodeIndex":
        return NodeIndex(saved["type"]).expand(saved["shape"])
    arguments = {key: saved[key] for key in ("n", "nvec", "low", "high") if key in saved}
    kind = {kind.__name__: kind for kind in _PLAIN}[name]
    dtype = vars(torch).get(saved["dtype"])
    if not isinstance(dtype, torch.dtype):
        raise ValueError(f"Unknown dtype {saved['dtype']!r}.")
    return kind(**arguments, shape=torch.Size(saved["shape"]), dtype=dtype)


def dump_action_spec(spec: TensorSpec) -> SavedSpec:
    if isinstance(spec, After):
        settings = {"earlier": spec.earlier, "among": spec.among, "type": spec.edge_type}
        return {"kind": "After", "spec": dump_action_spec(spec.spec), **settings}
    if isinstance(spec, PerRow):
        name = "PerEdge" if isinstance(spec, PerEdge) else "PerNode"
        return {"kind": name, "row": dump_leaf(spec.row), "type": spec.row_type}
    if isinstance(spec, Selection):
        name = "SelectEdge" if isinstance(spec, SelectEdge) else "SelectNode"
        saved = {"kind": name, "mask": spec.mask_field, "type": spec.row_type}
        return saved | {"optional": True} if spec.optional else saved
    return dump_leaf(spec)


def load_action_spec(saved: SavedSpec) -> TensorSpec:
    optional = saved.get("optional", False)
    row_type: Any = saved.get("type")
    if isinstance(row_type, list):  # as JSON holds an edge type
        row_type = tuple(row_type)
    match saved["kind"]:
        case "After":
            spec = load_action_spec(saved["spec"])
            return After(saved["earlier"], spec, among=saved["among"], edge_type=row_type)
        case "PerNode":
            return PerNode(load_leaf(saved["row"]), node_type=row_type)
        case "PerEdge":
            return PerEdge(load_leaf(saved["row"]), edge_type=row_type)
        case "SelectNode":
            return SelectNode(mask=saved["mask"], node_type=row_type, optional=optional)
        case "SelectEdge":
            return SelectEdge(mask=saved["mask"], edge_type=row_type, optional=optional)
    return load_leaf(saved)


def dump_graph_spec(spec: BaseGraphSpec) -> SavedSpec:
    def dump(fields: list[Field]) -> dict[str, Any]:
        return {field.key[-1]: dump_leaf(field.row) for field in fields}

    schema = schema_of(spec)
    return {
        "typed": schema.heterogeneous,
        "nodes": [[name, dump(fields)] for name, fields in schema.nodes.items()],
        "edges": [[list(name), dump(fields)] for name, fields in schema.edges.items()],
        "context": dump(schema.context),
    }


def load_graph_spec(saved: SavedSpec) -> BaseGraphSpec:
    def load(fields: dict[str, Any]) -> dict[str, TensorSpec]:
        return {name: load_leaf(leaf) for name, leaf in fields.items()}

    nodes = {name: load(fields) for name, fields in saved["nodes"]}
    edges = {cast(EdgeType, tuple(name)): load(fields) for name, fields in saved["edges"]}
    if saved["typed"]:
        return HeteroGraphSpec(nodes, edges, load(saved["context"]))
    return GraphSpec(nodes[NODE], edges[EDGE], load(saved["context"]))
