"""A step as a picture, with its agents and their actions."""

from __future__ import annotations

from collections.abc import Mapping

import networkx as nx
import numpy as np
from matplotlib.axes import Axes
from matplotlib.collections import LineCollection
from matplotlib.figure import Figure
from numpy.typing import ArrayLike
from tensordict import TensorDictBase
from torchrl.envs import EnvBase

from graphrl.agents.core import ActionPart, AgentRows
from graphrl.agents.legal import PASS
from graphrl.agents.schema import EnvSchema
from graphrl.batching.graphs import Graphs
from graphrl.plots import as_text
from graphrl.specs.fields import NODE, Owner

_CHOSEN = "crimson"
_MOST_LABELS = 30

_Points = dict[tuple[str, int], np.ndarray]
"""The place of each node, by its type and row."""


def draw(
    step: TensorDictBase,
    env: EnvBase,
    *,
    positions: ArrayLike | Mapping[str, ArrayLike] | None = None,
    ax: Axes | None = None,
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
    step = step.cpu(non_blocking=False)  # else it waits for the current GPU only
    graphs = env_schema.read_graphs(step)
    ax = Figure((6, 6), layout="constrained").subplots() if ax is None else ax
    picture = _Picture(ax, graphs, _node_places(graphs, positions))
    picture.draw_graph()
    for group in env_schema.groups:
        picture.draw_group(step, env, AgentRows.from_steps(step, graphs, group))
    if graphs.schema.heterogeneous:
        ax.legend(loc="upper right", fontsize="small")
    ax.set(xticks=[], yticks=[], aspect="equal")
    ax.margins(0.1)
    return ax.figure  # type: ignore[return-value]


class _Picture:
    """Draws one graph and its agents.

    Attributes:
        nodes: ``[nodes, 2]`` places for each node type.
        edges: ``[edges, 2, 2]`` for each edge type: the places of the source and the target.
        size: the area of a node's dot.
    """

    def __init__(self, ax: Axes, graphs: Graphs, nodes: dict[str, np.ndarray]) -> None:
        self.ax, self.nodes = ax, nodes
        self.edges = {}
        for name in graphs.schema.edges:
            sources, targets = graphs.edges(name).numpy()
            self.edges[name] = np.stack([nodes[name[0]][sources], nodes[name[2]][targets]], 1)
        self.size = float(np.clip(5000 / max(sum(map(len, nodes.values())), 1), 14, 120))

    def _places_of(self, row_type: Owner) -> np.ndarray:
        return self.edges[row_type] if isinstance(row_type, tuple) else self.nodes[str(row_type)]

    def draw_graph(self) -> None:
        for ends in self.edges.values():
            lines = LineCollection(list(ends), colors="0.75", linewidths=0.7, zorder=1)
            self.ax.add_collection(lines)
        for number, (name, places) in enumerate(self.nodes.items()):
            colour = f"C{number}" if number < 3 else f"C{number + 1}"  # C3 is red, like a choice
            x, y = places.T
            self.ax.scatter(x, y, s=self.size, c=colour, label=as_text(name), zorder=3)

    def draw_group(self, step: TensorDictBase, env: EnvBase, agents: AgentRows) -> None:
        """A ring around each agent's node and, if they are few, each one's name and notes."""
        if agents.node is None:  # a single agent, which is at no node
            self.ax.set_xlabel(" ".join(self._draw_actions(step, agents, None)[0]))
            return
        places = self._places_of(agents.group.node_type)[agents.node.numpy()]
        notes = self._draw_actions(step, agents, places)
        (x, y), size = places.T, 2.2 * self.size
        self.ax.scatter(x, y, s=size, c="none", edgecolors="black", linewidths=0.8, zorder=4)
        if len(places) > _MOST_LABELS:
            return
        for number, place, note in zip(
            agents.read(step, "id").tolist(), places, notes, strict=True
        ):
            name = str(env.agent_name(number) if number < 0 else number)[:14]
            text = as_text(": ".join([name, *note]))
            self.ax.annotate(text, place, (7, 7), textcoords="offset points", fontsize=8, zorder=6)

    def _draw_actions(
        self, step: TensorDictBase, agents: AgentRows, places: np.ndarray | None
    ) -> list[list[str]]:
        """Draw the actions of agents at ``places``, and return as notes those that are text."""
        notes: list[list[str]] = [[] for _ in range(len(agents))]
        for part in agents.group.parts:
            action = step.get(agents.group.key("action", *part.path), None)
            if action is None:
                continue
            taken = part.take(agents, action).detach()
            values, shown = taken.numpy(), (agents.acts & ~part.is_skipped(agents)).numpy()
            if part.kind == "selection":
                for agent in np.flatnonzero(shown & (values == PASS)):
                    notes[agent].append("pass")
                shown = shown & (values != PASS)
            starts = self._starts(part, agents, places) if shown.any() else places
            if part.kind == "selection":
                chosen = self._places_of(part.row_type)[values[shown]]
                self._draw_choices(chosen, None if starts is None else starts[shown])
            elif part.kind == "per_row":
                self._label_rows(self._places_of(part.row_type), values)
            elif part.kind == "continuous" and starts is not None and part.format.shape == (2,):
                arrows = *starts[shown].T, *values[shown].T
                self.ax.quiver(*arrows, color=_CHOSEN, scale=16, width=0.005, zorder=5)
            else:
                for agent in np.flatnonzero(shown):
                    notes[agent].append(_short(values[agent]))
            agents = part.seen_by_later(agents, taken)
        return notes

    def _starts(
        self, part: ActionPart, agents: AgentRows, places: np.ndarray | None
    ) -> np.ndarray | None:
        """Where a part's arrows start: at the node chosen before it, or else at the agent."""
        if part.dependence is None or part.dependence.earlier.row_type not in self.nodes:
            return places
        earlier = self._places_of(part.dependence.earlier.row_type)
        return earlier[part.dependence.chosen_rows(agents).numpy()]

    def _draw_choices(self, chosen: np.ndarray, starts: np.ndarray | None) -> None:
        """A chosen edge is an arrow. A chosen node is a dot, with an arrow from its start."""
        if chosen.ndim == 2:
            self.ax.scatter(chosen[:, 0], chosen[:, 1], s=1.3 * self.size, c=_CHOSEN, zorder=5)
            if starts is None:
                return
            chosen = np.stack([starts, chosen], 1)
        arrow = {"arrowstyle": "->", "color": _CHOSEN}
        for start, end in chosen:
            self.ax.annotate("", end, start, arrowprops=arrow, zorder=5)

    def _label_rows(self, rows: np.ndarray, values: np.ndarray) -> None:
        """If they are few, write each value at its node, or at the middle of its edge."""
        if len(rows) > _MOST_LABELS:
            return
        for place, value in zip(rows if rows.ndim == 2 else rows.mean(1), values, strict=True):
            text = _short(value)
            self.ax.annotate(text, place, (6, 6), textcoords="offset points", color=_CHOSEN)


def _short(value: np.ndarray) -> str:
    text = " ".join(f"{float(x):.2g}" for x in value.flat[:3])
    return f"{text} ..." if value.size > 3 else text


def _node_places(
    graphs: Graphs, positions: ArrayLike | Mapping[str, ArrayLike] | None
) -> dict[str, np.ndarray]:
    """From ``positions``, or else a field named ``pos``, or else a spring layout."""
    counts = {name: graphs.segments[name].total for name in graphs.schema.nodes}
    placed: dict[str, ArrayLike] = {
        str(field.owner): graphs.values[field.key][:, :2]
        for field in graphs.schema.fields
        if field.role == "node" and field.key[-1] == "pos" and field.shape in ((2,), (3,))
    }
    if positions is not None:
        placed |= positions if isinstance(positions, Mapping) else {NODE: positions}
    points: _Points = {}
    for name, places in placed.items():
        if np.size(places) != 2 * counts.get(name, -1):
            raise ValueError(f"positions must be [nodes, 2] for node types among {counts}.")
        points |= {(name, row): place for row, place in enumerate(np.reshape(places, (-1, 2)))}
    if len(points) < sum(counts.values()):
        graph = nx.empty_graph([(name, i) for name, count in counts.items() for i in range(count)])
        for source, relation, target in graphs.schema.edges:
            ends = graphs.edges((source, relation, target)).T.tolist()
            graph.add_edges_from(((source, u), (target, v)) for u, v in ends)
        points = _spring_layout(graph, points)
    return {
        name: np.array([points[name, row] for row in range(count)], float).reshape(-1, 2)
        for name, count in counts.items()
    }


def _spring_layout(graph: nx.Graph, fixed: _Points) -> _Points:
    if not fixed:
        return nx.spring_layout(graph, seed=0)
    # The other nodes start beside their nearest fixed one, and all is scaled to a unit square.
    points, rng = np.array(list(fixed.values()), float), np.random.default_rng(0)
    low, span = points.min(0), np.ptp(points, axis=0).max() or 1
    paths = nx.multi_source_dijkstra_path(graph, set(fixed))
    start = {
        node: (fixed[path[0]] - low) / span + rng.normal(0, 0.01 * (len(path) - 1), 2)
        for node, path in paths.items()
    }
    found = nx.spring_layout(graph, 0.2 / len(graph) ** 0.5, start, list(fixed), seed=0)
    return {node: place * span + low for node, place in found.items()}
