"""Packs graphs by their spec: node and edge fields become ``Ragged``, and context stays dense."""

from __future__ import annotations

from tensordict import TensorDict, TensorDictBase
from torch import Tensor

from graphrl.batching.dense import named_like, pack_distinct, stack_densely
from graphrl.batching.graphs import Graphs
from graphrl.ragged.stacks import FlatStack
from graphrl.ragged.tensor import Ragged, chunks
from graphrl.specs.columns import graphs_under, read_column, read_columns, read_steps
from graphrl.specs.fields import GraphSchema, Key
from graphrl.specs.validation import check_each


class Packer:
    """Packs recorded steps whose graphs are under ``key``."""

    def __init__(self, schema: GraphSchema, key: Key = ("graph",)) -> None:
        self.schema, self.key = schema, key

    def pack_steps(self, steps: TensorDictBase) -> TensorDictBase:
        """A checked, dense copy, in which equal elements are stored once."""
        stack = read_steps(steps, self.schema, self.key)
        packed = {}
        for path, graphs in self._graphs(stack).items():
            for key, column in self._distinct_columns(graphs).items():
                packed[*path, *key] = column
        return named_like(stack_densely(stack, packed), steps)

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
