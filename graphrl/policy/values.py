"""Value networks: of a state, of discrete options, of a continuous action, and of a team."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Literal

import torch
from tensordict.nn import TensorDictModuleBase
from torch import Tensor, nn
from torch.func import functional_call
from torchrl.data import Categorical, Composite, Unbounded

from graphrl.agents.core import AgentGroup, AgentRows
from graphrl.agents.legal import LegalActions
from graphrl.agents.schema import EnvLike, EnvSchema
from graphrl.policy.actor import ILLEGAL, in_slots, padded
from graphrl.policy.choosing import PartChoice, greedy
from graphrl.policy.distributions import Choices
from graphrl.policy.fields import join, linear, output_layer, project
from graphrl.policy.heads import HeadFactory
from graphrl.policy.policy import Policy, require_one_choice
from graphrl.policy.steps import FlatSteps, GraphModule, device_of
from graphrl.policy.trunk import ReadoutFactory, Trunk, feature_reader, read_features
from graphrl.ragged.segments import add_rows
from graphrl.ragged.unpacked import unpacked


class _ValueModule(GraphModule):
    @property
    def spec(self) -> Composite:
        """The spec of one agent's value, under its key."""
        return Composite({self.out_keys[0]: Unbounded((1,))}).to(device_of(self))


class GraphCritic(_ValueModule):
    """A GNN value function. It writes ``"state_value"``, which is zero in empty slots.

    Args:
        env: as in :class:`GraphActor`.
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
        env: EnvLike,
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
            nn.Sequential(linear(width, trunk.width), nn.ReLU(), output_layer(trunk.width, 1))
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

    def write(self, flat: FlatSteps, explore: bool | None) -> FlatSteps:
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


class GraphQ(GraphModule):
    """A GNN action-value function, for TorchRL's DQN, discrete SAC, CQL and IQL losses.

    It writes the greedy ``"action"``, its ``"chosen_action_value"``, and ``"action_value"``,
    padded to the largest graph of the call with -1e9 for what is illegal. An agent without
    options, as in a final graph, gets zeros, and one that does not act gets its best value for
    what is illegal. Passing is the last column. :meth:`policy` collects faster, as it writes no
    table.

    Args:
        env: an env whose action is ``SelectNode``, ``SelectEdge`` or one ``Categorical``.
        group: the group to act for, if the env has several.
        encoder: a module from a PyG batch to node embeddings; by default a ``GraphEncoder``.
        heads: as in :class:`GraphActor`, with action values for logits.
        readout: as in :class:`GraphActor`.

    Examples:
        >>> from graphrl.tasks import VertexCover
        >>> env = VertexCover(nodes=12, num_envs=4)
        >>> q = GraphQ(env)
        >>> q(env.rollout(2, q.policy(epsilon=0.1)))["chosen_action_value"].shape
        torch.Size([4, 2, 1])
    """

    action_space = "categorical"

    def __init__(
        self,
        env: EnvLike,
        *,
        group: str | None = None,
        encoder: nn.Module | None = None,
        heads: Mapping[str, HeadFactory] | None = None,
        readout: ReadoutFactory | None = None,
    ) -> None:
        super().__init__()
        env_schema = EnvSchema.of(env)
        self.group = env_schema.group(group)
        require_one_choice(self.group, "GraphQ")
        self.network = Policy(Trunk(env_schema, self.group, encoder, readout=readout), "q", heads)
        self.in_keys = env_schema.in_keys(self.group)
        names = ("action", "action_value", "chosen_action_value")
        self.out_keys = [self.group.key(name) for name in names]

    @property
    def spec(self) -> Composite:
        """The spec of one agent's action. Losses need a ``Categorical``; -1 is for any size."""
        spec = self.group.action_spec
        if self.group.parts[0].points_at is not None:
            spec[self.out_keys[0]] = Categorical(-1)
        return spec.to(device_of(self))

    def values(
        self, flat: FlatSteps, *, turns: bool = False
    ) -> tuple[AgentRows, LegalActions, Tensor]:
        """The present agents, their legal options as one list, and the value of each option.

        With ``turns``, an agent that waits has one option, which is to pass.
        """
        agents, encoded = flat.agents(self.network.trunk), flat.encoded(self.network.trunk)
        return agents, *self.network.action_values(agents, encoded, turns)

    def write(self, flat: FlatSteps, explore: bool | None) -> FlatSteps:
        agents, options, values = self.values(flat)
        best = agents.place(options.choices.max(values).unsqueeze(-1))
        table = padded(agents, self.group.parts[0], options, values)
        # The env ignores the action of an agent that waits, so a mixer may look up an illegal one.
        table = table.where((table > ILLEGAL) | agents.place(agents.acts).unsqueeze(-1), best)
        if self.group.parts[0].points_at is not None and not table.requires_grad:
            axes = table.ndim - flat.steps.ndim  # its width varies, and a collector may store it
            table = unpacked(table, axes - 1, axes)
        outputs = agents.place(options.best(values.detach())), table, best
        for key, value in zip(self.out_keys, outputs, strict=True):
            flat.steps.set(key, value)
        return flat

    def policy(self, epsilon: float = 0.0) -> TensorDictModuleBase:
        """A policy that shares these weights and writes only ``"action"``.

        Each agent takes a random legal action with probability ``epsilon``, except under
        ``ExplorationType.DETERMINISTIC``. To anneal, call ``policy.epsilon.fill_(value)``.
        """
        if not 0 <= epsilon <= 1:
            raise ValueError(f"epsilon must be from 0 to 1, got {epsilon}.")
        return QActor(self, epsilon)


