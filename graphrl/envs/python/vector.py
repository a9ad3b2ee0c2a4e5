"""Many ``GraphEnv`` instances as one batched env with packed output."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from tensordict import TensorDict, TensorDictBase

from graphrl.batching.packer import Packer
from graphrl.envs.base import DeclaredEnv, noting_env
from graphrl.envs.python.env import GraphEnv
from graphrl.envs.python.episode import Frame
from graphrl.envs.seeding import SEED_LIMIT
from graphrl.envs.stacked import EnvList
from graphrl.ragged.tensor import Ragged
from graphrl.specs.fields import Key, as_array
from graphrl.specs.trees import leaves


class VectorEnv(DeclaredEnv, EnvList):
    """Steps ``GraphEnv`` instances in turn, and builds one TensorDict for them all."""

    envs: list[GraphEnv]

    def __init__(self, envs: Sequence[GraphEnv]) -> None:
        super().__init__(envs[0]._declared, len(envs), envs[0].device)
        self.envs = list(envs)
        self._packer = Packer(self._declared.env_schema.graph)

    def _set_seed(self, seed: int | None) -> None:
        seeds = np.random.SeedSequence(seed).generate_state(len(self.envs))
        for env, own in zip(self.envs, seeds.tolist(), strict=True):
            # An env with its own _set_seed may hand the number to a simulator.
            env.set_seed(own if type(env)._set_seed is GraphEnv._set_seed else own % SEED_LIMIT)

    def _reset(self, tensordict: TensorDictBase | None, **kwargs: Any) -> TensorDict:
        for number, chosen in enumerate(self._chosen(tensordict, "_reset").tolist()):
            env = self.envs[number]
            if chosen or env._episode.frame is None:
                with noting_env(number, "on reset"), self._own_generators(number):
                    self._seed_episode(number, env)
                    env._episode.reset(env)
        return self._current()

    def _step(self, tensordict: TensorDictBase) -> TensorDict:
        actions = {
            key: [as_array(element) for element in value.cpu().to_list()]
            if isinstance(value, Ragged)
            else as_array(value)
            for key, value in self._read_actions(tensordict).items()
        }
        rewards = {
            key: np.zeros(spec.shape, np.float32) for key, spec in leaves(self.full_reward_spec)
        }
        for number, chosen in enumerate(self._chosen(tensordict, "_step").tolist()):
            if chosen:
                own = {key: value[number] for key, value in actions.items()}
                env = self.envs[number]
                with (
                    noting_env(number, f"at step {env._episode.steps}"),
                    self._own_generators(number),
                ):
                    _, earned = env._episode.step(env, own)
                for key, reward in earned.items():
                    rewards[key][number] = reward
        return self._emit({key: torch.from_numpy(value) for key, value in rewards.items()})

    def _current(self) -> TensorDict:
        return self._emit({})

    def _emit(self, entries: dict[Key, Any]) -> TensorDict:
        frames: list[Frame] = [frame for env in self.envs if (frame := env._episode.frame)]
        if len(frames) < len(self.envs):
            raise RuntimeError("Call reset() first.")
        graph = self._packer.pack_arrays([frame.graph for frame in frames])
        extras = self._declared.extras
        for key in frames[0].entries:
            column = [frame.entries[key] for frame in frames]
            is_text = key[0] in extras and extras[key[0]] is None
            entries[key] = column if is_text else torch.from_numpy(np.array(column))
        return self._assemble(graph, entries)
