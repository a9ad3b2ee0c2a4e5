"""Packing for envs that we did not write."""

from __future__ import annotations

import networkx as nx
import torch
from tensordict import NestedKey, NonTensorData, TensorDictBase
from torch import Tensor
from torch_geometric.data import Data, HeteroData
from torchrl.data import Composite, NonTensor, TensorSpec, Unbounded
from torchrl.envs import Transform

from graphrl.batching.graphs import reuse_store
from graphrl.batching.packer import Packer, stack_densely, unpack
from graphrl.batching.pyg import pyg_storage
from graphrl.ragged.tensor import Ragged, store_and_index, wrap
from graphrl.specs.convert import graphs_under, read_columns, read_steps
from graphrl.specs.fields import Key, as_key, leaves
from graphrl.specs.graph import BaseGraphSpec, packed_spec, schema_of, unbatched
from graphrl.specs.leaves import RowsSpec
from graphrl.specs.validation import check_each


class PackGraphs(Transform):
    """Makes any TorchRL env emit packed graphs, and checks each against ``spec``.

    Other observations whose spec has a ``-1`` axis, such as variable-length agent vectors, are
    packed too. Transforms that change features must come before this one. With ``SerialEnv``
    or ``ParallelEnv``, put it on each inner env.

    Args:
        spec: the graph's spec. The env's own spec under ``key`` may be a plain ``Composite``, or
            ``NonTensor`` for a PyG ``Data``, a ``HeteroData`` or a NetworkX graph.
        key: where the graph is.

    Examples:
        >>> from tensordict import TensorDict, lazy_stack
        >>> spec = gr.GraphSpec(nodes={"x": 4})
        >>> steps = lazy_stack([TensorDict(graph=spec.rand()) for _ in range(3)])
        >>> gr.PackGraphs(spec)(steps)["graph", "x"].lengths().shape
        torch.Size([3])

        On an env, it is ``env.append_transform(gr.PackGraphs(spec))``.
    """

    def __init__(self, spec: BaseGraphSpec, key: NestedKey = "graph") -> None:
        super().__init__()
        self._schema = schema_of(spec)
        self._spec = unbatched(spec, spec.ndim).clone()
        self._key = as_key(key)
        # The ragged axis of each other entry of varying size; None until the specs are known.
        self._others: dict[Key, int] | None = None
        self._object: object = None  # the latest graph, if the env gave it as a Python object
        self._previous: dict[Key, Tensor] = {}

    def transform_observation_spec(self, observation_spec: Composite) -> Composite:
        graph_spec = observation_spec.get(self._key, None)
        if not isinstance(graph_spec, Composite | NonTensor):
            raise ValueError(f"PackGraphs found no graph under {self._key} in observation_spec.")
        if isinstance(graph_spec, Composite):
            for key, _ in leaves(graph_spec):
                if key not in self._schema.keys:
                    raise ValueError(f"The env's graph has the field {key}, which the spec lacks.")
        batch = observation_spec.shape
        if not isinstance(graph_spec, BaseGraphSpec):  # else keep what earlier transforms did to it
            graph_spec = (self._spec.expand(batch) if batch else self._spec).to(
                observation_spec.device
            )
        self._schema = schema_of(graph_spec)
        self._others = {}
        return self._pack_spec((), observation_spec, batch, packed_spec(graph_spec))

    def _pack_spec(
        self, key: Key, spec: TensorSpec, batch: torch.Size, graph: BaseGraphSpec
    ) -> TensorSpec:
        if key == self._key:
            return graph
        if isinstance(spec, Composite):
            shape = batch if -1 in spec.shape else spec.shape
            items = {n: self._pack_spec((*key, n), s, batch, graph) for n, s in spec.items()}
            return Composite(items, shape=shape, device=spec.device)
        tail = list(spec.shape[len(batch) :])
        if -1 not in tail or isinstance(spec, NonTensor):
            return spec
        if tail.count(-1) > 1:
            raise ValueError(f"PackGraphs cannot pack {key}, which varies along several axes.")
        assert self._others is not None
        dim = self._others[key] = tail.index(-1)
        row = Unbounded(tail[:dim] + tail[dim + 1 :], dtype=spec.dtype, device=spec.device)
        return RowsSpec(row, dim, packed=True).expand(spec.shape).to(spec.device)

    def _call(self, next_tensordict: TensorDictBase) -> TensorDictBase:
        """A field that did not change shares its store with the step before."""
        if self._others is None:
            self.transform_observation_spec(self.parent.full_observation_spec.clone())
        graph = next_tensordict.get(self._key, None)
        self._object = graph.data if isinstance(graph, NonTensorData) else None
        stack, others = read_steps(next_tensordict, self._schema, self._key), self._others or {}
        columns = read_columns(self._schema, graphs_under(stack, self._schema, self._key))
        check_each(self._schema, columns, stack.batch_size)
        packed: dict[Key, Tensor] = {key: stack.read(key, dim) for key, dim in others.items()}
        for key, column in columns.items():
            if isinstance(column, Ragged):
                store, index = store_and_index(column)
                column = wrap(reuse_store(store, self._previous.get(key)), index.clone())
                self._previous[key] = column
            packed[*self._key, *key] = column
        return stack_densely(stack, packed)

    def _inv_call(self, tensordict: TensorDictBase) -> TensorDictBase:
        """An env may read its state from the step, so give it back the form that it emitted."""
        if tensordict.ndim or tensordict.get(self._key, None) is None:
            return tensordict
        graph = unpack(tensordict.get(self._key))
        for key in self._others or ():
            if isinstance(leaf := tensordict.get(key, None), Ragged):
                tensordict.set(key, leaf.concat())
        if self._object is None:
            return tensordict.set(self._key, graph)
        if isinstance(self._object, nx.Graph):  # whose labels and other attributes were not packed
            return tensordict.exclude(self._key).set_non_tensor(self._key, self._object)
        data = HeteroData() if self._schema.heterogeneous else Data()
        for field in self._schema.fields:
            pyg_storage(data, field.owner)[field.key[-1]] = graph[field.key]
        emitted = data.to_dict() if type(self._object) is dict else data
        return tensordict.exclude(self._key).set_non_tensor(self._key, emitted)

    def _reset(
        self, tensordict: TensorDictBase, tensordict_reset: TensorDictBase
    ) -> TensorDictBase:
        return self._call(tensordict_reset)

    def forward(self, tensordict: TensorDictBase) -> TensorDictBase:
        """Pack steps outside an env, as on their way into a replay buffer."""
        return Packer(schema_of(self._spec), self._key).pack_steps(tensordict)
