"""The two kinds of group: agents in slots, and a single agent that sees the whole graph."""

from __future__ import annotations

from dataclasses import dataclass

import torch
from tensordict import NestedKey, TensorDictBase
from torch import Tensor

from graphrl.agents.core import AgentGroup
from graphrl.specs.leaves import EMPTY

SIGNALS = ("reward", "done", "terminated")


@dataclass(frozen=True, eq=False)
class SingleAgent(AgentGroup):
    """Its entries are at the root of a step, and it always acts."""

    loss_mask_key = None

    def key(self, *names: str) -> NestedKey:
        return names[0] if len(names) == 1 else names

    def is_present(self, steps: TensorDictBase) -> Tensor:
        return torch.ones(steps.batch_size, dtype=torch.bool, device=steps["done"].device)

    acts = is_present

    def waits(self, steps: TensorDictBase) -> Tensor:
        return ~self.acts(steps)

    def signals(self, following: TensorDictBase) -> dict[str, Tensor]:
        signals = {name: following[name] for name in SIGNALS}
        return signals | {"reward": signals["reward"].float()}


@dataclass(frozen=True, eq=False)
class SlotGroup(AgentGroup):
    """Its entries are under its name, with a row for each slot."""

    name: str
    node_type: str

    def key(self, *names: str) -> NestedKey:
        return (self.name, *names) if names else self.name

    def is_present(self, steps: TensorDictBase) -> Tensor:
        return steps[self.name, "id"] != EMPTY

    def acts(self, steps: TensorDictBase) -> Tensor:
        return steps[self.name, "mask"]

    def waits(self, steps: TensorDictBase) -> Tensor:
        before, after = steps[self.name], steps["next", self.name]
        if not self.may_wait:
            return torch.zeros_like(before["mask"])
        idle = self.is_present(steps) & ~before["mask"]
        # A truncated agent is idle too, but then leaves its slot without being terminated.
        stays = after["id"] == before["id"]
        if "is_init" in after.keys():
            stays &= ~after["is_init"].reshape(idle.shape)
        if "terminated" in after.keys():
            stays |= after["terminated"].reshape(idle.shape)
        return idle & stays

    @property
    def loss_mask_key(self) -> NestedKey:
        return self.key("mask")

    @property
    def in_keys(self) -> list[NestedKey]:
        keys = [self.key(name) for name in ("id", "node", "mask")]
        keys += [self.key("observation", *path) for path in self.observation]
        return keys + super().in_keys

    def signals(self, following: TensorDictBase) -> dict[str, Tensor]:
        """A group without a reward of its own gets the root's.

        The end of an episode ends every trajectory in it, also where a transform ended it at the
        root alone.
        """
        slots = following[self.name]
        going = (self.is_present if self.may_wait else self.acts)(following).unsqueeze(-1)
        if "is_init" in slots.keys():  # a newcomer did not act on this step
            going = going & ~slots["is_init"]

        def from_root(name: str) -> Tensor:
            return following[name].reshape(*following.batch_size, 1, 1).expand(going.shape)

        reward = slots["reward"] if "reward" in slots.keys() else from_root("reward")
        signals = {"reward": reward.float()}
        if "done" not in slots.keys():  # then a reward counts for whoever was in the slot
            return signals | {name: from_root(name) for name in ("done", "terminated")}
        going = going & ~slots["done"]
        return signals | {
            name: slots[name] | (going & from_root(name)) for name in ("done", "terminated")
        }
