"""A heterogeneous world that needs every kind of derived feature."""

import numpy as np
from torchrl.data import Bounded, Categorical

import graphrl as gr
from tests.support import FLAG

ROAD, STOP = ("town", "road", "town"), ("car", "at", "town")
WORLD = gr.HeteroGraphSpec(
    {
        "town": {"place": 2, "port": FLAG, "kind": Categorical(3)},
        "car": {"place": 2, "home": gr.NodeIndex("town")},
    },
    {ROAD: {"km": 1}, STOP: {}},
    {"capital": gr.NodeIndex("town"), "storm": 2},
)


def world(rng, towns, cars):
    roads, stops = 2 * towns, cars * bool(towns)
    return {
        "town": {
            "place": rng.normal(size=(towns, 2)),
            "port": rng.random(towns) < 0.3,
            "kind": rng.integers(3, size=towns),
        },
        "car": {"place": rng.normal(size=(cars, 2)), "home": rng.integers(-1, towns, cars)},
        "town__road__town": {
            "edge_index": rng.integers(towns, size=(2, roads)),
            "km": rng.uniform(-1, 9, roads),
        },
        "car__at__town": {
            "edge_index": np.stack([np.arange(stops), rng.integers(towns, size=stops)])
        },
        "capital": rng.integers(-1, towns),
        "storm": rng.normal(size=2),
    }


def observation_of(rng, towns, cars, order=None):
    """``order`` lists the towns anew."""
    fields, goals = world(rng, towns, cars), rng.integers(-1, towns, cars)
    pads = rng.normal(size=(cars, 2))
    if order is not None:
        row, roads = np.append(order.argsort(), -1), fields["town__road__town"]
        fields["town"] = {name: values[order] for name, values in fields["town"].items()}
        roads |= {"edge_index": row[roads["edge_index"]][:, ::-1], "km": roads["km"][::-1]}
        stops = fields["car__at__town"]["edge_index"]
        stops[1], fields["car"]["home"] = row[stops[1]], row[fields["car"]["home"]]
        fields["capital"], goals = row[fields["capital"]], row[goals]
    features = {car: {"goal": goals[car], "pad": pads[car]} for car in range(cars)}
    return gr.Observation(fields, {car: car for car in range(cars)}, features=features)


def driving(action=None):
    """Agents with every kind of pair."""
    parts = {
        "first": gr.SelectNode(node_type="town"),
        "second": gr.After("first", gr.SelectNode(node_type="town", optional=True)),
        "speed": Bounded(-1, 1, (1,)),
    }
    own = {"goal": gr.NodeIndex("town"), "pad": 2}
    return gr.Agents(action or parts, 3, node_type="car", observation=own)


class Drivers(gr.GraphEnv):
    """Every kind of derived feature, on a new graph at each step."""

    def __init__(self, towns, cars, action=None):
        super().__init__(WORLD, agents=driving(action))
        self.sizes = towns, cars

    def new_episode(self):
        pass

    def observe(self):
        return observation_of(self.rng, *self.sizes)

    def act(self, action):
        return gr.Outcome()
