"""VMAS's ``navigation``, through ``ProximityGraph``."""

from __future__ import annotations

import contextlib
import io

from torchrl.envs import Compose, EnvBase, StepCounter, TransformedEnv, VmasEnv

from graphrl.envs.transforms.proximity import ProximityGraph
from graphrl.errors import needs

# VMAS imports the old gym, which prints a notice.
with needs("vmas"), contextlib.redirect_stderr(io.StringIO()):
    import vmas  # noqa: F401


def navigation(agents: int = 4, edges: bool = True, *, num_envs: int = 1) -> EnvBase:
    """Agents reach their goals without colliding.

    With ``edges``, each receives messages from those within 0.6. The action is a force. The fields
    have these columns:

    - node ``x``: the agent's position; its velocity; its offset from its goal; 12 lidar readings.
    - edge ``edge_attr``: the vector from the receiving agent to the sender; its length.
    """
    env = VmasEnv("navigation", num_envs=num_envs, n_agents=agents, shared_rew=False)
    # VMAS reports its own step limit as a termination.
    return TransformedEnv(
        env, Compose(StepCounter(100), ProximityGraph(radius=0.6, k=None if edges else 0))
    )
