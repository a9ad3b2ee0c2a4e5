"""Draw the manual's pictures into this folder. The tasks are played by their baselines."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

import networkx as nx
import numpy as np
import torch
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from tensordict import TensorDict, lazy_stack
from torchrl.envs import EnvBase

import graphrl as gr
from graphrl import tasks
from graphrl.integrations.mpe import simple_spread
from graphrl.integrations.traffic import Traffic
from graphrl.tasks import shops

COLOURS = ("#9ecae1", "#fdd0a2")  # of the two graphs in the batch


@contextmanager
def picture(name: str, size: tuple[float, float] = (6, 4)) -> Iterator[Axes]:
    figure = Figure(size, layout="constrained")
    yield figure.subplots()
    figure.savefig(Path(__file__).with_name(f"{name}.png"), dpi=80, bbox_inches="tight")


def cells(axes: Axes, left: float, top: float, values: torch.Tensor, graphs: list[int]) -> None:
    """A tensor as a grid, whose columns have the colours of their ``graphs``."""
    for row, numbers in enumerate(values.tolist()):
        for column, (value, graph) in enumerate(zip(numbers, graphs, strict=True)):
            box = {"facecolor": COLOURS[graph], "edgecolor": "0.4", "boxstyle": "square,pad=0.35"}
            text = f"{value:^3g}"
            axes.text(left + column, top - row, text, family="monospace", va="center", bbox=box)


def batch() -> None:
    graphs = [
        TensorDict(x=[[0.5], [0.1], [0.9]], edge_index=[[0, 1], [1, 2]]),
        TensorDict(x=[[0.3], [0.7]], edge_index=[[0, 1], [1, 0]]),
    ]
    ada = [TensorDict(id=[7], node=[node], batch_size=[1]) for node in (2, 1)]
    steps = lazy_stack([TensorDict(graph=g, agents=a) for g, a in zip(graphs, ada, strict=True)])
    joined = gr.GraphBatcher(gr.GraphSpec(nodes={"x": 1}))(steps)
    data = joined.data
    with picture("batch", (11, 3.2)) as axes:
        axes.set(xlim=(0, 25), ylim=(0, 8))
        axes.axis("off")
        axes.text(0, 7.3, "One step of two envs: a TensorDict", weight="bold")
        axes.text(15.5, 7.3, "batch = GraphBatcher(spec)(step)", weight="bold")
        labels = {
            6: ('"graph", "x"', "batch.data.x"),
            4.5: ('"graph", "edge_index"', "batch.data.edge_index"),
            2: ('"agents", "node"', "batch.node_of(id)"),
            0.5: ("", "batch.data.batch"),
        }
        for top, (before, after) in labels.items():
            axes.text(0, top, before, family="monospace", va="center")
            axes.text(14.5, top, after, family="monospace", va="center")
        for number, step in enumerate(steps):
            left, graph = 5.3 + 3.7 * number, step["graph"]
            cells(axes, left, 6, graph["x"].T, [number] * len(graph["x"]))
            cells(axes, left, 4.5, graph["edge_index"], [number] * 2)
            cells(axes, left, 2, step["agents", "node"][None], [number])
        axes.annotate("", (13.8, 4), (12, 4), arrowprops={"arrowstyle": "->", "linewidth": 2})
        cells(axes, 20, 6, data.x.T, data.batch.tolist())
        cells(axes, 20, 4.5, data.edge_index, data.batch[data.edge_index[0]].tolist())
        cells(axes, 20, 2, joined.node_of(7)[None], [0, 1])
        cells(axes, 20, 0.5, data.batch[None], data.batch.tolist())


def graph_problems() -> None:
    graph = nx.random_geometric_graph(40, 0.24, seed=3)
    style = {"pos": nx.get_node_attributes(graph, "pos"), "node_size": 90}
    cover = gr.solve(tasks.VertexCover.baseline, tasks.VertexCover, graph).solution
    with picture("vertex_cover") as axes:
        colours = ["crimson" if node in cover else "C0" for node in graph]
        nx.draw(graph, ax=axes, node_color=colours, edge_color="0.7", **style)
    side = gr.solve(tasks.MaxCut.baseline, tasks.MaxCut, graph, samples=8).solution
    with picture("max_cut") as axes:
        colours = ["C1" if node in side else "C0" for node in graph]
        lines = ["0.8" if (u in side) == (v in side) else "crimson" for u, v in graph.edges]
        nx.draw(graph, ax=axes, node_color=colours, edge_color=lines, **style)


def solution(name: str, task: gr.Problem, instance: object) -> None:
    with picture(name) as axes:
        task.draw_solution(instance, task.baseline_solution(instance, None, 0), axes)


def step(name: str, env: EnvBase, policy: Callable[[TensorDict], TensorDict], steps: int) -> None:
    env.set_seed(0)
    state = env.rollout(steps, policy)[-1]["next"]
    positions = env.node_positions() if isinstance(env, gr.HasPositions) else None
    with picture(name, (6, 5)) as axes:
        gr.draw(policy(state), env, positions=positions, ax=axes)
    env.close()


if __name__ == "__main__":
    rng = np.random.default_rng(0)
    torch.manual_seed(0)
    batch()
    graph_problems()
    solution("tsp", tasks.TSP(), rng.random((60, 2)))
    solution("job_shop", tasks.JobShop(), shops.generate(rng, 6, 5))
    solution("flexible_job_shop", tasks.FlexibleJobShop(), shops.generate_flexible(rng, 6, 5))
    # In its own frame, a robot's action would not be drawn in the direction that it moves.
    step("swarm", tasks.Swarm(35, egocentric=False), tasks.Swarm.baseline, 3)
    step("routing", tasks.Routing(12), tasks.Routing.baseline, 1)
    step("traffic", Traffic(), Traffic.baseline, 10)
    spread = simple_spread(landmarks=True)
    step("simple_spread", spread, gr.RandomPolicy(spread), 1)
