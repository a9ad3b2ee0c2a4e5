"""Learn from mediocre logs with TorchRL's IQL loss, without a simulator, and deploy the policy.

A ranger walks six steps through a forest, and picks up the litter at each clearing. The logs are
of rangers who go to the most littered neighbour half of the time, and else to any.
"""

from collections.abc import Callable, Iterator

import networkx as nx
import numpy as np
import torch
from torchrl.data import Binary, LazyTensorStorage, ReplayBuffer
from torchrl.objectives import DiscreteIQLLoss, SoftUpdate

import graphrl as gr

SPEC = gr.GraphSpec(nodes={"litter": 1, "near": Binary(1, dtype=torch.bool)}, context={"left": 1})
ACTION = gr.SelectNode(mask="near")
Ranger = Callable[[nx.Graph], int]


def walks(ranger: Ranger, count: int, seed: int) -> Iterator[tuple]:
    """The real world, as ``(graph, action, reward, next graph, done)``. Training never calls it."""
    rng = np.random.default_rng(seed)
    for _ in range(count):
        forest = nx.connected_watts_strogatz_graph(rng.integers(10, 20), 4, 0.3, seed=rng)
        nx.set_node_attributes(forest, dict(enumerate(rng.random(len(forest)) ** 3)), "litter")
        forest = after_visit(forest, 0, left=6)
        while left := forest.graph["left"]:
            clearing = ranger(forest)
            following = after_visit(forest, clearing, left - 1)
            yield forest, clearing, forest.nodes[clearing]["litter"], following, left == 1
            forest = following


def after_visit(forest: nx.Graph, clearing: int, left: int) -> nx.Graph:
    forest = forest.copy()
    forest.nodes[clearing]["litter"], forest.graph["left"] = 0.0, left
    nx.set_node_attributes(forest, {node: node in forest[clearing] for node in forest}, "near")
    return forest


def careless_ranger(forest: nx.Graph) -> int:
    near = [node for node, is_near in forest.nodes(data="near") if is_near]
    if torch.rand(()) < 0.5:
        return near[torch.randint(len(near), ())]
    return max(near, key=lambda node: forest.nodes[node]["litter"])


def main(logged_walks: int = 500, updates: int = 150) -> tuple[float, float]:
    torch.manual_seed(0)
    steps = gr.from_transitions(walks(careless_ranger, logged_walks, 0), SPEC, action=ACTION)
    buffer = ReplayBuffer(storage=LazyTensorStorage(len(steps)), batch_size=64)
    buffer.extend(steps)

    specs = gr.EnvSpecs(SPEC, action=ACTION)
    actor, q, critic = (
        network(specs, encoder=gr.GraphEncoder(SPEC, hidden=16, depth=1))
        for network in (gr.GraphActor, gr.GraphQ, gr.GraphCritic)
    )
    loss = DiscreteIQLLoss(actor, q, critic, action_space="categorical", temperature=5.0)
    loss.set_keys(state_action_value="action_value")
    targets, optimizer = SoftUpdate(loss, tau=0.1), torch.optim.Adam(loss.parameters(), lr=0.01)
    for _ in range(updates):
        out = loss(buffer.sample())
        optimizer.zero_grad()
        (out["loss_actor"] + out["loss_qvalue"] + out["loss_value"]).backward()
        optimizer.step()
        targets.step()

    logged, learned = (
        sum(reward for _, _, reward, _, _ in walks(ranger, 100, seed=1)) / 100
        for ranger in (careless_ranger, gr.Controller(actor))
    )
    print(f"Litter for each walk in new forests: {logged:.2f} as logged, {learned:.2f} as learned.")
    return logged, learned


if __name__ == "__main__":
    main()
