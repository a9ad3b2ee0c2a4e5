"""Five more problems. They were written first, and played no part in choosing the defaults."""

import networkx as nx
import numpy as np
from scipy.sparse.csgraph import shortest_path
from torchrl.data import Bounded

import graphrl as gr
from benchmarks.plain.base import FLAG, Plain, best_among, edges_of, only


class Tolls(Plain):
    """Drive to a goal over one-way roads, and pay their tolls. The rule is optimal.

    The context points at the car and at the goal. Running out of steps costs what is left to pay.
    """

    horizon = 20

    def __init__(self) -> None:
        pointers = {"here": gr.NodeIndex(), "goal": gr.NodeIndex()}
        spec = gr.GraphSpec({"one": 1}, {"toll": 1, "leaves_here": FLAG}, pointers)
        super().__init__(spec, action=gr.SelectEdge(mask="leaves_here"))

    def new_episode(self) -> None:
        ring = self.rng.permutation(30)
        tolls = (self.rng.random((30, 30)) < 0.05) & ~np.eye(30, dtype=bool)
        tolls[ring, np.roll(ring, 1)] = True
        tolls = tolls * self.rng.uniform(50, 900, (30, 30))
        self.roads, self.toll = np.argwhere(tolls).T, tolls[tolls > 0]
        self.here, self.goal = self.rng.permutation(30)[:2].tolist()
        self.to_goal, self.moves = shortest_path(tolls.T, indices=self.goal), 0

    def observe(self) -> gr.Observation:
        roads = {"edge_index": self.roads, "toll": self.toll}
        roads["leaves_here"] = self.roads[0] == self.here
        return gr.Observation({"one": np.ones(30), **roads, "here": self.here, "goal": self.goal})

    def act(self, road: int) -> gr.Outcome:
        self.here, self.moves = int(self.roads[1, road]), self.moves + 1
        paid = self.toll[road] + (self.moves == self.horizon) * self.to_goal[self.here]
        return gr.Outcome(-paid, terminated=self.here == self.goal)

    def rule(self) -> int:
        return best_among(self.roads[0] == self.here, -self.toll - self.to_goal[self.roads[1]])


class Couriers(Plain):
    """Four couriers each walk to a goal that only they know. The rule is optimal."""

    horizon = 20

    def __init__(self) -> None:
        couriers = gr.Agents(gr.SelectEdge(), 4, observation={"goal": gr.NodeIndex()})
        super().__init__(gr.GraphSpec({"one": 1}), agents=couriers)

    def new_episode(self) -> None:
        seed = int(self.rng.integers(2**31))
        self.town = nx.connected_watts_strogatz_graph(40, 4, 0.1, seed=seed)
        self.streets = edges_of(self.town)
        starts, goals = self.rng.permutation(40)[:8].reshape(2, 4).tolist()
        self.at, self.goals = dict(enumerate(starts)), goals

    def observe(self) -> gr.Observation:
        goals = {courier: {"goal": self.goals[courier]} for courier in self.at}
        graph = {"one": np.ones(40), "edge_index": self.streets}
        return gr.Observation(graph, self.at, features=goals)

    def act(self, action: dict[int, int]) -> gr.Outcome:
        moved = {courier: int(self.streets[1, street]) for courier, street in action.items()}
        self.at = {courier: node for courier, node in moved.items() if node != self.goals[courier]}
        arrived = moved.keys() - self.at.keys()
        return gr.Outcome(dict.fromkeys(action, -1.0), terminated=arrived if self.at else True)

    def rule(self) -> dict[int, int]:
        streets = self.streets.T.tolist()
        return {
            courier: streets.index(nx.shortest_path(self.town, node, self.goals[courier])[:2])
            for courier, node in self.at.items()
        }


