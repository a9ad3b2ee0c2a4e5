"""Run any encoder: call it as its ``forward`` expects, and check what it returns."""

from __future__ import annotations

import inspect
import warnings
from typing import Any, NamedTuple

import torch
from tensordict import TensorDict
from torch import Tensor, nn
from torch_geometric.data import Batch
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
        self._names = _argument_names(encoder, env_schema.graph, read_later)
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
            inputs = "the PyG batch" if self._names is None else ", ".join(self._names)
            error.add_note(f"The encoder was called with {inputs}. The shapes were {shapes}.")
            raise

    def run(self, encoder: nn.Module, graphs: Graphs, dtype: torch.dtype) -> Encoded:
        if type(encoder) is GraphEncoder and not has_hooks(encoder):
            return dict(encoder.encode(graphs).items())
        out = _call(encoder, self._names, graphs, dtype)
        nodes, edges, graph = out if isinstance(out, Embeddings) else (out, None, None)
        by_type = nodes if isinstance(nodes, dict) else {NODE: nodes}
        encoded: dict[RowType | None, Any] = {
            name: by_type.get(name) for name in graphs.schema.nodes
        }
        if edges is not None:
            encoded.update(edges.items() if isinstance(edges, dict) else [(EDGE, edges)])
        if graph is not None:
            encoded[None] = graph
        for name, found in encoded.items():
            _require_rows(graphs, name, found)
        return encoded


def _require_rows(graphs: Graphs, name: RowType | None, found: object) -> None:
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


def _warn_if_graphs_mix(alone: Encoded, batched: Encoded) -> None:
    for name, rows in alone.items():
        if not torch.allclose(
            rows, batched[name][: len(rows)], rtol=0.02, atol=0.02, equal_nan=True
        ):
            warnings.warn(
                "The encoder's output for a graph depends on the other graphs of its batch, so "
                "it will differ between collection and training. Pass `batch` to its "
                "normalisation and pooling.",
                stacklevel=5,
            )
            return


def _argument_names(
    encoder: nn.Module, schema: GraphSchema, read_later: set[str]
) -> list[str] | None:
    """The parameters to fill for a model such as PyG's ``GCN``; None if it takes the batch.

    It warns of fields that the model does not take, unless they are ``read_later``.
    """
    named, required = _parameters(encoder)
    fields = {field.key[-1] for field in schema.fields}
    offered = [*sorted(fields), "batch", "batch_size"]
    # A lone parameter gets the batch, even if it is called x.
    by_name = len(named) > 1 and all(_field_name(name, schema) in offered for name in named[:2])
    if len(required) < 2 and not by_name:
        return None
    kind = type(encoder).__name__
    for name in required:
        if _field_name(name, schema) not in offered:
            raise ValueError(
                f"{kind}.forward needs {name!r}. An encoder takes the PyG batch as its one "
                f"argument, or names its arguments after these: {offered}."
            )
    names = [name for name in named if _field_name(name, schema) in offered]
    # PyG's models accept edge_attr, and drop it unless their layers have a place for it.
    if isinstance(encoder, BasicGNN) and not _reads_edge_attr(encoder):
        names = [name for name in names if name != "edge_attr"]
    if unseen := fields - read_later - {_field_name(name, schema) for name in names}:
        warnings.warn(
            f"{kind}.forward does not take the fields {sorted(unseen)}, so the policy will not "
            "see them.",
            stacklevel=2,
        )
    return names


def _parameters(encoder: nn.Module) -> tuple[list[str], list[str]]:
    """The names of all, and of those without a default."""
    if isinstance(encoder, Sequential):
        return list(encoder.signature.param_dict), list(encoder.signature.param_dict)
    parameters = inspect.signature(encoder.forward).parameters.values()
    named = [p for p in parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
    return [p.name for p in named], [p.name for p in named if p.default is p.empty]


def _reads_edge_attr(model: BasicGNN) -> bool:
    return bool(model.supports_edge_attr and getattr(model.convs[0], "edge_dim", True))


def _field_name(parameter: str, schema: GraphSchema) -> str:
    return parameter.removesuffix("_dict") if schema.heterogeneous else parameter


def _call(
    encoder: nn.Module, names: list[str] | None, graphs: Graphs, dtype: torch.dtype
) -> object:
    """Other modules read the same ``graphs``, so an encoder that may change them gets a copy."""

    def copied(value: Tensor) -> Tensor:
        # An encoder of the whole batch may want a float64 field in its full precision.
        kept = names is None and value.dtype == torch.float64 and dtype == torch.float32
        return (
            value.to(dtype, copy=True) if value.is_floating_point() and not kept else value.clone()
        )

    data = graphs.to_pyg().apply(copied)
    if names is None:
        return encoder(data)
    return encoder(**{name: _argument(data, name, graphs.schema) for name in names})


def _argument(data: Batch, parameter: str, schema: GraphSchema) -> object:
    name = _field_name(parameter, schema)
    if name == "batch_size":
        return data.num_graphs
    is_context = any(field.key[-1] == name for field in schema.context)
    return data.collect(name) if schema.heterogeneous and not is_context else data[name]
