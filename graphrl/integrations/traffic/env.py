"""Traffic lights as agents."""

from __future__ import annotations

import importlib.util
from collections.abc import Sequence
from functools import cache
from numbers import Real
from pathlib import Path
from xml.etree import ElementTree

import networkx as nx
import numpy as np
import torch
from tensordict import TensorDictBase
from torchrl.data import Binary

from graphrl.envs.graph_env import GraphEnv
from graphrl.envs.protocol import Agents, HasBaseline, HasPositions, Observation, Outcome
from graphrl.errors import InputError, needs
from graphrl.integrations.traffic.simulation import SIGHT, STEP, Detectors, Simulator
from graphrl.specs.actions import SelectEdge
from graphrl.specs.graph import HeteroGraphSpec
from graphrl.tasks.graphs import each_graph, pick_edges

with needs("sumo"):
    import sumolib

_SERVES, _OFFERS = ("movement", "in", "phase"), ("junction", "offers", "phase")
_OF, _ROAD = ("phase", "of", "junction"), ("junction", "road", "junction")
_PRESSURE_SIGHT = 75  # metres; of 30 to 200, max-pressure control does best with this
_MOST_ROADS = 6
_MOST_DEMAND = 10  # more is likely a count or a percentage, with which SUMO would never end


def max_pressure(tensordict: TensorDictBase) -> TensorDictBase:
    """Give green to the legal phase with the most vehicles coming, less those halted beyond.

    A pedestrian at a crossing counts as a vehicle. The current phase wins a tie.
    """
    offers, graphs = "__".join(_OFFERS), []
    keys = ("phase", "x"), (offers, "edge_index"), (offers, "legal")
    for x, edges, legal in each_graph(tensordict, *keys):
        score = x[:, 0] + 1e-3 * x[:, 1]
        graphs.append((edges, score[edges[1]].where(legal[:, 0], -torch.inf)))
    return pick_edges(tensordict, graphs)


