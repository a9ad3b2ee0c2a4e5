"""The state value."""

from __future__ import annotations

from typing import Literal

import torch
from tensordict import TensorDictBase
from tensordict.nn import TensorDictModuleBase
from torch import Tensor, nn
from torchrl.envs import EnvBase

from graphrl.agents.schema import EnvSchema
from graphrl.policy.features import output_layer
from graphrl.policy.pooling import ReadoutFactory
from graphrl.policy.trunk import Trunk


class GraphCritic(TensorDictModuleBase):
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
        turns: for a group that takes turns. The agents that wait get a learned mark, and count in
            the pooled team.

    Examples:
        >>> from graphrl.tasks import Swarm
        >>> env = gr.vectorize(Swarm, num_envs=2)
        >>> gr.GraphCritic(env)(env.rollout(3))["agents", "state_value"].shape
        torch.Size([2, 3, 10, 1])

        That is ``[envs, time, capacity, 1]``. For a single agent it is ``[envs, time, 1]``.
    """

    def __init__(
        self,
        env: EnvBase,
        *,
        group: str | None = None,
        encoder: nn.Module | None = None,
        centralized: bool = True,
        pooling: Literal["mean", "sum"] = "mean",
        readout: ReadoutFactory | None = None,
        turns: bool = False,
    ) -> None:
        super().__init__()
        if pooling not in ("mean", "sum"):
            raise ValueError(f"pooling must be 'mean' or 'sum', got {pooling!r}.")
        env_schema = EnvSchema.of(env)
        own = env_schema.group(group)
        self.trunk = trunk = Trunk(env_schema, own, encoder, centralized, readout)
        self._summed = list(env_schema.graph.nodes) if pooling == "sum" else []
        widths = [trunk.width, *(trunk.widths[name] for name in self._summed)]
        self.terms = nn.ModuleList(
            nn.Sequential(nn.Linear(width, trunk.width), nn.ReLU(), output_layer(trunk.width, 1))
            for width in widths
        )
        self.register_buffer("shift", torch.zeros(()))
        self.register_buffer("scale", torch.ones(()))
        self.waiting = nn.Parameter(torch.zeros(trunk.width)) if turns else None
        trunk.pools_waiting = turns and own.may_wait
        self.in_keys = env_schema.in_keys(own)
        self.out_keys = [own.key("state_value")]

    shift: Tensor
    scale: Tensor

    def forward(self, tensordict: TensorDictBase) -> TensorDictBase:
        embedded = self.trunk(tensordict)
        agent_rows = embedded.agent_rows
        agents = embedded.agents
        if self.waiting is not None:
            agents = agents + self.waiting * ~agent_rows.acts.unsqueeze(-1)
        value = self.terms[0](agents)
        for term, name in zip(self.terms[1:], self._summed, strict=True):
            nodes = embedded.rows[name]
            # Divided so that a graph of ordinary size starts with ordinary gradients.
            value = value + agent_rows.graphs.segments[name].sum(term(nodes))[agent_rows.graph] / 16
        return tensordict.set(self.out_keys[0], agent_rows.place(value * self.scale + self.shift))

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
