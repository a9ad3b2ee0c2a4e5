"""Double DQN, VDN and QMIX, on TorchRL's ``DQNLoss`` and ``QMixerLoss``."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

from tensordict import NestedKey, TensorDictBase
from tensordict.nn import TensorDictModule, TensorDictModuleBase
from torch import Tensor
from torchrl.objectives import LossModule, ValueEstimators

from graphrl.agents.groups import AgentGroup, SlotGroup
from graphrl.algorithms.base import Learner, metric_names
from graphrl.algorithms.networks import Networks, join_actors
from graphrl.algorithms.off_policy import OffPolicy, OffPolicyLearner, bind
from graphrl.algorithms.option_losses import OptionDQNLoss, OptionQMixerLoss
from graphrl.policy.mixers import SumMixer
from graphrl.policy.q import one_choice
from graphrl.settings import require_range


@dataclass(frozen=True, kw_only=True)
class DQN(OffPolicy):
    """Double DQN with n-step returns, for one discrete choice per agent.

    The agents of a group share their weights and learn from their own rewards.

    Args:
        frames_per_batch: env steps collected between updates, over all envs.
        lr: Adam's learning rate.
        anneal_lr: lower the learning rate linearly to zero.
        gamma: the discount.
        max_grad_norm: gradients are clipped to this norm; 0 turns clipping off.
        shared_groups: all groups use one encoder.
        minibatch_size: env steps per gradient step.
        updates: gradient steps per batch.
        buffer_size: env steps kept for replay.
        warmup_frames: env steps collected before the first update.
        n_steps: the most rewards in one target. A target stays within its batch.
        tau: how far the target network moves at each gradient step.
        prioritized: replay steps with a large TD error more often.
        eps_init: the chance of a random legal action at first.
        eps_end: that chance after annealing.
        eps_fraction: the share of the run over which it anneals.

    Examples:
        >>> from graphrl.tasks import MaxCut
        >>> dqn = gr.DQN(frames_per_batch=32, warmup_frames=0, updates=1)
        >>> "train/loss" in gr.train(MaxCut, dqn, frames=64, validations=0).metrics
        True
    """

    name = "dqn"
    action_kinds = ("categorical", "selection")
    takes_turns: ClassVar[bool] = True

    eps_init: float = 1.0
    eps_end: float = 0.05
    eps_fraction: float = 0.3

    def __post_init__(self) -> None:
        super().__post_init__()
        require_range(self, 0, 1, "eps_init", "eps_end")
        require_range(self, 1e-9, 1, "eps_fraction")

    def check_groups(self, groups: Sequence[AgentGroup]) -> None:
        for group in groups:
            one_choice(group, type(self).__name__)
        super().check_groups(groups)

    def make_actor(self, networks: Networks, group: AgentGroup) -> TensorDictModuleBase:
        return networks.q(group, share="policy").policy()

    def make_learner(self, networks: Networks, actors: list[TensorDictModuleBase]) -> Learner:
        return DQNLearner(self, networks, actors)


@dataclass(frozen=True, kw_only=True)
class VDN(DQN):
    """Team Q-learning for one group: the team's value is the sum of its agents'.

    The team earns the root reward, or else the sum of its agents' rewards. An agent that
    is truncated leaves the team, as one that terminates does. The arguments are those of
    :class:`DQN`.

    Examples:
        >>> from graphrl.tasks import Routing
        >>> vdn = gr.VDN(frames_per_batch=8, warmup_frames=0, updates=1)
        >>> run = gr.train(Routing, vdn, frames=16, num_envs=2, validations=0)
    """

    name = "vdn"
    takes_turns = False

    def check_groups(self, groups: Sequence[AgentGroup]) -> None:
        names = [group.name for group in groups if isinstance(group, SlotGroup)]
        if len(names) != 1 or len(groups) != 1:
            raise ValueError(
                f"{type(self).__name__} mixes one group of agents, and this env has "
                f"{names or 'a single agent'}. Use DQN, or make all groups but one fixed."
            )
        super().check_groups(groups)

    def make_learner(self, networks: Networks, actors: list[TensorDictModuleBase]) -> Learner:
        return VDNLearner(self, networks, actors)


@dataclass(frozen=True, kw_only=True)
class QMIX(VDN):
    """As :class:`VDN`, with a learned monotonic mixer that takes any number of agents.

    Examples:
        >>> from graphrl.tasks import Routing
        >>> qmix = gr.QMIX(frames_per_batch=8, warmup_frames=0, updates=1)
        >>> run = gr.train(Routing, qmix, frames=16, num_envs=2, validations=0)
    """

    name = "qmix"

    def make_learner(self, networks: Networks, actors: list[TensorDictModuleBase]) -> Learner:
        return QMIXLearner(self, networks, actors)


class DQNLearner(OffPolicyLearner):
    algorithm: DQN

    def __init__(
        self, algorithm: DQN, networks: Networks, actors: list[TensorDictModuleBase]
    ) -> None:
        super().__init__(algorithm, networks, actors)
        self._exploring = [actor.q.policy(algorithm.eps_init) for actor in actors]
        self.explorer = join_actors(self._exploring)
        self.metric_names = metric_names(networks.groups, "loss")
        # The groups that were seen to wait. In the others, an agent that does not act is truncated,
        # and is worth its best action.
        self._taking_turns: set[str | None] = set()

    def make_loss(
        self, networks: Networks, group: AgentGroup, actor: TensorDictModuleBase
    ) -> LossModule:
        loss = OptionDQNLoss(
            actor.q, loss_function="smooth_l1", double_dqn=True, action_space="categorical"
        )
        loss.set_keys(value=group.key("chosen_action_value"))
        return bind(loss, group, self.algorithm.gamma, "action_value")

    def counted(self, group: AgentGroup, steps: TensorDictBase) -> Tensor:
        if group.name in self._taking_turns:
            return group.is_present(steps)
        return super().counted(group, steps)

    def compute_loss(self, loss: LossModule, group: AgentGroup, sample: TensorDictBase) -> Tensor:
        if group.name in self._taking_turns:
            loss.turns, loss.loss_mask_key = True, group.key("counted")
            sample[loss.loss_mask_key] = self.counted(group, sample)
        value: Tensor = loss(sample)["loss"]
        sample["td_error"] = sample["td_error"].sqrt()  # these losses give its square
        self.report(group, loss=value)
        return value

    def update(self, batch: TensorDictBase, progress: float) -> None:
        algorithm = self.algorithm
        left = max(1 - progress / algorithm.eps_fraction, 0)
        epsilon = algorithm.eps_end + (algorithm.eps_init - algorithm.eps_end) * left
        for actor in self._exploring:
            actor.epsilon.fill_(epsilon)
        self._taking_turns |= {group.name for group in self.learning if group.waits(batch).any()}
        super().update(batch, progress)
        self.report(epsilon=epsilon)

    def extra_state(self) -> tuple[dict[str, Any], dict[str, Tensor]]:
        values, tensors = super().extra_state()
        return values | {"turns": sorted(map(str, self._taking_turns))}, tensors

    def load_extra_state(self, values: dict[str, Any], tensors: dict[str, Tensor]) -> None:
        super().load_extra_state(values, tensors)
        self._taking_turns = set(values.get("turns", ()))


class VDNLearner(DQNLearner):
    def make_mixer(self, networks: Networks, group: AgentGroup) -> TensorDictModule:
        return SumMixer(group)

    def make_loss(
        self, networks: Networks, group: AgentGroup, actor: TensorDictModuleBase
    ) -> LossModule:
        mixer = self.make_mixer(networks, group)
        loss = OptionQMixerLoss(
            actor.q, mixer, loss_function="smooth_l1", action_space="categorical"
        )
        loss.set_keys(
            local_value=group.key("chosen_action_value"),
            action_value=group.key("action_value"),
            action=group.key("action"),
        )
        loss.make_value_estimator(ValueEstimators.TD0, gamma=self.algorithm.gamma)
        return loss

    def reward_key(self, group: AgentGroup) -> NestedKey:
        return "reward"

    def transitions(self, batch: TensorDictBase) -> TensorDictBase:
        (group,), following = self.learning, batch["next"]
        own = following.get(group.key("reward"), None)
        # Beside a fixed group, the root's reward may count that group's too.
        if own is not None and ("reward" not in following or len(self.env_schema.groups) > 1):
            reward = own.sum(-2)
            if group.team:
                reward = reward / group.acts(batch).sum(-1, keepdim=True).clamp(min=1)
            batch = batch.copy().set(("next", "reward"), reward)
        return super().transitions(batch)


class QMIXLearner(VDNLearner):
    def make_mixer(self, networks: Networks, group: AgentGroup) -> TensorDictModule:
        return networks._mixer(group)
