"""Use a policy without TorchRL: observations in, actions out."""

from __future__ import annotations

import copy
import dataclasses
import warnings
from collections.abc import Collection, Mapping
from typing import Any

import networkx as nx
import torch
from tensordict import TensorDict, TensorDictBase
from torch import Tensor, nn
from torch_geometric.data.data import BaseData
from torchrl.envs import EnvBase, ExplorationType, set_exploration_type

from graphrl.agents.groups import AgentGroup, SlotGroup
from graphrl.agents.hiding import field_keys, hide
from graphrl.agents.schema import EnvSchema
from graphrl.envs.base import DeclaredEnv, element_array
from graphrl.envs.declaration import Declaration
from graphrl.envs.protocol import Observation
from graphrl.envs.python.adapter import Adapter, BareStep
from graphrl.envs.python.episode import Episode, Frame
from graphrl.inference.fixed import describe_misfit, groups_of, without_fixed
from graphrl.inference.play import Policy, in_keys_of, require_playable
from graphrl.policy.actor import GraphActor
from graphrl.policy.field_modules import FieldModules
from graphrl.policy.modes import eval_mode
from graphrl.policy.probing import is_watched
from graphrl.policy.scaling import field_name
from graphrl.policy.trunk import trunks_of
from graphrl.specs.fields import as_key
from graphrl.specs.ids import EMPTY, AgentId
from graphrl.specs.trees import nest

Memories = dict[AgentId | None, Tensor]
"""The state of each agent of a group; that of the single agent is under None."""


