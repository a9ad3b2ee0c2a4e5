"""One observation, with its agents and their actions."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import networkx as nx
import numpy as np
from matplotlib.axes import Axes
from matplotlib.collections import LineCollection
from matplotlib.figure import Figure
from tensordict import TensorDictBase
from torchrl.envs import EnvBase

from graphrl.agents.legal import PASS
from graphrl.agents.part import ActionPart
from graphrl.agents.rows import AgentRows
from graphrl.agents.schema import EnvSchema
from graphrl.batching.graphs import Graphs
from graphrl.extras import needs
from graphrl.plots import as_text
from graphrl.specs.fields import NODE, EdgeType, Owner

_CHOSEN = "crimson"
_MOST_LABELS = 30


def draw(
    step: TensorDictBase, env: EnvBase, *, positions: Any = None, ax: Axes | None = None
) -> Figure:
    """Draw one step's graph. Agents are ringed and named, and what they chose is red.

    Args:
        step: one step, with or without actions.
        env: the env that it came from.
        positions: ``[nodes, 2]`` places; for a heterogeneous graph, a dict for some node types. By
            default a node field named ``pos`` is used, and else a spring layout.
        ax: the Matplotlib axes to draw on. By default there is a new figure.

    Returns:
        The Matplotlib figure.

    Examples:
        >>> from graphrl.tasks import Swarm
        >>> env = Swarm()
        >>> gr.draw(env.rollout(1)[0], env).savefig("step.png")
    """
    env_schema = EnvSchema.of(env)
    if step.numel() != 1:
        raise ValueError(f"draw takes one step, got batch size {list(step.batch_size)}. Index it.")
    schema, graphs = env_schema.graph, env_schema.read_graphs(step.cpu())
    edges = {name: graphs.values[schema.edge_index[name].key].numpy() for name in schema.edges}
    places = _places(graphs, edges, positions)
    ends: dict[Owner, np.ndarray] = {
        e: np.stack([places[e[0]][i[0]], places[e[2]][i[1]]], 1) for e, i in edges.items()
    }
    ax = Figure((6, 6), layout="constrained").subplots() if ax is None else ax
    size = float(np.clip(5000 / max(sum(map(len, places.values())), 1), 14, 120))
    for lines in ends.values():
        ax.add_collection(LineCollection(list(lines), colors="0.75", linewidths=0.7, zorder=1))
    for number, (name, own) in enumerate(places.items()):
        colour = f"C{number}" if number < 3 else f"C{number + 1}"  # C3 is red, like a choice
        ax.scatter(own[:, 0], own[:, 1], s=size, c=colour, label=as_text(name), zorder=3)
    shapes: dict[Owner | None, np.ndarray] = dict([*places.items(), *ends.items()])
    for group in env_schema.groups:
        agent_rows = AgentRows.from_steps(step.cpu(), graphs, group)
        at = None
        if agent_rows.node is not None:
            at = places[str(group.node_type)][agent_rows.node.numpy()]
        notes: list[list[str]] = [[] for _ in range(len(agent_rows))]
        _draw_actions(ax, step, agent_rows, shapes, at, notes, size)
        if at is None:
            ax.set_xlabel(" ".join(notes[0]))
        else:
            _draw_agents(ax, env, agent_rows.read(step, "id").tolist(), at, notes, size)
    if schema.heterogeneous:
        ax.legend(loc="upper right", fontsize="small")
    ax.set(xticks=[], yticks=[], aspect="equal")
    ax.margins(0.1)
    return ax.figure  # type: ignore[return-value]


def _draw_agents(
    ax: Axes, env: EnvBase, ids: list[int], at: np.ndarray, notes: list[list[str]], size: float
) -> None:
    """A ring around each agent's node and, if they are few, each one's name and notes."""
    ax.scatter(
        at[:, 0], at[:, 1], s=2.2 * size, c="none", edgecolors="black", linewidths=0.8, zorder=4
    )
    if len(at) > _MOST_LABELS:
        return
    for number, place, note in zip(ids, at, notes, strict=True):
        name = str(env.agent_name(number) if number < 0 else number)[:14]
        text = as_text(": ".join([name, *note]))
        ax.annotate(text, place, (7, 7), textcoords="offset points", fontsize=8, zorder=6)


def _draw_actions(
    ax: Axes,
    step: TensorDictBase,
    agents: AgentRows,
    shapes: Mapping[Owner, np.ndarray],
    at: np.ndarray | None,
    notes: list[list[str]],
    size: float,
) -> None:
    """A later choice is drawn from the node that was chosen before it."""
    for part in agents.group.parts:
        action = step.get(agents.group.key("action", *part.path), None)
        if action is None:
            continue
        values, start = part.take(agents, action).detach(), at
        shown = agents.acts & ~part.is_skipped(agents)
        if part.kind == "selection":
            for agent in (shown & (values == PASS)).nonzero()[:, 0].tolist():
                notes[agent].append("pass")
            shown = shown & (values != PASS)
        if part.dependence is not None and shown.any():
            earlier = shapes[part.dependence.earlier.row_type]
            if earlier.ndim == 2:
                start = earlier[part.dependence.chosen_rows(agents).numpy()]
        rows = shapes.get(part.row_type)
        _draw_action(ax, part, values.numpy(), shown.numpy(), start, rows, notes, size)
        agents = part.seen_by_later(agents, values)


def _draw_action(
    ax: Axes,
    part: ActionPart,
    values: np.ndarray,
    acts: np.ndarray,
    at: np.ndarray | None,
    rows: Any,
    notes: list[list[str]],
    size: float,
) -> None:
    if part.kind == "per_row":
        if len(rows) <= _MOST_LABELS:
            for place, value in zip(rows if rows.ndim == 2 else rows.mean(1), values, strict=True):
                ax.annotate(_short(value), place, (6, 6), textcoords="offset points", color=_CHOSEN)
    elif part.kind == "selection" and len(rows):
        chosen = rows[values[acts]]
        if chosen.ndim == 2:
            ax.scatter(chosen[:, 0], chosen[:, 1], s=1.3 * size, c=_CHOSEN, zorder=5)
            if at is None:
                return
            chosen = np.stack([at[acts], chosen], 1)  # an arrow from each agent to its node
        for start, end in chosen:
            ax.annotate("", end, start, arrowprops={"arrowstyle": "->", "color": _CHOSEN}, zorder=5)
    elif part.kind == "continuous" and at is not None and part.format.shape == (2,):
        ax.quiver(*at[acts].T, *values[acts].T, color=_CHOSEN, scale=16, width=0.005, zorder=5)
    elif part.row_type is None:
        for agent in acts.nonzero()[0]:
            notes[agent].append(_short(values[agent]))


def _short(value: np.ndarray) -> str:
    text = " ".join(f"{float(x):.2g}" for x in value.flat[:3])
    return f"{text} ..." if value.size > 3 else text


def _places(
    graphs: Graphs, edges: dict[EdgeType, np.ndarray], positions: Any
) -> dict[str, np.ndarray]:
    counts = {name: graphs.segments[name].total for name in graphs.schema.nodes}
    fields = [f for f in graphs.schema.fields if f.key[-1] == "pos" and f.role == "node"]
    given = {str(f.owner): graphs.values[f.key][:, :2] for f in fields if f.shape in ((2,), (3,))}
    if positions is not None:
        given |= positions if isinstance(positions, Mapping) else {NODE: positions}
    for name, own in given.items():
        if np.size(own) != 2 * counts.get(name, -1):
            raise ValueError(f"positions must be [nodes, 2] for node types among {counts}.")
    known = {(n, i): p for n, own in given.items() for i, p in enumerate(np.reshape(own, (-1, 2)))}
    if len(known) < sum(counts.values()):
        graph = nx.empty_graph([(name, i) for name, count in counts.items() for i in range(count)])
        for (source, _, target), index in edges.items():
            graph.add_edges_from(((source, u), (target, v)) for u, v in index.T.tolist())
        known = _spring(graph, known)
    return {
        name: np.array([known[name, i] for i in range(count)], float).reshape(-1, 2)
        for name, count in counts.items()
    }


def _spring(graph: nx.Graph, known: dict[Any, Any]) -> Any:
    with needs("plot"):  # NetworkX takes SciPy for a large graph
        if not known:
            return nx.spring_layout(graph, seed=0)
        # The others start beside their nearest placed node, in a unit square.
        points, rng = np.array(list(known.values()), float), np.random.default_rng(0)
        low, span = points.min(0), np.ptp(points, axis=0).max() or 1
        paths = nx.multi_source_dijkstra_path(graph, set(known))
        start = {
            node: (known[path[0]] - low) / span + rng.normal(0, 0.01 * (len(path) - 1), 2)
            for node, path in paths.items()
        }
        found = nx.spring_layout(graph, 0.2 / len(graph) ** 0.5, start, list(known), seed=0)
    return {node: place * span + low for node, place in found.items()}
