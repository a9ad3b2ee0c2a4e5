"""Run any encoder: call it as its ``forward`` expects, and check what it returns."""

from __future__ import annotations

import inspect
import warnings
from functools import partial
from typing import NamedTuple

import torch
from tensordict import TensorDict
from torch import Tensor, nn
from torch_geometric.nn import Sequential
from torch_geometric.nn.models.basic_gnn import BasicGNN

from graphrl.agents.schema import EnvSchema
from graphrl.batching.graphs import Graphs
from graphrl.policy.gnn.encoder import GraphEncoder
from graphrl.policy.probing import evaluating, has_hooks, warn_if_batch_dependent
from graphrl.specs.fields import EDGE, NODE, EdgeType, GraphSchema, RowType


class Embeddings(NamedTuple):
    """What an encoder returns if it has more than node embeddings.

    For a heterogeneous graph, ``nodes`` and ``edges`` are dicts by type.

    Attributes:
        nodes: ``[nodes, width]``.
        edges: ``[edges, width]``, in the order of ``edge_index``. An action on edges reads them,
            and their mean is part of the graph's summary.
        graph: ``[graphs, width]``. Every agent reads it.

    Examples:
        >>> import torch
        >>> from graphrl.tasks import Swarm
        >>> class WithEdges(torch.nn.Module):
        ...     def __init__(self):
        ...         super().__init__()
        ...         self.of_nodes, self.of_edges = torch.nn.Linear(4, 16), torch.nn.Linear(5, 16)
        ...     def forward(self, data):
        ...         return gr.Embeddings(self.of_nodes(data.x), edges=self.of_edges(data.edge_attr))
        >>> actor = gr.GraphActor(Swarm(), encoder=WithEdges())
    """

    nodes: Tensor | dict[str, Tensor]
    edges: Tensor | dict[EdgeType, Tensor] | None = None
    graph: Tensor | None = None


Encoded = dict[RowType | None, Tensor]
"""Embeddings by node type and edge type, and those of the graphs under None."""


class EncoderCall:
    """How to run one encoder, and how wide its embeddings are.

    ``read_later`` names the fields that reach the output without the encoder.
    """

    def __init__(self, encoder: nn.Module, env_schema: EnvSchema, read_later: set[str]) -> None:
        warn_if_batch_dependent(encoder)
        self._arguments = _arguments(encoder, env_schema.graph, read_later)
        with torch.random.fork_rng(devices=[]):
            sample = TensorDict({env_schema.key: env_schema.spec.rand([2])}, [2])
        encoded = self._try_out(encoder, env_schema.read_graphs(sample))
        self.widths = {name: embedding.shape[1] for name, embedding in encoded.items()}
        if not isinstance(encoder, GraphEncoder):  # that one has tried its layers
            _warn_if_graphs_mix(self._try_out(encoder, env_schema.read_graphs(sample[:1])), encoded)

    def _try_out(self, encoder: nn.Module, graphs: Graphs) -> Encoded:
        weight = next(encoder.parameters(), torch.empty(0))
        try:
            with evaluating(encoder):
                return self.run(encoder, graphs.to(weight.device), weight.dtype)
        except Exception as error:
            shapes = {".".join(key): list(value.shape) for key, value in graphs.values.items()}
            inputs = ", ".join(self._arguments) or "the PyG batch"
            error.add_note(f"The encoder was called with {inputs}. The shapes were {shapes}.")
            raise

    def run(self, encoder: nn.Module, graphs: Graphs, dtype: torch.dtype) -> Encoded:
        if type(encoder) is GraphEncoder and not has_hooks(encoder):
            return dict(encoder.encode(graphs).items())
        out = _call(encoder, self._arguments, graphs, dtype)
        nodes, edges, graph = out if isinstance(out, Embeddings) else (out, None, None)
        by_type = nodes if isinstance(nodes, dict) else {NODE: nodes}
        found: dict[RowType | None, object] = {n: by_type.get(n) for n in graphs.schema.nodes}
        if edges is not None:
            found.update(edges.items() if isinstance(edges, dict) else [(EDGE, edges)])
        if graph is not None:
            found[None] = graph
        return {name: _checked_rows(graphs, name, rows) for name, rows in found.items()}


