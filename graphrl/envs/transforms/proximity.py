"""A graph for a dense multi-agent env."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import product

import torch
from tensordict import TensorDictBase
from torch import Tensor
from torchrl.data import Categorical, Composite, Unbounded
from torchrl.envs import Transform

from graphrl.ragged.store import Store
from graphrl.ragged.tensor import wrap
from graphrl.specs.graph import BaseGraphSpec, GraphSpec, HeteroGraphSpec, packed_spec
from graphrl.specs.leaves import NodeIndex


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
