"""Where imitation gets its actions: an expert, or a rollout file."""

from __future__ import annotations

from pathlib import Path

import torch
from tensordict import TensorDictBase
from tensordict.nn import TensorDictModuleBase
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from torchrl.envs import ExplorationType, set_exploration_type

from graphrl.actions.as_json import dump_env_schema, schema_difference
from graphrl.algorithms.likelihood import REAL
from graphrl.algorithms.networks import Networks
from graphrl.errors import InputError
from graphrl.inference.play import Policy, device_of, in_keys_of
from graphrl.modules.modes import eval_mode
from graphrl.specs.fields import as_key
from graphrl.storage.dataset import continues
from graphrl.storage.rollouts import load_rollout
from graphrl.storage.step_table import StepTable, time_axis


class Expert(TensorDictModuleBase):
    """Writes a policy's greedy actions for the groups that learn, and nothing else."""

    def __init__(self, policy: Policy, networks: Networks) -> None:
        super().__init__()
        if any(as_key(key)[-1] == "next_memory" for key in in_keys_of(policy)):
            raise InputError(
                "An expert cannot have memory. Save its steps with save_rollout or graphrl "
                "collect, and imitate that file."
            )
        self.__dict__["policy"] = policy  # no submodule, so that it is neither trained nor saved
        groups, schema = networks.groups, networks.env_schema
        self._actions = [group.key("action") for group in groups]
        self.in_keys = list(dict.fromkeys(key for own in groups for key in schema.in_keys(own)))
        self.out_keys = [own.key("action", *part.path) for own in groups for part in own.parts]

    @torch.no_grad()
    def forward(self, tensordict: TensorDictBase) -> TensorDictBase:
        steps = tensordict.exclude(*self._actions).to(device_of(self.policy) or "cpu").copy()
        with eval_mode(self.policy), set_exploration_type(ExplorationType.DETERMINISTIC):
            written = self.policy(steps)
        for key in self.out_keys:
            if not isinstance(written, TensorDictBase) or written.get(key, None) is None:
                raise InputError(f"The expert must set steps[{key!r}] and return the steps.")
            tensordict.set(key, written.get(key).to(tensordict["done"].device))
        return tensordict


class Recording:
    """Draws the steps of a rollout file at random, alone or as whole episodes."""

    def __init__(self, path: Path, networks: Networks, episodes: bool) -> None:
        rollout, schema = load_rollout(path), networks.env_schema
        if difference := schema_difference(*map(dump_env_schema, (rollout._env_schema, schema))):
            what, theirs, ours = difference
            raise InputError(
                f"{path} is from another env: {what} is {theirs or 'missing'} in the file, and "
                f"{ours or 'missing'} in the env."
            )
        steps, keys = rollout.steps, []
        for group in networks.groups:
            keys += schema.in_keys(group) + [group.key("action", *p.path) for p in group.parts]
            if episodes and group.name is not None:
                keys.append(group.key("is_init"))
        if episodes:
            keys.append(("next", "done"))
        if missing := [key for key in keys if steps.get(key, None) is None]:
            raise InputError(f"The steps in {path} lack {missing[0]!r}.")
        index = _real_steps(steps)
        if not len(index):
            raise InputError(f"{path} holds no steps.")
        self._rows, self._length = index.unsqueeze(1), 1.0
        if episodes:
            goes_on = continues(steps, schema).reshape(-1)[index]
            rows = index.tensor_split((~goes_on[:-1]).nonzero()[:, 0] + 1)
            self._rows, self._length = pad_sequence(list(rows), True, -1), len(index) / len(rows)
        kept = steps.select(*keys).set("done", torch.zeros(*steps.shape, 1, dtype=torch.bool))
        self._table = StepTable.of(kept)

    def draw(self, frames: int) -> TensorDictBase:
        """``[rows, time]`` steps, of which about ``frames`` are real."""
        index = self._rows[torch.randint(len(self._rows), (max(round(frames / self._length), 1),))]
        index = index[:, : int((index >= 0).sum(1).max())]
        filled = index.where(index >= 0, index[:, :1])
        return self._table.rows(filled.reshape(-1)).steps(tuple(index.shape)).set(REAL, index >= 0)


def _real_steps(steps: TensorDictBase) -> Tensor:
    """Their flat places, in order of time. TorchRL may pad an episode after its end."""
    real = torch.ones(steps.shape, dtype=torch.bool)
    if "done" in steps.keys():
        real &= ~steps["done"].reshape(steps.shape)
    if (mask := steps.get(REAL, None)) is not None:
        real &= mask.reshape(steps.shape)
    places = torch.arange(steps.numel()).view(steps.shape)
    return places.movedim(time_axis(steps), -1)[real.movedim(time_axis(steps), -1)]
