"""Read the graphs in a stack of steps as one column per field."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from tensordict import TensorDict, TensorDictBase, lazy_stack
from tensordict.utils import is_non_tensor
from torch import Tensor

from graphrl.errors import MissingFieldError
from graphrl.ragged.stacks import FlatStack
from graphrl.ragged.tensor import Ragged, store_and_index
from graphrl.specs.convert import refuse_batch, to_arrays
from graphrl.specs.fields import Field, GraphSchema, Key


def read_steps(steps: TensorDictBase, schema: GraphSchema, key: Key) -> FlatStack:
    """The steps, with TensorDicts where they hold graphs as objects, such as a PyG ``Data``."""
    if not isinstance(steps, TensorDictBase):
        raise TypeError(
            f"Expected a TensorDict, got {type(steps).__name__}. Join a list of steps with "
            "tensordict.lazy_stack."
        )
    stack = FlatStack.of(steps)
    if is_non_tensor(stack.first(key)):
        return FlatStack.of(_without_objects(steps, schema, key))
    return stack


def _without_objects(steps: TensorDictBase, schema: GraphSchema, key: Key) -> TensorDictBase:
    if steps.ndim:
        return lazy_stack([_without_objects(step, schema, key) for step in steps.unbind(0)])
    step = steps.copy()
    for path in (key, ("next", *key)):
        if is_non_tensor(step.get(path, None)):
            arrays = to_arrays(schema, step[path])
            graph = {f.key: torch.from_numpy(arrays[f.key]).to(f.row.dtype) for f in schema.fields}
            del step[path]
            step[path] = TensorDict(graph)
    return step


def graphs_under(steps: FlatStack, schema: GraphSchema, key: Key) -> FlatStack:
    """The graphs under ``key``. Each step must hold one, and not a PyG batch of several."""
    graphs = steps.child(key)
    for fields in schema.nodes.values():
        path = (*fields[0].key[:-1], "batch")
        if graphs.tds[0].get(path, None) is not None:
            batch = graphs.read(path).concat()
            if batch.any():
                refuse_batch(int(batch.max()) + 1)
    return graphs


def read_columns(schema: GraphSchema, graphs: FlatStack) -> dict[Key, Tensor]:
    """Each field, of the spec's shape and dtype: ``Ragged``, or dense for context."""
    return {field.key: read_column(graphs, field) for field in schema.fields}


def read_column(graphs: FlatStack, field: Field) -> Tensor:
    stack = graphs.child(field.key[:-1])
    try:
        values = stack.entries(field.key[-1])
    except ValueError:
        raise MissingFieldError(f"{field.label} is missing.") from None
    try:
        if field.role == "context":
            if Ragged in set(map(type, values)):
                raise ValueError(
                    f"{field.label} is context, so expected a plain tensor and not a Ragged. If "
                    "these steps were loaded into a GraphStorage, pass spec= to it. If it was "
                    "unpickled, move them to one with spec= by state_dict and load_state_dict."
                )
            column = stack.dense(values)
            field.check_form(tuple(column.shape[len(graphs.batch_size) :]), column.dtype)
        else:
            column = stack.ragged(values, field.dim)
            store = store_and_index(column)[0]
            field.check_form(tuple(store.values.shape), store.values.dtype)
            if store.dim != field.dim:
                raise ValueError(f"{field.label} must be ragged along axis {field.dim}.")
    except (ValueError, RuntimeError, IndexError):
        _explain_fault(field, values, stack.ndims)
        raise
    return column


def _explain_fault(field: Field, values: Sequence[object], ndims: Sequence[int]) -> None:
    """Raise a clearer error for the first entry of the wrong form, if there is one."""
    for value, ndim in zip(values, ndims, strict=True):
        if not isinstance(value, Tensor):
            raise ValueError(f"{field.label}: expected a tensor, got {type(value).__name__}.")
        if torch._C._functorch.is_batchedtensor(value):
            raise ValueError(
                "Graphs cannot be read under vmap. Pass deactivate_vmap=True to the value "
                "estimator or the SAC loss. Call the estimator before a PPO or A2C loss."
            )
        if not isinstance(value, Ragged):
            field.check_form(tuple(value.shape[ndim:]), value.dtype)
