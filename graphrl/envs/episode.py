"""Reads what one ``GraphEnv`` returns, by agent id, into plain lists and arrays.

This is all the work that is done env by env. It copies, and leaves the checks of the graph and of
the actions until the envs have been gathered into one batch.
"""

from __future__ import annotations

import copy
import dataclasses
from collections.abc import Callable, Collection, Iterable, Mapping, Set
from contextlib import suppress
from typing import Any, NamedTuple, TypeGuard

import networkx as nx
import numpy as np
import torch

from graphrl.agents.core import AgentGroup
from graphrl.agents.schema import SlotGroup, feature_name
from graphrl.envs.declaration import Declaration, agent_label, as_reward, read_end, read_reward
from graphrl.envs.protocol import Observation, Outcome
from graphrl.specs.convert import Labels, empty_graph, read_networkx, to_arrays
from graphrl.specs.fields import NODE, Key, RowFormat, RowType, leaves, nest
from graphrl.specs.leaves import AgentId, NodeIndex, encode_id

IdsByGroup = Mapping[str, Set[AgentId]]


class Ending(NamedTuple):
    """The flags of the whole episode."""

    done: bool = False
    terminated: bool = False
    truncated: bool = False


class Slots:
    """Which agent of one group sits in which slot, after the latest step of one env.

    Attributes:
        present: the slot of each agent that is observed. ``nodes``, which have not been checked
            yet, and the rows of ``features`` and ``masks`` are in this order.
        alive: those of them whose trajectories go on.
        acting: those of them that act next.
        new: the slots of the agents that have just joined.
        terminated: the slots whose agents the step has terminated. A newcomer may sit there now.
        truncated: the same for those that it has truncated.
        rewards: by slot, for the agents that just acted or waited.
        ids: by slot, the id as a number.
        names: the string id behind each negative number.
    """

    def __init__(self, group: SlotGroup, capacity: int) -> None:
        self.group, self.capacity = group, capacity
        self.formats = {path: RowFormat(spec) for path, spec in group.observation.items()}
        self.present: dict[AgentId, int] = {}
        self.alive = self.acting = self.present
        self.nodes: list[int] = []
        self.features: dict[Key, np.ndarray] = {}
        self.masks: dict[Key, np.ndarray] = {}
        self.new: list[int] = []
        self.terminated: list[int] = []
        self.truncated: list[int] = []
        self.rewards: dict[int, float] = {}
        self.ids: dict[int, int] = {}
        self.names: dict[int, str] = {}

    def label(self, agent: AgentId) -> str:
        return agent_label(agent, self.group.name)

    def require_alive(self, agents: Collection[AgentId], use: str) -> None:
        for agent in agents:
            if agent not in self.alive:
                raise ValueError(
                    f"{self.label(agent)} is in Outcome.{use}, but did not act on this step, "
                    f"nor wait. Those that did: {list(self.alive)[:20]}."
                )

    def read_rewards(self, by_id: object) -> None:
        if by_id is not None and not _is_mapping(by_id):
            raise ValueError(
                f"Group {self.group.name!r} takes its rewards as a dict by id, got {by_id!r:.60}. "
                "For one shared number, declare Agents(reward='team')."
            )
        self.rewards = {}
        for agent, reward in (by_id or {}).items():
            try:
                self.rewards[self.alive[agent]] = as_reward(reward)
            except (KeyError, ValueError) as error:
                self.require_alive([agent], "reward")
                raise ValueError(f"{self.label(agent)}: {error}") from None

    def advance(
        self,
        nodes: Mapping[AgentId, int],
        terminated: Collection[AgentId],
        truncated: Collection[AgentId],
        ending: Ending,
        turn: Set[AgentId] | None,
    ) -> None:
        """Move on to the agents in ``nodes``. ``turn`` has those that act, or None for all."""
        if turn and not ending.done and (strangers := turn - nodes.keys()):
            raise ValueError(
                f"{self.label(next(iter(strangers)))} is in Observation.acting, but has no node in "
                "Observation.agents."
            )
        for agent in truncated:
            if agent not in terminated and agent not in nodes:
                raise ValueError(
                    f"{self.label(agent)} was truncated, so it must be in the next observation, "
                    "where its value is read. Terminate it instead if it has no future."
                )
        before = self.alive
        if not (terminated or truncated or ending.done) and nodes.keys() == before.keys():
            self.present, self.new, self.terminated, self.truncated = before, [], [], []
        else:
            self._change_seats(nodes, terminated, truncated, ending)
        self.nodes, alive = [nodes[agent] for agent in self.present], self.alive
        self.acting = alive if turn is None else {a: slot for a, slot in alive.items() if a in turn}

    def _change_seats(
        self,
        nodes: Collection[AgentId],
        terminated: Collection[AgentId],
        truncated: Collection[AgentId],
        ending: Ending,
    ) -> None:
        before = self.alive
        stay = {a: slot for a, slot in before.items() if a in nodes and a not in terminated}
        joined = self._seat([a for a in nodes if a not in before and a not in terminated], stay)
        self.terminated = [slot for a, slot in before.items() if ending.terminated or a not in stay]
        self.truncated = [slot for a, slot in stay.items() if ending.truncated or a in truncated]
        self.present, self.new = stay | joined, list(joined.values())
        self.alive = {a: slot for a, slot in self.present.items() if a not in truncated}

    def _seat(self, newcomers: list[AgentId], seated: Mapping[AgentId, int]) -> dict[AgentId, int]:
        """In the order of their ids, they take the lowest free slots."""
        if not newcomers:
            return {}
        numbers = {agent: self._encode(agent) for agent in newcomers}
        order = sorted(newcomers, key=lambda agent: (isinstance(agent, str), agent))
        present, taken = len(seated) + len(order), set(seated.values())
        if present > self.capacity:
            raise ValueError(
                f"{self.label(order[self.capacity - len(seated)])} has no free slot: {present} "
                f"agents are present, and the capacity is {self.capacity}. Raise "
                "Agents(capacity=...)."
            )
        free = [slot for slot in range(present) if slot not in taken]
        slots = dict(zip(order, free, strict=False))
        self.ids = self.ids | {slot: numbers[agent] for agent, slot in slots.items()}
        return slots

    def _encode(self, agent: AgentId) -> int:
        number = encode_id(agent)
        if isinstance(agent, str) and self.names.setdefault(number, agent) != agent:
            raise ValueError(f"The ids {agent!r} and {self.names[number]!r} collide. Rename one.")
        return number


