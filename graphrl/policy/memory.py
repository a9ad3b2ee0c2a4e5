"""A GRU state per agent that lasts for its trajectory.

Each step stores the state that it began with as ``"memory"``, and the one that it ended with as
``"next_memory"``. ``step_mdp`` carries the second over to the following step, where ``is_init``
clears it. Training needs no flag to tell sequences from shuffled steps: a step continues the one
before it on the last batch axis exactly when their stored states match.
"""

from __future__ import annotations

from dataclasses import dataclass

import torch
from tensordict import TensorDictBase
from torch import Tensor, nn

from graphrl.agents.core import AgentRows


@dataclass(frozen=True)
class MemoryState:
    """What the agents remember as a step begins.

    Attributes:
        before: ``[agents, width]``.
        follows: for sequences, ``[time - 1, ..., 1]``: whether each slot of a step goes on from
            the step before. Gradients then flow through time.
    """

    before: Tensor
    follows: Tensor | None = None


class Memory(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.cell = nn.GRUCell(width, width)

    def forward(self, agents: AgentRows, inputs: Tensor, state: MemoryState) -> Tensor:
        """The state of each agent after the step."""
        before, follows = state.before.to(inputs.dtype), state.follows
        if follows is None:
            return self.cell(inputs, before)
        axis, width = len(agents.graphs.batch_size) - 1, before.shape[-1]
        stored = agents.in_slots(before).movedim(axis, 0)
        states: list[Tensor] = []
        for time, step in enumerate(agents.in_slots(inputs).movedim(axis, 0)):
            start = torch.where(follows[time - 1], states[-1], stored[time]) if time else stored[0]
            after = self.cell(step.reshape(-1, width), start.reshape(-1, width))
            states.append(after.view(start.shape))
        return agents.take(torch.stack(states, axis))

    def read(self, steps: TensorDictBase, agents: AgentRows, replayed: bool) -> MemoryState:
        """The state in ``steps`` that are being taken, or that are ``replayed`` for a loss."""
        key = agents.group.key
        if steps.get(key("is_init"), None) is None:
            raise KeyError("Memory needs 'is_init'. Append TorchRL's InitTracker to the env.")
        going = ~agents.read(steps, "is_init").reshape(-1, 1)
        is_stored = replayed and steps.get(key("memory"), None) is not None
        name = "memory" if is_stored else "next_memory"
        before = self.cell.weight_hh.new_zeros(len(agents), self.cell.hidden_size)
        if steps.get(key(name), None) is not None:
            before = torch.where(going, agents.read(steps, name).detach().to(before.dtype), before)
        elif going.any():
            raise KeyError(f"A trajectory is under way, but its state {key(name)!r} is missing.")
        if not (is_stored and steps.ndim and steps.shape[-1] > 1):
            return MemoryState(before)

        axis = steps.ndim - 1
        started = agents.in_slots(before).movedim(axis, 0)
        ended = steps.get(key("next_memory")).to(started).movedim(axis, 0)
        follows = (started[1:] == ended[:-1]).all(-1, keepdim=True)
        follows &= agents.in_slots(going).movedim(axis, 0)[1:]
        return MemoryState(before, follows if follows.any() else None)
