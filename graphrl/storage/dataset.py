"""A rollout as a PyG dataset."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping
from functools import partial
from multiprocessing.reduction import ForkingPickler
from pathlib import Path
from typing import Any, TypeAlias, cast

import torch
from tensordict import NestedKey, TensorDictBase
from tensordict.utils import is_non_tensor
from torch import Tensor
from torch_geometric.data import Data, Dataset, HeteroData

from graphrl.agents.core import AgentGroup
from graphrl.agents.schema import EnvLike, EnvSchema, SlotGroup
from graphrl.batching.pyg import GRAPH, Targets, container, pointer_targets, pyg_storage
from graphrl.ragged.store import Store
from graphrl.ragged.tensor import Ragged, one_batch_axis, store_and_index, wrap
from graphrl.specs.fields import Key, Owner, as_key
from graphrl.specs.graph import RESERVED_NAMES
from graphrl.storage.files import StrPath
from graphrl.storage.migrations import upgrade_pickled_dataset
from graphrl.storage.rollouts import Rollout, load_rollout
from graphrl.storage.step_table import StepTable, time_axis

Item: TypeAlias = Data | HeteroData
Columns = dict[tuple[Owner, str], Tensor | list[object]]
_VALUES = ("state_value", "state_action_value", "advantage", "value_target")  # shaped like returns
_SIGNALS = ("reward", "done", "terminated", "truncated")


class RolloutDataset(Dataset):
    """One PyG graph per step, for PyG's own ``DataLoader``.

    Beside the graph's fields, an item has ``action``, ``reward``, ``terminated``, ``returns`` and
    ``finished``, which is false where the recording stopped before the return was complete. It also
    has each other entry of the step, such as an extra or ``state_value``.

    For a group these are named ``{group}_action`` and so on, with a row per acting agent, and
    ``{group}_id``, ``{group}_node`` and ``{group}_graph`` say who that is. A part of a dict action
    is ``action_{part}``. In a batch, nodes, graphs and selections are rows of that batch, and a
    pass is -1. What an agent earns while it waits is discounted into the reward of its last action.

    Args:
        rollout: steps, or a rollout file, loaded or by its path. Time is the axis named
            ``"time"``, or else the last. Given a path, the graphs stay on disk, also for workers.
        env: the env that the steps came from. A file, and steps from a log, need none.
        gamma: the discount of ``returns``.
        next_graph: make each item a pair of the step and the observation that it led to.
        transform: as for any PyG dataset. It applies to both graphs of a pair.

    Examples:
        >>> from torch_geometric.loader import DataLoader
        >>> from graphrl.tasks import VertexCover
        >>> env = VertexCover(num_envs=2)
        >>> batch = next(iter(DataLoader(RolloutDataset(env.rollout(4), env), batch_size=3)))
        >>> batch.batch[batch.action]
        tensor([0, 1, 2])
    """

    def __init__(
        self,
        rollout: TensorDictBase | Rollout | StrPath,
        env: EnvLike | None = None,
        *,
        gamma: float = 1.0,
        next_graph: bool = False,
        transform: Callable[[Item], Item] | None = None,
    ) -> None:
        if not 0 <= gamma <= 1:
            raise ValueError(f"gamma must be from 0 to 1, got {gamma}.")
        if transform is not None and next_graph:
            transform = partial(_each, transform)
        super().__init__(transform=transform)
        self._source: tuple[Path, os.stat_result] | None = None
        if isinstance(rollout, str | os.PathLike):
            path = Path(rollout).expanduser()
            rollout, self._source = load_rollout(path), (path.resolve(), path.stat())
        elif not isinstance(rollout, Rollout):
            rollout = Rollout.of(rollout, env)
        if "next" not in rollout.steps:
            raise ValueError("Expected steps with a time axis and 'next'.")
        self._count, self._gamma, self._next_graph = rollout.steps.shape.numel(), gamma, next_graph
        self._schema = rollout.env_schema.graph
        self._tables: list[tuple[Columns, Targets]] | None = self._read(rollout)

    def _read(self, rollout: Rollout) -> list[tuple[Columns, Targets]]:
        steps, env_schema = rollout.steps, rollout.env_schema
        continued = continues(steps, env_schema)
        if "done" not in steps.keys():  # a recording may have kept it only under "next"
            steps = steps.copy().set("done", torch.zeros_like(steps["next", "done"]))
        tables = [_Table(steps, env_schema, {g: g.acts(steps) for g in env_schema.groups})]
        for group in env_schema.groups:
            _add_outcomes(tables[0], steps, group, continued, self._gamma)
        if self._next_graph:
            if steps.get(("next", *env_schema.key), None) is None:
                raise ValueError("next_graph needs steps that have a graph under 'next'.")
            present = {group: group.is_present(steps["next"]) for group in env_schema.groups}
            tables.append(_Table(steps["next"], env_schema, present))
        for table in tables:
            table.add_other_entries()
        return [(table.columns, table.targets) for table in tables]

    def __setstate__(self, state: dict[str, Any]) -> None:
        upgrade_pickled_dataset(state)
        self.__dict__.update(state)

    def len(self) -> int:
        return self._count

    def get(self, idx: int) -> Item | tuple[Item, ...]:
        if self._tables is None:
            assert self._source is not None
            path, known = self._source
            if (path.stat().st_size, path.stat().st_mtime) != (known.st_size, known.st_mtime):
                raise RuntimeError(f"{path} has changed since this dataset was made from it.")
            self._tables = self._read(load_rollout(path))
        items = tuple(_item(*table, self._schema.heterogeneous, idx) for table in self._tables)
        return items if self._next_graph else items[0]


def _item(columns: Columns, targets: Targets, heterogeneous: bool, step: int) -> Item:
    data = container(heterogeneous, False, targets)
    for (owner, name), column in columns.items():
        if isinstance(column, Ragged):
            store, index = store_and_index(column)
            element = int(index[step])
            start, end = store.offsets[element : element + 2].tolist()
            value: Any = store.values.narrow(store.dim, start, end - start).clone()
        else:
            value = column[step] if isinstance(column, list) else column[step, None].clone()
        pyg_storage(data, owner)[name] = value
        if isinstance(owner, str):
            pyg_storage(data, owner).num_nodes = len(value)
    return data


def _for_worker(dataset: RolloutDataset) -> Any:
    """A worker maps the file itself, where pickle would copy all of its graphs."""
    state = vars(dataset) | ({} if dataset._source is None else {"_tables": None})
    return RolloutDataset.__new__, (RolloutDataset,), state


ForkingPickler.register(RolloutDataset, _for_worker)


def _each(transform: Callable[[Item], Item], pair: tuple[Item, ...]) -> tuple[Item, ...]:
    return tuple(map(transform, pair))


class _Table:
    """The attributes of the items, each as a column with an entry for each step.

    ``shown`` flags the agents of each group that get a row.
    """

    def __init__(
        self, steps: TensorDictBase, env_schema: EnvSchema, shown: Mapping[AgentGroup, Tensor]
    ) -> None:
        self._steps, self._schema, self._shown = steps, env_schema.graph, shown
        self.targets = pointer_targets(env_schema.graph)
        self.columns: Columns = {}
        self._used: set[Key] = {env_schema.key, ("next",), *((name,) for name in _SIGNALS)}
        for field in env_schema.graph.fields:
            self.columns[field.owner, field.key[-1]] = self.column((*env_schema.key, *field.key))
        for group in env_schema.slot_groups:
            self._used |= {(group.name, name) for name in ("mask", *_SIGNALS)}
            self._add_map(group.name, group.node_type, group)
        for name, entry in steps.items():  # a user's own variable-length agent vectors
            if name != env_schema.key[0] and _holds_agent_vectors(entry):
                namesake = name if name in env_schema.graph.nodes else None
                self._add_map(name, env_schema.graph.node_type(namesake, f"Group {name!r}"))

    def column(self, key: Key, group: AgentGroup | None = None) -> Tensor:
        self._used.add(key)
        return self.by_step(self._steps[key], group)

    def by_step(self, value: Tensor, group: AgentGroup | None) -> Tensor:
        if not isinstance(group, SlotGroup):
            return one_batch_axis(value, self._steps.ndim)
        shown = self._shown[group]
        return wrap(Store.from_lengths(value[shown], shown.sum(-1).reshape(-1), 0))

    def add(self, name: str, column: Tensor | list[object], target: Owner | int = None) -> None:
        """``target`` is the type whose rows it names, if any."""
        if self._is_taken(name):
            raise ValueError(f"The graph uses the name {name!r}, which a dataset item needs.")
        self.columns[None, name] = column
        if target is not None:
            self.targets[None, name] = target

    def add_under_free_name(self, name: str, column: Tensor | list[object]) -> None:
        while self._is_taken(name) or name in RESERVED_NAMES or name.startswith("_"):
            name = f"step_{name}"
        self.add(name, column)

    def _is_taken(self, name: str) -> bool:
        if not self._schema.heterogeneous:
            return any(name == taken for _, taken in self.columns)
        return (None, name) in self.columns or name in self._schema.nodes

    def _add_map(self, name: str, node_type: str, group: AgentGroup | None = None) -> None:
        """Add the columns that say who each agent is, and where."""
        nodes = self.column((name, "node"), group)
        store, index = store_and_index(cast(Ragged, nodes))
        self.add(f"{name}_id", self.column((name, "id"), group))
        self.add(f"{name}_node", nodes, node_type)
        zeros = Store(torch.zeros_like(store.values), store.offsets, 0)
        self.add(f"{name}_graph", wrap(zeros, index.clone()), GRAPH)

    def add_other_entries(self) -> None:
        groups = {group.name: group for group in self._shown}
        table = StepTable.of(self._steps.exclude(*self._used))
        for key, items in table.objects.items():
            self.add_under_free_name("_".join(key), items)
        for key, leaf in table.tensors.items():
            if not isinstance(leaf, Ragged):
                value = self._steps[key].squeeze(-1) if key[-1] in _VALUES else self._steps[key]
                self.add_under_free_name("_".join(key), self.by_step(value, groups.get(key[0])))
            elif store_and_index(leaf)[0].dim == 0 and leaf.ndim == 1:  # PyG could not join others
                self.add_under_free_name("_".join(key), leaf)


def _add_outcomes(
    table: _Table, steps: TensorDictBase, group: AgentGroup, continued: Tensor, gamma: float
) -> None:
    """Add a group's actions, and what they earned."""
    following = _with_defaults(steps, group)
    signals = group.signals(following)
    before = steps.select("done", *group.in_keys, strict=False)
    alive = group.takes_part(before.set("next", following))
    reward, done = signals["reward"].squeeze(-1).where(alive, 0), signals["done"].squeeze(-1)
    if isinstance(group, SlotGroup):
        # An env without done flags for its agents may still give a slot to another one.
        done = done | (steps[group.key("id")] != following[group.key("id")])
        continued = continued.unsqueeze(-1)
    for part in group.parts:
        key = as_key(group.key("action", *part.path))
        table.add("_".join(key), table.column(key, group), part.points_at)
    time = time_axis(steps)
    returns, finished = _returns(reward, done, continued, gamma, time)
    if (waits := alive & ~group.acts(steps)).any():  # a reward counts for the agent's last action
        reward, _ = _returns(reward, done, continued & waits.roll(-1, time), gamma, time)
    for name, value in (("reward", reward), ("returns", returns), ("finished", finished)):
        table.add(group.prefixed(name, "_"), table.by_step(value, group))
    terminated = table.by_step(signals["terminated"].squeeze(-1), group)
    table.add_under_free_name(group.prefixed("terminated", "_"), terminated)


