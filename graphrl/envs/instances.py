"""Hand a caller's instances to an env, and read back the actions that it got."""

from __future__ import annotations

import copy
import inspect
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor
from torchrl.envs import EnvBase

from graphrl.agents.legal import PASS
from graphrl.envs.base import element_array
from graphrl.envs.batched.env import BatchedGraphEnv
from graphrl.envs.python.adapter import Adapter
from graphrl.envs.python.env import GraphEnv
from graphrl.envs.vectorize import bare_envs
from graphrl.specs.fields import Key


@dataclass
class GivenInstances:
    """What an env takes its episodes from while a caller gives it instances.

    Attributes:
        pick: gives the instance of a new episode, from the episode's place in the whole batch.
        first: the place of this env's first episode.
        keeps_actions: whether to fill ``actions``.
        actions: one for each step so far. In a ``BatchedGraphEnv``, the action's leaves by key.
    """

    pick: Callable[[int], Any]
    first: int
    keeps_actions: bool
    actions: list[Any] = field(default_factory=list)

    def new_episode(self, env: Any) -> None:
        self.actions = []
        # A copy, as an env in plain Python often keeps its state in the instance.
        env.new_episode(instance=copy.deepcopy(self.pick(self.first)))

    def new_episodes(self, env: Any, which: Tensor) -> None:
        places = which.nonzero()[:, 0].tolist()
        env.new_episodes(which, instances=[self.pick(self.first + place) for place in places])


def require_takes_instances(env: EnvBase) -> None:
    """Refuse a bare env that does not have the parameter for instances."""
    name = type(env).__name__
    if isinstance(env, Adapter):
        raise TypeError(
            "An adapted env takes no instances. Let the wrapped env choose among them in its "
            "reset(), or write it as a GraphEnv."
        )
    if isinstance(env, GraphEnv):
        if "instance" not in inspect.signature(env.new_episode).parameters:
            raise TypeError(
                f"{name} takes no instances. Define new_episode(self, instance=None), and start "
                "from the instance when there is one."
            )
    elif isinstance(env, BatchedGraphEnv):
        if "instances" not in inspect.signature(env.new_episodes).parameters:
            raise TypeError(
                f"{name} takes no instances. Define new_episodes(self, which, instances=None), "
                "which then gets one for each true entry of which."
            )
    else:
        raise TypeError(f"Only a GraphEnv or a BatchedGraphEnv takes instances, not a {name}.")


def give(vector: EnvBase, pick: Callable[[int], Any], *, keep_actions: bool = False) -> None:
    """From now on, a new episode at place ``i`` of a vectorized env starts from ``pick(i)``."""
    for number, env in enumerate(bare_envs(vector)):
        require_takes_instances(env)
        runner = env._episode if isinstance(env, GraphEnv) else env._batched_episodes
        runner.given = GivenInstances(pick, number * env.numel(), keep_actions)


def give_in_turn(vector: EnvBase, stream: Iterator[Any]) -> None:
    give(vector, lambda place: next(stream))


def actions_taken(env: EnvBase, index: int) -> list[Any]:
    """The actions of a bare env's episode on a given instance, as a ``GraphEnv`` gets them."""
    if isinstance(env, GraphEnv):
        assert env._episode.given is not None
        return list(env._episode.given.actions)
    episodes, declared = env._batched_episodes, env._declared
    (group,) = declared.env_schema.groups
    actions = []
    for leaves in episodes.given.actions[-int(episodes._steps[index]) :]:
        by_path: dict[Key, Any] = {}
        for part in group.parts:
            value = _plain(leaves["action", *part.path][index])
            skipped = part.dependence is not None and by_path[part.dependence.earlier.path] is None
            passed = part.points_at is not None and value == PASS
            by_path[part.path] = None if skipped or passed else value
        actions.append(declared.as_declared(group, by_path))
    return actions


def _plain(value: Any) -> Any:
    array = element_array(value)
    return array.copy() if array.shape else array.item()
