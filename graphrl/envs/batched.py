"""The base class of tasks that step all their instances with tensor operations."""

from __future__ import annotations

import abc
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from tensordict import TensorDict, TensorDictBase
from torch import Tensor

from graphrl.data.convert import check_names, flatten_graph
from graphrl.data.graph_spec import BaseGraphSpec
from graphrl.data.layout import Part, leaves, nest
from graphrl.data.ragged import Ragged
from graphrl.data.schema import Field, Key, Values
from graphrl.data.segments import Segments
from graphrl.envs.base import DeclaredEnv
from graphrl.envs.declaration import Declaration
from graphrl.envs.protocol import Observation, Outcome
from graphrl.envs.repeats import Repeats


class BatchedGraphEnv(DeclaredEnv):
    """``num_envs`` single-agent instances, observed as one PyG-style mega-graph.

    The observed graph holds the nodes of all instances, instance by instance. Each node type
    has a ``"batch"`` vector with the instance of each node. ``edge_index`` and ``NodeIndex``
    fields point at rows of the mega-graph, and so do the selections that ``act`` gets.
    Context, extras, masks, rewards and flags have a row per instance.

    A subclass takes ``num_envs`` in its constructor, so that ``vectorize`` can size it.

    Args:
        spec: the spec of one instance's graph.
        action: the action of one instance.
        num_envs: the number of instances.
        extras: other root entries, each a width or a spec. Policies do not read them.
        max_steps: truncate episodes after this many steps.
        device: where the env's tensors are.

    Attributes:
        rng: a NumPy generator, seeded by ``set_seed``. Draw all randomness from it.
    """

    def __init__(
        self,
        spec: BaseGraphSpec,
        *,
        action: Any,
        num_envs: int,
        extras: Mapping[str, Any] | None = None,
        max_steps: int | None = None,
        device: torch.device | str | None = None,
    ) -> None:
        super().__init__(Declaration(spec, action, None, extras, max_steps), num_envs, device)
        self.num_envs = num_envs
        self.rng = np.random.default_rng()
        self._steps = torch.zeros(num_envs, dtype=torch.int64, device=device)
        self._repeats = Repeats()
        self._graph: dict[Key, Tensor] = {}
        self._entries: dict[Key, Any] = {}
        self._segments: dict[Any, Segments] = {}
        self._edge_order: dict[Any, Tensor] = {}

    @abc.abstractmethod
    def new_episodes(self, which: Tensor) -> None:
        """Start new episodes where the ``[num_envs]`` mask is true, and leave the others."""

    @abc.abstractmethod
    def observe(self) -> Observation:
        """Describe all instances. The values are copied."""

    @abc.abstractmethod
    def act(self, action: Any) -> Outcome:
        """Apply a legal action to every instance."""

    def _set_seed(self, seed: int | None) -> None:
        self.rng = np.random.default_rng(seed)

    def _reset(self, tensordict: TensorDictBase | None, **kwargs: Any) -> TensorDict:
        which = self._chosen(tensordict if self._graph else None, "_reset")
        self.new_episodes(which.clone())
        self._steps = self._steps * ~which
        never = torch.zeros_like(which)
        flags = [self._entries[name,][:, 0] & ~which for name in _ENDS] if self._graph else None
        self._observe(*(flags or (never, never)))
        return self._current()

    def _step(self, tensordict: TensorDictBase) -> TensorDict:
        if not self._graph:
            raise RuntimeError("Call reset() before step().")
        paused = ~self._chosen(tensordict, "_step")
        if paused.any():
            return self._step_around(tensordict, paused)
        device = self._steps.device
        actions = {key: value.to(device) for key, value in self._read_actions(tensordict).items()}
        parts = self._declared.layout.groups[0].parts
        outcome = self.act(
            nest({p.path: self._decode(p, actions["action", *p.path]) for p in parts})
        )
        if not isinstance(outcome, Outcome):
            raise TypeError(f"act() must return an Outcome, got {type(outcome).__name__}.")
        self._steps = self._steps + 1
        reward = self._per_env(0 if outcome.reward is None else outcome.reward, "reward").float()
        for number in (~reward.isfinite()).nonzero()[:1, 0]:
            raise ValueError(f"Outcome.reward is {reward[number]} in env {number}.")
        terminated, truncated = (self._per_env(getattr(outcome, n), n).bool() for n in _ENDS)
        if self._declared.max_steps is not None:
            truncated = truncated | (self._steps >= self._declared.max_steps) & ~terminated
        self._observe(terminated, truncated)
        return self._current().set("reward", reward.unsqueeze(-1))

    def _step_around(self, tensordict: TensorDictBase, paused: Tensor) -> TensorDict:
        """Finished instances cannot pause, so they play a spare episode that nobody sees."""
        if not tensordict["done"][paused].all():
            raise NotImplementedError("A BatchedGraphEnv can skip only instances that are done.")
        self._reset(TensorDict({"_reset": paused}, self.batch_size))
        actions = tensordict.select(*self.action_keys).where(~paused, self.rand_action())
        stepped = self._step(actions)
        return stepped.where(~paused, tensordict.select(*stepped.keys(), strict=False), pad=0)

    def _current(self) -> TensorDict:
        if not self._graph:
            raise RuntimeError("Call reset() first: legal actions depend on the graph.")
        graph, entries = (
            {key: value.clone() for key, value in source.items()}
            for source in (self._graph, self._entries)
        )
        return self._assemble(graph, entries)

    def _per_env(self, value: Any, name: str) -> Tensor:
        tensor = torch.as_tensor(value, device=self._steps.device).detach()
        if tensor.shape not in ((), (self.num_envs,), (self.num_envs, 1)):
            raise ValueError(
                f"Outcome.{name} must have shape [{self.num_envs}], got {list(tensor.shape)}."
            )
        return tensor.reshape(-1).expand(self.num_envs).clone()

    def _tensor(self, value: Any, values: Values, label: str, rows: int | None = None) -> Tensor:
        """A checked copy in the spec's dtype. ``rows`` is for an entry with a row per instance."""
        given = torch.as_tensor(value, device=self._steps.device).detach()
        if given.is_floating_point() and not values.row.dtype.is_floating_point:
            raise ValueError(f"{label}: expected dtype {values.dtype}, got {given.dtype}.")
        tensor = given.to(values.row.dtype, copy=True, memory_format=torch.contiguous_format)
        if tensor.ndim == 1 and values.shape == (1,):
            tensor = tensor.unsqueeze(-1)
        if rows is not None and tensor.shape != (rows, *values.shape):
            raise ValueError(
                f"{label}: expected shape {[rows, *values.shape]}, got {list(given.shape)}."
            )
        if rows is None and isinstance(values, Field):
            values.check_form(tuple(tensor.shape), tensor.dtype)
        values.check(tensor.cpu().numpy(), label)
        return tensor

    def _observe(self, terminated: Tensor, truncated: Tensor) -> None:
        seen = self.observe()
        if not isinstance(seen, Observation):
            raise TypeError(f"observe() must return an Observation, got {type(seen).__name__}.")
        self._split(flatten_graph(seen.graph))
        done = terminated | truncated
        flags = {"done": done, "terminated": terminated, "truncated": truncated}
        self._entries = {(name,): flag.unsqueeze(-1) for name, flag in flags.items()}
        extras, declared = seen.extras or {}, self._declared.extras
        if extras.keys() != declared.keys() or None in declared.values():
            raise ValueError(f"Observation.extras must hold tensors for {list(declared)}.")
        for name, values in declared.items():
            assert values is not None
            self._entries[name,] = self._tensor(extras[name], values, repr(name), self.num_envs)
        masks = {} if seen.action_mask is None else dict(leaves(seen.action_mask))
        for part in self._declared.layout.groups[0].parts:
            if part.masked:
                key = ("action_mask", *part.path)
                form = Values(self._declared.observed[key])
                mask = masks.pop(
                    part.path, torch.ones(self.num_envs, *form.shape, dtype=torch.bool)
                )
                self._entries[key] = self._tensor(mask, form, "action_mask", self.num_envs)
        if masks:
            raise ValueError("Observation.action_mask is only for categorical actions.")

    def _split(self, given: dict[Key, Any]) -> None:
        """Cut the mega-graph into one packed graph per instance: the inverse of batching."""
        schema, segments = self._declared.layout.schema, self._segments
        for node_type, fields in schema.nodes.items():
            batch = given.pop((*fields[0].key[:-1], "batch"), None)
            given.pop((*fields[0].key[:-1], "ptr"), None)
            if batch is None:
                raise ValueError(f"The {node_type!r} rows need 'batch': the instance of each.")
            batch = torch.as_tensor(batch, device=self._steps.device).long()
            if len(batch) and (
                (batch.diff() < 0).any() or batch[0] < 0 or batch[-1] >= self.num_envs
            ):
                raise ValueError(f"'batch' must be sorted and within 0..{self.num_envs - 1}.")
            segments[node_type] = Segments.from_owner(batch.clone(), self.num_envs)
        check_names(schema, given)
        self._graph, self._edge_order = {}, {}
        for field in schema.fields:
            if field.key not in given:
                raise ValueError(f"{field.label} is missing.")
            if field.role == "edge_index":
                value = self._local_edges(field, self._tensor(given[field.key], field, field.label))
            else:
                rows = segments[field.owner].total if field.owner else self.num_envs
                value = self._tensor(given[field.key], field, field.label, rows)
                if field.owner in self._edge_order:
                    value = value[self._edge_order[field.owner]]
            if field.target is not None:
                owner = segments[field.owner].owner if field.owner else torch.arange(self.num_envs)
                local = self._localize(
                    field, value.movedim(0, -1), field.target, owner, value != -1
                )
                value = local.movedim(-1, 0).contiguous()
            if field.owner:
                value = self._repeats.pack(field.key, value, segments[field.owner].ptr, field.dim)
            self._graph[field.key] = value

    def _local_edges(self, field: Field, edges: Tensor) -> Tensor:
        source, _, target = field.owner
        nodes = self._segments[source]
        if edges.numel() and not 0 <= edges[0].min() <= edges[0].max() < nodes.total:
            raise ValueError(f"{field.label}: expected rows of the {nodes.total} nodes.")
        owner = nodes.owner.take(edges[0])
        if (owner.diff() < 0).any():
            owner, self._edge_order[field.owner] = owner.sort(stable=True)
            edges = edges[:, self._edge_order[field.owner]]
        self._segments[field.owner] = Segments.from_owner(owner, self.num_envs)
        edges[0] -= nodes.ptr.take(owner)
        edges[1] = self._localize(field, edges[1], target, owner)
        return edges

    def _localize(
        self, field: Field, rows: Tensor, node_type: str, owner: Tensor, used: Tensor | None = None
    ) -> Tensor:
        nodes = self._segments[node_type]
        owner = owner.to(rows.device)
        local = rows - nodes.ptr.take(owner)
        outside = (local < 0) | (local >= nodes.lengths.take(owner))
        if used is not None:
            used = used.movedim(0, -1)
            local, outside = local.where(used, -1), outside & used
        if outside.any():
            raise ValueError(f"{field.label}: node {rows[outside][0]} is not in the same instance.")
        return local

    def _decode(self, part: Part, value: Tensor) -> Tensor:
        """Check a part of the action, and refer it to the rows of the observed mega-graph."""

        def refuse(illegal: Tensor, fault: str) -> None:
            for number in illegal.reshape(self.num_envs, -1).any(1).nonzero()[:1, 0]:
                raise ValueError(f"Env {number} got {value[number]} for {part.label!r}, {fault}.")

        order = self._edge_order.get(part.owner)
        if part.selects:
            rows = self._segments[part.owner]
            refuse((value < 0) | (value >= rows.lengths), "which is no row of its graph")
            chosen = value + rows.ptr[:-1]
            if part.mask_field is not None:
                refuse(~self._graph[part.mask_field.key].concat()[chosen], "which is masked")  # type: ignore[attr-defined]
            return chosen if order is None else order[chosen]
        if isinstance(value, Ragged):
            refuse(
                value.lengths() != self._segments[part.owner].lengths, "which has the wrong size"
            )
            rows_total = self._segments[part.owner].total
            flat = self._tensor(value.concat(), part.values, repr(part.label), rows_total)
            return flat if order is None else torch.empty_like(flat).index_copy_(0, order, flat)
        value = self._tensor(value, part.values, repr(part.label), self.num_envs)
        if part.masked:
            mask = self._entries["action_mask", *part.path]
            refuse(~mask.gather(-1, value.long().unsqueeze(-1)), "which is masked")
        return value


_ENDS = ("terminated", "truncated")
