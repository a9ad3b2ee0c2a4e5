"""What the algorithms that learn from replay share."""

from __future__ import annotations

import abc
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from tensordict import NestedKey, TensorDictBase
from tensordict.nn import TensorDictModuleBase
from torch import Tensor, nn
from torchrl.data import Composite, PrioritizedSampler, RandomSampler, TensorDictReplayBuffer
from torchrl.objectives import LossModule, SoftUpdate, ValueEstimators

from graphrl.agents.groups import SIGNALS, AgentGroup, SlotGroup
from graphrl.algorithms.base import Algorithm, Learner
from graphrl.algorithms.n_step import STEPS, n_step
from graphrl.algorithms.networks import Networks
from graphrl.algorithms.reward_scale import RewardScale
from graphrl.policy.reuse import reuse
from graphrl.settings import require_range
from graphrl.specs.ids import EMPTY
from graphrl.storage.replay import GraphStorage


@dataclass(frozen=True, kw_only=True)
class OffPolicy(Algorithm):
    frames_per_batch: int = 256
    minibatch_size: int = 64
    updates: int = 16
    buffer_size: int = 100_000
    warmup_frames: int = 1000
    n_steps: int = 3
    tau: float = 0.02
    prioritized: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        require_range(self, 1, math.inf, "minibatch_size", "updates", "buffer_size", "n_steps")
        require_range(self, 0, self.buffer_size, "warmup_frames")
        require_range(self, 1e-9, 1, "tau")


