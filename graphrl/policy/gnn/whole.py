"""What each node learns of its graph as a whole, in one layer."""

from __future__ import annotations

import torch
from torch import nn
from torch_geometric.utils import to_dense_batch

from graphrl.policy.fields import linear
from graphrl.policy.gnn.embedding import GraphInputs, States
from graphrl.policy.probing import is_transformed


class GraphMean(nn.ModuleList):
    """The mean of each type of node."""

    def __init__(self, types: int, hidden: int) -> None:
        super().__init__(linear(types * hidden, hidden, bias=False) for _ in range(types))

    def forward(self, inputs: GraphInputs, states: States) -> States:
        means = torch.cat([inputs.graphs.segments[name].mean(x) for name, x in states.items()], 1)
        layers = zip(states, self, strict=True)
        return {name: inputs.at_nodes(layer(means), name) for name, layer in layers}


class GraphAttention(nn.Module):
    """Each node attends to all nodes of its graph, which costs the square of their number."""

    def __init__(self, types: int, hidden: int) -> None:
        super().__init__()
        self.heads = 4 if hidden % 4 == 0 else 1
        self.inputs = nn.ModuleList(linear(hidden, 3 * hidden) for _ in range(types))
        self.out = linear(hidden, hidden, bias=False)

    def forward(self, inputs: GraphInputs, states: States) -> States:
        graphs = inputs.graphs
        rows = torch.cat([layer(x) for layer, x in zip(self.inputs, states.values(), strict=True)])
        if graphs.count == 1:
            attended = self._attend(rows.unsqueeze(0), None)[0]
        else:
            graph = torch.cat([graphs.segments[name].segment_ids for name in states])
            graph, order = graph.sort(stable=True)
            padded, is_node = to_dense_batch(rows[order], graph, batch_size=graphs.count)
            attended = self._attend(padded, is_node[:, None, None])[is_node][order.argsort()]
        pieces = self.out(attended).split([x.shape[0] for x in states.values()])
        return dict(zip(states, pieces, strict=True))

    def _attend(self, rows: torch.Tensor, is_node: torch.Tensor | None) -> torch.Tensor:
        """From ``[graphs, nodes, 3 * hidden]`` to ``[graphs, nodes, hidden]``."""
        width = rows.shape[2] // (3 * self.heads)
        queries, keys, values = rows.unflatten(2, (3, self.heads, width)).permute(2, 0, 3, 1, 4)
        if not is_transformed():  # this kernel never holds all the scores at once
            attended = nn.functional.scaled_dot_product_attention(queries, keys, values, is_node)
            return attended.transpose(1, 2).flatten(2)
        scores = queries @ keys.mT / width**0.5
        if is_node is not None:  # not -inf, which gives NaN for a graph without nodes
            scores = scores.masked_fill(~is_node, torch.finfo(scores.dtype).min)
        return (scores.softmax(3) @ values).transpose(1, 2).flatten(2)


WHOLES = {"mean": GraphMean, "attention": GraphAttention}
