"""The ten problems on which the defaults were chosen."""

import networkx as nx
import numpy as np
from torchrl.data import Categorical

import graphrl as gr
from benchmarks.plain.base import FLAG, Plain, best_among, edges_of, only


class Maze(Plain):
    """Reach the goal of a maze of 6 by 6 cells. The rule follows the shortest path."""

    horizon = 30

    def __init__(self) -> None:
        spec = gr.GraphSpec({"here": FLAG, "goal": FLAG, "near": FLAG})
        super().__init__(spec, action=gr.SelectNode(mask="near"))

    def new_episode(self) -> None:
        cells = nx.convert_node_labels_to_integers(nx.grid_graph((6, 6)))
        for _, _, wall in cells.edges(data=True):
            wall["weight"] = self.rng.random()
        self.maze = nx.minimum_spanning_tree(cells)
        self.doors = edges_of(self.maze)
        self.here, self.goal = self.rng.permutation(36)[:2].tolist()

    def observe(self) -> gr.Observation:
        near = np.zeros(36, bool)
        near[list(self.maze[self.here])] = True
        flags = {"here": only(self.here, 36), "goal": only(self.goal, 36), "near": near}
        return gr.Observation({**flags, "edge_index": self.doors})

    def act(self, cell: int) -> gr.Outcome:
        self.here = cell
        return gr.Outcome(-1.0, terminated=cell == self.goal)

    def rule(self) -> int:
        return nx.shortest_path(self.maze, self.here, self.goal)[1]


class Tour(Plain):
    """Visit 15 cities, which no edges join, and come home. The rule goes to the nearest."""

    def __init__(self) -> None:
        spec = gr.GraphSpec({"position": 2, "here": FLAG, "home": FLAG, "open": FLAG})
        super().__init__(spec, action=gr.SelectNode(mask="open"))

    def new_episode(self) -> None:
        self.places = 500 * self.rng.random((15, 2))
        self.apart = np.linalg.norm(self.places[:, None] - self.places, axis=2)
        self.here, self.open = 0, np.arange(15) > 0

    def observe(self) -> gr.Observation:
        flags = {"here": only(self.here, 15), "home": only(0, 15), "open": self.open}
        return gr.Observation({"position": self.places, **flags, "edge_index": []})

    def act(self, city: int) -> gr.Outcome:
        self.open[city] = False
        is_last = not self.open.any()
        driven = self.apart[self.here, city] + is_last * self.apart[city, 0]
        self.here = city
        return gr.Outcome(-driven, terminated=is_last)

    def rule(self) -> int:
        return best_among(self.open, -self.apart[self.here])


class Unblock(Plain):
    """Choose the task whose successors are worth most. The rule is optimal."""

    def __init__(self) -> None:
        super().__init__(gr.GraphSpec({"worth": 1}), action=gr.SelectNode())

    def new_episode(self) -> None:
        tasks = self.rng.integers(10, 20)
        precedes = np.triu(self.rng.random((tasks, tasks)) < 0.25, 1)
        self.worth, self.order = self.rng.exponential(100, tasks), np.argwhere(precedes).T
        self.unblocked = precedes @ self.worth

    def observe(self) -> gr.Observation:
        return gr.Observation({"worth": self.worth, "edge_index": self.order})

    def act(self, task: int) -> gr.Outcome:
        return gr.Outcome(self.unblocked[task], terminated=True)

    def rule(self) -> int:
        return int(self.unblocked.argmax())


