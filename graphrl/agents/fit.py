"""Whether what was built for one env, such as a policy, fits another."""

from __future__ import annotations

import json

from graphrl.agents.as_json import dump_env_schema
from graphrl.agents.schema import EnvSchema
from graphrl.errors import InputError


def require_fit(built_for: EnvSchema, env: EnvSchema, who: str, *, exact: bool = False) -> None:
    """Raise an ``InputError`` that names ``who`` and the first difference between the schemas.

    The order of the fields counts, since weights follow it. So do the fields that are hidden from
    an actor. The bounds of floats, and which parts have masks, count only if ``exact``.
    """
    theirs, ours = _describe(built_for.whole, exact), _describe(env.whole, exact)
    for name in [*theirs, *ours]:
        there, here = theirs.get(name, "missing"), ours.get(name, "missing")
        if there != here:
            raise _misfit(who, name, there, here)
    for there, here in zip(theirs, ours, strict=True):
        if there != here:
            raise _misfit(who, "the order", f"{there} first", f"{here} first")


def _misfit(who: str, what: str, there: str, here: str) -> InputError:
    return InputError(f"{who} is for another env: {what} is {there} there, and {here} in this env.")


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
