"""One SUMO simulation. This file imports no torch, so that a helper process starts at once."""

from __future__ import annotations

import math
import os
import pickle
import signal
import subprocess
import sys
import tempfile
import weakref
from pathlib import Path
from typing import Any, NamedTuple
from xml.etree import ElementTree

import numpy as np

from graphrl.extras import needs

STEP, YELLOW, SIGHT = 5, 3, 200


class Junction(NamedTuple):
    """A traffic light. A movement is one of its signals: a way from a lane to another."""

    name: str
    phases: list[str]
    """The green phases of its plan, with a letter per movement."""
    exits: list[list[str]]
    """The lanes that each movement leads to."""


class Reading(NamedTuple):
    """What detectors see, with a row per movement of all junctions."""

    vehicles: np.ndarray
    """A row per vehicle on its way to a light: movement, distance, speed, speed limit, wait."""
    blocked: np.ndarray
    """The halted vehicles on each movement's exit."""


class Simulation:
    def __init__(self) -> None:
        with needs("sumo"):
            import libsumo
        self._sumo = libsumo
        self._folder = tempfile.TemporaryDirectory()
        self._trips = Path(self._folder.name, "trips.xml")

    def start(self, net: str, routes: str, begin: int, end: int, seed: int) -> list[Junction]:
        self.stop()
        options = {
            "net-file": net, "route-files": routes, "begin": begin, "end": end, "seed": seed,
            "time-to-teleport": -1, "no-warnings": True, "no-step-log": True,
            "xml-validation": "never", "tripinfo-output": self._trips,
            "tripinfo-output.write-unfinished": True, "tripinfo-output.write-undeparted": True,
        }  # fmt: skip
        try:
            self._sumo.start(["sumo", *(f"--{name}={value}" for name, value in options.items())])
        except (self._sumo.TraCIException, self._sumo.FatalTraCIError) as error:
            raise ValueError(f"SUMO cannot load {net} with {routes}: {error}") from None
        lights = self._sumo.trafficlight
        junctions: list[Junction] = []
        self._first: dict[str, int] = {}
        for name in sorted(lights.getIDList()):
            program = lights.getProgram(name)
            plan = next(p for p in lights.getAllProgramLogics(name) if p.programID == program)
            states = [p.state for p in plan.phases if "y" not in p.state and "g" in p.state.lower()]
            exits = [[link[1] for link in links] for links in lights.getControlledLinks(name)]
            if states:
                self._first[name] = sum(len(junction.exits) for junction in junctions)
                junctions.append(Junction(name, list(dict.fromkeys(states)), exits))
        self._exits = [lanes for junction in junctions for lanes in junction.exits]
        return junctions

    def advance(self, signals: list[str] | None) -> Reading:
        """Run for one step. Movements that lose their green show yellow first."""
        sumo, lights, now = self._sumo, self._sumo.trafficlight, self._sumo.simulation.getTime()
        wanted = list(zip(self._first, signals or (), strict=False))
        for name, new in wanted:
            old = lights.getRedYellowGreenState(name)
            pairs = zip(old, new, strict=False)
            amber = "".join("y" if a in "Gg" and b not in "Gg" else a for a, b in pairs)
            lights.setRedYellowGreenState(name, amber)
        try:
            sumo.simulationStep(now + YELLOW)
            for name, new in wanted:
                lights.setRedYellowGreenState(name, new)
            sumo.simulationStep(now + STEP)
        except (sumo.TraCIException, sumo.FatalTraCIError) as error:
            raise ValueError(f"SUMO stopped at {now:g} s: {error}") from None
        return self.read()

    def read(self) -> Reading:
        cars, halted, rows = self._sumo.vehicle, self._sumo.lane.getLastStepHaltingNumber, []
        for car in cars.getIDList():
            for light, movement, distance, _ in cars.getNextTLS(car)[:1]:
                if light in self._first:
                    state = cars.getSpeed(car), cars.getAllowedSpeed(car), cars.getWaitingTime(car)
                    rows.append((self._first[light] + movement, distance, *state))
        blocked = [sum(map(halted, lanes)) for lanes in self._exits]
        return Reading(np.array(rows, float).reshape(-1, 5), np.array(blocked, float))

    def stop(self) -> None:
        if self._sumo.simulation.isLoaded():
            self._sumo.close()

    def finish(self) -> tuple[float, float]:
        """The mean delay of all vehicles that were due, and the share that arrived.

        Delay is the time lost on the road plus the wait to get onto it, so far.
        """
        self.stop()
        trips = [trip.attrib for trip in ElementTree.parse(self._trips).iter("tripinfo")]
        delay = math.fsum(float(trip["timeLoss"]) + float(trip["departDelay"]) for trip in trips)
        arrived = sum(float(trip["arrival"]) >= 0 for trip in trips)
        return delay / max(len(trips), 1), arrived / max(len(trips), 1)

    def close(self) -> None:
        self.stop()
        self._folder.cleanup()


class Simulator:
    """A simulation in this process or, since libsumo runs one at a time, in a helper process."""

    _local_owner: weakref.ref[Simulator] | None = None

    def __init__(self) -> None:
        self._local: Simulation | None = None
        if Simulator._local_owner is None or Simulator._local_owner() is None:
            self._local, Simulator._local_owner = Simulation(), weakref.ref(self)
        else:
            command = [sys.executable, "-c", f"from {__name__} import serve; serve()"]
            self._helper = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)

    def __call__(self, method: str, *arguments: Any) -> Any:
        if self._local is not None:
            return getattr(self._local, method)(*arguments)
        pipes: Any = self._helper
        try:
            pickle.dump((method, arguments), pipes.stdin)
            pipes.stdin.flush()
            result = pickle.load(pipes.stdout)
        except (EOFError, BrokenPipeError):
            raise RuntimeError(f"SUMO's process ended with code {self._helper.wait()}.") from None
        if isinstance(result, Exception):
            raise result
        return result

    def close(self) -> None:
        if self._local is not None:
            self._local.close()
            Simulator._local_owner = None
        else:
            self._helper.communicate()


def serve() -> None:
    """Answer calls until the parent closes the pipe, or dies."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent decides when to stop
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    answers = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # what SUMO prints must not mix with the answers
    simulation = Simulation()
    while sys.stdin.buffer.peek(1):  # type: ignore[union-attr]
        method, arguments = pickle.load(sys.stdin.buffer)
        try:
            result = getattr(simulation, method)(*arguments)
        except ValueError as error:
            result = error
        pickle.dump(result, answers)
        answers.flush()
    simulation.close()
