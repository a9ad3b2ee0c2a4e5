"""Where an algorithm gets its networks."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal

import torch
from tensordict.nn import TensorDictModuleBase
from torch import nn

from graphrl.actions.env_schema import EnvSchema
from graphrl.modules.actor import GraphActor
from graphrl.modules.critic import GraphCritic
from graphrl.modules.field_modules import FieldModules
from graphrl.modules.gnn.encoder import GraphEncoder
from graphrl.modules.heads import HeadFactory
from graphrl.modules.mixers import MonotonicMixer
from graphrl.modules.pooling import ReadoutFactory
from graphrl.modules.probing import build
from graphrl.modules.q import ContinuousQ, GraphQ
from graphrl.modules.reuse import Together
from graphrl.modules.trunk import Trunk
from graphrl.settings import checked
from graphrl.specs.graph import BaseGraphSpec
from graphrl.specs.groups import AgentGroup

EncoderChoice = Mapping[str, Any] | Callable[[BaseGraphSpec], nn.Module] | None


@dataclass(frozen=True)
class NetworkOptions:
    """What the user chose for the networks, as ``train`` takes it."""

    encoder: EncoderChoice = None
    heads: Mapping[str, HeadFactory] | None = None
    readout: ReadoutFactory | None = None

    def __post_init__(self) -> None:
        if isinstance(self.encoder, nn.Module):
            raise TypeError(
                "encoder must be a dict of GraphEncoder's arguments, or a function from the graph "
                "spec to a new module, such as lambda spec: MyGNN(); got a module."
            )
        if not isinstance(self.heads, Mapping | None):
            raise TypeError(f"heads must be a dict such as {{'action': MyHead}}: {self.heads!r}.")


class Networks:
    """Makes networks for an env, from what the user passed to ``train``. Algorithms are given one.

    Networks with the same ``share`` name use one encoder. There is one for all groups, or one for
    each if the algorithm's ``shared_groups`` is false. With None a network gets its own.

    Attributes:
        groups: the env's groups of agents. A single agent is one group.
        env_schema: stands in for the env in :func:`set_keys` and in graphrl's modules.
        readout: the user's ``readout``, or None.
        device: where the learner is moved once it is made.
        normalize: the user's ``normalize``. Unless it is False, the networks scale their float
            inputs, with statistics that the trainer keeps up to date.
    """

    def __init__(
        self,
        env_schema: EnvSchema,
        options: NetworkOptions,
        shared_groups: bool,
        device: torch.device | str = "cpu",
        normalize: bool | None = False,
    ) -> None:
        self.normalize = normalize
        self.env_schema, self.groups = env_schema, env_schema.groups
        self.device, self._readouts_made = torch.device(device), 0
        self.readout = (
            None if options.readout is None else partial(self._new_readout, options.readout)
        )
        self._options, self._shared_groups = options, shared_groups
        self._shared: dict[str, dict[AgentGroup, nn.Module]] = {}

    def encoder(self, group: AgentGroup, *, share: str | None = None) -> nn.Module:
        """A module from a PyG batch to node embeddings, for a network of your own."""
        if share is None:
            return self._new_encoder()
        if share not in self._shared:
            if self._shared_groups:
                self._shared[share] = dict.fromkeys(self.groups, self._new_encoder())
            else:
                self._shared[share] = {own: self._new_encoder() for own in self.groups}
        return self._shared[share][group]

    def _new_readout(self, factory: ReadoutFactory, width: int) -> nn.Module:
        self._readouts_made += 1
        return build(factory, "readout", width=width)

    def _new_encoder(self) -> nn.Module:
        choice, spec = self._options.encoder, self.env_schema.spec
        if callable(choice):
            encoder = choice(spec)
        else:
            encoder = GraphEncoder(spec, **checked(GraphEncoder, choice or {}, "encoder"))
        # A function may return a trained encoder. The trunk scales for any other class.
        if type(encoder) is GraphEncoder and (self.normalize or not callable(choice)):
            self._scale_inputs(encoder.fields)
        return encoder

    def _scale_inputs(self, reader: FieldModules | Trunk | MonotonicMixer) -> None:
        if self.normalize is not False:
            reader.normalize(users_code=bool(self.normalize))

    def actor(
        self, group: AgentGroup, *, share: str | None = "policy", memory: bool = False
    ) -> GraphActor:
        """A new :class:`GraphActor`."""
        actor = GraphActor(
            self.env_schema,
            group=group.name,
            encoder=self.encoder(group, share=share),
            memory=memory,
            heads=self._options.heads,
            readout=self.readout,
        )
        self._scale_inputs(actor.trunk)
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
        self._scale_inputs(q.trunk)
        return q

    def _continuous_q(self, group: AgentGroup) -> ContinuousQ:
        q = ContinuousQ(self.env_schema, group, self.encoder(group), self.readout)
        self._scale_inputs(q.trunk)
        return q

    def _mixer(self, group: AgentGroup) -> MonotonicMixer:
        mixer = MonotonicMixer(self.env_schema, group, self.encoder(group), readout=self.readout)
        self._scale_inputs(mixer)
        return mixer


def join_actors(actors: Sequence[TensorDictModuleBase]) -> TensorDictModuleBase:
    """One policy from the actor of each group."""
    return actors[0] if len(actors) == 1 else Together(*actors)