class Taxis(Plain):
    """Pair 6 riders with 9 taxis, which no edges join, and pay for the empty drives.

    The rule gives the first rider who waits the nearest free taxi.
    """

    def __init__(self) -> None:
        riders, taxis = {"place": 2, "waits": FLAG}, {"place": 2, "free": FLAG}
        action = {
            "rider": gr.SelectNode(node_type="rider", mask="waits"),
            "taxi": gr.After("rider", gr.SelectNode(node_type="taxi", mask="free")),
        }
        super().__init__(gr.HeteroGraphSpec({"rider": riders, "taxi": taxis}), action=action)

    def new_episode(self) -> None:
        corner = self.rng.uniform(300_000, 700_000, 2)  # in metres, on a map grid
        self.riders, self.taxis = (corner + 5000 * self.rng.random((n, 2)) for n in (6, 9))
        self.drive = np.linalg.norm(self.riders[:, None] - self.taxis, axis=2)
        self.waits, self.free = np.ones(6, bool), np.ones(9, bool)

    def observe(self) -> gr.Observation:
        riders = {"place": self.riders, "waits": self.waits}
        return gr.Observation({"rider": riders, "taxi": {"place": self.taxis, "free": self.free}})

    def act(self, action: dict[str, int]) -> gr.Outcome:
        self.waits[action["rider"]] = self.free[action["taxi"]] = False
        drive = self.drive[action["rider"], action["taxi"]]
        return gr.Outcome(-drive, terminated=not self.waits.any())

    def rule(self) -> dict[str, int]:
        rider = int(self.waits.argmax())
        return {"rider": rider, "taxi": best_among(self.free, -self.drive[rider])}


class Firebreak(Plain):
    """A fire spreads one edge a step, and one node a step can be saved. Each burnt node costs 1.

    The rule saves the node beside the fire that has the most unburnt neighbours.
    """

    def __init__(self) -> None:
        spec = gr.GraphSpec({"burns": FLAG, "saved": FLAG, "open": FLAG})
        super().__init__(spec, action=gr.SelectNode(mask="open"))

    def new_episode(self) -> None:
        self.links = edges_of(nx.gnm_random_graph(40, 56, seed=self.rng))
        self.touches = np.zeros((40, 40), bool)
        self.touches[*self.links] = True
        self.burns, self.saved = only(self.rng.choice(self.links[0]), 40), np.zeros(40, bool)

    def unharmed(self) -> np.ndarray:
        return ~self.burns & ~self.saved

    def at_risk(self) -> np.ndarray:
        return self.touches[self.burns].any(0) & self.unharmed()

    def observe(self) -> gr.Observation:
        flags = {"burns": self.burns, "saved": self.saved, "open": self.unharmed()}
        return gr.Observation({**flags, "edge_index": self.links})

    def act(self, node: int) -> gr.Outcome:
        self.saved[node] = True
        caught = self.at_risk()
        self.burns |= caught
        return gr.Outcome(-float(caught.sum()), terminated=not self.at_risk().any())

    def rule(self) -> int:
        return best_among(self.at_risk(), self.touches[:, self.unharmed()].sum(1))


class Homing(Plain):
    """Five drones steer to pads of their own, 200 m away in a field of 50 km.

    The rule flies straight there, at the most that each axis allows.
    """

    horizon = 12

    def __init__(self) -> None:
        drones = gr.Agents(Bounded(-20, 20, (2,)), 5, observation={"pad": 2})
        super().__init__(gr.GraphSpec({"position": 2}), agents=drones)

    def new_episode(self) -> None:
        self.places = 50_000 * self.rng.random((5, 2))
        self.pads = self.places + self.rng.uniform(-200, 200, (5, 2))

    def observe(self) -> gr.Observation:
        pads = {drone: {"pad": pad} for drone, pad in enumerate(self.pads)}
        graph = {"position": self.places, "edge_index": []}
        return gr.Observation(graph, dict(enumerate(range(5))), features=pads)

    def act(self, action: dict[int, np.ndarray]) -> gr.Outcome:
        self.places = self.places + [action[drone] for drone in range(5)]
        return gr.Outcome(dict(enumerate(-np.linalg.norm(self.pads - self.places, axis=1))))

    def rule(self) -> dict[int, np.ndarray]:
        return dict(enumerate(np.clip(self.pads - self.places, -20, 20)))


PROBLEMS = [Tolls, Couriers, Taxis, Firebreak, Homing]
