"""The stochastic policy as a TensorDict module, and several groups' actors as one."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cached_property
from typing import Any, cast

import torch
from tensordict import NestedKey, TensorDict, TensorDictBase
from tensordict.nn import ProbabilisticTensorDictModule, TensorDictModuleBase, WrapModule
from torch import Tensor, nn
from torch.distributions import Categorical, Distribution, register_kl
from torch.distributions.constraints import Constraint
from torchrl.data import Composite

from graphrl.agents.core import ActionPart, AgentGroup, AgentRows, DiscretePart
from graphrl.agents.legal import LegalActions
from graphrl.agents.schema import EnvLike, EnvSchema
from graphrl.policy.choosing import AgentDistribution, StoredAction, greedy, part_of, sample
from graphrl.policy.distributions import Choices, SquashedNormal
from graphrl.policy.heads import HeadFactory
from graphrl.policy.policy import MemoryState, Policy
from graphrl.policy.scaling import attribute_name
from graphrl.policy.steps import FlatSteps, GraphModule, PolicyLike, call, device_of
from graphrl.policy.trunk import ReadoutFactory, Trunk
from graphrl.ragged.marked import Marked
from graphrl.specs.fields import as_key

ILLEGAL = -1e9
"""What an illegal option gets in a padded table. Unlike -inf, it stays finite in a product."""


class GraphActor(GraphModule):
    """A GNN policy whose heads follow the env's action spec.

    It writes ``"action"`` and ``"action_log_prob"``, under the group if there is one. It
    samples, except under ``set_exploration_type(ExplorationType.DETERMINISTIC)``. An agent in a
    group sees only its own node's embedding and its own features.

    Args:
        env: an env with a graph spec among its observations, its ``specs``, or an
            :class:`EnvSpecs`.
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
        normal: the class of the distribution of a continuous value.

    Examples:
        >>> from graphrl.tasks import VertexCover
        >>> env = gr.vectorize(VertexCover, num_envs=4)
        >>> env.rollout(3, GraphActor(env))["action_log_prob"].shape
        torch.Size([4, 3])
    """

    def __init__(
        self,
        env: EnvLike,
        *,
        group: str | None = None,
        encoder: nn.Module | None = None,
        memory: bool = False,
        heads: Mapping[str, HeadFactory] | None = None,
        readout: ReadoutFactory | None = None,
        normal: type[SquashedNormal] = SquashedNormal,
    ) -> None:
        super().__init__()
        env_schema = EnvSchema.of(env)
        self.group = env_schema.group(group)
        trunk = Trunk(env_schema, self.group, encoder, readout=readout)
        self.network = Policy(trunk, "actor", heads, memory, normal)
        key = self.group.key
        # TorchRL's losses take their keys from these two.
        self.dist_sample_keys = [key("action")]
        self.log_prob_keys = [key("action_log_prob")]
        self.in_keys = env_schema.in_keys(self.group)
        self.out_keys = [key("action", *part.path) for part in self.group.parts]
        self.out_keys += self.log_prob_keys
        if memory:
            self.in_keys += [key("is_init"), key("next_memory")]
            self.out_keys += [key("memory"), key("next_memory")]
        recorded = {"action": key("action"), "log_prob": key("action_log_prob")}
        self._recorded = ProbabilisticTensorDictModule(
            recorded, self.dist_sample_keys, distribution_class=RecordedDraw
        )

    @property
    def spec(self) -> Composite:
        """The spec of one agent's action, under its key."""
        return self.group.action_spec.to(device_of(self))

    def build_dist_from_params(self, tensordict: TensorDictBase) -> RecordedDraw:
        """The distribution that the stored actions came from, for ``KLPENPPOLoss``."""
        return self._recorded.get_dist(tensordict)

    @torch.compiler.disable
    def get_dist(self, tensordict: TensorDictBase) -> ActionDistribution:
        """The distribution of the action, with one log-probability and entropy per agent."""
        return ActionDistribution(self.distribution(FlatSteps(tensordict)))

    def distribution(self, flat: FlatSteps) -> AgentDistribution:
        """As :meth:`get_dist`, with a row for each present agent and none for the empty slots."""
        agents, encoded = flat.agents(self.network.trunk), flat.encoded(self.network.trunk)
        return self.network.distribution(agents, encoded, self._memory(flat, agents, True))

    def write(self, flat: FlatSteps, explore: bool | None) -> FlatSteps:
        steps, key = flat.steps, self.group.key
        agents, encoded = flat.agents(self.network.trunk), flat.encoded(self.network.trunk)
        memory = self._memory(flat, agents, replayed="next" in steps.keys())
        distribution = self.network.distribution(agents, encoded, memory)
        explore = bool(self.network.samples) if explore is None else explore
        decision = distribution.decide(sample if explore else greedy)
        # PPO refuses a sample with a gradient, whereas DDPG and TD3 learn from the greedy action.
        action = in_slots(agents, decision.values)
        action = action.detach() if explore else action
        if torch.is_grad_enabled() and type(action) is Tensor and key("action") in steps:
            action = action.as_subclass(ScoredAction)
            action.log_prob_of = lambda expert: agents.place(distribution.log_prob(expert))
        steps.set(key("action"), action)
        outputs = {"action_log_prob": decision.log_prob()} if flat.wants_log_prob else {}
        if memory is not None and distribution.memory is not None:
            outputs |= {"memory": memory.before, "next_memory": distribution.memory}
        for name, value in outputs.items():
            steps.set(key(name), agents.place(value.detach()))
        return flat

    def _memory(self, flat: FlatSteps, agents: AgentRows, replayed: bool) -> MemoryState | None:
        memory = self.network.memory
        return None if memory is None else memory.read(flat.steps, agents, replayed)


