"""Max cut in two forms, with one move a step or many, and the cuts of a batch of graphs."""

from __future__ import annotations

import math
from collections.abc import Hashable, Iterable, Sequence
from typing import NamedTuple

import networkx as nx
import numpy as np
import torch
from torch import Tensor
from torch_geometric.data import Data
from torchrl.data import Categorical

from graphrl.envs.batched_env import BatchedGraphEnv
from graphrl.envs.protocol import HasBaseline, Observation, Outcome
from graphrl.errors import InputError
from graphrl.ragged.segments import Segments, add_rows
from graphrl.specs.actions import PerNode, SelectNode
from graphrl.specs.graph import GraphSpec
from graphrl.tasks.edge_tables import weight_among
from graphrl.tasks.graph_files import GraphProblem
from graphrl.tasks.graphs import Graph, PaddedEdges, Size, Sizes, as_networkx, rows_among
from graphrl.tasks.max_cut import reference

STEPS_PER_NODE = 2


class _CutProblem(BatchedGraphEnv, GraphProblem, HasBaseline):
    """The instances and solutions of max cut. Each form adds what it shows and how it moves."""

    minimize = False

    def __init__(
        self,
        spec: GraphSpec,
        action: SelectNode | PerNode,
        nodes: Size,
        num_envs: int,
        device: torch.device | str | None,
    ) -> None:
        super().__init__(spec, action=action, num_envs=num_envs, extras={"cut": 1}, device=device)
        self._sizes = Sizes(nodes, "nodes", 3)
        self._cuts = Cuts(num_envs, self._sizes.high, device)

    def new_episodes(self, which: Tensor, instances: Sequence[Graph] | None = None) -> None:
        starts = []
        for start in [None] * int(which.sum()) if instances is None else instances:
            if instances is None:
                instance = generate(self.rng, self._sizes.draw(self.rng))
            else:
                instance = from_graph(start.graph if isinstance(start, Reheated) else start)
            side, time_left = self.rng.choice([-1, 1], len(instance.labels)), 1.0
            if isinstance(start, Reheated):
                side = np.array([1 if label in start.side else -1 for label in instance.labels])
                time_left = start.time_left
            starts.append((instance, side, time_left))
        self._cuts.load(which, starts)

    def _weigh(self, attributes: dict[str, object], where: str) -> None:
        attributes["weight"] = weight_among(attributes, where)

    def _as_instance(self, graph: nx.Graph) -> nx.Graph:
        return plain_graph(graph)

    def instance_size(self, instance: Graph) -> int:
        weights = from_graph(instance).weights
        return 2 * len(weights) if weights.any() else 0

    def episode_cost(self, index: int, episode_return: float) -> tuple[float, list[float]]:
        # The return is only what was gained since the start.
        return -float(self._cuts.best[index]), (-self._cuts.best_side[index]).tolist()

    def current_solution(self, index: int) -> list[Hashable]:
        return on_positive_side(self._cuts.labels[index], self._cuts.best_side[index].tolist())

    def check_solution(self, instance: Graph, solution: list[Hashable]) -> float:
        return reference.check(plain_graph(instance), solution)

    def baseline_solution(self, instance: Graph, samples: int | None, seed: int) -> list[Hashable]:
        graph = plain_graph(instance)
        if not self.instance_size(graph):
            return []
        # The same starts as the env draws with this seed.
        starts = np.random.default_rng(seed).choice([-1, 1], (samples or 1, len(graph)))
        sides = (reference.local_search(graph, on_positive_side(graph, start)) for start in starts)
        return max(sides, key=lambda side: reference.check(graph, side))


