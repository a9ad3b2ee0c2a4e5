"""From actions as an env's ``act`` gets them, back to the entries of steps."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from tensordict import TensorDictBase
from torch import Tensor

from graphrl.agents.core import ActionPart, AgentGroup
from graphrl.agents.legal import PASS
from graphrl.envs.declaration import agent_label
from graphrl.envs.episode import EpisodeReader
from graphrl.envs.stepper import Observed
from graphrl.ragged.tensor import Ragged
from graphrl.specs.fields import Key

PlainActions = dict[str | None, dict[Any, dict[Key, object]]]
"""By group, agent id and path, the value of each part of an action."""


def actions_by_agent(action: object, reader: EpisodeReader) -> PlainActions:
    """For each group and agent that acts, a copy of each part's value, with rows for labels."""
    by_group: Any = reader.by_id(action, "The action") if reader.slots else {None: {None: action}}
    actions: PlainActions = {}
    for group in reader.declared.env_schema.groups:
        by_id = by_group[group.name]
        acting = [None] if group.name is None else list(reader.slots[group.name].acting)
        if set(by_id) != set(acting):
            raise ValueError(
                f"{group.label} has actions for {list(by_id)[:20]}, and those who act are "
                f"{acting[:20]}. To let an agent wait, leave it out of Observation.acting."
            )
        actions[group.name] = {
            agent: _values_by_path(by_id[agent], group, reader, agent_label(agent, group.name))
            for agent in acting
        }
    return actions


def _values_by_path(
    action: Any, group: AgentGroup, reader: EpisodeReader, who: str
) -> dict[Key, object]:
    """None stands for a pass, and for a part that follows one."""
    values: dict[Key, object] = {}
    for part in group.parts:
        value = action
        try:
            for name in part.path:
                value = value[name if isinstance(value, Mapping) else int(name)]
        except (LookupError, TypeError, ValueError):
            raise ValueError(f"{who} has no {part.label!r} in {action!r:.80}.") from None
        follows_pass = part.dependence is not None and values[part.dependence.earlier.path] is None
        if value is None and (part.points_at is not None or follows_pass):
            values[part.path] = None
        else:
            values[part.path] = _as_array(part, value, reader, f"{who}: {part.label!r}")
    return values


def _as_array(part: ActionPart, value: Any, reader: EpisodeReader, name: str) -> np.ndarray:
    labels = reader.labels.get(part.row_type) if part.row_type is not None else None
    if part.points_at is not None and labels is not None:
        value = labels.row(tuple(value) if isinstance(value, list) else value, name)
    elif labels is not None and isinstance(value, Mapping):
        if missing := [label for label in labels.names if label not in value]:
            raise ValueError(f"{name} has no value for {missing[0]!r}.")
        value = [value[label] for label in labels.names]
    if part.kind == "per_row":
        return part.format.convert(value, name)
    row = part.format.convert_row(value, name)
    if part.points_at is not None and row < PASS:  # the env would draw one for the lowest int
        raise ValueError(f"{name} is {row}, which is no row of the graph.")
    return row


def write_actions(
    steps: TensorDictBase, observed: Observed, actions: Sequence[PlainActions]
) -> None:
    """Set the action of each step, with the checks that an env would make."""
    for name, agents in observed.agents.items():
        for part in agents.group.parts:
            column = _column(part, observed, name, [action[name] for action in actions])
            steps.set(agents.group.key("action", *part.path), column)
        observed.take_action(name, steps)


def _column(
    part: ActionPart, observed: Observed, group: str | None, actions: Sequence[Mapping[Any, Any]]
) -> Tensor:
    """One part of the action in all the steps. Those who wait get a blank."""
    agents = observed.agents[group]
    values = [
        actions[step].get(agent, {}).get(part.path)
        for step, agent in zip(agents.graph.tolist(), observed.ids_of(group), strict=True)
    ]
    if part.kind == "per_row":
        rows = [torch.as_tensor(value).reshape(-1, *part.format.shape) for value in values]
        return Ragged.from_list(rows).to(part.spec.dtype)
    unused = np.full((), PASS) if part.points_at is not None else part.format.blank()
    table = np.array([unused if value is None else value for value in values])
    return agents.place(torch.from_numpy(table).reshape(-1, *part.format.shape).to(part.spec.dtype))
