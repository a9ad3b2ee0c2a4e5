"""From TorchRL rollouts to PyG batches."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

import torch
from tensordict import NestedKey, TensorDictBase
from tensordict.utils import is_non_tensor
from torch import Tensor
from torch_geometric.data import Batch
from torchrl.data import Composite

from graphrl.batching.graphs import Graphs
from graphrl.batching.packer import Packer, named_like, unpack
from graphrl.batching.padding import Limit, limits_by_type, pad_steps, unpad_steps
from graphrl.ragged.segments import Segments
from graphrl.ragged.stacks import FlatStack, graph_name
from graphrl.specs.convert import graphs_under, read_steps
from graphrl.specs.fields import Key, as_key
from graphrl.specs.graph import BaseGraphSpec, find_graph_spec, schema_of
from graphrl.specs.leaves import EMPTY, AgentId, NodeIndex, encode_id


class AgentMap(NamedTuple):
    """The agents of one group that act or were just truncated: an entry per agent and graph."""

    id: Tensor
    node: Tensor
    """The agent's row in the batch, among the nodes of its type."""
    graph: Tensor


@dataclass(frozen=True, eq=False)
class GraphBatch:
    """What a :class:`GraphBatcher` returns.

    Attributes:
        data: a ``torch_geometric.data.Batch``, with the graphs in row-major order.
        batch_size: the leading dims of the input.
        agents: for each agent group, the ``id``, ``node`` and ``graph`` of its agents, less
            those that wait.

    Examples:
        >>> from graphrl.tasks import Swarm
        >>> env = Swarm()
        >>> batch = gr.GraphBatcher(env.observation_spec)(env.rollout(3))
        >>> batch.data.num_graphs, batch.node_of(0).shape  # robot 0's row at each step
        (3, torch.Size([3]))
    """

    data: Batch
    batch_size: torch.Size
    agents: dict[str, AgentMap]

    def node_of(self, agent: AgentId | Tensor, group: str | None = None) -> Tensor:
        """The agent's row in ``data`` for each graph, ``[*batch_size]``; -1 where it is absent.

        Args:
            agent: the id that the env uses, or its number as stored under ``"id"``.
            group: may be left out when there is only one.
        """
        if group is None and len(self.agents) == 1:
            (group,) = self.agents
        if group not in self.agents:
            raise ValueError(f"group must be one of {list(self.agents)}, got {group!r}.")
        agents = self.agents[group]
        found = agents.id == (encode_id(agent) if isinstance(agent, str) else int(agent))
        rows = agents.node.new_full((self.batch_size.numel(),), -1)
        rows[agents.graph[found]] = agents.node[found]
        return rows.view(self.batch_size)