def _holds_agent_vectors(entry: object) -> bool:
    if is_non_tensor(entry) or not isinstance(entry, TensorDictBase):
        return False
    return all(isinstance(entry.get(key, None), Ragged) for key in ("id", "node"))


def _with_defaults(steps: TensorDictBase, group: AgentGroup) -> TensorDictBase:
    """What ``group.signals`` reads. A recording may have kept only ``reward`` and ``done``."""
    names = ("reward", "done", "terminated", "id", "mask", "is_init")
    following = steps["next"].select(*{*names, *map(group.key, names)}, strict=False)
    following.setdefault("terminated", following["done"])
    for key in (group.key("id"), group.key("mask")):
        if key in steps.keys(True):
            following.setdefault(key, steps[key])
    if group.key("done") in following.keys(True):
        following.setdefault(group.key("terminated"), following[group.key("done")])
    return following


def continues(steps: TensorDictBase, env_schema: EnvSchema) -> Tensor:
    """Whether each step's outcome is the start of the following step in the recording."""
    keys: set[NestedKey] = {"step_count"}
    for group in env_schema.groups:
        keys |= {*env_schema.in_keys(group), group.key("is_init")}
    time = time_axis(steps)
    out = torch.zeros(steps.batch_size, dtype=torch.bool)
    if 0 in steps.batch_size:
        return out
    size = steps.batch_size[time] - 1
    going = out.narrow(time, 0, size)
    going |= ~steps["next", "done"].reshape(steps.batch_size).narrow(time, 0, size)
    for key in keys & set(steps.keys(True)) & set(steps["next"].keys(True)):
        same = steps["next"][key].narrow(time, 0, size) == steps[key].narrow(time, 1, size)
        going &= same.unsqueeze(-1).flatten(steps.ndim).all(-1)
    return out


def _returns(
    reward: Tensor, done: Tensor, continued: Tensor, gamma: float, time: int
) -> tuple[Tensor, Tensor]:
    """The discounted sum of the rewards from each step on, and whether it reached a ``done``."""
    returns, finished = reward.clone(), done.clone()
    total, complete, going = (t.movedim(time, 0) for t in (returns, finished, continued & ~done))
    for t in reversed(range(len(total) - 1)):
        total[t] += gamma * going[t] * total[t + 1]
        complete[t] |= going[t] & complete[t + 1]
    return returns, finished
