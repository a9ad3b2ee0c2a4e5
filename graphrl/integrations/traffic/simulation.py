"""One SUMO simulation. This file imports no torch, so that a helper process starts at once."""

from __future__ import annotations

import math
import os
import pickle
import re
import signal
import subprocess
import sys
import tempfile
import weakref
from collections import Counter, defaultdict, deque
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple
from xml.etree import ElementTree

import numpy as np

from graphrl.errors import needs

STEP, YELLOW, LEAST_GREEN = 5, 3, 7  # seconds
SIGHT = 200  # metres
_RAIL_SIGNAL, _RAIL_CROSSING = 1, 2  # SUMO's types of plan, which libsumo has no names for
_CROSSING = re.compile(r":.*_c\d+_0")  # how netconvert names the lane of a pedestrian crossing

Link = tuple[str, str, str]  # the lanes before, after and inside a junction
Row = tuple[float, ...]  # of Detectors.travellers


class Plan(NamedTuple):
    """What a light's plan says: the phases to choose from, and how to get from one to another.

    A state has one of SUMO's letters per movement: G or g for green, y for yellow, r for red.
    """

    phases: list[str]
    """The green states, without those that only let pedestrians clear a crossing."""
    crossings: set[int]
    """The movements that are pedestrian crossings."""
    clearance: int
    """For how many seconds a crossing is red before the yellow of a change begins."""

    def change(self, old: str, new: str) -> list[str]:
        """The state to show in each second, for one step or until the next change may begin."""
        ending = _green(old) - _green(new)
        cleared = _with_letter(old, ending & self.crossings, "r")
        yellow = _with_letter(cleared, ending - self.crossings, "y")
        if ending & self.crossings:
            return [cleared] * self.clearance + [yellow] * YELLOW + [new] * LEAST_GREEN
        return [yellow] * YELLOW + [new] * (STEP - YELLOW)


def read_plan(states: Sequence[str], seconds: Sequence[float], crossings: set[int]) -> Plan:
    """``states`` and ``seconds`` are the phases of a cycle, and how long each lasts."""
    count = len(states)
    opens = [bool(_green(states[i]) - _green(states[i - 1])) for i in range(count)]
    clearing, longest = set(), 0.0
    for i, state in enumerate(states):
        before = states[i - 1]
        if not (_green(before) - _green(state)) & crossings:
            continue
        if not opens[i] and "y" not in before:
            clearing.add(state)
        # Those on the crossing have until the plan next turns something green.
        following, time_to_cross = i, 0.0
        while not opens[following]:
            time_to_cross += seconds[following]
            following = (following + 1) % count
        longest = max(longest, time_to_cross)
    phases = [state for state in states if _green(state) and "y" not in state]
    phases = [state for state in dict.fromkeys(phases) if state not in clearing]
    return Plan(phases, crossings, max(math.ceil(longest) - YELLOW, 0))


def _green(state: str) -> set[int]:
    return {movement for movement, letter in enumerate(state) if letter in "Gg"}


def _with_letter(state: str, movements: set[int], letter: str) -> str:
    return "".join(letter if i in movements else old for i, old in enumerate(state))


class Junction(NamedTuple):
    """A traffic light. A movement is one of its signals: a turn from a lane, or a crossing."""

    name: str
    phases: list[str]
    """The green phases of its plan, with a letter per movement."""
    exits: list[list[str]]
    """The lanes that each movement leads to."""


class Detectors(NamedTuple):
    """What detectors see, with a row per movement of all junctions."""

    travellers: np.ndarray
    """A row per vehicle or pedestrian before a light: movement, distance, speed, limit, wait."""
    blocked: np.ndarray
    """The halted vehicles on each movement's exit."""
    changing: np.ndarray
    """For each junction, whether a change that clears a crossing goes on into the next step."""


