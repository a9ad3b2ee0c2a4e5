"""The base class of tasks that step all their instances with tensor operations."""

from __future__ import annotations

import abc
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any, Self

import torch
from tensordict import TensorDict, TensorDictBase
from torch import Tensor

from graphrl.envs.base import DeclaredEnv
from graphrl.envs.batched.episodes import BatchedEpisodes
from graphrl.envs.declaration import Declaration
from graphrl.envs.protocol import Observation, Outcome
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
        self._batched_episodes = BatchedEpisodes(self._declared, num_envs, self.device)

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
        """

    @abc.abstractmethod
    def act(self, action: Any) -> Outcome:
        """Apply a legal action to every instance."""

    def _apply(self, fn: Any, recurse: bool = True) -> Self:
        # Moving only the buffers would part them from the subclass's plain tensors.
        return self

    @contextmanager
    def _at_home(self) -> Iterator[None]:
        """After ``to``, the subclass still computes on the device that it was made for."""
        outer = self.device
        self.__dict__["_device"] = self._batched_episodes.home
        try:
            yield
        finally:
            self.__dict__["_device"] = outer

    def _reset(self, tensordict: TensorDictBase | None, **kwargs: Any) -> TensorDict:
        episodes = self._batched_episodes
        which = self._chosen(tensordict if episodes.graph else None, "_reset").to(episodes.device)
        with self._at_home():
            episodes.begin(self, which.clone())
            for number in list(self._episode_seeds):
                self._seed_episode(number, self)
                episodes.begin(self, torch.arange(self.num_envs, device=episodes.device) == number)
            episodes.restart(self, which)
        return self._current()

    def _step(self, tensordict: TensorDictBase) -> TensorDict:
        if self._batched_episodes.graph is None:
            raise RuntimeError("Call reset() before step().")
        paused = ~self._chosen(tensordict, "_step")
        if paused.any():
            return self._step_around(tensordict, paused)
        actions = self._read_actions(tensordict)
        with self._at_home():
            reward = self._batched_episodes.step(self, actions)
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
        episodes = self._batched_episodes
        if episodes.graph is None:
            raise RuntimeError("Call reset() first: legal actions depend on the graph.")
        graph = {key: value.clone() for key, value in episodes.graph.fields.items()}
        entries = {
            key: value.clone() if isinstance(value, Tensor) else value
            for key, value in episodes.entries.items()
        }
        return self._assemble(graph, entries)
