"""The stochastic policy."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Any

from tensordict import TensorDictBase
from tensordict.nn import InteractionType, TensorDictModuleBase
from tensordict.nn.probabilistic import interaction_type
from torch import Tensor, nn
from torchrl.envs import EnvBase

from graphrl.agents.rows import AgentRows
from graphrl.agents.schema import EnvSchema
from graphrl.policy.distributions import ActionDistribution, PartDistribution
from graphrl.policy.heads import Head, HeadFactory, make_heads
from graphrl.policy.memory import Memory
from graphrl.policy.pooling import ReadoutFactory
from graphrl.policy.trunk import Embedded, Trunk


def exploring() -> bool:
    """Whether to sample. We do, unless TorchRL's exploration type asks for the best action."""
    return interaction_type() in (None, InteractionType.RANDOM)


class GraphActor(TensorDictModuleBase):
    """A GNN policy whose heads follow the env's action spec.

    It writes ``"action"`` and ``"action_log_prob"``, under the group if there is one. It
    samples, except under ``set_exploration_type(ExplorationType.DETERMINISTIC)``. An agent in a
    group sees only its own node's embedding and its own features.

    Args:
        env: an env with a graph spec among its observations.
        group: the group to act for, if the env has several.
        encoder: a module from a PyG batch to node embeddings; by default a ``GraphEncoder``.
            A model with ``forward(x, edge_index, ...)`` gets the fields that it names.
        memory: give each agent a GRU state, stored as ``"memory"`` and ``"next_memory"``.
            Gradients flow through time along the last batch axis.
        heads: replaces the last layers for some parts of the action. The key is ``"action"`` or
            a part's name in a dict action, after ``"group/"`` to mean one group alone. The value
            is a function from ``(spec, width)`` to a module on ``[rows, width]`` inputs. It
            returns logits for a discrete part, and a torch distribution for a continuous one.
        readout: replaces the mean in the summary of a graph. It is a function from the width of
            the embeddings to a PyG aggregation, such as ``lambda width: MaxAggregation()``.
            Only a single agent's policy sees that summary.

    Examples:
        >>> from graphrl.tasks import VertexCover
        >>> env = gr.vectorize(VertexCover, num_envs=4)
        >>> env.rollout(3, GraphActor(env))["action_log_prob"].shape
        torch.Size([4, 3])
    """

    def __init__(
        self,
        env: EnvBase,
        *,
        group: str | None = None,
        encoder: nn.Module | None = None,
        memory: bool = False,
        heads: Mapping[str, HeadFactory] | None = None,
        readout: ReadoutFactory | None = None,
    ) -> None:
        super().__init__()
        env_schema = EnvSchema.of(env)
        self._group = own = env_schema.group(group)
        self.trunk = Trunk(env_schema, own, encoder, readout=readout)
        self.trunk.warn_of_unseen_types()
        self.memory = Memory(self.trunk.width) if memory else None
        self.heads: Any = nn.ModuleList(make_heads(self.trunk, heads))
        # TorchRL's losses take their keys from these two.
        self.dist_sample_keys = [own.key("action")]
        self.log_prob_keys = [own.key("action_log_prob")]
        self.in_keys = env_schema.in_keys(own)
        self.out_keys = [own.key("action", *part.path) for part in own.parts] + self.log_prob_keys
        if memory:
            self.in_keys += [own.key("is_init"), own.key("next_memory")]
            self.out_keys += [own.key("memory"), own.key("next_memory")]

    def get_dist(self, tensordict: TensorDictBase) -> ActionDistribution:
        """The distribution of the action, with one log-probability and entropy per agent."""
        return self._dist(tensordict, replayed=True)[0]

    def _dist(
        self, td: TensorDictBase, replayed: bool
    ) -> tuple[ActionDistribution, dict[str, Tensor]]:
        embedded = self.trunk(td)
        agent_rows, states = embedded.agent_rows, {}
        if self.memory is not None:
            states["memory"], states["next_memory"] = self.memory(
                td, agent_rows, embedded.agents, replayed
            )
            embedded.agents = embedded.agents + states["next_memory"]
        parts = {}
        later: dict[Any, Any] = {}
        for head in self.heads:
            if head.part.dependence is None:
                parts[head.part] = head(embedded)
            else:
                later[head.part] = partial(_given_choices, head, embedded)
        return ActionDistribution(agent_rows, parts, later), states

    def forward(self, tensordict: TensorDictBase) -> TensorDictBase:
        return self._act(tensordict, with_log_prob=True)

    def _act(self, tensordict: TensorDictBase, with_log_prob: bool) -> TensorDictBase:
        dist, states = self._dist(tensordict, replayed="next" in tensordict.keys())
        action = dist.sample() if exploring() else dist.mode.detach()
        outputs = {name: dist.agent_rows.place(state.detach()) for name, state in states.items()}
        outputs["action"] = action
        if with_log_prob:  # and without a gradient, as PPO refuses a stored one that has one
            outputs["action_log_prob"] = dist.log_prob(action).detach()
        for name, value in outputs.items():
            tensordict.set(self._group.key(name), value)
        return tensordict


def _given_choices(head: Head, embedded: Embedded, agents: AgentRows) -> PartDistribution:
    return head(replace(embedded, agent_rows=agents))
