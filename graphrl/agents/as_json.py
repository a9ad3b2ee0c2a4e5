"""An env's schema as plain JSON values, as runs and rollouts store it, and how two compare."""

from __future__ import annotations

import json
from collections.abc import Collection, Mapping
from typing import Any

from graphrl.agents.core import AgentGroup
from graphrl.agents.schema import EnvSchema, make_group
from graphrl.errors import InputError
from graphrl.specs.as_json import (
    SavedSpec,
    dump_action_spec,
    dump_graph_spec,
    dump_leaf,
    load_action_spec,
    load_graph_spec,
    load_leaf,
)
from graphrl.specs.fields import nest
from graphrl.specs.graph import schema_of

SCHEMA_KEY = "schema"
"""The entry in which steps that no env made describe theirs, as JSON text."""


def dump_action(group: AgentGroup) -> list[SavedSpec]:
    return [
        {"path": list(part.path), "spec": dump_action_spec(part.declared), "masked": part.masked}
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


def load_env_schema(
    saved: dict[str, Any], may_wait: Collection[str] = (), private: Collection[str] = ()
) -> EnvSchema:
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
            private=group["name"] in private,
        )
        for group in saved["groups"]
    )
    return EnvSchema(spec, tuple(saved["key"]), groups)


def dump_schema_of_steps(env_schema: EnvSchema) -> dict[str, Any]:
    """What recorded steps say about their env."""
    return {
        "layout": dump_env_schema(env_schema),
        "may_wait": [group.name for group in env_schema.slot_groups if group.may_wait],
        "private": [group.name for group in env_schema.slot_groups if group.private],
    }


def load_schema_of_steps(saved: Mapping[str, Any]) -> EnvSchema:
    return load_env_schema(saved["layout"], saved["may_wait"], saved["private"])


def schema_as_text(env_schema: EnvSchema) -> str:
    return json.dumps(dump_schema_of_steps(env_schema))


def schema_from_text(text: str) -> EnvSchema:
    return load_schema_of_steps(json.loads(text))


def require_fit(
    built_for: EnvSchema, env: EnvSchema, who: str, *, exact: bool = False, in_order: bool = False
) -> None:
    """Raise an ``InputError`` that names ``who`` and the first difference between the schemas.

    The fields that are hidden from an actor count too.

    Args:
        exact: also compare the bounds of floats, and which parts have masks.
        in_order: also compare the order of the fields. A policy finds its fields by name, but
            weights that go into a network built for ``env`` follow their order.
    """
    theirs, ours = _describe(built_for.whole, exact), _describe(env.whole, exact)
    for name in [*theirs, *ours]:
        there, here = theirs.get(name, "missing"), ours.get(name, "missing")
        if there != here:
            raise _misfit(who, name, there, here)
    for there, here in zip(theirs, ours, strict=True):
        if in_order and there != here:
            raise _misfit(who, "the order", f"{there} first", f"{here} first")


def _misfit(who: str, what: str, there: str, here: str) -> InputError:
    return InputError(
        f"{who} is for another env: {what} is {there} there, and {here} in this env. A run has "
        'the arguments of its env in config["env_args"].'
    )


def _describe(env_schema: EnvSchema, exact: bool) -> dict[str, str]:
    """The form of each field, group and action, under the name that a message gives it."""
    saved = json.loads(json.dumps(dump_env_schema(env_schema)))  # tuples and lists become alike
    graph = saved["graph"]
    forms: dict[str, str] = {}
    for role in ("node", "edge"):
        for owner, fields in graph[f"{role}s"]:
            of_type = f" of {owner!r}" if graph["typed"] else ""
            for name, leaf in fields.items():
                forms[f"the {role} field {name!r}{of_type}"] = _form(leaf, exact)
            forms[f"the {role} type {owner!r}"] = "present"
    for name, leaf in graph["context"].items():
        forms[f"the context {name!r}"] = _form(leaf, exact)
    for group in saved["groups"]:
        agents = "the agent" if group["name"] is None else f"group {group['name']!r}"
        forms[agents] = "present" if group["node_type"] is None else f"on {group['node_type']!r}"
        features = group["observation"] or []
        if not isinstance(features, list):
            features = [{"path": [], "spec": features}]
        for entry, leaves in (("observation", features), ("action", group["action"])):
            for leaf in leaves:
                mask = " with a mask" if exact and leaf.get("masked") else ""
                name = ".".join([entry, *leaf["path"]])
                forms[f"the {name} of {agents}"] = _form(leaf["spec"], exact) + mask
    return forms


def _form(leaf: dict[str, object], exact: bool) -> str:
    if not exact and leaf["kind"] in ("Bounded", "Unbounded") and "float" in str(leaf["dtype"]):
        return f"float{leaf['shape']}"
    details = ", ".join(f"{key}={value}" for key, value in leaf.items() if key != "kind")
    return f"{leaf['kind']}({details})"
