"""Which agent sits in which slot, over an episode."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Set
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from graphrl.envs.observed import agent_label
from graphrl.envs.protocol import as_reward
from graphrl.specs.fields import Key
from graphrl.specs.leaves import AgentId, encode_id


class Ending(NamedTuple):
    """Whether a step ended the whole episode, and how."""

    terminated: bool = False
    truncated: bool = False

    @property
    def done(self) -> bool:
        return self.terminated or self.truncated


@dataclass(slots=True)
class Seating:
    """One group in one observation, in plain lists that join cheaply with those of other envs.

    Attributes:
        slots: the slot of each present agent. What is by agent has this order.
        ids: by agent, its id as a number.
        nodes: by agent, its node, which has not been checked yet.
        acting: the slot of each agent that acts next.
        new: the slots of the agents that have just joined.
        terminated: the slots whose agents the step has terminated. A newcomer may sit there now.
        truncated: the same for those that it has truncated.
        features: by path and then by agent.
        masks: by path and then by agent.
    """

    slots: dict[AgentId, int]
    ids: list[int]
    nodes: list[int]
    acting: dict[AgentId, int]
    new: list[int]
    terminated: list[int]
    truncated: list[int]
    features: dict[Key, np.ndarray] = field(default_factory=dict)
    masks: dict[Key, np.ndarray] = field(default_factory=dict)


class Slots:
    """The slots of one group in one env.

    Attributes:
        alive: the slot of each agent whose trajectory goes on.
        names: the string id behind each negative number.
    """

    def __init__(self, group: str, capacity: int) -> None:
        self.group = group
        self.capacity = capacity
        self.alive: dict[AgentId, int] = {}
        self.names: dict[int, str] = {}
        self._ids: dict[int, int] = {}  # by slot

    def label(self, agent: AgentId) -> str:
        return agent_label(agent, self.group)

    def rewards(self, by_id: Mapping[AgentId, object]) -> dict[int, float]:
        """Rewards by slot, for the agents that just acted or waited."""
        self._require_alive(by_id, "reward")
        by_slot = {}
        for agent, reward in by_id.items():
            try:
                by_slot[self.alive[agent]] = as_reward(reward)
            except ValueError as error:
                raise ValueError(f"{self.label(agent)}: {error}") from None
        return by_slot

    def advance(
        self,
        nodes: Mapping[AgentId, int],
        terminated: Collection[AgentId],
        truncated: Collection[AgentId],
        ending: Ending,
        turn: Set[AgentId] | None,
    ) -> Seating:
        """Move on to the agents in ``nodes``. ``turn`` has those that act, or None for all."""
        self._require_alive(terminated, "terminated")
        self._require_alive(truncated, "truncated")
        if turn and not ending.done and (strangers := turn - nodes.keys()):
            raise ValueError(
                f"{self.label(next(iter(strangers)))} is in Observation.acting, but has no node in "
                "Observation.agents."
            )
        for agent in truncated:
            if agent not in terminated and agent not in nodes:
                raise ValueError(
                    f"{self.label(agent)} was truncated, so it must be in the next observation, "
                    "where its value is read. Terminate it instead if it has no future."
                )
        before = self.alive
        seated = {a: slot for a, slot in before.items() if a in nodes and a not in terminated}
        ended = [slot for a, slot in before.items() if ending.terminated or a not in seated]
        cut = [slot for a, slot in seated.items() if ending.truncated or a in truncated]
        newcomers = self._seat([agent for agent in nodes if agent not in before], seated)
        seated |= newcomers
        self.alive = alive = {a: slot for a, slot in seated.items() if a not in truncated}
        return Seating(
            slots=seated,
            ids=[self._ids[slot] for slot in seated.values()],
            nodes=[nodes[agent] for agent in seated],
            acting=alive if turn is None else {a: slot for a, slot in alive.items() if a in turn},
            new=list(newcomers.values()),
            terminated=ended,
            truncated=cut,
        )

    def _seat(self, newcomers: list[AgentId], seated: Mapping[AgentId, int]) -> dict[AgentId, int]:
        """In the order of their ids, they take the lowest free slots."""
        if not newcomers:
            return {}
        numbers = {agent: self._encode(agent) for agent in newcomers}
        order = sorted(newcomers, key=lambda agent: (isinstance(agent, str), agent))
        present, taken = len(seated) + len(order), set(seated.values())
        if present > self.capacity:
            raise ValueError(
                f"{self.label(order[self.capacity - len(seated)])} has no free slot: {present} "
                f"agents are present, and the capacity is {self.capacity}. Raise "
                "Agents(capacity=...)."
            )
        free = [slot for slot in range(present) if slot not in taken]
        slots = dict(zip(order, free, strict=False))
        self._ids |= {slot: numbers[agent] for agent, slot in slots.items()}
        return slots

    def _encode(self, agent: AgentId) -> int:
        number = encode_id(agent)
        if isinstance(agent, str) and self.names.setdefault(number, agent) != agent:
            raise ValueError(f"The ids {agent!r} and {self.names[number]!r} collide. Rename one.")
        return number

    def _require_alive(self, agents: Collection[AgentId], use: str) -> None:
        for agent in agents:
            if agent not in self.alive:
                raise ValueError(
                    f"{self.label(agent)} is in Outcome.{use}, but did not act on this step, "
                    f"nor wait. Those that did: {list(self.alive)[:20]}."
                )
