"""Pair up neighbours to share cars. A policy with default settings beats the obvious rule."""

from collections.abc import Callable
from pathlib import Path
from statistics import fmean
from typing import Any

import networkx as nx
import numpy as np
from matplotlib.figure import Figure

import graphrl as gr

Pair = tuple[int, int]


def random_town(rng: np.random.Generator) -> nx.Graph:
    town = nx.random_geometric_graph(24, 0.3, seed=rng)
    for pair in town.edges:
        town.edges[pair]["saving"] = rng.uniform(5, 10)
    return town


class CarPool(gr.GraphEnv):
    """Two neighbours who share a car save money. Each person has at most one partner."""

    def __init__(self) -> None:
        spec = gr.GraphSpec(nodes={"pos": 2}, edges={"saving": 1})
        super().__init__(spec, action=gr.SelectEdge())

    def new_episode(self) -> None:
        self.town = random_town(self.rng)

    def observe(self) -> gr.Observation:
        return gr.Observation(self.town)

    def act(self, pair: Pair) -> gr.Outcome:
        saving = self.town.edges[pair]["saving"]
        self.town.remove_nodes_from(pair)
        return gr.Outcome(saving, terminated=not self.town.edges)


def largest_saving(town: nx.Graph) -> Pair:
    return max(town.edges, key=lambda pair: town.edges[pair]["saving"])


def pairs_chosen(choose: Callable[[nx.Graph], Pair], town: nx.Graph) -> list[Pair]:
    left, pairs = town.copy(), []
    while left.edges:
        pairs.append(choose(left))
        left.remove_nodes_from(pairs[-1])
    return pairs


def saved(town: nx.Graph, pairs: list[Pair]) -> float:
    return sum(town.edges[pair]["saving"] for pair in pairs)


def save_picture(town: nx.Graph, found: dict[str, list[Pair]], path: Path) -> None:
    figure, homes = Figure((10, 3.6), layout="constrained"), dict(town.nodes(data="pos"))
    for axes, (name, pairs) in zip(figure.subplots(1, len(found)), found.items(), strict=True):
        paired = {person for pair in pairs for person in pair}
        colours = ["black" if person in paired else "crimson" for person in town]
        nx.draw(town, homes, ax=axes, node_color=colours, node_size=40, edge_color="0.88")
        nx.draw_networkx_edges(town, homes, pairs, width=4, edge_color="seagreen", ax=axes)
        axes.set_title(f"{name} saves {saved(town, pairs):.0f}")
    figure.savefig(path, dpi=80)


def main(picture: Path = Path("demo.png"), towns: int = 200, **settings: Any) -> None:
    controller = gr.Controller(gr.train(CarPool, **settings).policy)
    methods = {
        "the largest saving first": lambda town: pairs_chosen(largest_saving, town),
        "the policy": lambda town: pairs_chosen(controller, town),
        "the optimum": lambda town: list(nx.max_weight_matching(town, weight="saving")),
    }
    rng = np.random.default_rng(0)
    new_towns = [random_town(rng) for _ in range(towns)]
    print(f"\nMean saving in {towns} new towns:")
    for name, method in methods.items():
        print(f"  {name:<26}{fmean(saved(town, method(town)) for town in new_towns):6.1f}")
    first = new_towns[0]
    save_picture(first, {name: method(first) for name, method in methods.items()}, picture)
    print(f"The first town is drawn in {picture}.")


if __name__ == "__main__":
    main()