class Simulation:
    def __init__(self) -> None:
        with needs("sumo"):
            import libsumo
        self._sumo = libsumo
        self._folder = tempfile.TemporaryDirectory()
        self._trips = Path(self._folder.name, "trips.xml")
        self._plans: dict[str, Plan] = {}
        self._first: dict[str, int] = {}  # the number of each junction's first movement
        self._railway: set[str] = set()
        self._exits: list[list[str]] = []
        self._crossings: dict[str | tuple[str, str], int] = {}
        self._to_show: dict[str, deque[str]] = {}

    def start(
        self, net: str, routes: str, begin: int, end: int, seed: int, demand: float
    ) -> list[Junction]:
        self.stop()
        options = {
            "net-file": net, "route-files": routes, "begin": begin, "end": end, "seed": seed,
            "scale": demand, "time-to-teleport": -1, "no-warnings": True, "no-step-log": True,
            "pedestrian.striping.jamtime": end - begin,  # else those who wait long walk on red
            "xml-validation": "never", "tripinfo-output": self._trips,
            "tripinfo-output.write-unfinished": True, "tripinfo-output.write-undeparted": True,
        }  # fmt: skip
        try:
            self._sumo.start(["sumo", *(f"--{name}={value}" for name, value in options.items())])
        except (self._sumo.TraCIException, self._sumo.FatalTraCIError) as error:
            raise ValueError(f"SUMO cannot load {net} with {routes}: {error}") from None
        return self._find_junctions()

    def _find_junctions(self) -> list[Junction]:
        lights = self._sumo.trafficlight
        junctions: list[Junction] = []
        self._plans, self._first, self._crossings = {}, {}, {}
        self._railway, self._exits = set(), []
        for name in sorted(lights.getIDList()):
            program = lights.getProgram(name)
            logic = next(p for p in lights.getAllProgramLogics(name) if p.programID == program)
            if logic.type in (_RAIL_SIGNAL, _RAIL_CROSSING):  # trains switch these
                self._railway.add(name)
                continue
            links = lights.getControlledLinks(name)
            crossings = self._find_crossings(links)
            states = [phase.state for phase in logic.phases]
            seconds = [phase.duration for phase in logic.phases]
            plan = read_plan(states, seconds, set(crossings.values()))
            if plan.phases:
                first = len(self._exits)
                exits = [[target for _, target, _ in movement] for movement in links]
                self._plans[name], self._first[name] = plan, first
                self._crossings |= {way: first + movement for way, movement in crossings.items()}
                self._exits += exits
                junctions.append(Junction(name, plan.phases, exits))
        self._to_show = {name: deque() for name in self._plans}
        return junctions

    def _find_crossings(self, links: list[list[Link]]) -> dict[str | tuple[str, str], int]:
        """Movements by crossing, and by (corner, crossing) where each direction has a signal."""
        edge_of = self._sumo.lane.getEdgeID
        crossings: dict[str | tuple[str, str], int] = {}
        for movement, lanes in enumerate(links):
            for source, target, _ in lanes:
                if _CROSSING.fullmatch(target):
                    crossings[edge_of(target)] = movement
                elif _CROSSING.fullmatch(source):
                    crossings[edge_of(target), edge_of(source)] = movement
        return crossings

    def advance(self, signals: list[str] | None) -> Detectors:
        """Run for one step, in which each junction changes towards its state in ``signals``."""
        sumo, lights, now = self._sumo, self._sumo.trafficlight, self._sumo.simulation.getTime()
        for (name, plan), new in zip(self._plans.items(), signals or (), strict=False):
            if not self._to_show[name]:
                self._to_show[name].extend(plan.change(lights.getRedYellowGreenState(name), new))
        try:
            for second in range(1, STEP + 1):
                for name, states in self._to_show.items():
                    if states:
                        lights.setRedYellowGreenState(name, states.popleft())
                sumo.simulationStep(now + second)
        except (sumo.TraCIException, sumo.FatalTraCIError) as error:
            raise ValueError(f"SUMO stopped at {now:g} s: {error}") from None
        return self.read()

    def read(self) -> Detectors:
        travellers = np.array(self._vehicles() + self._pedestrians(), float).reshape(-1, 5)
        halted = self._sumo.lane.getLastStepHaltingNumber
        blocked = np.array([sum(map(halted, lanes)) for lanes in self._exits], float)
        changing = np.array([bool(states) for states in self._to_show.values()])
        return Detectors(travellers, blocked, changing)

    def _vehicles(self) -> list[Row]:
        cars = self._sumo.vehicle
        rows: list[Row] = []
        for car in cars.getIDList():
            ahead = [light for light in cars.getNextTLS(car) if light[0] not in self._railway]
            if ahead and ahead[0][0] in self._first:
                light, movement, distance, _ = ahead[0]
                state = cars.getSpeed(car), cars.getAllowedSpeed(car), cars.getWaitingTime(car)
                rows.append((self._first[light] + movement, distance, *state))
        return rows

    def _pedestrians(self) -> list[Row]:
        """Those on a corner who are about to cross, and those who stand in a queue behind them."""
        people, queueing = self._sumo.person, []
        rows: list[Row] = []
        wanted: defaultdict[str, Counter[int]] = defaultdict(Counter)  # movements, by corner
        for person in people.getIDList():
            place, following = people.getRoadID(person), people.getNextEdge(person)
            speed, wait = people.getSpeed(person), people.getWaitingTime(person)
            state = 0, speed, people.getMaxSpeed(person), wait
            movement = self._crossings.get((place, following), self._crossings.get(following))
            if movement is not None:
                rows.append((movement, *state))
                wanted[place][movement] += 1
            elif wait > 0:
                queueing.append((following, state))
        # SUMO picks a person's crossing only on the corner, so a queue counts for the busiest.
        for corner, state in queueing:
            if corner in wanted:
                movement, _ = wanted[corner].most_common(1)[0]
                rows.append((movement, *state))
        return rows

    def stop(self) -> None:
        if self._sumo.simulation.isLoaded():
            self._sumo.close()

    def finish(self) -> tuple[float, float]:
        """The mean delay of all vehicles and pedestrians that were due, and the share that arrived.

        A vehicle's delay is the time lost on the road plus the wait to get onto it, so far. A
        pedestrian's is the time spent standing, as SUMO has no time lost for an unfinished walk.
        """
        self.stop()
        report, delays, arrived = ElementTree.parse(self._trips), [], 0
        for trip in report.iter("tripinfo"):
            delays.append(float(trip.attrib["timeLoss"]) + float(trip.attrib["departDelay"]))
            arrived += float(trip.attrib["arrival"]) >= 0
        for person in report.iter("personinfo"):
            walks = [walk.attrib for walk in person.iter("walk")]
            begun = [walk for walk in walks if float(walk["depart"]) >= 0]
            if begun:
                delays.append(sum(float(walk["waitingTime"]) for walk in begun))
                arrived += float(person.attrib["duration"]) >= 0
        count = max(len(delays), 1)
        return math.fsum(delays) / count, arrived / count

    def close(self) -> None:
        self.stop()
        self._folder.cleanup()


