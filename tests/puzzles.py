"""Tiny envs, one for each capability. Each has a best mean return of 1."""

import numpy as np
from torchrl.data import Bounded, Categorical

import graphrl as gr
from tests.support import FLAG, PLAIN


def ring(n):
    return np.array([np.arange(n), np.roll(np.arange(n), -1)])


class OneShot(gr.GraphEnv):
    """One decision on a ring of nodes marked 1 or -1, with at least one of each."""

    action = None

    def __init__(self):
        spec = gr.GraphSpec(nodes={"x": 1}, edges={"w": 1})
        super().__init__(spec, action=self.action)

    def new_episode(self):
        n = self.rng.integers(3, 7)
        self.x = self.rng.permutation([1, -1, *self.rng.choice([1, -1], n - 2)])
        self.w = self.rng.permutation([1, *[-1] * (n - 1)])

    def observe(self):
        return gr.Observation({"x": self.x, "edge_index": ring(len(self.x)), "w": self.w})

    def act(self, action):
        return gr.Outcome(float(self.score(action)), terminated=True)


class PickNode(OneShot):
    action = gr.SelectNode()

    def score(self, node):
        return self.x[node]


class PickEdge(OneShot):
    action = gr.SelectEdge()

    def score(self, edge):
        return self.w[edge]


class Vote(OneShot):
    action = Categorical(2)

    def score(self, vote):
        return 1 if vote == (self.x.sum() > 0) else -1


class Aim(OneShot):
    action = Bounded(-1, 1, (1,))

    def score(self, aim):
        return 1 - 3 * abs(aim[0] - self.x.mean())


class Paint(OneShot):
    action = gr.PerNode(Categorical(2))

    def score(self, colours):
        return np.mean((2 * colours - 1) * self.x)


class Toll(OneShot):
    action = gr.PerEdge(Bounded(-1, 1, (1,)))

    def score(self, tolls):
        return 1 - 2 * np.abs(tolls[:, 0] - self.w / 2).mean()


class Mixed(OneShot):
    action = {"node": gr.SelectNode(), "box": Bounded(-1, 1, (3, 1)), "go": FLAG}

    def score(self, action):
        box = 1 - 2 * np.abs(action["box"] - 0.5).mean()
        return (self.x[action["node"]] + box + 2 * action["go"][0] - 1) / 3


class Levers(OneShot):
    action = {"one": Bounded(-1, 1, (1,)), "two": Bounded(-1, 1, (2, 1))}

    def score(self, action):
        return 1 - abs(action["one"][0] - 0.5) - np.abs(action["two"] + 0.5).mean()


class Supply(OneShot):
    """The demand is 0 or 2, and nothing bounds the supply from above."""

    action = Bounded(0, np.inf, (1,))

    def new_episode(self):
        super().new_episode()
        self.x[:] = self.rng.choice([0, 2])

    def score(self, supply):
        return 1 - abs(supply[0] - self.x[0])


class PickOrPass(OneShot):
    """Half of the rings have no good node."""

    action = gr.SelectNode(optional=True)

    def new_episode(self):
        super().new_episode()
        if self.rng.random() < 0.5:
            self.x[:] = -1

    def score(self, node):
        return -self.x.max() if node is None else self.x[node]


class Pair(gr.GraphEnv):
    """Choose both ends of a good edge. All nodes look alike, so independent parts score 1/6.

    Each node of a ring of six has one good edge and one bad one.
    """

    def __init__(self, after=True):
        second = gr.SelectNode()
        if after:
            second = gr.After("first", second, among="neighbors")
        spec = gr.GraphSpec(nodes={"x": 1}, edges={"good": 1})
        super().__init__(spec, action={"first": gr.SelectNode(), "second": second})

    def new_episode(self):
        self.row = self.rng.permutation(6)

    def observe(self):
        edges = self.row[np.hstack([ring(6), ring(6)[::-1]])]
        return gr.Observation({"x": np.ones(6), "edge_index": edges, "good": [1, 0] * 6})

    def act(self, action):
        first, second = self.row.argsort()[[action["first"], action["second"]]]
        return gr.Outcome(float(first ^ second == 1), terminated=True)


class Echo(OneShot):
    """Choose any node, and then repeat its mark."""

    action = {"node": gr.SelectNode(), "mark": gr.After("node", Categorical(2))}

    def score(self, action):
        return (2 * action["mark"] - 1) * self.x[action["node"]]


