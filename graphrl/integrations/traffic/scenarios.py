"""SUMO's input files, and the road map between traffic lights."""

from __future__ import annotations

import importlib.util
from functools import cache
from pathlib import Path
from xml.etree import ElementTree

import networkx as nx

from graphrl.errors import InputError, needs

with needs("sumo"):
    import sumolib

_MOST_ROADS = 6


def resco(name: str) -> tuple[str, str, int]:
    """The net, routes and start of a scenario, whose licence keeps it out of this package."""
    with needs("sumo"):  # found without importing it, which needs SUMO_HOME
        package = importlib.util.find_spec("sumo_rl")
        if package is None:
            raise ModuleNotFoundError(name="sumo_rl")
    files = Path(str(package.origin)).parent.glob("nets/RESCO/*/*.sumocfg")
    known = {file.stem: file for file in sorted(files)}
    if name not in known:
        raise InputError(f"scenario must be one of {list(known)}, got {name!r}.")
    value = {entry.tag: entry.get("value", "") for entry in ElementTree.parse(known[name]).iter()}
    net, routes = (str(known[name].parent / value[key]) for key in ("net-file", "route-files"))
    return net, routes, int(value["begin"])


def users_files(net: str, routes: str) -> tuple[str, str, int]:
    """The same for a user's files, which start at second 0."""
    for file in (net, *routes.split(",")):
        if not Path(file).is_file():
            raise FileNotFoundError(f"There is no file {file}.")
    return net, routes, 0


@cache
def road_map(net: str) -> tuple[set[tuple[str, str]], dict[str, tuple[float, float]]]:
    """The pairs of lights with a way from one to the other past no third, and their places."""
    roads, places = nx.DiGraph(), {}
    signalled: dict[str, list[tuple[str, str]]] = {}
    for edge in sumolib.net.readNet(net).getEdges():
        railway = edge.getToNode().getType() in ("rail_crossing", "rail_signal")
        for following, connections in edge.getOutgoing().items():
            for light in {connection.getTLSID() for connection in connections}:
                if light and not railway:
                    places[light] = edge.getToNode().getCoord()[:2]
                    signalled.setdefault(light, []).append((edge.getID(), following.getID()))
                else:
                    roads.add_edge(edge.getID(), following.getID())
    pairs = set()
    for source, turns in signalled.items():
        exits = {following for _, following in turns}
        roads.add_nodes_from(exits)
        # Side streets join nearly everything, so only a short way makes two lights neighbours.
        reached = nx.multi_source_dijkstra_path_length(roads, exits, cutoff=_MOST_ROADS)
        pairs |= {
            (source, target)
            for target, ways in signalled.items()
            if target != source and any(entry in reached for entry, _ in ways)
        }
    return pairs, places
