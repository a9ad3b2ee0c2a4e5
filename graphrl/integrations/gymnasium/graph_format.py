"""A single agent's observation with a ``spaces.Graph`` in it."""

from __future__ import annotations

from typing import Any

import numpy as np
from tensordict import TensorDictBase

from graphrl.agents.schema import EnvSchema
from graphrl.integrations.action_spaces import ActionSpaces, Masks
from graphrl.integrations.spaces import MASK, dict_space, spaces, to_space
from graphrl.specs.fields import EDGE, NODE, Field
from graphrl.specs.trees import nest


class GraphFormat:
    def __init__(self, env_schema: EnvSchema, max_options: int | None) -> None:
        self._env_schema, schema, (group,) = env_schema, env_schema.graph, env_schema.groups
        if schema.heterogeneous or any(part.kind == "per_row" for part in group.parts):
            raise ValueError(
                "A spaces.Graph is for a single-agent env with a GraphSpec, and no PerNode or "
                "PerEdge action. Pass max_nodes and max_edges."
            )
        limits: Any = dict.fromkeys((NODE, EDGE), max_options or 1)
        self.actions = actions = ActionSpaces(group, limits, padded=False)
        if not max_options and any(part.kind == "selection" for part in group.parts):
            raise ValueError("A selection needs max_options: the most nodes or edges in a graph.")
        # A Graph space can have links only if it has edge features.
        edges = _space_of(schema.edges[EDGE]) if schema.edges[EDGE] else spaces.Discrete(1)
        try:
            observed = {"graph": spaces.Graph(_space_of(schema.nodes[NODE]), edges)}
        except AssertionError as error:
            raise ValueError(
                "A spaces.Graph of these fields needs Gymnasium 1.4 or later. Upgrade it, or pass "
                "max_nodes and max_edges."
            ) from error
        observed |= {field.key[0]: to_space(field.row) for field in schema.context}
        if actions.counts:
            masks = {part.path: _mask_space(actions.by_part[part]) for part in actions.counts}
            observed[MASK] = dict_space(nest(masks))
        self.space: Any = spaces.Dict(observed)  # type: ignore[arg-type]

    def graph(self, step: TensorDictBase) -> dict[str, Any]:
        schema, graphs = self._env_schema.graph, self._env_schema.read_graphs(step)

        def read(fields: list[Field]) -> Any:
            arrays = {
                f.key[0]: graphs.values[f.key].cpu().numpy().astype(to_space(f.row).dtype)
                for f in fields
            }
            return arrays if len(arrays) > 1 else arrays[fields[0].key[0]]

        links = graphs.values["edge_index",].T.cpu().numpy().copy()
        edges = read(schema.edges[EDGE]) if schema.edges[EDGE] else np.zeros(len(links), np.int64)
        out = {"graph": spaces.GraphInstance(read(schema.nodes[NODE]), edges, links)}
        return out | {field.key[0]: read([field])[0] for field in schema.context}

    def agent(self, masks: Masks) -> dict[str, Any]:
        by_path = {p.path: _for_sample(self.actions.by_part[p], own) for p, own in masks.items()}
        return {MASK: nest(by_path)} if masks else {}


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