class Patience(gr.GraphEnv):
    """A marked node pays 0.2 and ends the episode. Three plain ones in a row pay 1."""

    def __init__(self):
        spec = gr.GraphSpec(nodes={"x": 1, "ok": FLAG}, context={"t": 1})
        super().__init__(spec, action=gr.SelectNode(mask="ok"))

    def new_episode(self):
        self.t = 0

    def observe(self):
        self.x = self.rng.permutation([0, 1, 2, *[1] * self.rng.integers(3)])
        return gr.Observation({"x": self.x, "ok": self.x < 2, "edge_index": [], "t": self.t})

    def act(self, node):
        self.t += 1
        if self.x[node]:
            return gr.Outcome(0.2, terminated=True)
        return gr.Outcome(float(self.t == 3), terminated=self.t == 3)


class Whisper(gr.GraphEnv):
    """Each agent must repeat a bit that only its neighbour has. Rows are shuffled each step."""

    def __init__(self, edges=True):
        super().__init__(PLAIN, agents=gr.Agents(Categorical(2), 4), max_steps=3)
        self.edges = edges

    def new_episode(self):
        pass

    def observe(self):
        self.bits, row = self.rng.integers(2, size=4), self.rng.permutation(4)
        graph = {"x": self.bits[row.argsort()], "edge_index": row[ring(4)] if self.edges else []}
        return gr.Observation(graph, dict(enumerate(row)))

    def act(self, action):
        return gr.Outcome({i: (1 if action[i] == self.bits[i - 1] else -1) / 12 for i in action})


class Visitors(gr.GraphEnv):
    """One agent is born each step, and lives for two. It is paid at the end for its first act."""

    def __init__(self, reward="individual", action=None):
        action = Categorical(2) if action is None else action
        super().__init__(gr.GraphSpec(nodes={"x": 2}), agents=gr.Agents(action, 3, reward=reward))
        self.team = reward == "team"

    def new_episode(self):
        self.t, self.bits, self.right = 0, self.rng.choice([-1, 1], 3), np.zeros(3)

    def observe(self):
        ids = self.rng.permutation([i for i in (self.t - 1, self.t) if 0 <= i < 3]).astype(int)
        x = np.column_stack([self.bits[ids] * (ids == self.t), self.right[ids]])
        return gr.Observation({"x": x, "edge_index": []}, {i: row for row, i in enumerate(ids)})

    def act(self, action):
        if self.t < 3:
            self.right[self.t] = (1 if np.sum(action[self.t]) > 0 else -1) * self.bits[self.t]
        paid = {self.t - 1: self.right[self.t - 1] / 3} if self.t else {}
        self.t += 1
        return gr.Outcome(sum(paid.values()) if self.team else paid, terminated=self.t == 4)


