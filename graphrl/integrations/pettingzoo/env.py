"""``gr.from_pettingzoo``."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

from graphrl.envs.python.env import GraphEnv
from graphrl.extras import needs

with needs("pettingzoo"):
    from pettingzoo import AECEnv

from graphrl.integrations import spaces as bridge
from graphrl.integrations.infos import InfoExtras
from graphrl.integrations.pettingzoo.adapter import STATE
from graphrl.integrations.pettingzoo.edges import Edges
from graphrl.integrations.pettingzoo.graphs import AgentGraph, BuiltGraph, GraphSource, OwnGraph
from graphrl.integrations.pettingzoo.members import Members
from graphrl.integrations.pettingzoo.parallel import ParallelAdapter
from graphrl.integrations.pettingzoo.turns import TurnsAdapter
from graphrl.specs.graph import BaseGraphSpec


def from_pettingzoo(
    env: Any,
    edges: Edges | Callable[[dict[Any, Any]], Edges] | None = None,
    *,
    edge_features: int = 0,
    undirected: bool = False,
    node: Callable[[Any, Any], int] | None = None,
    extras: Sequence[str] = (),
    groups: Mapping[str, Collection[Any]] | None = None,
    state: bool = False,
    spec: BaseGraphSpec | None = None,
    graph: Callable[[dict[Any, Any]], Any] | None = None,
) -> GraphEnv:
    """Wrap a PettingZoo env. Agents may leave and join, and keep their names as ids.

    An ``"action_mask"`` in an observation or an ``info`` is obeyed, and so is a method
    ``action_masks()`` or ``action_masks(agent)``. In a turn-based (AEC) env each turn is a step,
    on which the other agents wait.

    Args:
        env: the env. ``set_seed`` seeds its next reset, modulo 2**31.
        edges: ``(source, target)`` pairs of names or of places in ``possible_agents``, a
            ``[2, E]`` array or tensor of places, or a function from the observations to one of
            these. Each agent is a node whose ``x`` is its flattened observation. An edge with an
            absent end is left out. Several groups become node types, joined by ``"to"`` edges.
        edge_features: if not 0, each edge is ``(source, target, features)`` of this width.
        undirected: each edge also goes the other way.
        node: instead of ``edges``, for an env whose ``state_space``, or else each observation
            space, is a ``spaces.Graph``: a function from an agent and its observation to its row.
        extras: keys of the agents' ``info`` to log and evaluate. Each is one number. An episode's
            value is the mean over the agents of the last that each reported.
        groups: the agents of each group, which share a policy. By default, agents with equal spaces
            form a group: ``"agents"`` if there is one, else named after the agents
            (``"adversary"`` for ``adversary_0``).
        state: add the env's flattened ``state()`` as the context field ``"state"``. To keep it from
            the actors, train with ``critic_only=["state"]``.
        spec: the spec of what ``graph`` returns. In a heterogeneous one, each group sits on the
            node type of its name.
        graph: instead of ``edges``, a function from the observations by agent to a dict of arrays,
            a PyG graph or a NetworkX graph. ``node`` then gives each agent's row or label there.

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
    if graph is not None or spec is not None:
        needed = {"graph": graph, "spec": spec, "node": node}
        barred = {"edge_features": edge_features, "undirected": undirected, "state": state}
        _require_built_graph(needed, {"edges": edges is not None, **barred})
    elif (edges is None) == (node is None):
        raise ValueError(
            "Pass either edges= (pairs of names, or a function of the observations) or, if the env "
            "has a Graph space, node= (a function from an agent and its observation to its row). "
            "For any other graph, pass spec=, graph= and node=."
        )
    if node is not None and not callable(node):
        raise TypeError(f"node= must be a function of an agent and its observation: {node!r:.60}.")
    members = Members(env, groups)
    context = {STATE: _state_width(env)} if state else {}
    source: GraphSource
    if node is None:
        source = AgentGraph(members, edges, edge_features, undirected, context)
    elif spec is None or graph is None:
        source = OwnGraph(env, members, node, context)
    else:
        source = BuiltGraph(spec, graph, node)
    adapter = TurnsAdapter if isinstance(env, AECEnv) else ParallelAdapter
    return adapter(env, members, source, InfoExtras(extras), state)


def _require_built_graph(needed: Mapping[str, Any], barred: Mapping[str, Any]) -> None:
    faults = [f"{name}= is missing" for name, value in needed.items() if value is None]
    faults += [f"{name}= was given" for name, value in barred.items() if value]
    if needed["graph"] is not None and not callable(needed["graph"]):
        faults.append("graph= is no function")
    if faults:
        raise ValueError(
            "graph= is a function of the observations, and goes with spec= and node= in place of "
            f"the other ways to give a graph. Here {' and '.join(faults)}."
        )


def _require_pettingzoo_env(env: Any) -> None:
    bridge.require_gymnasium()
    if isinstance(env, bridge.gymnasium.Env) and not hasattr(env, "possible_agents"):
        raise TypeError(
            "This is a Gymnasium env. Use from_gymnasium if it has one agent. If it has several, "
            "first wrap it as a PettingZoo ParallelEnv, as the manual's page on adapters shows."
        )
    if isinstance(env, type) or not hasattr(env, "step"):
        raise TypeError(f"Expected an instance of a PettingZoo env, got {env!r}.")
    if len(getattr(env, "possible_agents", ())) == 0:
        raise TypeError(
            f"{type(env).__name__} has no possible_agents. Set it in the constructor, to a list of "
            "every agent that can appear: the groups and their capacities come from it."
        )


def _state_width(env: Any) -> int:
    space: Any = getattr(env, "state_space", None)
    if not getattr(space, "is_np_flattenable", False):
        raise ValueError(
            f"state=True needs a state_space of numbers, such as a Box, and the env has {space}."
        )
    return int(bridge.spaces.flatdim(space))
