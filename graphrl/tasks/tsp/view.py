"""What a traveller sees: the nearest unvisited cities in full, and a summary of the rest."""

from __future__ import annotations

from typing import Any

import numpy as np

from graphrl.tasks.tsp.tree import TREE_WIDTH, describe_trees

CHOICES = 20
NODE_WIDTH, EDGE_WIDTH, SECTORS = 12 + TREE_WIDTH, 6, 8
OUTLOOK_WIDTH = 3 * SECTORS + 6
_NEIGHBOURS, _MOST_IN_TREE = 6, 150
_FAR = 1e3


def look(
    plane: np.ndarray, left: np.ndarray, here: np.ndarray, goal: np.ndarray
) -> tuple[dict[str, Any], np.ndarray]:
    """The mega-graph of some tours, and for each the cities on offer, with -1 for none.

    ``plane`` has ``[tours, cities]`` complex places, and ``left`` says which are unvisited.

    ``x`` has a city's place and distance in the frame, the logarithm of that distance, its detour
    and its distance to the goal, its distance to a hidden city, the hidden cities in its direction,
    its rank, whether it is the current city or the goal, its distance to the nearest shown city,
    and the columns of :func:`describe_trees`.
    """
    tours = np.arange(len(plane))
    offset = plane - plane[tours, here, None]
    distance = np.where(left, abs(offset), np.inf)
    order = distance.argsort(1)[:, : max(min(left.sum(1).max(), _MOST_IN_TREE), CHOICES)]
    reach = np.take_along_axis(distance, order, 1)
    offered, hidden = np.isfinite(reach[:, :CHOICES]), left.copy()
    np.put_along_axis(hidden, order[:, :CHOICES], False, 1)
    radius = np.where(offered, reach[:, :CHOICES], 0).max(1, keepdims=True).clip(min=1e-9)
    framed = _in_frame(offset / radius, left, goal)

    # The rows of a graph are the cities on offer, the current one and the goal.
    shown = np.pad(offered, ((0, 0), (0, 2)), constant_values=True)
    cities = np.column_stack([order[:, :CHOICES], here, goal])
    place, home = np.take_along_axis(framed, cities, 1), framed[tours, goal, None]
    beyond = np.where(np.isfinite(reach), np.take_along_axis(framed, order, 1), _FAR)[:, CHOICES:]
    to_hidden = abs(place[:, :, None] - beyond[:, None, :CHOICES]).min(2, initial=_FAR)
    in_tree = np.hstack([shown, np.isfinite(reach[:, CHOICES:])])
    parent, of_tree = describe_trees(np.hstack([place, beyond]), in_tree, CHOICES, CHOICES + 1)
    counts, centres = _sectors(framed, hidden)
    near, role = _squashed(place), np.broadcast_to(np.arange(CHOICES + 2), place.shape)
    columns = [
        near.real,
        near.imag,
        abs(near),
        np.log(abs(place).clip(0.01, 100)) / 2,
        (abs(place - home) - abs(home)).clip(-1, 1),
        np.log1p(abs(place - home).clip(max=_FAR)),
        np.tanh(to_hidden / 2),
        np.log1p(np.take_along_axis(counts, _sector_of(place), 1)).clip(max=4) / 2,
        1 / (1 + role),
        role == CHOICES,
        role == CHOICES + 1,
    ]
    (tour, source, target), spacing = _nearest_edges(near, shown)
    x = np.dstack([*columns, spacing, of_tree[:, : CHOICES + 2]])[shown]
    row = shown.cumsum().reshape(shown.shape) - 1
    graph = {
        "x": x,
        "on_offer": (role < CHOICES)[shown],
        "edge_index": np.stack([row[tour, source], row[tour, target]]),
        "step": _of_edges(near, parent, tour, source, target),
        "outlook": _outlook(left, counts, centres, home, to_hidden),
        "batch": shown.nonzero()[0],
    }
    return graph, np.where(offered, order[:, :CHOICES], -1)


def _of_edges(
    place: np.ndarray, parent: np.ndarray, tour: np.ndarray, source: np.ndarray, target: np.ndarray
) -> np.ndarray:
    """Its vector, its length and the logarithm of that, and whether the tree has it, each way."""
    step = place[tour, source] - place[tour, target]
    in_tree = [parent[tour, source] == target, parent[tour, target] == source]
    return np.stack([step.real, step.imag, abs(step), np.log(abs(step) + 0.01) / 2, *in_tree], -1)


def _outlook(
    left: np.ndarray,
    counts: np.ndarray,
    centres: np.ndarray,
    home: np.ndarray,
    to_hidden: np.ndarray,
) -> np.ndarray:
    remaining = left.sum(1, keepdims=True)
    columns = [
        np.log1p(counts).clip(max=4) / 2,
        centres.real,
        centres.imag,
        _squashed(home).real,
        np.log1p(remaining).clip(max=5) / 2,
        remaining <= CHOICES,
        1 / (1 + remaining),
        np.tanh(to_hidden[:, -1:] / 2),  # from the goal
        np.tanh(to_hidden[:, -2:-1] / 2),  # from the current city
    ]
    return np.concatenate(columns, 1)


def _in_frame(offset: np.ndarray, left: np.ndarray, goal: np.ndarray) -> np.ndarray:
    """Turned so that the goal lies to the right, and mirrored so that most cities lie above."""
    centre = np.where(left, offset, 0).sum(1, keepdims=True)
    heading = np.take_along_axis(offset, goal[:, None], 1)
    turn = np.exp(-1j * np.angle(np.where(heading == 0, centre, heading)))
    turned = offset * turn
    # On the first step the centre itself is the heading, so the side comes from the skew.
    side = (np.where(left, turned.imag, 0) ** np.where(heading == 0, 3, 1)).sum(1, keepdims=True)
    return np.where(side < 0, turned.conj(), turned)


def _squashed(place: np.ndarray) -> np.ndarray:
    """Past the cities on offer, a distance counts by its logarithm."""
    size = abs(place).clip(min=1)
    return place / size * (1 + np.log(size).clip(max=3))


def _sector_of(place: np.ndarray) -> np.ndarray:
    return np.rint(np.angle(place) * SECTORS / (2 * np.pi)).astype(np.int64) % SECTORS


def _sectors(framed: np.ndarray, hidden: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The number and the mean place of the hidden cities in each direction."""
    place, size = framed[hidden], len(framed) * SECTORS
    cell, near = hidden.nonzero()[0] * SECTORS + _sector_of(place), _squashed(place)
    counts = np.bincount(cell, minlength=size)
    total = np.bincount(cell, near.real, size) + 1j * np.bincount(cell, near.imag, size)
    return counts.reshape(-1, SECTORS), (total / counts.clip(min=1)).reshape(-1, SECTORS) / 2


def _nearest_edges(place: np.ndarray, shown: np.ndarray) -> tuple[Any, np.ndarray]:
    """Edges to each row from its nearest, as (tour, source, target), and its shortest length."""
    apart = abs(place[:, :, None] - place[:, None])
    apart[~(shown[:, :, None] & shown[:, None]) | np.eye(place.shape[1], dtype=bool)] = np.inf
    nearest = apart.argsort(2)[:, :, :_NEIGHBOURS]
    lengths = np.take_along_axis(apart, nearest, 2)
    tour, target, rank = np.isfinite(lengths).nonzero()
    return (tour, nearest[tour, target, rank], target), lengths[:, :, 0].clip(max=2)
