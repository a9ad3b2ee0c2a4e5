"""The edges of a file, and the one rule for those that it lists twice."""

from __future__ import annotations

from array import array
from collections.abc import Hashable, Mapping, Sequence
from pathlib import Path

import networkx as nx
import numpy as np

from graphrl.errors import InputError
from graphrl.tasks.lines import as_number


class Edges:
    """Edges in flat arrays, which take far less memory than the graph that they become.

    An end is a position in ``labels``.
    """

    def __init__(self, path: Path, weighted: bool) -> None:
        self.path, self.weighted = path, weighted
        self.labels: Sequence[Hashable] = []
        self.sources, self.targets = array("i"), array("i")
        self.weights, self.lines = array("d"), array("i")

    def __len__(self) -> int:
        return len(self.sources)

    def add(self, source: int, target: int, weight: float, line: int = 0) -> None:
        self.sources.append(source)
        self.targets.append(target)
        if self.weighted:
            self.weights.append(weight)
            self.lines.append(line)

    def graph(self) -> nx.Graph:
        """An edge may be listed once each way. With weights, any other repeat is refused."""
        graph = nx.empty_graph(self.labels)
        label = list(self.labels).__getitem__
        ends = zip(map(label, self.sources), map(label, self.targets), strict=True)
        if not self.weighted:
            graph.add_edges_from(ends)
            return graph
        repeats = self._repeats()
        for place, ((u, v), weight) in enumerate(zip(ends, self.weights, strict=True)):
            if graph.has_edge(u, v) and (repeats[place] or graph[u][v]["weight"] != weight):
                line = f", line {self.lines[place]}" if self.lines[place] else ""
                raise InputError(
                    f"{self.path}{line}: the edge {u} {v} was listed before. Give it once, with "
                    "its whole weight."
                )
            graph.add_edge(u, v, weight=weight)
        return graph

    def _repeats(self) -> np.ndarray:
        """For each edge, whether an earlier one has the same ends in the same order."""
        same = {label: place for place, label in enumerate(self.labels)}  # "2" and "2.0" are both 2
        node = np.array([same[label] for label in self.labels], np.int64)
        keys = node[np.asarray(self.sources)] * len(node) + node[np.asarray(self.targets)]
        repeats = np.ones(len(keys), bool)
        repeats[np.unique(keys, return_index=True)[1]] = False
        return repeats


def weight_among(attributes: Mapping[str, object], where: str) -> float:
    """An edge's ``weight``. Without one it is 1, unless another number could be meant."""
    values = {str(name).lower(): as_number(str(value)) for name, value in attributes.items()}
    weight = values.get("weight", 1.0)
    if weight is None:
        raise InputError(f"{where}: the weight must be a finite number.")
    numbers = {name for name in values if values[name] is not None} - {"id", "key", "label"}
    if numbers and "weight" not in numbers:
        raise InputError(
            f"{where}: there is {min(numbers)!r}, but no 'weight'. Rename that attribute if it is "
            "the weight, or add a weight of 1."
        )
    return weight
