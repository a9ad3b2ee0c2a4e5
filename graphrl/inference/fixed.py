"""Policies for groups and agents that do not learn, such as opponents."""

from __future__ import annotations

import copy
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Self

import torch
from tensordict import TensorDictBase
from tensordict.nn import TensorDictModuleBase
from tensordict.utils import expand_as_right
from torch import nn

from graphrl.agents.as_json import require_fit
from graphrl.agents.core import AgentGroup
from graphrl.agents.schema import EnvSchema
from graphrl.envs.base import RandomPolicy
from graphrl.errors import InputError
from graphrl.inference.seats import FIXED, FixedSeats, OneAgent, flag_name
from graphrl.policy.actor import Actors, join_actors, members_of
from graphrl.policy.policy import policies_in
from graphrl.policy.steps import FlatSteps, GraphModule, PolicyLike, call, in_keys_of
from graphrl.specs.fields import as_key

RANDOM = "random"


class FixedActor(GraphModule):
    """Takes one group's action from a policy, which stays in eval mode and gets no gradient.

    Attributes:
        policy: None in a loaded run, if it was code.
        seats: the slots that it plays, in place of the actor before it; None for all.
        name: its key in ``fixed``, which is ``group/id`` for one agent.
    """

    def __init__(
        self,
        env_schema: EnvSchema,
        group: AgentGroup,
        policy: PolicyLike | None,
        seats: FixedSeats | None = None,
    ) -> None:
        super().__init__()
        self.group, self.policy, self.seats = group, policy, seats
        self.name = f"{group.name}/{seats.id}" if isinstance(seats, OneAgent) else str(group.name)
        self.in_keys = [] if policy is None else list(in_keys_of(policy))
        if policy is not None and not self.in_keys:  # a function may read anything
            self.in_keys = env_schema.in_keys(group)
        self._action_keys = [group.key("action", *part.path) for part in group.parts]
        # For each entry of the policy's memory, where a step holds it. The group's own actor may
        # have a memory too.
        self._memory_keys = {
            group.key(name): group.key(*(() if seats is None else ("of", flag_name(seats))), name)
            for name in ("memory", "next_memory")
            if group.key("next_memory") in self.in_keys
        }
        self.out_keys = [*self._action_keys, *self._memory_keys.values()]
        if seats is not None:
            self.out_keys.append(group.key(FIXED, flag_name(seats)))
        self.requires_grad_(False).eval()

    def train(self, mode: bool = True) -> Self:
        return super().train(False)

    @torch.no_grad()
    def write(self, flat: FlatSteps, explore: bool | None) -> FlatSteps:
        steps, group = flat.steps, self.group
        if self.policy is None:
            raise InputError(
                f"The fixed policy of {self.name!r} was code, which a run does not hold. Pass "
                f"fixed={{{self.name!r}: ...}} to load_run or evaluate."
            )
        shown = steps.exclude(group.key("action"), *self._memory_keys).copy()
        shown.update({key: steps[at] for key, at in self._memory_keys.items() if at in steps})
        written = call(self.policy, FlatSteps(shown, wants_log_prob=False), explore).steps
        if self.seats is not None:
            steps.set(self.out_keys[-1], is_ours := self.seats(steps[group.key("id")]))
        for key in self._action_keys:
            action = written.get(key, None) if isinstance(written, TensorDictBase) else None
            if action is None:
                raise InputError(
                    f"The fixed policy of {self.name!r} must set step[{key}] and return the step."
                )
            if self.seats is not None and (others := steps.get(key, None)) is not None:
                action = action.reshape(others.shape).to(others)
                action = action.where(expand_as_right(is_ours, others), others)
            steps.set(key, action)
        steps.update({at: written[key] for key, at in self._memory_keys.items()})
        return flat


def seats_named(name: object, env_schema: EnvSchema) -> tuple[AgentGroup, OneAgent | None]:
    """For a key of ``fixed``: a group, or ``group/id``."""
    groups = env_schema.slot_groups
    for group in groups:
        if name == group.name:
            return group, None
    for group in groups:
        if str(name).startswith(f"{group.name}/"):
            return group, OneAgent(str(name).removeprefix(f"{group.name}/"))
    raise InputError(
        f"Unknown group in fixed: {name!r}. Name one of {[group.name for group in groups]}, or an "
        "agent as GROUP/ID."
    )


def require_groups_to_fix(fixed: object, env_schema: EnvSchema) -> None:
    if not isinstance(fixed, Mapping):
        raise InputError(
            "fixed must be a dict by group or by agent id, such as {'prey': 'random'}; got "
            f"{fixed!r:.60}."
        )
    if fixed and not env_schema.slot_groups:
        raise InputError("fixed is for envs with groups of agents; this one has a single agent.")


def make_fixed_actors(fixed: Mapping[str, object], env_schema: EnvSchema) -> list[FixedActor]:
    """Whole groups in the env's order, then agents. A network is copied, so it cannot change."""
    require_groups_to_fix(fixed, env_schema)
    actors = []
    for name, player in fixed.items():
        group, seats = seats_named(name, env_schema)
        policy = _policy_for(group, name, player, env_schema)
        actors.append(FixedActor(env_schema, group, policy, seats))
    order = env_schema.groups.index
    return sorted(
        actors, key=lambda actor: (actor.seats is not None, order(actor.group), actor.name)
    )


def _policy_for(
    group: AgentGroup, name: str, player: object, env_schema: EnvSchema
) -> PolicyLike | None:
    if isinstance(player, RandomPolicy) or (isinstance(player, str) and player == RANDOM):
        return RandomPolicy(replace(env_schema, groups=(group,)))
    if not callable(player):
        player = getattr(player, "policy", player)  # that of a run
    if not callable(player) or isinstance(player, type):
        raise TypeError(
            f"fixed[{name!r}] must be 'random', a run, a policy, or a function that writes "
            f"the group's action into a step; got {player!r:.60}. Open a folder with load_run."
        )
    if not isinstance(player, nn.Module):
        return player
    for network in policies_in(player):
        require_fit(network.env_schema, env_schema, f"fixed[{name!r}]")
    acting = [
        actor
        for actor in members_of(player)
        if group.name in groups_of(actor, env_schema)
        if not (isinstance(actor, FixedActor) and actor.seats is not None)
    ]
    if not acting:
        raise InputError(
            f"fixed[{name!r}] acts for {groups_of(player, env_schema)}, and not for {group.name!r}."
        )
    actor = acting[-1]
    if isinstance(actor, FixedActor):
        if actor.policy is None:
            raise InputError(
                f"fixed[{name!r}] is a run that played that group with code. Pass that code."
            )
        return _policy_for(group, name, actor.policy, env_schema)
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
    taken, seats = set(fixed_groups(fixed)), {(actor.group.name, actor.seats) for actor in fixed}

    def is_replaced(member: object) -> bool:
        if isinstance(member, FixedActor) and (member.group.name, member.seats) in seats:
            return True
        written = {as_key(key)[0] for key in getattr(member, "out_keys", ())}
        return bool(written) and written <= taken

    return Actors([*(actor for actor in members_of(policy) if not is_replaced(actor)), *fixed])


def fixed_groups(actors: Iterable[object]) -> list[str | None]:
    """Those that are fixed as a whole."""
    return [a.group.name for a in actors if isinstance(a, FixedActor) and a.seats is None]


def without_fixed(policy: PolicyLike) -> PolicyLike:
    """Undo :func:`with_fixed`."""
    learned = [actor for actor in members_of(policy) if not isinstance(actor, FixedActor)]
    return policy if len(learned) == len(members_of(policy)) else join_actors(learned)