class OffPolicyLearner(Learner):
    """Stores each batch, and then descends on one TorchRL loss per group."""

    algorithm: OffPolicy
    losses: Sequence[LossModule]
    reward_scales: Sequence[RewardScale]

    def __init__(
        self, algorithm: OffPolicy, networks: Networks, actors: list[TensorDictModuleBase]
    ) -> None:
        super().__init__(algorithm, actors)
        self.env_schema, self.learning = networks.env_schema, networks.groups
        pairs = zip(networks.groups, actors, strict=True)
        self.add_module("losses", nn.ModuleList(self.make_loss(networks, *pair) for pair in pairs))
        scaled = () if networks.normalize is False else networks.groups
        self.add_module("reward_scales", nn.ModuleList(RewardScale() for _ in scaled))
        self.to(networks.device)  # before the updaters take hold of the weights
        self._updaters = [SoftUpdate(loss, tau=algorithm.tau) for loss in self.losses]
        size, prioritized = algorithm.buffer_size, algorithm.prioritized
        self._priorities = torch.ones(size if prioritized else 0)
        spec = Composite({self.env_schema.key: self.env_schema.spec})
        self.buffer = TensorDictReplayBuffer(
            storage=GraphStorage(size, spec=spec, device=networks.device),
            sampler=_prioritized_sampler(size) if prioritized else RandomSampler(),
            batch_size=algorithm.minibatch_size,
            # The prioritized sampler would otherwise draw from NumPy's global state.
            generator=torch.default_generator if prioritized else None,
        )

    @abc.abstractmethod
    def make_loss(
        self, networks: Networks, group: AgentGroup, actor: TensorDictModuleBase
    ) -> LossModule:
        pass

    @abc.abstractmethod
    def compute_loss(self, loss: LossModule, group: AgentGroup, sample: TensorDictBase) -> Tensor:
        """The group's loss. It leaves the size of the TD error in ``sample["td_error"]``."""

    def reward_key(self, group: AgentGroup) -> NestedKey:
        """The reward that the group's loss reads."""
        return group.key("reward")

    def counted(self, group: AgentGroup, steps: TensorDictBase) -> Tensor:
        """Whose transitions the group's loss learns from."""
        return group.counts_in_loss(steps)

    def transitions(self, batch: TensorDictBase) -> TensorDictBase:
        """Flat n-step transitions, with only the entries that the losses read."""
        groups, batch = self.learning, batch.copy()
        seen = ["done", *(key for group in groups for key in self.env_schema.in_keys(group))]
        actions = [group.key("action") for group in groups]
        signals = ["reward", "terminated"]
        for group in groups:
            group.fill_signals(batch)
            if isinstance(group, SlotGroup):  # so that whoever is present but idle is waiting
                ids = batch[group.key("id")]
                batch[group.key("id")] = ids.where(group.takes_part(batch), EMPTY)
            signals += [group.key(name) for name in SIGNALS]
            for part in group.parts:
                if part.is_one_choice:  # the losses gather with it
                    key = group.key("action", *part.path)
                    batch[key] = batch[key].long()
        following = batch["next"].select(*dict.fromkeys(seen + signals), strict=False)
        batch = batch.select(*dict.fromkeys(seen), *actions).set("next", following)
        return n_step(batch, groups, self.algorithm.n_steps, self.algorithm.gamma).reshape(-1)

    def update(self, batch: TensorDictBase, progress: float) -> None:
        transitions = self.transitions(batch)
        for group, scale in self._scales():
            rewards = transitions["next"][self.reward_key(group)].squeeze(-1)
            counted = self.counted(group, transitions)
            scale.add(rewards[counted] if rewards.shape == counted.shape else rewards)
        index = self.buffer.extend(transitions)
        if self.algorithm.prioritized:
            self._prioritize(index, self._priorities.max().expand(len(index)))
            self.buffer.sampler.beta = 0.4 + 0.6 * progress
        if len(self.buffer) >= self.algorithm.warmup_frames:
            for _ in range(self.algorithm.updates):
                self._step(self.buffer.sample())

    def _scales(self) -> list[tuple[AgentGroup, RewardScale]]:
        if not self.reward_scales:
            return []
        return list(zip(self.learning, self.reward_scales, strict=True))

    def _step(self, sample: TensorDictBase) -> None:
        for group, scale in self._scales():  # the buffer keeps the env's own rewards
            key = self.reward_key(group)
            sample["next"][key] = scale(sample["next"][key])
        losses, errors = [], []
        with reuse(weights_fixed=False):
            for loss, group in zip(self.losses, self.learning, strict=True):
                counted = self.counted(group, sample)
                if not counted.any():
                    continue  # even a zero gradient would move Adam
                own = sample.copy()
                losses.append(self.compute_loss(loss, group, own))
                error = own["td_error"].reshape(len(sample), -1)
                if error.shape == counted.shape:  # an error for each slot, and not the team's
                    error = error * counted
                errors.append(error.amax(1))
        if not losses:
            return
        self.descend(torch.stack(losses).sum())
        for updater in self._updaters:
            updater.step()
        if self.algorithm.prioritized:
            self._prioritize(sample["index"], torch.stack(errors).amax(0) + 1e-3)

    def _prioritize(self, index: Tensor, priority: Tensor) -> None:
        # The sampler's own state can be saved only with pickle, so keep a copy.
        index = index.cpu()
        self._priorities[index] = priority.cpu()
        self.buffer.update_priority(index, self._priorities[index])

    def extra_state(self) -> tuple[dict[str, Any], dict[str, Tensor]]:
        state = self.buffer.storage._state()
        values = {"storage": state["header"], "writer": self.buffer.writer.state_dict()}
        return values, state["tensors"] | {"priorities": self._priorities[: len(self.buffer)]}

    def load_extra_state(self, values: dict[str, Any], tensors: dict[str, Tensor]) -> None:
        self.buffer.storage.load_state_dict({"header": values["storage"], "tensors": tensors})
        self.buffer.writer.load_state_dict(values["writer"])
        if self.algorithm.prioritized and len(self.buffer):
            self._prioritize(torch.arange(len(self.buffer)), tensors["priorities"])


def bind(loss: LossModule, group: AgentGroup, gamma: float, *names: str) -> LossModule:
    """Point a loss at a group's entries, and at its n-step discount."""
    names = (*names, "action", *SIGNALS)
    loss.set_keys(**{name: group.key(name) for name in names})
    loss.make_value_estimator(ValueEstimators.TD0, gamma=gamma)
    loss.value_estimator.set_keys(**{STEPS: group.key(STEPS)})
    loss.loss_mask_key = group.loss_mask_key
    return loss


def _prioritized_sampler(size: int) -> PrioritizedSampler:
    try:
        return PrioritizedSampler(size, alpha=0.6, beta=0.4, device="cpu")
    except (ImportError, NameError, RuntimeError, TypeError) as error:
        raise ImportError(
            f"Prioritized replay needs TorchRL's compiled part, which does not load with torch "
            f"{torch.__version__}. Install the pair in constraints.txt, or set prioritized=False."
        ) from error
