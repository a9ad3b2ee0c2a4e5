"""Envs written in plain Python, and how the values of several become one batch and back."""

from __future__ import annotations

import abc
import copy
from collections.abc import Mapping, Sequence
from operator import index
from typing import Any

import numpy as np
import torch
from torch import Tensor

from graphrl.agents.core import ActionPart, AgentRows, Seats
from graphrl.batching.graphs import Graphs
from graphrl.envs.declaration import FLAGS, Declaration
from graphrl.envs.episode import EpisodeReader, Slots, name_of
from graphrl.envs.protocol import Agents, Observation, Outcome
from graphrl.envs.stepper import (
    Action,
    Actions,
    DeclaredEnv,
    Entry,
    Observed,
    Rewards,
    python_values,
)
from graphrl.specs.convert import Labels
from graphrl.specs.fields import Key, RowType
from graphrl.specs.graph import BaseGraphSpec
from graphrl.specs.leaves import EMPTY, AgentId
from graphrl.specs.validation import GraphError

_METHODS = frozenset(["step", "reset", "rollout", "close", "act", "observe"])


class GraphEnv(DeclaredEnv):
    """A TorchRL env that observes a graph. Subclasses write three methods on plain values.

    Args:
        spec: the graph's ``GraphSpec`` or ``HeteroGraphSpec``.
        action: the action of a single agent that sees the whole graph.
        agents: instead of ``action``, one ``Agents`` group (named ``"agents"``) or several by name.
        extras: other root entries, each a width, a spec or ``str``. Policies do not read them.
        max_steps: truncate episodes after this many steps.

    Attributes:
        rng: a NumPy generator, seeded by ``set_seed``. Draw all randomness from it.

    Examples:
        >>> class Largest(gr.GraphEnv):
        ...     def __init__(self):
        ...         super().__init__(gr.GraphSpec(nodes={"x": 1}), action=gr.SelectNode())
        ...     def new_episode(self):
        ...         self.x = self.rng.random(self.rng.integers(2, 9))
        ...     def observe(self):
        ...         return gr.Observation({"x": self.x, "edge_index": []})
        ...     def act(self, action):
        ...         return gr.Outcome(reward=self.x[action], terminated=True)
        >>> Largest().rollout(5).batch_size
        torch.Size([1])
    """

    def __init__(
        self,
        spec: BaseGraphSpec,
        *,
        action: object = None,
        agents: Agents | Mapping[str, Agents] | None = None,
        extras: Mapping[str, object] | None = None,
        max_steps: int | None = None,
    ) -> None:
        super().__init__(Declaration(spec, action, agents, extras, max_steps), None)
        self._episode_reader = EpisodeReader(self._declared)

    def __setattr__(self, name: str, value: object) -> None:
        if name in _METHODS and not callable(value):
            raise AttributeError(f"self.{name} is a method of the env. Choose another name.")
        super().__setattr__(name, value)

    @abc.abstractmethod
    def new_episode(self) -> None:
        """Set up the state of a new episode.

        To take instances, as for :func:`solve`, add the parameter ``instance=None``. It gets a
        copy of the caller's instance, and is passed only when there is one.
        """

    @abc.abstractmethod
    def observe(self) -> Observation:
        """Describe the current state. The values are copied."""

    @abc.abstractmethod
    def act(self, action: Any) -> Outcome:
        """Apply a legal action.

        ``action`` is one value for a single agent, ``{agent_id: value}`` for one group, and
        ``{group: {agent_id: value}}`` for several.
        """

    def agent_name(self, id: int | torch.Tensor) -> AgentId:
        """The id that the env used for the number found under ``"id"``."""
        return name_of(int(id), [self._episode_reader])

    def _restart_and_observe(self, which: np.ndarray) -> Observed:
        self._start_own_episode()
        return gather([self._episode_reader], self.batch_size)

    def _act_and_observe(
        self, observed: Observed, actions: Actions, stepping: np.ndarray
    ) -> tuple[Observed, Rewards]:
        readers, batch_size = [self._episode_reader], self.batch_size
        (action,) = scatter_actions(readers, observed, actions)
        self._play_own_step(action, int(self._steps_in_episodes[0]))
        return gather(readers, batch_size, observed), gather_rewards(readers, stepping, batch_size)

    # A vector env calls these two for each of its envs, and gathers them all at once.

    def _start_own_episode(self) -> None:
        if (feed := self._instance_feed) is None:
            self.new_episode()
        else:
            feed.actions = []
            # A copy, as an env in plain Python often keeps its state in the instance.
            self.new_episode(instance=copy.deepcopy(feed.draw(feed.place)))  # type: ignore[call-arg]
        self._episode_reader.read_start(self.observe())

    def _play_own_step(self, action: object, step: int) -> None:
        """``step`` counts the earlier steps of the episode."""
        if (feed := self._instance_feed) is not None and feed.keeps_actions:
            feed.actions.append(copy.deepcopy(action))
        outcome = self.act(action)
        self._account_of_steps.add(outcome)
        self._episode_reader.read_step(outcome, self.observe, step + 1 == self._declared.max_steps)


