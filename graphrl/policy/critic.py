"""The state value."""

from __future__ import annotations

from typing import Literal

import torch
from torch import Tensor, nn
from torchrl.envs import EnvBase

from graphrl.agents.schema import EnvSchema
from graphrl.policy.columns import output_layer
from graphrl.policy.steps import FlatSteps, GraphModule
from graphrl.policy.trunk import ReadoutFactory, Trunk


class GraphCritic(GraphModule):
    """A GNN value function. It writes ``"state_value"``, which is zero in empty slots.

    Args:
        env: an env with a graph spec among its observations.
        group: the group to evaluate, if the env has several.
        encoder: a module from a PyG batch to node embeddings; by default a ``GraphEncoder``.
        centralized: let each agent's value also see the pooled graph and team (MAPPO), and not
            only its own node (IPPO).
        pooling: ``"sum"`` adds a term for each node. That suits returns that grow with the
            graph, as in combinatorial search.
        readout: as in :class:`GraphActor`.

    Examples:
        >>> from graphrl.tasks import Swarm
        >>> env = gr.vectorize(Swarm, num_envs=2)
        >>> gr.GraphCritic(env)(env.rollout(3))["agents", "state_value"].shape
        torch.Size([2, 3, 10, 1])

        That is ``[envs, time, capacity, 1]``. For a single agent it is ``[envs, time, 1]``.
    """

    def __init__(
        self,
        env: EnvBase | EnvSchema,
        *,
        group: str | None = None,
        encoder: nn.Module | None = None,
        centralized: bool = True,
        pooling: Literal["mean", "sum"] = "mean",
        readout: ReadoutFactory | None = None,
    ) -> None:
        super().__init__()
        if pooling not in ("mean", "sum"):
            raise ValueError(f"pooling must be 'mean' or 'sum', got {pooling!r}.")
        env_schema = EnvSchema.of(env)
        self.group = env_schema.group(group)
        self.trunk = trunk = Trunk(env_schema, self.group, encoder, centralized, readout)
        self._summed = list(env_schema.graph.nodes) if pooling == "sum" else []
        widths = [trunk.width, *(trunk.widths[name] for name in self._summed)]
        self.terms = nn.ModuleList(
            nn.Sequential(nn.Linear(width, trunk.width), nn.ReLU(), output_layer(trunk.width, 1))
            for width in widths
        )
        self.register_buffer("shift", torch.zeros(()))
        self.register_buffer("scale", torch.ones(()))
        # An agent that waits gets a learned mark, and counts in the mean of its team.
        self.waiting = None if self.group.name is None else nn.Parameter(torch.zeros(trunk.width))
        self.register_buffer("idle_weight", torch.tensor(float(self.group.may_wait)))
        self.in_keys = env_schema.in_keys(self.group)
        self.out_keys = [self.group.key("state_value")]

    shift: Tensor
    scale: Tensor
    idle_weight: Tensor

    def values(self, flat: FlatSteps) -> Tensor:
        """``[agents]``: the value of each present agent."""
        agents, encoded = flat.agents(self.trunk), flat.encoded(self.trunk)
        hidden = self.trunk(agents, encoded, self.idle_weight).hidden
        if self.waiting is not None:
            hidden = hidden + self.waiting * ~agents.acts.unsqueeze(-1)
        of_agents, *of_nodes = self.terms
        value = of_agents(hidden)
        for term, name in zip(of_nodes, self._summed, strict=True):
            # Divided so that a graph of ordinary size starts with ordinary gradients.
            value = value + agents.graphs.segments[name].sum(term(encoded[name]))[agents.graph] / 16
        return value.squeeze(-1) * self.scale + self.shift

    def write(self, flat: FlatSteps, explore: bool) -> FlatSteps:
        values = self.values(flat).unsqueeze(-1)
        flat.steps.set(self.out_keys[0], flat.agents(self.trunk).place(values))
        return flat

    @torch.no_grad()
    def rescale(self, shift: Tensor, scale: Tensor) -> None:
        """Change the units in which the network works, and keep its outputs (PopArt)."""
        outputs = [term[-1] for term in self.terms]  # type: ignore[index]
        for layer in outputs:
            layer.weight *= self.scale / scale
            layer.bias *= self.scale / scale
        outputs[0].bias += (self.shift - shift) / scale
        self.shift.copy_(shift)
        self.scale.copy_(scale)
