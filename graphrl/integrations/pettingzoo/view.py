"""A graph env with agents as a PettingZoo env."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from copy import deepcopy

import numpy as np
from pettingzoo import ParallelEnv
from tensordict import TensorDictBase
from torchrl.envs import EnvBase

from graphrl.agents.core import AgentRows
from graphrl.agents.schema import EnvSchema, SlotGroup
from graphrl.batching.padding import Limit, Limits, limits_by_type
from graphrl.envs.base import base_of, close
from graphrl.envs.transforms.returns import with_team_reward_copied
from graphrl.envs.vectors import require_observed_masks, require_usable
from graphrl.integrations.padded import Arrays, Masks, PaddedFormat
from graphrl.integrations.pettingzoo.adapter import PettingZooAdapter
from graphrl.integrations.spaces import Space
from graphrl.specs.leaves import AgentId

IdsByGroup = Mapping[str, Collection[AgentId]]
Infos = dict[str, dict[str, bool]]


def to_pettingzoo(
    env: EnvBase,
    *,
    max_nodes: Limit,
    max_edges: Limit,
    possible_agents: Collection[AgentId] | IdsByGroup | None = None,
    replace_illegal: bool = False,
) -> ParallelEnv:
    """Wrap one instance of an env with agents, as a parallel env with ``Box`` observations.

    Each agent observes the whole padded graph, its own row as ``"agent/node"``, its own features
    and its action mask. An agent with a string id keeps that name, and agent 3 of the group
    ``"cars"`` is ``"cars_3"``. A team reward that comes while none of the team is present
    goes to the agents that have just left, or else to the next that act.

    Args:
        env: the env. Its agents must not take turns, nor come back in an episode once they ended.
        max_nodes: the rows of each node type: one int, or a dict by type. A larger graph raises an
            error.
        max_edges: the same for the edge types.
        possible_agents: the id of every agent that can appear, by group if there are several. By
            default they are those of a trial reset, or those of an env from ``from_pettingzoo``.
        replace_illegal: for an illegal action, play a random legal one and set the agent's
            ``info["illegal_action"]``. By default it is an error.

    Returns:
        A ``pettingzoo.ParallelEnv``.

    Examples:
        >>> from graphrl.tasks import Swarm
        >>> env = gr.to_pettingzoo(Swarm(3), max_nodes=6, max_edges=30, possible_agents=range(6))
        >>> observations, infos = env.reset(seed=0)
        >>> observations["agents_0"]["x"].shape
        (6, 4)
    """
    env_schema = EnvSchema.of(env)
    if not env_schema.slot_groups or env.numel() != 1:
        raise ValueError(
            "to_pettingzoo takes one instance of an env with agents. For a single agent, use "
            "to_gymnasium."
        )
    env = with_team_reward_copied(env)
    require_usable(env)
    limits = limits_by_type(env_schema.graph, max_nodes, max_edges)
    ids = _ids_by_group(env, env_schema, possible_agents)
    return PettingZooView(env, env_schema, limits, ids, replace_illegal)


def _ids_by_group(
    env: EnvBase, env_schema: EnvSchema, possible: Collection[AgentId] | IdsByGroup | None
) -> IdsByGroup:
    groups, base = env_schema.slot_groups, base_of(env)
    if possible is None and isinstance(base, PettingZooAdapter):
        return base.members.agents
    if possible is None:
        step = env.reset()
        ids = {g.name: step[g.key("id")][g.is_present(step)].tolist() for g in groups}
        return {name: [_agent_id(env, number) for number in ids[name]] for name in ids}
    names = [group.name for group in groups]
    by_group = possible if isinstance(possible, Mapping) else {names[0]: possible}
    if by_group.keys() != set(names) or str in map(type, by_group.values()):
        raise ValueError(f"possible_agents must list the ids of each of {names}: {possible!r:.80}.")
    return by_group


def _agent_id(env: EnvBase, number: int) -> AgentId:
    return number if number >= 0 else base_of(env).agent_name(number)


def _name(group: str, agent: AgentId) -> str:
    return agent if isinstance(agent, str) else f"{group}_{agent}"


class PettingZooView(ParallelEnv):
    render_mode = None

    def __init__(
        self,
        env: EnvBase,
        env_schema: EnvSchema,
        limits: Limits,
        ids: IdsByGroup,
        replace_illegal: bool,
    ) -> None:
        self.metadata = {"name": type(base_of(env)).__name__, "render_modes": []}
        self._env, self._env_schema = env, env_schema
        self._formats = {g: PaddedFormat(env_schema, g, limits) for g in env_schema.slot_groups}
        self._group_of: dict[str, SlotGroup] = {}
        for group in self._formats:
            for name in (_name(group.name, agent) for agent in ids[group.name]):
                if self._group_of.setdefault(name, group) is not group:
                    raise ValueError(f"Two groups have an agent {name!r}. Rename one.")
        self.possible_agents = list(self._group_of)
        self.agents: list[str] = []
        self._seats: dict[str, tuple[SlotGroup, int, Masks]] = {}  # group, slot and options
        self._ended: set[str] = set()
        rewarded = env.full_reward_spec.keys(True)
        self._teams = [g for g in self._formats if g.team or g.key("reward") not in rewarded]
        self._unpaid = 0.0  # what came at the root while no team had an agent
        self._replace_illegal, self._rng = replace_illegal, np.random.default_rng()
        formats = {name: self._formats[group] for name, group in self._group_of.items()}
        self.observation_spaces = {name: format.space for name, format in formats.items()}
        # A space has a generator, so agents that shared one would sample alike once seeded.
        self.action_spaces = {name: deepcopy(formats[name].actions.space) for name in formats}

    def observation_space(self, agent: str) -> Space:
        return self.observation_spaces[agent]

    def action_space(self, agent: str) -> Space:
        return self.action_spaces[agent]

    def reset(
        self, seed: int | None = None, options: object = None
    ) -> tuple[dict[str, Arrays], Infos]:
        if seed is not None:
            self._env.set_seed(seed)
            self._rng = np.random.default_rng(seed)
        self._ended, self._unpaid = set(), 0.0
        self._enter(self._env.reset())
        require_observed_masks(self._env, self._env_schema)
        self._skip_empty_steps()
        self._pay_team({})
        return self._observe(self.agents), {name: {} for name in self.agents}

    def step(
        self, actions: Mapping[str, object]
    ) -> tuple[dict[str, Arrays], dict[str, float], dict[str, bool], dict[str, bool], Infos]:
        if not self.agents:
            raise RuntimeError("No agent is left. Call reset().")
        seats = {name: self._seats[name] for name in self.agents}
        if missing := [name for name in seats if name not in actions]:
            raise ValueError(f"{missing[:5]} have no action.")
        following, infos = self._advance({name: actions[name] for name in seats})
        signals = {group: group.signals(following) for group in self._formats}
        rewards, terminated, truncated = {}, {}, {}
        for name, (group, slot, _) in seats.items():
            rewards[name] = float(signals[group]["reward"][slot])
            terminated[name] = bool(signals[group]["terminated"][slot])
            truncated[name] = bool(signals[group]["done"][slot]) and not terminated[name]
        ended = [name for name in seats if terminated[name] or truncated[name]]
        self._ended.update(ended)
        observations = self._observe(ended)
        self._skip_empty_steps()
        self._pay_team(rewards)
        for name in self.agents:
            if name in self._ended:
                raise ValueError(f"{name!r} has ended and came back, which PettingZoo forbids.")
            if name not in seats:
                rewards[name], terminated[name], truncated[name] = 0.0, False, False
                infos[name] = {}
        return observations | self._observe(self.agents), rewards, terminated, truncated, infos

    def _enter(self, state: TensorDictBase) -> None:
        """Find the agents of a new state."""
        self._state, self._step = state, state[(0,) * state.ndim]
        self._graphs, self._seats = self._env_schema.read_graphs(self._step), {}
        acting, is_over = set(), bool(self._step["done"])
        for group, format in self._formats.items():
            entries = self._step[group.name]
            rows = AgentRows.from_steps(self._step, self._graphs, group)
            slots = group.is_present(self._step).nonzero()[:, 0].tolist()
            for slot, masks in zip(slots, format.actions.masks(rows), strict=True):
                name = _name(group.name, _agent_id(self._env, int(entries["id"][slot])))
                self._seats[name] = group, slot, masks
                if is_over or ("truncated" in entries.keys() and entries["truncated"][slot]):
                    continue
                if self._group_of.get(name) is not group:
                    raise ValueError(f"{name!r} has appeared. List its id in possible_agents=.")
                if not entries["mask"][slot]:
                    raise ValueError(
                        f"{name!r} waits for its turn, and to_pettingzoo has no turns."
                    )
                acting.add(name)
        self.agents = [name for name in self.possible_agents if name in acting]

    def _skip_empty_steps(self) -> None:
        """A PettingZoo episode is over when nobody is there, and ours may wait for newcomers."""
        while not (self.agents or self._step["done"]):
            self._advance({})

    def _pay_team(self, rewards: dict[str, float]) -> None:
        """Add what came while the team was away to the ``rewards`` of those who have just acted."""
        if not self._unpaid:
            return
        members = [name for name in rewards if self._group_of[name] in self._teams]
        if len(self._teams) > 1 or not (members or self.agents):
            raise ValueError(
                f"A team reward of {self._unpaid} came while no team had an agent, and PettingZoo "
                "pays only agents. Give it on a step on which an agent of the team acts."
            )
        for name in members:
            rewards[name] += self._unpaid
        if members:
            self._unpaid = 0.0

    def _advance(self, actions: Mapping[str, object]) -> tuple[TensorDictBase, Infos]:
        """Step the env, and return its ``"next"`` and each acting agent's ``info``."""
        self._state.update(self._env.full_action_spec.zero())
        infos, first = {}, (0,) * self._state.ndim
        rng = self._rng if self._replace_illegal else None
        for name, action in actions.items():
            group, slot, masks = self._seats[name]
            try:
                read = self._formats[group].actions.read
                tensors, is_legal = read(action, masks, self._graphs, rng)
            except ValueError as error:
                raise ValueError(f"Agent {name!r}: {error}") from None
            infos[name] = {} if is_legal else {"illegal_action": True}
            for key, tensor in tensors.items():
                self._state[group.key(*key)][*first, slot] = tensor
        step = self._env.step(self._state)
        self._enter(self._env.step_mdp(step))
        following = step["next"][first]
        if self._teams and not any(self._group_of[name] in self._teams for name in actions):
            self._unpaid += float(following.get("reward", 0))
        return following, infos

    def _observe(self, names: list[str]) -> dict[str, Arrays]:
        graph = next(iter(self._formats.values())).graph(self._graphs) if names else {}
        observations = {}
        for name in names:
            group, slot, masks = self._seats.get(name, (self._group_of[name], None, None))
            entries = None if slot is None else self._step[group.name][slot]
            observations[name] = graph | self._formats[group].agent(masks, entries)
        return observations

    def close(self) -> None:
        close(self._env)
