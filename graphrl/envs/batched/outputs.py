"""Reads the rewards, ends, extras and masks of a ``BatchedGraphEnv``, a row for each instance.

They stay on the env's device. A fault is put into words by the readers of a ``GraphEnv``'s values.
"""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import cast

import torch
from tensordict import TensorDict
from torch import Tensor

from graphrl.agents.core import AgentGroup
from graphrl.batching.graphs import Graphs
from graphrl.envs.base import noting_env
from graphrl.envs.batched.mega_graph import per_instance
from graphrl.envs.declaration import Declaration
from graphrl.envs.observed import Entry, Observed, single_agent_rows
from graphrl.envs.protocol import Observation, read_end, read_mask, read_reward
from graphrl.ragged.tensor import Ragged, store_and_index
from graphrl.specs.fields import Key


def read_rewards(reward: object, count: int, device: torch.device) -> Tensor:
    expected = ": a reward must be one finite number"
    rewards = _for_each(0 if reward is None else reward, "reward", expected, count)
    converted = rewards.to(torch.float32, copy=True).to(device)
    if not math.isfinite(converted.sum()):
        for number, value in enumerate(rewards.tolist()):
            with noting_env(number, "on a step"):
                read_reward(value)
    return converted


def read_ends(ends: object, name: str, count: int, device: torch.device) -> Tensor:
    flags = _for_each(ends, name, " must be a bool", count)
    if flags.dtype != torch.bool and (flags != flags.bool()).any():
        for number, value in enumerate(flags.tolist()):
            with noting_env(number, "on a step"):
                read_end(value, name)
    return flags.to(torch.bool, copy=True).to(device)


def _for_each(value: object, name: str, expected: str, count: int) -> Tensor:
    """One of an ``Outcome``'s values as ``[count]``. A single number stands for all."""
    try:
        tensor = torch.as_tensor(value).detach()
    except (TypeError, ValueError, RuntimeError):
        raise ValueError(f"Outcome.{name}{expected}, got {value!r:.100}.") from None
    if tensor.shape not in ((), (count,), (count, 1)):
        raise ValueError(f"Outcome.{name} must have shape [{count}], got {list(tensor.shape)}.")
    return tensor.reshape(-1).expand(count)


def read_entries(
    declared: Declaration, seen: Observation, terminated: Tensor, truncated: Tensor
) -> dict[Key, Entry]:
    """All the leaves of a step beside the graph."""
    count, device = len(terminated), terminated.device
    flags = {"done": terminated | truncated, "terminated": terminated, "truncated": truncated}
    entries: dict[Key, Entry] = {(name,): flag.unsqueeze(-1) for name, flag in flags.items()}
    entries |= _extras(declared, seen.extras or {}, count, device)
    for path, mask in _masks(declared, seen.action_mask, count, device).items():
        entries["action_mask", *path] = mask
    return entries


def _extras(
    declared: Declaration, extras: Mapping[str, object], count: int, device: torch.device
) -> dict[Key, Entry]:
    declared.require_extras(extras)
    entries: dict[Key, Entry] = {}
    for name, row_format in declared.extras.items():
        value, label = extras[name], f"Extra {name!r}"
        if row_format is not None:
            entries[name,] = per_instance(value, row_format, label, count, device, declared.checks)
        elif isinstance(value, list | tuple) and len(value) == count:
            entries[name,] = list(value)
        else:
            raise ValueError(f"{label}: expected a list with the text of each instance.")
    return entries


def _masks(
    declared: Declaration, action_mask: object, count: int, device: torch.device
) -> dict[Key, Tensor]:
    (group,) = declared.env_schema.groups
    shapes = {part.path: (count, *part.mask_shape) for part in group.parts if part.masked}
    masks = {
        path: torch.ones(shape, dtype=torch.bool, device=device) for path, shape in shapes.items()
    }
    for path, mask in declared.masks_by_path(group, action_mask).items():
        shape = shapes.get(path)
        if not (isinstance(mask, Tensor) and mask.dtype == torch.bool and mask.shape == shape):
            mask = torch.from_numpy(read_mask(mask, path, shape, "The agent"))
        masks[path].copy_(mask)
    return masks


def with_agent(
    group: AgentGroup,
    graphs: Graphs,
    fields: dict[Key, Tensor],
    entries: dict[Key, Entry],
    previous: Observed | None,
) -> Observed:
    tensors = cast(dict[Key, Tensor], entries)  # only an extra can be anything else
    masks = {key[1:]: mask for key, mask in tensors.items() if key[0] == "action_mask"}
    agents = single_agent_rows(graphs, group, masks, tensors["done",], previous)
    return Observed(graphs, fields, entries, {None: agents})


def keep_others(old: Observed, new: Observed, kept: Tensor) -> Observed:
    """After a partial reset, the ``kept`` instances show what they did before, noise included."""
    group, graphs, fields = new.agents[None].group, new.graphs, new.fields
    rows = kept.nonzero()[:, 0]
    changed = [key for key, column in fields.items() if differ(old.fields[key], column, rows)]
    if changed:
        _require_same_choices(group, old.graphs, graphs, changed, rows)
        fields = fields | {key: _where(kept, old.fields[key], fields[key]) for key in changed}
        steps = TensorDict({"graph": TensorDict(fields, graphs.batch_size)}, graphs.batch_size)
        graphs = Graphs.from_steps(steps, graphs.schema, ("graph",), check=False)
    entries: dict[Key, Entry] = {}
    for key, value in new.entries.items():
        if isinstance(value, list):
            pairs = zip(kept.tolist(), old.entries[key], value, strict=True)
            entries[key] = [before if keep else now for keep, before, now in pairs]
        else:
            entries[key] = _where(kept, cast(Tensor, old.entries[key]), cast(Tensor, value))
    return with_agent(group, graphs, fields, entries, old)


def _require_same_choices(
    group: AgentGroup, old: Graphs, new: Graphs, changed: list[Key], rows: Tensor
) -> None:
    """``act`` gets rows of the new mega-graph, so they must be those that the policy sees."""
    for part in group.parts:
        if part.row_type is None:
            continue
        links = None if part.dependence is None else part.dependence.edge_type
        edges = new.schema.edge_index.get(links or part.row_type)
        before, now = old.segments[part.row_type], new.segments[part.row_type]
        if differ(before.lengths, now.lengths, rows) or (edges and edges.key in changed):
            raise ValueError(
                f"After a partial reset, observe() gave the other instances other rows for "
                f"{part.label!r} to choose from. Draw them in new_episodes() or in act()."
            )


def differ(old: Tensor, new: Tensor, rows: Tensor) -> bool:
    """Whether two leaves of a batch of steps differ in those ``rows``."""
    if isinstance(old, Ragged) and isinstance(new, Ragged):
        (old_store, old_index), (new_store, new_index) = map(store_and_index, (old, new))
        return not old_store.equals_at(old_index[rows], new_store, new_index[rows])
    return not torch.equal(old[rows], new[rows])


def _where(kept: Tensor, old: Tensor, new: Tensor) -> Tensor:
    return torch.where(kept.view(-1, *[1] * (old.ndim - 1)), old, new)
