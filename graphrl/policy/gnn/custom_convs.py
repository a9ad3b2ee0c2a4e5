"""A layer of the user's choice: built, tried on small graphs, and called as it expects."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor, nn

from graphrl.policy.gnn.adjacency import Adjacency
from graphrl.policy.probing import evaluating, is_batch_norm

ConvFactory = Callable[..., nn.Module]

_OWN_ENCODER = "A layer that needs other inputs belongs in an encoder of your own."


class CustomConv(nn.Module):
    """The layer that ``factory`` makes. If its output has another width, that is projected."""

    sends_edges = False

    def __init__(self, factory: ConvFactory, width: int, edge_width: int, bipartite: bool) -> None:
        super().__init__()
        self.bipartite = bipartite
        self.takes_edges = bool(edge_width) and "edge_dim" in inspect.signature(factory).parameters
        self.conv = _build(factory, width, edge_width if self.takes_edges else 0)
        if bipartite and getattr(self.conv, "add_self_loops", False):
            raise ValueError("A layer that joins two node types needs add_self_loops=False.")
        inputs = list(inspect.signature(self.conv.forward).parameters)
        self.takes_batch = "batch" in inputs
        self._edges_by_name = "edge_attr" in inputs or inputs[2:3] == ["batch"]
        self.narrow: nn.Module = nn.Identity()
        found = self._try_out(width, edge_width)
        if found != width:
            self.narrow = nn.Linear(found, width)

    def forward(
        self,
        source: Tensor,
        target: Tensor,
        adjacency: Adjacency,
        edges: Tensor | None,
        batch: Tensor | None = None,
    ) -> Tensor:
        if not torch.compiler.is_exporting() and not len(target):  # many layers fail on this
            return target
        inputs: list[object] = [
            (source, target) if self.bipartite else source,
            adjacency.edge_index,
        ]
        named: dict[str, Tensor | None] = {}
        if self.takes_edges and self._edges_by_name:
            named["edge_attr"] = edges
        elif self.takes_edges:
            inputs.append(edges)
        if self.takes_batch and torch.compiler.is_exporting():  # which is for one graph
            named["batch"] = batch
        elif self.takes_batch and batch is not None:
            # Attention over a graph without nodes would give NaN, so those get no number.
            named["batch"] = batch.unique_consecutive(return_inverse=True)[1]
        return self.narrow(self.conv(*inputs, **named))

    def _try_out(self, width: int, edge_width: int) -> int:
        """Check that a graph's output is the same alone and in a batch, and return its width."""
        name = type(self.conv).__name__
        try:
            with evaluating(self):
                alone, batched = (self._run(count, width, edge_width) for count in (1, 2))
                same = torch.allclose(alone, batched[: len(alone)], rtol=1e-3, atol=1e-3)
                _, found = alone.shape
        except Exception as error:
            x = "(source, target)" if self.bipartite else "x"
            raise ValueError(
                f"conv: {name} failed when called with ({x}, edge_index"
                f"{', edge_attr' if self.takes_edges else ''}): {error!r}. A factory gets the "
                "width of the edge features, if there are any and it has an edge_dim parameter. "
                + _OWN_ENCODER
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
        generator = torch.Generator().manual_seed(0)

        def draw(rows: int, columns: int) -> Tensor:
            both = torch.rand(2, rows, columns, generator=generator)
            both[1] += 2
            return both[:count].flatten(0, 1).to(weight.device, weight.dtype)

        edge_index = torch.tensor([[0, 1, 2, 2, 3, 4, 5, 6, 7, 7], [1, 2, 0, 3, 1, 5, 5, 5, 5, 4]])
        edge_index = edge_index[:, : 5 * count].to(weight.device)
        batch = torch.arange(count, device=weight.device).repeat_interleave(4)
        source, target, edges = draw(4, width), draw(4, width), draw(5, edge_width)
        return self(source, target, Adjacency(edge_index, 4 * count, 4 * count), edges, batch)


def _build(factory: ConvFactory, width: int, edge_width: int) -> nn.Module:
    options = {"edge_dim": edge_width} if edge_width else {}
    kind, chosen = (
        (factory.func, factory.keywords) if isinstance(factory, partial) else (factory, {})
    )
    if not (inspect.isclass(kind) and kind.__init__.__module__.startswith("torch_geometric")):
        return factory(width, width, **options)
    # PyG's classes take widths and counts in the same places, and would accept one for the other.
    parameters = inspect.signature(factory).parameters
    first_two, others = list(parameters)[:2], list(parameters.values())[2:]
    if first_two not in (["in_channels", "out_channels"], ["in_channels", "hidden_channels"]):
        cause = "does not start with the arguments (in_channels, out_channels)"
    elif missing := [p.name for p in others if _is_required(p) and p.name not in options]:
        cause = f"also needs {', '.join(missing)}"
    else:
        layer = factory(width, width, **options)
        if "norm" in chosen or not any(map(is_batch_norm, layer.modules())):
            return layer
        cause = "normalises over the batch by default"
    raise ValueError(
        f"conv: {kind.__name__} {cause}. Write a factory, such as "
        f"conv={_example_factory(kind, bool(edge_width))}. {_OWN_ENCODER}"
    )


def _is_required(parameter: inspect.Parameter) -> bool:
    variadic = parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD)
    return parameter.default is parameter.empty and not variadic


def _example_factory(kind: type, with_edges: bool) -> str:
    known = {
        "in_channels": "inputs",
        "channels": "inputs",
        "out_channels": "outputs",
        "nn": "torch.nn.Linear(inputs, outputs)",
    }
    if kind.__name__ in ("EdgeConv", "DynamicEdgeConv"):  # their network sees both ends
        known["nn"] = "torch.nn.Linear(2 * inputs, outputs)"
    arguments = []
    for name, parameter in inspect.signature(kind).parameters.items():
        if name == "edge_dim" and with_edges:
            arguments.append("edge_dim=edge_dim")
        elif name == "norm" and "batch" in str(parameter.default):
            arguments.append("norm=None")
        elif _is_required(parameter):
            arguments.append(f"{name}={known.get(name, '...')}")
    inputs = "inputs, outputs, edge_dim" if with_edges else "inputs, outputs"
    return f"lambda {inputs}: {kind.__name__}({', '.join(arguments)})"
