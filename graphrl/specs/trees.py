"""Nested dicts as flat ones by path."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

from torchrl.data import Composite

from graphrl.specs.fields import Key


def leaves(tree: Any, path: Key = ()) -> Iterator[tuple[Key, Any]]:
    """The leaves of nested dicts or Composites, with their paths."""
    if isinstance(tree, Mapping | Composite):
        for name, child in tree.items():
            yield from leaves(child, (*path, name))
    else:
        yield path, tree


def nest(by_path: Mapping[Key, Any]) -> Any:
    """Undo ``leaves``."""
    if () in by_path:
        return by_path[()]
    tree: dict[str, Any] = {}
    for path, value in by_path.items():
        branch = tree
        for name in path[:-1]:
            branch = branch.setdefault(name, {})
        branch[path[-1]] = value
    return tree
