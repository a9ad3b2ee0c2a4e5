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

from graphrl.specs.fields import EDGE, NODE, EdgeType, Field
from graphrl.specs.graph import BaseGraphSpec, GraphSpec, HeteroGraphSpec, schema_of
from graphrl.specs.leaves import NodeIndex

_PLAIN = (Binary, MultiCategorical, Categorical, OneHot, Bounded, Unbounded)  # subclasses first


def load_edge_type(saved: list[str] | None) -> EdgeType | None:
    """JSON holds an edge type as a list, and one that was left out as None."""
    return None if saved is None else cast(EdgeType, tuple(saved))


def dump_leaf(spec: TensorSpec) -> dict[str, Any]:
    if isinstance(spec, NodeIndex):
        return {"kind": "NodeIndex", "type": spec.node_type, "shape": list(spec.shape)}
    name = next((kind.__name__ for kind in _PLAIN if isinstance(spec, kind)), None)
    if name is None:
        raise ValueError(f"A {type(spec).__name__} spec cannot be saved.")
    dtype = str(spec.dtype).removeprefix("torch.")
    out: dict[str, Any] = {"kind": name, "shape": list(spec.shape), "dtype": dtype}
    if name == "Bounded":
        out |= {"low": spec.low.tolist(), "high": spec.high.tolist()}
    elif name == "MultiCategorical":
        out["nvec"] = spec.nvec.tolist()
    elif name in ("Categorical", "OneHot"):
        out["n"] = int(spec.space.n)
    return out


def load_leaf(saved: dict[str, Any]) -> TensorSpec:
    name = saved["kind"]
    if name == "NodeIndex":
        return NodeIndex(saved["type"]).expand(saved["shape"])
    arguments = {key: saved[key] for key in ("n", "nvec", "low", "high") if key in saved}
    kind = {kind.__name__: kind for kind in _PLAIN}[name]
    dtype = vars(torch).get(saved["dtype"])
    if not isinstance(dtype, torch.dtype):
        raise ValueError(f"Unknown dtype {saved['dtype']!r}.")
    return kind(**arguments, shape=torch.Size(saved["shape"]), dtype=dtype)


def dump_graph_spec(spec: BaseGraphSpec) -> dict[str, Any]:
    def dump(fields: list[Field]) -> dict[str, Any]:
        return {field.key[-1]: dump_leaf(field.row) for field in fields}

    schema = schema_of(spec)
    return {
        "typed": schema.heterogeneous,
        "nodes": [[name, dump(fields)] for name, fields in schema.nodes.items()],
        "edges": [[list(name), dump(fields)] for name, fields in schema.edges.items()],
        "context": dump(schema.context),
    }


def load_graph_spec(saved: dict[str, Any]) -> BaseGraphSpec:
    def load(fields: dict[str, Any]) -> dict[str, TensorSpec]:
        return {name: load_leaf(leaf) for name, leaf in fields.items()}

    nodes = {name: load(fields) for name, fields in saved["nodes"]}
    edges = {cast(EdgeType, tuple(name)): load(fields) for name, fields in saved["edges"]}
    if saved["typed"]:
        return HeteroGraphSpec(nodes, edges, load(saved["context"]))
    return GraphSpec(nodes[NODE], edges[EDGE], load(saved["context"]))
