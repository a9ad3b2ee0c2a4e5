"""What the algorithms that learn from replay share."""

from __future__ import annotations

import abc
import copy
import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain
from typing import Any, TypeVar, cast

import torch
from tensordict import NestedKey, TensorDictBase
from tensordict.nn import TensorDictModuleBase
from tensordict.utils import expand_as_right
from torch import Tensor, nn
from torchrl.data import Composite, PrioritizedSampler, RandomSampler, TensorDictReplayBuffer

from graphrl.agents.core import AgentGroup, AgentRows
from graphrl.agents.legal import PASS, LegalActions
from graphrl.agents.schema import SIGNALS, SlotGroup
from graphrl.algorithms.base import Algorithm, Learner
from graphrl.envs.accounts import DURATION, discount, duration_of
from graphrl.policy.networks import Networks
from graphrl.policy.steps import FlatSteps
from graphrl.settings import require_range
from graphrl.specs.leaves import EMPTY
from graphrl.storage.replay import GraphStorage

STEPS = "steps_to_next_obs"
"""The time that a transition spans, under the name that TorchRL discounts by."""

Network = TypeVar("Network", bound=nn.Module)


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
    """Stores each batch, and then descends on samples of the buffer, with one loss per group."""

    algorithm: OffPolicy

    def __init__(
        self, algorithm: OffPolicy, networks: Networks, actors: list[TensorDictModuleBase]
    ) -> None:
        super().__init__(algorithm, actors)
        self.env_schema, self.groups = networks.env_schema, networks.groups
        scaled = () if networks.normalize is False else self.groups
        self.reward_scales = cast(list[RewardScale], nn.ModuleList(RewardScale() for _ in scaled))
        self._followed: list[tuple[nn.Module, nn.Module]] = []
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
    def loss(self, number: int, flat: FlatSteps, following: FlatSteps) -> tuple[Tensor, Tensor]:
        """The loss of a group on some transitions, and the size of the TD error of each."""

    def target_of(self, network: Network) -> Network:
        """A copy that gets no gradient, and moves towards ``network`` after each step."""
        target = copy.deepcopy(network).requires_grad_(False)
        self._followed.append((target, network))
        return target

    def td_target(self, agents: AgentRows, steps: TensorDictBase, next_values: Tensor) -> Tensor:
        """``reward + gamma ** n * next value`` for each agent. ``next_values`` is in slots."""
        reward, terminated = (agents.read(steps["next"], name) for name in ("reward", "terminated"))
        weight = discount(self.algorithm.gamma, agents.read(steps, STEPS)) * ~terminated
        return reward.reshape(-1) + weight.reshape(-1) * agents.take(next_values)

    def reward_key(self, group: AgentGroup) -> NestedKey:
        """The reward that the group's loss reads."""
        return group.key("reward")

    def counted(self, group: AgentGroup, steps: TensorDictBase) -> Tensor:
        """Whose transitions the group's loss learns from."""
        return group.counts_in_loss(steps)

    def transitions(self, batch: TensorDictBase) -> TensorDictBase:
        """Flat n-step transitions, with only the entries that the losses read."""
        groups, batch = self.groups, batch.copy()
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
                if part.is_one_choice:  # one dtype in every buffer
                    key = group.key("action", *part.path)
                    batch[key] = batch[key].long()
        following = batch["next"].select(*dict.fromkeys(seen + signals), strict=False)
        batch = batch.select(*dict.fromkeys(seen), *actions, DURATION, strict=False)
        batch.set("next", following)
        return n_step(batch, groups, self.algorithm.n_steps, self.algorithm.gamma).reshape(-1)

    def update(self, batch: TensorDictBase, progress: float) -> None:
        transitions = self.transitions(batch)
        for group, scale in zip(self.groups, self.reward_scales, strict=False):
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

    def _step(self, sample: TensorDictBase) -> None:
        for group, scale in zip(self.groups, self.reward_scales, strict=False):
            key = self.reward_key(group)
            sample["next"][key] = scale(sample["next"][key])  # the buffer keeps the env's own
        flat, following = FlatSteps(sample, check=False), FlatSteps(sample["next"], check=False)
        results = [
            self.loss(number, flat, following)
            for number, group in enumerate(self.groups)
            if self.counted(group, sample).any()  # even a zero gradient would move Adam
        ]
        if not results:
            return
        losses, errors = zip(*results, strict=True)
        self.descend(torch.stack(losses).sum())
        for target, network in self._followed:
            _move_towards(target, network, self.algorithm.tau)
        if self.algorithm.prioritized:
            self._prioritize(sample["index"], torch.stack(errors).amax(0) + 1e-3)

    def _prioritize(self, index: Tensor, priority: Tensor) -> None:
        # The sampler's own state can be saved only with pickle, so keep a copy.
        index = index.cpu()
        self._priorities[index] = priority.cpu()
        self.buffer.update_priority(index, self._priorities[index])

    def extra_state(self) -> tuple[dict[str, Any], dict[str, Tensor]]:
        state = self.buffer.storage.state_dict(clone=False)
        values = {"storage": state["header"], "writer": self.buffer.writer.state_dict()}
        return values, state["tensors"] | {"priorities": self._priorities[: len(self.buffer)]}

    def load_extra_state(self, values: dict[str, Any], tensors: dict[str, Tensor]) -> None:
        self.buffer.storage.load_state_dict({"header": values["storage"], "tensors": tensors})
        self.buffer.writer.load_state_dict(values["writer"])
        if self.algorithm.prioritized and len(self.buffer):
            self._prioritize(torch.arange(len(self.buffer)), tensors["priorities"])


