"""The edges of a batch of graphs, whose nodes are padded to one number."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor


class PaddedEdges:
    """Node ``i`` of graph ``b`` has the number ``b * width + i``.

    That is its place in a ``[graphs, width]`` tensor, so ``tensor.take(index)`` has the values at
    the ends of all edges.

    Attributes:
        index: ``[2, E]`` numbers of nodes. Each edge is there both ways, in order of the targets.
    """

    def __init__(self, width: int, device: torch.device | str | None) -> None:
        self.width = width
        self.index = torch.zeros(2, 0, dtype=torch.int64, device=device)

    def graph_of(self, nodes: Tensor) -> Tensor:
        return nodes // self.width

    def make_room(self, nodes: int) -> int:
        """Widen for a graph of this size, and return the columns that tensors of nodes now lack."""
        more = max(nodes - self.width, 0)
        if more:
            self.index = self.index + self.graph_of(self.index) * more
            self.width += more
        return more

    def replace(self, which: Tensor, graphs: Sequence[np.ndarray]) -> Tensor:
        """Put in a new graph for each true entry of ``which``, as ``[2, E]`` with each edge once.

        Returns:
            Each edge's place in this sequence: the old edges, then each new graph's edges twice.
        """
        parts = [self.index]
        for number, edges in zip(which.nonzero()[:, 0].tolist(), graphs, strict=True):
            both_ways = np.hstack([edges, edges[::-1]]) + number * self.width
            parts.append(torch.from_numpy(both_ways).to(self.index.device))
        edges_so_far = torch.cat(parts, 1)
        stays = which.new_ones(edges_so_far.shape[1])
        stays[: self.index.shape[1]] = ~which[self.graph_of(self.index[0])]
        places = stays.nonzero()[:, 0]
        places = places[edges_so_far[1, places].argsort(stable=True)]
        self.index = edges_so_far[:, places]
        return places


def rows_among(shown: Tensor, nodes: Tensor) -> Tensor:
    """The rows of these nodes in a mega-graph that holds the nodes of the mask ``shown``."""
    return (shown.view(-1).cumsum(0) - 1).take(nodes)
