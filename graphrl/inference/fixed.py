"""Policies for groups that do not learn, such as opponents."""

from __future__ import annotations

import copy
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Self

import torch
from tensordict import TensorDictBase
from tensordict.nn import TensorDictModuleBase
from torch import nn

from graphrl.agents.as_json import require_fit
from graphrl.agents.core import AgentGroup
from graphrl.agents.schema import EnvSchema
from graphrl.envs.base import RandomPolicy
from graphrl.errors import InputError
from graphrl.policy.actor import Actors, join_actors, members_of
from graphrl.policy.policy import policies_in
from graphrl.policy.steps import FlatSteps, GraphModule, PolicyLike, call, in_keys_of
from graphrl.settings import require_known
from graphrl.specs.fields import as_key

RANDOM = "random"


class FixedActor(GraphModule):
    """Takes one group's action from a policy, which stays in eval mode and gets no gradient.

    Attributes:
        policy: None in a loaded run, if it was code.
    """

    def __init__(self, env_schema: EnvSchema, group: AgentGroup, policy: PolicyLike | None) -> None:
        super().__init__()
        self.group, self.policy = group, policy
        self.in_keys = [] if policy is None else list(in_keys_of(policy))
        if policy is not None and not self.in_keys:  # a function may read anything
            self.in_keys = env_schema.in_keys(group)
        self.out_keys = [group.key("action", *part.path) for part in group.parts]
        if group.key("next_memory") in self.in_keys:
            self.out_keys += [group.key("memory"), group.key("next_memory")]
        self.requires_grad_(False).eval()

    def train(self, mode: bool = True) -> Self:
        return super().train(False)

    @torch.no_grad()
    def write(self, flat: FlatSteps, explore: bool | None) -> FlatSteps:
        name = self.group.name
        if self.policy is None:
            raise InputError(
                f"The fixed policy of group {name!r} was code, which a run does not hold. Pass "
                f"fixed={{{name!r}: ...}} to load_run or evaluate."
            )
        shown = FlatSteps(flat.steps.exclude(self.group.key("action")).copy(), wants_log_prob=False)
        written = call(self.policy, shown, explore).steps
        for key in self.out_keys:
            if not isinstance(written, TensorDictBase) or written.get(key, None) is None:
                raise InputError(
                    f"The fixed policy of group {name!r} must set step[{key}] and return the step."
                )
            flat.steps.set(key, written.get(key))
        return flat


def require_fixed_groups(fixed: object, env_schema: EnvSchema) -> None:
    if not isinstance(fixed, Mapping):
        raise InputError(
            f"fixed must be a dict by group, such as {{'prey': 'random'}}; got {fixed!r:.60}."
        )
    if fixed and not env_schema.slot_groups:
        raise InputError("fixed is for envs with groups of agents; this one has a single agent.")
    for name in fixed:
        require_known(name, [group.name for group in env_schema.slot_groups], "group in fixed:")


def make_fixed_actors(fixed: Mapping[str, object], env_schema: EnvSchema) -> list[FixedActor]:
    """In the order of the env's groups. A network is copied, so that nothing can change it."""
    require_fixed_groups(fixed, env_schema)
    return [
        FixedActor(env_schema, group, _policy_for(group, fixed[group.name], env_schema))
        for group in env_schema.slot_groups
        if group.name in fixed
    ]


def _policy_for(group: AgentGroup, player: object, env_schema: EnvSchema) -> PolicyLike | None:
    if isinstance(player, RandomPolicy) or (isinstance(player, str) and player == RANDOM):
        return RandomPolicy(replace(env_schema, groups=(group,)))
    if not callable(player):
        player = getattr(player, "policy", player)  # that of a run
    if not callable(player) or isinstance(player, type):
        raise TypeError(
            f"fixed[{group.name!r}] must be 'random', a run, a policy, or a function that writes "
            f"the group's action into a step; got {player!r:.60}. Open a folder with load_run."
        )
    if not isinstance(player, nn.Module):
        return player
    for network in policies_in(player):
        require_fit(network.env_schema, env_schema, f"fixed[{group.name!r}]")
    acting = [actor for actor in members_of(player) if group.name in groups_of(actor, env_schema)]
    if not acting:
        raise InputError(
            f"fixed[{group.name!r}] acts for {groups_of(player, env_schema)}, and not for "
            f"{group.name!r}."
        )
    actor = acting[-1]
    if isinstance(actor, FixedActor):
        if actor.policy is None:
            raise InputError(
                f"fixed[{group.name!r}] is a run that played that group with code. Pass that code."
            )
        return _policy_for(group, actor.policy, env_schema)
    return copy.deepcopy(actor)


def groups_of(policy: object, env_schema: EnvSchema) -> list[str | None]:
    """The groups that a policy acts for: all, if it does not say what it writes."""
    written = set(map(as_key, getattr(policy, "out_keys", ())))
    return [
        group.name
        for group in env_schema.groups
        if not written
        or as_key(group.key("action")) in written
        or as_key(group.key("action", *group.parts[0].path)) in written
    ]


def with_fixed(policy: PolicyLike, fixed: Sequence[FixedActor]) -> TensorDictModuleBase:
    """``policy``, with the ``fixed`` actors beside its own or in their place."""
    if not fixed:
        return policy
    taken = {actor.group.name for actor in fixed}

    def is_replaced(member: object) -> bool:
        written = {as_key(key)[0] for key in getattr(member, "out_keys", ())}
        return bool(written) and written <= taken

    return Actors([*(actor for actor in members_of(policy) if not is_replaced(actor)), *fixed])


def fixed_groups(actors: Iterable[object]) -> list[str | None]:
    return [actor.group.name for actor in actors if isinstance(actor, FixedActor)]


def without_fixed(policy: PolicyLike) -> PolicyLike:
    """Undo :func:`with_fixed`."""
    learned = [actor for actor in members_of(policy) if not isinstance(actor, FixedActor)]
    return policy if len(learned) == len(members_of(policy)) else join_actors(learned)
