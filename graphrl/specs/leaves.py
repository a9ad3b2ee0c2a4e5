"""Leaf specs whose values depend on the size of a graph, and the ids of agents."""

from __future__ import annotations

import copy
import hashlib
from collections.abc import Callable, Sequence
from numbers import Integral
from typing import Any, NoReturn, Self

import torch
from torch import Tensor
from torch.types import Device
from torchrl.data import Composite, NonTensor, TensorSpec, Unbounded

from graphrl.ragged.store import Store
from graphrl.ragged.tensor import Ragged, store_and_index, wrap

AgentId = int | str
EMPTY = -1
"""The id in a slot that holds no agent."""


class LeafSpec(TensorSpec):
    """A spec of shape ``[*batch, *tail]`` that keeps its attributes through shape operations."""

    def __init__(self, tail: Sequence[int] = (), dtype: torch.dtype = torch.int64) -> None:
        super().__init__(
            shape=torch.Size(tail), space=None, device=torch.device("cpu"), dtype=dtype, domain=""
        )
        self.tail = torch.Size(tail)

    @property
    def _batch_shape(self) -> torch.Size:
        return torch.Size(self.shape[: self.ndim - len(self.tail)])

    def _settings(self) -> dict[str, object]:
        """What, beside type, shape and device, tells two specs apart."""
        return {}

    def clone(self) -> Self:
        return copy.copy(self)

    def _rebatched(self, operation: Callable[[Tensor], Tensor]) -> Self:
        out = self.clone()
        out.shape = (*operation(torch.empty(self._batch_shape)).shape, *self.tail)
        return out

    def _batch_of(self, shape: Sequence[Any]) -> tuple[int, ...]:
        sizes = tuple(shape[0] if len(shape) == 1 and not isinstance(shape[0], int) else shape)
        return sizes[: len(sizes) - len(self.tail)]

    def expand(self, *shape: Any) -> Self:
        return self._rebatched(lambda batch: batch.expand(self._batch_of(shape)))

    def _reshape(self, shape: Sequence[int]) -> Self:
        return self._rebatched(lambda batch: batch.reshape(self._batch_of(shape)))

    def _unflatten(self, dim: int, sizes: Sequence[int]) -> Self:
        return self._rebatched(lambda batch: batch.unflatten(dim % self.ndim, sizes))

    def squeeze(self, dim: int | None = None) -> Self:
        return self._rebatched(lambda b: b.squeeze() if dim is None else b.squeeze(dim % self.ndim))

    def unsqueeze(self, dim: int) -> Self:
        return self._rebatched(lambda batch: batch.unsqueeze(dim % (self.ndim + 1)))

    def unbind(self, dim: int = 0) -> tuple[Self, ...]:
        dim %= self.ndim
        return tuple(self._rebatched(lambda b: b.select(dim, 0)) for _ in range(self.shape[dim]))

    def __getitem__(self, index: Any) -> Self:
        if isinstance(index, tuple) and self.tail:  # Composite appends a slice per tail axis
            index = index[: len(index) - len(self.tail)]
        return self._rebatched(lambda batch: batch[index])

    def to(self, dest: torch.dtype | Device) -> Self:
        out = self.clone()
        if dest is not None and not isinstance(dest, torch.dtype):
            out.device = torch.device(dest)
        return out

    def __eq__(self, other: object) -> bool:
        return bool(
            type(other) is type(self)
            and (self.shape, self.device) == (other.shape, other.device)
            and self._settings() == other._settings()
        )

    def __repr__(self) -> str:
        settings = "".join(f"{name}={value!r}, " for name, value in self._settings().items())
        return f"{type(self).__name__}({settings}shape={list(self.shape)})"

    def encode(self, val: object, *, ignore_device: bool = False) -> Tensor:
        return torch.as_tensor(val, dtype=self.dtype, device=None if ignore_device else self.device)

    def _needs_graph(self, *args: object, **kwargs: object) -> NoReturn:
        raise NotImplementedError(
            f"The values of {type(self).__name__} depend on the graph. To list them, call "
            "all_actions(step) on the env without its transforms."
        )

    cardinality = enumerate = index = _project = _encode_eager = _needs_graph


class NodeIndex(LeafSpec):
    """A field that holds the row of a node in the same graph, or -1 for none.

    Batching offsets it as it does ``edge_index``; -1 stays -1.

    Args:
        node_type: in a heterogeneous graph, the type pointed at; by default the field's own.

    Examples:
        >>> import torch
        >>> from tensordict import TensorDict, lazy_stack
        >>> spec = gr.GraphSpec(nodes={"parent": gr.NodeIndex()})
        >>> tree = TensorDict(parent=torch.tensor([-1, 0]), edge_index=torch.tensor([[0], [1]]))
        >>> gr.GraphBatcher(spec)(lazy_stack([TensorDict(graph=tree)] * 2)).data.parent
        tensor([-1,  0, -1,  2])
    """

    def __init__(self, node_type: str | None = None) -> None:
        super().__init__()
        self.node_type = node_type

    def _settings(self) -> dict[str, object]:
        return {"node_type": self.node_type}

    def is_in(self, val: Tensor) -> bool:
        return val.dtype == self.dtype and bool((val >= -1).all())

    def rand(self, shape: Sequence[int] | None = None) -> Tensor:
        return self.zero(shape) - 1  # the one value that suits every graph


