"""Unbatched envs as one batched env with packed output."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import torch
from tensordict import TensorDict, TensorDictBase, lazy_stack
from torchrl.data import Categorical
from torchrl.envs import EnvBase

from graphrl.agents.schema import EnvSchema
from graphrl.envs.base import SchemaEnv, base_of, close, following_state, noting_env
from graphrl.envs.observed import Observed
from graphrl.envs.python.env import GraphEnv, name_of
from graphrl.envs.python.episode import StepResult
from graphrl.envs.python.gather import gather, gather_rewards, scatter_actions
from graphrl.envs.seeding import SEED_LIMIT
from graphrl.envs.stepper import Actions, DeclaredEnv, Rewards
from graphrl.envs.transforms.pack import PackGraphs
from graphrl.specs.leaves import AgentId


def require_observed_masks(env: EnvBase, env_schema: EnvSchema) -> None:
    """Refuse an env that has put a mask on its action spec, where no policy can see it."""
    for group in env_schema.groups:
        for part in group.parts:
            spec = env.full_action_spec[group.key("action", *part.path)]
            if isinstance(spec, Categorical) and spec.mask is not None and not part.masked:
                raise ValueError(
                    f"The env masks its action spec. Policies read masks from the step, so also "
                    f"observe it, as {group.key('action_mask', *part.path)!r}."
                )


class EnvList(SchemaEnv):
    """A batched env that is made of unbatched ones."""

    envs: Sequence[EnvBase]

    def agent_name(self, id: int | torch.Tensor) -> AgentId:
        """The id that the env used for the number found under ``"id"``."""
        bases = map(base_of, self.envs)
        return name_of(int(id), (env for env in bases if isinstance(env, GraphEnv)))

    def close(self, *, raise_if_closed: bool = True) -> None:
        for env in self.envs:
            close(env)
        super().close(raise_if_closed=raise_if_closed)


class VectorEnv(DeclaredEnv, EnvList):
    """Plays ``GraphEnv`` instances in turn, and checks and packs what they show all at once."""

    envs: list[GraphEnv]

    def __init__(self, envs: Sequence[GraphEnv]) -> None:
        super().__init__(envs[0]._declared, len(envs), envs[0].device)
        self.envs = list(envs)
        self._readers = [env._episode_reader for env in envs]

    def _set_seed(self, seed: int | None) -> None:
        seeds = np.random.SeedSequence(seed).generate_state(len(self.envs))
        for env, env_seed in zip(self.envs, seeds.tolist(), strict=True):
            # An env with its own _set_seed may hand the number to a simulator.
            is_ours = type(env)._set_seed is GraphEnv._set_seed
            env.set_seed(env_seed if is_ours else env_seed % SEED_LIMIT)

    def _restart_and_observe(self, which: np.ndarray) -> Observed:
        for number in np.flatnonzero(which).tolist():
            with noting_env(number, "on reset"), self._own_generators(number):
                self._seed_episode(number, self.envs[number])
                self.envs[number]._start_own_episode()
        return gather(self._readers, self.batch_size, self._last_observed)

    def _act_and_observe(
        self, observed: Observed, actions: Actions, stepping: np.ndarray
    ) -> tuple[Observed, Rewards]:
        of_envs = scatter_actions(self._readers, observed, actions)
        steps, results = self._steps_in_episodes.tolist(), []
        for number, env in enumerate(self.envs):
            if not stepping[number]:
                results.append(StepResult())
                continue
            with noting_env(number, f"at step {steps[number]}"), self._own_generators(number):
                results.append(env._play_own_step(of_envs[number], steps[number]))
        rewards = gather_rewards(self._readers[0], results, self.batch_size)
        return gather(self._readers, self.batch_size, observed), rewards


class StackedEnv(EnvList):
    """Steps each env through its own ``step``, so that its transforms and overrides all run.

    Each env gets its own last output back, in the form in which it gave it. ``SerialEnv`` would
    skip the envs' hooks, hand out seeds above 2^31, and could not seed each episode.
    """

    def __init__(self, envs: Sequence[EnvBase]) -> None:
        first, batch_size = envs[0], (len(envs),)
        env_schema = EnvSchema.of(first)
        super().__init__(env_schema, len(envs), first.device)
        self.envs, self._env_schema = list(envs), env_schema
        self._packer = PackGraphs(env_schema.spec, env_schema.key)
        observed = self._packer.transform_observation_spec(first.full_observation_spec.clone())
        self.full_observation_spec = observed.expand(batch_size)
        self.full_action_spec = first.full_action_spec.expand(batch_size)
        self.full_reward_spec = first.full_reward_spec.expand(batch_size)
        self.full_done_spec = first.full_done_spec.expand(batch_size)
        self._no_rewards = dict(self.full_reward_spec.zero().items(True, True))
        self._shown_keys = [*self.observation_keys, *self.done_keys]
        self._states: dict[int, TensorDictBase] = {}
        self._shown: dict[int, TensorDictBase] = {}

    def _set_seed(self, seed: int | None) -> None:
        seeds = np.random.SeedSequence(seed).generate_state(len(self.envs)) % SEED_LIMIT
        for env, env_seed in zip(self.envs, seeds.tolist(), strict=True):
            env.set_seed(env_seed)

    def _reset(self, tensordict: TensorDictBase | None, **kwargs: object) -> TensorDictBase:
        for number, chosen in enumerate(self._chosen(tensordict, "_reset").tolist()):
            if chosen or number not in self._states:
                with noting_env(number, "on reset"), self._own_generators(number):
                    self._seed_episode(number, self.envs[number])
                    self._states[number] = state = self.envs[number].reset()
                    self._show(number, state)
                    require_observed_masks(self.envs[number], self._env_schema)
        return self._current()

    def _step(self, tensordict: TensorDictBase) -> TensorDictBase:
        if not self._states:
            raise RuntimeError("Call reset() before step().")
        actions = tensordict.select(*self.action_keys).unbind(0)
        rewards = {key: zeros.clone() for key, zeros in self._no_rewards.items()}
        for number, chosen in enumerate(self._chosen(tensordict, "_step").tolist()):
            if chosen:
                with noting_env(number, "on a step"), self._own_generators(number):
                    outcome = self._step_one(number, actions[number])
                for key, column in rewards.items():
                    column[number] = outcome.get(key)
        return self._current().update(rewards)

    def _step_one(self, number: int, action: TensorDictBase) -> TensorDictBase:
        env = self.envs[number]
        if env.device is not None:
            action = action.to(env.device)
        step = env.step(self._states[number].update(action))
        outcome = step.get("next")
        self._show(number, outcome)
        self._states[number] = following_state(env, step)
        return outcome

    def _show(self, number: int, output: TensorDictBase) -> None:
        self._shown[number] = output.select(*self._shown_keys)

    def _current(self) -> TensorDict:
        if not self._shown:
            raise RuntimeError("Call reset() first.")
        packed = self._packer._call(lazy_stack(list(self._shown.values())))
        return packed.clear_device_() if self.device is None else packed.to(self.device)
