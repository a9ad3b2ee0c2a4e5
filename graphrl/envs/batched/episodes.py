"""Runs a ``BatchedGraphEnv``'s ``observe`` and ``act``, with the checks of a ``GraphEnv``."""

from __future__ import annotations

import warnings
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, NoReturn

import numpy as np
import torch
from tensordict import TensorDict
from torch import Tensor

from graphrl.agents.rows import AgentRows, first_true
from graphrl.batching.packer import Packer
from graphrl.envs.base import element_array, noting_env
from graphrl.envs.batched.mega_graph import MegaGraph, per_instance
from graphrl.envs.declaration import Declaration
from graphrl.envs.protocol import (
    Observation,
    require_observation,
    require_outcome,
    require_single_agent,
)
from graphrl.envs.python.slots import as_reward
from graphrl.envs.rules import Rules, no_option_error, read_mask
from graphrl.ragged.tensor import Ragged, store_and_index
from graphrl.specs.fields import Key, as_array
from graphrl.specs.validation import check_graph

if TYPE_CHECKING:
    from graphrl.envs.batched.env import BatchedGraphEnv
    from graphrl.envs.instances import GivenInstances


class BatchedEpisodes:
    """The episodes under way.

    Attributes:
        home: the device that the env was made for, or None.
        graph: the latest graphs; None before the first reset.
        entries: the latest flags, extras and masks, with a row per instance.
    """

    def __init__(self, declared: Declaration, count: int, home: torch.device | None) -> None:
        self.declared, self.count, self.home = declared, count, home
        self.graph: MegaGraph | None = None
        self.entries: dict[Key, Any] = {}
        self._steps = torch.zeros(count, dtype=torch.int64, device=home)
        self.device = self._steps.device
        (self._group,) = declared.env_schema.groups
        self._packer = Packer(declared.env_schema.graph)
        self.given: GivenInstances | None = None

    def begin(self, env: BatchedGraphEnv, which: Tensor) -> None:
        if self.given is None:
            env.new_episodes(which)
        else:
            self.given.new_episodes(env, which)

    def restart(self, env: BatchedGraphEnv, which: Tensor) -> None:
        """Observe the new episodes of ``which``, and keep what the other instances showed."""
        self._steps = self._steps * ~which
        if self.graph is None or which.all():
            never = torch.zeros_like(which)
            self.graph, self.entries = self._observe(env, never, never)
        else:
            ends = [self.entries[name,][:, 0] & ~which for name in ("terminated", "truncated")]
            self.graph, self.entries = self._observe_restarted(env, self.graph, ~which, ends)
        self._require_options(self.graph)

    def _observe_restarted(
        self, env: BatchedGraphEnv, old: MegaGraph, kept: Tensor, ends: list[Tensor]
    ) -> tuple[MegaGraph, dict[Key, Any]]:
        new, entries = self._observe(env, *ends)
        rows = kept.nonzero()[:, 0]
        if _changed_fields(old, new, rows):  # by noise, or because observe() draws the state?
            state = _state_of(vars(env))
            new, entries = self._observe(env, *ends)
            if state != _state_of(vars(env)):
                warnings.warn(
                    f"{type(env).__name__}.observe() changes the env's state, so a partial reset "
                    "also changes the other instances, and their steps no longer follow from each "
                    "other. Draw the state in new_episodes() or in act().",
                    stacklevel=2,
                )
                return new, entries
            self._restore(old, new, kept)
        return new, {key: _where(kept, self.entries[key], own) for key, own in entries.items()}

    def _restore(self, old: MegaGraph, new: MegaGraph, kept: Tensor) -> None:
        """Put back the graphs that the ``kept`` instances showed before."""
        rows = kept.nonzero()[:, 0]
        changed = _changed_fields(old, new, rows)
        for part in self._group.parts:
            if part.row_type is None:
                continue
            links = None if part.dependence is None else part.dependence.edge_type
            edges = self.declared.env_schema.graph.edge_index.get(links or part.row_type)
            before, now = old.segments[part.row_type], new.segments[part.row_type]
            rewired = edges is not None and edges.key in changed
            if differ(before.lengths, now.lengths, rows) or rewired:
                raise ValueError(
                    f"After a partial reset, observe() gave the other instances other rows for "
                    f"{part.label!r} to choose from. Draw them in new_episodes() or in act()."
                )
        for key in changed:
            new.replace(key, _where(kept, old.fields[key], new.fields[key]))

    def step(self, env: BatchedGraphEnv, actions: Mapping[Key, Tensor]) -> Tensor:
        """Take the action leaves by key, and return the rewards."""
        assert self.graph is not None
        values = [actions["action", *part.path].to(self.device) for part in self._group.parts]
        decoded = self._decode(self.graph, values)
        if self.given is not None and self.given.keeps_actions:
            self.given.actions.append({key: leaf.clone() for key, leaf in actions.items()})
            del self.given.actions[: -int(self._steps.max()) - 1]  # of episodes that are over
        outcome = env.act(self.declared.as_declared(self._group, decoded))
        require_outcome(outcome)
        self._steps = self._steps + 1
        reward = self._rewards(outcome.reward)
        terminated = self._ends(outcome.terminated, "terminated")
        truncated = self._ends(outcome.truncated, "truncated")
        if self.declared.max_steps is not None:
            at_limit = self._steps >= self.declared.max_steps
            truncated = truncated | (at_limit & ~terminated)
        self.graph, self.entries = self._observe(env, terminated, truncated)
        self._require_options(self.graph)
        return reward

    def _per_env(self, value: Any, name: str, expected: str) -> Tensor:
        try:
            tensor = torch.as_tensor(value).detach()
        except (TypeError, ValueError, RuntimeError):
            raise ValueError(f"Outcome.{name}{expected}, got {value!r:.100}.") from None
        if tensor.shape not in ((), (self.count,), (self.count, 1)):
            raise ValueError(
                f"Outcome.{name} must have shape [{self.count}], got {list(tensor.shape)}."
            )
        return tensor.reshape(-1).expand(self.count)

    def _rewards(self, given: Any) -> Tensor:
        expected = ": a reward must be one finite number"
        rewards = self._per_env(0 if given is None else given, "reward", expected)
        converted = rewards.to(torch.float32, copy=True).to(self.device)
        if not converted.isfinite().all():
            for number, reward in enumerate(rewards.tolist()):
                with noting_env(number, "on a step"):
                    as_reward(reward, str, "Outcome.reward")
        return converted

    def _ends(self, given: Any, name: str) -> Tensor:
        flags = self._per_env(given, name, " must be a bool")
        if flags.dtype != torch.bool and (wrong := flags[flags != flags.bool()]).numel():
            raise ValueError(f"Outcome.{name} must be a bool, got {wrong[0].item()}.")
        return flags.to(torch.bool, copy=True).to(self.device)

    def _observe(
        self, env: BatchedGraphEnv, terminated: Tensor, truncated: Tensor
    ) -> tuple[MegaGraph, dict[Key, Any]]:
        seen = env.observe()
        require_observation(seen)
        require_single_agent(seen)
        graph = MegaGraph(self._packer, seen.graph, self.count, self.device, self.declared.checks)
        flags = {"done": terminated | truncated, "terminated": terminated, "truncated": truncated}
        entries: dict[Key, Any] = {(name,): flag.unsqueeze(-1) for name, flag in flags.items()}
        return graph, entries | self._extras(seen.extras or {}) | self._masks(seen)

    def _extras(self, given: Mapping[str, Any]) -> dict[Key, Any]:
        self.declared.require_extras(given)
        entries: dict[Key, Any] = {}
        for name, values in self.declared.extras.items():
            label = f"Extra {name!r}"
            if values is not None:
                entries[name,] = per_instance(
                    given[name], values, label, self.count, self.device, self.declared.checks
                )
            elif isinstance(given[name], list | tuple) and len(given[name]) == self.count:
                entries[name,] = list(given[name])
            else:
                raise ValueError(f"{label}: expected a list with the text of each instance.")
        return entries

    def _masks(self, seen: Observation) -> dict[Key, Tensor]:
        shapes = {
            part.path: (self.count, *part.mask_shape) for part in self._group.parts if part.masked
        }
        masks = {
            p: torch.ones(own, dtype=torch.bool, device=self.device) for p, own in shapes.items()
        }
        for path, mask in self.declared.masks_by_path(self._group, seen.action_mask).items():
            is_ready = isinstance(mask, Tensor) and mask.dtype == torch.bool
            if not (is_ready and mask.shape == shapes.get(path)):
                mask = torch.from_numpy(read_mask(mask, path, shapes.get(path), "The agent"))
            masks[path].copy_(mask)
        return {("action_mask", *path): mask for path, mask in masks.items()}

    def _require_options(self, graph: MegaGraph) -> None:
        masks = {key: mask for key, mask in self.entries.items() if key[0] == "action_mask"}
        self._agents = AgentRows.from_steps(TensorDict(masks), graph, self._group)  # type: ignore[arg-type]
        if not self.declared.checks:
            return
        for part in self._group.parts:
            if part.dependence is not None:  # the options of the earlier part leave it one
                continue
            stuck = ~(part.has_option(self._agents) | self.entries["done",][:, 0])
            if stuck.any():
                with noting_env(first_true(stuck), "in its observation"):
                    raise no_option_error("The agent", part)

    def _decode(self, graph: MegaGraph, values: list[Tensor]) -> dict[Key, Tensor]:
        """Check the value of each part, and refer it to the rows of the observed mega-graph."""
        agents, decoded = self._agents, {}
        for part, value in zip(self._group.parts, values, strict=True):
            try:
                flat = part.take(agents, value)
                legal = part.is_legal(agents, flat) if self.declared.checks else None
            except (ValueError, RuntimeError):  # a shape that does not fit
                self._blame(graph, values, *range(self.count))
            if legal is not None and part.dependence is not None:
                legal = legal | part.is_skipped(agents)
            if legal is not None and not legal.all():
                self._blame(graph, values, first_true(~legal))
            on_edges = isinstance(part.row_type, tuple)
            order = graph.edge_order.get(part.row_type) if on_edges else None
            decoded[part.path] = part.for_mega_graph(agents, flat, order)
            agents = part.seen_by_later(agents, flat)
        return decoded

    def _blame(self, graph: MegaGraph, values: list[Tensor], *suspects: int) -> NoReturn:
        """Raise what a ``GraphEnv`` would for the first illegal action among ``suspects``."""
        schema, parts = self.declared.env_schema.graph, self._group.parts
        for number in suspects:
            arrays = graph.arrays(number)
            action = [element_array(value[number]) for value in values]
            rules = Rules(self._group, arrays, check_graph(schema, arrays))
            masked = [part.path for part in parts if part.masked]
            rules.set_masks({path: self.entries["action_mask", *path][number] for path in masked})
            try:
                rules.decode(action)
            except ValueError as error:
                shown = ", ".join(map(str, action))
                raise ValueError(f"Env {number} got {shown}. {error}") from None
        raise RuntimeError("The batch of actions failed a check that each of them passes.")


