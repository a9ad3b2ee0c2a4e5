"""The one stepper of ``GraphEnv``, ``BatchedGraphEnv`` and a vector of ``GraphEnv`` instances.

A step reads the actions of all envs, checks them, lets the subclass call the author's ``act`` and
``observe``, checks what they showed, and builds one TensorDict.
"""

from __future__ import annotations

import abc
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from tensordict import TensorDict, TensorDictBase
from torch import Tensor
from torchrl.data import Composite

from graphrl.envs.base import SchemaEnv, note_env
from graphrl.envs.declaration import Declaration
from graphrl.envs.hooks import Instance
from graphrl.envs.observed import Action, Observed
from graphrl.specs.fields import Key
from graphrl.specs.graph import packed_spec
from graphrl.specs.validation import GraphError

Actions = Mapping[str | None, Action]
"""The legal action of each group, by its name."""
Rewards = dict[Key, Tensor]

_PLAIN = frozenset([bool, int, float, list, set, dict, tuple, np.ndarray, Tensor, Observed])


@dataclass
class InstanceFeed:
    """What an env takes its episodes from while a caller gives it instances.

    Attributes:
        pick: gives the instance of a new episode, from its place in the env's batch.
        keeps_actions: whether to fill ``actions``.
        actions: one item for each step so far, from which the env's ``_actions_taken`` answers.
    """

    pick: Callable[[int], Instance]
    keeps_actions: bool
    actions: list[Any] = field(default_factory=list)


class DeclaredEnv(SchemaEnv):
    """An ``EnvBase`` whose specs come from a declaration. With a batch size, it emits packed.

    Its private names are long, so that they do not clash with those of an author's env.
    """

    def __init__(
        self, declared: Declaration, num_envs: int | None, device: torch.device | str | None = None
    ) -> None:
        super().__init__(declared.env_schema, num_envs, device)
        self._declared, batch_size = declared, self.batch_size
        observed = declared.observed.clone()
        if batch_size:
            observed["graph"] = packed_spec(observed["graph"])

        def batched(spec: Composite) -> Composite:
            return spec.expand(batch_size).to(device) if batch_size else spec.clone()

        self.full_observation_spec = batched(observed)
        self.full_action_spec = batched(declared.actions)
        self.full_reward_spec = batched(declared.rewards)
        self.full_done_spec = batched(declared.flags)
        self.rng = np.random.default_rng()
        self._last_observed: Observed | None = None
        self._steps_in_episodes = np.zeros(batch_size.numel(), np.int64)
        self._instance_feed: InstanceFeed | None = None

    def __setattr__(self, name: str, value: object) -> None:
        if type(value) in _PLAIN and name in self.__dict__:  # nn.Module's way is ten times as slow
            object.__setattr__(self, name, value)
        else:
            super().__setattr__(name, value)

    @abc.abstractmethod
    def _restart_and_observe(self, which: np.ndarray) -> Observed:
        """Start new episodes in the envs whose flag is true. The others show what they did."""

    @abc.abstractmethod
    def _act_and_observe(
        self, observed: Observed, actions: Actions, stepping: np.ndarray
    ) -> tuple[Observed, Rewards]:
        """Step the envs whose flag is true, and truncate the episodes that reach ``max_steps``."""

    def _start_from(self, pick: Callable[[int], Instance], keep_actions: bool) -> None:
        """From now on, a new episode at place ``i`` of this env starts from ``pick(i)``."""
        self._instance_feed = InstanceFeed(pick, keep_actions)

    def _set_seed(self, seed: int | None) -> None:
        self.rng = np.random.default_rng(seed)

    def _reset(self, tensordict: TensorDictBase | None, **kwargs: object) -> TensorDict:
        which = self._chosen(None if self._last_observed is None else tensordict, "_reset")
        try:
            self._accept_observed(self._restart_and_observe(which))
        except GraphError as error:
            self._note_env_of(error, on_reset=True)
            raise
        self._steps_in_episodes[which] = 0
        return self._current()

    def _step(self, tensordict: TensorDictBase) -> TensorDict:
        return self._step_flagged(tensordict, self._chosen(tensordict, "_step"))

    def _step_flagged(self, tensordict: TensorDictBase, stepping: np.ndarray) -> TensorDict:
        if (observed := self._last_observed) is None:
            raise RuntimeError("Call reset() before step().")
        self._fill_placeholders(tensordict)
        checks = self._declared.checks
        try:
            actions = {
                group: observed.take_action(group, tensordict, checks, stepping)
                for group in observed.agents
            }
            observed, rewards = self._act_and_observe(observed, actions, stepping)
            self._accept_observed(observed)
        except GraphError as error:
            self._note_env_of(error, on_reset=False)
            raise
        self._steps_in_episodes += stepping
        return observed.as_step(self._key_of_graph, self.device, rewards)

    def _note_env_of(self, error: GraphError, on_reset: bool) -> None:
        """An error that has a note already came from an env inside the author's code."""
        if self.batch_size and not hasattr(error, "__notes__"):
            when = "on reset" if on_reset else f"at step {self._steps_in_episodes[error.graph]}"
            note_env(error, error.graph, when)

    def _step_proc_data(self, stepped: TensorDictBase) -> TensorDictBase:
        # TorchRL mends the shapes of rewards and flags here. Ours need none of that, and looking
        # takes a tenth of a small env's step.
        is_ours = type(self)._step is DeclaredEnv._step and not self.run_type_checks
        return stepped if is_ours else super()._step_proc_data(stepped)

    def _accept_observed(self, observed: Observed) -> None:
        if self._declared.checks:
            observed.require_options(self._last_observed)
        self._last_observed = observed

    def _current(self) -> TensorDict:
        if self._last_observed is None:
            raise RuntimeError("Call reset() first: legal actions depend on the graph.")
        return self._last_observed.as_step(self._key_of_graph, self.device, {})

    def _fill_placeholders(self, tensordict: TensorDictBase) -> None:
        """A spec's ``rand`` cannot see the graph, so it leaves a placeholder for us to draw."""
        drawn = None
        for group in self._declared.env_schema.groups:
            for part in group.parts:
                if part.row_type is None:  # a plain spec draws for itself
                    continue
                key = group.key("action", *part.path)
                value = tensordict.get(key, None)
                if value is not None and part.is_placeholder(value):
                    if drawn is None:  # once, as one part may depend on another
                        drawn = self.rand_action()
                    # In place, so that the rollout records the action that was really taken.
                    value.copy_(drawn.get(key))