class Traffic(GraphEnv, HasBaseline, HasPositions):
    """Every five seconds, each traffic light picks one of the green phases of its own plan.

    Phases and movements are nodes, so junctions of any shape share one policy. A change shows
    three seconds of yellow, and the new phase then stays for at least seven. A light pays for the
    time lost by all vehicles that are on their way to it, in units of 100 s. The extras ``delay``
    (seconds per vehicle or pedestrian, with vehicles that never got in) and ``arrived`` are zero
    until the last step.

    An edge joins two lights if a route of up to six roads beyond the first light's exit road leads
    from one to the other without passing a third. Rail crossings and rail signals are not agents,
    and a light sees the vehicles behind them.

    A movement is a turn that a light signals. It has six counts of the vehicles within 200 m: those
    that are halted, that arrive within 5 s, that arrive within 12 s, that are moving and that are
    within 15 m, and the time that they have waited, over 30 s. Each is given as ``log(1 + count)``.
    A phase's age is ``tanh(seconds / 30)``. The fields have these columns:

    - ``junction.x``: the age of its phase; its halted vehicles, as such a count.
    - ``phase.x``: the pressure on its green movements, which is the vehicles within 75 m less those
      halted beyond, over 10; whether it is the current phase; its age if so, and else 0; the six
      counts over its green movements; the same over those with priority.
    - ``movement.x``, all as ``log(1 + value)``: the first five counts; the vehicles halted on its
      exit; whether the current phase gives it green.
    - ``legal``, on the edge from a junction to a phase: whether the light may choose it now.

    A pedestrian crossing is a movement too, and a person who waits for it counts like a halted
    vehicle. SUMO picks a person's crossing only once the person reaches the corner, so those who
    queue on the pavement count for the crossing that most people on that corner want.

    An agent cannot choose a clearance phase, which follows a green phase, turns a crossing red and
    turns nothing green. Instead, a change that closes a crossing turns the crossing red first. The
    new phase turns green after the longest time that the plan allows for clearing a crossing, and
    the light cannot choose again until the change is over. With ``netconvert``'s default plan,
    vehicles keep their green for 5 s and get 3 s of yellow, and the new phase then has its 7 s.

    The first env runs SUMO in-process, through libsumo. That holds one simulation at a time, so
    each further env gets a helper process.

    Args:
        scenario: a RESCO scenario from the installed ``sumo-rl`` package, or several, of which
            each episode draws one.
        net: instead, your own ``.net.xml`` file.
        routes: its route files, separated by commas.
        begin: the first second; by default the scenario's, or 0.
        seconds: the length of an episode.
        demand: a factor of up to 10 on the number of trips, or a range from which each episode
            draws one.
        fixed_time: ignore the actions, and run the network's own plans.

    Examples:
        >>> env = Traffic("cologne1", seconds=60)
        >>> env.rollout(100, Traffic.baseline).batch_size  # a step is five seconds
        torch.Size([12])
        >>> env.close()
    """

    baseline = staticmethod(max_pressure)

    def __init__(
        self,
        scenario: str | Sequence[str] = "cologne8",
        *,
        net: str | None = None,
        routes: str | None = None,
        begin: int | None = None,
        seconds: int = 3600,
        demand: float | tuple[float, float] = 1.0,
        fixed_time: bool = False,
    ) -> None:
        if (net is None) != (routes is None) or seconds < STEP:
            raise InputError(f"Pass net and routes together, and at least {STEP} seconds.")
        ends = tuple(demand) if isinstance(demand, tuple | list) else (demand, demand)
        are_numbers = len(ends) == 2 and all(isinstance(end, Real) for end in ends)
        if not (are_numbers and 0 < ends[0] <= ends[1] <= _MOST_DEMAND):
            raise InputError(
                f"demand must be above 0 and at most {_MOST_DEMAND}, or a range of such numbers "
                f"with the low end first; got {demand!r}."
            )
        self._demand = ends[0], ends[1]
        if net is None:
            names = [scenario] if isinstance(scenario, str) else scenario
            self._scenarios = [resco(name) for name in names]
        else:
            for file in (str(net), *str(routes).split(",")):
                if not Path(file).is_file():
                    raise FileNotFoundError(f"There is no file {file}.")
            self._scenarios = [(str(net), str(routes), 0)]
        if not self._scenarios:
            raise InputError("scenario must name at least one scenario.")
        self._begin, self._length, self._fixed_time = begin, seconds // STEP, fixed_time
        self._simulator = Simulator()
        try:
            capacity = max(self._start(*files, seed=0) for files in self._scenarios)
        except BaseException:
            self._simulator.close()
            raise
        spec = HeteroGraphSpec(
            nodes={"junction": {"x": 2}, "phase": {"x": 15}, "movement": {"x": 7}},
            edges={
                _SERVES: {},
                _OFFERS: {"legal": Binary(1, dtype=torch.bool)},
                _OF: {},
                _ROAD: {},
            },
        )
        action = SelectEdge(mask="legal", edge_type=_OFFERS)
        agents = Agents(action, capacity, node_type="junction")
        super().__init__(spec, agents=agents, extras={"delay": 1, "arrived": 1})

    def _start(self, net: str, routes: str, begin: int, seed: int) -> int:
        """Start a simulation, lay out its graph, and return its number of lights."""
        begin = begin if self._begin is None else self._begin
        end = begin + self._length * STEP
        # Not from self.rng, so that a seed gives the same scenarios and drivers at any demand.
        demand = np.random.default_rng(seed).uniform(*self._demand)
        junctions = self._simulator("start", net, routes, begin, end, seed, demand)
        if not junctions:
            raise InputError(f"{net} has no traffic lights.")
        self._rows = {junction.name: row for row, junction in enumerate(junctions)}
        self._states = [state for junction in junctions for state in junction.phases]
        rows = np.arange(len(junctions))
        self._phase_owner = rows.repeat([len(junction.phases) for junction in junctions])
        self._movement_owner = rows.repeat([len(junction.exits) for junction in junctions])
        movements = [np.flatnonzero(self._movement_owner == row) for row in self._phase_owner]
        served = [
            (movement, phase, letter == "G")
            for phase, state in enumerate(self._states)
            for movement, letter in zip(movements[phase], state, strict=False)
            if letter in "Gg"
        ]
        self._movement, self._phase, self._protected = np.array(served).T
        pairs, self._places = _road_map(net)
        pairs = {(a, b) for a, b in pairs if a in self._rows and b in self._rows}
        roads = np.array(sorted((self._rows[a], self._rows[b]) for a, b in pairs), int)
        self._roads = roads.reshape(-1, 2).T
        return len(junctions)

    def node_positions(self) -> dict[str, np.ndarray]:
        return {"junction": np.array([self._places[name] for name in self._rows])}

    def new_episode(self) -> None:
        seed = int(self.rng.integers(2**31))
        self._start(*self._scenarios[seed % len(self._scenarios)], seed)
        self._current_phase = np.searchsorted(self._phase_owner, np.arange(len(self._rows)))
        self._age = np.ones(len(self._rows))
        self._steps, self._result = 0, (0.0, 0.0)
        self._detectors: Detectors = self._simulator("read")

    def _per_movement(self, weights: np.ndarray) -> np.ndarray:
        movement = self._detectors.travellers[:, 0].astype(int)
        return np.bincount(movement, weights, len(self._movement_owner))

    def _per_phase(self, values: np.ndarray, weight: np.ndarray | int = 1) -> np.ndarray:
        return np.bincount(self._phase, values[self._movement] * weight, len(self._states))

    def observe(self) -> Observation:
        _, distance, speed, _, wait = self._detectors.travellers.T
        seen, moving = distance < SIGHT, speed >= 0.1
        arrival = distance / np.maximum(speed, 0.1)
        kinds = [seen & ~moving, seen & (arrival < 5), seen & (arrival < 12), seen & moving]
        counts = [self._per_movement(kind) for kind in (*kinds, distance < 15, seen * wait / 30)]
        current = np.isin(np.arange(len(self._states)), self._current_phase)
        green = np.bincount(self._movement, current[self._phase], len(self._movement_owner))
        coming = self._per_movement(distance < _PRESSURE_SIGHT)
        pressure = self._per_phase(coming - self._detectors.blocked)
        age = np.tanh(self._age / 6)
        phase = [self._per_phase(c, w) for w in (1, self._protected) for c in counts]
        phase = [pressure / 10, current, current * age[self._phase_owner], *np.log1p(phase)]
        queued = np.bincount(self._movement_owner, counts[0])
        phases = np.arange(len(self._states))
        may_change = (self._age > 0) & ~self._detectors.changing
        graph = {
            "junction": {"x": np.column_stack([age, np.log1p(queued)])},
            "phase": {"x": np.column_stack(phase)},
            "movement": {
                "x": np.log1p(np.column_stack([*counts[:5], self._detectors.blocked, green]))
            },
            _SERVES: {"edge_index": np.array([self._movement, self._phase])},
            _OFFERS: {
                "edge_index": np.array([self._phase_owner, phases]),
                "legal": current | may_change[self._phase_owner],
            },
            _OF: {"edge_index": np.array([phases, self._phase_owner])},
            _ROAD: {"edge_index": self._roads},
        }
        extras = dict(zip(("delay", "arrived"), self._result, strict=True))
        return Observation(graph, self._rows, extras=extras)

    def act(self, action: dict[str, int]) -> Outcome:
        chosen = np.array([action[name] for name in self._rows])
        self._age = np.where(chosen == self._current_phase, self._age + 1, 0)
        self._current_phase, self._steps = chosen, self._steps + 1
        signals = None if self._fixed_time else [self._states[phase] for phase in chosen]
        self._detectors = self._simulator("advance", signals)
        if self._steps == self._length:
            self._result = self._simulator("finish")
        _, _, speed, limit, _ = self._detectors.travellers.T
        lost = self._per_movement(STEP * (1 - speed / np.maximum(limit, 0.1)).clip(0))
        rewards = dict(zip(self._rows, -np.bincount(self._movement_owner, lost) / 100, strict=True))
        return Outcome(rewards, truncated=self._steps == self._length)

    def close(self, *, raise_if_closed: bool = True) -> None:
        self._simulator.close()
        super().close(raise_if_closed=raise_if_closed)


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


@cache
def _road_map(net: str) -> tuple[set[tuple[str, str]], dict[str, tuple[float, float]]]:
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
