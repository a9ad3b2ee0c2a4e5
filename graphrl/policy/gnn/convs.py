"""The layers of the default GNN. To add a named conv, write its class and list it in ``_NAMED``.

A conv is built from ``(width, edge_width, bipartite)``, and called with ``(source, target,
adjacency, edges)``. It has its PyG layer as ``conv``. ``sends_edges`` says whether the edge fields
reach the target in full, so that the encoder need not embed them as well.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch_geometric import nn as pyg
from torch_geometric.utils import to_dense_batch

from graphrl.batching.graphs import Graphs
from graphrl.policy.fields import linear, weight_of
from graphrl.policy.gnn.embedding import States
from graphrl.policy.gnn.messages import Adjacency, Attention, EdgeColumns, MessageSum
from graphrl.policy.gnn.offsets import at_rows
from graphrl.policy.modes import evaluating
from graphrl.policy.probing import is_batch_norm, is_transformed, trial_rows
from graphrl.ragged.segments import Segments, add_rows

ConvFactory = Callable[..., nn.Module]

_HOW_TO_FIT = (
    "Pass a function that makes the layer, such as conv=lambda inputs, outputs: "
    "GatedGraphConv(outputs, num_layers=2). With a parameter edge_dim, it also gets the width of "
    "the edge features. A layer that needs other inputs belongs in an encoder of your own."
)


def explanation_mask(conv: object, adjacency: Adjacency, like: Tensor) -> Tensor | None:
    """The ``[edges, 1]`` weights that PyG's ``set_masks`` has put on a layer, if any."""
    if not (isinstance(conv, pyg.MessagePassing) and conv.explain):
        return None
    ones = like.new_ones(adjacency.edge_index.shape[1], 1)
    return conv.explain_message(ones, adjacency.size[1])


class _Summing(nn.Module):
    """A PyG layer's weights and formula, with the aggregation of :class:`Adjacency`.

    PyG's layer ignores edge features. Here they enter each message, as they do in GINE.
    """

    sends_edges = True

    def __init__(self, conv: pyg.MessagePassing, width: int, edge_width: int) -> None:
        super().__init__()
        self.conv = conv
        self.embed = linear(edge_width, width) if edge_width else None

    def _mask(self, x: Tensor, adjacency: Adjacency) -> Tensor | None:
        return explanation_mask(self.conv, adjacency, x)

    def _sum(self, x: Tensor, adjacency: Adjacency, edges: EdgeColumns) -> Tensor:
        mask = self._mask(x, adjacency)
        if self.embed is not None:
            terms = edges.terms(weight_of(self.embed))
            return MessageSum(adjacency, terms, mask)(x + self.embed.bias)
        return adjacency.sum(x) if mask is None else adjacency.collect(adjacency.send(x) * mask)


class _Balanced(_Summing):
    """The sum of the messages over the root of their number. The encoder adds the node's own term.

    A mean could not count, and a sum would grow out of range at a hub.
    """

    def __init__(self, width: int, edge_width: int, bipartite: bool) -> None:
        super().__init__(
            pyg.SAGEConv(width, width, root_weight=False, bias=False), width, edge_width
        )

    def forward(
        self, source: Tensor, target: Tensor, adjacency: Adjacency, edges: EdgeColumns
    ) -> Tensor:
        if not is_transformed() and not adjacency.edge_index.shape[1]:
            return torch.zeros_like(target)
        shares = adjacency.in_degree.clamp(min=1).to(source.dtype).rsqrt().unsqueeze(1)
        return self.conv.lin_l(self._sum(source, adjacency, edges) * shares)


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
        update = nn.Sequential(linear(width, width), nn.LayerNorm(width))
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
        attend = Attention(adjacency, edges.terms(weight), explanation_mask(conv, adjacency, x))
        return attend(x, queries, conv.att[0]) + conv.bias + conv.res(target)


_NAMED: dict[str, ConvFactory] = {
    "balanced": _Balanced,
    "sage": _Sage,
    "gin": _Gin,
    "gatv2": _Gatv2,
    "gcn": _Gcn,
}


def make_conv(conv: str | ConvFactory, width: int, edge_width: int, bipartite: bool) -> nn.Module:
    if isinstance(conv, str) and conv in _NAMED:
        return _NAMED[conv](width, edge_width, bipartite)
    if isinstance(conv, str | nn.Module) or not callable(conv):
        raise ValueError(
            f"conv must be one of {list(_NAMED)}, or a class or function that makes a PyG layer "
            f"from (in_channels, out_channels); got {conv!r}."
        )
    return CustomConv(conv, width, edge_width, bipartite)


