"""Envs that step all their instances with tensor operations, whose values stay on the device."""

from __future__ import annotations

import abc
import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any, ClassVar, Self, cast

import numpy as np
import torch
from tensordict import TensorDict, TensorDictBase
from torch import Tensor

from graphrl.agents.core import AgentGroup
from graphrl.batching.graphs import Graphs
from graphrl.envs.declaration import FLAGS, Declaration, read_end, read_reward
from graphrl.envs.mega_graph import in_mega_graph, read_mega_graph, to_tensor
from graphrl.envs.protocol import Observation, Outcome
from graphrl.envs.stepper import Actions, DeclaredEnv, Entry, Observed, Rewards, python_values
from graphrl.ragged.tensor import Ragged, store_and_index
from graphrl.specs.fields import Key, Owner, as_array, reshaped
from graphrl.specs.graph import BaseGraphSpec
from graphrl.specs.validation import GraphError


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
        extras: other root entries, each a width, a spec or ``str``. Policies do not read them.
        max_steps: truncate episodes after this many steps.
        device: where the env's tensors are. ``env.to`` later moves only what goes in and out.

    Attributes:
        rng: a NumPy generator, seeded by ``set_seed``. Draw all randomness from it.
        independent_instances: set this class attribute to True if all chance is in
            ``new_episodes``, which draws only for the episodes that it starts. :func:`evaluate`
            then plays ``num_envs`` episodes at once, and else 16. :func:`check_env` tests it.

    Examples:
        >>> import torch
        >>> class Largest(gr.BatchedGraphEnv):
        ...     def __init__(self, num_envs=1):
        ...         spec = gr.GraphSpec(nodes={"x": 1})
        ...         super().__init__(spec, action=gr.SelectNode(), num_envs=num_envs)
        ...         self.x = torch.zeros(num_envs, 5)
        ...     def new_episodes(self, which):
        ...         self.x[which] = torch.tensor(self.rng.random((int(which.sum()), 5), "float32"))
        ...     def observe(self):
        ...         batch = torch.arange(self.num_envs).repeat_interleave(5)
        ...         return gr.Observation({"x": self.x.flatten(), "edge_index": [], "batch": batch})
        ...     def act(self, action):  # [num_envs] rows of the mega-graph
        ...         return gr.Outcome(self.x.flatten()[action], terminated=True)
        >>> Largest(num_envs=3).rollout(1)["next", "reward"].shape
        torch.Size([3, 1, 1])
    """

    independent_instances: ClassVar[bool] = False

    def __init__(
        self,
        spec: BaseGraphSpec,
        *,
        action: object,
        num_envs: int,
        extras: Mapping[str, object] | None = None,
        max_steps: int | None = None,
        device: torch.device | str | None = None,
    ) -> None:
        super().__init__(Declaration(spec, action, None, extras, max_steps), num_envs, device)
        self.num_envs = num_envs
        self._home_device = self.device
        self._tensor_device = torch.empty(0, device=device).device
        self._edge_order: dict[Owner, Tensor] = {}

    @abc.abstractmethod
    def new_episodes(self, which: Tensor) -> None:
        """Start new episodes where the ``[num_envs]`` mask is true, and leave the others.

        To take instances, as for :func:`solve`, add the parameter ``instances=None``. It gets a
        list with one for each true entry, and is passed only when the caller gave some. These are
        the caller's own objects, so do not change them.
        """

    @abc.abstractmethod
    def observe(self) -> Observation:
        """Describe all instances. The values are copied.

        It is called again after each ``new_episodes``, and the other instances then keep their
        last observation. So it may add noise, but must not draw the state that ``act`` reads.
        :func:`check_env` tests that.
        """

    @abc.abstractmethod
    def act(self, action: Any) -> Outcome:
        """Apply a legal action to every instance."""

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        # Moving only the buffers would part them from the subclass's plain tensors.
        return self

    @contextmanager
    def _at_home(self) -> Iterator[None]:
        """After ``to``, the subclass still computes on the device that it was made for."""
        outer = self.device
        self.__dict__["_device"] = self._home_device
        try:
            yield
        finally:
            self.__dict__["_device"] = outer

    def _restart_and_observe(self, which: np.ndarray) -> Observed:
        before, restarted = self._last_observed, self._flags_at_home(which)
        with self._at_home():
            self._start_own_episodes(which)
            for number in list(self._episode_seeds):
                self._seed_episode(number, self)
                self._start_own_episodes(np.arange(self.num_envs) == number)
            never = torch.zeros_like(restarted)
            observed = self._observe_all(never, never)
        if before is None or which.all():
            return observed
        return _keep_others(before, observed, ~restarted)

    def _start_own_episodes(self, which: np.ndarray) -> None:
        if (feed := self._instance_feed) is None:
            self.new_episodes(self._flags_at_home(which))
        else:
            instances = [feed.draw(place) for place in np.flatnonzero(which).tolist()]
            self.new_episodes(self._flags_at_home(which), instances=instances)  # type: ignore[call-arg]

    def _act_and_observe(
        self, observed: Observed, actions: Actions, stepping: np.ndarray
    ) -> tuple[Observed, Rewards]:
        agents, count, device = observed.agents[None], self.num_envs, self._tensor_device
        if (feed := self._instance_feed) is not None and feed.keeps_actions:
            feed.actions.append(python_values(agents, actions[None]))
            del feed.actions[: -int(self._steps_in_episodes.max()) - 1]  # of episodes that are over
        by_path = in_mega_graph(agents, actions[None], self._edge_order)
        with self._at_home():
            outcome = self.act(self._declared.as_declared(agents.group, by_path))
            self._account_of_steps.add(outcome)
            reward = 0 if outcome.reward is None else outcome.reward
            rewards = _read_each(reward, "reward", count, device)
            terminated = _read_each(outcome.terminated, "terminated", count, device)
            truncated = _read_each(outcome.truncated, "truncated", count, device)
            at_limit = self._steps_in_episodes + 1 >= (self._declared.max_steps or np.inf)
            if at_limit.any():
                truncated = truncated | (self._flags_at_home(at_limit) & ~terminated)
            return self._observe_all(terminated, truncated), {("reward",): rewards.unsqueeze(-1)}

    def _observe_all(self, terminated: Tensor, truncated: Tensor) -> Observed:
        seen, declared, before = self.observe(), self._declared, self._last_observed
        declared.require_observation(seen)
        schema, count, device = declared.env_schema.graph, self.num_envs, self._tensor_device
        graphs, self._edge_order = read_mega_graph(
            seen.graph, schema, count, device, declared.checks
        )
        fields = graphs.to_ragged(None if before is None else before.fields)
        flags = zip(FLAGS, (terminated | truncated, terminated, truncated), strict=True)
        entries: dict[Key, Entry] = {(name,): flag.unsqueeze(-1) for name, flag in flags}
        entries |= _read_extras(declared, seen.extras or {}, count, device)
        (group,) = declared.env_schema.groups
        for path, shape in group.mask_shapes.items():
            entries["action_mask", *path] = terminated.new_ones((count, *shape))
        for path, mask in declared.read_masks(group, seen.action_mask, None, (count,)).items():
            entries["action_mask", *path] = torch.as_tensor(mask).to(device, copy=True).contiguous()
        return Observed.by_single_agent(group, graphs, fields, entries, before)

    def _flags_at_home(self, flags: np.ndarray) -> Tensor:
        return torch.from_numpy(flags.copy()).to(self._tensor_device)

    def _step_flagged(self, tensordict: TensorDictBase, stepping: np.ndarray) -> TensorDict:
        """Finished instances cannot pause, so they play a spare episode that nobody sees."""
        if self._last_observed is None or stepping.all():
            return super()._step_flagged(tensordict, stepping)
        paused = ~tensordict["_step"].reshape(self.batch_size)
        if not tensordict["done"][paused].all():
            raise NotImplementedError("A BatchedGraphEnv can skip only instances that are done.")
        self._reset(TensorDict({"_reset": paused}, self.batch_size))
        actions = tensordict.select(*self.action_keys).where(~paused, self.rand_action())
        stepped = super()._step_flagged(actions, self._all_envs)
        return stepped.where(~paused, tensordict.select(*stepped.keys(), strict=False), pad=0)


def _read_each(value: object, name: str, count: int, device: torch.device) -> Tensor:
    """An ``Outcome``'s reward or flag as ``[count]``. A single value stands for all.

    What is in doubt goes to the reader of a ``GraphEnv``, so that both kinds of env say the same.
    """
    is_reward = name == "reward"
    read_one = read_reward if is_reward else partial(read_end, name=name)
    try:
        found = torch.as_tensor(value).detach()
    except (TypeError, ValueError, RuntimeError):
        expected = ": a reward must be one finite number" if is_reward else " must be a bool"
        raise ValueError(f"Outcome.{name}{expected}, got {value!r:.100}.") from None
    if found.shape not in ((), (count,), (count, 1)):
        raise ValueError(f"Outcome.{name} must have shape [{count}], got {list(found.shape)}.")
    found = found.reshape(-1).expand(count)
    converted = found.to(torch.float32 if is_reward else torch.bool, copy=True)
    if is_reward:
        is_sound = math.isfinite(converted.sum())
    else:
        is_sound = found.dtype == torch.bool or bool((found == converted).all())
    if not is_sound:
        for number, each in enumerate(found.tolist()):
            try:
                read_one(each)
            except ValueError as error:
                raise GraphError(str(error), number) from None
    return converted.to(device)


def _read_extras(
    declared: Declaration, extras: Mapping[str, object], count: int, device: torch.device
) -> dict[Key, Entry]:
    declared.require_extras(extras)
    entries: dict[Key, Entry] = {}
    for name, row_format in declared.extras.items():
        value, label = extras[name], f"Extra {name!r}"
        if row_format is not None:
            rows = to_tensor(value, row_format, label, device)
            entries[name,] = rows = reshaped(rows, (count, *row_format.shape), label)
            if declared.checks and (rows.is_cpu or row_format.has_fault(rows)):
                row_format.check(as_array(rows), label)
        elif isinstance(value, list | tuple) and len(value) == count:
            entries[name,] = list(value)
        else:
            raise ValueError(f"{label}: expected a list with the text of each instance.")
    return entries


def _keep_others(old: Observed, new: Observed, kept: Tensor) -> Observed:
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
    return Observed.by_single_agent(group, graphs, fields, entries, old)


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