def gather(
    readers: Sequence[EpisodeReader], batch_size: torch.Size, previous: Observed | None = None
) -> Observed:
    """Join and check the latest observations of all envs, which have one declaration."""
    declared, env_schema = readers[0].declared, readers[0].declared.env_schema
    arrays, before = [reader.graph for reader in readers], previous.graphs if previous else None
    graphs = Graphs.from_arrays(
        arrays, env_schema.graph, batch_size, check=declared.checks, previous=before
    )
    if batch_size:
        fields = graphs.to_ragged(previous.fields if previous else None)
    else:  # an env without a batch size emits plain tensors
        context = {field.key: graphs.values[field.key][0] for field in graphs.schema.context}
        fields = {**graphs.values, **context}
    entries = _root_entries(readers, batch_size)
    if declared.agents:
        observed = Observed(graphs, fields, entries, {})
        for name in declared.agents:
            _add_group(observed, [reader.slots[name] for reader in readers])
    else:
        for path, rows in _concatenate([reader.masks for reader in readers]).items():
            entries["action_mask", *path] = rows if batch_size else rows[0]
        observed = Observed.by_single_agent(env_schema.groups[0], graphs, fields, entries, previous)
    for key in entries.keys() & declared.bfloat16_keys:
        entries[key] = torch.from_numpy(entries[key]).bfloat16()
    return observed


def _root_entries(readers: Sequence[EpisodeReader], batch_size: torch.Size) -> dict[Key, Entry]:
    flags = np.array([reader.ending for reader in readers]).T.reshape(len(FLAGS), *batch_size, 1)
    entries: dict[Key, Entry] = {(name,): flags[place] for place, name in enumerate(FLAGS)}
    for name in readers[0].extras:
        entries[name,] = column = [reader.extras[name] for reader in readers]
        if row_format := readers[0].declared.extras[name]:
            entries[name,] = np.array(column).reshape((*batch_size, *row_format.shape))
    return entries


def _add_group(observed: Observed, of_envs: Sequence[Slots]) -> None:
    """Add a row for each present agent, and the group's entries with a row for each slot."""
    graphs, group, capacity = observed.graphs, of_envs[0].group, of_envs[0].capacity
    shape, segments = torch.Size((*graphs.batch_size, capacity)), graphs.segments[group.node_type]
    env = np.repeat(np.arange(len(of_envs)), [len(slots.present) for slots in of_envs])
    slot = np.array([slot for slots in of_envs for slot in slots.present.values()], np.int64)
    ids = [slots.ids[slot] for slots in of_envs for slot in slots.present.values()]
    nodes = _checked_nodes(of_envs, env, segments.lengths.numpy())
    taken = env * capacity + slot
    dense_ids, dense_nodes = np.full((2, *shape), EMPTY)
    dense_ids.put(taken, ids)
    dense_nodes.put(taken, nodes)
    acts, is_init, terminated, truncated = _slot_flags(of_envs, shape)
    dense: dict[Key, np.ndarray] = {
        ("id",): dense_ids,
        ("node",): dense_nodes,
        ("mask",): acts.reshape(shape),
        ("is_init",): is_init,
        ("done",): terminated | truncated,
        ("terminated",): terminated,
        ("truncated",): truncated,
    }

    def in_slots(rows: np.ndarray, empty: np.ndarray) -> np.ndarray:
        empty[taken] = rows
        return empty.reshape(shape + rows.shape[1:])

    features = _concatenate([slots.features for slots in of_envs])
    for path, rows in features.items():
        dense["observation", *path] = in_slots(rows, of_envs[0].formats[path].blank(shape.numel()))
    masks = _concatenate([slots.masks for slots in of_envs])
    for path, rows in masks.items():
        all_legal = np.ones((shape.numel(), *rows.shape[1:]), bool)
        dense["action_mask", *path] = in_slots(rows, all_legal)
    observed.entries |= {(group.name, *key): value for key, value in dense.items()}
    observed.agent_ids[group.name] = [agent for slots in of_envs for agent in slots.present]
    seats = map(torch.from_numpy, (taken, dense_ids, observed.entries["done",]))
    observed.agents[group.name] = AgentRows(
        graphs,
        group,
        graph=torch.from_numpy(env),
        node=torch.from_numpy(nodes + segments.ptr.numpy()[env]),
        acts=torch.from_numpy(acts.take(taken)),
        features=_as_tensors(features),
        masks=_as_tensors(masks),
        seats=Seats(shape, graphs.device, *seats),
        check=True,
    )


