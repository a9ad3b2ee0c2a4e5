"""The reward and the done flags of each agent, whatever the env reports."""

from __future__ import annotations

from tensordict import TensorDictBase
from torch import Tensor

from graphrl.actions.env_schema import AgentGroup


def agent_signals(following: TensorDictBase, group: AgentGroup) -> dict[str, Tensor]:
    """``reward``, ``done`` and ``terminated`` from a ``"next"`` entry, ``[*batch, slots, 1]`` each.

    A group without a reward of its own gets the root's. The end of an episode ends every
    trajectory in it, also where a transform such as ``StepCounter`` ended it at the root alone.
    """
    if group.name is None:
        signals = {name: following[name] for name in ("reward", "done", "terminated")}
        return signals | {"reward": signals["reward"].float()}
    slots = following[group.name]
    going = slots["mask"].unsqueeze(-1)
    if "is_init" in slots.keys():  # a newcomer did not act on this step
        going = going & ~slots["is_init"]

    def from_root(name: str) -> Tensor:
        return following[name].reshape(*following.batch_size, 1, 1).expand(going.shape)

    reward = slots["reward"] if "reward" in slots.keys() else from_root("reward")
    signals = {"reward": reward.float()}
    if "done" not in slots.keys():  # then a reward counts for whoever was in the slot
        return signals | {name: from_root(name) for name in ("done", "terminated")}
    going = going & ~slots["done"]
    return signals | {
        name: slots[name] | going & from_root(name) for name in ("done", "terminated")
    }


def fill_signals(batch: TensorDictBase, group: AgentGroup) -> None:
    """Write :func:`agent_signals` under ``"next"``, where TorchRL's losses read them."""
    following = batch["next"]
    for name, value in agent_signals(following, group).items():
        following.set(group.key(name), value)
