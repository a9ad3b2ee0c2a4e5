"""A graph env as a Gymnasium env."""

from __future__ import annotations

import warnings
from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces
from tensordict import TensorDictBase
from torchrl.envs import EnvBase

from graphrl.agents.core import AgentRows
from graphrl.agents.schema import EnvSchema
from graphrl.batching.graphs import Graphs
from graphrl.batching.padding import Limit, limits_by_type
from graphrl.envs.base import close
from graphrl.envs.vectors import require_observed_masks, require_usable
from graphrl.integrations.padded import ActionSpaces, Masks, PaddedFormat
from graphrl.integrations.spaces import MASK, Space, dict_space, to_space
from graphrl.specs.fields import EDGE, NODE, Field, Owner, as_array, nest

Entries = dict[str, object]


def to_gymnasium(
    env: EnvBase,
    *,
    max_options: int | None = None,
    max_nodes: Limit | None = None,
    max_edges: Limit | None = None,
    replace_illegal: bool = True,
) -> gymnasium.Env[Any, Any]:
    """Wrap one instance of a single-agent env.

    With ``max_nodes`` and ``max_edges``, the observation is a ``Dict`` of ``Box`` spaces: the
    padded fields, their masks and the action mask. Without them it is a ``Dict`` of a
    ``spaces.Graph``, the context fields and an ``"action_mask"`` in the form that the action
    space's ``sample`` takes.

    The method ``action_masks()`` gives the legal actions as one row of flags. The last action of
    an optional selection passes.

    Args:
        env: the env.
        max_options: for a selection on a ``spaces.Graph``, the most nodes or edges.
        max_nodes: the rows of each node type: one int, or a dict by type. A larger graph raises an
            error.
        max_edges: the same for the edge types.
        replace_illegal: Gymnasium lets a caller take any action of the space. So for an illegal
            one the env plays a random legal one, warns and sets ``info["illegal_action"]``.
            False raises an error instead.

    Returns:
        A ``gymnasium.Env``.

    Examples:
        >>> from graphrl.tasks import VertexCover
        >>> env = gr.to_gymnasium(VertexCover(nodes=10), max_nodes=12, max_edges=100)
        >>> observation, info = env.reset(seed=0)
        >>> observation["x"].shape, observation["edge_index"].shape
        ((12, 1), (2, 100))
    """
    env_schema = EnvSchema.of(env)
    if env_schema.slot_groups or env.numel() != 1:
        raise ValueError(
            "to_gymnasium takes one instance of a single-agent env. For agents, use to_pettingzoo."
        )
    require_usable(env)
    format: GraphFormat | PaddedFormat
    if max_nodes is None and max_edges is None:
        format = GraphFormat(env_schema, max_options)
    elif max_nodes is None or max_edges is None or max_options is not None:
        raise ValueError("Give both max_nodes and max_edges, or else max_options.")
    else:
        limits = limits_by_type(env_schema.graph, max_nodes, max_edges)
        format = PaddedFormat(env_schema, env_schema.groups[0], limits)
    return GymnasiumView(env, env_schema, format, replace_illegal)


class GymnasiumView(gymnasium.Env):
    def __init__(
        self,
        env: EnvBase,
        env_schema: EnvSchema,
        format: GraphFormat | PaddedFormat,
        replace_illegal: bool,
    ) -> None:
        self._env, self._env_schema, self._format = env, env_schema, format
        self.observation_space, self.action_space = format.space, format.actions.space
        self._replace_illegal = replace_illegal

    def _observe(self) -> Entries:
        step = self._state[(0,) * self._state.ndim]
        self._graphs = self._env_schema.read_graphs(step)
        graph = self._format.graph(self._graphs)  # first, as it refuses a graph above the limits
        agent = AgentRows.from_steps(step, self._graphs, self._env_schema.groups[0])
        (self._masks,) = self._format.actions.masks(agent)
        return {**graph, **self._format.agent(self._masks)}

    def action_masks(self) -> np.ndarray:
        """A flag for each value of each discrete component, in the order of ``action_space``."""
        return self._format.actions.flags(self._masks)

    def reset(self, *, seed: int | None = None, options: object = None) -> tuple[Entries, Entries]:
        super().reset(seed=seed)
        if seed is not None:
            self._env.set_seed(seed)
        self._state: TensorDictBase = self._env.reset()
        require_observed_masks(self._env, self._env_schema)
        return self._observe(), {}

    def step(self, action: object) -> tuple[Entries, float, bool, bool, Entries]:
        rng = self.np_random if self._replace_illegal else None
        tensors, is_legal = self._format.actions.read(action, self._masks, self._graphs, rng)
        if not is_legal:
            warnings.warn(
                "An illegal action was played as a random legal one. An algorithm that obeys the "
                "mask, such as MaskablePPO, learns faster.",
                stacklevel=2,
            )
        for key, tensor in tensors.items():
            self._state[key] = tensor.reshape((*self._env.batch_size, *tensor.shape))
        step = self._env.step(self._state)
        self._state, following = self._env.step_mdp(step), step["next"]
        terminated, done = bool(following["terminated"]), bool(following["done"])
        info: Entries = {} if is_legal else {"illegal_action": True}
        reward = float(following["reward"])
        return self._observe(), reward, terminated, done and not terminated, info

    def close(self) -> None:
        close(self._env)


