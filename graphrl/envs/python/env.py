"""The base class of envs written in plain Python."""

from __future__ import annotations

import abc
import copy
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import torch

from graphrl.envs.declaration import Declaration
from graphrl.envs.observed import Observed
from graphrl.envs.protocol import Agents, Observation, Outcome
from graphrl.envs.python.episode import EpisodeReader, StepResult
from graphrl.envs.python.gather import gather, gather_rewards, scatter_actions
from graphrl.envs.stepper import Actions, DeclaredEnv, Rewards
from graphrl.settings import parameters_of
from graphrl.specs.graph import BaseGraphSpec
from graphrl.specs.leaves import AgentId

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
        action: object = None,
        agents: Agents | Mapping[str, Agents] | None = None,
        extras: Mapping[str, object] | None = None,
        max_steps: int | None = None,
    ) -> None:
        super().__init__(Declaration(spec, action, agents, extras, max_steps), None)
        self._episode_reader = EpisodeReader(self._declared, self._declared.nested)
        self._takes_instances = "instance" in parameters_of(self.new_episode)

    def __setattr__(self, name: str, value: object) -> None:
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
        return name_of(int(id), [self])

    def _restart_and_observe(self, which: np.ndarray) -> Observed:
        self._start_own_episode()
        return gather([self._episode_reader], self.batch_size)

    def _act_and_observe(
        self, observed: Observed, actions: Actions, stepping: np.ndarray
    ) -> tuple[Observed, Rewards]:
        reader, batch_size = self._episode_reader, self.batch_size
        (action,) = scatter_actions([reader], observed, actions)
        result = self._play_own_step(action, int(self._steps_in_episodes[0]))
        rewards = gather_rewards(reader, [result], batch_size)
        return gather([reader], batch_size, observed), rewards

    # A vector env calls these two for each of its envs, and gathers them all at once.

    def _start_own_episode(self) -> None:
        if (feed := self._instance_feed) is None:
            self.new_episode()
        else:
            feed.actions = []
            # A copy, as an env in plain Python often keeps its state in the instance.
            self.new_episode(instance=copy.deepcopy(feed.pick(0)))  # type: ignore[call-arg]
        self._episode_reader.read_start(self.observe())

    def _play_own_step(self, action: object, step: int) -> StepResult:
        """``step`` counts the earlier steps of the episode."""
        reader, feed = self._episode_reader, self._instance_feed
        if feed is not None and feed.keeps_actions:
            feed.actions.append(copy.deepcopy(action))
        result = reader.read_outcome(self.act(action), step + 1 == self._declared.max_steps)
        reader.read_observation(self.observe(), result)
        return result

    def _actions_taken(self, index: int) -> list[object]:
        return [] if self._instance_feed is None else list(self._instance_feed.actions)


def name_of(number: int, envs: Iterable[GraphEnv]) -> AgentId:
    if number >= 0:
        return number
    for env in envs:
        for slots in env._episode_reader.slots.values():
            if number in slots.names:
                return slots.names[number]
    raise KeyError(f"No agent of this env has had the id {number}; -1 marks an empty slot.")
