"""Whether what was built for one env, such as a policy, fits another."""

from __future__ import annotations

import json

from graphrl.agents.as_json import dump_env_schema
from graphrl.agents.schema import EnvSchema
from graphrl.errors import InputError


def require_fit(built_for: EnvSchema, env: EnvSchema, who: str) -> None:
    """Raise an ``InputError`` that names ``who`` and the first difference between the schemas.

    The order of the fields counts, since weights follow it. The bounds of a float do not. Fields
    that are hidden from an actor are compared too.
    """
    theirs, ours = _describe(built_for.whole), _describe(env.whole)
    for name in [*theirs, *ours]:
        there, here = theirs.get(name, "missing"), ours.get(name, "missing")
        if there != here:
            raise _misfit(who, name, there, here)
    for there, here in zip(theirs, ours, strict=True):
        if there != here:
            raise _misfit(who, "the order", f"{there} first", f"{here} first")


def _misfit(who: str, what: str, there: str, here: str) -> InputError:
    return InputError(f"{who} is for another env: {what} is {there} there, and {here} in this env.")


def _describe(env_schema: EnvSchema) -> dict[str, str]:
    """The form of each field, group and action, under the name that a message gives it."""
    saved = json.loads(json.dumps(dump_env_schema(env_schema)))  # tuples and lists become alike
    graph = saved["graph"]
    forms: dict[str, str] = {}
    for role in ("node", "edge"):
        for owner, fields in graph[f"{role}s"]:
            of_type = f" of {owner!r}" if graph["typed"] else ""
            for name, leaf in fields.items():
                forms[f"the {role} field {name!r}{of_type}"] = _form(leaf)
            forms[f"the {role} type {owner!r}"] = "present"
    for name, leaf in graph["context"].items():
        forms[f"the context {name!r}"] = _form(leaf)
    for group in saved["groups"]:
        agents = "the agent" if group["name"] is None else f"group {group['name']!r}"
        forms[agents] = "present" if group["node_type"] is None else f"on {group['node_type']!r}"
        features = group["observation"] or []
        if not isinstance(features, list):
            features = [{"path": [], "spec": features}]
        for entry, leaves in (("observation", features), ("action", group["action"])):
            for leaf in leaves:
                forms[f"the {'.'.join([entry, *leaf['path']])} of {agents}"] = _form(leaf["spec"])
    return forms


def _form(leaf: dict[str, object]) -> str:
    if leaf["kind"] in ("Bounded", "Unbounded") and "float" in str(leaf["dtype"]):
        return f"float{leaf['shape']}"
    details = ", ".join(f"{key}={value}" for key, value in leaf.items() if key != "kind")
    return f"{leaf['kind']}({details})"
