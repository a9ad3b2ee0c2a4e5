"""The envs of the frozen runs. Their fields, actions and draws never change."""

import numpy as np
import torch
from torchrl.data import Binary, Bounded, Categorical, MultiCategorical

import graphrl as gr

CARRIES = ("truck", "carries", "crate")


class Everything(gr.GraphEnv):
    """Each kind of field on nodes, on edges and as context."""

    def __init__(self, action=None):
        fields = {"x": 2, "kind": Categorical(3), "code": Categorical(70), "link": gr.NodeIndex()}
        spec = gr.GraphSpec(
            nodes=fields | {"pair": MultiCategorical([2, 4]), "on": Binary(1, dtype=torch.bool)},
            edges={f"edge_{name}": row for name, row in fields.items()},
            context={f"graph_{name}": row for name, row in fields.items()},
        )
        super().__init__(spec, action=gr.SelectNode() if action is None else action, max_steps=3)

    def new_episode(self):
        self.nodes = int(self.rng.integers(3, 6))

    def fields(self, prefix, *rows):
        return {
            f"{prefix}x": self.rng.normal(size=(*rows, 2)),
            f"{prefix}kind": self.rng.integers(3, size=rows),
            f"{prefix}code": self.rng.integers(70, size=rows),
            f"{prefix}link": self.rng.integers(-1, self.nodes, size=rows),
        }

    def observe(self):
        n, rng = self.nodes, self.rng
        graph = self.fields("", n) | self.fields("edge_", 2 * n) | self.fields("graph_")
        graph["pair"], graph["on"] = rng.integers([2, 4], size=(n, 2)), rng.random(n) < 0.5
        return gr.Observation(graph | {"edge_index": rng.integers(n, size=(2, 2 * n))})

    def act(self, action):
        return gr.Outcome(self.rng.normal())


class HalfOpen(Everything):
    def __init__(self):
        low, high = torch.tensor([[0, -np.inf, -1, -np.inf], [np.inf, 0.1, 1, np.inf]])
        super().__init__(Bounded(low, high, (4,)))


class EveryPart(Everything):
    def __init__(self):
        super().__init__(
            {
                "edge": gr.SelectEdge(),
                "gears": MultiCategorical([2, 3]),
                "paint": gr.PerNode(Categorical(3)),
                "toll": gr.PerEdge(Bounded(0, np.inf, (1,))),
            }
        )


class Fleet(gr.GraphEnv):
    """A heterogeneous graph, with references between its types and agents that observe a code."""

    def __init__(self):
        spec = gr.HeteroGraphSpec(
            nodes={"truck": {"x": 1, "next": gr.NodeIndex("crate")}, "crate": {"x": 2}},
            edges={CARRIES: {"weight": 1}},
            context={"urgent": gr.NodeIndex("crate"), "clock": 1},
        )
        trucks = gr.Agents(gr.SelectEdge(), 3, node_type="truck", observation=Categorical(70))
        super().__init__(spec, agents=trucks, max_steps=3)

    def new_episode(self):
        pass

    def observe(self):
        rng = self.rng
        graph = {
            "truck": {"x": rng.normal(size=2), "next": rng.integers(-1, 3, 2)},
            "crate": {"x": rng.normal(size=(3, 2))},
            CARRIES: {"edge_index": np.indices((2, 3)).reshape(2, 6), "weight": rng.random(6)},
            "urgent": rng.integers(3),
            "clock": rng.random(),
        }
        codes = {name: rng.integers(70) for name in "ab"}
        return gr.Observation(graph, {"a": 1, "b": 0}, features=codes)

    def act(self, action):
        return gr.Outcome({name: self.rng.normal() for name in action})


class Duel(gr.GraphEnv):
    """Two groups take turns. They may pass, and a dependent action also picks a neighbour."""

    def __init__(self, dependent=True):
        action = gr.SelectNode(optional=True)
        if dependent:
            action = {"from": action, "to": gr.After("from", gr.SelectNode(), among="neighbors")}
        spec = gr.GraphSpec(nodes={"x": 2}, edges={"length": 1}, context={"secret": 1})
        side = gr.Agents(action, 1)
        super().__init__(spec, agents={"red": side, "blue": side}, max_steps=3)

    def new_episode(self):
        self.turn, self.other = "red", "blue"

    def observe(self):
        rng = self.rng
        graph = {"x": rng.normal(size=(4, 2)), "edge_index": rng.integers(4, size=(2, 6))}
        graph |= {"length": rng.random(6), "secret": rng.random()}
        return gr.Observation(graph, {"red": {0: 0}, "blue": {0: 1}}, acting={self.turn: {0}})

    def act(self, action):
        self.turn, self.other = self.other, self.turn
        return gr.Outcome({name: {0: self.rng.normal()} for name in ("red", "blue")})
