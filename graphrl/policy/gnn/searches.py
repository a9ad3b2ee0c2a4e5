"""Breadth-first search and Dijkstra's, as compiled loops and as operators for tracers."""

from __future__ import annotations

import heapq
from typing import Any

import numpy as np
import torch
from torch import Tensor

from graphrl.policy.gnn.loops import to_array
from graphrl.policy.probing import is_transformed
from graphrl.ragged.kernels import Array, compiled


def spread(edge_index: Tensor, lengths: Tensor, marked: Tensor) -> Tensor:
    """For each column of the ``[nodes, sets]`` flags, the distance from the nearest marked node."""
    # An operator costs more than a small search.
    return (_spread_operator if is_transformed() else _spread)(edge_index, lengths, marked)


def between(
    edge_index: Tensor, lengths: Tensor, starts: Tensor, which: Tensor, ends: Tensor, nodes: int
) -> Tensor:
    """The distance from ``starts[which]`` to each of the ``ends``. No path leaves the start -1."""
    if torch.compiler.is_exporting():  # ONNX has no queue, so it fills a table
        return spread(edge_index, lengths, torch.arange(nodes).unsqueeze(1) == starts)[ends, which]
    search = _between_operator if is_transformed() else _between
    return search(edge_index, lengths, starts.index_select(0, which), ends, nodes)


def _spread(edge_index: Tensor, lengths: Tensor, marked: Tensor) -> Tensor:
    edges = _node_numbers(edge_index, marked.shape[0])
    distances = _from_sets(edges, to_array(lengths), to_array(marked.T))
    return torch.from_numpy(distances.T.copy()).to(marked.device)


def _between(
    edge_index: Tensor, lengths: Tensor, starts: Tensor, ends: Tensor, nodes: int
) -> Tensor:
    edges, last = _node_numbers(edge_index, nodes), _node_numbers(ends, nodes)
    first = _node_numbers(starts + 1, nodes + 1) - 1
    order = first.argsort(kind="stable")
    distances = _of_pairs(edges, to_array(lengths), first, last, order, nodes)
    return torch.from_numpy(distances).to(ends.device)


_spread_operator = torch.library.custom_op("graphrl::spread", _spread, mutates_args=())
_spread_operator.register_fake(lambda edge_index, lengths, marked: lengths.new_empty(marked.shape))
_between_operator = torch.library.custom_op("graphrl::between", _between, mutates_args=())
_between_operator.register_fake(lambda _, lengths, starts, *rest: lengths.new_empty(starts.shape))


def _node_numbers(numbers: Tensor, nodes: int) -> Array:
    array = to_array(numbers.long())
    if array.size and array.view(np.uint64).max() >= nodes:  # the loops check nothing
        raise IndexError(f"An edge or a pointer points outside the graph's {nodes} nodes.")
    return array


@compiled
def largest_in_graphs(values: Array, graph: Array, count: int) -> Array:
    """For each row of the ``[nodes, columns]`` values, the largest in its graph, or else 0."""
    largest = np.zeros((count, values.shape[1]), values.dtype)
    for node in range(len(graph)):
        if not 0 <= graph[node] < count:
            raise IndexError("A node lies outside the graphs of its batch.")
        for column in range(values.shape[1]):
            largest[graph[node], column] = max(largest[graph[node], column], values[node, column])
    return largest[graph]


@compiled
def _from_sets(edges: Array, lengths: Array, marked: Array) -> Array:
    sets, nodes = marked.shape
    links, are_hops = _links(edges, lengths, nodes), (lengths == 1).all()
    distances = np.full((sets, nodes), np.inf, np.float32)
    seen, wanted = np.empty(nodes, np.int64), np.ones(nodes, np.bool_)
    for number in range(sets):
        count = 0
        for node in range(nodes):
            if marked[number, node]:
                seen[count], count = node, count + 1
        _search(links, are_hops, distances[number], seen, count, wanted, nodes)
    return distances


@compiled
def _of_pairs(
    edges: Array, lengths: Array, starts: Array, ends: Array, order: Array, nodes: int
) -> Array:
    """One search from each distinct start, which goes no farther than the ends of that start."""
    links, are_hops = _links(edges, lengths, nodes), (lengths == 1).all()
    found, distances = np.full(len(ends), np.inf, np.float32), np.full(nodes, np.inf, np.float32)
    seen, wanted = np.empty(nodes, np.int64), np.zeros(nodes, np.bool_)
    high = 0
    while high < len(order):
        low, start = high, starts[order[high]]
        while high < len(order) and starts[order[high]] == start:
            high += 1
        if start < 0:
            continue
        seen[0], missing = start, 0
        for pair in order[low:high]:
            missing += not wanted[ends[pair]]
            wanted[ends[pair]] = True
        one: Any = np.int64(1)  # for a literal, Numba would compile the search again
        count = _search(links, are_hops, distances, seen, one, wanted, missing)
        for pair in order[low:high]:
            found[pair], wanted[ends[pair]] = distances[ends[pair]], False
        for node in seen[:count]:
            distances[node] = np.inf
    return found


@compiled
def _links(edges: Array, lengths: Array, nodes: int) -> tuple[Array, Array, Array]:
    """Where each node's edges begin, and their targets and lengths, sorted by their source."""
    degrees = np.zeros(nodes + 1, np.int64)
    for source in edges[0]:
        degrees[source + 1] += 1
    first = degrees.cumsum()
    next_place, targets, in_order = first.copy(), np.empty_like(edges[1]), np.empty_like(lengths)
    for edge, source in enumerate(edges[0]):
        place = next_place[source]
        targets[place], in_order[place] = edges[1, edge], lengths[edge]
        next_place[source] += 1
    return first, targets, in_order


@compiled
def _search(
    links: tuple[Array, Array, Array],
    are_hops: bool,
    distances: Array,
    seen: Array,
    count: int,
    wanted: Array,
    missing: int,
) -> int:
    """Lower the ``distances`` from ``seen[:count]``, until the ``missing`` wanted nodes are final.

    Each node that it comes to is added to ``seen``, and it returns their number. For hops, that
    list is also the queue.
    """
    first, targets, lengths = links
    heap = [(np.float32(0), start) for start in seen[: 0 if are_hops else count]]
    for start in seen[:count]:
        distances[start] = 0
    place = 0
    while missing and (place < count if are_hops else len(heap) > 0):
        if are_hops:
            node, place = seen[place], place + 1
        else:
            distance, node = heapq.heappop(heap)
            if distance > distances[node]:
                continue
        missing -= wanted[node]
        for edge in range(first[node], first[node + 1]):
            target, through = targets[edge], np.float32(distances[node] + lengths[edge])
            if through < distances[target]:
                if distances[target] == np.inf:
                    seen[count], count = target, count + 1
                distances[target] = through
                if not are_hops:
                    heapq.heappush(heap, (through, target))
    return count