class GraphFormat:
    """Writes observations with a ``spaces.Graph``, as ``PaddedFormat`` writes padded ones."""

    def __init__(self, env_schema: EnvSchema, max_options: int | None) -> None:
        schema, (group,) = env_schema.graph, env_schema.groups
        if schema.heterogeneous or any(part.kind == "per_row" for part in group.parts):
            raise ValueError(
                "A spaces.Graph is for a single-agent env with a GraphSpec, and no PerNode or "
                "PerEdge action. Pass max_nodes and max_edges."
            )
        limits: dict[Owner, int] = dict.fromkeys((NODE, EDGE), max_options or 1)
        self.actions = actions = ActionSpaces(group, limits, padded=False)
        if not max_options and any(part.kind == "selection" for part in group.parts):
            raise ValueError("A selection needs max_options: the most nodes or edges in a graph.")
        # A Graph space can have links only if it has edge features.
        edges = _space_of(schema.edges[EDGE]) if schema.edges[EDGE] else spaces.Discrete(1)
        try:
            graph = spaces.Graph(_space_of(schema.nodes[NODE]), edges)
        except AssertionError as error:
            raise ValueError(
                "A spaces.Graph of these fields needs Gymnasium 1.4 or later. Upgrade it, or pass "
                "max_nodes and max_edges."
            ) from error
        observed = {field.key[0]: to_space(field.row) for field in schema.context}
        if actions.discrete:
            masks = {part.path: _mask_space(actions.by_part[part]) for part in actions.discrete}
            observed[MASK] = dict_space(nest(masks))
        self.space = spaces.Dict({"graph": graph, **observed})
        self._dtypes = {f: to_space(f.row).dtype for f in schema.fields if f.role != "edge_index"}

    def graph(self, graphs: Graphs) -> Entries:
        schema = graphs.schema

        def read(fields: list[Field]) -> Any:
            arrays = {
                f.key[0]: as_array(graphs.values[f.key]).astype(self._dtypes[f]) for f in fields
            }
            return arrays if len(arrays) > 1 else arrays[fields[0].key[0]]

        links = graphs.values["edge_index",].T.cpu().numpy().copy()
        edges = read(schema.edges[EDGE]) if schema.edges[EDGE] else np.zeros(len(links), np.int64)
        graph = spaces.GraphInstance(read(schema.nodes[NODE]), edges, links)
        if not len(links):  # Gymnasium's own functions fail on empty arrays
            graph = graph._replace(edges=None, edge_links=None)
        return {"graph": graph, **{field.key[0]: read([field])[0] for field in schema.context}}

    def agent(self, masks: Masks) -> Entries:
        by_path = {p.path: _for_sample(self.actions.by_part[p], masks[p]) for p in masks}
        return {MASK: nest(by_path)} if masks else {}


def _mask_space(space: Space) -> Space:
    if isinstance(space, spaces.MultiBinary):
        return spaces.Box(0, 2, space.shape, np.int8)
    if isinstance(space, spaces.MultiDiscrete):
        return spaces.Tuple([_mask_space(space[place]) for place in range(space.shape[0])])
    assert isinstance(space, spaces.Discrete)
    return spaces.MultiBinary(int(space.n))


def _for_sample(space: Space, mask: np.ndarray) -> object:
    """``mask`` as a member of ``_mask_space(space)``."""
    if isinstance(space, spaces.MultiBinary):  # 0 and 1 fix a bit, and 2 leaves it free
        return np.where(mask.all(-1), 2, mask[..., 1]).astype(np.int8)
    if isinstance(space, spaces.MultiDiscrete):
        return tuple(_for_sample(space[place], row) for place, row in enumerate(mask))
    assert isinstance(space, spaces.Discrete)
    return mask[: space.n].astype(np.int8)


def _space_of(fields: list[Field]) -> Space:
    by_name = {field.key[0]: to_space(field.row) for field in fields}
    return spaces.Dict(by_name) if len(fields) > 1 else by_name[fields[0].key[0]]
