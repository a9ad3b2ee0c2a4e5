"""Bring rollouts and buffers of earlier releases to today's form, as they are read.

Nothing else in this folder knows how files used to be.
"""

from __future__ import annotations

import sys
from types import ModuleType
from typing import Any

from graphrl.agents.core import AgentGroup
from graphrl.agents.schema import EnvSchema, make_group
from graphrl.batching.packer import Packer
from graphrl.ragged.tensor import Ragged
from graphrl.specs.fields import GraphSchema, nest
from graphrl.specs.graph import schema_of
from graphrl.storage.step_table import StepTable

# What older pickles name, by the modules that are gone. A pickle names GraphStorage or Rollout
# before any of these, so this module has been imported by the time that they are looked up.
_GONE = {
    "graphrl.actions.categorical": ["CategoricalPart"],
    "graphrl.actions.continuous": ["ContinuousPart"],
    "graphrl.actions.dependence": ["Dependence"],
    "graphrl.actions.env_schema": ["EnvSchema"],
    "graphrl.actions.per_row": ["PerRowPart"],
    "graphrl.actions.selection": ["SelectionPart"],
    "graphrl.specs.groups": ["SingleAgent", "SlotGroup"],
    "graphrl.storage.without_spec": ["pack_by_names"],
}


class _StandIn:
    """Receives the attributes of a pickled object whose class is gone."""

    masked = False  # an action part had these two as defaults of its class
    dependence = None


for _module, _names in _GONE.items():
    sys.modules[_module] = ModuleType(_module)
    vars(sys.modules[_module]).update(dict.fromkeys(_names, _StandIn))


def upgrade_rollout(header: dict[str, Any]) -> None:
    """In version 1, no group took turns. Older files of version 2 name no private group."""
    header.setdefault("may_wait", [])
    header.setdefault("private", [])


def upgrade_buffer(table: StepTable, packer: Packer) -> None:
    """A storage without a spec used to take unpacked steps, and made their context ragged.

    The file does not say which fields are context, so only a storage with a spec can undo that.
    """
    for field in packer.schema.context:
        for key in ((*packer.key, *field.key), ("next", *packer.key, *field.key)):
            column = table.tensors.get(key)
            if isinstance(column, Ragged) and len(column.lengths().unique()) == 1:
                table.tensors[key] = column.concat().unflatten(0, (table.count, -1))


def upgrade_pickled_storage(state: dict[str, Any]) -> None:
    """A storage used to hold a function that packed, and its tensors and objects in one dict."""
    if "_pack" not in state:
        return
    pack, columns = state.pop("_pack"), state.pop("_plain")
    state["_packer"] = None if pack is _StandIn else pack.__self__
    state["_objects"] = {key: items for key, items in columns.items() if isinstance(items, list)}
    state["_dense"] = {key: rows for key, rows in columns.items() if key not in state["_objects"]}
    state["_tails"] = state["_tails"] or {(): ()}


def upgrade_pickled_rollout(state: dict[str, Any]) -> None:
    """A rollout used to hold the spec, and beside it an env schema unless a user had built it."""
    if "spec" not in state:
        return
    spec, old = state.pop("spec"), state.pop("_env_schema", None)
    key, groups = (("graph",), ()) if old is None else (old.key, old.groups)
    rebuilt = tuple(_rebuild_group(group, schema_of(spec)) for group in groups)
    state["env_schema"] = EnvSchema(spec, key, rebuilt)


def upgrade_pickled_dataset(state: dict[str, Any]) -> None:
    """A dataset used to have one table, as an item had no next graph."""
    if "_columns" in state:
        tables = [(state.pop("_columns"), state.pop("_targets"))]
        state.update(_tables=tables, _next_graph=False, _source=None)


def _rebuild_group(old: Any, graph: GraphSchema) -> AgentGroup:
    action = nest({part.path: (part.dependence or part).spec for part in old.parts})
    masked = [part.path for part in old.parts if part.masked]
    features = nest(old.observation)
    return make_group(
        graph, old.name, action, masked, old.node_type, features, old.team, old.may_wait
    )
