"""A rollout as a PyG dataset."""

from __future__ import annotations

from collections.abc import Callable
from typing import cast

import torch
from tensordict import NestedKey, TensorDictBase
from tensordict.utils import is_non_tensor
from torch import Tensor
from torch_geometric.data import Data, Dataset, HeteroData
from torchrl.envs import EnvBase

from graphrl.agents.core import AgentGroup
from graphrl.agents.schema import EnvSchema, SlotGroup
from graphrl.batching.packer import Packer
from graphrl.batching.pyg import GRAPH, container, pointer_targets, pyg_storage
from graphrl.ragged.stacks import one_batch_axis
from graphrl.ragged.store import Store
from graphrl.ragged.tensor import Ragged, store_and_index, wrap
from graphrl.specs.fields import Owner
from graphrl.storage.files import StrPath
from graphrl.storage.rollouts import Rollout, load_rollout
from graphrl.storage.step_table import moved, time_axis


class RolloutDataset(Dataset):
    """One PyG graph per step, for PyG's own ``DataLoader``.

    Beside the graph's fields, an item has ``action``, ``reward``, ``returns`` and ``finished``,
    which is false where the recording stopped before the return was complete. For a group they
    are named ``{group}_action`` and so on, with a row per acting agent, and ``{group}_id``,
    ``{group}_node`` and ``{group}_graph`` say who that is. A part of a dict action is
    ``action_{part}``. In a batch, nodes, graphs and selections are rows of that batch, and a pass
    is -1. What an agent earns while it waits is discounted into the reward of its last action.

    Args:
        rollout: steps, or a rollout file, loaded or by its path. Time is the axis named
            ``"time"``, or else the last.
        env: the env that the steps came from. A file needs none.
        gamma: the discount of ``returns``.
        transform: as for any PyG dataset.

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
        env: EnvBase | None = None,
        *,
        gamma: float = 1.0,
        transform: Callable[[Data | HeteroData], Data | HeteroData] | None = None,
    ) -> None:
        super().__init__(transform=transform)
        if not isinstance(rollout, TensorDictBase):
            loaded = rollout if isinstance(rollout, Rollout) else load_rollout(rollout)
            steps, env_schema = loaded.steps, loaded.env_schema
        elif env is None:
            raise ValueError("Pass the env too: its specs say which entries point at rows.")
        else:
            env_schema = EnvSchema.of(env)
            steps = moved(Packer(env_schema.graph, env_schema.key).pack_steps(rollout), "cpu")
        if not steps.ndim or "next" not in steps or not 0 <= gamma <= 1:
            raise ValueError("Expected steps with a time axis and 'next', and gamma from 0 to 1.")
        self._schema, self._count, self._gamma = env_schema.graph, steps.batch_size.numel(), gamma
        self._targets = pointer_targets(env_schema.graph)
        self._columns: dict[tuple[Owner, str], Tensor] = {}
        for field in env_schema.graph.fields:
            values = one_batch_axis(steps[*env_schema.key, *field.key], steps.ndim)
            self._columns[field.owner, field.key[-1]] = values
        continued = continues(steps, env_schema)
        if "done" not in steps.keys():  # a recording may have kept it only under "next"
            steps = steps.copy().set("done", torch.zeros_like(steps["next", "done"]))
        for group in env_schema.groups:
            self._add_group(steps, group, continued)
        for name, entry in steps.items():  # a user's own variable-length agent vectors
            if name != env_schema.key[0] and _holds_agent_vectors(entry):
                namesake = name if name in env_schema.graph.nodes else None
                node_type = env_schema.graph.node_type(namesake, f"Group {name!r}")
                ids, nodes = (one_batch_axis(entry[key], steps.ndim) for key in ("id", "node"))
                self._add_map(name, ids, nodes, node_type)

    def _add(self, name: str, column: Tensor, target: Owner | int = None) -> None:
        """Add an attribute of the items. ``target`` is the type whose rows it names, if any."""
        taken = [n for owner, n in self._columns if owner is None or not self._schema.heterogeneous]
        if name in taken or (self._schema.heterogeneous and name in self._schema.nodes):
            raise ValueError(f"The graph uses the name {name!r}, which a dataset item needs.")
        self._columns[None, name] = column
        if target is not None:
            self._targets[None, name] = target

    def _add_map(self, group: str, ids: Tensor, nodes: Tensor, node_type: str) -> None:
        """Add the columns that say who each agent is, and where."""
        store, index = store_and_index(cast(Ragged, nodes))
        self._add(f"{group}_id", ids)
        self._add(f"{group}_node", nodes, node_type)
        zeros = Store(torch.zeros_like(store.values), store.offsets, 0)
        self._add(f"{group}_graph", wrap(zeros, index.clone()), GRAPH)

    def _add_group(self, steps: TensorDictBase, group: AgentGroup, continued: Tensor) -> None:
        prefix, acting = group.prefixed("", "_"), group.acts(steps)

        def column(value: Tensor) -> Tensor:
            if acting.ndim == steps.ndim:  # no axis of agents
                return one_batch_axis(value, steps.ndim)
            return wrap(Store.from_lengths(value[acting], acting.sum(-1).reshape(-1), 0))

        following = _with_defaults(steps, group)
        signals = group.signals(following)
        before = steps.select("done", *group.in_keys, strict=False)
        alive = group.takes_part(before.set("next", following))
        reward, done = signals["reward"].squeeze(-1).where(alive, 0), signals["done"].squeeze(-1)
        if isinstance(group, SlotGroup):
            # An env without done flags for its agents may still give a slot to another one.
            done = done | (steps[group.key("id")] != following[group.key("id")])
            ids, nodes = (column(steps[group.key(name)]) for name in ("id", "node"))
            self._add_map(group.name, ids, nodes, group.node_type)
            continued = continued.unsqueeze(-1)
            for path in group.observation:
                name = group.prefixed("_".join(("observation", *path)), "_")
                self._add(name, column(steps[group.key("observation", *path)]))
        for part in group.parts:
            action = column(steps[group.key("action", *part.path)])
            name = prefix + "_".join(("action", *part.path))
            self._add(name, action, part.points_at)
        time = time_axis(steps)
        returns, finished = _returns(reward, done, continued, self._gamma, time)
        if (waits := alive & ~acting).any():  # a reward counts for the agent's last action
            reward, _ = _returns(reward, done, continued & waits.roll(-1, time), self._gamma, time)
        for name, value in (("reward", reward), ("returns", returns), ("finished", finished)):
            self._add(prefix + name, column(value))

    def len(self) -> int:
        return self._count

    def get(self, idx: int) -> Data | HeteroData:
        data = container(self._schema.heterogeneous, False, self._targets)
        for (owner, name), column in self._columns.items():
            if isinstance(column, Ragged):
                store, index = store_and_index(column)
                element = int(index[idx])
                start, end = store.offsets[element : element + 2].tolist()
                value = store.values.narrow(store.dim, start, end - start)
            else:
                value = column[idx].unsqueeze(0)
            pyg_storage(data, owner)[name] = value.clone()
            if isinstance(owner, str):
                pyg_storage(data, owner).num_nodes = len(value)
        return data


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
