"""A policy as a module on plain tensors."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torchrl.data import Bounded

from graphrl.agents.groups import SlotGroup
from graphrl.agents.rows import AgentRows, Seats
from graphrl.batching.graphs import Graphs
from graphrl.errors import InputError
from graphrl.inference.onnx.greedy import greedy
from graphrl.policy.actor import GraphActor
from graphrl.policy.heads import DefaultHead, Head
from graphrl.policy.memory import Memory
from graphrl.policy.normals import Squash
from graphrl.policy.probing import is_watched
from graphrl.policy.q import EpsilonGreedy, GraphQ
from graphrl.policy.reuse import reuse
from graphrl.policy.trunk import Trunk
from graphrl.policy.trust import trusted_steps
from graphrl.specs.fields import Key, RowFormat, as_key


class Port(NamedTuple):
    """An input: ``row``, once for each of the things that ``size`` counts, along ``dim``."""

    row: Tensor
    size: str | None
    dim: int = 0


def _blank(row: RowFormat) -> Tensor:
    return torch.from_numpy(row.blank()).to(row.row.dtype)


def _has_skipped_hooks(policy: nn.Module) -> bool:
    """The model does the work of these modules without calling them."""
    skipped = GraphActor | GraphQ | EpsilonGreedy | Trunk | Head | Memory
    return any(is_watched(own) for own in policy.modules() if isinstance(own, skipped))


class _Actor(nn.Module):
    def __init__(self, policy: Any) -> None:
        super().__init__()
        own = policy.q if type(policy) is EpsilonGreedy else policy
        if type(own) not in (GraphActor, GraphQ) or _has_skipped_hooks(policy):
            raise InputError(
                "export takes run.policy, a GraphActor or a GraphQ, without hooks or code of your "
                f"own around it. It got a {type(policy).__name__}."
            )
        self.trunk: Trunk = own.trunk
        heads = list(own.heads) if type(own) is GraphActor else [own.head]
        self.heads: Any = nn.ModuleList(heads)
        self.memory: Memory | None = getattr(own, "memory", None)
        self._squashes = [_squash_of(head) for head in heads]

    def ports(self) -> list[tuple[Key, Port]]:
        """Those beside the graph's."""
        group = self.trunk.group
        rows = {("observation", *p): _blank(RowFormat(s)) for p, s in group.observation.items()}
        if isinstance(group, SlotGroup):
            rows = {("node",): torch.tensor(0), **rows}
        for part in group.parts:
            if part.masked:
                rows["action_mask", *part.path] = torch.ones(part.mask_shape, dtype=torch.bool)
        if self.memory is not None:
            rows["memory",] = torch.zeros(self.trunk.width)
        return [(as_key(group.key(*key)), Port(row, group.name)) for key, row in rows.items()]

    def forward(self, graph: Graphs, inputs: dict[Key, Tensor]) -> dict[Key, Tensor]:
        group, outputs = self.trunk.group, {}
        node = inputs.get((str(group.name), "node")) if group.name else None

        def read(*names: str) -> Tensor:
            value = inputs[as_key(group.key(*names))]
            return value.unsqueeze(0) if node is None else value

        zeros = torch.zeros(1, dtype=torch.int64) if node is None else node * 0
        features = {path: read("observation", *path) for path in group.observation}
        masks = {p.path: read("action_mask", *p.path) for p in group.parts if p.masked}
        seats = Seats(torch.Size(), graph.device)
        agents = AgentRows(graph, group, zeros, node, zeros == 0, features, masks, seats)
        embedded = self.trunk.embed(graph, agents)
        is_single = agents.node is None
        if self.memory is not None:
            state = self.memory.cell(embedded.agents, read("memory"))
            embedded.agents = embedded.agents + state
        for head, squash in zip(self.heads, self._squashes, strict=True):
            part, value = head.part, greedy(head, embedded, squash)
            embedded.agent_rows = embedded.agent_rows.having_chosen(part.path, value)
            own = value[0] if is_single and part.kind != "per_row" else value
            own = own.to(part.spec.dtype)
            if part.kind == "continuous" and isinstance(part.spec, Bounded):  # after rounding
                own = own.clamp(part.spec.low.cpu(), part.spec.high.cpu())
            outputs["action", *part.path] = own
        if self.memory is not None:
            outputs["next_memory",] = state[0] if is_single else state
        return {as_key(group.key(*key)): value for key, value in outputs.items()}


def _squash_of(head: Head) -> Squash | None:
    """Made ahead, as it depends on the values of the bounds."""
    if not (isinstance(head, DefaultHead) and head.value.kind == "continuous"):
        return None
    distribution: Any = head._continuous(torch.zeros(1, head.out.out_features), 1)
    return distribution.squash


class PlainPolicy(nn.Module):
    """From the tensors of ``ports``, in that order, to the greedy actions and the next memory."""

    def __init__(self, policies: list[Any]) -> None:
        super().__init__()
        actors = [_Actor(policy) for policy in policies]
        self.actors: Any = nn.ModuleList(actors)
        self.ports: dict[Key, Port] = {}
        for field in (own for actor in actors for own in actor.trunk.env_schema.graph.fields):
            size = None if field.role == "context" else _rows_of(field.owner)
            self.ports[field.key] = Port(_blank(field), size, field.dim)
        taken = [as_key(key) for policy in policies for key in policy.out_keys]
        others = dict(own for actor in actors for own in actor.ports())
        for key in self.ports:
            if key in others or key in taken:
                raise InputError(
                    f"The model has its own entry {'/'.join(key)!r}. Rename the field."
                )
        self.ports |= others

    def by_key(self, *tensors: Tensor) -> dict[Key, Tensor]:
        inputs = dict(zip(self.ports, tensors, strict=True))
        outputs: dict[Key, Tensor] = {}
        graphs: dict[frozenset[str], Graphs] = {}  # groups that see the same share their work
        with trusted_steps(), reuse(weights_fixed=True):
            for actor in self.actors:
                view = actor.trunk.env_schema
                if view.hidden not in graphs:
                    graphs[view.hidden] = Graphs.from_tensors(inputs, view.graph)
                outputs |= actor(graphs[view.hidden], inputs)
        return outputs

    def forward(self, *tensors: Tensor) -> tuple[Tensor, ...]:
        return tuple(self.by_key(*tensors).values())


def _rows_of(row_type: Any) -> str:
    return f"{row_type} rows" if isinstance(row_type, str) else f"{'__'.join(row_type)} rows"
