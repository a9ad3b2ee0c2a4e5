"""Which slots of a group a fixed policy plays, and steps without the agents in them."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass

import torch
from tensordict import TensorDictBase
from torch import Tensor

from graphrl.agents.core import AgentGroup
from graphrl.specs.leaves import EMPTY, encode_id

FIXED = "fixed"
"""Under a group, the entry with a flag for each slot, by the fixed policy that plays it."""
RIVALS = "rivals"


@dataclass(frozen=True)
class OneAgent:
    """The slot of the agent with this id. A config cannot tell 1 from "1", so both count."""

    id: str

    def __call__(self, ids: Tensor) -> Tensor:
        is_agent = ids == encode_id(self.id)
        return is_agent | (ids == int(self.id)) if self.id.isdecimal() else is_agent


@dataclass(frozen=True)
class Rivals:
    """All seats but the learner's, in ``[envs, capacity]`` slots.

    Attributes:
        learners: the learner's seat in each env in turn. With -1 it has them all.
        envs_each: so many envs after each other have the same.
        seat: that of the whole group; None if each slot is a seat.
    """

    learners: tuple[int, ...]
    envs_each: int
    seat: int | None

    def __call__(self, ids: Tensor) -> Tensor:
        turn = torch.arange(len(ids)) // self.envs_each % len(self.learners)
        learner = torch.tensor(self.learners)[turn].unsqueeze(1)
        seats = torch.arange(ids.shape[1]) if self.seat is None else self.seat
        return ((learner >= 0) & (seats != learner)).expand(ids.shape).to(ids.device, copy=True)


FixedSeats = OneAgent | Rivals


def fixed_seats(steps: TensorDictBase, group: AgentGroup) -> Tensor | None:
    """The slots that fixed policies have played; None if the group has no such policy."""
    flags = None if group.name is None else steps.get(group.key(FIXED), None)
    return None if flags is None else torch.stack(list(flags.values())).any(0)


def without_seats(
    batch: TensorDictBase, taken: Iterable[tuple[AgentGroup, FixedSeats]]
) -> TensorDictBase:
    """``batch`` with these slots empty, so that no algorithm learns from a fixed agent."""
    for group, seats in taken:
        batch, flags = batch.copy(), batch[group.key(FIXED, flag_name(seats))]
        following = batch["next"]
        flags_after = seats(following[group.key("id")]) if isinstance(seats, OneAgent) else flags
        for steps, is_fixed in ((batch, flags), (following, flags_after)):
            steps[group.key("id")] = steps[group.key("id")].masked_fill(is_fixed, EMPTY)
            steps[group.key("mask")] = steps[group.key("mask")] & ~is_fixed
        if (reward := following.get(group.key("reward"), None)) is not None:
            following[group.key("reward")] = reward.masked_fill(flags.unsqueeze(-1), 0)
    return batch


def flag_name(seats: FixedSeats) -> str:
    return f"agent {seats.id}" if isinstance(seats, OneAgent) else RIVALS
