"""MPE's ``simple_spread``, through the PettingZoo adapter."""

from __future__ import annotations

import math
from itertools import permutations

import numpy as np

from graphrl.envs.graph_env import GraphEnv
from graphrl.errors import needs

with needs("pettingzoo"):
    from mpe2 import simple_spread_v4

from graphrl.integrations.pettingzoo.env import from_pettingzoo
from graphrl.specs.fields import RowType
from graphrl.specs.graph import HeteroGraphSpec

_LANDMARKS_SEEN, _AGENTS_HEARD = 3, 2
COAST = 0.4  # how far a unit of velocity carries an agent before MPE's damping stops it
_SEEN_BY, _SEES = ("landmark", "seen_by", "agents"), ("agents", "sees", "landmark")
_NEAR = ("agents", "near", "agents")


def simple_spread(agents: int = 3, edges: bool = True, *, landmarks: bool = True) -> GraphEnv:
    """The agents cover the landmarks, of which there is one for each agent.

    An agent observes its three nearest landmarks and its nearest neighbour, so that the
    observation has one width for any number of agents.

    The action is a push in one of four directions, or none. An agent has edges to and from the
    landmarks that it observes. Distances to landmarks count from where an agent would coast to a
    stop, and ``gap`` and ``lead`` use the positions of all agents. The fields have these columns:

    - ``agents.velocity``: the agent's velocity.
    - ``landmark.gap``: its distance to the nearest agent.
    - edge ``offset``: the vector from the agent to the landmark, or from the receiving agent to the
      sender; its length.
    - edge ``lead``, at a landmark: how much nearer this agent is than the nearest other, up to ±1.
    - edge ``closing``, between agents: the sender's velocity less the receiver's.

    With ``landmarks=False`` or without edges, each agent is a node whose ``x`` is its raw
    observation, and ``edge_attr`` is the ``offset`` between two agents.

    Args:
        agents: the number of agents, and of landmarks.
        edges: each agent receives messages from all the others. Without edges, it has only its
            own observation.
        landmarks: with ``edges``, the landmarks that some agent observes are nodes too. All
            positions are then relative, and an agent receives messages from its two nearest.
    """
    env = simple_spread_v4.parallel_env(
        N=agents, num_agent_neighbors=1, num_landmark_neighbors=_LANDMARKS_SEEN
    )
    if not edges:
        return from_pettingzoo(env, [], edge_features=3)
    if not landmarks:
        return from_pettingzoo(env, _all_pairs, edge_features=3)
    sight = {"offset": 3, "lead": 1}
    spec = HeteroGraphSpec(
        nodes={"agents": {"velocity": 2}, "landmark": {"gap": 1}},
        edges={_SEEN_BY: sight, _SEES: sight, _NEAR: {"offset": 3, "closing": 2}},
    )
    names = env.possible_agents
    return from_pettingzoo(
        env,
        spec=spec,
        graph=lambda seen: _with_landmarks(np.array([seen[name] for name in names])),
        node=lambda agent, _: names.index(agent),
    )


def _all_pairs(seen: dict[str, np.ndarray]) -> list[tuple[str, str, list[float]]]:
    offsets = [(a, b, seen[a][2:4] - seen[b][2:4]) for a, b in permutations(seen, 2)]
    return [(a, b, [*offset, math.hypot(*offset)]) for a, b, offset in offsets]


def _with_landmarks(observed: np.ndarray) -> dict[RowType, dict[str, np.ndarray]]:
    """An observation starts with the velocity, the position and the offsets of the landmarks."""
    count = len(observed)
    velocity, place = observed[:, :2], observed[:, 2:4]
    each = min(count, _LANDMARKS_SEEN)
    agent = np.arange(count).repeat(each)
    sightings = place[agent] + observed[:, 4 : 4 + 2 * each].reshape(-1, 2)
    same = np.abs(sightings[:, None] - sightings).sum(2) < 1e-4
    first, landmark = np.unique(same.argmax(1), return_inverse=True)

    to_landmarks = _offsets(place + COAST * velocity, sightings[first])
    distance = to_landmarks[..., 2]
    others = np.where(np.eye(count, dtype=bool)[..., None], np.inf, distance).min(1)
    lead = (others - distance).clip(-1, 1)
    sight = {"offset": to_landmarks[agent, landmark], "lead": lead[agent, landmark]}

    to_agents = _offsets(place, place)
    nearest = to_agents[..., 2].argsort(1)[:, 1 : 1 + _AGENTS_HEARD]
    source, target = nearest.ravel(), np.arange(count).repeat(nearest.shape[1])
    return {
        "agents": {"velocity": velocity},
        "landmark": {"gap": distance.min(0)},
        _SEEN_BY: {"edge_index": np.array([landmark, agent]), **sight},
        _SEES: {"edge_index": np.array([agent, landmark]), **sight},
        _NEAR: {
            "edge_index": np.array([source, target]),
            "offset": to_agents[target, source],
            "closing": velocity[source] - velocity[target],
        },
    }


def _offsets(starts: np.ndarray, ends: np.ndarray) -> np.ndarray:
    """``[starts, ends, 3]``: the vector from each start to each end, and its length."""
    vectors = ends - starts[:, None]
    return np.dstack([vectors, np.linalg.norm(vectors, axis=2)])