class Controller:
    """Drives one episode at a time with a trained policy, in eval mode.

    Call it with what ``observe`` would return, and it returns what ``act`` would get. It takes any
    number of agents, obeys their masks, and keeps each one's memory for as long as its id is in
    every observation. Observations may lack the fields that were ``critic_only``. A group that was
    fixed in training, or that the policy does not act for, gets no actions.

    Args:
        policy: such as ``run.policy``.
        env: for an env from ``from_gymnasium`` or ``from_pettingzoo``, that env. The controller
            then takes the bare env's observations, and returns its actions. It does not step the
            env, but reads its ``agents``, ``state()`` and ``action_masks()``, so step the very env
            that you wrapped.
        greedy: take the most likely action. False samples, with torch's global generator.

    Examples:
        >>> from graphrl.tasks import VertexCover
        >>> control = gr.Controller(gr.GraphActor(VertexCover()))
        >>> control({"x": [1.0, 1.0], "edge_index": [[0, 1], [1, 0]]}) in (0, 1)
        True
    """

    def __init__(self, policy: Policy, env: EnvBase | None = None, *, greedy: bool = True) -> None:
        require_playable(policy)
        self._policy = policy = without_fixed(policy)
        self._in_keys = set(map(as_key, in_keys_of(policy)))
        self._declared, trunks = copy.copy(_declaration(policy, env)), trunks_of(policy)
        whole = trunks[0].env_schema.whole if trunks else self._declared.env_schema
        hidden = [
            name
            for name, keys in field_keys(whole).items()
            if any(name in own.env_schema.hidden for own in trunks)
            and self._in_keys.isdisjoint(keys)
        ]
        self._env_schema = hide(whole, hidden)
        self._declared.env_schema = hide(self._declared.env_schema, hidden)
        driven = groups_of(policy, whole)
        self._groups = [group for group in self._env_schema.groups if group.name in driven]
        if not self._groups:
            raise ValueError("The policy writes no action of this env.")
        self._adapter = env if isinstance(env, Adapter) else None
        self._mode = ExplorationType.DETERMINISTIC if greedy else ExplorationType.RANDOM
        self._checked_units = False
        self.reset()

    def reset(self) -> None:
        """Begin a new episode: forget all agents and their memory."""
        self._memories: dict[str | None, Memories] = {}
        self._first = True

    def __call__(
        self, observation: Any, info: Any = None, *, terminated: Any = False, truncated: Any = False
    ) -> Any:
        """The action for one observation.

        Args:
            observation: an :class:`Observation`, or just the graph for a single agent. With an
                adapted env, what the bare env gave.
            info: with an adapted env, the ``info`` that came with it, which may hold masks.
            terminated: the agents that the last step ended, if the observation still has them: as
                in :class:`Outcome`, or as PettingZoo's ``step`` gave them. They get no action.
            truncated: the same for those that it truncated.
        """
        if self._adapter is not None:
            given = BareStep(observation, info, terminated, truncated, self._first)
            seen = self._adapter.read_bare(given, self._env_schema.hidden)
            if seen is None:
                return None
            return self._adapter.bare_action(self._act(seen, self._declared.nested))
        if info is not None:
            raise TypeError("info is for an adapted env. Pass that to Controller as env.")
        seen = observation
        if not isinstance(seen, Observation):
            if self._env_schema.slot_groups or not isinstance(seen, Mapping | BaseData | nx.Graph):
                raise TypeError(
                    f"Expected a gr.Observation, got a {type(seen).__name__}. Agents need "
                    "gr.Observation(graph, {id: node}). For a bare Gymnasium or PettingZoo env's "
                    "observations, pass the adapted env to Controller."
                )
            seen = Observation(seen)
        nested = self._declared.nested or _is_nested(seen.agents)
        for ended in (terminated, truncated):
            seen = _without(seen, ended, nested)
        return self._act(seen, nested)

    def _act(self, seen: Observation, nested: bool) -> Any:
        episode = Episode(self._declared)
        frame = episode.show(seen, nested)
        step = self._as_step(frame, episode)
        if not self._checked_units:
            self._checked_units = True
            self._warn_of_other_units(step)
        groups = [group for group in self._groups if self._has_memory(group)]
        for group in groups:
            self._recall(step, group, _seats(episode, group))
        with eval_mode(self._policy), torch.no_grad(), set_exploration_type(self._mode):
            step = self._run_policy(step)
        actions = {}
        for group in self._groups:
            for part in group.parts:
                key = as_key(group.key("action", *part.path))
                actions[key] = element_array(step[key])
        action = episode.decode(actions, [group.name for group in self._groups])
        # Last, so that a call that fails changes nothing.
        for group in groups:
            states = step[group.key("next_memory")]
            states = states.reshape(-1, states.shape[-1])
            seats = _seats(episode, group)
            self._memories[group.name] = {agent: states[slot] for agent, slot in seats.items()}
        self._first = False
        return action

    def _run_policy(self, step: TensorDictBase) -> TensorDictBase:
        policy = self._policy
        if type(policy) is GraphActor and not is_watched(policy):
            return policy._act(step, with_log_prob=False)
        return policy(step)

    def _as_step(self, frame: Frame, episode: Episode) -> TensorDict:
        arrays = {(*self._env_schema.key, *key): own for key, own in frame.graph.items()}
        tree = nest(
            {key: torch.from_numpy(own.copy()) for key, own in (arrays | frame.entries).items()}
        )
        for name, slots in episode.slots.items():
            tree[name] = TensorDict(tree[name], (slots.capacity,))
        step = TensorDict(tree, ())
        for field in self._env_schema.graph.fields:
            if field.row.dtype == torch.bfloat16:  # NumPy carried it as float32
                key = (*self._env_schema.key, *field.key)
                step[key] = step[key].bfloat16()
        undriven = episode.slots.keys() - {group.name for group in self._groups}
        for key, mask in frame.entries.items():
            if "action_mask" in key and self._in_keys and key not in self._in_keys:
                if not mask.all() and key[0] not in undriven:
                    raise ValueError("The policy's env had no action_mask, so it cannot obey one.")
        return step

    def _warn_of_other_units(self, step: TensorDictBase) -> None:
        modules = self._policy.modules() if isinstance(self._policy, nn.Module) else ()
        unlike = set()
        for reader in (module for module in modules if isinstance(module, FieldModules)):
            for key, row in reader.rows.items():
                if reader.place == "graph":
                    rows = step[*self._env_schema.key, *key].reshape(-1, *row.shape)
                else:
                    rows = step[reader.place, *key][step[reader.place, "id"] != EMPTY]
                if reader.is_unlike_training(key, rows):
                    unlike.add(field_name((reader.place, *key)))
        if unlike:
            warnings.warn(
                f"{sorted(unlike)} have values far from those of training. Are the units the same?",
                stacklevel=4,
            )

    def _has_memory(self, group: AgentGroup) -> bool:
        return as_key(group.key("next_memory")) in self._in_keys

    def _recall(self, step: TensorDictBase, group: AgentGroup, seats: Mapping[Any, int]) -> None:
        """Write each agent's memory into its slot, and ``is_init`` for those that have none."""
        known, shape = self._memories.get(group.name, {}), group.acts(step).shape
        is_init = torch.ones(shape.numel(), 1, dtype=torch.bool)
        if going := [agent for agent in seats if agent in known]:
            slots, kept = [seats[a] for a in going], torch.stack([known[a] for a in going])
            states = kept.new_zeros(shape.numel(), kept.shape[1])
            states[slots], is_init[slots] = kept, False
            step[group.key("next_memory")] = states.reshape(*shape, -1)
        step[group.key("is_init")] = is_init.reshape(*shape, 1)


