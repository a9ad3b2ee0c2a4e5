"""A graph env as a Gymnasium env."""

from __future__ import annotations

import warnings
from typing import Any

import numpy as np
from tensordict import TensorDictBase
from torchrl.envs import EnvBase

from graphrl.agents.rows import AgentRows
from graphrl.agents.schema import EnvSchema
from graphrl.batching.padding import Limit, limits_by_type
from graphrl.envs.base import close
from graphrl.integrations.gymnasium.graph_format import GraphFormat
from graphrl.integrations.padded import PaddedFormat
from graphrl.integrations.spaces import gymnasium, require_gymnasium

_PATIENCE = 100


def to_gymnasium(
    env: EnvBase,
    *,
    max_options: int | None = None,
    max_nodes: Limit | None = None,
    max_edges: Limit | None = None,
) -> gymnasium.Env[Any, Any]:
    """Wrap one instance of a single-agent env.

    With ``max_nodes`` and ``max_edges``, the observation is a ``Dict`` of ``Box`` spaces: the
    padded fields, their masks and the action mask. Without them it is a ``Dict`` of a
    ``spaces.Graph``, the context fields and an ``"action_mask"`` in the form that the action
    space's ``sample`` takes.

    The method ``action_masks()`` gives the legal actions as one row of flags. Gymnasium lets any
    action of the space be taken, so an illegal one changes nothing, earns 0, warns and sets
    ``info["illegal_action"]``. The 100th truncates the episode. The last action of an optional
    selection passes.

    Args:
        env: the env.
        max_options: for a selection on a ``spaces.Graph``, the most nodes or edges.
        max_nodes: the rows of each node type: one int, or a dict by type. A larger graph raises an
            error.
        max_edges: the same for the edge types.

    Returns:
        A ``gymnasium.Env``.

    Examples:
        >>> from graphrl.tasks import VertexCover
        >>> env = gr.to_gymnasium(VertexCover(nodes=10), max_nodes=12, max_edges=100)
        >>> observation, info = env.reset(seed=0)
        >>> observation["x"].shape, observation["edge_index"].shape
        ((12, 1), (2, 100))
    """
    require_gymnasium()
    env_schema = EnvSchema.of(env)
    if env_schema.slot_groups or env.numel() != 1:
        raise ValueError(
            "to_gymnasium takes one instance of a single-agent env. For agents, use to_pettingzoo."
        )
    if max_nodes is None and max_edges is None:
        return _View(env, env_schema, GraphFormat(env_schema, max_options))
    if max_nodes is None or max_edges is None or max_options is not None:
        raise ValueError("Give both max_nodes and max_edges, or else max_options.")
    limits = limits_by_type(env_schema.graph, max_nodes, max_edges)
    return _View(env, env_schema, PaddedFormat(env_schema, env_schema.groups[0], limits))


class _View(gymnasium.Env):
    def __init__(
        self, env: EnvBase, env_schema: EnvSchema, format: GraphFormat | PaddedFormat
    ) -> None:
        self._env, self._env_schema, self._format = env, env_schema, format
        self.observation_space, self.action_space = format.space, format.actions.space

    def _observe(self) -> dict[str, Any]:
        step = self._state[(0,) * self._state.ndim]
        graph, self._graphs = self._format.graph(step), self._env_schema.read_graphs(step)
        agent = AgentRows.from_steps(step, self._graphs, self._env_schema.groups[0])
        (self._masks,) = self._format.actions.masks(agent)
        return graph | self._format.agent(self._masks)

    def action_masks(self) -> np.ndarray:
        """A flag for each value of each discrete component, in the order of ``action_space``."""
        return self._format.actions.flags(self._masks)

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        if seed is not None:
            self._env.set_seed(seed)
        self._ignored = 0
        self._state: TensorDictBase = self._env.reset()
        return self._observe(), {}

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        actions = self._format.actions
        values = actions.split(action)
        if actions.illegal_parts(values, self._masks):
            warnings.warn("An illegal action was ignored. Obey 'action_mask'.", stacklevel=2)
            self._ignored += 1
            return self._observe(), 0.0, False, self._ignored >= _PATIENCE, {"illegal_action": True}
        for part, value in values.items():
            tensor = actions.to_tensor(part, value, self._graphs)
            self._state["action", *part.path] = tensor.reshape(
                (*self._env.batch_size, *tensor.shape)
            )
        step = self._env.step(self._state)
        self._state, following = self._env.step_mdp(step), step["next"]
        terminated, done = bool(following["terminated"]), bool(following["done"])
        return self._observe(), float(following["reward"]), terminated, done and not terminated, {}

    def close(self) -> None:
        close(self._env)
