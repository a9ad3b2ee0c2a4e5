"""Bring rollouts and buffers of earlier releases to today's form, as they are read.

Nothing else in this folder knows how files used to be.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from graphrl.ragged.tensor import Ragged
from graphrl.specs.fields import Field, Key
from graphrl.storage.step_table import StepTable


def upgrade_rollout(header: dict[str, Any]) -> None:
    """In version 1, no group took turns."""
    header.setdefault("may_wait", [])


def upgrade_buffer(table: StepTable, graph_key: Key, context: Iterable[Field]) -> None:
    """A storage without a spec used to take unpacked steps, and made their context ragged.

    The file does not say which fields are context, so only a storage with a spec can undo that.
    """
    for field in context:
        for key in ((*graph_key, *field.key), ("next", *graph_key, *field.key)):
            column = table.tensors.get(key)
            if isinstance(column, Ragged) and len(column.lengths().unique()) == 1:
                table.tensors[key] = column.concat().unflatten(0, (table.count, -1))
