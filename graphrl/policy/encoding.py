"""Run any encoder: call it as its ``forward`` expects, and check what it returns."""

from __future__ import annotations

import inspect
import warnings
from typing import NamedTuple

import torch
from tensordict import TensorDict
from torch import Tensor, nn
from torch_geometric.nn import Sequential
from torch_geometric.nn.models.basic_gnn import BasicGNN

from graphrl.agents.schema import EnvSchema
from graphrl.batching.graphs import Graphs
from graphrl.policy.gnn.encoder import GraphEncoder
from graphrl.policy.modes import evaluating
from graphrl.policy.probing import are_close, has_hooks, refuse
from graphrl.specs.fields import EDGE, NODE, EdgeType, GraphSchema, Key, RowType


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

    ``read_later`` has the fields that reach the output without the encoder. An encoder that mixes
    the graphs of a batch gets them one at a time.
    """

    _mixes_graphs = False

    def __init__(self, encoder: nn.Module, env_schema: EnvSchema, read_later: set[Key]) -> None:
        self._arguments = _arguments(encoder, env_schema.graph, read_later)
        with torch.random.fork_rng(devices=[]):
            sample = TensorDict({env_schema.key: env_schema.spec.rand([4])}, [4])
        graphs, name = env_schema.read_graphs(sample), type(encoder).__name__
        batched = self._try_out(encoder, graphs)
        self.widths = {owner: embedding.shape[1] for owner, embedding in batched.items()}
        if type(encoder) is GraphEncoder:  # it has tried its layers
            return
        if not _agree(batched, self._try_out(encoder, graphs)):
            refuse(
                f"{name} gives another output each time, even in eval mode, so it would differ "
                "between collecting and learning. Give any dropout training=self.training, and "
                "let the env draw random features, as a field."
            )
        elif not _agree(batched, _joined([self._try_out(encoder, g) for g in graphs.split()])):
            self._mixes_graphs = True
            warnings.warn(
                f"{name} mixes the graphs of a batch, so it gets them one at a time, which is "
                "slow. Pass `batch` to its normalisation and pooling.",
                stacklevel=4,
            )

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
        if self._mixes_graphs and graphs.count > 1:
            return _joined([self.run(encoder, graph, dtype) for graph in graphs.split()])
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


def _joined(by_graph: list[Encoded]) -> Encoded:
    return {name: torch.cat([encoded[name] for encoded in by_graph]) for name in by_graph[0]}


def _agree(first: Encoded, second: Encoded) -> bool:
    return all(are_close(rows, second[name]) for name, rows in first.items())


def _arguments(encoder: nn.Module, schema: GraphSchema, read_later: set[Key]) -> dict[str, str]:
    """The field for each parameter of a model such as PyG's ``GCN``; none if it takes the batch.

    A model is refused if it does not take a field, unless that is ``read_later``.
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
    # PyG's models accept both edge fields, and drop those that their layers have no place for.
    if isinstance(encoder, BasicGNN):
        if not (encoder.supports_edge_attr and getattr(encoder.convs[0], "edge_dim", True)):
            filled.pop("edge_attr", None)
        if not encoder.supports_edge_weight:
            filled.pop("edge_weight", None)
    features = [f for f in schema.fields if f.role != "edge_index" and f.key not in read_later]
    if unseen := [field.name for field in features if field.key[-1] not in filled.values()]:
        refuse(
            f"{kind} does not take the fields {unseen}, so the policy would not see them. Use a "
            "model that does, such as GAT(..., edge_dim=...) for edge_attr or GCN for edge_weight, "
            "or the default encoder. To choose the fields yourself, write forward(self, data)."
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
