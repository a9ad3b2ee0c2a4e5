"""Between the plain values of some ``GraphEnv`` instances and the tensors of one batch."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from graphrl.agents.core import ActionPart, AgentGroup, AgentRows, Seats
from graphrl.agents.groups import SlotGroup
from graphrl.batching.graphs import Graphs
from graphrl.envs.declaration import FLAGS
from graphrl.envs.observed import (
    Action,
    Entry,
    Observed,
    agent_label,
    python_values,
    single_agent_rows,
)
from graphrl.envs.python.episode import EpisodeReader, Snapshot, StepResult
from graphrl.envs.python.slots import Seating
from graphrl.specs.convert import Labels
from graphrl.specs.fields import Key, RowFormat, RowType
from graphrl.specs.leaves import EMPTY
from graphrl.specs.validation import GraphError

_CPU = torch.device("cpu")


def gather(
    readers: Sequence[EpisodeReader], batch_size: torch.Size, previous: Observed | None = None
) -> Observed:
    """Join and check the latest observations of all envs, which have one declaration."""
    reader, snapshots = readers[0], [reader.latest for reader in readers]
    declared, env_schema = reader.declared, reader.declared.env_schema
    arrays = [snapshot.graph for snapshot in snapshots]
    before = None if previous is None else previous.graphs
    graphs = Graphs.from_arrays(
        arrays, env_schema.graph, batch_size, check=declared.checks, previous=before
    )
    entries = _root_entries(snapshots, batch_size, declared.extras)
    done = torch.from_numpy(entries["done",])
    agents, agent_ids = {}, {}
    for group in env_schema.groups:
        if isinstance(group, SlotGroup):
            seatings = [snapshot.groups[group.name] for snapshot in snapshots]
            shape = torch.Size((*batch_size, reader.slots[group.name].capacity))
            formats = reader.feature_formats[group.name]
            rows, of_group = _gather_slots(graphs, group, seatings, shape, formats, done)
            agent_ids[rows.group.name] = [agent for seating in seatings for agent in seating.slots]
        else:
            rows, of_group = _gather_single_agent(graphs, group, snapshots, done, previous)
        agents[group.name] = rows
        entries |= of_group
    for key in entries.keys() & declared.bfloat16_keys:
        entries[key] = torch.from_numpy(entries[key]).bfloat16()
    return Observed(graphs, _fields(graphs, previous), entries, agents, agent_ids)


def _fields(graphs: Graphs, previous: Observed | None) -> dict[Key, Tensor]:
    """An env without a batch size emits plain tensors."""
    if graphs.batch_size:
        return graphs.to_ragged(None if previous is None else previous.fields)
    context = {field.key: graphs.values[field.key][0] for field in graphs.schema.context}
    return {**graphs.values, **context}


def _root_entries(
    snapshots: Sequence[Snapshot], batch_size: torch.Size, extras: Mapping[str, RowFormat | None]
) -> dict[Key, Entry]:
    ends = np.array([(snapshot.ending.done, *snapshot.ending) for snapshot in snapshots])
    flags = ends.T.reshape(len(FLAGS), *batch_size, 1)
    entries: dict[Key, Entry] = {(name,): flags[place] for place, name in enumerate(FLAGS)}
    for name in snapshots[0].extras:
        column, row_format = [snapshot.extras[name] for snapshot in snapshots], extras[name]
        if row_format is None:
            entries[name,] = column
        else:
            entries[name,] = np.array(column).reshape((*batch_size, *row_format.shape))
    return entries


def _gather_single_agent(
    graphs: Graphs,
    group: AgentGroup,
    snapshots: Sequence[Snapshot],
    done: Tensor,
    previous: Observed | None,
) -> tuple[AgentRows, dict[Key, Entry]]:
    masks = _concatenate([snapshot.masks for snapshot in snapshots])
    entries: dict[Key, Entry] = {
        ("action_mask", *path): rows.reshape((*graphs.batch_size, *rows.shape[1:]))
        for path, rows in masks.items()
    }
    return single_agent_rows(graphs, group, _as_tensors(masks), done, previous), entries


def _gather_slots(
    graphs: Graphs,
    group: SlotGroup,
    seatings: Sequence[Seating],
    shape: torch.Size,
    formats: Mapping[Key, RowFormat],
    done: Tensor,
) -> tuple[AgentRows, dict[Key, Entry]]:
    """A row for each present agent, and the group's entries with a row for each slot."""
    segments, capacity = graphs.segments[group.node_type], shape[-1]
    places, nodes, rows_in_batch, first_row = [], [], [], 0
    for env, (seating, count) in enumerate(zip(seatings, segments.lengths.tolist(), strict=True)):
        checked = _checked_nodes(group, seating, count, env)
        places += [env * capacity + slot for slot in seating.slots.values()]
        nodes += checked
        rows_in_batch += [first_row + node for node in checked]
        first_row += count
    ids = [number for seating in seatings for number in seating.ids]
    table = np.array([places, ids, nodes, rows_in_batch], np.int64)
    slots = table[0]
    dense_ids, dense_nodes = numbers = np.full((2, *shape), EMPTY)
    numbers.reshape(2, -1)[:, slots] = table[1:3]
    acts, is_init, terminated, truncated = _slot_flags(seatings, shape)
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
        empty[slots] = rows
        return empty.reshape(shape + rows.shape[1:])

    features = _concatenate([seating.features for seating in seatings])
    for path, rows in features.items():
        dense["observation", *path] = in_slots(rows, formats[path].blank(shape.numel()))
    masks = _concatenate([seating.masks for seating in seatings])
    for path, rows in masks.items():
        dense["action_mask", *path] = in_slots(
            rows, np.ones((shape.numel(), *rows.shape[1:]), bool)
        )
    agents = AgentRows(
        graphs,
        group,
        graph=torch.from_numpy(slots // capacity),
        node=torch.from_numpy(table[3]),
        acts=torch.from_numpy(acts.take(slots)),
        features=_as_tensors(features),
        masks=_as_tensors(masks),
        seats=Seats(shape, _CPU, torch.from_numpy(slots), torch.from_numpy(dense_ids), done),
        check=True,
    )
    return agents, {(group.name, *key): value for key, value in dense.items()}


def _slot_flags(seatings: Sequence[Seating], shape: torch.Size) -> np.ndarray:
    """``[4, *shape, 1]``: who acts, who is new, who has terminated and who is truncated."""
    capacity, size, true = shape[-1], shape.numel(), []
    for env, seating in enumerate(seatings):
        lists = seating.acting.values(), seating.new, seating.terminated, seating.truncated
        for flag, slots in enumerate(lists):
            if slots:
                start = flag * size + env * capacity
                true += [start + slot for slot in slots]
    flags = np.zeros((4, *shape, 1), bool)
    flags.put(true, True)
    return flags


def _checked_nodes(group: SlotGroup, seating: Seating, count: int, env: int) -> list[int]:
    for agent, node in zip(seating.slots, seating.nodes, strict=True):
        if not hasattr(node, "__index__") or not 0 <= node < count:
            raise GraphError(
                f"{agent_label(agent, group.name)} is at node {node}: expected the int row of one "
                f"of the graph's {count} nodes.",
                env,
            )
    return list(map(int, seating.nodes))


def _concatenate(of_envs: Sequence[dict[Key, np.ndarray]]) -> dict[Key, np.ndarray]:
    if len(of_envs) == 1:
        return of_envs[0]
    return {path: np.concatenate([arrays[path] for arrays in of_envs]) for path in of_envs[0]}


def _as_tensors(arrays: Mapping[Key, np.ndarray]) -> dict[Key, Tensor]:
    return {path: torch.from_numpy(array) for path, array in arrays.items()}


def gather_rewards(
    reader: EpisodeReader, results: Sequence[StepResult], batch_size: torch.Size
) -> dict[Key, Tensor]:
    rewards: dict[Key, np.ndarray] = {}
    for name, slots in reader.slots.items():
        dense = np.zeros((len(results), slots.capacity), np.float32)
        for env, result in enumerate(results):
            if by_slot := result.agent_rewards.get(name):
                dense[env].put(list(by_slot), list(by_slot.values()))
        rewards[name, "reward"] = dense.reshape(*batch_size, slots.capacity, 1)
    if reader.declared.team or not reader.slots:
        totals = np.array([result.reward for result in results], np.float32)
        rewards["reward",] = totals.reshape(*batch_size, 1)
    return _as_tensors(rewards)


def scatter_actions(
    readers: Sequence[EpisodeReader],
    observed: Observed,
    actions: Mapping[str | None, Action],
) -> list[object]:
    """For each env, the ``actions`` of its groups as its ``act`` gets them."""
    reader, snapshots = readers[0], [reader.latest for reader in readers]
    by_group: dict[str | None, list[object]] = {}
    for name, action in actions.items():
        values = _agents_values(reader, snapshots, observed.agents[name], action)
        if name is None:
            return list(values)
        by_group[name], rows = [], iter(values)
        for snapshot in snapshots:
            seating = snapshot.groups[name]
            present = dict(zip(seating.slots, rows, strict=False))
            if len(seating.acting) < len(present):
                present = {agent: present[agent] for agent in seating.acting}
            by_group[name].append(present)
    if not reader.nested:
        return by_group["agents"]
    return [{name: by_group[name][env] for name in by_group} for env in range(len(snapshots))]


def _agents_values(
    reader: EpisodeReader, snapshots: Sequence[Snapshot], agents: AgentRows, action: Action
) -> Sequence[object]:
    """For each row of ``agents``, its parts in the dicts, lists and tuples that were declared."""
    group, columns = agents.group, python_values(agents, action)
    if any(snapshot.labels for snapshot in snapshots):
        labels = [snapshots[env].labels for env in agents.graph.tolist()]
        for part in group.parts:
            rows = zip(columns[part.path], labels, strict=True)
            columns[part.path] = [_labelled(part, value, names) for value, names in rows]
    if () in columns:
        return columns[()]
    return [
        reader.declared.as_declared(group, dict(zip(columns, row, strict=True)))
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
