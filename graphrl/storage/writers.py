"""The cursor of a replay buffer's writer, which moves on before the storage is written to."""

from __future__ import annotations

from collections.abc import Iterable

from tensordict import TensorDictBase
from torch import Tensor
from torchrl.data import (
    PrioritizedSampler,
    ReplayBuffer,
    RoundRobinWriter,
    TensorDictReplayBuffer,
)


def buffer_writing_to(slots: Tensor, buffers: Iterable[object]) -> ReplayBuffer | None:
    """The buffer whose cursor has just moved past ``slots``."""
    for buffer in buffers:
        if isinstance(buffer, ReplayBuffer) and isinstance(buffer.writer, RoundRobinWriter):
            end = (int(slots[-1]) + 1) % buffer.storage.max_size
            if buffer.writer._cursor == end:
                return buffer
    return None


def rewind(buffer: ReplayBuffer, slots: Tensor) -> None:
    """Take back the move past ``slots``, so that the next write leaves no gap."""
    buffer.writer._cursor = int(slots[0])
    buffer.writer._write_count -= len(slots)


def extend_by_steps(buffer: ReplayBuffer, steps: TensorDictBase) -> Tensor:
    """Write a batch of any shape as single steps, and return their slots in that shape."""
    if isinstance(buffer, TensorDictReplayBuffer) and buffer.priority_key in steps.keys(True):
        if isinstance(buffer.sampler, PrioritizedSampler):
            raise ValueError(
                f"The buffer would read {buffer.priority_key!r} as one priority for each row of "
                "these steps. Call extend(steps.reshape(-1))."
            )
    slots = buffer.writer.extend(steps.reshape(-1))
    buffer.sampler.extend(slots)
    return slots.view(steps.batch_size)
