"""PyG layers behind one signature: ``(source, target, adjacency, edge features)``."""

from __future__ import annotations

import inspect
import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch_geometric import nn as pyg

from graphrl.modules.adjacency import Adjacency

ConvFactory = Callable[..., nn.Module]


class _Fused(nn.Module):
    """A PyG layer's weights and formula, with the aggregation of :class:`Adjacency`.

    PyG's layer ignores edge features. Here they enter each message, as they do in GINE.
    """

    def __init__(self, conv: Any, width: int, edge_width: int) -> None:
        super().__init__()
        self.conv = conv
        self.embed = nn.Linear(edge_width, width) if edge_width else None

    def _sum(self, x: Tensor, adjacency: Adjacency, edges: Tensor | None) -> Tensor:
        return adjacency.sum_messages(x, None if self.embed is None else self.embed(edges))


class _Sage(_Fused):
    def __init__(self, width: int, edge_width: int, bipartite: bool) -> None:
        super().__init__(pyg.SAGEConv(width, width), width, edge_width)

    def forward(self, source: Tensor, target: Tensor, adjacency: Adjacency, edges: Any) -> Any:
        mean = self._sum(source, adjacency, edges) * adjacency.mean_weight
        return self.conv.lin_l(mean) + self.conv.lin_r(target)


class _Gin(_Fused):
    def __init__(self, width: int, edge_width: int, bipartite: bool) -> None:
        # The norm keeps a sum over many neighbours in the range that training saw.
        update = nn.Sequential(nn.Linear(width, width), nn.LayerNorm(width))
        super().__init__(pyg.GINConv(update, train_eps=True), width, edge_width)

    def forward(self, source: Tensor, target: Tensor, adjacency: Adjacency, edges: Any) -> Any:
        return self.conv.nn(self._sum(source, adjacency, edges) + (1 + self.conv.eps) * target)


class _Gcn(_Fused):
    def __init__(self, width: int, edge_width: int, bipartite: bool) -> None:
        if bipartite:
            raise ValueError("GCN cannot join two node types. Use 'sage', 'gin' or 'gatv2'.")
        super().__init__(pyg.GCNConv(width, width), width, edge_width)

    def forward(self, source: Tensor, target: Tensor, adjacency: Adjacency, edges: Any) -> Any:
        # Like PyG, give each node exactly one self loop, however many it has.
        start, end = adjacency.edge_index
        loops = torch.bincount(end[start == end], minlength=len(target)).unsqueeze(-1)
        scale = (adjacency.in_degree.unsqueeze(-1) - loops + 1).rsqrt()
        x = self.conv.lin(source) * scale
        return (self._sum(x, adjacency, edges) + (1 - loops) * x) * scale + self.conv.bias


class _Stock(nn.Module):
    """Any PyG layer, called on ``edge_index``."""

    def __init__(self, conv: nn.Module, bipartite: bool, takes_edges: bool) -> None:
        super().__init__()
        self.conv, self.bipartite, self.takes_edges = conv, bipartite, takes_edges

    def forward(self, source: Tensor, target: Tensor, adjacency: Adjacency, edges: Any) -> Any:
        x = (source, target) if self.bipartite else source
        return self.conv(x, adjacency.edge_index, *([edges] if self.takes_edges else []))


def _gatv2(width: int, edge_width: int, bipartite: bool) -> nn.Module:
    heads = 4 if width % 4 == 0 else 1
    conv = pyg.GATv2Conv(
        (width, width) if bipartite else width,
        width // heads,
        heads,
        edge_dim=edge_width or None,
        add_self_loops=False,
        residual=True,
    )
    return _Stock(conv, bipartite, bool(edge_width))


_NAMED: dict[str, ConvFactory] = {"sage": _Sage, "gin": _Gin, "gatv2": _gatv2, "gcn": _Gcn}


def make_conv(conv: str | ConvFactory, width: int, edge_width: int, bipartite: bool) -> nn.Module:
    if isinstance(conv, str) and conv in _NAMED:
        return _NAMED[conv](width, edge_width, bipartite)
    if isinstance(conv, str | nn.Module) or not callable(conv):
        raise ValueError(
            f"conv must be one of {list(_NAMED)}, or a class or function that makes a PyG layer "
            f"from (in_channels, out_channels); got {conv!r}."
        )
    takes_edges = bool(edge_width) and "edge_dim" in inspect.signature(conv).parameters
    if edge_width and not takes_edges:
        warnings.warn(
            "The conv factory has no edge_dim parameter, so its layers will not see the edge "
            "features.",
            stacklevel=2,
        )
    layer = conv(width, width, **({"edge_dim": edge_width} if takes_edges else {}))
    if bipartite and getattr(layer, "add_self_loops", False):
        raise ValueError("A layer that joins two node types needs add_self_loops=False.")
    return _Stock(layer, bipartite, takes_edges)


def warn_if_batch_dependent(network: nn.Module) -> None:
    """Warn of layers that make a graph's output depend on the call, which skews PPO's ratio."""
    for module in network.modules():
        dropout = getattr(module, "p" if "Dropout" in type(module).__name__ else "dropout", 0)
        if "BatchNorm" in type(module).__name__:
            cause = "normalises over the batch"
        elif isinstance(module, pyg.LayerNorm) and module.mode == "graph":
            cause = "normalises over the whole batch unless it is given `batch`"
        elif getattr(module, "cached", False) is True:
            cause = "caches the first graph"
        elif isinstance(dropout, float) and dropout > 0:
            cause = "uses dropout"
        else:
            continue
        warnings.warn(
            f"{type(module).__name__} {cause}, so a graph's output will differ between "
            "collection and training.",
            stacklevel=2,
        )
        return
