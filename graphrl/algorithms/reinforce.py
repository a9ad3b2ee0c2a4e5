"""REINFORCE with a baseline that the episodes of one instance share, as in POMO."""

from __future__ import annotations

import math
from dataclasses import dataclass

import torch
from tensordict import TensorDictBase
from tensordict.nn import TensorDictModuleBase
from torch import Tensor

from graphrl.agents.core import AgentGroup
from graphrl.algorithms.base import ACTION_KINDS, Algorithm, Learner
from graphrl.algorithms.likelihood import LikelihoodLearner
from graphrl.policy.networks import Networks
from graphrl.settings import require_range


@dataclass(frozen=True, kw_only=True)
class REINFORCE(Algorithm):
    """Policy gradients without a critic, for every kind of action.

    Each instance is played several times. An episode's advantage is its return less the mean of
    its instance, over the deviation of these differences in the batch. The agents of a group
    share the sum of their rewards.

    Args:
        frames_per_batch: the least env steps between updates. Each env plays whole episodes.
        lr: Adam's learning rate.
        gamma: discounts each reward from the start of its episode.
        max_grad_norm: gradients are clipped to this norm; 0 turns clipping off.
        shared_groups: all groups use one encoder.
        anneal_lr: lower the learning rate linearly to zero.
        samples: the episodes of each instance.
        minibatch_size: env steps per gradient step. Each step is learned from once.
        entropy_coeff: the weight of the entropy bonus.
        memory: give each agent a GRU state, trained through whole episodes.

    Examples:
        >>> from graphrl.tasks import VertexCover
        >>> reinforce = gr.REINFORCE(samples=4, frames_per_batch=32)
        >>> run = gr.train(VertexCover, reinforce, frames=32, num_envs=4, validations=0)
    """

    name = "reinforce"
    action_kinds = ACTION_KINDS
    takes_turns = data_parallel = True

    frames_per_batch: int = 1024
    gamma: float = 1.0
    samples: int = 8
    minibatch_size: int = 1024
    entropy_coeff: float = 0.0
    memory: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        require_range(self, 2, math.inf, "samples")
        require_range(self, 1, math.inf, "minibatch_size")
        require_range(self, 0, math.inf, "entropy_coeff")

    @property
    def episodes_per_instance(self) -> int:
        return self.samples

    def make_actor(self, networks: Networks, group: AgentGroup) -> TensorDictModuleBase:
        return networks.actor(group, memory=self.memory)

    def make_learner(self, networks: Networks, actors: list[TensorDictModuleBase]) -> Learner:
        return REINFORCELearner(
            self,
            networks,
            actors,
            minibatch_size=self.minibatch_size,
            memory=self.memory,
            entropy_coeff=self.entropy_coeff,
        )


class REINFORCELearner(LikelihoodLearner):
    algorithm: REINFORCE

    def update(self, batch: TensorDictBase, progress: float) -> None:
        self.fit(batch, [self.advantages(self.returns(batch, group)) for group in self.groups])

    def advantages(self, returns: Tensor) -> Tensor:
        by_instance = returns.view(-1, self.algorithm.samples)
        by_instance = by_instance - by_instance[:, :1]  # so that equal returns give exact zeros
        ahead = (by_instance - by_instance.mean(1, keepdim=True)).view(-1)
        deviation = torch.cat(self.from_each_learner(ahead)).square().mean().sqrt()
        return ahead / deviation if deviation else ahead
