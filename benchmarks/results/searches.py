"""Compiled local searches to compare with. Each runs on one thread, for a given time."""

import time

import networkx as nx
import numba
import numpy as np


def tabu_search(graph: nx.Graph, seconds: float) -> float:
    """The weight of a cut. Each walk starts from the best cut, with some random nodes flipped."""
    matrix, rng = nx.to_scipy_sparse_array(graph, dtype=float), np.random.default_rng(0)
    arrays = matrix.indptr, matrix.indices, matrix.data
    _walk.compile(tuple(map(numba.typeof, (*arrays, np.ones(1, np.int64), rng))))
    deadline = time.monotonic() + seconds
    best, most = rng.choice([-1, 1], len(graph)), -np.inf
    while time.monotonic() < deadline:
        start = np.where(rng.random(len(best)) < rng.uniform(0.05, 0.5), -best, best)
        side = _walk(*arrays, start, rng)
        if (cut := (matrix.sum() - side @ matrix @ side) / 4) >= most:
            best, most = side, cut
    return float(most)


@numba.njit
def _walk(
    starts: np.ndarray,
    others: np.ndarray,
    weights: np.ndarray,
    side: np.ndarray,
    rng: np.random.Generator,
) -> np.ndarray:
    """Flip the best node that is not tabu, or one that beats the best cut. Returns that cut."""
    count = len(side)
    gain, free_at = np.zeros(count), np.zeros(count, np.int64)
    for node in range(count):
        for edge in range(starts[node], starts[node + 1]):
            gain[node] += weights[edge] * side[node] * side[others[edge]]
    behind, best = 0.0, side.copy()
    for step in range(100 * count):
        pick, most, ties = 0, -np.inf, 0
        for node in range(count):
            if gain[node] >= most and (free_at[node] <= step or gain[node] > behind):
                ties = ties + 1 if gain[node] == most else 1
                if ties == 1 or rng.random() * ties < 1:
                    pick, most = node, gain[node]
        behind -= gain[pick]
        side[pick], gain[pick] = -side[pick], -gain[pick]
        free_at[pick] = step + 3 + int(rng.random() * count / 10)
        for edge in range(starts[pick], starts[pick + 1]):
            gain[others[edge]] += 2 * weights[edge] * side[pick] * side[others[edge]]
        if behind < 0:
            behind, best = 0.0, side.copy()
    return best


def annealing(graph: nx.Graph, seconds: float) -> int:
    """The size of the largest independent set that simulated annealing meets."""
    matrix, rng = nx.to_scipy_sparse_array(graph), np.random.default_rng(0)
    inside, blockers = np.zeros(len(graph), bool), np.zeros(len(graph), np.int64)
    state = matrix.indptr, matrix.indices, inside, blockers, rng
    _moves(*state, 0.5, 0)  # compiles
    started, most = time.monotonic(), 0
    while (progress := (time.monotonic() - started) / seconds) < 1:
        most = max(most, _moves(*state, 0.03 * 0.01**progress, 20_000))
    return most


@numba.njit
def _moves(
    starts: np.ndarray,
    others: np.ndarray,
    inside: np.ndarray,
    blockers: np.ndarray,
    rng: np.random.Generator,
    leaving: float,
    count: int,
) -> int:
    """A random node enters if at most one neighbour is inside, which it then drives out."""

    def flip(node: int) -> int:
        inside[node] = not inside[node]
        change = 1 if inside[node] else -1
        for edge in range(starts[node], starts[node + 1]):
            blockers[others[edge]] += change
        return change

    size = most = inside.sum()
    for _ in range(count):
        node = int(rng.random() * len(inside))
        if inside[node]:
            if rng.random() < leaving:
                size += flip(node)
        elif blockers[node] <= 1:
            for edge in range(starts[node], starts[node + 1]):
                if inside[others[edge]]:
                    size += flip(others[edge])
            size += flip(node)
            most = max(most, size)
    return most
