"""What all our envs share on the TorchRL side."""

from __future__ import annotations

import abc
import inspect
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import numpy as np
import torch
from tensordict import NonTensorData, NonTensorStack, TensorDict, TensorDictBase
from torch import Tensor
from torchrl.data import Composite
from torchrl.envs import EnvBase, TransformedEnv

from graphrl.agents.groups import SlotGroup
from graphrl.agents.schema import EnvSchema
from graphrl.envs.declaration import FLAGS, Declaration
from graphrl.envs.random_policy import RandomPolicy
from graphrl.envs.seeding import OwnGenerators, seed_host
from graphrl.ragged.tensor import Ragged
from graphrl.specs.fields import Key, as_array, as_key
from graphrl.specs.graph import packed_spec
from graphrl.specs.trees import nest

_PLAIN = frozenset([bool, int, float, list, set, dict, tuple, np.ndarray, Tensor])


class SchemaEnv(EnvBase):
    """An env that knows its layout, and so draws legal actions and keeps its slots' flags right."""

    def __init__(
        self, env_schema: EnvSchema, num_envs: int | None, device: torch.device | str | None = None
    ) -> None:
        if num_envs is not None and (not isinstance(num_envs, int) or num_envs < 1):
            raise ValueError(f"num_envs must be a positive int, got {num_envs!r}.")
        super().__init__(batch_size=() if num_envs is None else (num_envs,), device=device)
        self._random_policy = RandomPolicy(env_schema)
        self._key_of_graph = env_schema.key
        self._names_of_groups = [group.name for group in env_schema.slot_groups]
        self._episode_seeds: dict[int, int] = {}
        self._generators: dict[int, OwnGenerators] = {}

    @abc.abstractmethod
    def _current(self) -> TensorDict:
        """The latest observation."""

    def rand_action(self, tensordict: TensorDictBase | None = None) -> TensorDictBase:
        """Write a uniformly random legal action."""
        if tensordict is not None and tensordict.get(self._key_of_graph, None) is not None:
            return self._random_policy(tensordict)
        action = self._random_policy(self._current()).select(*self.action_keys)
        return action if tensordict is None else tensordict.update(action)

    def _seed_next_episodes(self, seeds: Sequence[int], only_start: bool = False) -> None:
        """Give the next episode of each instance a seed of its own.

        With ``only_start``, its later draws from global generators are not kept apart, which is
        much faster.
        """
        self._episode_seeds = dict(enumerate(seeds))
        self._generators = {} if only_start else {n: OwnGenerators() for n in range(len(seeds))}

    def _own_generators(self, number: int) -> AbstractContextManager[None]:
        """Keeps what a seeded instance draws globally apart from the others and the policy."""
        return self._generators[number].active() if self._generators else nullcontext()

    def _seed_episode(self, number: int, env: EnvBase) -> None:
        """Call this right before instance ``number`` is reset, as it may use a global generator."""
        if number in self._episode_seeds:
            seed = self._episode_seeds.pop(number)
            seed_host(seed)
            env.set_seed(seed)

    def _chosen(self, tensordict: TensorDictBase | None, key: str) -> Tensor:
        """Which envs a partial ``"_reset"`` or ``"_step"`` is for."""
        chosen = None if tensordict is None else tensordict.get(key, None)
        if chosen is None:
            return torch.ones(self.batch_size, dtype=torch.bool, device=self.device)
        return chosen.reshape(self.batch_size)

    def _post_step_mdp_hooks(
        self, step: TensorDictBase, following: TensorDictBase
    ) -> tuple[TensorDictBase, TensorDictBase]:
        # step_mdp copies a trajectory's done flags to the next root, where a newcomer may sit.
        return step, self._without_ends(following)

    def _without_ends(self, state: TensorDictBase) -> TensorDictBase:
        for name in self._names_of_groups:
            group = state.get(name)
            for flag in FLAGS:
                if flag in group.keys():
                    group.set(flag, torch.zeros_like(group.get(flag)))
        return state

    def maybe_reset(self, tensordict: TensorDictBase) -> TensorDictBase:
        if not self.batch_size:
            return super().maybe_reset(tensordict)
        if not (done := tensordict.get("done")).any():
            return tensordict
        # A partial reset reports every env, so TorchRL's row-by-row merge would be wasted.
        fresh = self._reset(TensorDict({"_reset": done}, self.batch_size))
        return tensordict.copy().update(self._without_ends(fresh))


