"""Envs that are none of our classes. Their episodes take three steps."""

import torch
from tensordict import TensorDict
from torchrl.data import Categorical, Composite, Unbounded
from torchrl.envs import EnvBase, StepCounter

from graphrl.tasks import VertexCover


class Plain(EnvBase):
    def __init__(self):
        super().__init__()
        graph = Composite(x=Unbounded((-1, 1)), edge_index=Unbounded((2, -1), dtype=torch.int64))
        self.observation_spec = Composite(graph=graph)
        self.action_spec = Categorical(2)
        self.reward_spec = Unbounded((1,))

    def _observe(self):
        graph = {"x": torch.ones(2, 1), "edge_index": torch.tensor([[0], [1]])}
        return TensorDict(graph=graph, done=torch.tensor([self.steps == 3]))

    def _reset(self, tensordict):
        self.steps = 0
        return self._observe()

    def _step(self, tensordict):
        self.steps += 1
        return self._observe().set("reward", tensordict["action"].float().reshape(1))

    def _set_seed(self, seed):
        pass

    def close(self):  # as users write it, without TorchRL's argument
        pass


def counted(num_envs=1):
    return VertexCover(20, num_envs=num_envs).append_transform(StepCounter(3))
