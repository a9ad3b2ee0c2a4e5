"""A replay storage for graphs."""

from __future__ import annotations

import copy
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch
from tensordict import TensorDict, TensorDictBase, lazy_stack
from torch import Tensor
from torchrl.data import (
    Composite,
    LazyStackStorage,
    PrioritizedSampler,
    ReplayBuffer,
    RoundRobinWriter,
    SliceSampler,
    TensorDictReplayBuffer,
)

from graphrl.batching.packer import Packer, stack_densely
from graphrl.ragged.stacks import FlatStack
from graphrl.ragged.store import Allocator
from graphrl.ragged.tensor import Ragged
from graphrl.specs.fields import Key, as_key
from graphrl.specs.graph import BaseGraphSpec, find_graph_spec, schema_of
from graphrl.storage.files import StrPath, malformed, read_file, write_file
from graphrl.storage.migrations import upgrade_buffer, upgrade_pickled_storage
from graphrl.storage.pool import Pool
from graphrl.storage.step_table import StepTable, dump_table, load_table, moved, time_axis

_FILE = "steps.safetensors"
# A write looks for equal elements among the latest steps: as many as the write before it had,
# within these limits.
_LEAST_RECENT, _MOST_RECENT = 32, 4096


class _AllSteps(TensorDict):
    """``storage[:]``, to which ``buffer[key] = value`` would write in vain."""

    _new_unsafe = TensorDict._new_unsafe  # what is derived from it is plain

    def __setitem__(self, index: Any, value: Any) -> None:
        raise TypeError(
            "buffer[:] is a copy of the stored steps. To change those, call "
            "buffer.set_(key, value). To change the copy, call its set(key, value)."
        )


