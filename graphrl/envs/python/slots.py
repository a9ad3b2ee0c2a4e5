"""Which agent sits in which slot, over an episode."""

from __future__ import annotations

import math
from collections.abc import Collection, Mapping, Set
from typing import Any, NamedTuple

import numpy as np

from graphrl.specs.ids import EMPTY, AgentId, encode_id


class Ending(NamedTuple):
    """Whether a step ended the whole episode, and how."""

    terminated: bool = False
    truncated: bool = False

    @property
    def done(self) -> bool:
        return self.terminated or self.truncated


class Slots:
    """The slots of one group.

    Attributes:
        alive: the slot of each agent whose trajectory goes on.
        acting: the same for those of them that act next.
    """

    def __init__(self, group: str, capacity: int) -> None:
        self.group = group
        self.capacity = capacity
        self.alive: dict[AgentId, int] = {}
        self.acting: dict[AgentId, int] = {}
        self.names: dict[int, str] = {}
        self._empty = np.full((2, capacity), EMPTY)
        self._ids = self._empty[0]

    def label(self, agent: AgentId | None) -> str:
        name = repr(agent) if isinstance(agent, str) else agent  # NumPy's ints have a long repr
        return f"Agent {name} of group {self.group!r}"

    def require_alive(self, agents: Collection[AgentId], use: str) -> None:
        for agent in agents:
            if agent not in self.alive:
                raise ValueError(
                    f"{self.label(agent)} is in Outcome.{use}, but did not act on this step, "
                    f"nor wait. Those that did: {list(self.alive)[:20]}."
                )

    def rewards(self, by_id: Mapping[AgentId, float]) -> np.ndarray:
        """Rewards by slot, for the agents that just acted or waited."""
        self.require_alive(by_id, "reward")
        by_slot = [0.0] * self.capacity
        for agent, reward in by_id.items():
            by_slot[self.alive[agent]] = as_reward(reward, self.label, agent)
        return np.array(by_slot, np.float32)[:, None]

    def advance(
        self,
        nodes: Mapping[AgentId, int],
        node_count: int,
        terminated: Collection[AgentId],
        truncated: Collection[AgentId],
        episode: Ending,
        turn: Set[AgentId] | None = None,
    ) -> tuple[dict[AgentId, int], dict[str, np.ndarray]]:
        """Move on to the observed ``nodes``. Returns each seen agent's slot, and the entries."""
        self.require_alive(terminated, "terminated")
        self.require_alive(truncated, "truncated")
        if turn and not episode.done and (strangers := turn - nodes.keys()):
            raise ValueError(
                f"{self.label(next(iter(strangers)))} is in Observation.acting, but has no node in "
                "Observation.agents."
            )
        ended, cut, mask, is_init = np.zeros((4, self.capacity, 1), bool)
        ids, where = self._empty.copy()
        seated, alive, over = {}, {}, episode.done
        for agent, slot in self.alive.items():
            if agent in truncated and agent not in terminated and agent not in nodes:
                raise ValueError(
                    f"{self.label(agent)} was truncated, so it must be in the next observation, "
                    "where its value is read. Terminate it instead if it has no future."
                )
            if agent in terminated or agent not in nodes:
                ended[slot] = True
                continue
            seated[agent], ids[slot] = slot, self._ids[slot]
            if agent in truncated:
                cut[slot] = True
            else:
                alive[agent] = slot
            if over:
                ended[slot] = episode.terminated
                cut[slot] |= episode.truncated
        newcomers = {agent: self._encode(agent) for agent in nodes if agent not in self.alive}
        if newcomers:
            free = np.flatnonzero(ids == EMPTY).tolist()
            order = sorted(newcomers, key=lambda agent: (isinstance(agent, str), agent))
            if len(order) > len(free):
                raise ValueError(
                    f"{self.label(order[len(free)])} has no free slot: "
                    f"{len(seated) + len(order)} agents are present, and the capacity is "
                    f"{self.capacity}. Raise Agents(capacity=...)."
                )
            for agent, slot in zip(order, free, strict=False):
                seated[agent] = alive[agent] = slot
                ids[slot], is_init[slot] = newcomers[agent], True
        for agent, slot in seated.items():
            node = nodes[agent]
            if not hasattr(node, "__index__") or not 0 <= node < node_count:
                raise ValueError(
                    f"{self.label(agent)} is at node {node}: expected the int row of one of the "
                    f"graph's {node_count} nodes."
                )
            where[slot] = node
        self.alive, self._ids = alive, ids.copy()
        self.acting = alive if turn is None else {a: s for a, s in alive.items() if a in turn}
        mask[list(self.acting.values())] = True
        flags = {"done": ended | cut, "terminated": ended, "truncated": cut}
        return seated, {"id": ids, "node": where, "mask": mask[:, 0], "is_init": is_init, **flags}

    def _encode(self, agent: AgentId) -> int:
        number = encode_id(agent)
        if isinstance(agent, str) and self.names.setdefault(number, agent) != agent:
            raise ValueError(f"The ids {agent!r} and {self.names[number]!r} collide. Rename one.")
        return number


def as_reward(reward: Any, label: Any, agent: Any) -> float:
    """``reward`` as a float. ``label(agent)`` names its receiver, only if it is refused."""
    try:
        number = float(reward.item() if hasattr(reward, "item") else reward)
    except (TypeError, ValueError, RuntimeError):
        number = math.nan
    if not abs(number) < 3e38:  # beyond float32
        raise ValueError(f"{label(agent)}: a reward must be one finite number, got {reward!r}.")
    return number
