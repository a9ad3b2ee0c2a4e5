"""Reads what one ``GraphEnv`` returns, by agent id, into plain lists and arrays.

This is all the work that is done env by env. It copies, and leaves the checks of the graph and of
the actions until the envs have been gathered into one batch.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Collection, Mapping
from contextlib import suppress
from typing import Any

import networkx as nx
import numpy as np
import torch

from graphrl.agents.core import AgentGroup
from graphrl.agents.groups import SlotGroup
from graphrl.agents.schema import feature_name
from graphrl.envs.declaration import Declaration
from graphrl.envs.protocol import (
    Observation,
    Outcome,
    needs_agents,
    read_end,
    read_mask,
    read_reward,
    require_observation,
    require_outcome,
    require_single_agent,
)
from graphrl.envs.python.slots import Ending, Seating, Slots
from graphrl.specs.convert import Labels, empty_graph, read_networkx, to_arrays
from graphrl.specs.fields import NODE, Key, RowFormat, RowType, leaves, nest
from graphrl.specs.leaves import AgentId, NodeIndex

IdsByGroup = Mapping[str, Collection[AgentId]]


@dataclasses.dataclass(slots=True)
class StepResult:
    """An ``Outcome`` in one form. The default is that of a reset, or of an env that paused.

    Attributes:
        reward: that of the single agent, or the sum of the teams'.
        agent_rewards: by group and then by slot.
        terminated: the agents that the step ended. ``truncated`` is the same.
    """

    reward: float = 0.0
    agent_rewards: Mapping[str, dict[int, float]] = dataclasses.field(default_factory=dict)
    ending: Ending = Ending()  # noqa: RUF009
    terminated: IdsByGroup = dataclasses.field(default_factory=dict)
    truncated: IdsByGroup = dataclasses.field(default_factory=dict)


@dataclasses.dataclass(slots=True)
class Snapshot:
    """A copy of one ``Observation``.

    Attributes:
        labels: those of the nodes and edges of a NetworkX graph; empty for any other.
        masks: the single agent's, by path, with one row.
        groups: the agents of each group of slots.
    """

    graph: dict[Key, np.ndarray]
    labels: dict[RowType, Labels]
    ending: Ending
    extras: dict[str, object]
    masks: dict[Key, np.ndarray]
    groups: dict[str, Seating]


class EpisodeReader:
    """Follows the agents of one env through its episodes.

    Attributes:
        nested: whether all that is by agent id is nested by group.
        latest: the last observation that was read.
        feature_formats: those of each group's own features, by path.
    """

    latest: Snapshot

    def __init__(self, declared: Declaration, nested: bool) -> None:
        self.declared, self.nested = declared, nested
        self.slots = {name: Slots(name, group.capacity) for name, group in declared.agents.items()}
        self._slot_groups = declared.env_schema.slot_groups
        self.feature_formats = {
            group.name: {path: RowFormat(spec) for path, spec in group.observation.items()}
            for group in self._slot_groups
        }

    def read_start(self, seen: Observation) -> None:
        for slots in self.slots.values():
            slots.alive = {}
        self.read_observation(seen, StepResult())

    def read_alone(self, seen: Observation) -> None:
        """An observation that no env made, with any number of agents. Its extras are left out."""
        for name, nodes in self._by_id(seen.agents, "Observation.agents").items():
            self.slots[name] = Slots(name, max(len(nodes), 1))
        self._copy(seen, {}, StepResult())

    # Outcomes

    def read_outcome(self, outcome: Outcome, at_limit: bool) -> StepResult:
        require_outcome(outcome)
        reward, agent_rewards = self._rewards(outcome.reward)
        over, terminated = self._ends(outcome.terminated, "terminated")
        cut, truncated = self._ends(outcome.truncated, "truncated")
        ending = Ending(over, cut or (at_limit and not over))
        return StepResult(reward, agent_rewards, ending, terminated, truncated)

    def _rewards(self, reward: object) -> tuple[float, dict[str, dict[int, float]]]:
        if not self.slots:
            return read_reward(reward), {}
        teams = self.declared.team
        by_group: Mapping[str, object] = {}
        if len(teams) == len(self.slots) and not isinstance(reward, Mapping):  # one for all
            total = read_reward(reward)
            of_teams = dict.fromkeys(teams, total)
        else:
            by_group = self._by_group(reward, "Outcome.reward")
            of_teams = {name: read_reward(by_group.get(name), f"Team {name!r}") for name in teams}
            total = sum(of_teams.values())
        return total, {
            name: dict.fromkeys(slots.alive.values(), of_teams[name])
            if name in of_teams
            else _individual_rewards(slots, by_group.get(name))
            for name, slots in self.slots.items()
        }

    def _ends(self, value: object, name: str) -> tuple[bool, IdsByGroup]:
        """Whether the episode ends, and else which agents do."""
        if type(value) is bool:
            return value, {}
        if not self.slots:
            return read_end(value, name), {}
        if isinstance(value, set | frozenset | Mapping):
            ids = self._by_group(value, f"Outcome.{name}, unless a bool,")
            if all(isinstance(group, set | frozenset) for group in ids.values()):
                return False, ids
        return read_end(value, name, "a bool or a set of ids"), {}

    # Observations

    def read_observation(self, seen: Observation, result: StepResult) -> None:
        if seen is None and result.ending.terminated:
            seen = Observation(None)
        require_observation(seen)
        if seen.graph is None and result.ending.terminated:  # nothing reads a terminal state
            agents = (seen.agents or {}) if self.slots else seen.agents
            empty = empty_graph(self.declared.env_schema.graph)
            seen = dataclasses.replace(seen, graph=empty, agents=agents)
        self._copy(seen, self._extras(seen.extras or {}), result)

    def _extras(self, extras: Mapping[str, object]) -> dict[str, object]:
        self.declared.require_extras(extras)
        return {
            name: extras[name]
            if form is None
            else form.convert_row(extras[name], f"Extra {name!r}")
            for name, form in self.declared.extras.items()
        }

    def _copy(self, seen: Observation, extras: dict[str, object], result: StepResult) -> None:
        schema, graph = self.declared.env_schema.graph, seen.graph
        labels: dict[RowType, Labels] = {}
        if isinstance(graph, nx.Graph):
            fields, labels = read_networkx(graph, schema)
            graph = nest(fields)
        arrays, masks, groups = to_arrays(schema, graph), {}, {}
        if self.slots:
            groups = self._seat_groups(seen, labels.get(NODE), result)
        else:
            require_single_agent(seen)
            (group,) = self.declared.env_schema.groups
            masks = _allow_all(group, 1)
            if seen.action_mask is not None:
                self._fill_masks(masks, 0, group, seen.action_mask, "The agent")
        self.latest = Snapshot(arrays, labels, result.ending, extras, masks, groups)

    def _seat_groups(
        self, seen: Observation, labels: Labels | None, result: StepResult
    ) -> dict[str, Seating]:
        if seen.agents is None:
            raise ValueError("Observation.agents is missing: give each present agent's node by id.")
        nodes = self._by_id(seen.agents, "Observation.agents")
        features = self._by_id(seen.features, "Observation.features")
        masks = self._by_id(seen.action_mask, "Observation.action_mask")
        turns, groups = self._turns(seen.acting), {}
        for group in self._slot_groups:
            name, slots = group.name, self.slots[group.name]
            terminated, truncated = result.terminated.get(name, ()), result.truncated.get(name, ())
            if labels is not None:  # the node of a terminated agent is not read, and may be gone
                nodes[name] = {
                    agent: -1 if agent in terminated else labels.row(node, slots.label(agent))
                    for agent, node in nodes[name].items()
                }
            seating = slots.advance(nodes[name], terminated, truncated, result.ending, turns[name])
            for agent in (*features[name], *masks[name]):
                if agent not in nodes[name]:
                    raise ValueError(
                        f"{slots.label(agent)} has features or a mask, but no node in "
                        "Observation.agents."
                    )
            seating.features = self._read_features(slots, seating, features[name], labels)
            seating.masks = self._read_masks(group, seating, masks[name])
            groups[name] = seating
        return groups

    def _turns(self, acting: object) -> dict[str, set[AgentId] | None]:
        """For each group, whose turn it is; None for everyone's."""
        if acting is None:
            return dict.fromkeys(self.slots)
        by_group = self._by_group(acting, "Observation.acting")
        for ids in by_group.values():
            if not isinstance(ids, Collection) or isinstance(ids, str | Mapping):
                raise ValueError(f"Observation.acting must be a set of ids, got {ids!r:.100}.")
            if any(isinstance(agent, bool | np.bool_ | torch.Tensor) for agent in ids):
                raise ValueError(
                    f"Observation.acting takes ids, not flags or tensors: {ids!r:.80}."
                )
        return {name: set(by_group.get(name, ())) for name in self.slots}

    def _read_masks(
        self, group: SlotGroup, seating: Seating, by_id: Mapping[AgentId, object]
    ) -> dict[Key, np.ndarray]:
        masks, slots = _allow_all(group, len(seating.slots)), self.slots[group.name]
        for row, agent in enumerate(seating.slots if by_id else ()):
            self._fill_masks(masks, row, group, by_id.get(agent), slots.label(agent))
        return masks

    def _fill_masks(
        self, masks: dict[Key, np.ndarray], row: int, group: AgentGroup, mask: object, who: str
    ) -> None:
        for path, flags in self.declared.masks_by_path(group, mask).items():
            shape = masks[path].shape[1:] if path in masks else None
            masks[path][row] = read_mask(flags, path, shape, who)

    def _read_features(
        self, slots: Slots, seating: Seating, by_id: Mapping[AgentId, object], labels: Labels | None
    ) -> dict[Key, np.ndarray]:
        formats, hidden = self.feature_formats[slots.group], self.declared.env_schema.hidden
        if not formats:
            if by_id and not self.declared.env_schema.whole.group(slots.group).observation:
                raise ValueError(
                    f"Group {slots.group!r} was given features. Declare them with "
                    "Agents(observation=...)."
                )
            return {}
        if () in formats and labels is None:  # the common case, all agents at once
            with suppress(KeyError, ValueError):  # the loop below words the fault
                rows = formats[()].convert([by_id[agent] for agent in seating.slots], "")
                if rows.shape[1:] == formats[()].shape:
                    formats[()].check(rows, "")
                    return {(): rows}
        arrays = {path: form.blank(len(seating.slots)) for path, form in formats.items()}
        for row, agent in enumerate(seating.slots):
            if agent not in by_id:
                raise ValueError(f"{slots.label(agent)} is missing from Observation.features.")
            values = {(): by_id[agent]} if () in formats else dict(leaves(by_id[agent]))
            if hidden:
                values = {path: v for path, v in values.items() if feature_name(path) not in hidden}
            if values.keys() != formats.keys():
                found, declared = (list(map(".".join, paths)) for paths in (values, formats))
                raise ValueError(
                    f"{slots.label(agent)} needs a dict of the features {declared}, got {found}."
                )
            for path, value in values.items():
                name = " ".join(("The features", *map(repr, path), f"of agent {agent!r}"))
                if labels is not None and isinstance(formats[path].row, NodeIndex):
                    value = labels.references(value, len(formats[path].shape), name)
                arrays[path][row] = formats[path].convert_row(value, name)
        return arrays

    def _by_group(self, value: object, name: str) -> Mapping[str, Any]:
        if value is None:
            return {}
        if not self.nested:
            if not self.slots:
                raise needs_agents(name)
            return {"agents": value}
        if not isinstance(value, Mapping) or not value.keys() <= self.slots.keys():
            raise ValueError(
                f"{name} must be a dict by group, with keys from {list(self.slots)}; "
                f"got {value!r:.100}."
            )
        return value

    def _by_id(self, value: object, name: str) -> dict[str, Mapping[AgentId, Any]]:
        groups = self._by_group(value, name)
        for by_id in groups.values():
            if not isinstance(by_id, Mapping):
                raise ValueError(f"{name} must be a dict by agent id, got {by_id!r:.100}.")
        return {group: groups.get(group, {}) for group in self.slots}


def _individual_rewards(slots: Slots, by_id: object) -> dict[int, float]:
    if not isinstance(by_id, Mapping | None):
        raise ValueError(
            f"Group {slots.group!r} takes its rewards as a dict by id, got {by_id!r:.60}. "
            "For one shared number, declare Agents(reward='team')."
        )
    return slots.rewards(by_id or {})


def _allow_all(group: AgentGroup, rows: int) -> dict[Key, np.ndarray]:
    return {
        part.path: np.ones((rows, *part.mask_shape), bool) for part in group.parts if part.masked
    }
