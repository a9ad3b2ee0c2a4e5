"""Imitation of a rollout file, of an expert, or of the policy's own best episodes."""

from __future__ import annotations

import math
import os
from dataclasses import dataclass
from pathlib import Path

import torch
from tensordict import TensorDictBase
from tensordict.nn import TensorDictModuleBase
from torch import Tensor

from graphrl.agents.core import AgentGroup
from graphrl.algorithms.base import ACTION_KINDS, Algorithm, Learner
from graphrl.algorithms.demonstrations import Expert, Recording, within_bounds
from graphrl.algorithms.likelihood import LikelihoodLearner
from graphrl.errors import InputError
from graphrl.policy.networks import Networks
from graphrl.policy.steps import PolicyLike
from graphrl.settings import require_range
from graphrl.storage.files import StrPath


@dataclass(frozen=True, kw_only=True)
class Imitation(Algorithm):
    """Maximise the likelihood of good actions, of every kind.

    Give one of ``rollout``, ``expert`` and ``samples``.

    Args:
        frames_per_batch: env steps between updates, collected or drawn from the file.
        lr: Adam's learning rate.
        gamma: with ``samples``, discounts each reward from the start of its episode.
        max_grad_norm: gradients are clipped to this norm; 0 turns clipping off.
        shared_groups: all groups use one encoder.
        anneal_lr: lower the learning rate linearly to zero.
        rollout: a file from :func:`save_rollout`. The env is then used only to validate.
        expert: a policy without memory, or a function that writes the actions into a batch of
            steps and returns it. In a config it is ``module:function``.
        dagger: the policy plays, and the expert says what it would have done. By default the
            expert plays.
        samples: self-labelling. Each instance is played this often, and each group imitates the
            episode in which it earned most.
        minibatch_size: env steps per gradient step.
        epochs: passes over each batch.
        memory: give each agent a GRU state, trained through whole episodes.

    Examples:
        >>> from graphrl.tasks import VertexCover
        >>> imitation = gr.Imitation(expert=VertexCover.baseline, frames_per_batch=32)
        >>> run = gr.train(VertexCover, imitation, frames=32, validations=0)
    """

    name = "imitation"
    action_kinds = ACTION_KINDS
    takes_turns = data_parallel = True

    frames_per_batch: int = 1024
    gamma: float = 1.0
    rollout: StrPath | None = None
    expert: PolicyLike | None = None
    dagger: bool = False
    samples: int | None = None
    minibatch_size: int = 128
    epochs: int = 1
    memory: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        sources = ("rollout", "expert", "samples")
        if len(chosen := [name for name in sources if getattr(self, name) is not None]) != 1:
            raise InputError(
                "Imitation needs one of rollout (a file), expert (a policy) and samples (to label "
                f"itself); got {' and '.join(chosen) or 'none'}."
            )
        if self.rollout is not None:
            if not isinstance(self.rollout, str | os.PathLike):
                raise InputError(
                    f"rollout must be the path of a file from save_rollout: {self.rollout!r:.60}."
                )
            object.__setattr__(self, "rollout", os.fspath(self.rollout))
        if self.expert is not None and (not callable(self.expert) or isinstance(self.expert, type)):
            raise InputError(
                "expert must be a policy such as run.policy, or a function that writes the actions "
                f"into a batch of steps; got {self.expert!r:.60}."
            )
        if self.dagger and self.expert is None:
            raise InputError("dagger needs an expert.")
        if self.samples is not None:
            require_range(self, 2, math.inf, "samples")
        require_range(self, 1, math.inf, "minibatch_size", "epochs")

    @property
    def episodes_per_instance(self) -> int:
        if self.expert is not None and self.memory:
            return 1
        return self.samples or 0

    def make_actor(self, networks: Networks, group: AgentGroup) -> TensorDictModuleBase:
        return networks.actor(group, memory=self.memory)

    def make_learner(self, networks: Networks, actors: list[TensorDictModuleBase]) -> Learner:
        return ImitationLearner(self, networks, actors)


class ImitationLearner(LikelihoodLearner):
    algorithm: Imitation

    def __init__(
        self, algorithm: Imitation, networks: Networks, actors: list[TensorDictModuleBase]
    ) -> None:
        size, memory = algorithm.minibatch_size, algorithm.memory
        super().__init__(
            algorithm, networks, actors, minibatch_size=size, memory=memory, least_squares=True
        )
        self._recording = None
        if algorithm.rollout is not None:
            self._recording = Recording(Path(algorithm.rollout).expanduser(), networks, memory)
        if algorithm.expert is not None:
            self.expert = Expert(algorithm.expert, networks)
            if not algorithm.dagger:
                self.explorer = self.expert

    def stored_batch(self, frames: int) -> TensorDictBase | None:
        return None if self._recording is None else self._recording.draw(frames)

    def update(self, batch: TensorDictBase, progress: float) -> None:
        if self.algorithm.dagger:
            batch = self.expert.label(batch)
        if self.algorithm.samples is None:
            batch = within_bounds(batch, self.groups)
            weights = [torch.ones(len(batch))] * len(self.groups)
        else:
            weights = [self.best_episodes(self.returns(batch, group)) for group in self.groups]
        self.fit(batch, weights, self.algorithm.epochs)

    def best_episodes(self, returns: Tensor) -> Tensor:
        """1 for the best of each instance and NaN for the rest. Equal episodes teach nothing."""
        by_instance = returns.view(-1, self.algorithm.episodes_per_instance)
        most, best = by_instance.max(1, keepdim=True)
        is_best = torch.arange(by_instance.shape[1]) == best
        some_are_worse = (by_instance < most).any(1, keepdim=True)
        return torch.where(is_best & some_are_worse, 1.0, torch.nan).view(-1)
