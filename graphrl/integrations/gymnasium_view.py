"""A graph env as a Gymnasium env."""

from __future__ import annotations

import warnings
from typing import Any

import numpy as np
import torch
from tensordict import TensorDictBase
from torchrl.envs import EnvBase

from graphrl.data.collate import Graphs
from graphrl.data.layout import Layout, Part, nest
from graphrl.data.options import Deciders
from graphrl.data.schema import EDGE, NODE, Field
from graphrl.data.stacks import Blocks
from graphrl.extras import needs
from graphrl.integrations.spaces import MASK, pick, spaces, to_space

with needs("gymnasium"):
    import gymnasium

_PATIENCE = 100


def to_gymnasium(env: EnvBase, *, max_options: int | None = None) -> gymnasium.Env[Any, Any]:
    """Wrap one instance of a single-agent env on a homogeneous graph.

    The observation is a ``Dict`` of ``"graph"``, the context fields and, for an action that is
    one discrete choice, ``"action_mask"``. Gymnasium lets any action of the space be taken, so an
    illegal one changes nothing, earns 0, warns and sets ``info["illegal_action"]``. The 100th
    truncates the episode.

    Args:
        env: the env.
        max_options: for a selection, the most nodes or edges. Gymnasium's spaces have one size.
    """
    return _View(env, max_options)


class _View(gymnasium.Env):
    def __init__(self, env: EnvBase, max_options: int | None) -> None:
        self._env, self._layout = env, Layout.of(env)
        schema, (self._group, *_) = self._layout.schema, self._layout.groups
        parts = self._group.parts
        if schema.typed or self._group.name or env.numel() != 1 or any(p.per_row for p in parts):
            raise ValueError(
                "to_gymnasium takes one instance of a single-agent env with a GraphSpec, and no "
                "PerNode or PerEdge action."
            )
        if not max_options and any(part.selects for part in parts):
            raise ValueError("A selection needs max_options: the most nodes or edges in a graph.")
        self._actions = {
            p: spaces.Discrete(max_options or 1) if p.selects else to_space(p.spec) for p in parts
        }
        self.action_space = _tree({part.path: space for part, space in self._actions.items()})
        self._choices = {p: s for p, s in self._actions.items() if isinstance(s, spaces.Discrete)}
        # A Graph space can have links only if it has edge features.
        edges = _space_of(schema.edges[EDGE]) if schema.edges[EDGE] else spaces.Discrete(1)
        observed = {"graph": spaces.Graph(_space_of(schema.nodes[NODE]), edges)}
        observed |= {field.key[0]: to_space(field.row) for field in schema.context}
        if self._choices:
            masks = {p.path: spaces.MultiBinary(int(s.n)) for p, s in self._choices.items()}
            observed[MASK] = _tree(masks)
        self.observation_space = spaces.Dict(observed)  # type: ignore[arg-type]

    def _observe(self) -> dict[str, Any]:
        layout, step = self._layout, self._state
        graphs = Graphs(layout.schema, Blocks.of(step).child(layout.key))

        def read(fields: list[Field]) -> Any:
            arrays = {
                f.key[0]: graphs.values[f.key].cpu().numpy().astype(to_space(f.row).dtype)
                for f in fields
            }
            return arrays if len(arrays) > 1 else arrays[fields[0].key[0]]

        links = graphs.values["edge_index",].T.cpu().numpy().copy()
        fields = layout.schema.edges[EDGE]
        edges = read(fields) if fields else np.zeros(len(links), np.int64)
        out = {"graph": spaces.GraphInstance(read(layout.schema.nodes[NODE]), edges, links)}
        out |= {field.key[0]: read([field])[0] for field in layout.schema.context}
        deciders = Deciders(step, graphs, self._group)
        self._masks = {part: self._mask(deciders, part) for part in self._choices}
        if self._masks:
            out[MASK] = nest({part.path: mask.copy() for part, mask in self._masks.items()})
        return out

    def _mask(self, deciders: Deciders, part: Part) -> np.ndarray:
        mask, legal = np.zeros(self._choices[part].n, np.int8), deciders.options(part).action.cpu()
        if (legal >= len(mask)).any():
            raise ValueError(f"Row {legal.max()} can be chosen, but max_options is {len(mask)}.")
        mask[legal.numpy()] = 1
        return mask

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        if seed is not None:
            self._env.set_seed(seed)
        self._ignored = 0
        self._state: TensorDictBase = self._env.reset()
        return self._observe(), {}

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        values = {part: np.asarray(pick(action, part.path)) for part in self._actions}
        if any(not 0 <= values[p] < len(m) or not m[values[p]] for p, m in self._masks.items()):
            warnings.warn("An illegal action was ignored. Obey 'action_mask'.", stacklevel=2)
            self._ignored += 1
            return self._observe(), 0.0, False, self._ignored >= _PATIENCE, {"illegal_action": True}
        for part, value in values.items():
            tensor = torch.tensor(value).to(part.spec.dtype)
            self._state["action", *part.path] = tensor.reshape(
                (*self._env.batch_size, *value.shape)
            )
        step = self._env.step(self._state)
        self._state, following = self._env.step_mdp(step), step["next"]
        terminated, done = bool(following["terminated"]), bool(following["done"])
        return self._observe(), float(following["reward"]), terminated, done and not terminated, {}

    def close(self) -> None:
        self._env.close(raise_if_closed=False)


def _space_of(fields: list[Field]) -> Any:
    own = {field.key[0]: to_space(field.row) for field in fields}
    return spaces.Dict(own) if len(own) > 1 else own[fields[0].key[0]]


def _tree(by_path: dict[Any, Any]) -> Any:
    def wrap(tree: Any) -> Any:
        return (
            spaces.Dict({k: wrap(v) for k, v in tree.items()}) if isinstance(tree, dict) else tree
        )

    return wrap(nest(by_path))
