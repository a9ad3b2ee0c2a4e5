"""Play whole episodes in a batched env."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Collection, Generator

import torch
from tensordict import NestedKey, TensorDictBase
from torch import Tensor, nn
from torchrl.envs import EnvBase, InitTracker, TransformedEnv

from graphrl.agents.as_json import dump_action
from graphrl.agents.fit import require_fit
from graphrl.agents.schema import EnvSchema
from graphrl.envs.base import following_state
from graphrl.policy.policy import policies_in
from graphrl.policy.probing import eval_mode
from graphrl.policy.steps import FlatSteps, PolicyLike, call

MakeEnv = Callable[..., EnvBase]

DEFAULT_MAX_STEPS = 10_000


def play(
    env: EnvBase,
    policy: PolicyLike,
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
    left = episodes.clone()
    step = env.reset() if start is None else start
    with eval_mode(policy):
        while True:
            home = step["done"].device
            if device is None or device == home:
                step = act(policy, step, greedy=greedy)
            else:
                step = act(policy, step.to(device), greedy=greedy).to(home).clear_device_()
            step = env.step(step)
            yield step, left > 0
            left -= step["next", "done"].reshape(-1).long().cpu()
            if not (left > 0).any():
                return
            step = env.maybe_reset(following_state(env, step))


@torch.no_grad()
def act(
    policy: PolicyLike, step: TensorDictBase, *, greedy: bool, wants_log_prob: bool = True
) -> TensorDictBase:
    return call(policy, FlatSteps(step, wants_log_prob=wants_log_prob), explore=not greedy).steps


def device_of(policy: PolicyLike) -> torch.device | None:
    """Where a policy's weights are, if it has any."""
    parameter = next(policy.parameters(), None) if isinstance(policy, nn.Module) else None
    return None if parameter is None else parameter.device


def require_playable(policy: PolicyLike, **counts: int | None) -> None:
    if not callable(policy):
        raise TypeError(f"Expected a policy, such as run.policy; got a {type(policy).__name__}.")
    if isinstance(policy, type):
        raise TypeError(f"Expected a policy, such as run.policy; got the class {policy.__name__}.")
    for name, count in counts.items():
        if count is not None and count < 1:
            raise ValueError(f"{name} must be positive, got {count}.")


def require_policy_fits(policy: PolicyLike, env_schema: EnvSchema) -> None:
    """Refuse a policy for another env. One with other bounds or masks can play, so that warns."""
    for network in policies_in(policy):
        require_fit(network.env_schema, env_schema, "The policy")
        built_for, found = (
            dump_action(network.group),
            dump_action(env_schema.group(network.group.name)),
        )
        if built_for != found:
            warnings.warn(
                "The policy was built for another action than this env's, and keeps to its own "
                f"bounds and masks. It has {built_for}, and the env has {found}.",
                stacklevel=3,
            )


def in_keys_of(policy: PolicyLike) -> Collection[NestedKey]:
    """What a TensorDict module reads. A plain function does not say."""
    return getattr(policy, "in_keys", ())


def with_init(env: EnvBase, in_keys: Collection[NestedKey]) -> EnvBase:
    """Track ``is_init`` for a single agent with memory. Groups have it already."""
    if "is_init" in in_keys and "is_init" not in env.full_observation_spec:
        return TransformedEnv(env, InitTracker(), auto_unwrap=False)
    return env
