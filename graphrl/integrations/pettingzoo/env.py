"""A PettingZoo env as a graph env."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence

import gymnasium
from gymnasium import spaces
from pettingzoo import AECEnv

from graphrl.envs.graph_env import GraphEnv
from graphrl.integrations.pettingzoo.adapter import STATE, MaskOf, ParallelAdapter
from graphrl.integrations.pettingzoo.observations import (
    AgentGraph,
    BuiltGraph,
    Edges,
    GraphSource,
    Members,
    NodeOf,
    Observations,
    PettingZooEnv,
    SpaceGraph,
)
from graphrl.integrations.pettingzoo.turns import TurnsAdapter
from graphrl.settings import require_function
from graphrl.specs.graph import BaseGraphSpec
from graphrl.specs.leaves import AgentId


def from_pettingzoo(
    env: PettingZooEnv,
    edges: Edges | Callable[[Observations], Edges] | None = None,
    *,
    edge_features: int = 0,
    undirected: bool = False,
    node: NodeOf | None = None,
    extras: Sequence[str] = (),
    costs: Sequence[str] = (),
    groups: Mapping[str, Collection[AgentId]] | None = None,
    state: bool = False,
    spec: BaseGraphSpec | None = None,
    graph: Callable[[Observations], object] | None = None,
    mask: MaskOf | None = None,
) -> GraphEnv:
    """Wrap a PettingZoo env. Agents may leave and join, and keep their names as ids.

    An ``"action_mask"`` in an observation or an ``info`` is obeyed. It has the form that the
    action space's ``sample`` takes, or is one row of flags. In a turn-based (AEC) env each turn is
    a step, on which the other agents wait.

    Args:
        env: the env. ``set_seed`` seeds its next reset, modulo 2**31.
        edges: ``(source, target)`` pairs of names or of places in ``possible_agents``, a
            ``[2, E]`` array or tensor of places, or a function from the observations to one of
            these. Each agent is a node whose ``x`` is its flattened observation, which only edges
            pass on. An edge with an absent end is left out. Several groups become node types,
            joined by ``"to"`` edges.
        edge_features: if not 0, each edge is ``(source, target, features)`` of this width.
        undirected: each edge also goes the other way.
        node: instead of ``edges``, for an env whose ``state_space``, or else each observation
            space, is a ``spaces.Graph``: a function from an agent and its observation to its row.
        extras: keys of the agents' ``info`` to log and evaluate. Each is one number. An episode's
            value is the mean over the agents of the last that each reported, or else NaN.
        costs: keys of ``info`` that hold a step's cost, as in :class:`Outcome`. It is the sum over
            the agents, or in a turn-based env that of the agent that has just acted.
        groups: the agents of each group, which share a policy. By default, agents with equal spaces
            form a group: ``"agents"`` if there is one, else named after the agents
            (``"adversary"`` for ``adversary_0``).
        state: add the env's flattened ``state()`` as the context field ``"state"``. To keep it from
            the actors, train with ``critic_only=["state"]``.
        spec: the spec of what ``graph`` returns. In a heterogeneous one, each group sits on the
            node type of its name.
        graph: instead of ``edges``, a function from the observations by agent to a dict of arrays,
            a PyG graph or a NetworkX graph. ``node`` then gives each agent's row or label there.
        mask: for a mask in another place or form, a function from an agent, its observation and its
            ``info`` to the mask, or to None if all is allowed.

    Returns:
        A :class:`GraphEnv` with groups of agents, which steps ``env``.

    Examples:
        >>> from mpe2 import simple_spread_v4
        >>> edges = [("agent_0", "agent_1"), ("agent_1", "agent_2")]
        >>> env = gr.from_pettingzoo(simple_spread_v4.parallel_env(), edges, undirected=True)
        >>> env.reset()["graph", "edge_index"].shape
        torch.Size([2, 4])
    """
    _require_pettingzoo_env(env)
    require_function("graph", graph, "observations")
    require_function("node", node, "agent", "observation")
    members = Members(env, groups)
    context = {STATE: _state_width(env)} if state and graph is None else {}
    source: GraphSource
    if graph is not None or spec is not None:
        has_other_graph = edges is not None or edge_features or undirected or state
        if graph is None or spec is None or node is None or has_other_graph:
            raise ValueError(
                "graph= is a function of the observations, and needs spec= and node=. It does not "
                "go with edges=, edge_features=, undirected= or state=."
            )
        source = BuiltGraph(spec, graph, node)
    elif edges is not None and node is None:
        source = AgentGraph(members, edges, edge_features, undirected, context)
    elif node is not None and edges is None:
        source = SpaceGraph(env, members, node, context)
    else:
        raise ValueError(
            "Pass either edges= (pairs of names, or a function of the observations) or, if the env "
            "has a Graph space, node= (a function from an agent and its observation to its row). "
            "For any other graph, pass spec=, graph= and node=."
        )
    adapter = TurnsAdapter if isinstance(env, AECEnv) else ParallelAdapter
    return adapter(env, members, source, extras, costs, state, mask)


def _require_pettingzoo_env(env: PettingZooEnv) -> None:
    if isinstance(env, gymnasium.Env) and not hasattr(env, "possible_agents"):
        raise TypeError(
            "This is a Gymnasium env. Use from_gymnasium, with edges= if it has several agents."
        )
    if isinstance(env, type) or not hasattr(env, "step"):
        raise TypeError(f"Expected an instance of a PettingZoo env, got {env!r}.")
    if len(getattr(env, "possible_agents", ())) == 0:
        raise TypeError(
            f"{type(env).__name__} has no possible_agents. Set it in the constructor, to a list of "
            "every agent that can appear: the groups and their capacities come from it."
        )


def _state_width(env: PettingZooEnv) -> int:
    space = getattr(env, "state_space", None)
    if not isinstance(space, spaces.Space) or not space.is_np_flattenable:
        raise ValueError(
            f"state=True needs a state_space of numbers, such as a Box, and the env has {space}."
        )
    return int(spaces.flatdim(space))