# TorchRL's buffers have a default collate function only for subclasses of its own storages.
class GraphStorage(LazyStackStorage):
    """A packed ring of steps for TorchRL's replay buffers, with ``dumps`` and ``loads``.

    A graph field that equals one in the same or the previous write is stored once. That covers
    a fixed topology, and a step's next graph. Samples are packed copies. A buffer that is
    extended with ``[envs, time]`` stores single steps, one env's after the other's.

    Args:
        max_size: the number of steps.
        scratch_dir: keep the data in memory-mapped files in this folder, until the process ends.
        device: where the data is, and where samples come out.
        spec: the spec of the graphs under ``"graph"``, or an env's ``observation_spec``. Steps
            are then checked and packed as by ``GraphBatcher.pack``. Without it, they must be
            packed already.

    Examples:
        >>> from torchrl.data import TensorDictReplayBuffer
        >>> from graphrl.tasks import VertexCover
        >>> buffer = TensorDictReplayBuffer(storage=GraphStorage(1000), batch_size=8)
        >>> _ = buffer.extend(VertexCover(num_envs=4).rollout(5).reshape(-1))
        >>> buffer.sample()["next", "graph", "x"].lengths().shape
        torch.Size([8])
    """

    def __init__(
        self,
        max_size: int,
        *,
        scratch_dir: StrPath | None = None,
        device: torch.device | str = "cpu",
        spec: Composite | None = None,
    ) -> None:
        if not 1 <= max_size < 2**40 or max_size % 1:
            raise ValueError(f"max_size must be a positive whole number, got {max_size!r}.")
        super().__init__(int(max_size), device=torch.device(device))
        if scratch_dir is not None and self.device.type != "cpu":
            raise ValueError("A storage with a scratch_dir must be on the CPU.")
        key: Key = ("graph",)
        if isinstance(spec, Composite) and not isinstance(spec, BaseGraphSpec):
            key, spec = find_graph_spec(spec)
        self._packer = None if spec is None else Packer(schema_of(spec), key)
        folder = None if scratch_dir is None else Path(scratch_dir).expanduser()
        self._allocate = Allocator(self.device, folder)
        self._empty()

    def _empty(self) -> None:
        self._length = 0
        self._forms: dict[Key, str] = {}
        self._tails: dict[Key, tuple[int, ...]] = {(): ()}
        self._dense: dict[Key, Tensor] = {}
        self._objects: dict[Key, list[object]] = {}
        self._pools: dict[tuple[Key, ...], Pool] = {}
        self._recent = torch.zeros(0, dtype=torch.int64, device=self.device)
        self._note_change()

    def _note_change(self) -> None:
        self._whole: TensorDictBase | None = None  # the latest storage[:], which may be edited
        super()._bump_mutation_revision()

    def _bump_mutation_revision(self) -> None:
        """Store the edits of a buffer's ``set_``, ``set_at_`` or ``update_``.

        These write into ``storage[:]``, which here is a copy, and then call this method.
        """
        edited = self._whole
        self._note_change()
        if edited is None or not len(self):
            return
        table, slots = StepTable.of(edited), torch.arange(len(self), device=self.device)
        if all(pool.holds([table.tensors[k] for k in keys]) for keys, pool in self._pools.items()):
            self._write_plain(slots, table)
        else:
            self._write(slots, table)

    def __getstate__(self) -> dict[str, object]:
        return super().__getstate__() | {"_whole": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        upgrade_pickled_storage(state)
        super().__setstate__(state)

    def __len__(self) -> int:
        return self._length

    # The slice samplers take these to count the stored steps, as in TorchRL's tensor storages.
    @property
    def shape(self) -> torch.Size:
        return torch.Size([len(self)])

    @property
    def _len_along_dim0(self) -> int:
        return len(self)

    def __repr__(self) -> str:
        return f"GraphStorage(len={len(self)}, max_size={self.max_size})"

    @property
    def nbytes(self) -> int:
        """The bytes allocated for tensors, spare room included."""
        dense = sum(column.nbytes for column in self._dense.values())
        return dense + sum(pool.nbytes for pool in self._pools.values())

    def contains(self, item: int | Tensor) -> bool | Tensor:
        return (item >= 0) & (item < len(self))

    def _slots(self, index: object, limit: int) -> Tensor:
        """Any index that TorchRL passes, as slot numbers from 0 to below ``limit``."""
        if isinstance(index, tuple) and len(index) == 1:
            (index,) = index
        elif isinstance(index, tuple) and any(isinstance(item, slice) for item in index):
            raise IndexError("A GraphStorage has one axis, so it takes one index.")
        if isinstance(index, slice):
            span = range(*index.indices(len(self)))
            return torch.arange(len(span), device=self.device) * span.step + span.start
        slots = torch.as_tensor(index, device=self.device)
        if slots.dtype == torch.bool and slots.shape == (len(self),):
            return slots.nonzero()[:, 0]
        if slots.numel() and (slots.is_floating_point() or slots.dtype == torch.bool):
            raise IndexError(f"Expected ints, a slice or a mask of {len(self)} steps.")
        if ((slots < -len(self)) | (slots >= limit)).any():
            raise IndexError(f"An index is outside the {len(self)} stored steps.")
        return torch.where(slots < 0, slots + len(self), slots).long()

    def get(self, index: object) -> TensorDictBase:
        slots = self._slots(index, len(self))
        # SliceSampler reads storage[:] for each sample, so a slice leaves the rows in place.
        table = self._read(slots.reshape(-1), copy_rows=not isinstance(index, slice))
        steps = table.steps(tuple(slots.shape), self.device)
        self._whole = None
        if isinstance(index, slice) and index == slice(None):
            self._whole = steps = _AllSteps(dict(steps.items()), steps.batch_size, steps.device)
        return steps

    def _read(self, slots: Tensor, copy_rows: bool) -> StepTable:
        table = StepTable(len(self), self._dense, self._objects, self._tails).rows(slots)
        table.objects = copy.deepcopy(table.objects)
        for keys, pool in self._pools.items():
            columns = pool.read(slots, len(self), copy=copy_rows)
            table.tensors.update(zip(keys, columns, strict=True))
        return table

    def set(self, cursor: object, data: object, *, set_cursor: bool = True) -> None:
        slots = self._slots(cursor, self.max_size)
        if not slots.numel():
            return
        self._whole, flat = None, slots.reshape(-1)
        buffer = _buffer_writing_to(flat, self._attached_entities) if set_cursor else None
        if buffer is not None and isinstance(data, TensorDictBase) and data.ndim > slots.ndim:
            # A collector writes [envs, time], and the writer has taken each row for one step.
            _rewind(buffer, flat)
            time = time_axis(data)
            written = _extend_by_steps(buffer, self._pack(data).movedim(time, -1))
            if isinstance(cursor, Tensor):  # what extend() returns: where each row starts
                cursor.copy_(written.movedim(-1, time).reshape(len(flat), -1)[:, 0])
            return
        try:
            self._write(flat, self._table(data, slots.shape))
        except BaseException:
            if buffer is not None:
                _rewind(buffer, flat)
            raise
        if set_cursor:
            self._set_last_cursor(cursor)

    def _table(self, data: object, batch_size: torch.Size) -> StepTable:
        if isinstance(data, list | tuple):
            data = lazy_stack(list(data))
        if not isinstance(data, TensorDictBase):
            raise TypeError(f"GraphStorage holds TensorDicts, got {type(data).__name__}.")
        if data.batch_size != batch_size:
            raise ValueError(
                f"GraphStorage holds single steps: expected batch size {list(batch_size)}, got "
                f"{list(data.batch_size)}. Pass steps.reshape(-1)."
            )
        return StepTable.of(moved(self._pack(data), self.device))

    def _pack(self, steps: TensorDictBase) -> TensorDictBase:
        """Dense steps with ``Ragged`` graph fields. They may be ``steps`` themselves."""
        if self._packer is not None:
            return self._packer.as_packed(steps)
        stack = FlatStack.of(steps)
        if not _is_packed(stack):
            raise ValueError(
                "These steps are not packed, so the storage needs the spec of their graphs. Pass "
                "spec=env.observation_spec to GraphStorage."
            )
        return steps if stack.position is None else stack_densely(stack, {})

    def _write(self, slots: Tensor, table: StepTable) -> None:
        added = torch.unique(slots[slots >= len(self)])
        if len(added) and added[-1] != len(self) + len(added) - 1:
            raise IndexError(f"A write must not leave a gap after the {len(self)} stored steps.")
        if not len(self):
            self._set_up(table)
        table.conform(self._forms)
        # Sorted, so that a filling buffer has no gap between pieces. Of two writes to one slot,
        # the later counts.
        slots, order = slots.sort(stable=True)
        last = torch.cat([slots.diff() > 0, slots.new_ones(1, dtype=torch.bool)])
        slots, order = slots[last], order[last]
        piece_size = min(max(self.max_size // 50, 256), 4096)
        earlier, length = self._recent, len(self)
        try:
            for piece, rows in zip(slots.split(piece_size), order.split(piece_size), strict=True):
                self._write_piece(piece, table.rows(rows), earlier)
                earlier = torch.cat([self._recent, piece])
        except BaseException:
            self._length = length  # the sampler is never told of the pieces that did fit
            raise
        finally:
            self._note_change()
        remembered = min(max(len(slots), _LEAST_RECENT), _MOST_RECENT)
        self._recent = torch.cat([self._recent, slots])[-remembered:]

    def _set_up(self, table: StepTable) -> None:
        """Make room for steps like those in ``table``."""
        self._forms, self._tails = table.forms(), table.tails
        self._pools = {
            keys: Pool(table.stack(keys, 1), self.max_size, self._allocate)
            for keys in table.store_groups()
        }
        self._dense = {
            key: self._allocate((self.max_size, *tensor.shape[1:]), tensor.dtype)
            for key, tensor in table.tensors.items()
            if not isinstance(tensor, Ragged)
        }
        self._objects = {key: [None] * self.max_size for key in table.objects}

    def _write_piece(self, slots: Tensor, table: StepTable, recent: Tensor) -> None:
        # All that can run out of memory comes first, so that no step is left half written.
        added = [
            pool.add(table.stack(keys, 1), recent, len(self)) for keys, pool in self._pools.items()
        ]
        for pool, refs in zip(self._pools.values(), added, strict=True):
            pool.refs[slots] = refs
        self._write_plain(slots, table)
        self._length = max(len(self), int(slots[-1]) + 1)

    def _write_plain(self, slots: Tensor, table: StepTable) -> None:
        """Write the leaves that are not ragged."""
        for key, column in self._dense.items():
            column[slots] = table.tensors[key]
        for key, items in self._objects.items():
            for slot, item in zip(slots.tolist(), table.objects[key], strict=True):
                items[slot] = copy.deepcopy(item)

    def state_dict(self, *, clone: bool = True) -> dict[str, Any]:
        """The steps as a JSON ``"header"`` and named ``"tensors"``.

        Args:
            clone: if False, the tensors may be the storage's own, and hold until its next write.
        """
        table = self._read(self._slots(slice(None), 0), copy_rows=False)
        columns, tensors = dump_table(table, merge=False)
        if clone:
            tensors = {name: tensor.clone() for name, tensor in tensors.items()}
        return {"header": {"max_size": self.max_size, "columns": columns}, "tensors": tensors}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        header = state_dict["header"]
        if header["max_size"] != self.max_size:
            raise ValueError(
                f"The saved storage has max_size {header['max_size']}, and this one "
                f"{self.max_size}. They must agree, or the oldest step would not go first."
            )
        with malformed("The saved storage"):
            table = load_table(header["columns"], state_dict["tensors"])
            if self._packer is not None:
                upgrade_buffer(table, self._packer)
            steps = table.steps((table.count,)).to(self.device)
        before = dict(vars(self))
        self._empty()
        try:
            if table.count:
                checked = steps if self._packer is None else self._pack(steps)
                self._write(torch.arange(table.count, device=self.device), StepTable.of(checked))
        except BaseException:
            self.__dict__.update(before)
            raise

    def dumps(self, path: StrPath) -> None:
        """Save to the folder ``path``. An interrupted save leaves the previous one whole."""
        folder = Path(path).expanduser()
        folder.mkdir(parents=True, exist_ok=True)
        write_file(folder / _FILE, "buffer", **self.state_dict(clone=False))

    def loads(self, path: StrPath) -> None:
        """Replace the steps by those saved in ``path``, from a storage of the same size."""
        header, tensors = read_file(Path(path, _FILE).expanduser(), "buffer", mapped=True)
        self.load_state_dict({"header": header, "tensors": tensors})


def _is_packed(stack: FlatStack) -> bool:
    """Whether some leaf is ``Ragged``, and every ``edge_index`` is. An action alone may be too."""
    keys = [as_key(key) for key in stack.tds[0].keys(True, True)]
    edges = [key for key in keys if key[-1] == "edge_index"]
    return any(map(stack.is_packed, keys)) and all(map(stack.is_packed, edges))


def _buffer_writing_to(slots: Tensor, buffers: Iterable[object]) -> ReplayBuffer | None:
    """The buffer whose cursor has just moved past ``slots``. It moves before the write is made."""
    for buffer in buffers:
        if isinstance(buffer, ReplayBuffer) and isinstance(buffer.writer, RoundRobinWriter):
            end = (int(slots[-1]) + 1) % buffer.storage.max_size
            if buffer.writer._cursor == end:
                return buffer
    return None


def _rewind(buffer: ReplayBuffer, slots: Tensor) -> None:
    """Take back the move past ``slots``, so that the next write leaves no gap."""
    buffer.writer._cursor = int(slots[0])
    buffer.writer._write_count -= len(slots)


def _extend_by_steps(buffer: ReplayBuffer, steps: TensorDictBase) -> Tensor:
    """Write a batch of any shape as single steps, and return their slots in that shape."""
    if isinstance(buffer, TensorDictReplayBuffer) and buffer.priority_key in steps.keys(True):
        if isinstance(buffer.sampler, PrioritizedSampler):
            raise ValueError(
                f"The buffer would read {buffer.priority_key!r} as one priority for each row of "
                "these steps. Call extend(steps.reshape(-1))."
            )
    if isinstance(sampler := buffer.sampler, SliceSampler) and steps.shape[:-1].numel() > 1:
        ids = [sampler.traj_key] if sampler.traj_key else [("collector", "traj_ids"), "episode"]
        if not sampler._fetch_traj or not any(key in steps for key in ids):
            raise ValueError(
                "Each env's steps are stored after another's, so a slice could run from one into "
                "the next. Give the SliceSampler a traj_key, such as a collector's traj_ids."
            )
    slots = buffer.writer.extend(steps.reshape(-1))
    buffer.sampler.extend(slots)
    return slots.view(steps.batch_size)
