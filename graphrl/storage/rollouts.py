"""Rollout files."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from filelock import FileLock
from tensordict import TensorDictBase

from graphrl.agents.as_json import (
    SCHEMA_KEY,
    dump_env_schema,
    dump_schema_of_steps,
    load_schema_of_steps,
    schema_from_text,
)
from graphrl.agents.schema import EnvLike, EnvSchema
from graphrl.batching.packer import Packer
from graphrl.errors import InputError
from graphrl.specs.graph import BaseGraphSpec
from graphrl.storage.files import StrPath, malformed, read_file, write_file
from graphrl.storage.migrations import upgrade_pickled_rollout, upgrade_rollout
from graphrl.storage.step_table import (
    StepTable,
    concatenate,
    dump_table,
    load_table,
    moved,
    time_axis,
)


@dataclass(eq=False)
class Rollout:
    """What :func:`load_rollout` returns.

    Attributes:
        steps: the packed steps, memory-mapped. Writing to them leaves the file alone.
        env_schema: the graph, the groups and the actions of the env that they came from.

    Examples:
        >>> from graphrl.tasks import Swarm
        >>> env = Swarm()
        >>> gr.save_rollout("swarm.safetensors", env.rollout(3), env)
        >>> rollout = gr.load_rollout("swarm.safetensors")
        >>> gr.GraphBatcher(rollout.spec)(rollout.steps).data.num_graphs
        3
    """

    steps: TensorDictBase
    env_schema: EnvSchema

    @property
    def spec(self) -> BaseGraphSpec:
        """The spec of the steps' graphs."""
        return self.env_schema.spec

    @classmethod
    def of(cls, steps: TensorDictBase, env: EnvLike | None = None) -> Rollout:
        """A checked and packed copy, on the CPU. Steps from ``from_transitions`` need no env."""
        if not isinstance(steps, TensorDictBase):
            raise TypeError(
                f"Expected steps as a TensorDict, got {type(steps).__name__}. Join a list of steps "
                "with tensordict.lazy_stack, and of a Rollout pass its steps and its env_schema."
            )
        if env is not None:
            env_schema = EnvSchema.of(env)
        elif SCHEMA_KEY in steps.keys() and steps.batch_size.numel():
            texts = set(steps.get(SCHEMA_KEY).reshape(-1).tolist())
            if len(texts) > 1:
                raise InputError("These steps are joined from logs with other fields or actions.")
            env_schema = schema_from_text(texts.pop())
        else:
            raise InputError(
                "These steps do not say which env they came from, as those of from_transitions do. "
                "Pass env= too, or where there is no such argument, gr.Rollout.of(steps, env)."
            )
        if not steps.ndim:
            raise InputError("A rollout needs a time axis. Stack the steps, or unsqueeze this one.")
        if env is None or SCHEMA_KEY not in steps.get("next", {}):  # else an extra has that name
            steps = steps.exclude(SCHEMA_KEY)
        packed = Packer(env_schema.graph, env_schema.key).pack_steps(steps)
        return cls(moved(packed.detach(), "cpu"), env_schema)

    def __setstate__(self, state: dict[str, Any]) -> None:
        upgrade_pickled_rollout(state)
        vars(self).update(state)


def save_rollout(
    path: StrPath, steps: TensorDictBase, env: EnvLike | None = None, *, append: bool = False
) -> None:
    """Write steps and the env's specs to one file. An interrupted save changes nothing.

    Args:
        path: the file, by convention ``*.safetensors``.
        steps: a rollout or a collector's batch, packed or not. Time is the axis named
            ``"time"``, or else the last.
        env: the env that the steps came from. Those of :func:`from_transitions` need none.
        append: add to the file along the time axis, if it exists. This rewrites the file.
            Processes that append to one file take turns.

    Examples:
        >>> from graphrl.tasks import VertexCover
        >>> env = VertexCover(num_envs=4)
        >>> gr.save_rollout("cover.safetensors", env.rollout(3), env)
        >>> gr.save_rollout("cover.safetensors", env.rollout(2), env, append=True)  # now [4, 5]
    """
    path, rollout = Path(path).expanduser(), Rollout.of(steps, env)
    packed, env_schema = rollout.steps, rollout.env_schema
    target = path.resolve()
    target.parent.mkdir(parents=True, exist_ok=True)
    if not append:
        _write(path, packed, env_schema)
        return
    with FileLock(target.with_name(f".{target.name}.lock")):  # the file itself is replaced
        _write(path, _appended(path, packed, env_schema) if path.exists() else packed, env_schema)


def _appended(path: Path, steps: TensorDictBase, env_schema: EnvSchema) -> TensorDictBase:
    """The steps in the file, followed by ``steps``."""
    old = _read(path, mapped=False)
    if dump_env_schema(old.env_schema) != dump_env_schema(env_schema):
        raise ValueError(f"{path} holds steps of an env with other fields or actions.")
    time = time_axis(old.steps)
    before, now = list(old.steps.batch_size), list(steps.batch_size)
    if len(before) == len(now) and time_axis(steps) != time:
        raise ValueError(
            f"Time is axis {time} in {path}, and axis {time_axis(steps)} in these steps. It is the "
            "axis named 'time', or else the last."
        )
    if len(before) != len(now) or any(before[i] != now[i] for i in range(len(now)) if i != time):
        axis = "the last axis" if time == len(before) - 1 else f"axis {time}"
        raise ValueError(
            f"{path} has batch size {before}, and these steps {now}. Only {axis}, time, may differ."
        )
    joined = concatenate([old.steps, steps], time)
    joined.names = steps.names if any(steps.names) else old.steps.names
    return joined


def _write(path: Path, packed: TensorDictBase, env_schema: EnvSchema) -> None:
    columns, tensors = dump_table(StepTable.of(packed), merge=True)
    header = {
        **dump_schema_of_steps(env_schema),
        "batch_size": list(packed.batch_size),
        "names": list(packed.names),
        "columns": columns,
    }
    write_file(path, "rollout", header, tensors)


def load_rollout(path: StrPath) -> Rollout:
    """Open a rollout file. This runs no code from it.

    Returns:
        A :class:`Rollout`, whose steps have the batch size with which they were saved.

    Examples:
        >>> from graphrl.tasks import VertexCover
        >>> env = VertexCover(num_envs=4)
        >>> gr.save_rollout("cover.safetensors", env.rollout(3), env)
        >>> gr.load_rollout("cover.safetensors").steps.batch_size
        torch.Size([4, 3])
    """
    return _read(Path(path).expanduser(), mapped=True)


def _read(path: Path, *, mapped: bool) -> Rollout:
    header, tensors = read_file(path, "rollout", mapped=mapped)
    with malformed(path):
        upgrade_rollout(header)
        env_schema = load_schema_of_steps(header)
        steps = load_table(header["columns"], tensors).steps(tuple(header["batch_size"]))
        if any(header["names"]):
            steps.refine_names(*header["names"])
    return Rollout(steps, env_schema)
