"""Between Gymnasium's spaces and TorchRL's specs."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import gymnasium
import numpy as np
import torch
from gymnasium import spaces
from torchrl.data import Binary, Bounded, Categorical, MultiCategorical, TensorSpec, Unbounded

from graphrl.specs.fields import RowFormat
from graphrl.specs.graph import RESERVED_NAMES, GraphSpec

if tuple(map(int, gymnasium.__version__.split(".")[:2])) < (1, 2):
    raise ImportError(
        f"graphrl needs Gymnasium 1.2 or later, and {gymnasium.__version__} is installed. "
        "Run: pip install 'gymnasium>=1.2'"
    )

MASK = "action_mask"
Space = spaces.Space[Any]
ArraySpace = spaces.Box | spaces.Discrete | spaces.MultiDiscrete | spaces.MultiBinary
Name = str | int
"""A key of a ``Dict`` space, or a place in a ``Tuple``."""
Path = tuple[Name, ...]
Leaf = tuple[Path, Space]

OLD_GYM = (
    "That is the API of the old 'gym' package, and graphrl needs that of Gymnasium 1.2 or later. "
    "Port the env, or convert it with the package Shimmy."
)
_MOST_CATEGORIES = 10_000


def refuse_old_gym(space: object) -> None:
    if type(space).__module__.startswith("gym."):
        raise TypeError(f"The env's space {space} is from gym.spaces. {OLD_GYM}")


def branches(space: Space | None) -> dict[Name, Space] | None:
    if isinstance(space, spaces.Dict):
        return dict(space.items())
    return dict(enumerate(space.spaces)) if isinstance(space, spaces.Tuple) else None


def leaf_spaces(space: Space, path: Path = ()) -> Iterator[Leaf]:
    if (children := branches(space)) is None:
        yield path, space
    else:
        for name, child in children.items():
            yield from leaf_spaces(child, (*path, name))


def pick(value: Any, path: Path) -> Any:
    for name in path:
        value = value[name]
    return value


class Categories(NamedTuple):
    """The lowest value and the number of values of each component of a space."""

    lowest: np.ndarray
    counts: np.ndarray

    @property
    def exists(self) -> np.ndarray:
        """``[*counts.shape, most values]``: whether each component has each value."""
        return np.arange(self.counts.max()) < self.counts[..., None]


def categories(space: Space | None) -> Categories | None:
    """None unless the space is an array of categories."""
    if isinstance(space, spaces.Discrete):
        return Categories(np.asarray(space.start), np.asarray(space.n))
    if isinstance(space, spaces.MultiDiscrete):
        return Categories(space.start.astype(np.int64), space.nvec.astype(np.int64))
    if isinstance(space, spaces.MultiBinary):
        return Categories(np.zeros(space.shape, np.int64), np.full(space.shape, 2))
    if not isinstance(space, spaces.Box) or space.low.dtype.kind == "f":
        return None
    counts = np.asarray(space.high.astype(float) - space.low.astype(float) + 1)
    if counts.max() > _MOST_CATEGORIES:
        return None
    return Categories(space.low.astype(np.int64), counts.astype(np.int64))


def to_spec(space: Space, *, action: bool = False) -> TensorSpec | dict[str, object]:
    """Discrete values count from 0. An observed box has no bounds, as envs often exceed theirs."""
    if (children := branches(space)) is not None:
        return {str(name): to_spec(child, action=action) for name, child in children.items()}
    if isinstance(space, spaces.MultiBinary):
        return Binary(shape=torch.Size(space.shape), dtype=torch.bool)
    if isinstance(space, spaces.Box) and not action:
        return Unbounded(space.shape or (1,), dtype=torch.float32)
    if (found := categories(space)) is not None:
        counts = found.counts
        return MultiCategorical(torch.tensor(counts)) if counts.shape else Categorical(int(counts))
    if not isinstance(space, spaces.Box):
        raise ValueError(
            f"The space {space} is not supported. Use Discrete, MultiDiscrete, MultiBinary, Box, "
            "or a Dict or Tuple of these."
        )
    if not np.issubdtype(space.dtype, np.floating):
        raise ValueError(
            f"Each value of the integer action {space} is a category, and there are more than "
            f"{_MOST_CATEGORIES:,}. Narrow its bounds, or take floats and round them."
        )
    return Bounded(torch.tensor(space.low).float(), torch.tensor(space.high).float(), space.shape)


def from_env(space: Space, value: object) -> object:
    """A member of ``space`` as a value of ``to_spec(space)``."""
    return np.asarray(value) - space.start if hasattr(space, "start") else value


def to_env(space: Space, value: Any) -> object:
    """An action of ``to_spec(space)`` as a member of ``space``."""
    if (children := branches(space)) is not None:
        parts = {name: to_env(child, value[str(name)]) for name, child in children.items()}
        return parts if isinstance(space, spaces.Dict) else tuple(parts.values())
    if (found := categories(space)) is None:
        assert isinstance(space, spaces.Box)
        return np.asarray(value, space.dtype).reshape(space.shape).clip(space.low, space.high)
    array = np.asarray(np.reshape(value, found.counts.shape) + found.lowest, space.dtype)
    return int(array) if isinstance(space, spaces.Discrete) else array


def filler(space: Space | None) -> object:
    """A member that stands for nothing: the first category, or the number nearest to 0."""
    if (children := branches(space)) is not None:
        parts = {name: filler(child) for name, child in children.items()}
        return parts if isinstance(space, spaces.Dict) else tuple(parts.values())
    return to_env(space, np.zeros(space.shape or ())) if isinstance(space, ArraySpace) else None


def to_space(spec: TensorSpec) -> Space:
    values = RowFormat(spec)
    if isinstance(spec, Categorical) and values.shape and values.dtype == bool:
        # Stable-Baselines3 takes a MultiBinary only if its n is an int.
        return spaces.MultiBinary(values.shape if len(values.shape) > 1 else values.shape[0])
    if isinstance(spec, MultiCategorical):
        return spaces.MultiDiscrete(spec.nvec.numpy())
    if isinstance(spec, Categorical):
        size = int(spec.space.n)
        if values.shape:
            return spaces.MultiDiscrete(np.full(values.shape, size))
        return spaces.Discrete(size)
    limits: Any = (np.finfo if values.dtype.kind == "f" else np.iinfo)(values.dtype)
    return spaces.Box(*(values.bounds or (limits.min, limits.max)), values.shape, values.dtype.type)


def to_box(spec: TensorSpec, *rows: int) -> spaces.Box:
    """For ``[*rows, *spec.shape]``. Flags are int8, and other integers int64."""
    values = RowFormat(spec)
    low, high = values.bounds or (-np.inf, np.inf)
    dtype: Any = values.dtype.type if values.dtype.kind == "f" else np.int64
    if values.dtype == bool:
        low, high, dtype = 0, 1, np.int8
    if isinstance(low, np.ndarray) or isinstance(high, np.ndarray):
        low, high = (np.full((*rows, *values.shape), bound, dtype) for bound in (low, high))
    return spaces.Box(low, high, (*rows, *values.shape), dtype)


def dict_space(tree: Space | dict[str, Any]) -> Space:
    """Nested dicts of spaces as one space."""
    if not isinstance(tree, dict):
        return tree
    return spaces.Dict({name: dict_space(branch) for name, branch in tree.items()})


class GraphSpace:
    """Reads the members of a ``spaces.Graph``, whose features are named as PyG's are."""

    def __init__(self, space: spaces.Graph) -> None:
        edges = () if space.edge_space is None else leaf_spaces(space.edge_space)
        self.nodes = field_names(leaf_spaces(space.node_space), "x")
        self.edges = field_names(edges, "edge_attr")

    def spec(self, context: Mapping[str, TensorSpec] | None = None) -> GraphSpec:
        nodes = {name: to_spec(space) for name, (_, space) in self.nodes.items()}
        edges = {name: to_spec(space) for name, (_, space) in self.edges.items()}
        return GraphSpec(nodes, edges, context)

    def read(self, instance: object, hidden: Collection[str] = ()) -> dict[str, object]:
        if not isinstance(instance, spaces.GraphInstance):
            raise ValueError(f"Expected a GraphInstance, got {type(instance).__name__}.")
        links = np.asarray(() if instance.edge_links is None else instance.edge_links)
        if links.size and (links.ndim != 2 or links.shape[1] != 2):
            raise ValueError(f"edge_links must have shape [E, 2], got {list(links.shape)}.")
        graph: dict[str, object] = {"edge_index": links.reshape(-1, 2).T}
        for values, fields in ((instance.nodes, self.nodes), (instance.edges, self.edges)):
            for name, (path, space) in fields.items():
                if name not in hidden:
                    graph[name] = () if values is None else from_env(space, pick(values, path))
        return graph


def field_names(leaves: Iterable[Leaf], default: str) -> dict[str, Leaf]:
    """Name fields by their keys in a ``Dict``, and by ``default`` and the place in a ``Tuple``."""
    fields: dict[str, Leaf] = {}
    for path, space in leaves:
        has_name = bool(path) and isinstance(path[0], str)
        name = "_".join(map(str, path if has_name else (default, *path)))
        if name in RESERVED_NAMES or name.startswith("_"):
            name = f"{default}_{name}"
        if name in fields:
            raise ValueError(
                f"The observation's entries {fields[name][0]} and {path} would both be the field "
                f"{name!r}. Rename one."
            )
        fields[name] = path, space
    return fields