class DeclaredEnv(SchemaEnv):
    """An ``EnvBase`` whose specs come from a declaration. With a batch size, it emits packed."""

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

    def __setattr__(self, name: str, value: Any) -> None:
        if type(value) in _PLAIN and name in self.__dict__:  # nn.Module's way is ten times as slow
            object.__setattr__(self, name, value)
        else:
            super().__setattr__(name, value)

    def _set_seed(self, seed: int | None) -> None:
        self.rng = np.random.default_rng(seed)

    def _read_actions(self, tensordict: TensorDictBase) -> dict[Key, Tensor]:
        """The leaves of the action, of the right shape and type, with placeholders filled in."""
        actions, drawn = {}, None
        for group in self._declared.env_schema.groups:
            shape = tuple(self.batch_size)
            if isinstance(group, SlotGroup):
                shape += (self._declared.agents[group.name].capacity,)
            for part in group.parts:
                key = group.key("action", *part.path)
                if (value := tensordict.get(key, None)) is None:
                    raise KeyError(f"The action {key!r} is missing.")
                if part.is_placeholder(value):
                    if drawn is None:  # once, as one part may depend on another
                        drawn = self.rand_action()
                    # In place, so that the rollout records the action that was really taken.
                    value.copy_(drawn.get(key))
                if value.is_floating_point() and not part.spec.dtype.is_floating_point:
                    raise ValueError(
                        f"The action {key!r} must have dtype {part.spec.dtype}, got {value.dtype}."
                    )
                try:
                    actions[as_key(key)] = part.conform(value, shape)
                except ValueError as error:
                    raise ValueError(f"The action {key!r} {error}") from None
        return actions

    def _assemble(self, graph: dict[Key, Tensor], entries: dict[Key, Any]) -> TensorDict:
        batch_size, device = self.batch_size, self.device
        flat = {("graph", *key): value for key, value in graph.items()} | entries
        for key in self._declared.bfloat16_keys:  # NumPy carried them as float32
            flat[key] = flat[key].to(torch.bfloat16)
        tree = nest(flat)
        for name, members in self._declared.agents.items():
            tree[name] = TensorDict(tree[name], (*batch_size, members.capacity), device)
        for name, values in self._declared.extras.items():
            if values is None:
                text = tree[name]
                wrapped = [NonTensorData(item) for item in (text if batch_size else [text])]
                tree[name] = NonTensorStack(*wrapped) if batch_size else wrapped[0]
        return TensorDict(tree, batch_size, device)


def element_array(value: Tensor) -> np.ndarray:
    """One env's value in NumPy, whether it is packed or not."""
    return as_array(value.concat() if isinstance(value, Ragged) else value)


def base_of(env: EnvBase) -> EnvBase:
    """The env under all transforms."""
    while isinstance(env, TransformedEnv):
        env = env.base_env
    return env


def following_state(env: EnvBase, step: TensorDictBase) -> TensorDictBase:
    """What the policy gets after ``step``, as in TorchRL's own rollouts."""
    following = env.step_mdp(step)
    if env._post_step_mdp_hooks is not None:
        _, following = env._post_step_mdp_hooks(step, following)
    return following


def close(env: EnvBase) -> None:
    """Close an env that may be closed already, or whose own ``close`` takes no argument."""
    if isinstance(env, TransformedEnv):
        close(env.base_env)
        env.transform.close()
    elif "raise_if_closed" in inspect.signature(env.close).parameters:
        env.close(raise_if_closed=False)
    else:
        env.close()


@contextmanager
def noting_env(number: int, when: str) -> Iterator[None]:
    """Say which of several envs an error came from."""
    try:
        yield
    except Exception as error:
        error.add_note(f"In env {number}, {when}.")
        raise
