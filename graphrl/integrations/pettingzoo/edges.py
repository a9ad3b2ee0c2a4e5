"""Reads the edges that a user gives for a PettingZoo env."""

from __future__ import annotations

import warnings
from collections.abc import Iterable, Sequence
from numbers import Integral
from typing import Any

import networkx as nx
import numpy as np
import torch

from graphrl.specs.ids import AgentId

Edges = Iterable[Sequence[Any]] | np.ndarray | torch.Tensor


class EdgeReader:
    """Turns edges into ``(source, target)`` names, followed by the features if ``width`` is not 0.

    A ``[2, E]`` array holds places in ``agents``. So do pairs of ints, unless an agent's name is
    an int: then pairs hold names.
    """

    def __init__(self, agents: Sequence[AgentId], width: int, undirected: bool) -> None:
        self.agents, self.width, self.undirected = list(agents), width, undirected
        self.known = set(agents)
        self.int_names = any(isinstance(agent, Integral) for agent in agents)
        self.by_column: bool | None = None

    def __call__(self, edges: Edges) -> list[tuple[Any, ...]]:
        if isinstance(edges, str):
            raise TypeError(
                f"edges must be pairs of agents, got {edges!r}. To join all agents, pass "
                "itertools.permutations(env.possible_agents, 2)."
            )
        if isinstance(edges, nx.Graph):
            raise TypeError("Pass graph.edges, with undirected=True if they go both ways.")
        if isinstance(edges, nx.reportviews.OutMultiEdgeView) and not self.width:
            edges = edges(keys=False)
        named: list[tuple[Any, ...]]
        if isinstance(edges, np.ndarray | torch.Tensor) and self._is_edge_index(edges):
            named = [(self._at(a), self._at(b)) for a, b in edges.T.tolist()]
        else:
            named = [self._named(tuple(edge)) for edge in edges]
        if not self.undirected:
            return named
        listed = {edge[:2] for edge in named}
        return named + [(b, a, *rest) for a, b, *rest in named if (b, a) not in listed]

    def _is_edge_index(self, edges: np.ndarray | torch.Tensor) -> bool:
        is_tensor = isinstance(edges, torch.Tensor)
        array = edges.cpu().numpy() if isinstance(edges, torch.Tensor) else edges
        if not array.size:
            return array.shape == (2, 0)
        if self.width or array.ndim != 2 or array.dtype.kind not in "iu":
            return False
        if array.shape != (2, 2):
            # A function that has shown its layout keeps it when there happen to be two edges.
            self.by_column = len(array) == 2
            return self.by_column
        if self.by_column is not None:
            return self.by_column
        by_column = is_tensor or not self.int_names
        if not is_tensor and array[0, 1] != array[1, 0]:
            line = "column" if by_column else "row"
            warnings.warn(
                f"A 2 x 2 array of edges is read with an edge in each {line}. A list of pairs or a "
                "[2, E] tensor leaves no doubt.",
                stacklevel=2,
            )
        return by_column

    def _named(self, edge: tuple[Any, ...]) -> tuple[Any, ...]:
        if len(edge) != (3 if self.width else 2):
            form = "(source, target, features)" if self.width else "(source, target)"
            hint = "" if self.width else " An edge_index must be an array or tensor of ints."
            raise ValueError(
                f"With edge_features={self.width}, an edge is {form}; got {edge!r:.80}.{hint}"
            )
        ends = [end.item() if isinstance(end, torch.Tensor) else end for end in edge[:2]]
        if not self.int_names and all(isinstance(end, Integral) for end in ends):
            ends = [self._at(int(end)) for end in ends]
        if not self.known.issuperset(ends):
            raise ValueError(f"The edge {tuple(ends)} must join two of {self.agents[:20]}.")
        return (*ends, *edge[2:])

    def _at(self, place: int) -> AgentId:
        if not 0 <= place < len(self.agents):
            raise ValueError(
                f"The edges' numbers are places in possible_agents, from 0 to "
                f"{len(self.agents) - 1}; got {place}."
            )
        return self.agents[place]
