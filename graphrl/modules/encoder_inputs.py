"""Call an encoder with a PyG batch, or with the fields that its ``forward`` names."""

from __future__ import annotations

import copy
import inspect
import warnings
from typing import Any

import torch
from torch import Tensor, nn
from torch_geometric.nn import Sequential
from torch_geometric.nn.models.basic_gnn import BasicGNN

from graphrl.batching.collate import Graphs
from graphrl.modules.gnn.encoder import GraphEncoder
from graphrl.specs.fields import GraphSchema


def argument_names(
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


def call_encoder(
    encoder: nn.Module, names: list[str] | None, graphs: Graphs, dtype: torch.dtype
) -> Any:
    """Other modules read the same ``graphs``, so an encoder that may change them gets a copy."""
    if type(encoder) is GraphEncoder and not encoder._forward_pre_hooks:
        return encoder(graphs.data)

    def own(value: Tensor) -> Tensor:
        # An encoder of the whole batch may want a float64 field in its full precision.
        kept = names is None and value.dtype == torch.float64 and dtype == torch.float32
        return (
            value.to(dtype, copy=True) if value.is_floating_point() and not kept else value.clone()
        )

    data = copy.copy(graphs.data).apply(own)
    if names is None:
        return encoder(data)
    return encoder(**{name: _argument(data, name, graphs.schema) for name in names})


def _argument(data: Any, parameter: str, schema: GraphSchema) -> Any:
    name = _field_name(parameter, schema)
    if name == "batch_size":
        return data.num_graphs
    is_context = any(field.key[-1] == name for field in schema.context)
    return data.collect(name) if schema.heterogeneous and not is_context else data[name]
