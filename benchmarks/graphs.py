"""The graphs of the speed benchmarks: 10 to 50 nodes, and 4 edges a node."""

import torch
from tensordict import TensorDict, TensorDictBase, lazy_stack
from torch_geometric.data import Batch, Data

import graphrl as gr

SPEC = gr.GraphSpec(nodes={"x": 8}, edges={"edge_attr": 2})
BATCHER = gr.GraphBatcher(SPEC)
BARE = {"hidden": 64, "depth": 3, "conv": "sage", "reverse": False, "whole": None, "derived": []}
"""An encoder of PyG's layers and nothing else, as the baselines have it."""


def random_steps(
    count: int, nodes: int = 0, degree: int = 4, device: str = "cpu"
) -> TensorDictBase:
    def step(n: int) -> TensorDict:
        edges = torch.randint(n, (2, degree * n))
        graph = {
            "x": torch.randn(n, 8),
            "edge_index": edges,
            "edge_attr": torch.randn(degree * n, 2),
        }
        return TensorDict(graph=graph, reward=torch.randn(1)).to(device)

    return lazy_stack([step(nodes or int(torch.randint(10, 51, ()))) for _ in range(count)])


def stock_data(steps: TensorDictBase) -> list[Data]:
    return [Data(**dict(step["graph"].items())) for step in steps.unbind(0)]


def stock_batch(steps: TensorDictBase) -> Batch:
    return Batch.from_data_list(stock_data(steps))


def require_equal(ours: Batch, theirs: Batch) -> None:
    for name, value in theirs.items():
        torch.testing.assert_close(ours[name], value, rtol=0, atol=0)
