"""Max cut in two forms: one move a step, or many."""

from __future__ import annotations

from collections.abc import Hashable, Sequence

import networkx as nx
import numpy as np
import torch
from torch import Tensor
from torchrl.data import Categorical

from graphrl.envs.batched.env import BatchedGraphEnv
from graphrl.envs.hooks import HasBaseline, Problem
from graphrl.envs.protocol import Observation, Outcome
from graphrl.ragged.segments import Segments, add_rows
from graphrl.specs.actions import PerNode, SelectNode
from graphrl.specs.graph import GraphSpec
from graphrl.storage.files import StrPath
from graphrl.tasks.graph_files import Columns, read_graph
from graphrl.tasks.instances import (
    Graph,
    Size,
    as_networkx,
    convert_each_once,
    draw_size,
    size_range,
)
from graphrl.tasks.max_cut import reference
from graphrl.tasks.max_cut.instances import (
    Instance,
    Reheated,
    from_graph,
    generate,
    on_positive_side,
)
from graphrl.tasks.max_cut.state import Cuts
from graphrl.tasks.padded_edges import rows_among


class _CutProblem(BatchedGraphEnv, Problem, HasBaseline):
    """The instances and solutions of max cut. Each form adds what it shows and how it moves."""

    def __init__(
        self,
        spec: GraphSpec,
        action: SelectNode | PerNode,
        nodes: Size,
        num_envs: int,
        device: torch.device | str | None,
    ) -> None:
        super().__init__(spec, action=action, num_envs=num_envs, extras={"cut": 1}, device=device)
        self._sizes = size_range(nodes, "nodes", 3)
        self._cuts = Cuts(num_envs, self._sizes[1], device)

    def _start_from_random_cuts(self, which: Tensor, graphs: Sequence[Graph] | None) -> None:
        converted = None if graphs is None else convert_each_once(from_graph, graphs)
        starts = []
        for place in range(int(which.sum())):
            instance = self._draw() if converted is None else converted[place]
            starts.append((instance, self.rng.choice([-1, 1], len(instance.labels))))
        self._cuts.load(which, starts)

    def _draw(self) -> Instance:
        nodes = draw_size(self.rng, self._sizes)
        return Instance(*generate(self.rng, nodes), range(nodes))

    def read_instance(
        self, path: StrPath, columns: Columns | None = None, format: str | None = None
    ) -> nx.Graph:
        """The graph in a file. An edge weighs 1 if the file has no weights.

        Args:
            path: the file, which may be gzipped.
            columns: a table's two end columns and perhaps its weight, by title or by number from 1.
            format: the name of the format, where the suffix does not give it.
        """
        return read_graph(path, columns, format, weighted=True)

    def instance_size(self, instance: Graph) -> int:
        weights = from_graph(instance).weights
        return 2 * len(weights) if weights.any() else 0

    def episode_cost(self, index: int, episode_return: float) -> tuple[float, list[float]]:
        # The return is only what was gained since the start.
        return -float(self._cuts.best[index]), (-self._cuts.best_side[index]).tolist()

    def current_solution(self, index: int) -> list[Hashable]:
        return self._cuts.best_nodes(index)

    def check_solution(self, instance: Graph, solution: list[Hashable]) -> float:
        return reference.check(as_networkx(instance, weighted=True), solution)

    def baseline_solution(self, instance: Graph, samples: int | None, seed: int) -> list[Hashable]:
        graph = as_networkx(instance, weighted=True)
        if not self.instance_size(graph):
            return []
        # The same starts as the env draws with this seed.
        starts = np.random.default_rng(seed).choice([-1, 1], (samples or 1, len(graph)))
        sides = (reference.local_search(graph, on_positive_side(graph, start)) for start in starts)
        return max(sides, key=lambda side: reference.check(graph, side))


class MaxCut(_CutProblem):
    """From a random cut, move one node a step to the other side, for two steps per node.

    A step earns what it adds to the best cut seen, in units of a typical node's gain. An
    instance is a NetworkX graph, or a PyG ``Data`` with an ``edge_weight`` or none.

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
        self._start_from_random_cuts(which, instances)
        cuts, edges = self._cuts, self._cuts.edges
        self._shown = cuts.is_node.view(-1).nonzero()[:, 0]
        self._edge_rows = rows_among(cuts.is_node, edges.index)
        squares = cuts.sum_at_nodes(cuts.weights**2).sum(1)
        edge_count = cuts.sum_at_nodes(torch.ones_like(cuts.weights)).sum(1)
        typical_weight = (squares / edge_count).sqrt().clamp(min=1e-30)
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

    ``x`` has a node's gain in three forms and its age in two. ``outlook`` has the time left in two
    forms, and how far the cut is below the best.

    A step earns what it adds to the current cut, with a weight that grows elevenfold over the
    episode. Against an entropy bonus, a policy so learns to anneal: to explore early and to settle
    late. It explores by sampling, so solve with ``samples`` or ``seconds``. The solution is the
    best cut seen.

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

    def new_episodes(
        self, which: Tensor, instances: Sequence[Graph | Reheated] | None = None
    ) -> None:
        cuts, graphs = self._cuts, None
        if instances is not None:
            graphs = [start.graph if isinstance(start, Reheated) else start for start in instances]
        self._start_from_random_cuts(which, graphs)
        for number, start in zip(which.nonzero()[:, 0].tolist(), instances or (), strict=False):
            if isinstance(start, Reheated):
                cuts.go_on_from(number, start.side, start.time_left)
        self._links = Segments.from_segment_ids(cuts.edges.index[1], cuts.side.numel())
        degree = self._links.lengths.view_as(cuts.side).sum(1) / cuts.node_count
        self._share = degree.clamp(min=4).rsqrt()
        self._node_unit = cuts.sum_at_nodes(cuts.weights**2).sqrt().clamp(min=1e-30)
        # The episodes that go on keep the nodes that they show.
        kept = torch.zeros_like(cuts.is_node)
        kept[:, : self._offered.shape[1]] = self._offered
        self._offered = self._draw_nodes().where(which[:, None], kept)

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
