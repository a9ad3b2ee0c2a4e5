"""A graph env as a Gymnasium env."""

from __future__ import annotations

import warnings
from typing import Any

import numpy as np
import torch
from tensordict import TensorDictBase
from torchrl.envs import EnvBase

from graphrl.actions.agent_rows import AgentRows
from graphrl.actions.categorical import CategoricalPart
from graphrl.actions.env_schema import EnvSchema
from graphrl.actions.legal import PASS
from graphrl.actions.part import ActionPart, DiscretePart
from graphrl.envs.base import close
from graphrl.extras import needs
from graphrl.integrations.spaces import (
    MASK,
    categories,
    leaf_spaces,
    pick,
    require_gymnasium,
    spaces,
    to_space,
)
from graphrl.specs.fields import EDGE, NODE, Field
from graphrl.specs.trees import nest

with needs("gymnasium"):
    import gymnasium

_PATIENCE = 100


def to_gymnasium(env: EnvBase, *, max_options: int | None = None) -> gymnasium.Env[Any, Any]:
    """Wrap one instance of a single-agent env on a homogeneous graph.

    The observation is a ``Dict`` of ``"graph"``, the context fields and, for a selection or a
    categorical action, ``"action_mask"`` in the form that its space's ``sample`` takes. The method
    ``action_masks()`` gives the same as one row of flags. Gymnasium lets any action of the space be
    taken, so an illegal one changes nothing, earns 0, warns and sets ``info["illegal_action"]``.
    The 100th truncates the episode.

    Args:
        env: the env.
        max_options: for a selection, the most nodes or edges. Gymnasium's spaces have one size.
            In an optional selection, the action ``max_options`` passes.
    """
    require_gymnasium()
    return _View(env, max_options)


class _View(gymnasium.Env):
    def __init__(self, env: EnvBase, max_options: int | None) -> None:
        self._env, self._env_schema = env, EnvSchema.of(env)
        schema, (self._group, *_) = self._env_schema.graph, self._env_schema.groups
        parts = self._group.parts
        if (
            schema.heterogeneous
            or self._env_schema.slot_groups
            or env.numel() != 1
            or any(p.kind == "per_row" for p in parts)
        ):
            raise ValueError(
                "to_gymnasium takes one instance of a single-agent env with a GraphSpec, and no "
                "PerNode or PerEdge action."
            )
        if any(part.dependence is not None for part in parts):
            raise ValueError(
                "to_gymnasium takes no After, as a Gymnasium mask cannot depend on another part."
            )
        if not max_options and any(part.kind == "selection" for part in parts):
            raise ValueError("A selection needs max_options: the most nodes or edges in a graph.")
        self._actions = {part: _action_space(part, max_options) for part in parts}
        self.action_space = _dict_space(nest({p.path: own for p, own in self._actions.items()}))
        # How many values each component of a discrete part has.
        self._counts = {
            part: found[1] for part, space in self._actions.items() if (found := categories(space))
        }
        # A Graph space can have links only if it has edge features.
        edges = _space_of(schema.edges[EDGE]) if schema.edges[EDGE] else spaces.Discrete(1)
        observed = {"graph": spaces.Graph(_space_of(schema.nodes[NODE]), edges)}
        observed |= {field.key[0]: to_space(field.row) for field in schema.context}
        if self._counts:
            masks = {part.path: _mask_space(self._actions[part]) for part in self._counts}
            observed[MASK] = _dict_space(nest(masks))
        self.observation_space = spaces.Dict(observed)  # type: ignore[arg-type]

    def _observe(self) -> dict[str, Any]:
        env_schema, step = self._env_schema, self._state
        graphs = env_schema.read_graphs(step)

        def read(fields: list[Field]) -> Any:
            arrays = {
                f.key[0]: graphs.values[f.key].cpu().numpy().astype(to_space(f.row).dtype)
                for f in fields
            }
            return arrays if len(arrays) > 1 else arrays[fields[0].key[0]]

        links = graphs.values["edge_index",].T.cpu().numpy().copy()
        fields = env_schema.graph.edges[EDGE]
        edges = read(fields) if fields else np.zeros(len(links), np.int64)
        out = {"graph": spaces.GraphInstance(read(env_schema.graph.nodes[NODE]), edges, links)}
        out |= {field.key[0]: read([field])[0] for field in env_schema.graph.context}
        agent_rows = AgentRows(step, graphs, self._group)
        self._masks = {part: self._mask(agent_rows, part) for part in self._counts}
        if self._masks:
            masks = {p.path: _for_sample(self._actions[p], m) for p, m in self._masks.items()}
            out[MASK] = nest(masks)
        return out

    def _mask(self, agent_rows: AgentRows, part: ActionPart) -> np.ndarray:
        """A row of flags for each component, as long as the longest."""
        assert isinstance(part, DiscretePart)
        counts, options = self._counts[part], part.legal(agent_rows)
        mask = np.zeros((*counts.shape, counts.max()), bool)
        legal = (options.action if part.kind == "selection" else options.source).cpu().numpy()
        if (legal >= (most := mask.size - part.optional)).any():
            raise ValueError(f"Row {legal.max()} can be chosen, but max_options is {most}.")
        mask.flat[legal] = True
        return mask

    def action_masks(self) -> np.ndarray:
        """A flag for each value of each discrete component, in the order of ``action_space``."""
        parts = {part.path: part for part in self._masks}
        flags = [np.zeros(0, bool)]
        for path, _ in leaf_spaces(self.action_space):
            if path in parts:
                mask, counts = self._masks[parts[path]], self._counts[parts[path]]
                flags.append(mask[np.arange(mask.shape[-1]) < counts[..., None]])
        return np.concatenate(flags)

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        if seed is not None:
            self._env.set_seed(seed)
        self._ignored = 0
        self._state: TensorDictBase = self._env.reset()
        return self._observe(), {}

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        values = {part: np.asarray(pick(action, part.path)) for part in self._actions}
        if not all(self._allows(part, values[part]) for part in self._masks):
            warnings.warn("An illegal action was ignored. Obey 'action_mask'.", stacklevel=2)
            self._ignored += 1
            return self._observe(), 0.0, False, self._ignored >= _PATIENCE, {"illegal_action": True}
        for part, value in values.items():
            tensor = torch.tensor(value).to(part.spec.dtype)
            if part.optional and value == self._actions[part].n - 1:
                tensor.fill_(PASS)
            self._state["action", *part.path] = tensor.reshape(
                (*self._env.batch_size, *value.shape)
            )
        step = self._env.step(self._state)
        self._state, following = self._env.step_mdp(step), step["next"]
        terminated, done = bool(following["terminated"]), bool(following["done"])
        return self._observe(), float(following["reward"]), terminated, done and not terminated, {}

    def _allows(self, part: ActionPart, value: np.ndarray) -> bool:
        mask = self._masks[part]
        option = value.reshape(mask.shape[:-1]) - getattr(self._actions[part], "start", 0)
        chosen = np.arange(mask.shape[-1]) == np.expand_dims(option, -1)
        return bool((chosen & mask).any(-1).all())

    def close(self) -> None:
        close(self._env)


