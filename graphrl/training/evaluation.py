"""Episode returns, while collecting and on demand."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from statistics import fmean
from typing import Any

import torch
from tensordict import TensorDictBase
from torch import Tensor
from torchrl.data import Composite
from torchrl.envs import EnvBase, InitTracker, TransformedEnv

from graphrl.data.layout import Layout
from graphrl.envs.play import Policy, play
from graphrl.envs.vector import vectorize


@dataclass
class Evaluation:
    """What :func:`evaluate` returns: an entry per episode in each list.

    Attributes:
        returns: the sum of all rewards. A team's reward counts once.
        lengths: the number of steps.
        agent_returns: for each group, the return of each life that ended.
        extras: for each scalar extra, its value on the last step.
    """

    returns: list[float] = field(default_factory=list)
    lengths: list[int] = field(default_factory=list)
    agent_returns: dict[str, list[float]] = field(default_factory=dict)
    extras: dict[str, list[float]] = field(default_factory=dict)

    @property
    def mean_return(self) -> float:
        return fmean(self.returns)

    def means(self) -> dict[str, float]:
        """The mean of each list, by name."""
        lives = {f"{group}/return": values for group, values in self.agent_returns.items()}
        lists = {"return": self.returns, "length": self.lengths, **lives, **self.extras}
        return {name: fmean(values) for name, values in lists.items() if values}  # type: ignore[arg-type]


class Tally:
    """Adds up the steps of a batched env into finished episodes and lives."""

    def __init__(self, env: EnvBase) -> None:
        self._groups = [g.name for g in Layout.of(env).groups if g.name is not None]
        declared = getattr(env, "_declared", None)
        rewards = env.full_reward_spec
        self._groups = [name for name in self._groups if name in rewards]
        team = declared.team if declared else self._groups if "reward" in rewards else []
        self._individual = [name for name in self._groups if name not in team]
        self._extras = [
            name
            for name, spec in env.full_observation_spec.items()
            if spec.shape == (*env.batch_size, 1)
            and not isinstance(spec, Composite)
            and getattr(spec.dtype, "is_floating_point", False)
        ]
        self._running: dict[Any, Any] = defaultdict(int)
        self._result = Evaluation()

    def add(self, following: TensorDictBase, counted: Tensor | bool = True) -> None:
        """Take the ``"next"`` entry of one step."""
        running, result = self._running, self._result
        done = following["done"].reshape(-1).cpu()
        total = following["reward"].reshape(-1).double().cpu() if "reward" in following else 0
        for name in self._groups:
            reward = following[name, "reward"].squeeze(-1).double().cpu()
            ended = done.unsqueeze(-1).expand_as(reward)
            if "done" in following[name]:
                ended = following[name, "done"].squeeze(-1).cpu()
            lives = running[name] + reward
            finished = lives[ended & torch.as_tensor(counted).unsqueeze(-1)]
            result.agent_returns.setdefault(name, []).extend(finished.tolist())
            running[name] = lives * ~ended
            total = total + reward.sum(-1) if name in self._individual else total
        returns, lengths = running[0] + total, running[1] + torch.ones_like(done, dtype=torch.int64)
        running[0], running[1] = returns * ~done, lengths * ~done
        if (over := done & counted).any():
            result.returns += returns[over].tolist()
            result.lengths += lengths[over].tolist()
            for name in self._extras:
                result.extras.setdefault(name, []).extend(following[name].cpu()[over, 0].tolist())

    def add_batch(self, batch: TensorDictBase) -> None:
        signals = [(name, signal) for name in self._groups for signal in ("reward", "done")]
        following = batch["next"].select("reward", "done", *signals, *self._extras, strict=False)
        for step in following.unbind(1):
            self.add(step)

    def take(self) -> Evaluation:
        """What has finished since the last call."""
        result, self._result = self._result, Evaluation()
        return result


def with_init(env: EnvBase, in_keys: Any) -> EnvBase:
    """Track ``is_init`` for a single agent with memory. Groups have it already."""
    if "is_init" in in_keys and "is_init" not in env.full_observation_spec:
        return TransformedEnv(env, InitTracker())
    return env


def evaluate(
    policy: Policy,
    env: Callable[..., EnvBase],
    *,
    episodes: int = 20,
    seed: int = 0,
    greedy: bool = True,
    num_envs: int = 32,
) -> Evaluation:
    """Play whole episodes. The same ``seed`` and counts give every policy the same instances.

    Args:
        policy: a function or module that writes actions into a TensorDict.
        env: an env class, or a function that makes an env. Its episodes must end.
        episodes: how many episodes to play.
        seed: seeds the envs and the policy's draws. Torch's global generator is left as it was.
        greedy: take the most likely action instead of sampling.
        num_envs: the most episodes to play at once.
    """
    if not callable(policy):
        raise TypeError(f"Expected a policy, such as run.policy; got a {type(policy).__name__}.")
    if episodes < 1:
        raise ValueError(f"episodes must be positive, got {episodes}.")
    count = min(episodes, num_envs)
    shares = (torch.arange(episodes) % count).bincount()
    with torch.random.fork_rng(
        devices=range(torch.cuda.device_count() * torch.cuda.is_initialized())
    ):
        vector = with_init(vectorize(env, count), getattr(policy, "in_keys", ()))
        try:
            torch.manual_seed(seed)
            vector.set_seed(seed)
            tally = Tally(vector)
            for step, counted in play(vector, policy, shares, greedy=greedy):
                tally.add(step["next"], counted)
        finally:
            vector.close(raise_if_closed=False)
    return tally.take()