class Doors(gr.GraphEnv):
    """On two node types, scouts pick their best edge and pilots steer to their own features."""

    def __init__(self):
        spec = gr.HeteroGraphSpec(
            nodes={"scout": {"x": 1}, "room": {"x": 1}}, edges={("scout", "sees", "room"): {}}
        )
        scouts = gr.Agents(gr.SelectEdge(), 2, node_type="scout", observation=wide(1, 328))
        pilots = gr.Agents(Bounded(-1, 1, (2,)), 3, node_type="room", observation=wide(4, 6))
        super().__init__(spec, agents={"scouts": scouts, "pilots": pilots})

    def new_episode(self):
        self.x, self.goal = self.rng.permutation([1, -1, -1]), self.rng.choice([-0.5, 0.5], 2)

    def observe(self):
        graph = {
            "scout": {"x": [0, 0]},
            "room": {"x": self.x},
            ("scout", "sees", "room"): {"edge_index": [[0, 1] * 3, [0, 0, 1, 1, 2, 2]]},
        }
        features = {
            "scouts": dict.fromkeys("ab", np.zeros((1, 328))),
            "pilots": {i: np.full((4, 6), goal) for i, goal in enumerate(self.goal)},
        }
        agents = {"scouts": {"a": 0, "b": 1}, "pilots": {0: 2, 1: 0}}
        return gr.Observation(graph, agents, features=features)

    def act(self, action):
        scouts = {name: self.x[edge // 2] / 4 for name, edge in action["scouts"].items()}
        pilots = {i: (1 - abs(a - self.goal[i]).sum()) / 4 for i, a in action["pilots"].items()}
        return gr.Outcome({"scouts": scouts, "pilots": pilots}, terminated=True)


def wide(*shape):
    return Bounded(-1, 1, shape)


class Abstain(gr.GraphEnv):
    """Each agent of a team takes its one edge if that is good, and else passes."""

    def __init__(self):
        agents = gr.Agents(gr.SelectEdge(optional=True), 3, reward="team")
        super().__init__(gr.GraphSpec(nodes={"x": 1}, edges={"w": 1}), agents=agents)

    def new_episode(self):
        self.w = self.rng.choice([-1, 1], 3)

    def observe(self):
        graph = {"x": self.w, "edge_index": ring(3), "w": self.w}
        return gr.Observation(graph, {i: i for i in range(3)})

    def act(self, action):
        earned = [-self.w[i] if edge is None else self.w[edge] for i, edge in action.items()]
        return gr.Outcome(np.mean(earned), terminated=True)


class Recall(gr.GraphEnv):
    """Each agent sees a bit at birth, and must repeat it two steps later."""

    def __init__(self):
        super().__init__(PLAIN, agents=gr.Agents(Categorical(2), 3))

    def new_episode(self):
        self.t, self.bits = 0, self.rng.choice([-1, 1], 4)

    def observe(self):
        ids = self.rng.permutation([i for i in range(4) if 0 <= self.t - i < 3]).astype(int)
        graph = {"x": self.bits[ids] * (ids == self.t), "edge_index": []}
        return gr.Observation(graph, {i: row for row, i in enumerate(ids)})

    def act(self, action):
        paid = {i: (2 * a - 1) * self.bits[i] / 4 for i, a in action.items() if self.t - i == 2}
        self.t += 1
        return gr.Outcome(paid, terminated=self.t == 6)


class Turns(gr.GraphEnv):
    """Two agents take turns to repeat their own bit. Each is paid while the other acts.

    With ``forgetful``, a bit shows only on the step before its agent's turn.
    """

    def __init__(self, forgetful=False):
        super().__init__(gr.GraphSpec(nodes={"x": 2}), agents=gr.Agents(Categorical(2), 2))
        self.forgetful = forgetful

    def new_episode(self):
        self.t, self.bits, self.right = 0, self.rng.choice([-1, 1], 5), np.zeros(2)

    def observe(self):
        x, row, turn = np.zeros((2, 2)), self.rng.permutation(2), self.t % 2
        if self.forgetful:
            x[row[1 - turn], 0] = self.bits[(self.t + 1) % 5]
        else:
            x[row[turn], 0] = self.bits[self.t % 5]
        x[row, 1] = self.right
        return gr.Observation({"x": x, "edge_index": []}, dict(enumerate(row)), acting={turn})

    def act(self, action):
        ((agent, guess),) = action.items()
        paid = {1 - agent: self.right[1 - agent] / 3}
        self.right[:] = 0
        self.right[agent] = (2 * guess - 1) * self.bits[self.t] * (self.t > 0)
        self.t += 1
        return gr.Outcome(paid, terminated=self.t == 5)


class Duel(gr.GraphEnv):
    """Red earns 1 for the same call as blue's, and blue earns 1 for another. Both see a coin."""

    def __init__(self):
        side = gr.Agents(Categorical(2), 1)
        super().__init__(PLAIN, agents={"red": side, "blue": side})

    def new_episode(self):
        self.coin = self.rng.integers(2)

    def observe(self):
        graph = {"x": [self.coin], "edge_index": []}
        return gr.Observation(graph, {"red": {"r": 0}, "blue": {"b": 0}})

    def act(self, action):
        red = 1.0 if action["red"]["r"] == action["blue"]["b"] else -1.0
        return gr.Outcome({"red": {"r": red}, "blue": {"b": -red}}, terminated=True)


def blue_calls_the_coin(step):
    return step.set(("blue", "action"), step["graph", "x"].concat().long().view(*step.shape, 1))


class Windfall(OneShot):
    """Choose a good node. The reward also has a large part that only ``luck`` tells of."""

    def __init__(self):
        spec = gr.GraphSpec(nodes={"x": 1}, context={"luck": 1})
        gr.GraphEnv.__init__(self, spec, action=gr.SelectNode())

    def new_episode(self):
        super().new_episode()
        self.luck = self.rng.choice([-30, 30])

    def observe(self):
        return gr.Observation({"x": self.x, "edge_index": [], "luck": self.luck})

    def score(self, node):
        return self.x[node] + self.luck


def score(env, algorithm, frames, **options):
    settings = {"encoder": {"hidden": 16, "depth": 1}, "validations": 0, "num_envs": 32} | options
    run = gr.train(env, algorithm, frames=frames, **settings)
    return gr.evaluate(run.policy, env, episodes=128, seed=99).mean_return
