"""Shortest paths over the edges of all types.

Distances have no gradient. The searches run on the CPU, so another device sends each batch there
in one piece, and gets the result back in one.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from itertools import accumulate, chain

import torch
from torch import Tensor

from graphrl.batching.graphs import Graphs
from graphrl.policy.gnn.searches import between, largest_in_graphs, spread
from graphrl.policy.probing import is_transformed
from graphrl.ragged.segments import add_rows
from graphrl.specs.fields import EdgeType, GraphSchema, Key

LengthField = Mapping[EdgeType, Key]
"""The key of one edge field, in each edge type that has it."""


class Paths:
    """The nodes of all types in one list, and the edges between them.

    A path is measured in several *ways*: in hops if edges may be taken backwards, in hops if they
    may not, and by each of the ``lengths``. There, an edge is free if it is of a type without
    that field, or negative.

    Attributes:
        first: by node type, the place of its first node in the list.
        graph: the graph of each node in the list.
    """

    def __init__(self, graphs: Graphs, schema: GraphSchema, lengths: Sequence[LengthField]) -> None:
        rows = [graphs.segments[name] for name in schema.nodes]
        self._totals, self._count = [nodes.total for nodes in rows], graphs.count
        self.first = dict(zip(schema.nodes, accumulate(self._totals, initial=0), strict=False))
        self.graph = torch.cat([nodes.segment_ids for nodes in rows])
        self._edges = torch.cat([self._in_list(graphs, edge_type) for edge_type in schema.edges], 1)
        self._lengths = [
            torch.cat([_lengths(graphs, edge_type, keys) for edge_type in schema.edges])
            for keys in lengths
        ]

    def _in_list(self, graphs: Graphs, edge_type: EdgeType) -> Tensor:
        edges = graphs.edges(edge_type)
        if len(self.first) == 1:
            return edges
        return torch.stack([edges[end] + self.first[edge_type[2 * end]] for end in range(2)])

    def by_type(self, values: Tensor) -> dict[str, Tensor]:
        """Split rows of the list by node type."""
        pieces = values.split(self._totals) if len(self.first) > 1 else [values]
        return dict(zip(self.first, pieces, strict=True))

    def to_marked(self, marked: Tensor, to_the_ends: bool) -> tuple[Tensor, Tensor]:
        """For each column of the ``[nodes, sets]`` flags, how far the nearest marked node is.

        Returns:
            The distances, way by way, and then those ``to_the_ends``. A node without a path counts
            as far as the farthest that has one. For the two ways in hops, whether it has a path.
        """
        edges, graph, flags, *lengths = _on_host(self._edges, self.graph, marked, *self._lengths)
        found, ways = [], _ways(edges.flip(0), lengths)
        if sets := flags.shape[1]:
            found.append(_to_the_sets(flags, graph, self._count, *chain(*ways)))
        if to_the_ends:
            found.append(_to_the_ends(*ways[0], graph, self._count))
        columns = torch.cat(found, 1).to(marked.device)
        return columns[:, 2 * sets :], columns[:, : 2 * sets]

    def to_anchors(self, anchors: Tensor, which: Tensor, nodes: Tensor, outward: bool) -> Tensor:
        """``[nodes, ways]``, from each of the ``nodes`` to ``anchors[which]``, or ``outward``.

        It is infinite where there is no path, or the anchor is -1.
        """
        tensors = _on_host(self._edges, anchors, which, nodes, *self._lengths)
        edges, anchors, which, ends, *lengths = tensors
        ways, total = _ways(edges if outward else edges.flip(0), lengths), self.graph.shape[0]
        found = [between(links, along, anchors, which, ends, total) for links, along in ways]
        return torch.stack(found, 1).to(nodes.device)


def _lengths(graphs: Graphs, edge_type: EdgeType, keys: LengthField) -> Tensor:
    if edge_type not in keys:
        return torch.zeros_like(graphs.edges(edge_type)[0], dtype=torch.float32)
    return graphs.values[keys[edge_type]].detach().flatten().float().clamp(min=0)


def _ways(edges: Tensor, lengths: Sequence[Tensor]) -> list[tuple[Tensor, Tensor]]:
    """The edges that a search may follow, and their lengths."""
    hops = torch.ones_like(edges[0], dtype=torch.float32)
    either_way = torch.cat([edges, edges.flip(0)], 1), torch.cat([hops, hops])
    return [either_way, *((edges, steps) for steps in (hops, *lengths))]


def _on_host(*tensors: Tensor) -> Sequence[Tensor]:
    """With one wait for the device. Under a tracer, the searches fetch their own inputs."""
    if tensors[0].is_cpu or is_transformed():
        return tensors
    contents = [tensor.flatten().contiguous().view(torch.uint8) for tensor in tensors]
    pieces = torch.cat(contents).cpu().split([len(content) for content in contents])
    return [
        piece.clone().view(tensor.dtype).view(tensor.shape)  # the copy is aligned
        for piece, tensor in zip(pieces, tensors, strict=True)
    ]


def _largest(values: Tensor, graph: Tensor, count: int) -> Tensor:
    """For each node, the largest of the ``[nodes, columns]`` values in its graph, or else 0."""
    if not is_transformed():
        return torch.from_numpy(largest_in_graphs(values.numpy(), graph.numpy(), count))
    index = graph.unsqueeze(1).expand_as(values)
    largest = values.new_zeros(count, values.shape[1]).scatter_reduce(0, index, values, "amax")
    return largest.index_select(0, graph)


def _reusing_the_last(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """From one step of an episode to the next, the edges and often the marks stay the same."""
    last: tuple[Sequence[Tensor], Tensor] = [], torch.empty(0)

    def reusing(*arguments: Tensor | int) -> Tensor:
        nonlocal last
        if is_transformed():
            return function(*arguments)
        inputs = [torch.as_tensor(argument) for argument in arguments]
        last_inputs, result = last  # in one read, as another thread may replace it
        if len(inputs) != len(last_inputs) or not all(map(torch.equal, inputs, last_inputs)):
            result = function(*arguments)
            last = [tensor.clone() for tensor in inputs], result
        return result

    return reusing


@_reusing_the_last
def _to_the_sets(flags: Tensor, graph: Tensor, count: int, *ways: Tensor) -> Tensor:
    """Whether there are paths, and the distances. ``ways`` has edges and lengths in turn."""
    found = torch.cat([spread(*way, flags) for way in zip(ways[::2], ways[1::2], strict=True)], 1)
    has_path = found < torch.inf
    farthest = _largest(found.where(has_path, 0), graph, count)
    return torch.cat(
        [has_path[:, : 2 * flags.shape[1]].float(), found.where(has_path, farthest)], 1
    )


@_reusing_the_last
def _to_the_ends(edges: Tensor, hops: Tensor, graph: Tensor, count: int) -> Tensor:
    """The hops to two opposite ends of the graph, and to the farther. A central node is near both.

    Each search starts from the nodes that the one before found farthest, and the first from those
    of the highest degree. Tied nodes all count, so their order does not matter.
    """
    far, found = add_rows(hops, edges[0], graph.shape[0]).unsqueeze(1), []
    farthest = _largest(far, graph, count)
    for _ in range(3):
        distances = spread(edges, hops, far == farthest)
        has_path = distances < torch.inf
        far = distances.where(has_path, -1)
        farthest = _largest(far, graph, count)
        found.append(distances.where(has_path, farthest))
    return torch.cat([*found[1:], torch.maximum(*found[1:])], 1)
