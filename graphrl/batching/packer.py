"""Packs graphs by their spec: node and edge fields become ``Ragged``, and context stays dense."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import numpy as np
import torch
from tensordict import TensorDict, TensorDictBase
from torch import Tensor

from graphrl.batching.dense import named_like, pack_distinct, stack_densely
from graphrl.batching.graphs import Graphs
from graphrl.ragged.stacks import FlatStack
from graphrl.ragged.store import Store
from graphrl.ragged.tensor import Ragged, chunks, store_and_index, wrap
from graphrl.specs.columns import graphs_under, read_column, read_columns, read_steps
from graphrl.specs.fields import GraphSchema, Key, Owner
from graphrl.specs.validation import check_each


class Packer:
    """Packs recorded steps, or an env's graphs one step at a time.

    For an env, a field that did not change shares its store with the step before.
    """

    def __init__(self, schema: GraphSchema, key: Key = ("graph",)) -> None:
        self.schema, self.key = schema, key
        self._last: dict[Key, Store] = {}

    def pack_steps(self, steps: TensorDictBase) -> TensorDictBase:
        """A checked, dense copy, in which equal elements are stored once."""
        stack = read_steps(steps, self.schema, self.key)
        given = {}
        for path, graphs in self._graphs(stack).items():
            for key, column in self._distinct_columns(graphs).items():
                given[*path, *key] = column
        return named_like(stack_densely(stack, given), steps)

    def as_packed(self, steps: TensorDictBase) -> TensorDictBase:
        """``steps`` themselves if they are packed as the spec says, or else a packed copy."""
        stack = read_steps(steps, self.schema, self.key)
        for graphs in self._graphs(stack).values():
            if graphs.position is not None or not graphs.is_packed(self.schema.fields[0].key):
                return self.pack_steps(steps)
            for key, column in read_columns(self.schema, graphs).items():
                if column is not graphs.tds[0].get(key):
                    return self.pack_steps(steps)
        return steps

    def _graphs(self, stack: FlatStack) -> dict[Key, FlatStack]:
        paths = [self.key]
        if stack.tds[0].get(("next", *self.key), None) is not None:
            paths.append(("next", *self.key))
        return {path: graphs_under(stack, self.schema, path) for path in paths}

    def _distinct_columns(self, graphs: FlatStack) -> dict[Key, Tensor]:
        schema, columns = self.schema, {}
        try:
            for field in schema.fields:
                if field.role == "context":
                    columns[field.key] = read_column(graphs, field).clone()
                else:
                    columns[field.key] = pack_distinct(graphs, field.key, field.dim)
            flat = TensorDict(columns, graphs.batch_size).reshape(graphs.batch_size.numel())
            ragged = [leaf for leaf in flat.values(True, True) if isinstance(leaf, Ragged)]
            unchecked = not graphs.is_packed(schema.fields[0].key)
            for chunk in chunks(ragged):  # collating checks, and all at once could be huge
                Graphs.from_stack(FlatStack.of(flat[chunk]), schema, values=unchecked)
        except Exception:
            # This names the field, and the graph by its place among all.
            check_each(schema, read_columns(schema, graphs), graphs.batch_size)
            raise
        return columns

    def pack_output(self, output: TensorDictBase, others: Mapping[Key, int]) -> TensorDictBase:
        """Check and pack what an env emitted. ``others`` has the ragged axis of further entries."""
        stack = read_steps(output, self.schema, self.key)
        columns = read_columns(self.schema, graphs_under(stack, self.schema, self.key))
        check_each(self.schema, columns, stack.batch_size)
        given: dict[Key, Tensor] = {key: stack.read(key, dim) for key, dim in others.items()}
        for key, column in columns.items():
            if isinstance(column, Ragged):
                store, index = store_and_index(column)
                column = wrap(self._shared(key, store), index.clone())
            given[*self.key, *key] = column
        return stack_densely(stack, given)

    def pack_arrays(self, graphs: Sequence[Mapping[Key, np.ndarray]]) -> dict[Key, Tensor]:
        """The fields of checked graphs, one from each env."""
        rows, offsets = {}, {}
        for field in self.schema.fields:
            arrays = [graph[field.key] for graph in graphs]
            if field.role == "context":
                rows[field.key] = torch.from_numpy(np.array(arrays))
                continue
            rows[field.key] = torch.from_numpy(np.concatenate(arrays, field.dim))
            if field.owner not in offsets:
                lengths = [0, *(array.shape[field.dim] for array in arrays)]
                offsets[field.owner] = torch.from_numpy(np.cumsum(lengths))
        return self.pack_rows(rows, offsets)

    def pack_rows(
        self, rows: Mapping[Key, Tensor], offsets: Mapping[Owner, Tensor]
    ) -> dict[Key, Tensor]:
        """The same from all envs' rows end to end, split at ``offsets``. It keeps the tensors."""
        fields = dict(rows)
        for field in self.schema.fields:
            if field.role != "context":
                store = Store(rows[field.key], offsets[field.owner], field.dim)
                fields[field.key] = wrap(self._shared(field.key, store))
        return fields

    def _shared(self, key: Key, store: Store) -> Store:
        last = self._last.get(key)
        if last is not None and last.offsets.equal(store.offsets):
            if last.values.equal(store.values):
                return last
        self._last[key] = store
        return store
