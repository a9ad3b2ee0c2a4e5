"""What all our envs share on the TorchRL side, and legal random actions."""

from __future__ import annotations

import abc
import inspect
from collections.abc import Sequence
from typing import ClassVar

import numpy as np
import torch
from tensordict import TensorDict, TensorDictBase
from tensordict.nn import TensorDictModuleBase
from torchrl.envs import EnvBase, TransformedEnv

from graphrl.agents.core import AgentRows, choose_parts
from graphrl.agents.listing import all_actions
from graphrl.agents.schema import AGENT_RETURN, EnvLike, EnvSchema
from graphrl.envs.declaration import FLAGS
from graphrl.envs.seeding import OwnGenerators, seed_host
from graphrl.specs.fields import as_array


class RandomPolicy(TensorDictModuleBase):
    """Writes a uniformly random legal action for every agent of ``env``.

    Unlike TorchRL's, it reads the graph and the masks.

    Examples:
        >>> from graphrl.tasks import VertexCover
        >>> env = VertexCover(num_envs=4)
        >>> env.rollout(3, gr.RandomPolicy(env))["action"].shape
        torch.Size([4, 3])
    """

    def __init__(self, env: EnvLike) -> None:
        super().__init__()
        self._env_schema = env_schema = EnvSchema.of(env)
        self.in_keys = list(
            dict.fromkeys(k for g in env_schema.groups for k in env_schema.in_keys(g))
        )
        self.out_keys = [g.key("action", *p.path) for g in env_schema.groups for p in g.parts]

    def forward(self, tensordict: TensorDictBase) -> TensorDictBase:
        env_schema = self._env_schema
        graphs = env_schema.read_graphs(tensordict)
        for group in env_schema.groups:
            agents = AgentRows.from_steps(tensordict, graphs, group)
            for part, drawn in choose_parts(agents, lambda part, agents: part.draw(agents)).items():
                tensordict.set(group.key("action", *part.path), part.place(agents, drawn))
        return tensordict


class SchemaEnv(EnvBase):
    """An env that knows its layout, and so draws legal actions and keeps its slots' flags right."""

    independent_instances: ClassVar[bool] = True
    """Whether its own seed decides an episode, wherever it sits in a batch of whatever size."""

    def __init__(
        self, env_schema: EnvSchema, num_envs: int | None, device: torch.device | str | None = None
    ) -> None:
        if num_envs is not None and (not isinstance(num_envs, int) or num_envs < 1):
            raise ValueError(f"num_envs must be a positive int, got {num_envs!r}.")
        super().__init__(batch_size=() if num_envs is None else (num_envs,), device=device)
        self._schema_of_env, self._random_policy = env_schema, RandomPolicy(env_schema)
        self._key_of_graph = env_schema.key
        self._names_of_groups = [group.name for group in env_schema.slot_groups]
        self._all_envs = np.ones(self.batch_size.numel(), bool)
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

    def all_actions(self, tensordict: TensorDictBase | None = None) -> TensorDictBase:
        """Each legal action in one step, by default the latest, along a new axis.

        For agents in groups, these are their joint actions. A final state has none.
        """
        step = self._current() if tensordict is None else tensordict
        return all_actions(self._schema_of_env, step)

    def _seed_episode(self, number: int, env: EnvBase) -> None:
        """Call this right before instance ``number`` is reset, as it may use a global generator."""
        if number in self._episode_seeds:
            seed = self._episode_seeds.pop(number)
            seed_host(seed)
            env.set_seed(seed)

    def _chosen(self, tensordict: TensorDictBase | None, key: str) -> np.ndarray:
        """A flag for each env: whether a partial ``"_reset"`` or ``"_step"`` is for it."""
        if tensordict is None or not self.batch_size or key not in tensordict.keys():
            return self._all_envs
        return as_array(tensordict.get(key)).reshape(-1)

    def _post_step_mdp_hooks(
        self, step: TensorDictBase, following: TensorDictBase
    ) -> tuple[TensorDictBase, TensorDictBase]:
        # step_mdp copies a trajectory's done flags to the next root, where a newcomer may sit.
        return step, self._without_ends(following)

    def _without_ends(self, state: TensorDictBase) -> TensorDictBase:
        for name in self._names_of_groups:
            group = state.get(name)
            if (done := group.get("done", None)) is not None and done.is_cpu and not done.any():
                continue
            if done is not None and (so_far := group.get(AGENT_RETURN, None)) is not None:
                group.set(AGENT_RETURN, so_far.masked_fill(done, 0))
            for flag in FLAGS:
                if (ends := group.get(flag, None)) is not None:
                    group.set(flag, torch.zeros_like(ends))
        return state

    def _require_sums_cleared(self, state: TensorDictBase) -> None:
        """``step_mdp`` alone, as in a ``SerialEnv`` or a loop by hand, skips the hook above."""
        for name in self._names_of_groups:
            so_far, done = (state.get((name, key), None) for key in (AGENT_RETURN, "done"))
            if so_far is not None and done is not None and so_far[done].any():
                raise ValueError(
                    f"RewardSum would hand a return on to the next agent in a slot of {name!r}. "
                    "Use gr.AgentRewardSum, or step by the env's step_and_maybe_reset."
                )

    def maybe_reset(self, tensordict: TensorDictBase) -> TensorDictBase:
        done = tensordict.get("done", None)
        if done is None or not any(done.flatten().tolist()):  # quicker than torch's any
            return tensordict
        if not self.batch_size:
            return super().maybe_reset(tensordict)
        # A partial reset reports every env, so TorchRL's row-by-row merge would be wasted.
        fresh = self._reset(TensorDict({"_reset": done}, self.batch_size))
        return tensordict.copy().update(self._without_ends(fresh))


def seed_next_episodes(env: SchemaEnv, seeds: Sequence[int], only_start: bool = False) -> None:
    """Give the next episode of each of a batched env's instances a seed of its own.

    With ``only_start``, its later draws from global generators are not kept apart, which is much
    faster.
    """
    env._episode_seeds = dict(enumerate(seeds))
    env._generators = {} if only_start else {n: OwnGenerators() for n in range(len(seeds))}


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