class AgentNode(NodeIndex):
    """The ``"node"`` entry of a group. It holds two flags, as transforms keep only the leaves.

    Attributes:
        team: whether the agents share one reward, which the root reward counts once.
        private: as in ``Agents``.
    """

    private = False

    def __init__(self, node_type: str | None, team: bool, private: bool = False) -> None:
        super().__init__(node_type)
        self.team, self.private = team, private

    def _settings(self) -> dict[str, object]:
        return {**super()._settings(), "team": self.team, "private": self.private}


def encode_id(agent: AgentId) -> int:
    """A non-negative int is itself. A string gets a number below -1, the same in every process."""
    if isinstance(agent, str):
        digest = hashlib.blake2b(agent.encode(), digest_size=8).digest()
        return -2 - (int.from_bytes(digest, "little") >> 2)
    if isinstance(agent, Integral) and not isinstance(agent, bool) and 0 <= agent < 2**63:
        return int(agent)
    raise ValueError(f"An agent id must be a string or a non-negative int, got {agent!r}.")


class RowsSpec(LeafSpec):
    """Any number of rows of the spec ``row``, laid along axis ``dim`` of each element.

    When ``packed``, values are ``Ragged``. Otherwise they are plain tensors.
    """

    def __init__(self, row: TensorSpec, dim: int = 0, packed: bool = False) -> None:
        super().__init__((*row.shape[:dim], -1, *row.shape[dim:]), row.dtype)
        self.dim = dim
        self.packed = packed
        self._set_row(row)

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "shape" and -1 not in value:
            raise ValueError(
                "A transform such as CatFrames keeps a tensor of one size, and the rows of this "
                "field vary. Keep the history in the env's observe(), or use memory=True."
            )
        super().__setattr__(name, value)

    def _set_row(self, row: TensorSpec) -> None:
        # Stock transforms rescale a spec by editing its space in place.
        self.row = row.clone()
        self.space, self.dtype, self.domain = self.row.space, row.dtype, row.domain

    def _settings(self) -> dict[str, object]:
        return {"row": self.row, "packed": self.packed}

    def clone(self) -> Self:
        out = super().clone()
        out._set_row(self.row)
        return out

    def to(self, dest: torch.dtype | Device) -> Self:
        out = super().to(dest)
        if not isinstance(dest, torch.dtype) or self.dtype.is_floating_point:
            out._set_row(self.row.to(dest))
        return out

    def _repeat(self, element: Tensor, shape: Sequence[int] | None) -> Tensor:
        batch = (*(shape or ()), *self._batch_shape)
        if not self.packed:
            return element.expand(*batch, *element.shape).clone()
        store = Store.from_lengths(element, torch.tensor([element.shape[self.dim]]), self.dim)
        return wrap(store, torch.zeros(batch, dtype=torch.int64, device=self.device))

    def zero(self, shape: Sequence[int] | None = None) -> Tensor:
        # An unpacked zero has one row, as TorchRL's checks broadcast it to the real size.
        return self._repeat(self.row.zero([0 if self.packed else 1]).movedim(0, self.dim), shape)

    def rand(self, shape: Sequence[int] | None = None) -> Tensor:
        return self._repeat(self.row.rand([1]).movedim(0, self.dim), shape)

    def is_in(self, val: Tensor) -> bool:
        if isinstance(val, Ragged):
            if store_and_index(val)[0].element_shape != self.tail:
                return False
            val = val.concat()
        if val.ndim < len(self.tail):
            return False
        rows = val.movedim(val.ndim - len(self.tail) + self.dim, 0)
        fits = rows.shape[rows.ndim - self.row.ndim :] == self.row.shape
        return fits and bool(self.row.is_in(rows))


def row_spec(spec: int | TensorSpec, name: str) -> TensorSpec:
    """The spec of one row, from a width or a TorchRL spec."""
    if isinstance(spec, int) and not isinstance(spec, bool) and spec > 0:
        return Unbounded((spec,), dtype=torch.float32)
    fixed = isinstance(spec, TensorSpec) and all(size > 0 for size in spec.shape)
    if not fixed or isinstance(spec, Composite | NonTensor):
        raise ValueError(
            f"{name} must be a positive width or the TorchRL spec of one row, such as "
            f"Categorical(3); got {spec!r}."
        )
    return spec.clone()  # type: ignore[union-attr]
