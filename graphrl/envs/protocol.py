"""What an env's author declares and returns."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass
from typing import Any, Literal

from torchrl.data import TensorSpec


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
