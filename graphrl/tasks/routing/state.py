"""The packets on their way, and the features of the links that they can take.

A hop is a packet with one of the links out of its router. Packets are numbered oldest first.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
from scipy.sparse import csr_array
from scipy.sparse.csgraph import dijkstra

from graphrl.tasks.routing.instances import Network

_TICKS_PER_USER = 0.5  # what a link costs more for each packet a tick that has been asking for it
_TICKS_PER_ELDER = 1.5  # more than one, as further elders arrive while a packet waits


class Hops(NamedTuple):
    at: np.ndarray
    """The router of each packet."""
    to: np.ndarray
    """The destination of each packet."""
    packet: np.ndarray
    """The packet of each hop, in rising order."""
    ahead: np.ndarray
    """The router that each hop leads to."""

    def elders(self) -> np.ndarray:
        """``[packets, packets]``: whether the second is older, and at the same router."""
        return np.tril(self.at[:, None] == self.at, -1)


def queue_features(network: Network, hops: Hops) -> tuple[np.ndarray, np.ndarray]:
    """``[hops, 5]`` features, and the ``[routers, routers]`` demand for each link.

    Both suppose that each packet spreads one vote over the links on its shortest paths.
    """
    at, to, packet, ahead = hops
    left = network.hops[ahead, to[packet]]
    progress = network.hops[at, to][packet] - left
    votes = np.zeros((len(at), len(network.linked)))
    votes[packet, ahead] = progress > 0
    votes /= np.maximum(votes.sum(1, keepdims=True), 1)
    demand = np.zeros(network.linked.shape)
    np.add.at(demand, at, votes)
    onward = network.linked[ahead] & (network.hops[to[packet]] < left[:, None])
    next_wait = np.where(onward, demand[ahead], np.inf).min(1)
    counts = [
        (hops.elders() @ votes)[packet, ahead],
        demand[at[packet], ahead],
        np.nan_to_num(next_wait, posinf=0),
        onward.sum(1),
    ]
    return np.column_stack([progress, *np.log1p(counts)]), demand


def link_state_features(network: Network, hops: Hops, use: np.ndarray) -> np.ndarray:
    """``[hops, 3]`` features from the recent ``use`` of each link, in packets a tick."""
    at, to, packet, ahead = hops
    costs = network.linked * (1 + _TICKS_PER_USER * use)
    destinations, of_packet = np.unique(to, return_inverse=True)
    ticks_left = dijkstra(csr_array(costs.T), indices=destinations)[of_packet]
    detour = np.where(network.linked[at], ticks_left, np.inf)
    detour -= detour.min(1, keepdims=True)

    # The packets of a router choose one after another, and each sees what its elders took.
    taken, queued = np.zeros(use.shape), np.zeros(detour.shape)
    place = hops.elders().sum(1)
    for turn in np.unique(place):
        choosing = np.flatnonzero(place == turn)
        queued[choosing] = taken[at[choosing]]
        choice = (detour[choosing] + _TICKS_PER_ELDER * queued[choosing]).argmin(1)
        taken[at[choosing], choice] += 1
    return np.column_stack([detour[packet, ahead], queued[packet, ahead], use[at[packet], ahead]])