def _checked_rows(graphs: Graphs, name: RowType | None, found: object) -> Tensor:
    if name is not None and name not in graphs.segments:
        raise ValueError(
            f"The encoder gave embeddings for {name!r}, which is no type of the graph."
        )
    rows = graphs.count if name is None else graphs.segments[name].total
    if not isinstance(found, Tensor) or found.ndim != 2 or found.shape[0] != rows:
        raise ValueError(
            "An encoder must return [nodes, width] embeddings, in a dict by node type for a "
            f"heterogeneous graph, or gr.Embeddings. For {rows} {name or 'graph'!r} rows it gave "
            f"{list(found.shape) if isinstance(found, Tensor) else type(found).__name__}."
        )
    return found


def _warn_if_graphs_mix(alone: Encoded, batched: Encoded) -> None:
    agree = partial(torch.allclose, rtol=0.02, atol=0.02, equal_nan=True)
    if not all(agree(rows, batched[name][: len(rows)]) for name, rows in alone.items()):
        warnings.warn(
            "The encoder's output for a graph depends on the other graphs of its batch, so it will "
            "differ between collection and training. Pass `batch` to its normalisation and "
            "pooling.",
            stacklevel=5,
        )


def _arguments(encoder: nn.Module, schema: GraphSchema, read_later: set[str]) -> dict[str, str]:
    """The field for each parameter of a model such as PyG's ``GCN``; none if it takes the batch.

    It warns of fields that the model does not take, unless they are ``read_later``.
    """
    if isinstance(encoder, Sequential):
        named = required = list(encoder.signature.param_dict)
    else:
        parameters = inspect.signature(encoder.forward).parameters
        named = [
            n for n, p in parameters.items() if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)
        ]
        required = [name for name in named if parameters[name].default is inspect.Parameter.empty]
    fields, kind = {field.key[-1] for field in schema.fields}, type(encoder).__name__
    offered, suffix = [*sorted(fields), "batch", "batch_size"], "_dict" * schema.heterogeneous
    filled = {name: field for name in named if (field := name.removesuffix(suffix)) in offered}
    # A lone parameter gets the batch, even if it is called x.
    if len(required) < 2 and len(filled.keys() & named[:2]) < 2:
        return {}
    if lacking := [name for name in required if name not in filled]:
        raise ValueError(
            f"{kind}.forward needs {lacking[0]!r}. An encoder takes the PyG batch as its one "
            f"argument, or names its arguments after these: {offered}."
        )
    # PyG's models accept edge_attr, and drop it unless their layers have a place for it.
    if isinstance(encoder, BasicGNN):
        if not (encoder.supports_edge_attr and getattr(encoder.convs[0], "edge_dim", True)):
            filled.pop("edge_attr", None)
    if unseen := sorted(fields - read_later - set(filled.values())):
        warnings.warn(
            f"{kind}.forward does not take the fields {unseen}, so the policy will not see them.",
            stacklevel=2,
        )
    return filled


def _call(
    model: nn.Module, arguments: dict[str, str], graphs: Graphs, dtype: torch.dtype
) -> object:
    """Other modules read the same ``graphs``, so an encoder that may change them gets a copy."""

    def copied(value: Tensor) -> Tensor:
        # An encoder of the whole batch may want a float64 field in its full precision.
        kept = not arguments and value.dtype == torch.float64 and dtype == torch.float32
        return value.to(dtype if value.is_floating_point() and not kept else value.dtype, copy=True)

    def read(name: str) -> object:
        if name == "batch_size":
            return data.num_graphs
        is_context = any(field.key[-1] == name for field in graphs.schema.context)
        return data.collect(name) if graphs.schema.heterogeneous and not is_context else data[name]

    data = graphs.to_pyg().apply(copied)
    if not arguments:
        return model(data)
    return model(**{parameter: read(name) for parameter, name in arguments.items()})
