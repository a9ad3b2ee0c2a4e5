"""A replay storage for graphs."""

from __future__ import annotations

import copy
from pathlib import Path
from typing import Any

import torch
from tensordict import TensorDictBase, lazy_stack
from torch import Tensor
from torchrl.data import Composite, LazyStackStorage

from graphrl.batching.packer import Packer
from graphrl.specs.fields import Key
from graphrl.specs.finding import find_graph_spec
from graphrl.specs.graph import BaseGraphSpec, schema_of
from graphrl.storage.files import StrPath, malformed, read_file, write_file
from graphrl.storage.pool import Allocator, Pool
from graphrl.storage.step_table import StepTable, time_axis
from graphrl.storage.table_files import dump_table, load_table
from graphrl.storage.without_spec import pack_by_names
from graphrl.storage.writers import buffer_writing_to, extend_by_steps, rewind

_FILE = "steps.safetensors"
# Equal rows are looked for in as many recent steps as the last write had, within these limits.
_LEAST_RECENT, _MOST_RECENT = 32, 4096


# TorchRL's buffers have a default collate function only for subclasses of its own storages.
class GraphStorage(LazyStackStorage):
    """A packed ring of steps for TorchRL's replay buffers, with ``dumps`` and ``loads``.

    A graph field that equals one in the same or the previous write is stored once. That covers
    a fixed topology, and a step's next graph. Samples are packed copies. A buffer that is
    extended with ``[envs, time]`` stores single steps, one env's after the other's.

    Args:
        max_size: the number of steps, which may be packed or not.
        scratch_dir: keep the data in memory-mapped files in this folder, until the process ends.
        device: where the data is, and where samples come out.
        spec: the spec of the graphs under ``"graph"``, or an env's ``observation_spec``. Steps
            are then checked and packed as by ``GraphBatcher.pack``. Without it, a graph is
            whatever holds an ``edge_index``, and unpacked context comes back as ``Ragged``.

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
        if spec is None:
            self._pack = pack_by_names
        elif isinstance(spec, Composite) and not isinstance(spec, BaseGraphSpec):
            key, graph_spec = find_graph_spec(spec)
            self._pack = Packer(schema_of(graph_spec), key).as_packed
        else:
            self._pack = Packer(schema_of(spec)).as_packed
        self._allocate = Allocator(self.device, None if scratch_dir is None else Path(scratch_dir))
        self._empty()

    def _empty(self) -> None:
        self._length = 0
        self._forms: dict[Key, str] = {}
        self._tails: dict[Key, tuple[int, ...]] = {}
        self._plain: dict[Key, Any] = {}
        self._pools: dict[tuple[Key, ...], Pool] = {}
        self._recent = torch.zeros(0, dtype=torch.int64, device=self.device)
        self._note_change()

    def _note_change(self) -> None:
        self._whole: TensorDictBase | None = None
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
        if all(pool.holds([table.leaves[k] for k in keys]) for keys, pool in self._pools.items()):
            self._write_plain(slots, table)
        else:
            self._write(slots, table)

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_whole": None}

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
        holders = [*self._plain.values(), *self._pools.values()]
        return sum(getattr(holder, "nbytes", 0) for holder in holders)

    def contains(self, item: Any) -> Any:
        return (item >= 0) & (item < len(self))

    def _slots(self, index: Any, limit: int) -> Tensor:
        if isinstance(index, tuple) and len(index) == 1:
            (index,) = index
        elif isinstance(index, tuple) and any(isinstance(item, slice) for item in index):
            raise IndexError("A GraphStorage has one axis, so it takes one index.")
        if isinstance(index, slice):
            index = range(*index.indices(len(self)))
            return torch.arange(len(index), device=self.device) * index.step + index.start
        slots = torch.as_tensor(index, device=self.device)
        if slots.dtype == torch.bool and slots.shape == (len(self),):
            return slots.nonzero()[:, 0]
        if slots.numel() and (slots.is_floating_point() or slots.dtype == torch.bool):
            raise IndexError(f"Expected ints, a slice or a mask of {len(self)} steps.")
        if ((slots < -len(self)) | (slots >= limit)).any():
            raise IndexError(f"An index is outside the {len(self)} stored steps.")
        return torch.where(slots < 0, slots + len(self), slots).long()

    def get(self, index: Any) -> TensorDictBase:
        slots = self._slots(index, len(self))
        # SliceSampler reads storage[:] for each sample, so a slice leaves the rows in place.
        table = self._read(slots.reshape(-1), copy_rows=not isinstance(index, slice))
        steps = table.steps(tuple(slots.shape), self.device)
        self._whole = steps if isinstance(index, slice) and index == slice(None) else None
        return steps

    def _read(self, slots: Tensor, copy_rows: bool) -> StepTable:
        leaves = StepTable(len(self), self._plain, {}).rows(slots).leaves
        for key, leaf in leaves.items():
            if isinstance(leaf, list):
                leaves[key] = copy.deepcopy(leaf)
        for keys, pool in self._pools.items():
            leaves.update(zip(keys, pool.read(slots, len(self), copy=copy_rows), strict=True))
        return StepTable(len(slots), leaves, self._tails or {(): ()})

    def set(self, cursor: Any, data: Any, *, set_cursor: bool = True) -> None:
        slots = self._slots(cursor, self.max_size)
        if not slots.numel():
            return
        self._whole, flat = None, slots.reshape(-1)
        buffer = buffer_writing_to(flat, self._attached_entities) if set_cursor else None
        if buffer is not None and isinstance(data, TensorDictBase) and data.ndim > slots.ndim:
            # A collector writes [envs, time], and the writer has taken each row for one step.
            rewind(buffer, flat)
            time = time_axis(data)
            written = extend_by_steps(buffer, self._pack(data).movedim(time, -1))
            if isinstance(cursor, Tensor):  # what extend() returns: where each row starts
                cursor.copy_(written.movedim(-1, time).reshape(len(flat), -1)[:, 0])
            return
        try:
            self._write(flat, self._table(data, slots.shape))
        except BaseException:
            if buffer is not None:
                rewind(buffer, flat)
            raise
        if set_cursor:
            self._set_last_cursor(cursor)

    def _table(self, data: Any, batch_size: torch.Size) -> StepTable:
        if isinstance(data, list | tuple):
            data = lazy_stack(list(data))
        if not isinstance(data, TensorDictBase):
            raise TypeError(f"GraphStorage holds TensorDicts, got {type(data).__name__}.")
        if data.batch_size != batch_size:
            raise ValueError(
                f"GraphStorage holds single steps: expected batch size {list(batch_size)}, got "
                f"{list(data.batch_size)}. Pass steps.reshape(-1)."
            )
        return StepTable.of(self._pack(data).to(self.device))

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
        size, earlier = min(max(self.max_size // 50, 256), 4096), self._recent
        length = len(self)
        try:
            for piece, rows in zip(slots.split(size), order.split(size), strict=True):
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
        self._forms, self._tails, self._plain, self._pools = table.forms(), table.tails, {}, {}
        for keys in table.twins():
            like: Any = torch.stack([table.leaves[key][:1] for key in keys], 1)
            self._pools[tuple(keys)] = Pool(like, self.max_size, self._allocate)
        pooled = {key for keys in self._pools for key in keys}
        for key, leaf in table.leaves.items():
            if isinstance(leaf, list):
                self._plain[key] = [None] * self.max_size
            elif key not in pooled:
                self._plain[key] = self._allocate((self.max_size, *leaf.shape[1:]), leaf.dtype)

    def _write_piece(self, slots: Tensor, table: StepTable, recent: Tensor) -> None:
        # All that can run out of memory comes first, so that no step is left half written.
        refs = [
            pool.add(torch.stack([table.leaves[key] for key in keys], 1), recent, len(self))  # type: ignore[arg-type]
            for keys, pool in self._pools.items()
        ]
        for pool, own in zip(self._pools.values(), refs, strict=True):
            pool.refs[slots] = own
        self._write_plain(slots, table)
        self._length = max(len(self), int(slots[-1]) + 1)

    def _write_plain(self, slots: Tensor, table: StepTable) -> None:
        for key, column in self._plain.items():
            if isinstance(column, list):
                for slot, item in zip(slots.tolist(), table.leaves[key], strict=True):
                    column[slot] = copy.deepcopy(item)
            else:
                column[slots] = table.leaves[key]

    def state_dict(self) -> dict[str, Any]:
        state = self._state()
        return state | {"tensors": {name: t.clone() for name, t in state["tensors"].items()}}

    def _state(self) -> dict[str, Any]:
        """It may rest on the live rows, so it holds only until the next write."""
        table = self._read(self._slots(slice(None), 0), copy_rows=False)
        header, tensors = dump_table(table, merge=False)
        return {"header": {"max_size": self.max_size, "columns": header}, "tensors": tensors}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        header = state_dict["header"]
        if header["max_size"] != self.max_size:
            raise ValueError(
                f"The saved storage has max_size {header['max_size']}, and this one "
                f"{self.max_size}. They must agree, or the oldest step would not go first."
            )
        with malformed("The saved storage"):
            table = load_table(header["columns"], state_dict["tensors"])
            steps = table.steps((table.count,)).to(self.device)
        before = dict(vars(self))
        self._empty()
        try:
            if table.count:
                slots = torch.arange(table.count, device=self.device)
                self._write(slots, StepTable.of(self._pack(steps)))
        except BaseException:
            self.__dict__.update(before)
            raise

    def dumps(self, path: StrPath) -> None:
        """Save to the folder ``path``. An interrupted save leaves the previous one whole."""
        Path(path).mkdir(parents=True, exist_ok=True)
        write_file(Path(path, _FILE), "buffer", **self._state())

    def loads(self, path: StrPath) -> None:
        """Replace the steps by those saved in ``path``, from a storage of the same size."""
        header, tensors = read_file(Path(path, _FILE), "buffer", mapped=True)
        self.load_state_dict({"header": header, "tensors": tensors})