def _declaration(policy: Policy, env: EnvBase | None) -> Declaration:
    trunks = trunks_of(policy)
    if env is None:
        if not trunks:
            raise TypeError("This policy has no graphrl network to say what it reads. Pass env.")
        return Declaration.from_schema(trunks[0].env_schema.whole)
    if not isinstance(env, DeclaredEnv):
        raise TypeError(
            "env must be an instance of a GraphEnv, or what from_gymnasium or from_pettingzoo "
            f"returns; got {env!r:.60}. It must be without transforms, which a controller would "
            "not apply. For any other env, leave it out and pass gr.Observation objects."
        )
    if trunks and (misfit := describe_misfit(trunks[0], EnvSchema.of(env))):
        raise ValueError(f"The policy is for another env: {misfit}.")
    return env._declared


def _seats(episode: Episode, group: AgentGroup) -> Mapping[Any, int]:
    return episode.slots[group.name].alive if isinstance(group, SlotGroup) else {None: 0}


def _is_nested(agents: Any) -> bool:
    """A lone group named ``"agents"`` may have been declared either way."""
    return isinstance(agents, Mapping) and isinstance(agents.get("agents"), Mapping)


def _without(seen: Observation, ended: Any, nested: bool) -> Observation:
    """``seen`` without the agents in an ``Outcome``'s set of ids. Their nodes stay."""
    if not isinstance(ended, Collection) or getattr(ended, "ndim", None) == 0:
        return seen  # a flag for the whole episode
    ids_of: Any = ended if nested else {None: ended}
    if not (
        isinstance(ids_of, Mapping) and all(isinstance(i, set | frozenset) for i in ids_of.values())
    ):
        raise ValueError(
            f"terminated and truncated take a set of ids, by group if there are several; got "
            f"{ended!r:.80}."
        )

    def kept(by_id: Any, group: str | None) -> Any:
        if isinstance(by_id, set | frozenset | list | tuple):  # the ids that act
            return [agent for agent in by_id if agent not in ids_of.get(group, ())]
        if not isinstance(by_id, Mapping):
            return by_id
        if nested and group is None:
            return {name: kept(own, name) for name, own in by_id.items()}
        return {agent: own for agent, own in by_id.items() if agent not in ids_of.get(group, ())}

    names = ("agents", "features", "action_mask", "acting")
    return dataclasses.replace(seen, **{name: kept(getattr(seen, name), None) for name in names})
