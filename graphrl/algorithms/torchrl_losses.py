"""Point TorchRL's own value estimators and losses at a group of agents."""

from __future__ import annotations

import dataclasses
from functools import partial
from typing import TypeAlias

from tensordict import TensorDictBase
from torchrl.modules.value_norm import ValueNorm
from torchrl.objectives import (
    DiscreteCQLLoss,
    DiscreteIQLLoss,
    DiscreteSACLoss,
    DQNLoss,
    KLPENPPOLoss,
    LossModule,
    QMixerLoss,
)
from torchrl.objectives.value import ValueEstimatorBase

from graphrl.agents.core import NOT_PADDING, AgentGroup
from graphrl.agents.schema import EnvLike, EnvSchema

Stock: TypeAlias = LossModule | ValueEstimatorBase

_READS_TABLES = DQNLoss | DiscreteSACLoss | DiscreteCQLLoss | DiscreteIQLLoss | QMixerLoss
_PER_AGENT = (
    *("action", "reward", "done", "terminated", "advantage", "value_target", "value"),
    *("action_value", "state_action_value", "log_prob", "sample_log_prob"),
)
_MIXED = {"action": "action", "action_value": "action_value", "local_value": "chosen_action_value"}


def set_keys(env: EnvLike, *modules: Stock, group: str | None = None) -> None:
    """Make stock value estimators and losses right for a group whose agents come and go.

    Each module then reads the group's rewards and done flags, and writes under the group. A loss
    leaves out the empty slots, and so does the normalisation of advantages. For an env with a
    single agent, TorchRL's defaults are right and nothing changes.

    Args:
        env: the env that the steps come from; in an algorithm, ``networks.env_schema``.
        modules: such as ``GAE``, ``ClipPPOLoss``, ``A2CLoss``, ``DQNLoss`` or ``SACLoss``.
        group: may be left out if the env has only one.

    Examples:
        >>> from graphrl.tasks import Swarm
        >>> from torchrl.objectives.value import GAE
        >>> env = gr.vectorize(Swarm, num_envs=2)
        >>> gae = GAE(gamma=0.9, lmbda=0.9, value_network=gr.GraphCritic(env))
        >>> gr.set_keys(env, gae)
        >>> gae(env.rollout(3))["agents", "advantage"].shape
        torch.Size([2, 3, 10, 1])
    """
    agents = EnvSchema.of(env).group(group)
    for module in modules:
        if not isinstance(module, Stock):
            raise TypeError(f"Expected a TorchRL loss or value estimator, got {module!r:.80}.")
        if isinstance(module, _READS_TABLES) and any(part.optional for part in agents.parts):
            raise TypeError(
                f"{type(module).__name__} cannot look up the value of a pass, which is stored as "
                "-1. For an optional selection, use gr.DQN or gr.SAC."
            )
    if agents.loss_mask_key is None:
        return
    for part in (part for module in modules for part in module.modules()):
        if isinstance(part, ValueEstimatorBase) and part.shifted:
            raise TypeError("A shifted estimator cannot follow agents apart. Pass shifted=False.")
        if isinstance(part, ValueNorm | KLPENPPOLoss):
            raise TypeError(
                f"{type(part).__name__} would count the empty slots in its statistics. Use "
                "ClipPPOLoss without a normaliser, or gr.PPO, which scales its values itself."
            )
    for module in modules:
        if isinstance(module, QMixerLoss):  # it learns from the root's reward, and needs no mask
            module.set_keys(**{name: agents.key(key) for name, key in _MIXED.items()})
            continue
        keys = dataclasses.asdict(module.tensor_keys)
        at_root = [name for name in _PER_AGENT if isinstance(keys.get(name), str)]
        module.set_keys(**{name: agents.key(keys[name]) for name in at_root})
        if isinstance(module, LossModule):
            module.loss_mask_key = agents.loss_mask_key
        if normalizes := getattr(module, "normalize_advantage", False):
            module.normalize_advantage = False
        module.register_forward_pre_hook(partial(_prepare, agents, normalizes), with_kwargs=True)
        if getattr(module, "average_gae", False):
            module.average_gae = False
            module.register_forward_hook(partial(_normalized, agents))


def _prepare(
    group: AgentGroup, normalizes: bool, module: Stock, args: tuple, kwargs: dict
) -> tuple[tuple, dict] | None:
    steps = args[0] if args else kwargs["tensordict"]
    if ("next", *group.key("id")) in steps.keys(True):
        group.fill_signals(steps)
        real = steps.get(NOT_PADDING, ...)
        if _estimates_values(module, steps) and group.waits(steps)[real].any():
            raise ValueError(
                f"{group.label} has agents that wait for their turn. {type(module).__name__} "
                "would rely on their values, which no TorchRL loss trains. Use gr.PPO or gr.DQN."
            )
    return ((_normalized(group, module, args, steps.copy()),), {}) if normalizes else None


def _estimates_values(module: Stock, steps: TensorDictBase) -> bool:
    """An estimator does, and so does a loss that has one and is not given advantages."""
    if isinstance(module, ValueEstimatorBase):
        return True
    advantage = getattr(module.tensor_keys, "advantage", None)
    is_given = advantage is not None and steps.get(advantage, None) is not None
    return module.default_value_estimator is not None and not is_given


def _normalized(
    group: AgentGroup, module: Stock, args: object, steps: TensorDictBase
) -> TensorDictBase:
    """Give the advantages mean 0 and deviation 1 over those who count, and zeros elsewhere."""
    key, counted = module.tensor_keys.advantage, group.counts_in_loss(steps).unsqueeze(-1)
    if (values := steps.get(key, None)) is None:
        raise KeyError(f"{key} is missing. To normalise it, call the value estimator first.")
    if counted.any():
        values = (values - values[counted].mean()) / (values[counted].std(correction=0) + 1e-6)
    return steps.set(key, values.where(counted, 0))
