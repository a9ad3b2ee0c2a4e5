"""The base class of tasks that step all their instances with tensor operations."""

from __future__ import annotations

import abc
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, ClassVar, Self

import numpy as np
import torch
from tensordict import TensorDict, TensorDictBase
from torch import Tensor

from graphrl.envs.batched.mega_graph import in_mega_graph, read_mega_graph
from graphrl.envs.batched.outputs import (
    keep_others,
    read_ends,
    read_entries,
    read_rewards,
    with_agent,
)
from graphrl.envs.declaration import Declaration
from graphrl.envs.observed import Observed, python_values
from graphrl.envs.protocol import (
    Observation,
    Outcome,
    require_observation,
    require_outcome,
    require_single_agent,
)
from graphrl.envs.stepper import Actions, DeclaredEnv, Rewards
from graphrl.settings import parameters_of
from graphrl.specs.fields import Owner
from graphrl.specs.graph import BaseGraphSpec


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
        self._takes_instances = "instances" in parameters_of(self.new_episodes)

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
        return keep_others(before, observed, ~restarted)

    def _start_own_episodes(self, which: np.ndarray) -> None:
        if (feed := self._instance_feed) is None:
            self.new_episodes(self._flags_at_home(which))
        else:
            instances = [feed.pick(place) for place in np.flatnonzero(which).tolist()]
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
            require_outcome(outcome)
            rewards = read_rewards(outcome.reward, count, device)
            terminated = read_ends(outcome.terminated, "terminated", count, device)
            truncated = read_ends(outcome.truncated, "truncated", count, device)
            at_limit = self._steps_in_episodes + 1 >= (self._declared.max_steps or np.inf)
            if at_limit.any():
                truncated = truncated | (self._flags_at_home(at_limit) & ~terminated)
            return self._observe_all(terminated, truncated), {("reward",): rewards.unsqueeze(-1)}

    def _observe_all(self, terminated: Tensor, truncated: Tensor) -> Observed:
        seen, declared, before = self.observe(), self._declared, self._last_observed
        require_observation(seen)
        require_single_agent(seen)
        graphs, self._edge_order = read_mega_graph(
            seen.graph,
            declared.env_schema.graph,
            self.num_envs,
            self._tensor_device,
            declared.checks,
        )
        fields = graphs.to_ragged(None if before is None else before.fields)
        entries = read_entries(declared, seen, terminated, truncated)
        return with_agent(declared.env_schema.groups[0], graphs, fields, entries, before)

    def _flags_at_home(self, flags: np.ndarray) -> Tensor:
        return torch.from_numpy(flags.copy()).to(self._tensor_device)

    def _actions_taken(self, index: int) -> list[object]:
        (group,) = self._declared.env_schema.groups
        steps = [] if self._instance_feed is None else self._instance_feed.actions
        return [
            self._declared.as_declared(group, {path: step[path][index] for path in step})
            for step in steps[-int(self._steps_in_episodes[index]) :]
        ]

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