class QActor(GraphModule):
    """Acts on the values of a :class:`GraphQ`."""

    q: GraphQ
    epsilon: Tensor

    def __init__(self, q: GraphQ, epsilon: float) -> None:
        super().__init__()
        # A trainer sends q's weights to a collector by name, so they must not be under "q." here.
        self.network = q.network
        self.__dict__["q"] = q
        self.register_buffer("epsilon", torch.tensor(float(epsilon), device=device_of(q)))
        self.in_keys, self.out_keys = q.in_keys, q.out_keys[:1]

    @torch.no_grad()
    def write(self, flat: FlatSteps, explore: bool | None) -> FlatSteps:
        network = self.network
        agents, encoded = flat.agents(network.trunk), flat.encoded(network.trunk)
        choose = self._epsilon_greedy if explore else greedy
        values = network.distribution(agents, encoded).decide(choose).values
        flat.steps.set(self.out_keys[0], in_slots(agents, values))
        return flat

    def _epsilon_greedy(self, choice: PartChoice) -> Tensor:
        assert isinstance(choice.distribution, Choices)
        options, scores = choice.distribution.options, choice.distribution.scores
        wanders = torch.rand(len(choice.agents), device=scores.device) < self.epsilon
        return options.best(torch.rand_like(scores).where(options.choices.spread(wanders), scores))


