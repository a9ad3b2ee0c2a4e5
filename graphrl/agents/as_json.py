"""An env's schema as plain JSON values, as runs and rollouts store it."""

from __future__ import annotations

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
