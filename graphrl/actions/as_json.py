"""Specs and layouts as plain JSON values, so that files hold them without pickle."""

from __future__ import annotations

from typing import Any

import torch
from torchrl.data import Binary, Bounded, Categorical, MultiCategorical, OneHot, Unbounded

from graphrl.actions.env_schema import EnvSchema, make_group
from graphrl.specs.actions import PerEdge, PerNode, SelectEdge, SelectNode
from graphrl.specs.fields import Field
from graphrl.specs.graph import BaseGraphSpec, GraphSpec, HeteroGraphSpec, schema_of
from graphrl.specs.groups import AgentGroup
from graphrl.specs.leaves import NodeIndex
from graphrl.specs.trees import nest

_PLAIN = (Binary, MultiCategorical, Categorical, OneHot, Bounded, Unbounded)  # subclasses first


def dump_dtype(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def load_dtype(name: str) -> torch.dtype:
    dtype = vars(torch).get(name)
    if not isinstance(dtype, torch.dtype):
        raise ValueError(f"Unknown dtype {name!r}.")
    return dtype


def dump_leaf(spec: Any) -> Any:
    if spec is None:
        return None
    for kind in (SelectNode, SelectEdge):
        if isinstance(spec, kind):
            return {"kind": kind.__name__, "mask": spec.mask_field, "type": spec.owner}
    for per_row in (PerNode, PerEdge):
        if isinstance(spec, per_row):
            return {"kind": per_row.__name__, "row": dump_leaf(spec.row), "type": spec.owner}
    if isinstance(spec, NodeIndex):
        return {"kind": "NodeIndex", "type": spec.node_type, "shape": list(spec.shape)}
    name = next((kind.__name__ for kind in _PLAIN if isinstance(spec, kind)), None)
    if name is None:
        raise ValueError(f"A {type(spec).__name__} spec cannot be saved.")
    out: dict[str, Any] = {"kind": name, "shape": list(spec.shape), "dtype": dump_dtype(spec.dtype)}
    if name == "Bounded":
        out |= {"low": spec.low.tolist(), "high": spec.high.tolist()}
    elif name == "MultiCategorical":
        out["nvec"] = spec.nvec.tolist()
    elif name in ("Categorical", "OneHot"):
        out["n"] = int(spec.space.n)
    return out


def load_leaf(saved: Any) -> Any:
    if saved is None:
        return None
    name, owner = saved["kind"], saved.get("type")
    if name in ("SelectNode", "PerNode", "SelectEdge", "PerEdge"):
        on = {"node_type": owner} if "Node" in name else {"edge_type": owner and tuple(owner)}
        if "row" in saved:
            return (PerNode if "Node" in name else PerEdge)(load_leaf(saved["row"]), **on)
        return (SelectNode if "Node" in name else SelectEdge)(mask=saved["mask"], **on)
    if name == "NodeIndex":
        return NodeIndex(owner).expand(saved["shape"])
    arguments = {key: saved[key] for key in ("n", "nvec", "low", "high") if key in saved}
    kind = {kind.__name__: kind for kind in _PLAIN}[name]
    return kind(**arguments, shape=torch.Size(saved["shape"]), dtype=load_dtype(saved["dtype"]))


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
    def load(fields: dict[str, Any]) -> dict[str, Any]:
        return {name: load_leaf(leaf) for name, leaf in fields.items()}

    nodes = {name: load(fields) for name, fields in saved["nodes"]}
    edges = {tuple(name): load(fields) for name, fields in saved["edges"]}
    if saved["typed"]:
        return HeteroGraphSpec(nodes, edges, load(saved["context"]))
    return GraphSpec(*nodes.values(), *edges.values(), load(saved["context"]))  # type: ignore[call-arg]


def dump_action(group: AgentGroup) -> list[dict[str, Any]]:
    return [
        {"path": list(part.path), "spec": dump_leaf(part.spec), "masked": part.masked}
        for part in group.parts
    ]


def dump_env_schema(env_schema: EnvSchema) -> dict[str, Any]:
    groups = [
        {
            "name": group.name,
            "node_type": group.node_type,
            "observation": dump_leaf(group.observation),
            "action": dump_action(group),
        }
        for group in env_schema.groups
    ]
    return {
        "graph": dump_graph_spec(env_schema.spec),
        "key": list(env_schema.key),
        "groups": groups,
    }


def load_env_schema(saved: dict[str, Any]) -> EnvSchema:
    spec = load_graph_spec(saved["graph"])
    groups = tuple(
        make_group(
            schema_of(spec),
            group["name"],
            nest({tuple(part["path"]): load_leaf(part["spec"]) for part in group["action"]}),
            [tuple(part["path"]) for part in group["action"] if part["masked"]],
            group["node_type"],
            load_leaf(group["observation"]),
        )
        for group in saved["groups"]
    )
    return EnvSchema(spec, tuple(saved["key"]), groups)