class Knapsack(Plain):
    """Pack some of 20 items, and be paid when none fits. The rule goes by value over weight."""

    def __init__(self) -> None:
        spec = gr.GraphSpec({"value": 1, "weight": 1, "fits": FLAG}, context={"room": 1})
        super().__init__(spec, action=gr.SelectNode(mask="fits"))

    def new_episode(self) -> None:
        self.weight = self.rng.uniform(1, 50, 20)
        self.value = self.rng.uniform(5, 15, 20) * self.weight
        self.room, self.packed_value, self.fits = 150.0, 0.0, np.ones(20, bool)

    def observe(self) -> gr.Observation:
        items = {"value": self.value, "weight": self.weight, "fits": self.fits}
        return gr.Observation({**items, "room": self.room, "edge_index": []})

    def act(self, item: int) -> gr.Outcome:
        self.room -= self.weight[item]
        self.packed_value += self.value[item]
        self.fits = self.fits & ~only(item, 20) & (self.weight <= self.room)
        is_full = not self.fits.any()
        return gr.Outcome(is_full * self.packed_value, terminated=is_full)

    def rule(self) -> int:
        return best_among(self.fits, self.value / self.weight)


class Channels(Plain):
    """Twelve radios on a ring start on one of 3 channels, and pay for each neighbour on theirs.

    By the rule, a radio with a clash moves to a free channel half of the time.
    """

    horizon = 10

    def __init__(self) -> None:
        radios = gr.Agents(Categorical(3), 12)
        super().__init__(gr.GraphSpec({"channel": Categorical(3)}), agents=radios)
        self.ring = edges_of(nx.cycle_graph(12))

    def new_episode(self) -> None:
        self.channel = np.zeros(12, np.int64)

    def observe(self) -> gr.Observation:
        graph = {"channel": self.channel, "edge_index": self.ring}
        return gr.Observation(graph, dict(enumerate(range(12))))

    def beside(self) -> np.ndarray:
        return np.stack([np.roll(self.channel, 1), np.roll(self.channel, -1)], 1)

    def act(self, action: dict[int, int]) -> gr.Outcome:
        self.channel = np.array([action[radio] for radio in range(12)])
        clashes = (self.beside() == self.channel[:, None]).sum(1)
        return gr.Outcome(dict(enumerate(-1.0 * clashes)))

    def rule(self) -> dict[int, int]:
        chosen = {}
        for radio, (channel, used) in enumerate(zip(self.channel, self.beside(), strict=True)):
            moves = channel in used and self.rng.random() < 0.5
            chosen[radio] = self.rng.choice(np.setdiff1d(range(3), used)) if moves else channel
        return chosen


class Gather(Plain):
    """Six robots, 100 m apart in a field of 10 km, meet. The rule steps towards their centre."""

    horizon = 15
    MOVES = 5 * np.array([[0, 0], [1, 0], [-1, 0], [0, 1], [0, -1]])

    def __init__(self) -> None:
        super().__init__(gr.GraphSpec({"position": 2}), agents=gr.Agents(Categorical(5), 6))
        self.links = edges_of(nx.complete_graph(6))

    def new_episode(self) -> None:
        self.places = 10_000 * self.rng.random(2) + 100 * self.rng.random((6, 2))

    def observe(self) -> gr.Observation:
        graph = {"position": self.places, "edge_index": self.links}
        return gr.Observation(graph, dict(enumerate(range(6))))

    def act(self, action: dict[int, int]) -> gr.Outcome:
        self.places = self.places + self.MOVES[[action[robot] for robot in range(6)]]
        gaps = np.linalg.norm(self.places - self.places.mean(0), axis=1)
        return gr.Outcome(dict(enumerate(-gaps)))

    def rule(self) -> dict[int, int]:
        offsets = (self.places - self.places.mean(0))[:, None] + self.MOVES
        return dict(enumerate(np.linalg.norm(offsets, axis=2).argmin(1)))


class Matching(Plain):
    """Choose edges that share no node, among 40. The rule takes the heaviest that is free."""

    def __init__(self) -> None:
        spec = gr.GraphSpec({"taken": FLAG}, {"weight": 1, "free": FLAG})
        super().__init__(spec, action=gr.SelectEdge(mask="free"))

    def new_episode(self) -> None:
        self.pairs = edges_of(nx.gnm_random_graph(20, 40, seed=self.rng))
        self.weight = np.tile(self.rng.uniform(10, 100, 40), 2)
        self.taken, self.free = np.zeros(20, bool), np.ones(80, bool)

    def observe(self) -> gr.Observation:
        edges = {"edge_index": self.pairs, "weight": self.weight, "free": self.free}
        return gr.Observation({"taken": self.taken, **edges})

    def act(self, edge: int) -> gr.Outcome:
        self.taken[self.pairs[:, edge]] = True
        self.free = ~self.taken[self.pairs].any(0)
        return gr.Outcome(self.weight[edge], terminated=not self.free.any())

    def rule(self) -> int:
        return best_among(self.free, self.weight)