class MaxCut(_CutProblem):
    """From a random cut, move one node a step to the other side, for two steps per node.

    A step earns what it adds to the best cut seen, and the extra ``cut`` is that cut's weight.

    An instance is a NetworkX graph, or a PyG ``Data`` with an ``edge_weight`` or none. An edge
    without a weight weighs 1, and parallel edges add up. A directed graph must be symmetric. A
    ``Data`` lists all its edges once, or all both ways.

    A node's gain is what the cut would grow by if it moved. Gains and rewards are in units of a
    typical gain in that graph. ``baseline`` moves the node with the largest gain. The fields have
    these columns, some on a compressed scale:

    - node ``x``: the gain; its sign; how far a move would beat the best cut so far; the gain less
      the highest; how recently the node moved, on two time scales; whether it is on another side
      than in the best cut.
    - edge ``pull``: the weight over the graph's typical weight, negated if the edge is cut.
    - context ``outlook``: how far the cut is below the best; the share of nodes that would gain;
      the time left.

    Args:
        nodes: the size of the random graphs, or an inclusive range of sizes.
        static: give each edge its ``weight``, and not its ``pull``, which says whether it is cut.
            An encoder with ``static=["weight"]`` then encodes a graph once for all steps.
        num_envs: the number of instances.
        device: where the env's tensors are.

    Examples:
        >>> gr.solve(MaxCut.baseline, MaxCut, nx.cycle_graph(6), samples=8).objective
        6
    """

    random_starts = True
    independent_instances = True
    baseline = staticmethod(reference.largest_gain)

    def __init__(
        self,
        nodes: Size = (30, 50),
        *,
        static: bool = False,
        num_envs: int = 1,
        device: torch.device | str | None = None,
    ) -> None:
        edges = {"weight" if static else "pull": 1}
        spec = GraphSpec(nodes={"x": 7}, edges=edges, context={"outlook": 3})
        super().__init__(spec, SelectNode(), nodes, num_envs, device)
        self._static = static

    def new_episodes(self, which: Tensor, instances: Sequence[Graph] | None = None) -> None:
        super().new_episodes(which, instances)
        cuts, edges = self._cuts, self._cuts.edges
        self._shown = cuts.is_node.view(-1).nonzero()[:, 0]
        self._edge_rows = rows_among(cuts.is_node, edges.index)
        edge_count = cuts.sum_at_nodes(torch.ones_like(cuts.weights)).sum(1)
        typical_weight = (cuts.squares.sum(1) / edge_count).sqrt().clamp(min=1e-30)
        self._edge_unit = typical_weight[edges.graph_of(edges.index[0])]

    def observe(self) -> Observation:
        cuts = self._cuts
        if self._static:
            of_sources = cuts.side.take(cuts.edges.index[0])
            self._gain = cuts.side * cuts.sum_at_nodes(cuts.weights * of_sources)
            of_edges = {"weight": cuts.weights / self._edge_unit}
        else:
            ends = cuts.side.take(cuts.edges.index)
            pull = cuts.weights * ends[0] * ends[1]
            self._gain, of_edges = cuts.sum_at_nodes(pull), {"pull": pull / self._edge_unit}
        gain, behind = self._gain / cuts.unit[:, None], cuts.behind / cuts.unit
        x = [
            gain.asinh(),
            gain.sign(),
            (gain - behind[:, None]).tanh(),
            (gain - gain.masked_fill(~cuts.is_node, -torch.inf).amax(1, keepdim=True)).tanh(),
            *((-cuts.age / span).exp() for span in (3, 15)),
            (cuts.side != cuts.best_side).float(),
        ]
        outlook = [(behind / 3).tanh(), (gain > 0).sum(1) / cuts.node_count, cuts.time_left()]
        graph = {
            "x": torch.stack(x, -1)[cuts.is_node],
            "edge_index": self._edge_rows,
            **of_edges,
            "outlook": torch.stack(outlook, 1),
            "batch": cuts.edges.graph_of(self._shown),
        }
        return Observation(graph, extras={"cut": cuts.best_weight()})

    def act(self, action: Tensor) -> Outcome:
        cuts, node = self._cuts, self._shown[action]
        gained = cuts.move(node, self._gain.take(node))
        return Outcome(reward=gained / cuts.unit, terminated=cuts.steps_left <= 0)


