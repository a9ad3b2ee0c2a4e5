"""Routing: its dynamics, its random networks, and the features of a packet's links."""

from __future__ import annotations

from typing import NamedTuple

import networkx as nx
import numpy as np
from scipy.sparse import csr_array
from scipy.sparse.csgraph import dijkstra

from graphrl.envs.graph_env import GraphEnv
from graphrl.envs.protocol import Agents, HasBaseline, HasPositions, Observation, Outcome
from graphrl.errors import InputError
from graphrl.specs.actions import SelectEdge
from graphrl.specs.graph import HeteroGraphSpec
from graphrl.tasks.graph_files import GraphProblem
from graphrl.tasks.graphs import Graph, Size, Sizes, all_equal, as_networkx
from graphrl.tasks.routing import reference

_LINK, _HOP = ("router", "link", "router"), ("packet", "hop", "router")
_USE_KEPT = 0.7  # of a link's running mean of use, each tick
_TICKS_PER_USER = 0.5  # what a link costs more for each packet a tick that has been asking for it
_TICKS_PER_ELDER = 1.5  # more than one, as further elders arrive while a packet waits


class Routing(GraphEnv, GraphProblem, HasBaseline, HasPositions):
    """Each packet picks a link out of its router. A link carries one packet a tick, the oldest.

    The others stay, and pick again. A packet pays 1 for each tick until it is delivered. It is
    a node with an edge for each link that it can take, since what a link is worth depends on
    the packet's destination.

    An instance is a connected network without unequal weights, as a NetworkX graph or a PyG
    ``Data``. The env draws its traffic. Parallel links each carry a packet. A directed link is
    one-way, so a ``Data`` lists a two-way link in both directions.

    The graph has a ``hop`` edge from each ``packet`` to each ``router`` that it can reach next, and
    a ``link`` edge to each router from those that it can send to. Each packet spreads a demand of 1
    evenly over the first links of its shortest paths. An elder is an older packet at the same
    router. Demands and counts are ``log(1 + value)``, except in ``link_state``. The fields have
    these columns:

    - ``packet.x``: the hops left, over 4; its elders.
    - ``router.x``: the demand for all its links; the demand for its busiest link.
    - hop ``edge_attr``: the hops saved, which is 1, 0 or -1, or less among one-way links; the
      elders' demand for this link; all demand for it; the least demand for a link that leads from
      its end nearer to the destination; the number of such links.
    - hop ``link_state``: the ticks from its end to the destination, where busy links cost more,
      less those of the packet's best hop; the elders that take it if each avoids those before it;
      the packets a tick that have lately asked for it.

    The extra ``delay`` is the mean ticks of a packet, and ``delivered`` is the share that arrived.

    Args:
        routers: the size of the random networks, or an inclusive range. An instance may have as
            many routers as its upper end.
        load: the chance that a flow sends a packet on a tick. At 1, one flow fills a link.
        ticks: how long the flows send. The episode is truncated after ``4 * ticks + 20`` steps.
        link_state: add features from the recent use of all links in the network.
        toll: a packet that takes a link also pays for the tick of each packet that it keeps
            waiting. Parallel links share that. The extras leave tolls out.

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
        toll: bool = False,
    ) -> None:
        self._sizes = Sizes(routers, "routers", 5)
        if not 0 <= load <= 1 or ticks < 1:
            raise InputError(f"load must be from 0 to 1 and ticks positive: {load}, {ticks}.")
        hop = {"edge_attr": 5, "link_state": 3} if link_state else {"edge_attr": 5}
        spec = HeteroGraphSpec(
            nodes={"packet": {"x": 2}, "router": {"x": 2}},
            edges={_LINK: {}, _HOP: hop},
        )
        agents = Agents(
            SelectEdge(edge_type=_HOP), self._sizes.high // 3 * ticks, node_type="packet"
        )
        extras = {"delay": 1, "delivered": 1}
        super().__init__(spec, agents=agents, extras=extras, max_steps=4 * ticks + 20)
        self._load, self._ticks, self._link_state, self._toll = load, ticks, link_state, toll

    def new_episode(self, instance: Graph | None = None) -> None:
        if instance is None:
            routers = self._sizes.draw(self.rng)
            self._network = generate(self.rng, routers, self._load, self._ticks)
            self._links_between = self._network.linked.astype(int)
        else:
            graph = self._checked(instance)
            self._network = with_traffic(self.rng, graph, self._load, self._ticks)
            self._links_between = nx.to_numpy_array(graph, dtype=int, weight=None)
        self._born, self._at, self._to = self._network.packets.T.copy()
        self._tick = self._waited = 0
        self._use = np.zeros(self._network.linked.shape)

    def _checked(self, network: Graph) -> nx.Graph:
        graph, most = as_networkx(network, weighted=True), self._sizes.high
        is_connected = nx.is_strongly_connected if graph.is_directed() else nx.is_connected
        if len(graph) < 3 or not is_connected(graph):
            raise InputError(
                "A network needs at least 3 routers, and a path between each two. A directed link, "
                "as in an edge_index, is one-way, so list the others both ways."
            )
        if not all_equal(
            weight for u, v, weight in graph.edges(data="weight", default=1) if u != v
        ):
            raise InputError(
                "The links of this network have unequal weights, and each link here carries one "
                "packet a tick. Remove the weights. Parallel links give more capacity."
            )
        if len(graph) // 3 > most // 3:
            raise InputError(
                f"This network has {len(graph)} routers, and the env has slots for the packets of "
                f"{most}. Make it with routers={len(graph)} (env_args.routers in a config)."
            )
        return graph

    def observe(self) -> Observation:
        network = self._network
        self._packets = np.flatnonzero((self._born <= self._tick) & (self._at != self._to))
        at, to = self._at[self._packets], self._to[self._packets]
        packet, self._ahead = network.linked[at].nonzero()
        hops = _Hops(at, to, packet, self._ahead, np.tril(at[:, None] == at, -1))
        features, demand = _queue_features(network, hops)
        elders = hops.elders.sum(1)
        graph = {
            "packet": {"x": np.column_stack([network.hops[at, to] / 4, np.log1p(elders)])},
            "router": {"x": np.log1p(np.column_stack([demand.sum(1), demand.max(1)]))},
            _LINK: {"edge_index": np.array(network.linked.nonzero()[::-1])},
            _HOP: {"edge_index": np.array([packet, self._ahead]), "edge_attr": features},
        }
        if self._link_state:
            graph[_HOP]["link_state"] = _link_state_features(network, hops, self._use)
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
        asked, askers = np.unique(links, return_counts=True)
        same_link, room = links[:, None] == links, self._links_between.take(links)
        moves = np.tril(same_link, -1).sum(1) < room
        kept_waiting = moves * (same_link & ~moves).sum(1) / room
        costs = 1 + self._toll * kept_waiting
        self._use *= _USE_KEPT
        self._use.flat[asked] += (1 - _USE_KEPT) * askers
        self._at[packets[moves]] = ahead[moves]
        self._tick += 1
        self._waited += len(packets)
        rewards = dict(zip(packets.tolist(), -costs, strict=True))
        return Outcome(rewards, terminated=(self._at == self._to).all())


class Network(NamedTuple):
    linked: np.ndarray  # [routers, routers] booleans
    hops: np.ndarray  # the length of the shortest path from each router to each other
    packets: np.ndarray  # the tick, source and destination of each packet, oldest first


def generate(rng: np.random.Generator, routers: int, load: float, ticks: int) -> Network:
    """A small-world network of mean degree 4, and its traffic."""
    graph = nx.connected_watts_strogatz_graph(routers, 4, 0.3, seed=int(rng.integers(2**31)))
    return with_traffic(rng, graph, load, ticks)


def with_traffic(rng: np.random.Generator, graph: nx.Graph, load: float, ticks: int) -> Network:
    """A steady flow for every three routers."""
    routers = len(graph)
    flows = np.array([rng.choice(routers, 2, replace=False) for _ in range(routers // 3)])
    sent = rng.random((ticks, len(flows))) < load
    sent[0] = True
    tick, flow = sent.nonzero()
    hops = nx.floyd_warshall_numpy(graph, weight=None).astype(int)
    return Network(hops == 1, hops, np.column_stack([tick, flows[flow]]))


class _Hops(NamedTuple):
    """Each packet on its way, oldest first, with each of the links out of its router."""

    at: np.ndarray  # the router of each packet
    to: np.ndarray  # the destination of each packet
    packet: np.ndarray  # the packet of each hop, in rising order
    ahead: np.ndarray  # the router that each hop leads to
    elders: np.ndarray  # [packets, packets]: whether the second is older, and at the same router


def _queue_features(network: Network, hops: _Hops) -> tuple[np.ndarray, np.ndarray]:
    """``[hops, 5]`` features, and the ``[routers, routers]`` demand for each link.

    Both suppose that each packet spreads one vote over the links on its shortest paths.
    """
    at, to, packet, ahead, elders = hops
    left = network.hops[ahead, to[packet]]
    progress = network.hops[at, to][packet] - left
    votes = np.zeros((len(at), len(network.linked)))
    votes[packet, ahead] = progress > 0
    votes /= np.maximum(votes.sum(1, keepdims=True), 1)
    demand = np.zeros(network.linked.shape)
    np.add.at(demand, at, votes)
    onward = network.linked[ahead] & (network.hops.T[to[packet]] < left[:, None])
    next_wait = np.where(onward, demand[ahead], np.inf).min(1)
    counts = [
        (elders @ votes)[packet, ahead],
        demand[at[packet], ahead],
        np.nan_to_num(next_wait, posinf=0),
        onward.sum(1),
    ]
    return np.column_stack([progress, *np.log1p(counts)]), demand


def _link_state_features(network: Network, hops: _Hops, use: np.ndarray) -> np.ndarray:
    """``[hops, 3]`` features from the recent ``use`` of each link, in packets a tick."""
    at, to, packet, ahead, elders = hops
    costs = network.linked * (1 + _TICKS_PER_USER * use)
    destinations, of_packet = np.unique(to, return_inverse=True)
    ticks_left = dijkstra(csr_array(costs.T), indices=destinations)[of_packet]
    detour = np.where(network.linked[at], ticks_left, np.inf)
    detour -= detour.min(1, keepdims=True)

    # The packets of a router choose one after another, and each sees what its elders took.
    taken, queued = np.zeros(use.shape), np.zeros(detour.shape)
    place = elders.sum(1)
    for turn in np.unique(place):
        choosing = np.flatnonzero(place == turn)
        queued[choosing] = taken[at[choosing]]
        choice = (detour[choosing] + _TICKS_PER_ELDER * queued[choosing]).argmin(1)
        taken[at[choosing], choice] += 1
    return np.column_stack([detour[packet, ahead], queued[packet, ahead], use[at[packet], ahead]])
