"""Runs an author's ``new_episode``, ``observe`` and ``act`` in NumPy, with every check.

No TensorDict is built here, so that a vector env pays for one per step, not one per env.
"""

from __future__ import annotations

import copy
import dataclasses
from collections.abc import Collection, Mapping
from contextlib import suppress
from numbers import Real
from typing import TYPE_CHECKING, Any

import networkx as nx
import numpy as np
import torch

from graphrl.agents.groups import AgentGroup, SlotGroup
from graphrl.agents.hiding import feature_name
from graphrl.envs.declaration import Declaration
from graphrl.envs.protocol import (
    Observation,
    needs_agents,
    require_observation,
    require_outcome,
    require_single_agent,
)
from graphrl.envs.python.slots import Ending, Slots, as_reward
from graphrl.envs.rules import Rules
from graphrl.specs.convert import empty_graph, to_arrays
from graphrl.specs.fields import NODE, Key, Owner, RowFormat, RowType
from graphrl.specs.ids import AgentId
from graphrl.specs.leaves import NodeIndex
from graphrl.specs.networkx_graphs import Labels, read_networkx
from graphrl.specs.trees import leaves, nest
from graphrl.specs.validation import check_graph, count_rows

if TYPE_CHECKING:
    from graphrl.envs.instances import GivenInstances

_FLAG = {False: np.array([False]), True: np.array([True])}


@dataclasses.dataclass
class Frame:
    """One observation, with the done flags of the step that led to it."""

    graph: dict[Key, np.ndarray]
    entries: dict[Key, Any]


