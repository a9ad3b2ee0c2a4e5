"""Hand a caller's instances to an env, and read back the actions that it got."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from torchrl.envs import EnvBase

from graphrl.envs.batched.env import BatchedGraphEnv
from graphrl.envs.python.adapter import Adapter
from graphrl.envs.python.env import GraphEnv
from graphrl.envs.stepper import Instance
from graphrl.envs.vectorize import bare_envs


def require_takes_instances(env: EnvBase) -> None:
    """Refuse a bare env that does not have the parameter for instances."""
    name = type(env).__name__
    if isinstance(env, Adapter):
        raise TypeError(
            "An adapted env takes no instances. Let the wrapped env choose among them in its "
            "reset(), or write it as a GraphEnv."
        )
    if isinstance(env, GraphEnv):
        if not env._takes_instances:
            raise TypeError(
                f"{name} takes no instances. Define new_episode(self, instance=None), and start "
                "from the instance when there is one."
            )
    elif isinstance(env, BatchedGraphEnv):
        if not env._takes_instances:
            raise TypeError(
                f"{name} takes no instances. Define new_episodes(self, which, instances=None), "
                "which then gets one for each true entry of which."
            )
    else:
        raise TypeError(f"Only a GraphEnv or a BatchedGraphEnv takes instances, not a {name}.")


def give(vector: EnvBase, pick: Callable[[int], Instance], *, keep_actions: bool = False) -> None:
    """From now on, a new episode at place ``i`` of a vectorized env starts from ``pick(i)``."""
    for number, env in enumerate(bare_envs(vector)):
        require_takes_instances(env)
        env._start_from(partial(_pick_from, pick, number * env.numel()), keep_actions)


def _pick_from(pick: Callable[[int], Instance], first: int, place: int) -> Instance:
    return pick(first + place)


def give_in_turn(vector: EnvBase, stream: Iterator[Instance]) -> None:
    give(vector, lambda place: next(stream))


def actions_taken(env: GraphEnv | BatchedGraphEnv, index: int) -> list[Any]:
    """The actions of a bare env's latest episode, as a ``GraphEnv`` gets them.

    The env must have got its instances from :func:`give` with ``keep_actions``.
    """
    return env._actions_taken(index)
