"""The minimum spanning tree of the cities that are left, which shows pockets and dead ends."""

from __future__ import annotations

import numpy as np

from graphrl.ragged.compiled import Array, compiled

TREE_WIDTH = 8


@compiled
def describe_trees(places: Array, real: Array, here: int, goal: int) -> tuple[Array, Array]:
    """Each city's parent in a tree that grows from ``goal``, and its features.

    ``places`` is ``[tours, cities]`` and complex. The trunk is the way from ``here`` to ``goal``.

    The features are the edge to the parent, the degree, the size and the length of the subtree,
    whether the city is on the trunk, where and how far out its branch is, and that branch's size.
    """
    parents = np.full(places.shape, -1)
    features = np.zeros((*places.shape, TREE_WIDTH))
    for tour in range(len(places)):
        parent, count = parents[tour], places.shape[1]
        order, length = _grow(places[tour], real[tour], goal, parent)
        degree, below, weight = np.zeros(count), np.ones(count), np.zeros(count)
        for city in order[:0:-1]:
            degree[city] += 1
            degree[parent[city]] += 1
            below[parent[city]] += below[city]
            weight[parent[city]] += weight[city] + length[city]
        # How far along the trunk a city's branch leaves it, and how far out on that it is.
        along, out, branch = np.full(count, -1.0), np.zeros(count), np.zeros(count)
        city, along[here] = here, 0
        while city != goal:
            along[parent[city]] = along[city] + length[city]
            city = parent[city]
        for city in order:
            up, on_trunk = parent[city], along[city] >= 0
            if not on_trunk:
                along[city], out[city] = along[up], out[up] + length[city]
                branch[city] = branch[up] or below[city]
            features[tour, city] = (
                np.tanh(length[city]),
                degree[city] / 2 - 1,
                min(np.log(below[city]), 4) / 2,
                min(np.log1p(weight[city]), 3),
                1.0 * on_trunk,
                min(np.log1p(along[city]), 3),
                min(np.log1p(out[city]), 3),
                min(np.log1p(branch[city]), 4) / 2,
            )
    return parents, features


@compiled
def _grow(places: Array, real: Array, root: int, parent: Array) -> tuple[Array, Array]:
    """Prim's algorithm. Returns the cities as they join, and each one's edge to its parent."""
    order = np.nonzero(real)[0]
    squares = np.full(len(places), np.inf)
    nearest = int(np.searchsorted(order, root))
    squares[root] = 0
    for joined in range(len(order)):
        order[joined], order[nearest] = order[nearest], order[joined]
        city, least = order[joined], np.inf
        for rank in range(joined + 1, len(order)):
            other = order[rank]
            step = places[other] - places[city]
            square = step.real * step.real + step.imag * step.imag
            if square < squares[other]:
                squares[other], parent[other] = square, city
            if squares[other] < least:
                least, nearest = squares[other], rank
    return order, np.sqrt(squares)