def in_slots(agents: AgentRows, values: Mapping[ActionPart, Tensor]) -> StoredAction:
    """The action as a step holds it."""
    placed = {part.path: part.place(agents, value) for part, value in values.items()}
    return placed[()] if () in placed else TensorDict(placed, agents.shape)


class ActionDistribution(Distribution):
    """An :class:`AgentDistribution` in the slots of its steps, as TorchRL's losses expect.

    The batch shape is ``[*batch]``, or ``[*batch, capacity]`` with zeros for those who do not act.
    """

    arg_constraints: dict[str, Constraint] = {}  # noqa: RUF012

    def __init__(self, flat: AgentDistribution) -> None:
        super().__init__(flat.agents.shape, validate_args=False)
        self.flat, self._agents = flat, flat.agents
        # The heads run now, as a loss may have swapped other weights in for just this call.
        self._parts = {part: choice.distribution for part, choice in flat.independent.items()}
        self.has_rsample = all(
            distribution.has_rsample and part.row_type is None
            for part, distribution in self._parts.items()
        )

    def rsample(self, sample_shape: Sequence[int] = ()) -> StoredAction:
        if len(sample_shape):
            return torch.stack([self.rsample(sample_shape[1:]) for _ in range(sample_shape[0])])
        return in_slots(self._agents, self.flat.decide(sample).values)

    def sample(self, sample_shape: Sequence[int] = ()) -> StoredAction:
        with torch.no_grad():
            return self.rsample(sample_shape)

    def rsample_and_log_prob(self, sample_shape: Sequence[int] = ()) -> tuple[StoredAction, Tensor]:
        if len(sample_shape) or not self.has_rsample:
            raise NotImplementedError("Only one continuous action can be drawn with gradients.")
        values, log_prob = self.flat.rsample_and_log_prob()
        return in_slots(self._agents, values), self._agents.place(log_prob)

    @property
    def mode(self) -> StoredAction:
        """The best value of each part in turn."""
        return in_slots(self._agents, self.flat.decide(greedy).values)

    deterministic_sample = mode

    def log_prob(self, value: StoredAction) -> Tensor:
        return self._agents.place(self.flat.log_prob(value))

    def entropy(self) -> Tensor:
        return self._agents.place(self.flat.entropy())

    @cached_property
    def logits(self) -> Tensor:
        """For an action that is one discrete choice: log-probabilities, padded to the widest."""
        part, *others = self._agents.group.parts
        distribution = self._parts[part]
        if others or not (part.is_one_choice and isinstance(distribution, Choices)):
            raise AttributeError("Only an action that is one discrete choice has logits.")
        return padded(self._agents, part, distribution.options, distribution.log_probs)

    @property
    def probs(self) -> Tensor:
        return self.logits.exp()


class _PresentRows:
    """A user's distribution over all slots, with a row for each present agent."""

    def __init__(self, distribution: Distribution, group: AgentGroup, present: Tensor) -> None:
        self._distribution, self._parts, self._present = distribution, group.parts, present

    def log_prob(self, action: StoredAction) -> Tensor:
        return self._distribution.log_prob(action)[self._present]

    fit = log_prob

    @property
    def logits(self) -> Tensor:
        return cast(Categorical, self._distribution).logits[self._present]

    def entropy(self) -> Tensor:
        try:
            return self._distribution.entropy()[self._present]
        except NotImplementedError:  # as for TanhNormal. One draw is right on average.
            return -self.log_prob(self._distribution.rsample())

    def rsample_and_log_prob(self) -> tuple[dict[ActionPart, Tensor], Tensor]:
        action = self._distribution.rsample()
        values = {part: part_of(action, part) for part in self._parts}
        return {part: value[self._present] for part, value in values.items()}, self.log_prob(action)


