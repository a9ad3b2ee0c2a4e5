"""Split people into two teams, so that friends are together and rivals are apart.

This is max cut, where a rivalry weighs 1 and a friendship -1. The obvious rule moves people while
that helps, and gets stuck. The policy learns to make things worse for a while, to get further.
"""

import argparse
from collections.abc import Collection
from pathlib import Path
from statistics import fmean

import networkx as nx
import numpy as np
from matplotlib.figure import Figure

import graphrl as gr
from graphrl.tasks import ParallelMaxCut

Person = tuple[int, int]
CROWDS, TRIES = 5, 16
PPO = gr.PPO(
    frames_per_batch=2048,
    minibatch_size=256,
    epochs=1,
    lr=5e-3,
    gamma=0.92,
    lmbda=0.8,
    clip_epsilon=0.5,
    entropy_coeff=0.135,
    critic_coeff=0.1,
)


def random_crowd(rng: np.random.Generator, side: int) -> nx.Graph:
    """People on a grid. Each two neighbours are friends or rivals."""
    crowd = nx.grid_2d_graph(side, side)
    nx.set_edge_attributes(crowd, {tie: rng.choice([-1, 1]) for tie in crowd.edges}, "weight")
    return crowd


def unhappy_ties(crowd: nx.Graph, team: Collection[Person]) -> list[tuple[Person, Person]]:
    """The friends who are apart, and the rivals who are together."""
    ties = crowd.edges(data="weight")
    return [(a, b) for a, b, weight in ties if ((a in team) == (b in team)) == (weight > 0)]


def teams(policy: gr.GraphActor, crowd: nx.Graph) -> dict[str, set[Person]]:
    return {
        "local search": set(ParallelMaxCut().baseline_solution(crowd, TRIES, seed=0)),
        "policy": set(gr.solve(policy, ParallelMaxCut, crowd, samples=TRIES).solution),
    }


def save_picture(crowd: nx.Graph, found: dict[str, set[Person]], path: Path) -> None:
    figure = Figure((10, 5.2), layout="constrained")
    places = {person: person for person in crowd}
    for axes, (name, team) in zip(figure.subplots(1, 2), found.items(), strict=True):
        unhappy = unhappy_ties(crowd, team)
        colours = ["black" if person in team else "0.8" for person in crowd]
        nx.draw(crowd, places, ax=axes, node_color=colours, node_size=30, edge_color="0.9")
        nx.draw_networkx_edges(crowd, places, unhappy, width=4, edge_color="crimson", ax=axes)
        axes.set_title(f"{name}: {len(unhappy)} unhappy ties")
    figure.savefig(path, dpi=80)


def main(frames: int, picture: Path = Path("demo.png")) -> None:
    print(f"Training for {frames:,} frames on random graphs of 30 to 50 nodes...")
    encoder = {"hidden": 16, "depth": 1, "conv": "sage"}
    encoder |= {"reverse": False, "whole": None, "derived": []}  # the env has features of its own
    run = gr.train(
        ParallelMaxCut,
        PPO,
        frames=frames,
        num_envs=64,
        encoder=encoder,
        normalize=False,
        validations=0,
    )
    rng = np.random.default_rng(0)
    crowds = [random_crowd(rng, 16) for _ in range(CROWDS)]
    found = [teams(run.policy, crowd) for crowd in crowds]
    print(f"\nMean unhappy ties in {CROWDS} crowds of 256 people, best of {TRIES} tries:")
    for name in found[0]:
        pairs = zip(crowds, found, strict=True)
        mean = fmean(len(unhappy_ties(crowd, team[name])) for crowd, team in pairs)
        print(f"  {name:<14}{mean:6.1f}")
    save_picture(crowds[0], found[0], picture)
    print(f"The first crowd is drawn in {picture}.")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--frames", type=int, default=100_000)
    main(parser.parse_args().frames)
