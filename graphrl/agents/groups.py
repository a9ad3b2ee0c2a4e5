"""Who acts: a group of agents in slots, or a single agent that sees the whole graph."""

from __future__ import annotations

import abc
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

import torch
from tensordict import NestedKey, TensorDictBase
from torch import Tensor
from torchrl.data import TensorSpec

from graphrl.specs.fields import Key
from graphrl.specs.ids import EMPTY

if TYPE_CHECKING:
    from graphrl.agents.part import ActionPart

SIGNALS = ("reward", "done", "terminated")


@dataclass(frozen=True, eq=False)
class AgentGroup(abc.ABC):
    """Agents that share a policy. Code that uses these methods also fits a single agent.

    Each method that says who does something gives booleans of the group's shape. That is
    ``[*batch, capacity]``, or ``[*batch]`` for the single agent.

    Attributes:
        parts: the leaves of each agent's action.
        name: None for the single agent.
        node_type: the type of node that the agents sit on.
        observation: the specs of each agent's own features, by their path under ``"observation"``.
        team: whether the root reward counts what these agents earn.
        may_wait: whether the env can say whose turn it is. In any other, an agent that is present
            and does not act has ended.

    Examples:
        A loss over those who count, for the ``update`` of a :class:`Learner`:

        >>> def mean_log_prob(group, actor, batch):
        ...     log_prob = actor.get_dist(batch).log_prob(batch[group.key("action")])
        ...     return log_prob[group.counts_in_loss(batch)].mean()
    """

    parts: tuple[ActionPart, ...]
    name: str | None = None
    node_type: str | None = None
    observation: dict[Key, TensorSpec] = field(default_factory=dict)
    team: bool = False
    may_wait: bool = False

    @abc.abstractmethod
    def key(self, *names: str) -> NestedKey:
        """Where a step holds one of the group's entries, such as ``"action"``."""

    @abc.abstractmethod
    def is_present(self, steps: TensorDictBase) -> Tensor:
        """Who has a value. A truncated agent has one for a last time, and does not act."""

    @abc.abstractmethod
    def acts(self, steps: TensorDictBase) -> Tensor:
        """Whose action the env takes."""

    @abc.abstractmethod
    def waits(self, steps: TensorDictBase) -> Tensor:
        """Who does not act on a step, but has a trajectory that goes through it. Needs "next"."""

    def takes_part(self, steps: TensorDictBase) -> Tensor:
        """Whose reward and done flags a step holds: those who act or wait."""
        return self.acts(steps) | self.waits(steps)

    def counts_in_loss(self, steps: TensorDictBase) -> Tensor:
        """Whose step a policy learns from."""
        return self.acts(steps)

    @property
    @abc.abstractmethod
    def loss_mask_key(self) -> NestedKey | None:
        """The entry with which a TorchRL loss leaves out those who do not count."""

    @abc.abstractmethod
    def signals(self, following: TensorDictBase) -> dict[str, Tensor]:
        """Each agent's ``reward``, ``done`` and ``terminated``, from a ``"next"`` entry."""

    def fill_signals(self, steps: TensorDictBase) -> None:
        """Write :meth:`signals` under ``"next"``, where TorchRL's losses read them."""
        following = steps["next"]
        for name, value in self.signals(following).items():
            following.set(self.key(name), value)

    def prefixed(self, name: str, separator: str = "/") -> str:
        """The name of a metric or a column for this group."""
        return name if self.name is None else f"{self.name}{separator}{name}"

    @property
    def label(self) -> str:
        """How a message names the group."""
        return "The agent" if self.name is None else f"Group {self.name!r}"

    @property
    def in_keys(self) -> list[NestedKey]:
        """The entries beside the graph that a policy reads."""
        return [self.key("action_mask", *part.path) for part in self.parts if part.masked]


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
