"""``torch.save`` of PyG batches and of a dataset's graphs has named these."""

from graphrl.batching.pyg import (
    GraphData,
    GraphDataBatch,
    HeteroGraphData,
    HeteroGraphDataBatch,
    NodeOffset,
)

__all__ = ["GraphData", "GraphDataBatch", "HeteroGraphData", "HeteroGraphDataBatch", "NodeOffset"]
