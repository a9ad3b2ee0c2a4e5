"""What an env's author declares and returns, and how its plain values are read."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass
from numbers import Real
from typing import Any, Literal

import numpy as np
from torch import Tensor
from torchrl.data import TensorSpec

from graphrl.specs.fields import Key, as_array


@dataclass(frozen=True)
class Agents:
    """A group of agents with the same kind of observation and action.

    Args:
        action: what one agent does: a TorchRL spec, ``SelectNode``, ``SelectEdge`` or a dict,
            list or tuple of these and of ``After``.
        capacity: the most agents that are present at once.
        node_type: in a heterogeneous graph, the type of node that the agents sit on.
        observation: the width or spec of each agent's own features, or a dict of these by name.
        reward: ``"individual"`` for a reward by id, ``"team"`` for one number that all share.

    Examples:
        Up to eight cars, each of which picks a road out of its node and sees its own fuel:

        >>> cars = gr.Agents(gr.SelectEdge(), capacity=8, observation={"fuel": 1})
    """

    action: Any
    capacity: int
    _: KW_ONLY
    node_type: str | None = None
    observation: int | TensorSpec | Mapping[str, Any] | None = None
    reward: Literal["individual", "team"] = "individual"

    def __post_init__(self) -> None:
        if not isinstance(self.capacity, int) or self.capacity < 1:
            raise ValueError(f"capacity must be a positive int, got {self.capacity!r}.")
        if self.reward not in ("individual", "team"):
            raise ValueError(f"reward must be 'individual' or 'team', got {self.reward!r}.")


@dataclass
class Observation:
    """What ``observe`` returns. With several groups, all that is by id is nested by group.

    Args:
        graph: a dict of arrays, tensors or lists, a PyG ``Data`` or ``HeteroData``, or a NetworkX
            graph. In a ``GraphEnv``, None stands for an empty graph once the episode has
            terminated.
        agents: the node of each present agent, by id: its row, or its label in a NetworkX graph.
        features: each agent's own features, by id; a dict for each if a dict was declared.
        action_mask: which values of a categorical action are legal: by id in a group, and by
            part in a dict action. For an optional selection it is one flag: whether passing is
            legal. What is left out is legal.
        extras: the values of the env's ``extras``, by name.
        acting: the set of ids whose turn it is; by default all. The others wait: they take no
            action, but may be rewarded or ended.

    Examples:
        Three nodes with two features each, the edges 0 to 1 and 1 to 2, and one agent on node 2:

        >>> graph = {"x": [[0, 1], [1, 1], [2, 0]], "edge_index": [[0, 1], [1, 2]]}
        >>> observation = gr.Observation(graph, agents={"ada": 2})
    """

    graph: Any
    agents: Mapping[Any, Any] | None = None
    _: KW_ONLY
    features: Mapping[Any, Any] | None = None
    action_mask: Any = None
    extras: Mapping[str, Any] | None = None
    acting: Any = None


@dataclass
class Outcome:
    """What ``act`` returns. With several groups, all that is by id is nested by group.

    Args:
        reward: a number for a single agent or a team, else by id. A missing reward is 0.
        terminated: True ends the episode; a set of ids ends those agents.
        truncated: the same for an end that says nothing of the future, such as a time limit.
            A truncated agent must be in the next observation, where its value is read.

    Examples:
        >>> single = gr.Outcome(reward=1.0, terminated=True)
        >>> by_agent = gr.Outcome(reward={"ada": 1.0, "bo": -0.5}, terminated={"ada"})
    """

    reward: Any = None
    terminated: Any = False
    truncated: Any = False


def require_observation(seen: object) -> None:
    if not isinstance(seen, Observation):
        raise TypeError(
            f"observe() must return an Observation, got {type(seen).__name__}. "
            "Wrap the graph: Observation(graph)."
        )


def needs_agents(name: str) -> ValueError:
    return ValueError(f"{name} is for envs with agents=; this one has a single agent.")


def require_single_agent(seen: Observation) -> None:
    for name in ("agents", "features", "acting"):
        if getattr(seen, name) is not None:
            raise needs_agents(f"Observation.{name}")


def require_outcome(outcome: object) -> None:
    if not isinstance(outcome, Outcome):
        raise TypeError(f"act() must return an Outcome, got {type(outcome).__name__}.")


def as_reward(reward: Any) -> float:
    """One reward as a float. The caller starts an error's text with the receiver's name."""
    try:
        number = float(reward.item() if hasattr(reward, "item") else reward)
    except (TypeError, ValueError, RuntimeError):
        number = math.nan
    if not abs(number) < 3e38:  # beyond float32
        raise ValueError(f"a reward must be one finite number, got {reward!r}.")
    return number


def read_reward(reward: object, receiver: str = "Outcome.reward") -> float:
    """As :func:`as_reward`, where None stands for 0."""
    try:
        return 0.0 if reward is None else as_reward(reward)
    except ValueError as error:
        raise ValueError(f"{receiver}: {error}") from None


def read_end(flag: object, name: str, expected: str = "a bool") -> bool:
    """One episode's ``terminated`` or ``truncated``."""
    if type(flag) in (bool, np.bool_):
        return bool(flag)
    if isinstance(flag, Tensor | np.ndarray) and flag.shape in ((), (1,)):
        if isinstance(flag.item(), bool):
            return bool(flag)
    if isinstance(flag, Real) and flag in (0, 1):
        return bool(flag)
    raise ValueError(f"Outcome.{name} must be {expected}, got {flag!r:.100}.")


def read_mask(mask: object, path: Key, shape: tuple[int, ...] | None, who: str) -> np.ndarray:
    """An author's mask as booleans. ``shape`` is None if that part of the action takes none."""
    if shape is None:
        raise ValueError(
            f"{who}: action_mask is for categorical actions and optional selections, and "
            f"{'.'.join(('action', *path))!r} is not one. A selection names a field of "
            "the graph instead, as in SelectNode(mask='free'). For an action with parts, give a "
            "dict with a mask by part."
        )
    array = as_array(mask) if isinstance(mask, Tensor) else np.asarray(mask)
    flags = array.dtype == bool or np.isin(array, (0, 1)).all()
    if not flags or array.squeeze().shape != tuple(size for size in shape if size != 1):
        hint = " That of a selection says only whether it may pass." if shape[-1] == 1 else ""
        raise ValueError(
            f"{who}: expected an action_mask of booleans with shape {list(shape)}, "
            f"got {mask!r:.80}.{hint}"
        )
    return array.reshape(shape).astype(bool)