class ParallelMaxCut(_CutProblem):
    """:class:`MaxCut`, where each step shows some random nodes and moves any number of them.

    The graph holds those nodes and the edges between them. A node is shown with the probability
    ``1 / sqrt(mean degree)``, and at most 1/2. If more moved at once, they would undo each other.

    The fields have these columns, some on a compressed scale:

    - node ``x``: the gain, on two scales; the gain over the size of the node's own weights; how
      recently it moved, on two time scales.
    - edge ``pull``: the weight over a typical gain, negated if the edge is cut.
    - context ``outlook``: the time left, on two scales; how far the cut is below the best.

    A step earns what it adds to the current cut, with a weight that grows elevenfold over the
    episode. Against an entropy bonus, a policy so learns to anneal: to explore early and to settle
    late. It explores by sampling, so solve with ``samples`` or ``seconds``. The solution is the
    best cut seen. In training, ``entropy_coeff`` acts as the temperature, and needs tuning if other
    settings change. ``baseline`` moves all nodes that gain.

    Args:
        nodes: the size of the random graphs, or an inclusive range of sizes.
        num_envs: the number of instances.
        device: where the env's tensors are.

    Examples:
        >>> import networkx as nx
        >>> graph = nx.cycle_graph(6)
        >>> gr.solve(ParallelMaxCut.baseline, ParallelMaxCut, graph, samples=8).objective
        6
    """

    baseline = staticmethod(reference.all_that_gain)

    def __init__(
        self, nodes: Size = (30, 50), *, num_envs: int = 1, device: torch.device | str | None = None
    ) -> None:
        spec = GraphSpec(nodes={"x": 5}, edges={"pull": 1}, context={"outlook": 3})
        super().__init__(spec, PerNode(Categorical(2)), nodes, num_envs, device)
        self._offered = torch.zeros_like(self._cuts.is_node)

    def new_episodes(self, which: Tensor, instances: Sequence[Graph] | None = None) -> None:
        super().new_episodes(which, instances)
        cuts = self._cuts
        self._links = Segments.from_segment_ids(cuts.edges.index[1], cuts.side.numel())
        degree = self._links.lengths.view_as(cuts.side).sum(1) / cuts.node_count
        self._share = degree.clamp(min=4).rsqrt()
        self._node_unit = cuts.squares.sqrt().clamp(min=1e-30)
        # The episodes that go on keep the nodes that they show.
        self._offered = self._draw_nodes().where(which[:, None], cuts.edges.widened(self._offered))

    def partial_instance(
        self, instance: Graph, solution: list[Hashable], rng: np.random.Generator
    ) -> Reheated:
        """The later part of an episode, from this cut."""
        return Reheated(instance, set(solution), rng.uniform(0.4, 0.7))

    def _draw_nodes(self) -> Tensor:
        is_node = self._cuts.is_node
        luck = torch.from_numpy(self.rng.random(is_node.shape, "float32"))
        return is_node & (luck.to(is_node.device) < self._share[:, None])

    def observe(self) -> Observation:
        cuts = self._cuts
        node = self._shown = self._offered.view(-1).nonzero()[:, 0]
        batch, links = cuts.edges.graph_of(node), Segments(self._links.lengths[node])
        edge = links.rows(self._links.ptr[node])
        other, row = cuts.edges.index[0].take(edge), links.segment_ids
        pull = cuts.weights.take(edge) * cuts.side.take(other) * cuts.side.take(node).take(row)
        self._gain = links.sum(pull)
        inner = self._offered.take(other).nonzero()[:, 0]  # the edges between shown nodes
        self._edge_rows = torch.stack([rows_among(self._offered, other[inner]), row[inner]])
        self._pull = pull[inner]

        gain, age = self._gain / cuts.unit[batch], cuts.age.take(node) * self._share[batch]
        x = [gain.asinh(), (4 * gain).tanh(), (self._gain / self._node_unit.take(node)).asinh()]
        x += [(-age / span).exp() for span in (2, 10)]
        left, behind = cuts.time_left(), cuts.behind / cuts.unit / cuts.node_count
        graph = {
            "x": torch.stack(x, 1),
            "edge_index": self._edge_rows,
            "pull": self._pull / cuts.unit[batch[row[inner]]],
            "outlook": torch.stack([left, (-10 * left).exp(), (10 * behind).tanh()], 1),
            "batch": batch,
        }
        return Observation(graph, extras={"cut": cuts.best_weight()})

    def act(self, action: Tensor) -> Outcome:
        cuts, moves, (source, target) = self._cuts, action.view(-1) == 1, self._edge_rows
        # An edge whose ends both move stays as it is, though each end counts it in its gain.
        counted_in_vain = add_rows(self._pull * moves[source], target, len(moves))
        batch = cuts.edges.graph_of(self._shown)
        change = add_rows((self._gain - counted_in_vain) * moves, batch, self.num_envs)
        weight = 1 / (cuts.time_left() + 0.1)
        cuts.move(self._shown[moves], change)
        self._offered = self._draw_nodes()
        return Outcome(reward=weight * change / cuts.unit, terminated=cuts.steps_left <= 0)


