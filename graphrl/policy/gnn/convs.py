"""The named layers of the default GNN. To add one, write its class and list it in ``_NAMED``.

A layer is built from ``(width, edge_width, bipartite)``, and called with ``(source, target,
adjacency, edges)``. It has its PyG layer as ``conv``, and three flags:

- ``takes_edges``: it gets the edge fields;
- ``sends_edges``: they reach the target in full, so the encoder need not embed them as well;
- ``takes_batch``: it gets the graph of each target as a fifth argument.
"""

from __future__ import annotations

from torch import Tensor, nn
from torch_geometric import nn as pyg

from graphrl.policy.columns import weight_of
from graphrl.policy.gnn.adjacency import Adjacency
from graphrl.policy.gnn.custom_convs import ConvFactory, CustomConv
from graphrl.policy.gnn.messages import EdgeColumns, attend, sum_messages
from graphrl.ragged.segments import add_rows


def explanation_mask(conv: nn.Module, adjacency: Adjacency, like: Tensor) -> Tensor | None:
    """The ``[edges, 1]`` weights that PyG's ``set_masks`` has put on a layer, if any."""
    if not (isinstance(conv, pyg.MessagePassing) and conv.explain):
        return None
    ones = like.new_ones(adjacency.edge_index.shape[1], 1)
    return conv.explain_message(ones, adjacency.size[1])


class _Summing(nn.Module):
    """A PyG layer's weights and formula, with the aggregation of :class:`Adjacency`.

    PyG's layer ignores edge features. Here they enter each message, as they do in GINE.
    """

    takes_edges = sends_edges = True
    takes_batch = False

    def __init__(self, conv: pyg.MessagePassing, width: int, edge_width: int) -> None:
        super().__init__()
        self.conv = conv
        self.embed = nn.Linear(edge_width, width) if edge_width else None

    def _mask(self, x: Tensor, adjacency: Adjacency) -> Tensor | None:
        return explanation_mask(self.conv, adjacency, x)

    def _sum(self, x: Tensor, adjacency: Adjacency, edges: EdgeColumns) -> Tensor:
        mask = self._mask(x, adjacency)
        if self.embed is not None:
            terms = edges.terms(weight_of(self.embed))
            return sum_messages(adjacency, x + self.embed.bias, terms, mask)
        return adjacency.sum(x) if mask is None else adjacency.collect(adjacency.send(x) * mask)


class _Sage(_Summing):
    def __init__(self, width: int, edge_width: int, bipartite: bool) -> None:
        super().__init__(pyg.SAGEConv(width, width), width, edge_width)

    def forward(
        self, source: Tensor, target: Tensor, adjacency: Adjacency, edges: EdgeColumns
    ) -> Tensor:
        mean = adjacency.to_mean(self._sum(source, adjacency, edges))
        return self.conv.lin_l(mean) + self.conv.lin_r(target)


class _Gin(_Summing):
    def __init__(self, width: int, edge_width: int, bipartite: bool) -> None:
        # The norm keeps a sum over many neighbours in the range that training saw.
        update = nn.Sequential(nn.Linear(width, width), nn.LayerNorm(width))
        super().__init__(pyg.GINConv(update, train_eps=True), width, edge_width)

    def forward(
        self, source: Tensor, target: Tensor, adjacency: Adjacency, edges: EdgeColumns
    ) -> Tensor:
        return self.conv.nn(self._sum(source, adjacency, edges) + (1 + self.conv.eps) * target)


class _Gcn(_Summing):
    """Like PyG, it gives each node exactly one self loop, which no explanation masks."""

    def __init__(self, width: int, edge_width: int, bipartite: bool) -> None:
        if bipartite:
            raise ValueError("GCN cannot join two node types. Use 'sage', 'gin' or 'gatv2'.")
        super().__init__(pyg.GCNConv(width, width), width, edge_width)

    def _mask(self, x: Tensor, adjacency: Adjacency) -> Tensor | None:
        mask, (start, end) = super()._mask(x, adjacency), adjacency.edge_index
        return None if mask is None else mask.where((start != end).unsqueeze(-1), 1)

    def forward(
        self, source: Tensor, target: Tensor, adjacency: Adjacency, edges: EdgeColumns
    ) -> Tensor:
        start, end = adjacency.edge_index
        loops = add_rows((start == end).long(), end, target.shape[0]).unsqueeze(-1)
        scale = (adjacency.in_degree.unsqueeze(-1) - loops + 1).to(source.dtype).rsqrt()
        x = self.conv.lin(source) * scale
        return (self._sum(x, adjacency, edges) + (1 - loops) * x) * scale + self.conv.bias


class _Gatv2(nn.Module):
    takes_edges, takes_batch = True, False
    sends_edges = False  # they only shift its attention, which does nothing for a lone edge

    def __init__(self, width: int, edge_width: int, bipartite: bool) -> None:
        super().__init__()
        heads = 4 if width % 4 == 0 else 1
        self.conv = pyg.GATv2Conv(
            (width, width) if bipartite else width,
            width // heads,
            heads,
            edge_dim=edge_width or None,
            add_self_loops=False,
            residual=True,
        )

    def forward(
        self, source: Tensor, target: Tensor, adjacency: Adjacency, edges: EdgeColumns
    ) -> Tensor:
        conv = self.conv
        x, queries = conv.lin_l(source), conv.lin_r(target)
        weight = x.new_zeros(x.shape[1], 0) if conv.lin_edge is None else weight_of(conv.lin_edge)
        mask = explanation_mask(conv, adjacency, x)
        mean = attend(adjacency, x, queries, edges.terms(weight), conv.att[0], mask)
        return mean + conv.bias + conv.res(target)


_NAMED: dict[str, ConvFactory] = {"sage": _Sage, "gin": _Gin, "gatv2": _Gatv2, "gcn": _Gcn}


def make_conv(conv: str | ConvFactory, width: int, edge_width: int, bipartite: bool) -> nn.Module:
    if isinstance(conv, str) and conv in _NAMED:
        return _NAMED[conv](width, edge_width, bipartite)
    if isinstance(conv, str | nn.Module) or not callable(conv):
        raise ValueError(
            f"conv must be one of {list(_NAMED)}, or a class or function that makes a PyG layer "
            f"from (in_channels, out_channels); got {conv!r}."
        )
    return CustomConv(conv, width, edge_width, bipartite)
