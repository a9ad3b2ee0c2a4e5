"""Tabu search for max cut, to compare with: python -m benchmarks.tabu SECONDS FILE..."""

import argparse
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import networkx as nx
import numba
import numpy as np
from scipy.sparse import csr_array

from graphrl.tasks.max_cut.instances import read


@numba.njit(nogil=True)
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


def tabu_search(matrix: csr_array, seconds: float, seed: int) -> float:
    """Each walk starts from the best cut, with a random share of its nodes flipped."""
    rng, deadline = np.random.default_rng(seed), time.monotonic() + seconds
    best, most = rng.choice([-1, 1], matrix.shape[0]), -np.inf
    while most == -np.inf or time.monotonic() < deadline:
        start = np.where(rng.random(len(best)) < rng.uniform(0.05, 0.5), -best, best)
        side = _walk(matrix.indptr, matrix.indices, matrix.data, start, rng)
        if (cut := (matrix.sum() - side @ matrix @ side) / 4) >= most:
            best, most = side, cut
    return most


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("seconds", type=float)
    parser.add_argument("files", type=Path, nargs="+")
    arguments = parser.parse_args()
    for file in arguments.files:
        matrix = nx.to_scipy_sparse_array(read(file), dtype=float)
        tabu_search(matrix, 0, 0)  # compiles
        with ThreadPoolExecutor(2) as cores:
            cuts = cores.map(partial(tabu_search, matrix, arguments.seconds), range(2))
            print(f"{file.stem:<12}{max(cuts):g}", flush=True)
