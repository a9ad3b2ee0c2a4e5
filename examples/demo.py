"""Train a vertex cover policy on small random graphs, and solve real networks with it."""

import argparse
from functools import partial

import networkx as nx
import numpy as np
from scipy.optimize import LinearConstraint, milp

import graphrl as gr
from graphrl.tasks import VertexCover

NETWORKS = {
    "Karate club": nx.karate_club_graph,
    "Les Misérables": nx.les_miserables_graph,
    "Florentine families": nx.florentine_families_graph,
    "Davis southern women": nx.davis_southern_women_graph,
}


def optimum(graph: nx.Graph) -> int:
    """The size of a minimum cover, from an integer program."""
    ones = np.ones(len(graph))
    covers_each_edge = LinearConstraint(nx.incidence_matrix(graph).T, lb=1)
    return round(milp(ones, integrality=ones, constraints=covers_each_edge).fun)


def main(frames: int) -> None:
    print(f"Training for {frames:,} frames on random graphs of 30 to 50 nodes...")
    run = gr.train(
        VertexCover,
        gr.PPO(frames_per_batch=2048, epochs=2, lr=2e-3, gamma=1.0, lmbda=0.8, pooling="sum"),
        frames=frames,
        num_envs=128,
        encoder={"hidden": 32, "depth": 4},
        validation=partial(VertexCover, nodes=100),
        validations=3,
    )
    print("Greedy takes a leaf's neighbour if there is one, and else the highest degree.")
    print(f"\n{'network':<22}{'nodes':>7}{'policy':>8}{'greedy':>8}{'optimum':>9}")
    for name, load in NETWORKS.items():
        graph = load()
        found = VertexCover.solve(run.policy, graph)
        print(
            f"{name:<22}{len(graph):>7}{found.objective:>8}{found.baseline:>8}{optimum(graph):>9}"
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--frames", type=int, default=60_000)
    main(parser.parse_args().frames)
