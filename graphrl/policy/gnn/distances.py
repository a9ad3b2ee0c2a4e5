"""Shortest paths over the edges of all types, from many sets of nodes at once."""

from __future__ import annotations

import heapq
from collections.abc import Mapping
from itertools import accumulate

import numpy as np
import torch
from torch import Tensor

from graphrl.batching.graphs import Graphs
from graphrl.policy.probing import is_transformed
from graphrl.ragged.kernels import Array, compiled, count_each
from graphrl.specs.fields import EdgeType


class Paths:
    """The nodes of all types in one list, and the edges between them.

    Attributes:
        first: by node type, the place of its first node in the list.
        graph: the graph of each node in the list.
    """

    def __init__(self, graphs: Graphs) -> None:
        rows = {name: graphs.segments[name] for name in graphs.schema.nodes}
        self._totals = [nodes.total for nodes in rows.values()]
        self.first = dict(zip(rows, accumulate(self._totals, initial=0), strict=False))
        self.graph = torch.cat([nodes.segment_ids for nodes in rows.values()])
        self._edges = {edge_type: graphs.edges(edge_type) for edge_type in graphs.schema.edges}
        ends = [(edges[0], edges[1], edge_type) for edge_type, edges in self._edges.items()]
        self._starts = torch.cat([start + self.first[edge[0]] for start, _, edge in ends])
        self._ends = torch.cat([end + self.first[edge[2]] for _, end, edge in ends])

    def degree(self) -> Tensor:
        """The number of edges into and out of each node, as a float."""
        return count_each(torch.cat([self._starts, self._ends]), self.graph.shape[0]).float()

    def by_type(self, values: Tensor) -> dict[str, Tensor]:
        """Split rows of the list by node type."""
        return dict(zip(self.first, values.split(self._totals), strict=True))

    def to_nearest(
        self, marked: Tensor, lengths: Mapping[EdgeType, Tensor] | None, either_way: bool
    ) -> Tensor:
        """For each column of the ``[nodes, sets]`` flags, the distance to the nearest marked node.

        It is infinite where there is no path, and has no gradient. Without ``lengths`` it counts
        hops. With them, an edge of any other type is free, and so is one of negative length.
        """
        steps = [
            torch.full_like(edges[0], lengths is None, dtype=torch.float32)
            if lengths is None or edge_type not in lengths
            else lengths[edge_type].detach().reshape(-1).float().clamp(min=0)
            for edge_type, edges in self._edges.items()
        ]
        edges, step = torch.stack([self._ends, self._starts]), torch.cat(steps)
        if either_way:
            edges, step = torch.cat([edges, edges.flip(0)], 1), torch.cat([step, step])
        # The operator is for tracers, and costs more than a small search.
        return (_operator if is_transformed() else spread)(edges, step, marked)


def spread(edge_index: Tensor, lengths: Tensor, marked: Tensor) -> Tensor:
    """The distances from the marked nodes along the edges. Any device sends them to the CPU."""
    edges, steps, flags = (
        np.ascontiguousarray(x.cpu().numpy()) for x in (edge_index, lengths, marked.T)
    )
    if edges.size and edges.view(np.uint64).max() >= marked.shape[0]:
        raise IndexError(f"edge_index points outside the graph's {marked.shape[0]} nodes.")
    return torch.from_numpy(_search(edges, steps, flags)).T.contiguous().to(marked.device)


_operator = torch.library.custom_op("graphrl::spread", spread, mutates_args=())
_operator.register_fake(lambda edge_index, lengths, marked: lengths.new_empty(marked.shape))


@compiled
def _search(edges: Array, lengths: Array, marked: Array) -> Array:
    sets, nodes = marked.shape
    # The edges that leave each node, as linked lists.
    first, following = np.full(nodes, -1), np.empty(len(lengths), np.int64)
    for edge in range(len(lengths)):
        following[edge], first[edges[0, edge]] = first[edges[0, edge]], edge
    distances = np.full((sets, nodes), np.inf, np.float32)
    are_hops = (lengths == 1).all()
    for number in range(sets):
        distances[number][marked[number]] = 0
        if are_hops:
            _breadth_first(first, following, edges[1], distances[number])
        else:
            _dijkstra(first, following, edges[1], lengths, distances[number])
    return distances


@compiled
def _breadth_first(first: Array, following: Array, targets: Array, distances: Array) -> None:
    queue, queued = np.empty(len(first), np.int64), 0
    for node in range(len(first)):
        if distances[node] == 0:
            queue[queued], queued = node, queued + 1
    place = 0
    while place < queued:
        node, place = queue[place], place + 1
        edge = first[node]
        while edge >= 0:
            if distances[targets[edge]] == np.inf:
                distances[targets[edge]] = distances[node] + 1
                queue[queued], queued = targets[edge], queued + 1
            edge = following[edge]


@compiled
def _dijkstra(
    first: Array, following: Array, targets: Array, lengths: Array, distances: Array
) -> None:
    heap = [(np.float32(0), start) for start in np.flatnonzero(distances == 0)]
    while heap:
        distance, node = heapq.heappop(heap)
        edge = first[node] if distance == distances[node] else -1
        while edge >= 0:
            through = np.float32(distance + lengths[edge])
            if through < distances[targets[edge]]:
                distances[targets[edge]] = through
                heapq.heappush(heap, (through, targets[edge]))
            edge = following[edge]