class EpisodeReader:
    """A copy of what one env returned last.

    Attributes:
        nested: whether all that is by agent id is nested by group.
        labels: those of the nodes and edges of a NetworkX graph; empty for any other.
        masks: the single agent's, by path, with one row.
        reward: that of the single agent, or the sum of the teams'.
    """

    def __init__(self, declared: Declaration) -> None:
        self.declared, self.nested = declared, declared.nested
        self.slots = {
            group.name: Slots(group, declared.agents[group.name].capacity)
            for group in declared.env_schema.slot_groups
        }
        self.graph: dict[Key, np.ndarray] = {}
        self.labels: dict[RowType, Labels] = {}
        self.masks: dict[Key, np.ndarray] = {}
        self.extras: dict[str, object] = {}
        self.reward, self.ending = 0.0, Ending()

    def before_next_step(self) -> EpisodeReader:
        """A copy that can read on, without the ends that belong to the step before."""
        twin = copy.copy(self)
        twin.extras = dict(self.extras)
        twin.slots = {name: copy.copy(slots) for name, slots in self.slots.items()}
        for slots in twin.slots.values():
            slots.terminated, slots.truncated = [], []
        return twin

    def cut_off(self) -> None:
        """Truncate the episode on the step that was read last."""
        self.ending = Ending(done=True, truncated=True)
        for slots in self.slots.values():
            slots.truncated = [slot for slot in slots.present.values() if slot not in slots.new]

    def read_start(self, seen: Observation) -> None:
        self.ending = Ending()
        for slots in self.slots.values():
            slots.alive = {}
        self._read_observation(seen, {}, {})

    def read_step(
        self, outcome: Outcome, observe: Callable[[], Observation], at_limit: bool
    ) -> None:
        self._read_rewards(outcome.reward)
        over, terminated = self._ends(outcome.terminated, "terminated")
        cut, truncated = self._ends(outcome.truncated, "truncated")
        for use, ended in (("terminated", terminated), ("truncated", truncated)):
            for name, ids in ended.items():
                self.slots[name].require_alive(ids, use)
        self.ending = Ending(over or cut or at_limit, over, cut or (at_limit and not over))
        self._read_observation(observe(), terminated, truncated)

    def read_alone(
        self, seen: Observation, terminated: object = False, truncated: object = False
    ) -> None:
        """An observation that no env made, with any number of agents and without extras.

        The agents that have ended get no slot.
        """
        self.declared.require_observation(seen)
        if isinstance(seen.agents, Mapping) and isinstance(seen.agents.get("agents"), Mapping):
            self.nested = True  # a stored group named "agents" may have been declared either way
        _, over = self._ends(terminated, "terminated")
        _, cut = self._ends(truncated, "truncated")
        for name, nodes in self.by_id(seen.agents, "Observation.agents").items():
            self.slots[name].capacity = max(len(nodes), 1)
        ended = {name: {*over.get(name, ()), *cut.get(name, ())} for name in self.slots}
        self._read_graph_and_agents(seen, ended, {})

    def _read_rewards(self, reward: object) -> None:
        teams = self.declared.team
        by_group: Mapping[str, object] = {}
        if not self.slots or (len(teams) == len(self.slots) and not _is_mapping(reward)):
            self.reward = read_reward(reward)
            of_teams = dict.fromkeys(teams, self.reward)
        else:
            by_group = self._by_group(reward, "Outcome.reward")
            of_teams = {name: read_reward(by_group.get(name), f"Team {name!r}") for name in teams}
            self.reward = sum(of_teams.values())
        for name, slots in self.slots.items():
            if name in of_teams:
                slots.rewards = dict.fromkeys(slots.alive.values(), of_teams[name])
            else:
                slots.read_rewards(by_group.get(name))

    def _ends(self, value: object, name: str) -> tuple[bool, IdsByGroup]:
        """Whether the episode ends, and else which agents do."""
        if type(value) is bool:
            return value, {}
        if self.slots and isinstance(value, set | frozenset | Mapping):
            ids = self._by_group(value, f"Outcome.{name}, unless a bool,")
            if all(isinstance(group, set | frozenset) for group in ids.values()):
                return False, ids
        advice = " To end some agents, the flags take a set of ids, by group if there are several."
        return read_end(value, name, advice if self.slots else ""), {}

    def _read_observation(
        self, seen: Observation, terminated: IdsByGroup, truncated: IdsByGroup
    ) -> None:
        if seen is None and self.ending.terminated:
            seen = Observation(None)
        self.declared.require_observation(seen)
        if seen.graph is None and self.ending.terminated:  # nothing reads a terminal state
            empty = empty_graph(self.declared.env_schema.graph)
            seen = dataclasses.replace(seen, graph=empty, agents=seen.agents or {})
        self.declared.require_extras(extras := seen.extras or {})
        for name, row_format in self.declared.extras.items():
            value, label = extras[name], f"Extra {name!r}"
            self.extras[name] = row_format.convert_row(value, label) if row_format else value
        self._read_graph_and_agents(seen, terminated, truncated)

    def _read_graph_and_agents(
        self, seen: Observation, terminated: IdsByGroup, truncated: IdsByGroup
    ) -> None:
        env_schema, graph, self.labels = self.declared.env_schema, seen.graph, {}
        if isinstance(graph, nx.Graph):
            fields, self.labels = read_networkx(graph, env_schema.graph)
            graph = nest(fields)
        self.graph = to_arrays(env_schema.graph, graph)
        if not self.slots:
            by_id = {} if seen.action_mask is None else {None: seen.action_mask}
            self.masks = self._read_masks(env_schema.groups[0], [None], by_id)
            return
        if seen.agents is None:
            raise ValueError("Observation.agents is missing: give each present agent's node by id.")
        nodes = self.by_id(seen.agents, "Observation.agents")
        features = self.by_id(seen.features, "Observation.features")
        masks = self.by_id(seen.action_mask, "Observation.action_mask")
        turns, labels = self._turns(seen.acting), self.labels.get(NODE)
        for name, slots in self.slots.items():
            gone = terminated.get(name, ())
            if labels is not None:  # the node of a terminated agent is not read, and may be gone
                nodes[name] = {
                    agent: -1 if agent in gone else labels.row(node, slots.label(agent))
                    for agent, node in nodes[name].items()
                }
            slots.advance(nodes[name], gone, truncated.get(name, ()), self.ending, turns.get(name))
            for agent in (*features[name], *masks[name]):
                if agent not in nodes[name]:
                    raise ValueError(
                        f"{slots.label(agent)} has features or a mask, but no node in "
                        "Observation.agents."
                    )
            slots.features = self._read_features(slots, features[name], labels)
            slots.masks = self._read_masks(slots.group, slots.present, masks[name])

    def _turns(self, acting: object) -> IdsByGroup:
        """For each group, whose turn it is. Empty if it is everyone's."""
        if acting is None:
            return {}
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
        self, group: AgentGroup, agents: Collection[AgentId | None], by_id: Mapping[Any, object]
    ) -> dict[Key, np.ndarray]:
        shapes = group.mask_shapes
        masks = {path: np.ones((len(agents), *shape), bool) for path, shape in shapes.items()}
        for row, agent in enumerate(agents if by_id else ()):
            for path, flags in self.declared.read_masks(group, by_id.get(agent), agent).items():
                masks[path][row] = flags
        return masks

    def _read_features(
        self, slots: Slots, by_id: Mapping[AgentId, object], labels: Labels | None
    ) -> dict[Key, np.ndarray]:
        formats, hidden = slots.formats, self.declared.env_schema.hidden
        if not formats:
            if by_id and not self.declared.env_schema.whole.group(slots.group.name).observation:
                raise ValueError(
                    f"Group {slots.group.name!r} was given features. Declare them with "
                    "Agents(observation=...)."
                )
            return {}
        if () in formats and labels is None:  # the common case, all agents at once
            with suppress(KeyError, ValueError):  # the loop below words the fault
                rows = formats[()].convert([by_id[agent] for agent in slots.present], "")
                if rows.shape[1:] == formats[()].shape:
                    formats[()].check(rows, "")
                    return {(): rows}
        arrays = {path: form.blank(len(slots.present)) for path, form in formats.items()}
        for row, agent in enumerate(slots.present):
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
            return {"agents": value}
        if not _is_mapping(value) or not value.keys() <= self.slots.keys():
            raise ValueError(
                f"{name} must be a dict by group, with keys from {list(self.slots)}; "
                f"got {value!r:.100}."
            )
        return value

    def by_id(self, value: object, name: str) -> dict[str, Mapping[AgentId, Any]]:
        groups: dict[str, Mapping[AgentId, Any]] = {group: {} for group in self.slots}
        if value is not None:
            for group, by_id in self._by_group(value, name).items():
                if not _is_mapping(by_id):
                    raise ValueError(f"{name} must be a dict by agent id, got {by_id!r:.100}.")
                groups[group] = by_id
        return groups


def _is_mapping(value: object) -> TypeGuard[Mapping[Any, Any]]:
    return type(value) is dict or isinstance(value, Mapping)  # the first is five times as fast


def name_of(number: int, readers: Iterable[EpisodeReader]) -> AgentId:
    if number >= 0:
        return number
    for reader in readers:
        for slots in reader.slots.values():
            if number in slots.names:
                return slots.names[number]
    raise KeyError(f"No agent of this env has had the id {number}; -1 marks an empty slot.")
