"""Build networks from the user's options: new ones for an algorithm, and stored ones again."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from typing import Any, Literal

import torch
from tensordict.nn import TensorDictModuleBase
from torch import nn

from graphrl.agents.core import AgentGroup
from graphrl.agents.schema import EnvSchema, SingleAgent, hide
from graphrl.policy.actor import GraphActor
from graphrl.policy.distributions import SquashedNormal
from graphrl.policy.fields import FieldReader
from graphrl.policy.gnn.encoder import GraphEncoder, current_defaults
from graphrl.policy.heads import HeadFactory
from graphrl.policy.policy import PolicyConfig
from graphrl.policy.probing import modules_in, opening_stored, require_by_name
from graphrl.policy.scaling import FeatureScaler
from graphrl.policy.trunk import ReadoutFactory, Trunk
from graphrl.policy.values import GraphContinuousQ, GraphCritic, GraphQ, MonotonicMixer, SumMixer
from graphrl.settings import as_names, checked, parameters_of, require_known
from graphrl.specs.graph import BaseGraphSpec

EncoderChoice = Mapping[str, Any] | Callable[[BaseGraphSpec], nn.Module] | None


@dataclass(frozen=True)
class NetworkOptions:
    """What the user chose for the networks, as ``train`` takes it."""

    encoder: EncoderChoice = None
    heads: Mapping[str, HeadFactory] | None = None
    readout: ReadoutFactory | None = None
    normal: type[SquashedNormal] = SquashedNormal

    def __post_init__(self) -> None:
        if isinstance(self.encoder, nn.Module):
            raise TypeError(
                "encoder must be a dict of GraphEncoder's arguments, or a function from the graph "
                "spec to a new module, such as lambda spec: MyGNN(); got a module."
            )
        require_by_name(self.heads, "heads", "{'action': MyHead}")
        object.__setattr__(self, "encoder", _with_sorted_names(self.encoder))


def _with_sorted_names(encoder: object) -> object:
    """So that a run stores the names, and compares equal, however they were listed."""
    if not isinstance(encoder, Mapping):
        return encoder
    settings = {key: _with_sorted_names(value) for key, value in encoder.items()}  # also by group
    for key in ("static", "derived"):
        if isinstance(settings.get(key), list | tuple | set):
            settings[key] = list(as_names(settings[key], key))
    return settings


class Networks:
    """Makes networks for an env, from what the user passed to ``train``. Algorithms are given one.

    Networks with the same ``share`` name use one encoder. There is one for all groups, or one for
    each if the algorithm's ``shared_groups`` is false. With None a network gets its own. So does a
    group for which the user chose another encoder, and an actor that does not see every field.

    Attributes:
        groups: the env's groups of agents, but for the fixed ones. A single agent is one group.
        env_schema: stands in for the env in :func:`set_keys` and in graphrl's modules.
        readout: the user's ``readout``, or None.
        device: where the learner is moved once it is made.
        normalize: the user's ``normalize``. Unless it is False, the networks scale their
            inputs, with statistics that the trainer keeps up to date.

    Examples:
        >>> class TwoCritics(gr.Learner):
        ...     def __init__(self, algorithm, networks, actors):
        ...         super().__init__(algorithm, actors)
        ...         (group,) = networks.groups
        ...         self.cheap = networks.critic(group, share="policy")  # with the policy's encoder
        ...         self.separate = networks.critic(group)
    """

    def __init__(
        self,
        env_schema: EnvSchema,
        options: NetworkOptions,
        shared_groups: bool,
        device: torch.device | str = "cpu",
        normalize: bool | None = False,
        fixed: Collection[str] = (),
    ) -> None:
        self.normalize, self.env_schema = normalize, env_schema
        self.groups = tuple(group for group in env_schema.groups if group.name not in fixed)
        self.device, self.readout = torch.device(device), options.readout
        self._options, self._shared_groups = options, shared_groups
        self._shared: dict[tuple[str, frozenset[str]], dict[str | None, nn.Module]] = {}
        self._common, self._by_group = _split_by_group(options.encoder, env_schema)

    def encoder(self, group: AgentGroup, *, share: str | None = None) -> nn.Module:
        """A module from a PyG batch to node embeddings, for a network of your own."""
        return self._encoder(self.env_schema, group, share)

    def _encoder(self, view: EnvSchema, group: AgentGroup, share: str | None) -> nn.Module:
        if share is None:
            return self._new_encoder(view, group.name)
        if (share, view.hidden) not in self._shared:
            names = [member.name for member in self.groups]
            alike = [n for n in names if self._shared_groups and n not in self._by_group]
            made = dict.fromkeys(alike, self._new_encoder(view, alike[0])) if alike else {}
            made |= {name: self._new_encoder(view, name) for name in names if name not in made}
            self._shared[share, view.hidden] = made
        return self._shared[share, view.hidden][group.name]

    def _new_encoder(self, view: EnvSchema, group: str | None) -> nn.Module:
        choice = self._by_group.get(group, self._common)
        encoder = _make_encoder(choice, view)
        if type(encoder) is GraphEncoder:  # the trunk scales for any other class
            self._scale_inputs(encoder.fields)
        return encoder

    def _scale_inputs(self, reader: FieldReader | Trunk) -> None:
        if self.normalize is not False:
            reader.normalize()

    def actor(
        self,
        group: AgentGroup,
        *,
        share: str | None = "policy",
        memory: bool = False,
        critic_only: Collection[str] = (),
    ) -> GraphActor:
        """A new :class:`GraphActor`, which does not read the fields named in ``critic_only``."""
        view = hide(self.env_schema, critic_only)
        actor = GraphActor(
            view,
            group=group.name,
            encoder=self._encoder(view, group, share),
            memory=memory,
            heads=self._options.heads,
            readout=self.readout,
            normal=self._options.normal,
        )
        self._scale_inputs(actor.network.trunk)
        return actor

    def critic(
        self,
        group: AgentGroup,
        *,
        share: str | None = None,
        centralized: bool = True,
        pooling: Literal["mean", "sum"] = "mean",
    ) -> GraphCritic:
        """A new :class:`GraphCritic`."""
        critic = GraphCritic(
            self.env_schema,
            group=group.name,
            encoder=self.encoder(group, share=share),
            centralized=centralized,
            pooling=pooling,
            readout=self.readout,
        )
        self._scale_inputs(critic.trunk)
        return critic

    def q(self, group: AgentGroup, *, share: str | None = None) -> GraphQ:
        """A new :class:`GraphQ`."""
        q = GraphQ(
            self.env_schema,
            group=group.name,
            encoder=self.encoder(group, share=share),
            heads=self._options.heads,
            readout=self.readout,
        )
        self._scale_inputs(q.network.trunk)
        return q

    def continuous_q(self, group: AgentGroup) -> GraphContinuousQ:
        """A new :class:`GraphContinuousQ`."""
        q = GraphContinuousQ(
            self.env_schema, group=group.name, encoder=self.encoder(group), readout=self.readout
        )
        self._scale_inputs(q.trunk)
        return q

    def mixer(self, group: AgentGroup) -> MonotonicMixer:
        """QMIX's mixer. ``mixer(flat, agents, values)`` gives the team's value in each step."""
        mixer = MonotonicMixer(self._whole_graph_trunk(group), group)
        self._scale_inputs(mixer.own_features)
        return mixer

    def sum_mixer(self, group: AgentGroup) -> SumMixer:
        """VDN's mixer, which is called as :meth:`mixer`'s is."""
        return SumMixer(self._whole_graph_trunk(group))

    def _whole_graph_trunk(self, group: AgentGroup) -> Trunk:
        trunk = Trunk(self.env_schema, SingleAgent(()), self.encoder(group), readout=self.readout)
        self._scale_inputs(trunk)
        return trunk


def _split_by_group(
    choice: EncoderChoice, env_schema: EnvSchema
) -> tuple[EncoderChoice, dict[str | None, EncoderChoice]]:
    """The encoder that groups have in common, and that of each group that has an entry."""
    if not isinstance(choice, Mapping):
        return choice, {}
    settings, groups = parameters_of(GraphEncoder), [g.name for g in env_schema.slot_groups]
    common = {key: value for key, value in choice.items() if key in settings}
    by_group: dict[str | None, EncoderChoice] = {}
    for name in choice.keys() - common.keys():
        require_known(name, [*settings, *groups], "encoder key")
        entry = choice[name]
        if isinstance(entry, nn.Module) or not (isinstance(entry, Mapping) or callable(entry)):
            raise TypeError(
                f"encoder[{name!r}] must be a dict of GraphEncoder's arguments, or a function from "
                f"the graph spec to a new module; got {entry!r:.60}."
            )
        by_group[name] = entry if callable(entry) else {**common, **entry}
    return common, by_group


def _make_encoder(choice: EncoderChoice, view: EnvSchema) -> nn.Module:
    """Settings that name a field which the ``view`` hides are left out."""
    if callable(choice):
        return choice(view.spec)
    settings = checked(GraphEncoder, choice or {}, "encoder")
    if fields := settings.get("fields"):
        settings["fields"] = {name: fields[name] for name in fields if name not in view.hidden}
    if static := settings.get("static"):
        names = as_names(static, "static")
        settings["static"] = [name for name in names if name not in view.hidden] or ["edge_index"]
    return GraphEncoder(view.spec, **current_defaults(view.has_private_nodes) | settings)


@opening_stored()
def build_actor(
    config: PolicyConfig, options: NetworkOptions, encoder: nn.Module | None = None
) -> TensorDictModuleBase:
    """An untrained actor of this form. ``options`` has the user's code that it needs.

    Pass the ``encoder`` of another group to share it.
    """
    view = hide(config.schema, config.critic_only)
    if encoder is None:
        choice = config.encoder if options.encoder is None else options.encoder
        common, by_group = _split_by_group(choice, config.schema)
        encoder = _make_encoder(by_group.get(config.group, common), view)
    parts: dict[str, Any] = {"encoder": encoder, "heads": options.heads, "readout": options.readout}
    if config.kind == "q":
        return GraphQ(view, group=config.group, **parts).policy()
    return GraphActor(
        view, group=config.group, memory=config.memory, normal=options.normal, **parts
    )


def normalization_of(module: nn.Module) -> bool | None:
    """The ``normalize`` with which ``train`` makes a policy that scales what this one does."""
    scalers = modules_in(module, FeatureScaler)
    return None if any(any(map(scaler.is_scaled, scaler.rows)) for scaler in scalers) else False
