"""The base class of envs written in plain Python."""

from __future__ import annotations

import abc
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import torch
from tensordict import TensorDict, TensorDictBase

from graphrl.envs.base import DeclaredEnv, element_array
from graphrl.envs.declaration import Declaration
from graphrl.envs.protocol import Agents, Observation, Outcome
from graphrl.envs.python.episode import Episode, Frame
from graphrl.specs.fields import Key
from graphrl.specs.graph import BaseGraphSpec
from graphrl.specs.ids import AgentId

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
        action: Any = None,
        agents: Agents | Mapping[str, Agents] | None = None,
        extras: Mapping[str, Any] | None = None,
        max_steps: int | None = None,
    ) -> None:
        super().__init__(Declaration(spec, action, agents, extras, max_steps), None)
        self._episode = Episode(self._declared)

    def __setattr__(self, name: str, value: Any) -> None:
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
        return name_of(int(id), [self._episode])

    def _reset(self, tensordict: TensorDictBase | None, **kwargs: Any) -> TensorDict:
        return self._emit(self._episode.reset(self), {})

    def _step(self, tensordict: TensorDictBase) -> TensorDict:
        actions = {key: element_array(own) for key, own in self._read_actions(tensordict).items()}
        return self._emit(*self._episode.step(self, actions))

    def _current(self) -> TensorDict:
        if self._episode.frame is None:
            raise RuntimeError("Call reset() first: legal actions depend on the graph.")
        return self._emit(self._episode.frame, {})

    def _emit(self, frame: Frame, rewards: dict[Key, np.ndarray]) -> TensorDict:
        texts = {(name,) for name, values in self._declared.extras.items() if values is None}
        graph = {key: torch.from_numpy(value.copy()) for key, value in frame.graph.items()}
        entries = {
            key: value if key in texts else torch.from_numpy(value.copy())
            for key, value in (frame.entries | rewards).items()
        }
        return self._assemble(graph, entries)


def name_of(number: int, episodes: Iterable[Episode]) -> AgentId:
    if number >= 0:
        return number
    for episode in episodes:
        for slots in episode.slots.values():
            if number in slots.names:
                return slots.names[number]
    raise KeyError(f"No agent of this env has had the id {number}; -1 marks an empty slot.")
