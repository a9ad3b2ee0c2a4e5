"""Store actors as their configs and weights, and build them again without an algorithm.

In a checkpoint's header, an *entry* describes the actor of one group:

- ``group``: its name;
- ``weights``: the prefix of its tensors;
- ``config``: its ``PolicyConfig``, or None if only a user's code can build it;
- ``encoder``: a number, which is the same for the groups that share their encoder.
"""

from __future__ import annotations

import warnings
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from tensordict.nn import TensorDictModuleBase, TensorDictSequential
from torch import nn

from graphrl.agents.as_json import dump_env_schema
from graphrl.agents.schema import EnvSchema
from graphrl.envs.base import RandomPolicy
from graphrl.errors import InputError
from graphrl.inference.fixed import RANDOM, FixedActor, seats_named
from graphrl.policy.actor import Actors, GraphActor
from graphrl.policy.distributions import SquashedNormal
from graphrl.policy.gnn.encoder import GraphEncoder, current_defaults
from graphrl.policy.networks import NetworkOptions, build_actor
from graphrl.policy.policy import PolicyConfig, policies_in
from graphrl.policy.probing import has_hooks, modules_in
from graphrl.policy.values import GraphQ, QActor
from graphrl.runs.checkpoint import (
    Checkpoint,
    Tensors,
    add_prefix,
    first_difference,
    weight_difference,
)
from graphrl.runs.migrations import NORMALS

Entry = dict[str, Any]


def actors_in(policy: object) -> list[TensorDictModuleBase]:
    """The actor of each group in a policy or a list of them. A ``GraphQ`` acts greedily."""
    if isinstance(policy, Actors):
        policy = list(policy.members.values())
    elif isinstance(policy, TensorDictSequential):
        policy = list(policy.module)
    if isinstance(policy, list | tuple):
        return [actor for member in policy for actor in actors_in(member)]
    return [policy.policy() if isinstance(policy, GraphQ) else policy]


def describe_policy(
    policy: nn.Module, actors: Mapping[str | None, nn.Module], env_schema: EnvSchema
) -> dict[str, Any]:
    """The entries of a header that can be read off a policy."""
    normals = {network.config.normal for network in policies_in(policy)}
    encoders = list(modules_in(policy, GraphEncoder))
    return {
        "schema": dump_env_schema(env_schema),
        "actors": _entries(policy, actors, "policy"),
        "normal": min(normals - {SquashedNormal.name}, default=SquashedNormal.name),
        "encoder_defaults": encoders[0].defaults if encoders else current_defaults(),
        "fixed": {},
    }


def _entries(policy: nn.Module, actors: Mapping[str | None, nn.Module], prefix: str) -> list[Entry]:
    paths = {module: name for name, module in policy.named_modules(prefix=prefix)}
    entries: list[Entry] = []
    encoders: dict[nn.Module, int] = {}
    for group, actor in actors.items():
        entry = {"group": group, "weights": paths.get(actor, prefix), "config": None}
        if type(actor) in (GraphActor, QActor):
            (network,) = policies_in(actor)
            number = encoders.setdefault(network.trunk.encoder, len(encoders))
            entry |= {"config": network.config.to_json(), "encoder": number}
        entries.append(entry)
    return entries


def encoder_settings(entries: Sequence[Entry]) -> dict[str, Any] | None:
    """The ``encoder`` argument of ``train`` that makes theirs; None if one has a user's code."""
    by_group = {str(e["group"]): e["config"] and e["config"]["encoder"] for e in entries}
    if None in by_group.values():
        return None
    first = next(iter(by_group.values()))
    common = {key: value for key, value in first.items() if key != "static" or value}
    return common | {name: settings for name, settings in by_group.items() if settings != first}


def build_actors(entries: Sequence[Entry], options: NetworkOptions) -> list[TensorDictModuleBase]:
    """Untrained actors. This draws nothing from the global generator."""
    actors = []
    encoders: dict[int, nn.Module] = {}
    with torch.random.fork_rng(devices=[]):
        for entry in entries:
            config = PolicyConfig.from_json(entry["config"])
            with_normal = replace(options, normal=NORMALS[config.normal])
            actors.append(build_actor(config, with_normal, encoders.get(entry["encoder"])))
            encoders[entry["encoder"]] = policies_in(actors[-1])[0].trunk.encoder
    return actors


def rebuild(entries: Sequence[Entry], options: NetworkOptions) -> list[TensorDictModuleBase] | None:
    """What loading would build, or None if it would lack code. The originals gave any warnings."""
    for entry in entries:
        if entry["config"] is None or (entry["config"]["encoder"] or options.encoder) is None:
            return None
    with warnings.catch_warnings(action="ignore"):
        return build_actors(entries, options)


def is_rebuilt(
    actors: Sequence[nn.Module], entries: Sequence[Entry], options: NetworkOptions
) -> bool:
    """Whether loading gives these actors again. A user may have changed one after it was built."""
    rebuilt = rebuild(entries, options)
    if rebuilt is None:
        return False
    for actor, twin in zip(actors, rebuilt, strict=True):
        hooks = [list(map(has_hooks, side.modules())) for side in (actor, twin)]
        if form_difference(actor, twin) or hooks[0] != hooks[1]:
            return False
    return True


def form_of(module: nn.Module) -> dict[str, str]:
    """The class and settings of each submodule."""
    return {
        name: f"{type(member).__name__}({member.extra_repr()})"
        for name, member in module.named_modules(remove_duplicate=False)
        if member is not module
    }


def form_difference(original: nn.Module, built: nn.Module) -> str | None:
    of_modules = first_difference(form_of(original), form_of(built), "the module {!r}")
    return of_modules or weight_difference(original.state_dict(), built.state_dict())


def load_actor(actor: nn.Module, stored: Checkpoint, entry: Entry, source: object) -> None:
    weights = stored.weights(entry["weights"], actor)
    if difference := weight_difference(weights, actor.state_dict()):
        raise InputError(
            f"The weights in {source} do not fit this encoder or these heads: {difference}. Pass "
            "all that train got for them."
        )
    actor.load_state_dict(weights)


def dump_fixed(actors: Sequence[FixedActor]) -> tuple[dict[str, Entry | str | None], Tensors]:
    """For each fixed group ``"random"``, an entry, or None for code. And the networks' weights."""
    players: dict[str, Entry | str | None] = {}
    weights = Tensors()
    for actor in actors:
        name, policy = actor.name, actor.policy
        players[name] = RANDOM if isinstance(policy, RandomPolicy) else None
        if isinstance(policy, nn.Module):
            (entry,) = _entries(policy, {actor.group.name: policy}, f"fixed.{name}")
            if is_rebuilt([policy], [entry], NetworkOptions()):
                players[name] = entry
                weights |= add_prefix(entry["weights"], policy.state_dict())
    return players, weights


def load_fixed(stored: Checkpoint) -> list[FixedActor]:
    actors, env_schema = [], stored.env_schema
    for name, player in stored.header["fixed"].items():
        (group, seats), policy = seats_named(name, env_schema), None
        if player == RANDOM:
            policy = RandomPolicy(replace(env_schema, groups=(group,)))
        elif player is not None:
            with warnings.catch_warnings(action="ignore"):  # its own run gave them
                (policy,) = build_actors([player], NetworkOptions())
            load_actor(policy, stored, player, f"fixed.{name}")
        actors.append(FixedActor(env_schema, group, policy, seats))
    return actors