class Cuts:
    """Weights and cuts are in units of each graph's heaviest edge.

    Attributes:
        side: ``[graphs, width]``: 1 or -1 for a node, and 0 for padding. So is ``best_side``.
        age: the same shape: the steps since a node moved.
        squares: the same shape: the sum of the squared weights of its edges.
        behind: how far a cut is below the best. This is small, so float32 holds it more exactly
            than it would hold the cut.
        unit: the size of a typical node's gain in each graph.
    """

    def __init__(self, count: int, width: int, device: torch.device | str | None) -> None:
        self.edges, self.weights = PaddedEdges(width, device), torch.zeros(0, device=device)
        self.side, self.best_side, self.age = torch.zeros(3, count, width, device=device)
        self.squares = torch.zeros_like(self.side)
        self.behind, self.best, self.steps_left = torch.zeros(3, count, device=device)
        self.node_count, self.unit, self._scale = torch.zeros(3, count, device=device)
        self.is_node = self.side != 0
        self.labels: dict[int, Sequence[Hashable]] = {}

    def load(self, which: Tensor, starts: Sequence[tuple[Instance, np.ndarray, float]]) -> None:
        """For each true entry of ``which``: a graph, its nodes' sides, and the time left."""
        places = self.edges.replace(which, [(new.edges, len(new.labels)) for new, *_ in starts])
        tables = self.side, self.best_side, self.age
        self.side, self.best_side, self.age = map(self.edges.widened, tables)
        self.side[which] = 0
        weights = [self.weights]
        numbers = which.nonzero()[:, 0].tolist()
        for number, (instance, start, time_left) in zip(numbers, starts, strict=True):
            arrays = instance.weights.astype(np.float32), start, start[instance.edges].prod(0) < 0
            weight, side, is_cut = (torch.from_numpy(a).to(self.side.device) for a in arrays)
            self.labels[number] = instance.labels
            self._scale[number] = min(instance.scale, torch.finfo(torch.float32).max)
            self.side[number, : len(side)], self.best[number] = side, weight[is_cut].sum()
            self.steps_left[number] = math.ceil(time_left * STEPS_PER_NODE * len(side))
            weights += [weight, weight]
        self.weights = torch.cat(weights)[places]
        self.behind[which] = 0
        self.best_side[which], self.age[which] = self.side[which], torch.inf
        self.is_node = self.side != 0
        self.node_count = self.is_node.sum(1)
        self.squares = self.sum_at_nodes(self.weights**2)
        self.unit = (self.squares.sum(1) / self.node_count).sqrt().clamp(min=1e-30)

    def move(self, nodes: Tensor, change: Tensor) -> Tensor:
        """Move nodes, which adds ``change`` to each cut. Returns what each best cut gains."""
        self.behind -= change
        self.side.view(-1)[nodes] *= -1
        self.age += 1
        self.age.view(-1)[nodes] = 0
        self.steps_left -= 1
        gained = (-self.behind).clamp(min=0)
        self.behind += gained
        self.best += gained
        self.best_side = self.side.where(gained[:, None] > 0, self.best_side)
        return gained

    def sum_at_nodes(self, per_edge: Tensor) -> Tensor:
        total = per_edge.new_zeros(self.side.numel()).index_add_(0, self.edges.index[1], per_edge)
        return total.view_as(self.side)

    def time_left(self) -> Tensor:
        """The share of each episode's steps that is left."""
        return self.steps_left / self.node_count / STEPS_PER_NODE

    def best_weight(self) -> Tensor:
        """The best cuts in the instances' own units."""
        return (self.best * self._scale).nan_to_num()


