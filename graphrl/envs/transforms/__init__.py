"""TorchRL transforms: packing, a graph for dense groups of agents, and each agent's return."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import product

import networkx as nx
import torch
from tensordict import NestedKey, NonTensorData, TensorDictBase
from torch import Tensor
from torch_geometric.data import Data, HeteroData
from torchrl.data import Categorical, Composite, NonTensor, TensorSpec, Unbounded
from torchrl.envs import Transform

from graphrl.agents.schema import SlotGroup
from graphrl.batching.dense import stack_densely, unpack
from graphrl.batching.graphs import reuse_store
from graphrl.batching.packer import Packer
from graphrl.batching.pyg import pyg_storage
from graphrl.ragged.store import Store
from graphrl.ragged.tensor import Ragged, store_and_index, wrap
from graphrl.specs.columns import graphs_under, read_columns, read_steps
from graphrl.specs.fields import NODE, Key, as_key, leaves
from graphrl.specs.graph import (
    BaseGraphSpec,
    GraphSpec,
    HeteroGraphSpec,
    packed_spec,
    schema_of,
    unbatched,
)
from graphrl.specs.leaves import NodeIndex, RowsSpec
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
        declared = [field.key for field in self._schema.fields]
        if isinstance(graph_spec, Composite):
            for key, _ in leaves(graph_spec):
                if key not in declared:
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
        if self._others is None:
            self.transform_observation_spec(self.parent.full_observation_spec.clone())
        graph = next_tensordict.get(self._key, None)
        self._object = graph.data if isinstance(graph, NonTensorData) else None
        return self._pack(next_tensordict, self._others or {})

    def _pack(self, output: TensorDictBase, others: dict[Key, int]) -> TensorDictBase:
        """A field that did not change shares its store with the step before."""
        stack = read_steps(output, self._schema, self._key)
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


class ProximityGraph(Transform):
    """Gives an env with dense agent groups, such as ``VmasEnv``, a packed graph of its agents.

    A node's ``x`` is its agent's ``"observation"``, flattened. An edge's ``edge_attr`` is the
    position of its source relative to its target, and their distance. Each group gets the slot
    entries that the graph modules read. Several groups become node types, joined by ``"near"``
    edges.

    An agent whose own ``"done"`` is set keeps its node, and no longer counts as acting. Put
    transforms that change the observations before this one.

    Args:
        position: the columns of ``"observation"`` that hold the position. None joins all agents,
            by edges without features.
        radius: receive messages only from the agents at most this far away.
        k: receive them only from the ``k`` nearest. With neither limit, the graph is full.

    Examples:
        >>> from torchrl.envs import VmasEnv
        >>> env = VmasEnv("navigation", num_envs=2, n_agents=4)
        >>> env = env.append_transform(gr.ProximityGraph(position=(0, 1), k=2))
        >>> env.reset()["graph", "edge_index"].lengths()  # two edges into each of four agents
        tensor([8, 8])
    """

    def __init__(
        self,
        position: Sequence[int] | None = (0, 1),
        *,
        radius: float | None = None,
        k: int | None = None,
    ) -> None:
        super().__init__()
        if (radius is not None and not radius >= 0) or (k is not None and k < 0):
            raise ValueError(f"radius and k must not be negative, got {radius} and {k}.")
        self._position = [] if position is None else list(position)
        if not self._position and (radius is not None or k is not None):
            raise ValueError("radius and k need a position, from which to measure distances.")
        self._radius, self._k = radius, k
        self._groups: list[str] = []

    def transform_observation_spec(self, observation_spec: Composite) -> Composite:
        batch, device = observation_spec.shape, observation_spec.device
        nodes = {}
        for name, group in observation_spec.items():
            if isinstance(group, Composite) and "observation" in group.keys():
                if "graph" in observation_spec or {"id", "node", "mask"} & set(group.keys()):
                    raise ValueError(
                        f"ProximityGraph would replace the env's graph, or the id, node or mask of "
                        f"group {name!r}. Rename that entry. An agent is out once its own 'done' "
                        "is set; for agents that also join, use a GraphEnv or from_pettingzoo."
                    )
                shape = group["observation"].shape[len(batch) :]
                if len(shape) < 2:
                    raise ValueError(
                        f"Group {name!r} must observe [agents, width], not {list(shape)}."
                    )
                if not all(0 <= column < shape[1:].numel() for column in self._position):
                    raise ValueError(
                        f"Group {name!r} must observe [agents, width] with the position in columns "
                        f"{self._position}; got {list(shape)}. Pass position=None if it has none."
                    )
                nodes[name] = {"x": shape[1:].numel()}
        if not nodes:
            raise ValueError("ProximityGraph found no group of agents with an 'observation'.")
        self._groups, heterogeneous = list(nodes), len(nodes) > 1
        edges = {"edge_attr": len(self._position) + 1} if self._position else {}
        graph: BaseGraphSpec = GraphSpec(nodes[self._groups[0]], edges)
        if heterogeneous:
            graph = HeteroGraphSpec(nodes, {(a, "near", b): edges for a in nodes for b in nodes})
        observation_spec["graph"] = packed_spec(graph).expand(batch).to(device)
        for name in nodes:
            group = observation_spec[name]
            slots = group["observation"].shape[: len(batch) + 1]
            group["id"] = Unbounded(slots, dtype=torch.int64, device=device)
            group["node"] = NodeIndex(name if heterogeneous else None).expand(slots).to(device)
            group["mask"] = Categorical(2, slots, dtype=torch.bool, device=device)
            group["is_init"] = Categorical(2, (*slots, 1), dtype=torch.bool, device=device)
        return observation_spec

    def _near(self, distance: Tensor) -> Tensor:
        """``[envs, target, source]`` booleans."""
        others = ~torch.eye(distance.shape[1], dtype=torch.bool, device=distance.device)
        near = others.expand_as(distance)
        if self._radius is not None:
            near = near & (distance <= self._radius)
        if self._k is not None:
            order = distance.where(others, torch.inf).argsort(dim=-1, stable=True)
            near = near & torch.zeros_like(near).scatter(-1, order[..., : self._k], True)
        return near

    def _build(self, td: TensorDictBase, first: bool) -> TensorDictBase:
        if not self._groups:
            self.transform_observation_spec(self.parent.full_observation_spec.clone())
        batch, heterogeneous = td.batch_size, len(self._groups) > 1
        features, spans, start = {}, {}, 0

        def put(key: tuple[str, str], values: Tensor, lengths: Tensor, dim: int = 0) -> None:
            ragged = wrap(Store.from_lengths(values, lengths, dim)).reshape(batch)
            td.set(("graph", *key) if heterogeneous else ("graph", key[1]), ragged)

        for name in self._groups:
            seen = td[name, "observation"].detach().flatten(len(batch) + 1)
            if not seen.isfinite().all():
                raise ValueError(f"The observation of group {name!r} is not finite.")
            x = features[name] = seen.reshape(-1, *seen.shape[-2:]).to(torch.float32, copy=True)
            spans[name], start = slice(start, start + x.shape[1]), start + x.shape[1]
            put((name, "x"), x.flatten(0, 1), torch.full((len(x),), x.shape[1]))
            rows = torch.arange(x.shape[1], device=x.device).expand(seen.shape[:-1])
            acts = torch.ones_like(rows, dtype=torch.bool)
            if not first and "done" in td[name].keys():
                acts &= ~td[name, "done"].reshape(rows.shape) | td["done"].reshape(*batch, 1)
            slots = {"id": rows.clone(), "node": rows.clone(), "mask": acts}
            td[name].update(slots | {"is_init": (acts & first).unsqueeze(-1)})
        place = torch.cat([x[..., self._position] for x in features.values()], 1)
        offset = place.unsqueeze(1) - place.unsqueeze(2)
        table = torch.cat([offset, offset.norm(dim=-1, keepdim=True)], -1)
        near = self._near(table[..., -1])
        for (source, columns), (target, lines) in product(spans.items(), repeat=2):
            linked, name = near[:, lines, columns], f"{source}__near__{target}"
            env, end, begin = linked.nonzero(as_tuple=True)
            counts = linked.sum((1, 2))
            put((name, "edge_index"), torch.stack([begin, end]), counts, 1)
            if self._position:
                put((name, "edge_attr"), table[:, lines, columns][env, end, begin], counts)
        return td

    def _call(self, next_tensordict: TensorDictBase) -> TensorDictBase:
        return self._build(next_tensordict, first=False)

    def _reset(
        self, tensordict: TensorDictBase, tensordict_reset: TensorDictBase
    ) -> TensorDictBase:
        return self._build(tensordict_reset, first=True)


class AgentRewardSum(Transform):
    """Sums each agent's rewards over its trajectory, into ``(group, "episode_reward")``.

    Where ``("next", group, "done")`` is true, ``("next", group, "episode_reward")`` is its
    return. TorchRL's ``RewardSum`` would hand it on to the next agent in the slot.

    Args:
        group: the name of the group.

    Examples:
        >>> from graphrl.tasks import Swarm
        >>> env = Swarm(robots=5).append_transform(gr.AgentRewardSum())
        >>> env.rollout(3)["next", "agents", "episode_reward"].shape  # [time, capacity, 1]
        torch.Size([3, 5, 1])
    """

    def __init__(self, group: str = "agents") -> None:
        super().__init__()
        self._group = group
        self._key = (group, "episode_reward")

    def transform_observation_spec(self, observation_spec: Composite) -> Composite:
        slots = observation_spec.get(self._group, None)
        if not isinstance(slots, Composite) or "is_init" not in slots:
            raise ValueError(f"The env has no group of slots named {self._group!r}.")
        observation_spec[self._key] = Unbounded(slots["is_init"].shape, device=slots.device)
        return observation_spec

    def _reset(self, tensordict: TensorDictBase, reset: TensorDictBase) -> TensorDictBase:
        return reset.set(self._key, torch.zeros_like(reset[self._group, "is_init"]).float())

    def _step(self, tensordict: TensorDictBase, following: TensorDictBase) -> TensorDictBase:
        group = tensordict[self._group]
        step = tensordict.select(self._group).set("next", following.select(self._group))
        going = SlotGroup((), self._group, NODE).takes_part(step)[..., None] & ~group["is_init"]
        so_far = torch.where(going, tensordict[self._key], 0)
        return following.set(self._key, so_far + following[self._group, "reward"])
