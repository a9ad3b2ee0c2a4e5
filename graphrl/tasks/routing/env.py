"""The dynamics of routing."""

from __future__ import annotations

import networkx as nx
import numpy as np

from graphrl.envs.hooks import HasBaseline, HasPositions, Problem
from graphrl.envs.protocol import Agents, Observation, Outcome
from graphrl.envs.python.env import GraphEnv
from graphrl.errors import InputError
from graphrl.specs.actions import SelectEdge
from graphrl.specs.graph import HeteroGraphSpec
from graphrl.storage.files import StrPath
from graphrl.tasks.graph_files import Columns, read_graph
from graphrl.tasks.instances import Graph, Size, draw_size, size_range
from graphrl.tasks.routing import instances, reference, state

_LINK, _HOP = ("router", "link", "router"), ("packet", "hop", "router")
_USE_KEPT = 0.7  # of a link's running mean of use, each tick


class Routing(GraphEnv, Problem, HasBaseline, HasPositions):
    """Each packet picks a link out of its router. A link carries one packet a tick, the oldest.

    The others stay, and pick again. A packet pays 1 for each tick until it is delivered. It is
    a node with an edge for each link that it can take, since what a link is worth depends on
    the packet's destination.

    An instance is a network, as a NetworkX graph or a PyG ``Data``. The env draws its traffic.

    Args:
        routers: the size of the random networks, or an inclusive range. An instance may have as
            many routers as its upper end.
        load: the chance that a flow sends a packet on a tick. At 1, one flow fills a link.
        ticks: how long the flows send. The episode is truncated after ``4 * ticks + 20`` steps.
        link_state: add features from the recent use of all links in the network.

    Examples:
        >>> from functools import partial
        >>> env = partial(Routing, routers=12)
        >>> gr.evaluate(Routing.baseline, env, episodes=2).extras["delivered"]
        [1.0, 1.0]
    """

    baseline = staticmethod(reference.queue_aware)

    def __init__(
        self,
        routers: Size = (12, 20),
        load: float = 0.9,
        ticks: int = 20,
        *,
        link_state: bool = True,
    ) -> None:
        self._sizes = size_range(routers, "routers", 5)
        if not 0 <= load <= 1 or ticks < 1:
            raise InputError(f"load must be from 0 to 1 and ticks positive: {load}, {ticks}.")
        hop = {"edge_attr": 5, "link_state": 3} if link_state else {"edge_attr": 5}
        spec = HeteroGraphSpec(
            nodes={"packet": {"x": 2}, "router": {"x": 2}},
            edges={_LINK: {}, _HOP: hop},
        )
        agents = Agents(SelectEdge(edge_type=_HOP), self._sizes[1] // 3 * ticks, node_type="packet")
        extras = {"delay": 1, "delivered": 1}
        super().__init__(spec, agents=agents, extras=extras, max_steps=4 * ticks + 20)
        self._load, self._ticks, self._link_state = load, ticks, link_state

    def read_instance(
        self, path: StrPath, columns: Columns | None = None, format: str | None = None
    ) -> nx.Graph:
        """The graph in a file. Links go both ways, and have no weight.

        Args:
            path: the file, which may be gzipped.
            columns: a table's two end columns, by title or by number from 1.
            format: the name of the format, where the suffix does not give it.
        """
        return read_graph(path, columns, format, weighted=False)

    def new_episode(self, instance: Graph | None = None) -> None:
        if instance is None:
            routers = draw_size(self.rng, self._sizes)
            self._network = instances.generate(self.rng, routers, self._load, self._ticks)
        else:
            graph = instances.checked(instance, self._sizes[1])
            self._network = instances.with_traffic(self.rng, graph, self._load, self._ticks)
        self._born, self._at, self._to = self._network.packets.T.copy()
        self._tick = self._waited = 0
        self._use = np.zeros(self._network.linked.shape)

    def observe(self) -> Observation:
        network = self._network
        self._packets = np.flatnonzero((self._born <= self._tick) & (self._at != self._to))
        at, to = self._at[self._packets], self._to[self._packets]
        packet, self._ahead = network.linked[at].nonzero()
        hops = state.Hops(at, to, packet, self._ahead)
        features, demand = state.queue_features(network, hops)
        elders = hops.elders().sum(1)
        graph = {
            "packet": {"x": np.column_stack([network.hops[at, to] / 4, np.log1p(elders)])},
            "router": {"x": np.log1p(np.column_stack([demand.sum(1), demand.max(1)]))},
            _LINK: {"edge_index": np.array(network.linked.nonzero()[::-1])},
            _HOP: {"edge_index": np.array([packet, self._ahead]), "edge_attr": features},
        }
        if self._link_state:
            graph[_HOP]["link_state"] = state.link_state_features(network, hops, self._use)
        extras = {"delay": self._waited / len(self._at), "delivered": (self._at == self._to).mean()}
        agents = {number: row for row, number in enumerate(self._packets.tolist())}
        return Observation(graph, agents, extras=extras)

    def node_positions(self) -> dict[str, np.ndarray]:
        places = nx.spring_layout(nx.Graph(self._network.linked), seed=0)
        return {"router": np.array(list(places.values()))}

    def act(self, action: dict[int, int]) -> Outcome:
        packets = self._packets
        ahead = self._ahead[[action[number] for number in packets.tolist()]]
        links = self._at[packets] * len(self._network.linked) + ahead
        asked, oldest, askers = np.unique(links, return_index=True, return_counts=True)
        self._use *= _USE_KEPT
        self._use.flat[asked] += (1 - _USE_KEPT) * askers
        self._at[packets[oldest]] = ahead[oldest]
        self._tick += 1
        self._waited += len(packets)
        return Outcome(dict.fromkeys(action, -1.0), terminated=(self._at == self._to).all())
