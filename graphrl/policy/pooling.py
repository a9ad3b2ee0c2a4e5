"""From the embeddings of a graph's nodes and edges to a summary of the graph."""

from __future__ import annotations

from collections.abc import Callable, Mapping

import torch
from torch import Tensor, nn

from graphrl.batching.graphs import Graphs
from graphrl.policy.encoding import Encoded
from graphrl.policy.probing import build, evaluating, warn_if_batch_dependent
from graphrl.specs.fields import RowType

ReadoutFactory = Callable[[int], nn.Module]


class Pooling(nn.ModuleList):
    """For each node and edge type with embeddings: their mean or a user's readout, and a count."""

    def __init__(
        self, widths: Mapping[RowType | None, int], readout: ReadoutFactory | None
    ) -> None:
        super().__init__()
        self._types = [name for name in widths if name is not None]
        pooled = [widths[name] for name in self._types]
        if readout is not None:
            self.extend(build(readout, "readout", width=width) for width in pooled)
            warn_if_batch_dependent(self)
            pooled = list(map(_output_width, self, pooled))
        self.width = sum(pooled) + len(pooled)

    def forward(self, graphs: Graphs, encoded: Encoded) -> list[Tensor]:
        summary = []
        for number, name in enumerate(self._types):
            rows, embeddings = graphs.segments[name], encoded[name]
            if len(self):
                summary.append(self[number](embeddings, rows.segment_ids, dim_size=rows.count))
            else:
                summary.append(rows.mean(embeddings))
            # The count saturates, so that graphs larger than any in training look familiar.
            count = rows.lengths.to(embeddings.dtype).unsqueeze(-1)
            summary.append(count / (count + 16))
        return summary


def _output_width(readout: nn.Module, width: int) -> int:
    with evaluating(readout):
        out = readout(torch.zeros(3, width), torch.tensor([0, 0, 1]), dim_size=2)
    if out.ndim != 2 or len(out) != 2:
        raise ValueError(
            "A readout maps (x, index, dim_size=graphs) to [graphs, width], as PyG's aggregations "
            f"do. For 2 graphs it gave {list(out.shape)}."
        )
    return int(out.shape[1])