def _action_space(part: ActionPart, max_options: int | None) -> Any:
    if part.kind == "selection":
        return spaces.Discrete((max_options or 1) + part.optional)
    space = to_space(part.spec)
    if not isinstance(part, CategoricalPart) or not isinstance(space, spaces.Box):
        return space
    # An integer Box samples without a mask.
    counts = part.offered.sum(-1)
    if counts.shape:
        return spaces.MultiDiscrete(counts, start=part.lowest)
    return spaces.Discrete(int(counts), start=int(part.lowest))


def _mask_space(space: Any) -> Any:
    if isinstance(space, spaces.MultiBinary):
        return spaces.Box(0, 2, space.shape, np.int8)
    if isinstance(space, spaces.MultiDiscrete):
        return spaces.Tuple([_mask_space(space[place]) for place in range(space.shape[0])])
    return spaces.MultiBinary(int(space.n))


def _for_sample(space: Any, mask: np.ndarray) -> Any:
    """``mask`` as a member of ``_mask_space(space)``."""
    if isinstance(space, spaces.MultiBinary):  # 0 and 1 fix a bit, and 2 leaves it free
        return np.where(mask.all(-1), 2, mask[..., 1]).astype(np.int8)
    if isinstance(space, spaces.MultiDiscrete):
        return tuple(_for_sample(space[place], own) for place, own in enumerate(mask))
    return mask[: space.n].astype(np.int8)


def _space_of(fields: list[Field]) -> Any:
    own = {field.key[0]: to_space(field.row) for field in fields}
    return spaces.Dict(own) if len(own) > 1 else own[fields[0].key[0]]


def _dict_space(tree: Any) -> Any:
    if not isinstance(tree, dict):
        return tree
    return spaces.Dict({name: _dict_space(branch) for name, branch in tree.items()})
