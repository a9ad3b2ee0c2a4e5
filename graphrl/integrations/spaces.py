"""Between Gymnasium's spaces and TorchRL's specs."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torchrl.data import Binary, Bounded, Categorical, MultiCategorical, TensorSpec, Unbounded

from graphrl.data.graph_spec import GraphSpec
from graphrl.data.schema import Values
from graphrl.extras import needs

with needs("gymnasium"):
    from gymnasium import spaces

MASK = "action_mask"
Path = tuple[Any, ...]


def branches(space: Any) -> dict[Any, Any] | None:
    if isinstance(space, spaces.Dict):
        return dict(space.spaces)
    return dict(enumerate(space.spaces)) if isinstance(space, spaces.Tuple) else None


def leaf_spaces(space: Any, path: Path = ()) -> Iterator[tuple[Path, Any]]:
    children = branches(space)
    if children is None:
        yield path, space
    for name, child in (children or {}).items():
        yield from leaf_spaces(child, (*path, name))


def pick(value: Any, path: Path) -> Any:
    for name in path:
        value = value[name]
    return value


def to_spec(space: Any, *, action: bool = False) -> Any:
    """Discrete values count from 0. An observed box is unbounded, as many envs leave theirs."""
    if (children := branches(space)) is not None:
        return {str(name): to_spec(child, action=action) for name, child in children.items()}
    if isinstance(space, spaces.Discrete):
        return Categorical(int(space.n))
    if isinstance(space, spaces.MultiDiscrete):
        return MultiCategorical(torch.as_tensor(space.nvec.astype(np.int64)))
    if isinstance(space, spaces.MultiBinary):
        return Binary(shape=torch.Size(space.shape), dtype=torch.bool)
    if isinstance(space, spaces.Box) and not action:
        return Unbounded(space.shape or (1,), dtype=torch.float32)
    if isinstance(space, spaces.Box) and space.dtype.kind == "f":
        low, high = (torch.as_tensor(bound).float() for bound in (space.low, space.high))
        return Bounded(low, high, space.shape)
    raise ValueError(
        f"The space {space} is not supported. Use Discrete, MultiDiscrete, MultiBinary, a Box "
        "(of floats, for an action), or a Dict or Tuple of these."
    )


def from_env(space: Any, value: Any) -> Any:
    return np.asarray(value) - space.start if hasattr(space, "start") else value


def to_env(space: Any, value: Any) -> Any:
    """An action of ``to_spec(space)`` as a member of ``space``."""
    if (children := branches(space)) is not None:
        parts = {name: to_env(child, value[str(name)]) for name, child in children.items()}
        return parts if isinstance(space, spaces.Dict) else tuple(parts.values())
    if isinstance(space, spaces.Discrete):
        return int(value + space.start)
    array = np.asarray(value + getattr(space, "start", 0)).astype(space.dtype).reshape(space.shape)
    return array.clip(space.low, space.high) if isinstance(space, spaces.Box) else array


def to_space(spec: TensorSpec) -> Any:
    values = Values(spec)
    if isinstance(spec, Categorical) and values.shape and values.dtype == bool:
        return spaces.MultiBinary(values.shape)
    if isinstance(spec, MultiCategorical):
        return spaces.MultiDiscrete(spec.nvec.numpy())
    if isinstance(spec, Categorical):
        size = int(spec.space.n)
        return (
            spaces.MultiDiscrete(np.full(values.shape, size))
            if values.shape
            else spaces.Discrete(size)
        )
    limits: Any = (np.finfo if values.dtype.kind == "f" else np.iinfo)(values.dtype)
    return spaces.Box(*(values.bounds or (limits.min, limits.max)), values.shape, values.dtype.type)


def mask_of(space: Any, observation: Any, info: Any) -> Any:
    """The mask of an action space, from where Gymnasium and PettingZoo envs put it by custom."""
    for source in (observation, info):
        if isinstance(source, Mapping) and MASK in source:
            return _mask(space, source[MASK])
    return None


def _mask(space: Any, mask: Any) -> Any:
    if mask is not None and (children := branches(space)) is not None:
        given = mask if isinstance(mask, Mapping) else dict(enumerate(mask))
        return {str(n): _mask(children.get(n), own) for n, own in given.items() if own is not None}
    if isinstance(space, spaces.MultiDiscrete) and isinstance(mask, tuple):
        return [np.pad(own, (0, space.nvec.max() - len(own))) for own in mask]
    return mask


class GraphSpace:
    """Reads the members of a ``spaces.Graph``, whose features are named as PyG's are."""

    def __init__(self, space: spaces.Graph) -> None:
        self.nodes = _named(space.node_space, "x")
        self.edges = {} if space.edge_space is None else _named(space.edge_space, "edge_attr")

    def spec(self, nodes: Any = None, edges: Any = None, context: Any = None) -> GraphSpec:
        """Its spec, with some more fields."""
        own = [{n: to_spec(s) for n, (_, s) in f.items()} for f in (self.nodes, self.edges)]
        return GraphSpec(own[0] | (nodes or {}), own[1] | (edges or {}), context)

    def read(self, instance: Any) -> dict[str, Any]:
        if not isinstance(instance, spaces.GraphInstance):
            raise ValueError(f"Expected a GraphInstance, got {type(instance).__name__}.")
        links = np.asarray(() if instance.edge_links is None else instance.edge_links)
        if links.size and (links.ndim != 2 or links.shape[1] != 2):
            raise ValueError(f"edge_links must have shape [E, 2], got {list(links.shape)}.")
        graph: dict[str, Any] = {"edge_index": links.reshape(-1, 2).T}
        for values, fields in ((instance.nodes, self.nodes), (instance.edges, self.edges)):
            for name, (path, space) in fields.items():
                graph[name] = () if values is None else from_env(space, pick(values, path))
        return graph


def _named(space: Any, default: str) -> dict[str, tuple[Path, Any]]:
    return {name_of(path, default): (path, leaf) for path, leaf in leaf_spaces(space)}


def name_of(path: Path, default: str) -> str:
    """A field's name: its keys in a ``Dict``, and ``default`` with its place in a ``Tuple``."""
    named = bool(path) and isinstance(path[0], str)
    return "_".join(map(str, path if named else (default, *path)))
