"""The border between TensorDicts and the networks, which work on a row for each agent."""

from __future__ import annotations

import abc
from collections.abc import Callable, Collection

import torch
from tensordict import NestedKey, TensorDictBase
from tensordict.nn import InteractionType, TensorDictModuleBase, set_interaction_type
from tensordict.nn.probabilistic import interaction_type
from torch import nn

from graphrl.agents.core import AgentGroup, AgentRows
from graphrl.batching.graphs import Graphs
from graphrl.errors import InputError, MissingFieldError
from graphrl.policy.encoding import Encoded
from graphrl.policy.modes import eval_view
from graphrl.policy.probing import has_hooks
from graphrl.policy.trunk import Trunk
from graphrl.policy.unmapping import call_unmapped
from graphrl.specs.fields import GraphSchema, Key

PolicyLike = Callable[[TensorDictBase], TensorDictBase]
"""Any function or module that writes actions into steps."""


class FlatSteps:
    """Steps as several networks read them: batched once, and encoded once by each encoder.

    Give it to ``GraphActor.distribution``, ``GraphCritic.values`` or ``GraphQ.values``. They return
    a row for each present agent, without the empty slots. Make a new one after the weights change.

    Args:
        steps: a TensorDict of any batch size.
        check: False skips the checks of node numbers and options, each of which waits for a GPU.
            That is for steps which a network has read before, such as collected ones.
        wants_log_prob: whether an actor that acts on them writes ``"action_log_prob"``.

    Examples:
        >>> from graphrl.tasks import Swarm
        >>> env = gr.vectorize(Swarm, num_envs=2)
        >>> flat = gr.FlatSteps(env.rollout(1))
        >>> distribution = gr.GraphActor(env).distribution(flat)
        >>> log_prob = distribution.log_prob(flat.steps["agents", "action"])
        >>> len(log_prob) == int(flat.steps["agents", "mask"].sum())
        True
    """

    def __init__(
        self, steps: TensorDictBase, *, check: bool = True, wants_log_prob: bool = True
    ) -> None:
        self.steps, self._check, self.wants_log_prob = steps, check, wants_log_prob
        self._graphs: dict[object, tuple[Graphs, torch.device]] = {}
        self._agents: dict[tuple[Graphs, AgentGroup], AgentRows] = {}
        self._encoded: dict[tuple[Graphs, nn.Module, bool], Encoded] = {}

    def agents(self, trunk: Trunk) -> AgentRows:
        """The agents of the trunk's group, in the graphs as the trunk sees them."""
        graphs, home = self._read_graphs(trunk)
        key = graphs, trunk.group
        if key not in self._agents:
            self._agents[key] = AgentRows.from_steps(self.steps, *key, check=self._check, home=home)
        return self._agents[key]

    def encoded(self, trunk: Trunk) -> Encoded:
        graphs, _ = self._read_graphs(trunk)
        key = graphs, trunk.encoder, torch.is_grad_enabled()
        if key not in self._encoded:
            self._encoded[key] = trunk.encode(graphs)
        return self._encoded[key]

    def _read_graphs(self, trunk: Trunk) -> tuple[Graphs, torch.device]:
        """The graphs on the trunk's device, and the device that they came from."""
        env_schema, device = trunk.env_schema, trunk.mix.weight.device
        key = _view_of(env_schema.graph, env_schema.key, device)
        if key not in self._graphs:
            try:
                graphs = env_schema.read_graphs(self.steps, check=self._check)
            except MissingFieldError as error:
                error.add_note("The module was built for an env with another graph spec.")
                raise
            self._graphs[key] = graphs.to(device), graphs.device
        return self._graphs[key]


def _view_of(schema: GraphSchema, key: Key, device: torch.device) -> object:
    """Networks with equal views read the same graphs."""
    return frozenset(schema.keys), key, device


def with_known_graphs(steps: TensorDictBase, key: Key, graphs: Graphs) -> FlatSteps:
    """Steps to act on, whose graphs under ``key`` need not be read again."""
    flat = FlatSteps(steps, wants_log_prob=False)
    flat._graphs[_view_of(graphs.schema, key, graphs.device)] = graphs, graphs.device
    return flat


class GraphModule(TensorDictModuleBase, abc.ABC):
    """The base of our TensorDict modules, and the one reader of TorchRL's exploration mode."""

    @torch.compiler.disable  # each batch has other shapes, and our loops are compiled already
    def forward(self, tensordict: TensorDictBase) -> TensorDictBase:
        if (written := call_unmapped(self, tensordict)) is not None:
            return written
        explore = interaction_type() in (None, InteractionType.RANDOM)
        return self.write(FlatSteps(tensordict), explore).steps

    @abc.abstractmethod
    def write(self, flat: FlatSteps, explore: bool | None) -> FlatSteps:
        """Set the ``out_keys``. Returns the steps that the next module should read."""


def call(module: PolicyLike, flat: FlatSteps, explore: bool | None) -> FlatSteps:
    """Run any module or function in eval mode, and change no mode that another thread can see.

    Ours share the work in ``flat``, and are told how to choose. With None for ``explore``, each
    of ours chooses as it validated best, and any other is greedy.
    """
    is_unchanged = getattr(type(module), "forward", None) is GraphModule.forward
    with eval_view(module) as view:
        if is_unchanged and isinstance(view, GraphModule) and not has_hooks(view):
            return view.write(flat, explore)
        mode = InteractionType.RANDOM if explore else InteractionType.DETERMINISTIC
        with set_interaction_type(mode, thread_local=True):
            return FlatSteps(_written_by(view, flat.steps))


def _written_by(policy: PolicyLike, steps: TensorDictBase) -> TensorDictBase:
    """A first rule is often written for one plain graph, so its errors say what a policy is."""
    contract = "A policy takes a batch of steps as a TensorDict, sets the actions, and returns it."
    try:
        written = policy(steps)
    except Exception as error:
        if not isinstance(policy, nn.Module):
            error.add_note(contract)
        raise
    if not isinstance(written, TensorDictBase):
        raise InputError(f"The policy returned a {type(written).__name__}. {contract}")
    return written


def in_keys_of(policy: PolicyLike) -> Collection[NestedKey]:
    """What a TensorDict module reads. A plain function does not say."""
    return getattr(policy, "in_keys", ())


def device_of(policy: PolicyLike) -> torch.device | None:
    """Where a policy's weights are, if it has any."""
    parameter = next(policy.parameters(), None) if isinstance(policy, nn.Module) else None
    return None if parameter is None else parameter.device
