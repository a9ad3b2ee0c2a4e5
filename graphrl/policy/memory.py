"""A GRU state per agent that lasts for its trajectory."""

from __future__ import annotations

import torch
from tensordict import TensorDictBase
from torch import Tensor, nn

from graphrl.agents.rows import AgentRows


class Memory(nn.Module):
    """Each step stores the state that it began with and the one that it ended with.

    ``step_mdp`` carries ``"next_memory"`` over to the following step, where ``is_init`` clears
    it. Training needs no flag to tell sequences from shuffled steps: a step continues the one
    before it on the last batch axis exactly when their stored states match.
    """

    def __init__(self, width: int) -> None:
        super().__init__()
        self.cell = nn.GRUCell(width, width)

    def forward(
        self, td: TensorDictBase, agent_rows: AgentRows, inputs: Tensor, replayed: bool
    ) -> tuple[Tensor, Tensor]:
        """The state of each agent before and after a step that is being taken or replayed."""
        key = agent_rows.group.key
        if td.get(key("is_init"), None) is None:
            raise KeyError("Memory needs 'is_init'. Append TorchRL's InitTracker to the env.")
        going = ~agent_rows.read(td, "is_init").reshape(-1, 1)
        stored = replayed and td.get(key("memory"), None) is not None
        name = "memory" if stored else "next_memory"
        before = torch.zeros_like(inputs)
        if td.get(key(name), None) is not None:
            before = torch.where(going, agent_rows.read(td, name).detach().to(inputs.dtype), before)
        elif going.any():
            raise KeyError(f"A trajectory is under way, but its state {key(name)!r} is missing.")
        if stored and td.ndim and td.shape[-1] > 1:
            return before, self._through_time(td, agent_rows, inputs, before, going)
        return before, self.cell(inputs, before)

    def _through_time(
        self,
        td: TensorDictBase,
        agent_rows: AgentRows,
        inputs: Tensor,
        before: Tensor,
        going: Tensor,
    ) -> Tensor:
        time = td.ndim - 1
        start = agent_rows.in_slots(before).movedim(time, 0)
        ended = td.get(agent_rows.group.key("next_memory")).to(start).movedim(time, 0)
        follows = (start[1:] == ended[:-1]).all(-1, keepdim=True)
        follows &= agent_rows.in_slots(going).movedim(time, 0)[1:]
        if not follows.any():
            return self.cell(inputs, before)
        steps = agent_rows.in_slots(inputs).movedim(time, 0)
        states: list[Tensor] = []
        for t, step in enumerate(steps):
            state = torch.where(follows[t - 1], states[-1], start[t]) if t else start[0]
            width = state.shape[-1]
            states.append(
                self.cell(step.reshape(-1, width), state.reshape(-1, width)).view(state.shape)
            )
        return agent_rows.take(torch.stack(states, time))
