"""Observations and actions of an env that someone else steps, as a controller gets them."""

from __future__ import annotations

import abc
import copy
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

import networkx as nx
import torch
from torch_geometric.data.data import BaseData
from torchrl.envs import EnvBase

from graphrl.agents.schema import EnvSchema, hide
from graphrl.envs.declaration import Declaration, arguments_of
from graphrl.envs.episode import EpisodeReader
from graphrl.envs.graph_env import GraphEnv, gather, scatter_actions
from graphrl.envs.protocol import HasInnerEnv, Observation
from graphrl.envs.stepper import Actions, Observed


class BareStep(NamedTuple):
    """What the wrapped env's ``reset`` (then ``first`` is true) or ``step`` returned."""

    seen: Any
    info: Any
    terminated: Any
    truncated: Any
    first: bool


class Adapter(GraphEnv, HasInnerEnv):
    """Translates for the wrapped env, also while someone else steps that."""

    @property
    def env_schema(self) -> EnvSchema:
        return self._declared.env_schema

    @abc.abstractmethod
    def read_bare(self, step: BareStep, hidden: Collection[str]) -> Observation | None:
        """Without the agents that have ended, or None if it is the turn of such a one.

        The ``hidden`` fields are not needed, and may be missing.
        """

    @abc.abstractmethod
    def bare_action(self, action: Any) -> Any:
        """What ``act`` would get for the latest observation, as the wrapped env takes it."""


class Situation(NamedTuple):
    """One checked observation, and the reader that knows its labels and slots."""

    observed: Observed
    reader: EpisodeReader


class SituationReader:
    """Reads observations with any number of agents, with the checks of a ``GraphEnv``.

    Args:
        source: the env that makes them, or else its schema.
        hidden: the fields that they may lack.
    """

    def __init__(self, source: EnvBase | EnvSchema, hidden: Collection[str]) -> None:
        if isinstance(source, EnvSchema):
            arguments = arguments_of(source)
            self._declared = Declaration(source.spec, **arguments, extras=None, max_steps=None)
        else:
            self._declared = copy.copy(source._declared)
        self._declared.env_schema = hide(self._declared.env_schema, hidden)
        self._adapter = source if isinstance(source, Adapter) else None

    def read(self, step: BareStep) -> Situation | None:
        """None if an adapted env asks an agent that has ended for its action."""
        reader = EpisodeReader(self._declared)
        if self._adapter is None:
            ends = (False if end is None else end for end in (step.terminated, step.truncated))
            reader.read_alone(self._as_observation(step), *ends)
        elif (seen := self._adapter.read_bare(step, self._declared.env_schema.hidden)) is not None:
            reader.read_alone(seen)
        else:
            return None
        observed = gather([reader], torch.Size())
        if self._declared.checks:
            observed.require_options()
        return Situation(observed, reader)

    def answer(self, situation: Situation, actions: Actions) -> Any:
        """Legal actions of some or all groups, as ``act`` or the wrapped env would get them."""
        (action,) = scatter_actions([situation.reader], situation.observed, actions)
        return action if self._adapter is None else self._adapter.bare_action(action)

    def _as_observation(self, step: BareStep) -> Observation:
        if step.info is not None:
            raise TypeError("info is for an adapted env. Pass that to Controller as env.")
        if isinstance(step.seen, Observation):
            return step.seen
        if self._declared.agents or not isinstance(step.seen, Mapping | BaseData | nx.Graph):
            raise TypeError(
                f"Expected a gr.Observation, got a {type(step.seen).__name__}. Agents need "
                "gr.Observation(graph, {id: node}). For a bare Gymnasium or PettingZoo env's "
                "observations, pass the adapted env to Controller."
            )
        return Observation(step.seen)
