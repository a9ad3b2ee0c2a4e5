"""An env's schema as plain JSON values, as runs and rollouts store it."""

from __future__ import annotations

import json
from collections.abc import Collection
from typing import Any

from graphrl.agents.core import AgentGroup, SavedSpec
from graphrl.agents.kinds import dump_action_spec, load_action_spec
from graphrl.agents.schema import EnvSchema, make_group
from graphrl.specs.as_json import dump_graph_spec, dump_leaf, load_graph_spec, load_leaf
from graphrl.specs.fields import nest
from graphrl.specs.graph import schema_of


def dump_action(group: AgentGroup) -> list[SavedSpec]:
    return [
        {"path": list(part.path), "spec": dump_action_spec(part), "masked": part.masked}
        for part in group.parts
    ]


def _dump_observation(group: AgentGroup) -> object:
    """None, one spec, or a list of fields for a dict."""
    if () in group.observation:
        return dump_leaf(group.observation[()])
    fields = group.observation.items()
    return [{"path": list(path), "spec": dump_leaf(spec)} for path, spec in fields] or None


def _load_observation(saved: SavedSpec | list[SavedSpec] | None) -> object:
    if isinstance(saved, list):
        return nest({tuple(field["path"]): load_leaf(field["spec"]) for field in saved})
    return None if saved is None else load_leaf(saved)


def dump_env_schema(env_schema: EnvSchema) -> dict[str, Any]:
    groups = [
        {
            "name": group.name,
            "node_type": group.node_type,
            "observation": _dump_observation(group),
            "action": dump_action(group),
        }
        for group in env_schema.groups
    ]
    graph = dump_graph_spec(env_schema.spec)
    return {"graph": graph, "key": list(env_schema.key), "groups": groups}


def load_env_schema(saved: dict[str, Any], may_wait: Collection[str] = ()) -> EnvSchema:
    spec = load_graph_spec(saved["graph"])
    groups = tuple(
        make_group(
            schema_of(spec),
            group["name"],
            nest({tuple(part["path"]): load_action_spec(part["spec"]) for part in group["action"]}),
            [tuple(part["path"]) for part in group["action"] if part["masked"]],
            group["node_type"],
            _load_observation(group["observation"]),
            may_wait=group["name"] in may_wait,
        )
        for group in saved["groups"]
    )
    return EnvSchema(spec, tuple(saved["key"]), groups)


# FORWARD: all below, with the import of json. Use require_fit.
def schema_difference(first: dict[str, Any], second: dict[str, Any]) -> tuple[str, Any, Any] | None:
    """The first thing in which weights for one dumped schema do not fit the other.

    That is its name, and its form on each side. The bounds of a float do not count.
    """
    left, right = (_forms(json.loads(json.dumps(side))) for side in (first, second))  # no tuples
    for name in [*left, *right]:
        if left.get(name) != right.get(name):
            return name, left.get(name), right.get(name)
    for one, other in zip(left, right, strict=True):
        if one != other:
            return "the order", f"{one} first", f"{other} first"
    return None


def _forms(saved: dict[str, Any]) -> dict[str, str]:
    graph = saved["graph"]
    forms: dict[str, str] = {}
    for role in ("node", "edge"):
        for owner, fields in graph[f"{role}s"]:
            of_type = f" of {owner!r}" if graph["typed"] else ""
            forms |= {f"the {role} field {n!r}{of_type}": _form(own) for n, own in fields.items()}
            forms[f"the {role} type {owner!r}"] = "present"
    forms |= {f"the context {name!r}": _form(own) for name, own in graph["context"].items()}
    for group in saved["groups"]:
        who = "the agent" if group["name"] is None else f"group {group['name']!r}"
        forms[who] = "present" if group["node_type"] is None else f"on {group['node_type']!r}"
        features = group["observation"] or []
        for own in features if isinstance(features, list) else [{"path": [], "spec": features}]:
            forms[f"the {'.'.join(['observation', *own['path']])} of {who}"] = _form(own["spec"])
        for own in group["action"]:
            forms[f"the {'.'.join(['action', *own['path']])} of {who}"] = _form(own["spec"])
    return forms


def _form(leaf: dict[str, Any]) -> str:
    if leaf["kind"] in ("Bounded", "Unbounded") and "float" in leaf["dtype"]:
        return f"float{leaf['shape']}"
    details = ", ".join(f"{key}={value}" for key, value in leaf.items() if key != "kind")
    return f"{leaf['kind']}({details})"
