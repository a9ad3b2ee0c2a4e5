"""An actor's view of an env, without the fields that only a critic may read."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import replace

from graphrl.agents.core import AgentGroup
from graphrl.agents.schema import EnvSchema
from graphrl.errors import InputError
from graphrl.settings import require_known
from graphrl.specs.fields import Key


def feature_name(path: Key) -> str:
    """What a user calls one of an agent's own features."""
    return ".".join(("observation", *path))


def field_keys(env_schema: EnvSchema) -> dict[str, list[Key]]:
    """By each name that can be hidden, the entries of a step that it stands for."""
    fields = [field for field in env_schema.graph.fields if field.role != "edge_index"]
    keys = {field.name: [(*env_schema.key, *field.key)] for field in fields}
    for group in env_schema.slot_groups:
        for path in group.observation:
            keys.setdefault(feature_name(path), []).append((group.name, "observation", *path))
    return keys


def hide(env_schema: EnvSchema, names: Collection[str]) -> EnvSchema:
    if not names:
        return env_schema
    for name in names:
        require_known(name, field_keys(env_schema), "field in critic_only:")
    _require_actor_can_do_without(env_schema, names)
    spec = env_schema.spec.clone()
    for field in env_schema.graph.fields:
        if field.name in names:
            del spec[field.key]
    groups = tuple(_without_features(group, names) for group in env_schema.groups)
    return EnvSchema(spec, env_schema.key, groups, frozenset(names), env_schema)


def _without_features(group: AgentGroup, names: Collection[str]) -> AgentGroup:
    kept = {path: row for path, row in group.observation.items() if feature_name(path) not in names}
    return replace(group, observation=kept)


def _require_actor_can_do_without(env_schema: EnvSchema, names: Collection[str]) -> None:
    for node_type, fields in env_schema.graph.nodes.items():
        if all(field.name in names for field in fields):
            raise InputError(
                f"critic_only hides every field of the {node_type!r} nodes, and the actor needs "
                "one to count them. A constant will do."
            )
    for group in env_schema.groups:
        for part in group.parts:
            if part.mask_field is not None and part.mask_field.name in names:
                raise InputError(
                    f"critic_only hides {part.mask_field.name!r}, which the actor needs as the "
                    f"mask of its {part.label}."
                )