class Instance(NamedTuple):
    edges: np.ndarray  # [2, E] places in labels, each edge once
    weights: np.ndarray
    labels: Sequence[Hashable]
    scale: float = 1.0  # what the weights were divided by


class Reheated(NamedTuple):
    """A graph with the cut to start from, and the share of an episode's steps that are left."""

    graph: Graph
    side: set[Hashable]
    time_left: float


def plain_graph(instance: Graph) -> nx.Graph:
    """Parallel edges add up, and two opposite arcs of the same weight are one edge."""
    graph = as_networkx(instance, weighted=True)
    if isinstance(instance, Data):
        if "edge_attr" in instance and not {"edge_weight", "weight"} & {*instance.keys()}:
            raise InputError(
                "This Data has edge_attr, but no edge_weight. Set that to the column that holds "
                "the weights, or to ones."
            )
        if not any(u != v and graph.has_edge(v, u) for u, v in graph.edges):
            return nx.Graph(graph)  # each edge is listed once
    if graph.is_multigraph():
        edges = graph.edges(data="weight", default=1)
        graph = nx.empty_graph(list(graph), nx.DiGraph if graph.is_directed() else nx.Graph)
        for u, v, weight in edges:
            graph.add_edge(u, v, weight=weight + graph[u].get(v, {}).get("weight", 0))
    if not graph.is_directed():
        return graph
    for u, v, weight in graph.edges(data="weight", default=1):
        if not graph.has_edge(v, u) or graph[v][u].get("weight", 1) != weight:
            raise InputError(
                f"Max cut needs an undirected graph, and this one is directed: the arc from {u} to "
                f"{v} has no opposite of the same weight. Make it undirected, as with "
                "nx.MultiGraph(list(graph.edges(data=True))) to count each arc."
            )
    return nx.Graph(graph)


def from_graph(instance: Graph) -> Instance:
    """Without loops, and with weights from -1 to 1, so that float32 holds their squares."""
    graph = plain_graph(instance)
    row = {label: place for place, label in enumerate(graph)}
    edges = [(row[u], row[v], w) for u, v, w in graph.edges(data="weight", default=1) if u != v]
    table = np.array(edges, float).reshape(-1, 3)
    weights = table[:, 2]
    if not np.isfinite(weights).all():
        raise InputError("Edge weights must be finite numbers.")
    scale = float(abs(weights).max()) if weights.any() else 1.0
    return Instance(table[:, :2].T.astype(np.int64), weights / scale, list(graph), scale)


def generate(rng: np.random.Generator, nodes: int) -> Instance:
    """A regular, Barabasi-Albert or Erdos-Renyi graph. In three of four, weights may be -1."""
    links, seed = min(int(rng.integers(2, 6)), (nodes - 1) // 2), int(rng.integers(2**31))
    kind = rng.integers(3)
    if kind == 0:
        graph = nx.random_regular_graph(2 * links, nodes, seed)
    elif kind == 1:
        graph = nx.barabasi_albert_graph(nodes, links, seed)
    else:
        graph = nx.gnm_random_graph(nodes, links * nodes, seed)
    edges = np.array(graph.edges).T
    weights = rng.choice([1.0] if rng.random() < 0.25 else [1.0, -1.0], edges.shape[1])
    return Instance(edges, weights, range(nodes))


def on_positive_side(labels: Iterable[Hashable], signs: Iterable[float]) -> list[Hashable]:
    """The labels whose sign is 1. ``signs`` may be padded."""
    return [label for label, sign in zip(labels, signs, strict=False) if sign > 0]