def distribution_of(
    actor: TensorDictModuleBase, flat: FlatSteps, group: AgentGroup
) -> AgentDistribution | _PresentRows:
    """``actor.distribution(flat)``, also for an actor with a ``get_dist`` of the user's."""
    if getattr(type(actor), "get_dist", None) is GraphActor.get_dist:
        return actor.distribution(flat)
    distribution = actor.get_dist(flat.steps)
    if isinstance(distribution, ActionDistribution):
        return distribution.flat
    return _PresentRows(distribution, group, group.is_present(flat.steps))


@register_kl(ActionDistribution, ActionDistribution)
def _kl(p: ActionDistribution, q: ActionDistribution) -> Tensor:
    return p.flat.agents.place(p.flat.kl(q.flat))


class RecordedDraw(Distribution):
    """For ``KLPENPPOLoss``: the policy that collected, as far as a step has recorded it."""

    arg_constraints: dict[str, Constraint] = {}  # noqa: RUF012

    def __init__(self, action: StoredAction, log_prob: Tensor) -> None:
        super().__init__(log_prob.shape, validate_args=False)
        self.action, self.recorded_log_prob = action, log_prob


@register_kl(RecordedDraw, ActionDistribution)
def _kl_from_one_draw(p: RecordedDraw, q: ActionDistribution) -> Tensor:
    """An estimate that is right on average, and never negative."""
    log_ratio = q.log_prob(p.action) - p.recorded_log_prob
    return log_ratio.expm1() - log_ratio


class ScoredAction(Marked):
    """For ``BCLoss``, which takes the cross-entropy of what an actor wrote as its action."""

    log_prob_of: Callable[[Tensor], Tensor]

    @classmethod
    def __torch_function__(
        cls,
        func: Callable[..., Any],
        types: Sequence[type],
        args: Sequence[Any] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        with torch._C.DisableTorchFunctionSubclass():
            if func is torch.nn.functional.cross_entropy and isinstance(args[0], cls):
                if kwargs and kwargs["reduction"] == "none":
                    return -args[0].log_prob_of(args[1].reshape(args[0].shape))
            return func(*args, **kwargs or {})


def padded(agents: AgentRows, part: ActionPart, options: LegalActions, values: Tensor) -> Tensor:
    """A value per option as ``[*shape, actions]``. An agent with no option gets zeros."""
    assert isinstance(part, DiscretePart)
    fills = ILLEGAL * (options.choices.lengths > 0).to(values.dtype)
    table = fills.unsqueeze(1).repeat(1, part.table_width(agents))
    return agents.place(table.index_put((options.choices.segment_ids, options.action), values))


class Actors(GraphModule):
    """The actors of several groups. They act in turn, with one pass of each encoder for them all.

    Attributes:
        members: by the entry that each writes, such as ``for/red``.
    """

    def __init__(self, actors: Iterable[PolicyLike]) -> None:
        super().__init__()
        self.members = nn.ModuleDict()
        self.in_keys: list[NestedKey] = []
        self.out_keys: list[NestedKey] = []
        for number, module in enumerate(map(_as_module, actors)):
            name = attribute_name("for", *as_key(module.out_keys[0])[:1]) if module.out_keys else ""
            self.members[name if name and name not in self.members else f"for/{number}/"] = module
            self.in_keys += [key for key in module.in_keys if key not in self.in_keys]
            self.out_keys += [key for key in module.out_keys if key not in self.out_keys]

    def write(self, flat: FlatSteps, explore: bool | None) -> FlatSteps:
        for actor in self.members.values():
            flat = call(actor, flat, explore)
        return flat


def _as_module(actor: PolicyLike) -> TensorDictModuleBase:
    keys = {name: list(getattr(actor, name, ())) for name in ("in_keys", "out_keys")}
    return actor if isinstance(actor, TensorDictModuleBase) else WrapModule(actor, **keys)


def join_actors(actors: Sequence[TensorDictModuleBase]) -> TensorDictModuleBase:
    """One module from the actor of each group."""
    return actors[0] if len(actors) == 1 else Actors(actors)


def members_of(policy: PolicyLike) -> list[PolicyLike]:
    """Undo :func:`join_actors`."""
    if not isinstance(policy, Actors):
        return [policy]
    return [actor for member in policy.members.values() for actor in members_of(member)]
