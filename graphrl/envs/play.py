"""Play whole episodes in a batched env."""

from __future__ import annotations

from collections.abc import Callable, Iterator

import torch
from tensordict import TensorDictBase
from torch import Tensor
from torchrl.envs import EnvBase, ExplorationType, set_exploration_type

Policy = Callable[[TensorDictBase], TensorDictBase]


def play(
    env: EnvBase, policy: Policy, episodes: Tensor, *, greedy: bool
) -> Iterator[tuple[TensorDictBase, Tensor]]:
    """Step until env ``i`` has finished ``episodes[i]`` episodes.

    Yields each step, before any reset, with a mask of the envs for which it counts. A fixed
    share per env avoids the bias of taking the first episodes to end, which are the short ones.
    """
    parameter = next(policy.parameters(), None) if isinstance(policy, torch.nn.Module) else None
    mode = ExplorationType.DETERMINISTIC if greedy else ExplorationType.RANDOM
    left = episodes.clone()
    step = env.reset()
    while True:
        with torch.no_grad(), set_exploration_type(mode):
            if parameter is None or parameter.device == step["done"].device:
                step = policy(step)
            else:
                step = policy(step.to(parameter.device)).to(step["done"].device).clear_device_()
        step = env.step(step)
        yield step, left > 0
        left -= step["next", "done"].reshape(-1).long().cpu()
        if not (left > 0).any():
            return
        following = env.step_mdp(step)
        if env._post_step_mdp_hooks is not None:
            _, following = env._post_step_mdp_hooks(step, following)
        step = env.maybe_reset(following)