class Episode:
    def __init__(self, declared: Declaration) -> None:
        self.declared = declared
        self.slots = {name: Slots(name, group.capacity) for name, group in declared.agents.items()}
        self._nested = declared.nested
        self._labels: dict[RowType, Labels] = {}  # those of a NetworkX graph
        self.steps = 0
        self.frame: Frame | None = None
        self.given: GivenInstances | None = None
        self._groups = declared.env_schema.groups
        self._features = {
            group.name: {path: RowFormat(spec) for path, spec in group.observation.items()}
            for group in self._groups
        }

    def reset(self, env: Any) -> Frame:
        for slots in self.slots.values():
            slots.alive = slots.acting = {}
        self.steps = 0
        if self.given is None:
            env.new_episode()
        else:
            self.given.new_episode(env)
        return self._observe(env, {}, {}, Ending())

    def step(self, env: Any, actions: Mapping[Key, Any]) -> tuple[Frame, dict[Key, np.ndarray]]:
        """Take the action leaves by key. Returns the next frame and the rewards."""
        if self.frame is None:
            raise RuntimeError("Call reset() before step().")
        action = self.decode(actions)
        if self.given is not None and self.given.keeps_actions:
            self.given.actions.append(copy.deepcopy(action))
        outcome = env.act(action)
        require_outcome(outcome)
        self.steps += 1
        rewards = self._rewards(outcome.reward)
        over, terminated = self._ends(outcome.terminated, "terminated")
        cut, truncated = self._ends(outcome.truncated, "truncated")
        cut = cut or (not over and self.steps == self.declared.max_steps)
        return self._observe(env, terminated, truncated, Ending(over, cut)), rewards

    def show(self, seen: Observation, nested: bool) -> Frame:
        """Start from an observation that no env made, with any number of agents and no extras."""
        self._nested = nested
        for name, nodes in self._by_id(seen.agents, "Observation.agents").items():
            self.slots[name] = Slots(name, max(len(nodes), 1))
        return self._frame_of(seen, {}, {}, {}, Ending())

    def decode(self, actions: Mapping[Key, Any], only: Collection[str | None] = ()) -> Any:
        """The action leaves by key, checked, as ``act`` gets them; by default of all groups."""
        groups = [group for group in self._groups if not only or group.name in only]
        decoded = {group.name: self._decode(group, actions) for group in groups}
        return decoded if self._nested else next(iter(decoded.values()))

    def _decode(self, group: AgentGroup, actions: Mapping[Key, Any]) -> Any:
        rules = self._rules[group.name]
        if not isinstance(group, SlotGroup):
            decoded = rules.decode([actions["action", *part.path] for part in group.parts])
            return self.declared.as_declared(group, decoded)
        values = [actions[group.name, "action", *part.path] for part in group.parts]
        by_agent = rules.decode_all(values, self.slots[group.name].acting)
        return {agent: self.declared.as_declared(group, own) for agent, own in by_agent.items()}

    def _by_group(self, value: Any, name: str) -> Mapping[str, Any]:
        if value is None:
            return {}
        if not self._nested:
            if not self.slots:
                raise needs_agents(name)
            return {"agents": value}
        if not isinstance(value, Mapping) or not value.keys() <= self.slots.keys():
            raise ValueError(
                f"{name} must be a dict by group, with keys from {list(self.slots)}; "
                f"got {value!r:.100}."
            )
        return value

    def _by_id(self, value: Any, name: str) -> dict[str, Mapping[AgentId, Any]]:
        groups = self._by_group(value, name)
        for by_id in groups.values():
            if not isinstance(by_id, Mapping):
                raise ValueError(f"{name} must be a dict by agent id, got {by_id!r:.100}.")
        return {group: groups.get(group, {}) for group in self.slots}

    def _ends(self, value: Any, name: str) -> tuple[bool, Mapping[str, Collection[AgentId]]]:
        if type(value) in (bool, np.bool_) or (
            isinstance(value, torch.Tensor | np.ndarray)
            and value.shape in ((), (1,))
            and value.dtype in (torch.bool, bool)
        ):
            return bool(value), {}
        if isinstance(value, Real) and value in (0, 1):
            return bool(value), {}
        listed = bool(self.slots) and isinstance(value, Collection)
        ids = self._by_group(value, f"Outcome.{name}, unless a bool,") if listed else {}
        if not listed or not all(isinstance(group, set | frozenset) for group in ids.values()):
            raise ValueError(
                f"Outcome.{name} must be a bool{' or a set of ids' if self.slots else ''}, "
                f"got {value!r:.100}."
            )
        return False, ids

    def _rewards(self, reward: Any) -> dict[Key, np.ndarray]:
        team = self.declared.team
        if not self.slots and type(reward) is float:  # the common case, kept fast
            return {("reward",): np.array([as_reward(reward, str, "Outcome.reward")], np.float32)}
        shared = not isinstance(reward, Mapping) and len(team) == len(self.slots)
        if shared:
            total = 0.0 if reward is None else as_reward(reward, str, "Outcome.reward")
            by_group: Mapping[str, Any] = dict.fromkeys(team, total)
        else:
            total, by_group = 0.0, self._by_group(reward, "Outcome.reward")
        out: dict[Key, np.ndarray] = {}
        for name, slots in self.slots.items():
            given = by_group.get(name)
            if name in team:
                given = 0.0 if given is None else as_reward(given, str, f"Team {name!r}")
                total += 0.0 if shared else given
                given = dict.fromkeys(slots.alive, given)
            elif not isinstance(given, Mapping | None):
                raise ValueError(
                    f"Group {name!r} takes its rewards as a dict by id, got {given!r:.60}. "
                    "For one shared number, declare Agents(reward='team')."
                )
            out[name, "reward"] = slots.rewards(given or {})
        if team or not self.slots:
            out["reward",] = np.array([total], np.float32)
        return out

    def _observe(
        self,
        env: Any,
        terminated: Mapping[str, Collection[AgentId]],
        truncated: Mapping[str, Collection[AgentId]],
        episode: Ending,
    ) -> Frame:
        seen = env.observe()
        if seen is None and episode.terminated:
            seen = Observation(None)
        require_observation(seen)
        if seen.graph is None and episode.terminated:  # nothing reads a terminal state
            agents = (seen.agents or {}) if self.slots else seen.agents
            empty = empty_graph(self.declared.env_schema.graph)
            seen = dataclasses.replace(seen, graph=empty, agents=agents)
        return self._frame_of(seen, self._extras(seen.extras or {}), terminated, truncated, episode)

    def _frame_of(
        self,
        seen: Observation,
        entries: dict[Key, Any],
        terminated: Mapping[str, Collection[AgentId]],
        truncated: Mapping[str, Collection[AgentId]],
        episode: Ending,
    ) -> Frame:
        schema, given, self._labels = self.declared.env_schema.graph, seen.graph, {}
        if isinstance(given, nx.Graph):
            fields, self._labels = read_networkx(given, schema)
            given = nest(fields)
        graph = to_arrays(schema, given)
        counts = (check_graph if self.declared.checks else count_rows)(schema, graph)
        entries["done",] = _FLAG[episode.done]
        entries["terminated",] = _FLAG[episode.terminated]
        entries["truncated",] = _FLAG[episode.truncated]
        self._rules = {
            group.name: Rules(group, graph, counts, self._labels) for group in self._groups
        }
        if self.slots:
            entries |= self._group_entries(seen, counts, terminated, truncated, episode)
        else:
            entries |= self._single_agent_entries(seen)
        if self.declared.checks and not episode.done:
            for rules in self._rules.values():
                rules.require_options()
        self.frame = Frame(graph, entries)
        return self.frame

    def _single_agent_entries(self, seen: Observation) -> dict[Key, np.ndarray]:
        require_single_agent(seen)
        masks = self.declared.masks_by_path(self._groups[0], seen.action_mask)
        return self._rules[None].set_masks(masks)

    def _group_entries(
        self,
        seen: Observation,
        counts: Mapping[Owner, int],
        terminated: Mapping[str, Collection[AgentId]],
        truncated: Mapping[str, Collection[AgentId]],
        episode: Ending,
    ) -> dict[Key, np.ndarray]:
        if seen.agents is None:
            raise ValueError("Observation.agents is missing: give each present agent's node by id.")
        nodes = self._by_id(seen.agents, "Observation.agents")
        features = self._by_id(seen.features, "Observation.features")
        masks = self._by_id(seen.action_mask, "Observation.action_mask")
        turns = self._turns(seen.acting)
        entries: dict[Key, np.ndarray] = {}
        for group in self.declared.env_schema.slot_groups:
            name, slots = group.name, self.slots[group.name]
            ends = terminated.get(name, ()), truncated.get(name, ())
            if self._labels:
                nodes[name] = self._as_rows(nodes[name], slots, ends[0])
            node_count = counts[group.node_type]
            seated, own = slots.advance(nodes[name], node_count, *ends, episode, turns[name])
            if strangers := (features[name].keys() | masks[name].keys()) - nodes[name].keys():
                raise ValueError(
                    f"{slots.label(strangers.pop())} has features or a mask, but no node in "
                    "Observation.agents."
                )
            entries |= {(name, entry): value for entry, value in own.items()}
            entries |= self._own_features(slots, seated, features[name])
            by_id = {a: self.declared.masks_by_path(group, m) for a, m in masks[name].items()}
            entries |= self._rules[name].seat(slots, seated, own["node"], by_id)
        return entries

    def _turns(self, acting: Any) -> dict[str, set[AgentId] | None]:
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

    def _as_rows(
        self, nodes: Mapping[AgentId, Any], slots: Slots, terminated: Collection[AgentId]
    ) -> dict[AgentId, int]:
        """From NetworkX's labels. The node of a terminated agent is not read, and may be gone."""
        return {
            agent: -1 if agent in terminated else self._labels[NODE].row(node, slots.label(agent))
            for agent, node in nodes.items()
        }

    def _own_features(
        self, slots: Slots, seated: Mapping[AgentId, int], given: Mapping[AgentId, Any]
    ) -> dict[Key, np.ndarray]:
        formats, hidden = self._features[slots.group], self.declared.env_schema.hidden
        if not formats:
            if given and not self.declared.env_schema.whole.group(slots.group).observation:
                raise ValueError(
                    f"Group {slots.group!r} was given features. Declare them with "
                    "Agents(observation=...)."
                )
            return {}
        arrays = {path: own.blank(slots.capacity) for path, own in formats.items()}
        if () in formats and not self._labels:  # the common case, all agents at once
            with suppress(KeyError, ValueError):  # which is then put into words below
                rows = formats[()].convert([given[agent] for agent in seated], "")
                if rows.shape[1:] == formats[()].shape:
                    formats[()].check(rows, "")
                    arrays[()][list(seated.values())] = rows
                    return {(slots.group, "observation"): arrays[()]}
        for agent, slot in seated.items():
            if agent not in given:
                raise ValueError(f"{slots.label(agent)} is missing from Observation.features.")
            values = {(): given[agent]} if () in formats else dict(leaves(given[agent]))
            if hidden:
                values = {p: own for p, own in values.items() if feature_name(p) not in hidden}
            if values.keys() != formats.keys():
                found, declared = (list(map(".".join, paths)) for paths in (values, formats))
                raise ValueError(
                    f"{slots.label(agent)} needs a dict of the features {declared}, got {found}."
                )
            for path, value in values.items():
                name = " ".join(("The features", *map(repr, path), f"of agent {agent!r}"))
                if self._labels and isinstance(formats[path].row, NodeIndex):
                    value = self._labels[NODE].references(value, len(formats[path].shape), name)
                arrays[path][slot] = formats[path].convert_row(value, name)
        return {(slots.group, "observation", *path): array for path, array in arrays.items()}

    def _extras(self, given: Mapping[str, Any]) -> dict[Key, Any]:
        self.declared.require_extras(given)
        return {
            (name,): given[name] if v is None else v.convert_row(given[name], f"Extra {name!r}")
            for name, v in self.declared.extras.items()
        }
