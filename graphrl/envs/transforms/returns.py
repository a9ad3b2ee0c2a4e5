"""Per-agent returns, and the agents' copies of a team's reward."""

from __future__ import annotations

import torch
from tensordict import TensorDictBase
from torchrl.data import Composite, Unbounded
from torchrl.envs import EnvBase, Transform

from graphrl.agents.schema import AGENT_RETURN, EnvSchema, SlotGroup
from graphrl.specs.fields import NODE, as_key


class AgentRewardSum(Transform):
    """Sums each agent's rewards over its trajectory, into ``(group, "episode_reward")``.

    Where ``("next", group, "done")`` is true, ``("next", group, "episode_reward")`` is its
    return. Unlike TorchRL's ``RewardSum``, it also works in a loop by hand or a ``SerialEnv``.

    Args:
        group: the name of the group.

    Examples:
        >>> from graphrl.tasks import Swarm
        >>> env = Swarm(robots=5).append_transform(gr.AgentRewardSum())
        >>> env.rollout(3)["next", "agents", "episode_reward"].shape  # [time, capacity, 1]
        torch.Size([3, 5, 1])
    """

    def __init__(self, group: str = "agents") -> None:
        super().__init__()
        self._group = group
        self._key = (group, AGENT_RETURN)

    def transform_observation_spec(self, observation_spec: Composite) -> Composite:
        slots = observation_spec.get(self._group, None)
        if not isinstance(slots, Composite) or "is_init" not in slots:
            raise ValueError(f"The env has no group of slots named {self._group!r}.")
        observation_spec[self._key] = Unbounded(slots["is_init"].shape, device=slots.device)
        return observation_spec

    def _reset(self, tensordict: TensorDictBase, reset: TensorDictBase) -> TensorDictBase:
        return reset.set(self._key, torch.zeros_like(reset[self._group, "is_init"]).float())

    def _inv_call(self, tensordict: TensorDictBase) -> TensorDictBase:
        """The env refuses a sum that has outlived its agent."""
        ended = tensordict.get((self._group, "done"), None)
        if ended is None or self._key not in tensordict:
            return tensordict
        return tensordict.copy().set(self._key, tensordict[self._key].masked_fill(ended, 0))

    def _step(self, tensordict: TensorDictBase, following: TensorDictBase) -> TensorDictBase:
        group = tensordict[self._group]
        step = tensordict.select(self._group).set("next", following.select(self._group))
        going = SlotGroup((), self._group, NODE).takes_part(step)[..., None] & ~group["is_init"]
        so_far = torch.where(going, tensordict[self._key], 0)
        return following.set(self._key, so_far + following[self._group, "reward"])


class _CopyTeamReward(Transform):
    def __init__(self, group: str) -> None:
        super().__init__()
        self._key = (group, "reward")

    def _step(self, tensordict: TensorDictBase, following: TensorDictBase) -> TensorDictBase:
        copies = following["reward"].unsqueeze(-2).expand_as(following[self._key])
        return following.set(self._key, copies.clone())


def with_team_reward_copied(env: EnvBase) -> EnvBase:
    """Let a transform of a team's reward reach its agents' copies, from which most losses learn."""
    transforms = [module for module in env.modules() if isinstance(module, Transform)]
    written = {as_key(key) for transform in transforms for key in transform.out_keys or ()}
    if ("reward",) not in written:
        return env
    teams = [group for group in EnvSchema.of(env).slot_groups if group.team and group.may_wait]
    if all((team.name, "reward") in written for team in teams):
        return env
    if len(teams) > 1:
        raise ValueError(
            "A transform changes 'reward', which is the sum of the teams' rewards. Each team "
            f"learns from its own, so add {[team.key('reward') for team in teams]} to its keys."
        )
    return env.append_transform(_CopyTeamReward(teams[0].name))
