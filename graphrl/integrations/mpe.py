"""MPE's ``simple_spread``, through the PettingZoo adapter."""

from __future__ import annotations

import math
from itertools import permutations
from typing import Any

from graphrl.envs.python.env import GraphEnv
from graphrl.extras import needs

with needs("pettingzoo"):
    from mpe2 import simple_spread_v4

from graphrl.integrations.pettingzoo.env import from_pettingzoo


def simple_spread(agents: int = 3, edges: bool = True) -> GraphEnv:
    """Agents cover as many landmarks. With ``edges``, each receives messages from all the others.

    An agent observes its three nearest landmarks and its nearest neighbour, so that the
    observation has one width for any number of agents.
    """

    def links(seen: dict[str, Any]) -> list[Any]:
        offsets = [(a, b, seen[a][2:4] - seen[b][2:4]) for a, b in permutations(seen, 2) if edges]
        return [(a, b, [*offset, math.hypot(*offset)]) for a, b, offset in offsets]

    env = simple_spread_v4.parallel_env(N=agents, num_agent_neighbors=1, num_landmark_neighbors=3)
    return from_pettingzoo(env, links, edge_features=3)
