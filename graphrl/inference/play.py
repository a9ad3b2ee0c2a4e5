"""Play whole episodes in a batched env."""

from __future__ import annotations

from collections.abc import Callable, Collection, Generator

import torch
from tensordict import NestedKey, TensorDictBase
from torch import Tensor, nn
from torchrl.envs import EnvBase, ExplorationType, InitTracker, TransformedEnv, set_exploration_type

from graphrl.envs.base import following_state
from graphrl.policy.modes import eval_mode

Policy = Callable[[TensorDictBase], TensorDictBase]
MakeEnv = Callable[..., EnvBase]

DEFAULT_MAX_STEPS = 10_000


def play(
    env: EnvBase,
    policy: Policy,
    episodes: Tensor,
    *,
    greedy: bool,
    start: TensorDictBase | None = None,
) -> Generator[tuple[TensorDictBase, Tensor], None, None]:
    """Step until env ``i`` has finished ``episodes[i]`` episodes, with the policy in eval mode.

    Yields each step, before any reset, with a mask of the envs for which it counts. A fixed
    share per env avoids the bias of taking the first episodes to end, which are the short ones.
    ``start`` is what the env's ``reset`` gave, if the caller has made that call.
    """
    device = device_of(policy)
    mode = ExplorationType.DETERMINISTIC if greedy else ExplorationType.RANDOM
    left = episodes.clone()
    step = env.reset() if start is None else start
    with eval_mode(policy):
        while True:
            with torch.no_grad(), set_exploration_type(mode):
                if device is None or device == step["done"].device:
                    step = policy(step)
                else:
                    step = policy(step.to(device)).to(step["done"].device).clear_device_()
            step = env.step(step)
            yield step, left > 0
            left -= step["next", "done"].reshape(-1).long().cpu()
            if not (left > 0).any():
                return
            step = env.maybe_reset(following_state(env, step))


def device_of(policy: Policy) -> torch.device | None:
    """Where a policy's weights are, if it has any."""
    parameter = next(policy.parameters(), None) if isinstance(policy, nn.Module) else None
    return None if parameter is None else parameter.device


def require_playable(policy: Policy, **counts: int | None) -> None:
    if not callable(policy):
        raise TypeError(f"Expected a policy, such as run.policy; got a {type(policy).__name__}.")
    if isinstance(policy, type):
        raise TypeError(f"Expected a policy, such as run.policy; got the class {policy.__name__}.")
    for name, count in counts.items():
        if count is not None and count < 1:
            raise ValueError(f"{name} must be positive, got {count}.")


def in_keys_of(policy: Policy) -> Collection[NestedKey]:
    """What a TensorDict module reads. A plain function does not say."""
    return getattr(policy, "in_keys", ())


def with_init(env: EnvBase, in_keys: Collection[NestedKey]) -> EnvBase:
    """Track ``is_init`` for a single agent with memory. Groups have it already."""
    if "is_init" in in_keys and "is_init" not in env.full_observation_spec:
        return TransformedEnv(env, InitTracker(), auto_unwrap=False)
    return env