def _changed_fields(old: MegaGraph, new: MegaGraph, rows: Tensor) -> list[Key]:
    return [key for key, own in new.fields.items() if differ(old.fields[key], own, rows)]


def differ(old: Tensor, new: Tensor, rows: Tensor) -> bool:
    if isinstance(old, Ragged) and isinstance(new, Ragged):
        (old_store, old_index), (new_store, new_index) = map(store_and_index, (old, new))
        return not old_store.equals_at(old_index[rows], new_store, new_index[rows])
    return not torch.equal(old[rows], new[rows])


def _where(kept: Tensor, old: Any, new: Any) -> Any:
    if isinstance(old, list):
        return [a if keep else b for keep, a, b in zip(kept.tolist(), old, new, strict=True)]
    return torch.where(kept.view(-1, *[1] * (old.ndim - 1)), old, new)


def _state_of(value: object) -> object:
    """A copy of the arrays and floats in ``value``, however lists and dicts nest them."""
    if isinstance(value, Tensor) and not isinstance(value, Ragged):
        value = as_array(value)
    if isinstance(value, np.ndarray):
        return value.tobytes()
    if isinstance(value, dict | list | tuple):
        return list(map(_state_of, value.values() if isinstance(value, dict) else value))
    return value if isinstance(value, float) else None
