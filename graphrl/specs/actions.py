"""Actions whose options come from the graph."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Literal, get_args

import torch
from torch import Tensor
from torchrl.data import Composite, TensorSpec

from graphrl.settings import require_known
from graphrl.specs.fields import EdgeType, GraphSchema, RowType
from graphrl.specs.leaves import LeafSpec, RowsSpec, row_spec

Among = Literal["all", "others", "neighbors", "non_neighbors"]


def placeholder(dtype: torch.dtype) -> float:
    """What ``rand`` gives, since a spec cannot see the graph. The env draws a legal action."""
    return (torch.finfo if dtype.is_floating_point else torch.iinfo)(dtype).min


class _OnRows:
    """An action about the rows of ``row_type``, which is None if the graph has only one."""

    row_type: RowType | None

    def row_type_in(self, graph: GraphSchema, who: str) -> RowType:
        if isinstance(self, SelectEdge | PerEdge):
            return graph.edge_type(self.row_type, who)
        return graph.node_type(self.row_type, who)


class Selection(_OnRows, LeafSpec):
    """The choice of one row of the graph."""

    optional = False  # users' older pickles lack this attribute

    def __init__(self, mask: str | None, row_type: RowType | None, optional: bool) -> None:
        super().__init__()
        self.mask_field = mask
        self.row_type = row_type
        self.optional = optional

    def _settings(self) -> dict[str, object]:
        return {"mask": self.mask_field, "type": self.row_type, "optional": self.optional}

    def is_in(self, val: Tensor) -> bool:
        lowest = -1 if self.optional else 0
        return val.dtype == self.dtype and bool(((val >= lowest) | (val == self.rand())).all())

    def rand(self, shape: Sequence[int] | None = None) -> Tensor:
        return self.zero(shape).fill_(placeholder(self.dtype))


class SelectNode(Selection):
    """Choose a node. The action is its row in its own graph.

    Args:
        mask: the name of a boolean node field that is true for the legal nodes.
        node_type: in a heterogeneous graph, the type to choose from.
        optional: the agent may pass, unless its ``action_mask`` is False. ``act`` then gets None,
            and the step holds -1.

    Examples:
        ``act`` gets the row of a node whose ``free`` is true, or None for a pass.

        >>> import torch
        >>> from torchrl.data import Binary
        >>> spec = gr.GraphSpec(nodes={"x": 4, "free": Binary(1, dtype=torch.bool)})
        >>> action = gr.SelectNode(mask="free", optional=True)
    """

    def __init__(
        self, *, mask: str | None = None, node_type: str | None = None, optional: bool = False
    ) -> None:
        super().__init__(mask, node_type, optional)


class SelectEdge(Selection):
    """Choose an edge: for an agent in a group, one that leaves its node.

    The action is the edge's column in the ``edge_index`` of its own graph.

    Args:
        mask: the name of a boolean edge field that is true for the legal edges.
        edge_type: in a heterogeneous graph, the type to choose from.
        optional: as in :class:`SelectNode`.

    Examples:
        ``act`` gets an int, and ``edge_index[:, action]`` are the ends of that edge.

        >>> action = gr.SelectEdge(edge_type=("courier", "reaches", "parcel"))
    """

    row_type: EdgeType | None

    def __init__(
        self, *, mask: str | None = None, edge_type: EdgeType | None = None, optional: bool = False
    ) -> None:
        super().__init__(mask, edge_type, optional)


class PerRow(_OnRows, RowsSpec):
    """One value for each row of the graph."""

    def __init__(self, spec: TensorSpec, row_type: RowType | None) -> None:
        super().__init__(row_spec(spec, f"The spec of {type(self).__name__}"), packed=True)
        self.row_type = row_type

    def _settings(self) -> dict[str, object]:
        return {"spec": self.row, "type": self.row_type}

    def rand(self, shape: Sequence[int] | None = None) -> Tensor:
        if self.dtype in (torch.bool, torch.uint8):  # no value to spare for a placeholder
            return self.zero(shape)
        return self._repeat(self.row.zero([1]).fill_(placeholder(self.dtype)), shape)

    def is_in(self, val: Tensor) -> bool:
        return super().is_in(val) or (
            type(val) is type(self.rand()) and bool((val == self.rand()).all())
        )


class PerNode(PerRow):
    """Give each node a value of ``spec``: one ``Ragged`` action with one log-probability.

    Args:
        spec: the TorchRL spec of one node's value.
        node_type: in a heterogeneous graph, the type that gets values.

    Examples:
        One of three colours for each node, which ``act`` gets as an array of shape ``[nodes]``:

        >>> from torchrl.data import Categorical
        >>> action = gr.PerNode(Categorical(3))
    """

    def __init__(self, spec: TensorSpec, *, node_type: str | None = None) -> None:
        super().__init__(spec, node_type)


class PerEdge(PerRow):
    """Give each edge a value of ``spec``: one ``Ragged`` action with one log-probability.

    Args:
        spec: the TorchRL spec of one edge's value.
        edge_type: in a heterogeneous graph, the type that gets values.

    Examples:
        A price for each edge, which ``act`` gets as an array of shape ``[edges, 1]``:

        >>> from torchrl.data import Bounded
        >>> action = gr.PerEdge(Bounded(0, 1, (1,)))
    """

    def __init__(self, spec: TensorSpec, *, edge_type: EdgeType | None = None) -> None:
        super().__init__(spec, edge_type)


class After(LeafSpec):
    """A part of a dict action that is chosen after a selection, and in view of it.

    An option is legal only if the later parts can be completed from it. If the earlier part passes,
    ``act`` gets None for this one.

    Args:
        earlier: the name of a ``SelectNode`` or ``SelectEdge`` that comes before it in the action,
            and may be an ``After`` itself. In a list or a tuple, its place.
        spec: a selection, or a categorical or continuous spec.
        among: which rows a selection may take. ``"others"`` leaves out the earlier choice.
            ``"neighbors"`` are the targets of the edges that leave the chosen node, or for a
            ``SelectEdge`` those edges. ``"non_neighbors"`` are the rest, without the chosen node.
        edge_type: the edges that make neighbours, if several types fit.

    Examples:
        >>> new_edge = {
        ...     "source": SelectNode(optional=True),
        ...     "target": After("source", SelectNode(), among="non_neighbors"),
        ... }
    """

    def __init__(
        self,
        earlier: str | int,
        spec: TensorSpec,
        *,
        among: Among = "all",
        edge_type: EdgeType | None = None,
    ) -> None:
        if not isinstance(spec, TensorSpec) or isinstance(spec, Composite | PerRow | After):
            raise ValueError(
                "After takes one SelectNode(), SelectEdge(), or categorical or continuous spec; "
                f"got {spec!r:.60}. For several parts, give each its own After."
            )
        require_known(among, get_args(Among), "value of among")
        if among != "all" and not isinstance(spec, Selection):
            raise ValueError(f"among={among!r} is for a SelectNode or a SelectEdge.")
        if edge_type is not None and among not in ("neighbors", "non_neighbors"):
            raise ValueError("The edge_type of After is for among='neighbors' or 'non_neighbors'.")
        super().__init__(spec.shape, spec.dtype)
        self.earlier, self.spec, self.among = str(earlier), spec.to("cpu").clone(), among
        self.edge_type = edge_type

    def _settings(self) -> dict[str, object]:
        return {name: getattr(self, name) for name in ("earlier", "spec", "among", "edge_type")}

    def is_in(self, val: Tensor) -> bool:
        if isinstance(self.spec, Selection):  # it holds -1 after a pass
            return self.spec.is_in(val.masked_fill(val == -1, 0).cpu())
        return bool(self.spec.is_in(val.cpu()))

    def rand(self, shape: Sequence[int] | None = None) -> Tensor:
        return self.spec.rand(torch.Size([*(shape or ()), *self._batch_shape])).to(self.device)


def without_after(spec: TensorSpec) -> TensorSpec:
    """The spec of a part's own value."""
    return spec.spec if isinstance(spec, After) else spec
