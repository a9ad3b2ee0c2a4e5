"""What a run keeps of its fixed groups: their networks, so that it needs no other folder."""

from __future__ import annotations

import os
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from tensordict.nn import TensorDictModuleBase
from torch import nn

from graphrl.agents.groups import AgentGroup
from graphrl.agents.schema import EnvSchema
from graphrl.algorithms.networks import NetworkOptions, Networks
from graphrl.envs.random_policy import RandomPolicy
from graphrl.inference.fixed import RANDOM, FixedActor
from graphrl.policy.actor import GraphActor
from graphrl.policy.q import EpsilonGreedy
from graphrl.runs.actors import build_actor, describe_actor, describe_encoders, form_of
from graphrl.runs.agreement import Fingerprints, fingerprints_of
from graphrl.runs.migrations import Checkpoint
from graphrl.runs.names import CUSTOM, import_path
from graphrl.runs.state import Tensors, add_prefix, strip_prefix


def name_in_config(given: object) -> str:
    """``"random"``, a folder or ``module:function``, if one of these gives the policy again."""
    if isinstance(given, RandomPolicy):
        return RANDOM
    if not callable(given):
        given = getattr(given, "path", given)  # that of a run
    if isinstance(given, str | os.PathLike):
        return os.fspath(given)
    return import_path(given) or CUSTOM


def fixed_fingerprints(actors: Sequence[FixedActor]) -> Fingerprints:
    prints: Fingerprints = {}
    for actor in actors:
        source: Any = actor.policy
        if isinstance(source, nn.Module):
            source = [type(source), source.state_dict()]
        prints |= fingerprints_of(f"fixed.{actor.group.name}", source)
    return prints


def dump_fixed(
    actors: Sequence[FixedActor], env_schema: EnvSchema
) -> tuple[dict[str, Any], Tensors]:
    """For each group ``"random"``, a network's description, or None for code. And the weights."""
    described, weights = {}, Tensors()
    for actor in actors:
        name = str(actor.group.name)
        described[name] = _describe(actor, env_schema)
        if isinstance(described[name], dict):
            weights |= add_prefix(f"fixed.{name}", strip_prefix("policy", actor.state_dict()))
    return described, weights


def _describe(actor: FixedActor, env_schema: EnvSchema) -> Any:
    policy = actor.policy
    if isinstance(policy, RandomPolicy):
        return RANDOM
    if not isinstance(policy, GraphActor | EpsilonGreedy):
        return None
    network = policy.q if isinstance(policy, EpsilonGreedy) else policy
    if (encoder := describe_encoders([network.trunk])) is None:
        return None
    described = describe_actor(network) | {"encoder": encoder}
    # A user's heads or readout show in the form.
    same = form_of(_build(described, actor.group, env_schema)) == form_of(policy)
    return described if same else None


def _build(
    described: Mapping[str, Any], group: AgentGroup, env_schema: EnvSchema
) -> TensorDictModuleBase:
    networks = Networks(env_schema, NetworkOptions(described["encoder"]), shared_groups=True)
    with torch.random.fork_rng(devices=[]), warnings.catch_warnings(action="ignore"):
        return build_actor(described, networks, group)  # its own run gave the warnings


def load_fixed(stored: Checkpoint, env_schema: EnvSchema) -> list[FixedActor]:
    actors = []
    for name, described in stored.header["fixed"].items():
        group, policy = env_schema.group(name), None
        if described == RANDOM:
            policy = RandomPolicy(replace(env_schema, groups=(group,)))
        elif described is not None:
            policy = _build(described, group, env_schema)
            weights = strip_prefix(f"fixed.{name}", stored.tensors)
            policy.load_state_dict(stored.complete(weights, policy.state_dict()))
        actors.append(FixedActor(env_schema, group, policy))
    return actors