class Simulator:
    """A simulation in this process or, since libsumo runs one at a time, in a helper process."""

    _local_owner: weakref.ref[Simulator] | None = None

    def __init__(self) -> None:
        self._local: Simulation | None = None
        self._is_closed = False
        if Simulator._local_owner is None or Simulator._local_owner() is None:
            self._local, Simulator._local_owner = Simulation(), weakref.ref(self)
        else:
            command = [sys.executable, "-c", f"from {__name__} import serve; serve()"]
            self._helper = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)

    def __call__(self, method: str, *arguments: object) -> Any:
        if self._is_closed:  # libsumo may be running another env's simulation by now
            raise RuntimeError("The env is closed.")
        if self._local is not None:
            return getattr(self._local, method)(*arguments)
        calls, answers = self._helper.stdin, self._helper.stdout
        assert calls is not None
        assert answers is not None
        try:
            pickle.dump((method, arguments), calls)
            calls.flush()
            result = pickle.load(answers)
        except (EOFError, BrokenPipeError):
            raise RuntimeError(f"SUMO's process ended with code {self._helper.wait()}.") from None
        if isinstance(result, Exception):
            raise result
        return result

    def close(self) -> None:
        if self._is_closed:
            return
        self._is_closed = True
        if self._local is not None:
            self._local.close()
            Simulator._local_owner = None
        else:
            # Closing the pipe is not enough, as a forked process may hold it open.
            self._helper.communicate(pickle.dumps(("close", ())))


def serve() -> None:
    """Answer calls until the parent says "close", or dies."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent decides when to stop
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    answers = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # what SUMO prints must not mix with the answers
    simulation = Simulation()
    while sys.stdin.buffer.peek(1):  # type: ignore[union-attr]
        method, arguments = pickle.load(sys.stdin.buffer)
        if method == "close":
            break
        try:
            result = getattr(simulation, method)(*arguments)
        except ValueError as error:
            result = error
        pickle.dump(result, answers)
        answers.flush()
    simulation.close()
