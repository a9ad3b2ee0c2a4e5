"""Rollout files."""

from __future__ import annotations

from dataclasses import dataclass, field
from pathlib import Path

from tensordict import TensorDictBase
from torchrl.envs import EnvBase

from graphrl.data.batcher import GraphBatcher
from graphrl.data.columns import Columns, concatenate, dump_columns, load_columns
from graphrl.data.files import StrPath, malformed, read_file, write_file
from graphrl.data.graph_spec import BaseGraphSpec
from graphrl.data.layout import Layout
from graphrl.data.spec_json import dump_layout, load_layout


@dataclass(eq=False)
class Rollout:
    """What :func:`load_rollout` returns.

    Attributes:
        steps: the packed steps, memory-mapped. Writing to them leaves the file alone.
        spec: the spec of their graphs.
    """

    steps: TensorDictBase
    spec: BaseGraphSpec
    _layout: Layout = field(init=False, repr=False)


def batcher_of(layout: Layout) -> GraphBatcher:
    types = {g.name: g.node_type for g in layout.groups if g.name and g.node_type}
    return GraphBatcher(layout.spec, layout.key, node_types=types)


def save_rollout(
    path: StrPath, steps: TensorDictBase, env: EnvBase, *, append: bool = False
) -> None:
    """Write steps and the env's specs to one file. An interrupted save changes nothing.

    Args:
        path: the file, by custom ``*.safetensors``.
        steps: a rollout or a collector's batch, packed or not, with time on its last axis.
        env: the env that the steps came from.
        append: add to the file along the time axis, if it exists. This rewrites the file.
    """
    if not isinstance(steps, TensorDictBase):
        raise TypeError("save_rollout takes the path, then a TensorDict of steps, then the env.")
    path, layout = Path(path), Layout.of(env)
    if not steps.ndim:
        raise ValueError("A rollout needs a time axis. Stack the steps, or unsqueeze this one.")
    packed = batcher_of(layout).pack(steps).cpu()
    if append and path.exists():
        old = load_rollout(path)
        if dump_layout(old._layout) != dump_layout(layout):
            raise ValueError(f"{path} holds steps of an env with other fields or actions.")
        if old.steps.batch_size[:-1] != packed.batch_size[:-1]:
            raise ValueError(
                f"{path} has batch size {list(old.steps.batch_size)}, and these steps "
                f"{list(packed.batch_size)}. Only the last axis, time, may differ."
            )
        packed = concatenate([old.steps, packed], -1)
    columns, tensors = dump_columns(Columns.of(packed), merge=True)
    header = {
        "layout": dump_layout(layout),
        "batch_size": list(packed.batch_size),
        "names": list(steps.names),
        "columns": columns,
    }
    path.parent.mkdir(parents=True, exist_ok=True)
    write_file(path, "rollout", header, tensors)


def load_rollout(path: StrPath) -> Rollout:
    """Open a rollout file. This runs no code from it."""
    header, tensors = read_file(Path(path), "rollout")
    with malformed(path):
        layout = load_layout(header["layout"])
        steps = load_columns(header["columns"], tensors).steps(tuple(header["batch_size"]))
        if any(header["names"]):
            steps.refine_names(*header["names"])
    rollout = Rollout(steps, layout.spec)
    rollout._layout = layout
    return rollout