class Sensors(Plain):
    """Place 4 sensors that see two hops, and be paid for the nodes seen. The rule is greedy."""

    def __init__(self) -> None:
        super().__init__(gr.GraphSpec({"empty": FLAG}), action=gr.SelectNode(mask="empty"))

    def new_episode(self) -> None:
        self.links = edges_of(nx.gnm_random_graph(50, 60, seed=self.rng))
        within_one = np.eye(50)
        within_one[*self.links] = 1
        self.in_sight = within_one @ within_one > 0
        self.empty, self.seen = np.ones(50, bool), np.zeros(50, bool)

    def observe(self) -> gr.Observation:
        return gr.Observation({"empty": self.empty, "edge_index": self.links})

    def act(self, node: int) -> gr.Outcome:
        self.empty[node] = False
        self.seen |= self.in_sight[node]
        is_last = bool(self.empty.sum() == 46)
        return gr.Outcome(float(is_last * self.seen.sum()), terminated=is_last)

    def rule(self) -> int:
        return best_among(self.empty, self.in_sight[:, ~self.seen].sum(1))


class Servers(Plain):
    """Give 40 jobs to 8 servers, and pay the makespan. The rule takes the earliest finish."""

    def __init__(self) -> None:
        spec = gr.GraphSpec({"busy_until": 1, "speed": 1}, context={"job": 1, "left": 1})
        super().__init__(spec, action=gr.SelectNode())

    def new_episode(self) -> None:
        self.speed, self.busy_until = self.rng.uniform(1, 4, 8), np.zeros(8)
        self.jobs, self.left = np.append(0, self.rng.exponential(60, 40)), 40

    def observe(self) -> gr.Observation:
        servers = {"busy_until": self.busy_until, "speed": self.speed, "edge_index": []}
        return gr.Observation({**servers, "job": self.jobs[self.left], "left": self.left})

    def act(self, server: int) -> gr.Outcome:
        self.busy_until[server] += self.jobs[self.left] / self.speed[server]
        self.left -= 1
        return gr.Outcome(0.0 if self.left else -self.busy_until.max(), terminated=not self.left)

    def rule(self) -> int:
        return int(np.argmin(self.busy_until + self.jobs[self.left] / self.speed))


class Depot(Plain):
    """Choose the most central of the 40 featureless nodes of a tree. The rule is optimal."""

    def __init__(self) -> None:
        super().__init__(gr.GraphSpec({"one": 1}), action=gr.SelectNode())

    def new_episode(self) -> None:
        children = np.arange(1, 40)
        parents = self.rng.integers(np.maximum(children - 4, 0), children)
        hops = np.zeros((40, 40))
        for child, parent in zip(children, parents, strict=True):
            hops[child, :child] = hops[:child, child] = hops[parent, :child] + 1
        names = self.rng.permutation(40)  # so that a node's number says nothing
        self.roads = names[np.hstack([[parents, children], [children, parents]])]
        self.mean_hops = hops.mean(1)[np.argsort(names)]

    def observe(self) -> gr.Observation:
        return gr.Observation({"one": np.ones(40), "edge_index": self.roads})

    def act(self, node: int) -> gr.Outcome:
        return gr.Outcome(-self.mean_hops[node], terminated=True)

    def rule(self) -> int:
        return int(self.mean_hops.argmin())


PROBLEMS = [Maze, Tour, Unblock, Knapsack, Channels, Gather, Matching, Sensors, Servers, Depot]