class GraphContinuousQ(_ValueModule):
    """The value of a graph and a continuous action, for TorchRL's SAC, TD3, DDPG, CQL and IQL.

    It writes ``"state_action_value"``. Each agent of a group has a value of its own action.

    Args:
        env: as in :class:`GraphActor`. Each part of its action must be a tensor of floats.
        group: the group to evaluate, if the env has several.
        encoder: a module from a PyG batch to node embeddings; by default a ``GraphEncoder``.
        readout: as in :class:`GraphActor`.

    Examples:
        >>> from graphrl.tasks import Swarm
        >>> env = gr.vectorize(Swarm, num_envs=2)
        >>> GraphContinuousQ(env)(env.rollout(3))["agents", "state_action_value"].shape
        torch.Size([2, 3, 10, 1])
    """

    def __init__(
        self,
        env: EnvLike,
        *,
        group: str | None = None,
        encoder: nn.Module | None = None,
        readout: ReadoutFactory | None = None,
    ) -> None:
        super().__init__()
        env_schema = EnvSchema.of(env)
        self.group = env_schema.group(group)
        if others := [part for part in self.group.parts if part.kind != "continuous"]:
            raise ValueError(
                f"GraphContinuousQ needs a continuous action, and {others[0].label!r} is "
                f"{type(others[0].declared).__name__}. For one discrete choice, use GraphQ."
            )
        self.trunk = Trunk(env_schema, self.group, encoder, True, readout)
        width, actions = self.trunk.width, sum(p.spec.shape.numel() for p in self.group.parts)
        layers: list[nn.Module] = [linear(width + actions, 2 * width), nn.ReLU()]
        self.head = nn.Sequential(*layers, linear(2 * width, width), nn.ReLU())
        self.out = output_layer(width, 1)
        self.in_keys = [*env_schema.in_keys(self.group), *self.group.action_spec.keys(True, True)]
        self.out_keys = [self.group.key("state_action_value")]

    def embed(self, flat: FlatSteps) -> Tensor:
        """``[agents, width]``, which serves for any number of actions."""
        return self.trunk(flat.agents(self.trunk), flat.encoded(self.trunk)).hidden

    def values(self, hidden: Tensor, parts: Iterable[Tensor], *, frozen: bool = False) -> Tensor:
        """``[agents]`` values, from :meth:`embed` and each part of the action with a row per agent.

        With ``frozen``, only the action gets a gradient.
        """
        columns = [part.unsqueeze(-1).flatten(1).to(hidden.dtype) for part in parts]
        layers = nn.Sequential(self.head, self.out)
        weights = {name: w.detach() for name, w in layers.named_parameters() if frozen}
        inputs = torch.cat([hidden.detach() if frozen else hidden, *columns], 1)
        return functional_call(layers, weights, (inputs,)).squeeze(-1)

    def stored_action(self, flat: FlatSteps) -> list[Tensor]:
        """The parts of the steps' action, as :meth:`values` takes them."""
        agents = flat.agents(self.trunk)
        return [agents.read(flat.steps, "action", *part.path) for part in self.group.parts]

    def write(self, flat: FlatSteps, explore: bool | None) -> FlatSteps:
        values = self.values(self.embed(flat), self.stored_action(flat)).unsqueeze(-1)
        flat.steps.set(self.out_keys[0], flat.agents(self.trunk).place(values))
        return flat


class MonotonicMixer(nn.Module):
    """QMIX's value of a team. An agent's weights come from its node, so their number is free.

    ``trunk`` is that of a single agent, which sees the whole graph.
    """

    def __init__(self, trunk: Trunk, group: AgentGroup) -> None:
        super().__init__()
        self.trunk, self.group, width = trunk, group, trunk.width
        self.own_features = feature_reader(trunk.env_schema, group, trunk.encoder)
        personal = trunk.widths[group.node_type] + sum(self.own_features.widths.values())
        self.agent_weights = linear(personal + width, width)
        self.team_weights = linear(width, 2 * width)
        self.base = nn.Sequential(linear(width, width), nn.ReLU(), output_layer(width, 1))

    def forward(self, flat: FlatSteps, agents: AgentRows, values: Tensor) -> Tensor:
        """From ``[agents]`` values to ``[steps]`` ones. Only the agents that act count."""
        encoded = flat.encoded(self.trunk)
        state = self.trunk(flat.agents(self.trunk), encoded).hidden
        inputs = [encoded[self.group.node_type][agents.node], state[agents.graph]]
        features = read_features(self.own_features, agents, state.dtype)
        shares = project(self.agent_weights, join([*inputs, *features])).abs()
        bias, weights = self.team_weights(state).chunk(2, -1)
        terms = shares * values.where(agents.acts, 0).unsqueeze(-1)
        hidden = bias.index_add(0, agents.graph, terms)
        return (nn.functional.elu(hidden) * weights.abs()).mean(-1) + self.base(state).squeeze(-1)


class SumMixer(nn.Module):
    """VDN's value of a team: the sum over the agents that act, or without any that of the graph."""

    def __init__(self, trunk: Trunk) -> None:
        super().__init__()
        self.trunk, self.idle = trunk, linear(trunk.width, 1, gain=0)

    def forward(self, flat: FlatSteps, agents: AgentRows, values: Tensor) -> Tensor:
        total = add_rows(values.where(agents.acts, 0), agents.graph, agents.graphs.count)
        is_idle = add_rows(agents.acts.long(), agents.graph, agents.graphs.count) == 0
        if (ended := flat.steps.get("terminated", None)) is not None:  # that value is not used
            is_idle &= ~ended.reshape(-1).to(is_idle.device)
        if not is_idle.any():
            return total
        state = self.trunk(flat.agents(self.trunk), flat.encoded(self.trunk)).hidden
        return total + self.idle(state).squeeze(-1) * is_idle