def _slot_flags(of_envs: Sequence[Slots], shape: torch.Size) -> np.ndarray:
    """``[4, *shape, 1]``: who acts, who is new, who has terminated and who is truncated."""
    capacity, size, true = shape[-1], shape.numel(), []
    for env, slots in enumerate(of_envs):
        lists = slots.acting.values(), slots.new, slots.terminated, slots.truncated
        for flag, flagged in enumerate(lists):
            if flagged:
                start = flag * size + env * capacity
                true += [start + slot for slot in flagged]
    flags = np.zeros((4, *shape, 1), bool)
    flags.put(true, True)
    return flags


def _checked_nodes(of_envs: Sequence[Slots], env: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """The node of each agent of all envs. ``env`` has the env of each."""
    listed = [node for slots in of_envs for node in slots.nodes]
    nodes = np.array([node if type(node) is int else _as_row(node) for node in listed])
    if np.count_nonzero(is_outside := (nodes < 0) | (nodes >= counts[env])):
        row = is_outside.argmax()
        agent = [agent for slots in of_envs for agent in slots.present][row]
        raise GraphError(
            f"{of_envs[0].label(agent)} is at node {listed[row]}: expected the int row of one of "
            f"the graph's {counts[env[row]]} nodes.",
            int(env[row]),
        )
    return nodes.astype(np.int64)


def _as_row(node: Any) -> int:
    try:
        return index(node)
    except TypeError:
        return -1


def _concatenate(of_envs: Sequence[dict[Key, np.ndarray]]) -> dict[Key, np.ndarray]:
    if len(of_envs) == 1:
        return of_envs[0]
    return {path: np.concatenate([arrays[path] for arrays in of_envs]) for path in of_envs[0]}


def _as_tensors(arrays: Mapping[Key, np.ndarray]) -> dict[Key, Tensor]:
    return {path: torch.from_numpy(array) for path, array in arrays.items()}


def gather_rewards(
    readers: Sequence[EpisodeReader], stepping: np.ndarray, batch_size: torch.Size
) -> Rewards:
    """The envs that were not ``stepping`` earn nothing."""
    rewards: dict[Key, np.ndarray] = {}
    for name, members in readers[0].declared.agents.items():
        dense, places = np.zeros(len(readers) * members.capacity, np.float32), []
        values: list[float] = []
        for env in np.flatnonzero(stepping).tolist():
            by_slot, first = readers[env].slots[name].rewards, env * members.capacity
            places += [first + slot for slot in by_slot]
            values += by_slot.values()
        dense[places] = values
        rewards[name, "reward"] = dense.reshape(*batch_size, members.capacity, 1)
    if readers[0].declared.team or not rewards:
        totals = [reader.reward if stepping[env] else 0 for env, reader in enumerate(readers)]
        rewards["reward",] = np.array(totals, np.float32).reshape(*batch_size, 1)
    return _as_tensors(rewards)


def scatter_actions(
    readers: Sequence[EpisodeReader], observed: Observed, actions: Actions
) -> Sequence[object]:
    """For each env, the ``actions`` of its groups as its ``act`` gets them."""
    of_envs: list[dict[str, object]] = [{} for _ in readers]
    for name, action in actions.items():
        values = _agents_values(readers, observed.agents[name], action)
        if name is None:
            return values
        rows = iter(values)
        for by_group, reader in zip(of_envs, readers, strict=True):
            slots = reader.slots[name]
            by_group[name] = by_id = dict(zip(slots.present, rows, strict=False))
            if len(slots.acting) < len(by_id):
                by_group[name] = {agent: by_id[agent] for agent in slots.acting}
    return of_envs if readers[0].nested else [by_group["agents"] for by_group in of_envs]


def _agents_values(
    readers: Sequence[EpisodeReader], agents: AgentRows, action: Action
) -> Sequence[object]:
    """For each row of ``agents``, its parts in the dicts, lists and tuples that were declared."""
    group, columns = agents.group, python_values(agents, action)
    if any(reader.labels for reader in readers):
        labels = [readers[env].labels for env in agents.graph.tolist()]
        for part in group.parts:
            rows = zip(columns[part.path], labels, strict=True)
            columns[part.path] = [_labelled(part, value, names) for value, names in rows]
    if () in columns:
        return columns[()]
    return [
        readers[0].declared.as_declared(group, dict(zip(columns, row, strict=True)))
        for row in zip(*columns.values(), strict=True)
    ]


def _labelled(part: ActionPart, value: Any, labels: Mapping[RowType, Labels]) -> object:
    """A value in the labels of a NetworkX graph. That of an agent that waits may be anything."""
    if not labels or part.row_type is None or value is None:
        return value
    names = labels[part.row_type].names
    if part.points_at is None:
        return dict(zip(names, value, strict=True))
    return names[value] if 0 <= value < len(names) else None