class GraphBatcher:
    """Turns steps into one PyG batch, and lazy stacks into dense TensorDicts.

    The input may be one step, a lazy stack of any depth, a dense stack, a mix of these, or
    packed data. A step's graph is a TensorDict, or a PyG ``Data`` or ``HeteroData``. Each entry
    beside the graph that holds ``id`` and ``node`` is an agent group.

    Args:
        spec: the graph's spec, or an env's ``observation_spec`` that holds it under ``key``.
        key: where the graph is in each step.
        node_types: in a heterogeneous graph, the node type of each agent group. Not needed if
            ``spec`` is the ``observation_spec`` of a ``GraphEnv``.

    Examples:
        >>> from tensordict import TensorDict, lazy_stack
        >>> from graphrl import GraphSpec
        >>> spec = GraphSpec(nodes={"x": 4})
        >>> rollout = lazy_stack([TensorDict(graph=spec.rand()) for _ in range(5)])
        >>> batcher = GraphBatcher(spec)
        >>> batcher(rollout).data.num_graphs
        5
        >>> batcher(batcher.pack(rollout)[[4, 0]]).data.num_graphs
        2
    """

    def __init__(
        self,
        spec: Composite,
        key: NestedKey = "graph",
        *,
        node_types: Mapping[str, str] | None = None,
    ) -> None:
        self._key = as_key(key)
        self._node_types: dict[str, str | None] = {}
        if isinstance(spec, Composite) and not isinstance(spec, BaseGraphSpec):
            for name, leaf in spec.items(True, True):
                if isinstance(leaf, NodeIndex) and name[1:] == ("node",):
                    self._node_types[name[0]] = leaf.node_type
            spec = find_graph_spec(spec, self._key)[1]
        self._node_types.update(node_types or {})
        self._schema = schema_of(spec)

    @torch.compiler.disable
    def __call__(self, steps: TensorDictBase) -> GraphBatch:
        stack = read_steps(steps, self._schema, self._key)
        graph_stack = graphs_under(stack, self._schema, self._key)
        # Packed values were checked on their way in.
        unchecked = not graph_stack.is_packed(self._schema.fields[0].key)
        graphs = Graphs.from_stack(graph_stack, self._schema, values=unchecked)
        agents = {name: self._agents(stack, name, graphs) for name in _groups(stack, self._key)}
        return GraphBatch(graphs.to_pyg(), graphs.batch_size, agents)

    def pack(self, steps: TensorDictBase) -> TensorDictBase:
        """A dense copy of ``steps`` with ``Ragged`` graph fields, under ``"next"`` too.

        Equal elements, such as a topology that never changes, are stored once.
        """
        return Packer(self._schema, self._key).pack_steps(steps)

    def unpack(self, packed: TensorDictBase) -> TensorDictBase:
        """Undo :meth:`pack`: a lazy stack of steps with plain tensors."""
        return named_like(unpack(packed), packed)

    def to_padded(
        self, steps: TensorDictBase, max_nodes: Limit, max_edges: Limit
    ) -> TensorDictBase:
        """A copy of ``steps`` with plain tensors of a fixed size, under ``"next"`` too.

        A node field becomes ``[*batch, max_nodes, *row]``, and ``edge_index`` becomes
        ``[*batch, 2, max_edges]``. The real rows come first. They are true in
        ``("masks", "graph", "node")`` and ``("masks", "graph", "edge")``, or under the name of each
        type in a heterogeneous graph. Another entry of varying length, such as a ``PerNode``
        action, is as long as the largest limit. Its mask is under ``"masks"`` and its own key.

        Args:
            steps: as for a call of the batcher.
            max_nodes: the rows of each node type: one int, or a dict by type. A larger graph is
                refused.
            max_edges: the same for the edge types.
        """
        limits, padded = limits_by_type(self._schema, max_nodes, max_edges), self.pack(steps)
        for observation in self._observations(padded):
            pad_steps(observation, self._schema, self._key, limits)
        return padded

    def from_padded(self, padded: TensorDictBase) -> TensorDictBase:
        """Undo :meth:`to_padded`: packed steps. What the padding holds is not read."""
        steps = padded.to_tensordict()
        for observation in self._observations(steps):
            unpad_steps(observation, self._schema, self._key)
            # Only for its checks: a user may have edited the padded tensors.
            Graphs.from_stack(FlatStack.of(observation[self._key]), self._schema, values=True)
        return steps

    def _observations(self, steps: TensorDictBase) -> list[TensorDictBase]:
        """The steps, and their ``"next"`` if that holds a graph."""
        return [steps] if steps.get(("next", *self._key), None) is None else [steps, steps["next"]]

    def _agents(self, stack: FlatStack, name: str, graphs: Graphs) -> AgentMap:
        node_type = self._node_types.get(name, name if name in self._schema.nodes else None)
        if node_type is None and len(self._schema.nodes) > 1:
            raise ValueError(
                f"The graph is heterogeneous, so the batcher needs the node type of {name!r}. Pass "
                f"node_types={{{name!r}: ...}}, or the env's observation_spec as the spec."
            )
        nodes = graphs.segments[self._schema.node_type(node_type, f"Group {name!r}")]
        group = stack.child((name,))

        def read(entry: str) -> tuple[Tensor, Tensor]:
            ragged = group.read((entry,))
            return ragged.concat().reshape(-1), ragged.lengths().reshape(-1)

        (ids, counts), (rows, row_counts) = read("id"), read("node")
        if ids.is_floating_point() or rows.is_floating_point():
            raise ValueError(f"Group {name!r}: 'id' and 'node' must be integers.")
        if not torch.equal(counts, row_counts) or ids.shape != rows.shape:
            raise ValueError(f"Group {name!r}: 'id' and 'node' must have one entry per agent.")
        present = ids != EMPTY
        if "mask" in group.tds[0]:
            alive = read("mask")[0].bool()
            # A truncated agent no longer acts, but it is in its last observation.
            if "truncated" in group.tds[0]:
                alive = alive | read("truncated")[0]
            present &= alive
        ids, rows = ids[present].long(), rows[present].long()
        graph = Segments(counts).segment_ids[present]
        _check_agents(name, AgentMap(ids, rows, graph), nodes, graphs.batch_size)
        return AgentMap(ids, rows + nodes.ptr[graph], graph)


def _groups(stack: FlatStack, graph_key: Key) -> list[str]:
    return [
        name
        for name, entry in stack.tds[0].items()
        if isinstance(entry, TensorDictBase)
        and not is_non_tensor(entry)
        and name not in ("next", graph_key[0])
        and "id" in entry
        and "node" in entry
    ]


def _check_agents(group: str, agents: AgentMap, nodes: Segments, batch_size: torch.Size) -> None:
    def error(entry: Tensor, fault: str) -> ValueError:
        graph = graph_name(int(agents.graph[entry]), batch_size)
        return ValueError(f"Agent {agents.id[entry]} of group {group!r} {fault} graph {graph}.")

    sizes = nodes.lengths[agents.graph]
    outside = (agents.node < 0) | (agents.node >= sizes)
    if outside.any():
        entry = outside.nonzero()[0, 0]
        raise error(entry, f"is at node {agents.node[entry]}, outside the {sizes[entry]} nodes of")
    order = agents.id.argsort(stable=True)  # stable, so one id's graphs stay in order
    repeated = (agents.id[order].diff() == 0) & (agents.graph[order].diff() == 0)
    if repeated.any():
        raise error(order[1:][repeated][0], "appears twice in")