def taken_value(
    agents: AgentRows, options: LegalActions, values: Tensor, steps: TensorDictBase
) -> Tensor:
    """From a value for each option to that of each agent's action. One that waits has passed."""
    action = agents.read(steps, "action").reshape(-1).masked_fill(~agents.acts, PASS)
    return options.choices.sum(values * options.taken(action))


def weighted_mean(losses: Tensor, counted: Tensor, graph: Tensor, steps: TensorDictBase) -> Tensor:
    """The mean of the rows that count, each weighted as prioritized replay asks for its step."""
    weights = counted.to(losses.dtype)
    if (by_step := steps.get("priority_weight", None)) is not None:
        weights = weights * by_step.to(weights)[graph]
    return (losses.where(counted, 0) * weights).sum() / weights.sum()


def largest_by_step(errors: Tensor, counted: Tensor, agents: AgentRows) -> Tensor:
    """From the TD errors of the agents to the size of the largest in each step."""
    in_slots = agents.in_slots(errors.detach().abs().where(counted, 0))
    return in_slots.reshape(agents.graphs.count, -1).amax(1)


@torch.no_grad()
def _move_towards(target: nn.Module, network: nn.Module, share: float) -> None:
    old, new = (chain(side.parameters(), side.buffers()) for side in (target, network))
    for tensor, goal in zip(old, new, strict=True):
        if tensor.is_floating_point():
            tensor.lerp_(goal, share)
        else:
            tensor.copy_(goal)


def _prioritized_sampler(size: int) -> PrioritizedSampler:
    try:
        return PrioritizedSampler(size, alpha=0.6, beta=0.4, device="cpu")
    except (ImportError, NameError, RuntimeError, TypeError) as error:
        raise ImportError(
            f"Prioritized replay needs TorchRL's compiled part, which does not load with torch "
            f"{torch.__version__}. Install the pair in constraints.txt, or set prioritized=False."
        ) from error


def n_step(
    batch: TensorDictBase, groups: Sequence[AgentGroup], n: int, gamma: float
) -> TensorDictBase:
    """Move ``"next"`` up to ``n`` steps ahead in an ``[envs, time]`` batch, and sum the rewards.

    A transition stops early at the end of the episode or the batch, and where any agent is
    truncated, since only that graph holds its value.
    """
    following = batch["next"]
    stop = following["done"].squeeze(-1).clone()
    stop[:, -1] = True
    for group in groups:
        truncated = following[group.key("done")] & ~following[group.key("terminated")]
        stop |= truncated.flatten(2).any(-1)
    env = torch.arange(batch.shape[0], device=stop.device).unsqueeze(1)
    last = torch.arange(batch.shape[1], device=stop.device).expand_as(stop)
    signals = [tuple(map(group.key, SIGNALS)) for group in groups]
    if "reward" in following and SIGNALS not in signals:  # a team's, beside its agents'
        signals.append(SIGNALS)
    sums = {key: following[key].clone() for keys in signals for key in keys}
    elapsed = duration = duration_of(batch).squeeze(-1)
    for _ in range(1, n):
        moving = ~stop[env, last]
        last = last + moving
        for reward, done, terminated in signals:
            going = expand_as_right(moving, sums[done]) & ~sums[done]
            weight = expand_as_right(discount(gamma, elapsed), going)
            sums[reward] += weight * following[reward][env, last].where(going, 0)
            for flag in (done, terminated):
                sums[flag] |= going & following[flag][env, last]
        elapsed = elapsed + duration[env, last] * moving
    out = batch.exclude("collector").set("next", following[env, last].update(sums))
    out.set(STEPS, elapsed.unsqueeze(-1))
    for group in groups:
        out.set(group.key(STEPS), expand_as_right(elapsed, sums[group.key("reward")]))
    return out


class RewardScale(nn.Module):
    """Divides rewards by ``min(largest reward so far, 3 * their root mean square)``.

    So most rewards end up from -1 to 1, which SAC's first entropy weight suits, and an outlier
    does not shrink the rest to nothing. Zeros do not count, so that a rare reward and a dense one
    come out alike. Nothing is subtracted, as that would change whether it pays to end an episode.
    """

    count: Tensor
    root_mean_square: Tensor
    largest: Tensor

    def __init__(self) -> None:
        super().__init__()
        for name in ("count", "root_mean_square", "largest"):
            self.register_buffer(name, torch.zeros(()))

    def add(self, rewards: Tensor) -> None:
        paid = rewards[rewards != 0].cpu().double()
        if len(paid):
            count = float(self.count)
            squares = count * float(self.root_mean_square) ** 2 + float(paid.square().sum())
            self.count.add_(len(paid))
            self.root_mean_square.fill_((squares / (count + len(paid))) ** 0.5)
            self.largest.clamp_(min=float(paid.abs().max()))

    def forward(self, rewards: Tensor) -> Tensor:
        size = self.largest.minimum(3 * self.root_mean_square)
        return rewards / size.where(size > 0, 1)