class CustomConv(nn.Module):
    """The layer that ``factory`` makes. If its output has another width, that is projected."""

    sends_edges = False

    def __init__(self, factory: ConvFactory, width: int, edge_width: int, bipartite: bool) -> None:
        super().__init__()
        self._bipartite = bipartite
        self.takes_edges = bool(edge_width) and "edge_dim" in inspect.signature(factory).parameters
        self.conv = _build(factory, width, {"edge_dim": edge_width} if self.takes_edges else {})
        if bipartite and getattr(self.conv, "add_self_loops", False):
            raise ValueError("A layer that joins two node types needs add_self_loops=False.")
        inputs = list(inspect.signature(self.conv.forward).parameters)
        self._takes_batch = "batch" in inputs
        self._edges_by_name = "edge_attr" in inputs or inputs[2:3] == ["batch"]
        self.narrow: nn.Module = nn.Identity()
        if (found := self._try_out(width, edge_width)) != width:
            self.narrow = linear(found, width)

    def forward(
        self, source: Tensor, target: Tensor, adjacency: Adjacency, edges: EdgeColumns
    ) -> Tensor:
        is_exporting = torch.compiler.is_exporting()
        if not is_exporting and not len(target):  # many layers fail on this
            return target
        inputs, named = [adjacency.edge_index], {}
        if self.takes_edges and self._edges_by_name:
            named["edge_attr"] = edges.in_full
        elif self.takes_edges:
            inputs.append(edges.in_full)
        if self._takes_batch and adjacency.by_graph is not None:
            named["batch"] = batch = adjacency.by_graph.segment_ids
            if not is_exporting:  # attention over a graph without nodes would give NaN
                named["batch"] = batch.unique_consecutive(return_inverse=True)[1]
        x = (source, target) if self._bipartite else source
        return self.narrow(self.conv(x, *inputs, **named))

    def _try_out(self, width: int, edge_width: int) -> int:
        """Check that a graph's output is the same alone and in a batch, and return its width."""
        name = type(self.conv).__name__
        try:
            with evaluating(self):
                alone, batched = (self._run(count, width, edge_width) for count in (1, 2))
                same = torch.allclose(alone, batched[: len(alone)], rtol=1e-3, atol=1e-3)
                _, found = alone.shape
        except Exception as error:
            inputs = "(source, target), edge_index" if self._bipartite else "x, edge_index"
            inputs += ", edge_attr" if self.takes_edges else ""
            raise ValueError(
                f"conv: {name} failed when called with ({inputs}): {error!r}. {_HOW_TO_FIT}"
            ) from error
        if not same:
            raise ValueError(
                f"conv: the output of {name} for a graph depends on the other graphs of its "
                "batch, or on chance. Give its forward a `batch` parameter, and keep the graphs "
                "apart with that."
            )
        return found

    def _run(self, count: int, width: int, edge_width: int) -> Tensor:
        """The output for the first ``count`` of two small graphs, the second with larger values."""
        weight = next(self.conv.parameters(), torch.empty(0))
        edge_index = torch.tensor([[0, 1, 2, 2, 3, 4, 5, 6, 7, 7], [1, 2, 0, 3, 1, 5, 5, 5, 5, 4]])
        graphs = Segments(torch.full((count,), 4, device=weight.device), 4 * count)
        edge_index = edge_index[:, : 5 * count].to(weight.device)
        adjacency = Adjacency(edge_index, graphs.total, graphs.total, graphs)
        nodes = trial_rows(8, width)[: 4 * count].to(weight)
        edges = trial_rows(10, edge_width)[: 5 * count].to(weight)
        return self(nodes, nodes, adjacency, EdgeColumns([edges], len(edges), edges))


def _build(factory: ConvFactory, width: int, options: dict[str, int]) -> nn.Module:
    kind = getattr(factory, "func", factory)  # of a partial
    if not (inspect.isclass(kind) and kind.__init__.__module__.startswith("torch_geometric")):
        return factory(width, width, **options)

    def refusal(cause: str) -> ValueError:
        return ValueError(f"conv: {kind.__name__} {cause}. {_HOW_TO_FIT}")

    # PyG's classes take widths and counts in the same places, and would accept one for the other.
    first_two = list(inspect.signature(factory).parameters)[:2]
    if first_two not in (["in_channels", "out_channels"], ["in_channels", "hidden_channels"]):
        raise refusal("does not start with the arguments (in_channels, out_channels)")
    try:
        layer = factory(width, width, **options)
    except TypeError as error:
        raise refusal(f"needs other arguments: {error}") from error
    if "norm" not in getattr(factory, "keywords", ()) and any(map(is_batch_norm, layer.modules())):
        raise refusal("normalises over the batch unless it gets norm=None")
    return layer


class GraphMean(nn.ModuleList):
    """The mean of each type of node."""

    def __init__(self, types: int, hidden: int) -> None:
        super().__init__(linear(types * hidden, hidden, bias=False) for _ in range(types))

    def forward(self, graphs: Graphs, states: States) -> States:
        means = torch.cat([graphs.segments[name].mean(x) for name, x in states.items()], 1)
        layers = zip(states, self, strict=True)
        return {name: at_rows(layer(means), graphs.segments[name]) for name, layer in layers}


class GraphAttention(nn.Module):
    """Each node attends to all nodes of its graph, which costs the square of their number."""

    def __init__(self, types: int, hidden: int) -> None:
        super().__init__()
        self.heads = 4 if hidden % 4 == 0 else 1
        self.inputs = nn.ModuleList(linear(hidden, 3 * hidden) for _ in range(types))
        self.out = linear(hidden, hidden, bias=False)

    def forward(self, graphs: Graphs, states: States) -> States:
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

    def _attend(self, rows: Tensor, is_node: Tensor | None) -> Tensor:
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
"""What a layer can tell each node of its graph as a whole."""
