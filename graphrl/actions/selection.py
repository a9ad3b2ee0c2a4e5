"""The choice of one node or one edge."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch
from torch import Tensor

from graphrl.actions.agent_rows import AgentRows
from graphrl.actions.part import DiscretePart, LegalActions, Scene, Setting
from graphrl.ragged.segments import Segments
from graphrl.specs.actions import SelectEdge, Selection, SelectNode, is_placeholder
from graphrl.specs.fields import Field, Key, RowType


class SelectionPart(DiscretePart):
    """``SelectNode`` or ``SelectEdge``.

    Attributes:
        noun: ``"node"`` or ``"edge"``.
    """

    kind = "selection"
    is_one_choice = True
    row_type: RowType

    def __init__(self, path: Key, spec: Selection, setting: Setting) -> None:
        super().__init__(path, spec, setting)
        self.noun = "edge" if isinstance(spec, SelectEdge) else "node"
        self.row_type = self.points_at = spec.row_type_in(setting.graph, setting.who)
        # An agent on a node chooses among the edges that leave it.
        self._own_edges: Key | None = None
        if isinstance(self.row_type, tuple) and setting.node_type is not None:
            if self.row_type[0] != setting.node_type:
                raise ValueError(
                    f"{setting.who} sits on {setting.node_type!r} nodes, which no {self.row_type} "
                    "edge leaves."
                )
            self._own_edges = setting.graph.edge_index[self.row_type].key
        self.mask_field = None if spec.mask_field is None else self._find_mask(setting)

    def _find_mask(self, setting: Setting) -> Field:
        flags = {
            field.key[-1]: field
            for field in setting.graph.fields
            if field.owner == self.row_type
            and field.row.dtype == torch.bool
            and field.shape in ((), (1,))
        }
        if self.spec.mask_field not in flags:
            raise ValueError(
                f"{setting.who}: mask={self.spec.mask_field!r} must name a field of one boolean "
                "per row, declared as Binary(1, dtype=torch.bool); "
                f"of such fields, {self.row_type!r} has {list(flags)}."
            )
        return flags[self.spec.mask_field]

    @staticmethod
    def fits(spec: object) -> bool:
        return isinstance(spec, Selection)

    def dump_spec(self) -> dict[str, Any]:
        name = "SelectEdge" if self.noun == "edge" else "SelectNode"
        return {"kind": name, "mask": self.spec.mask_field, "type": self.spec.row_type}

    @staticmethod
    def load_spec(saved: dict[str, Any]) -> Selection | None:
        if saved["kind"] == "SelectNode":
            return SelectNode(mask=saved["mask"], node_type=saved["type"])
        if saved["kind"] == "SelectEdge":
            return SelectEdge(mask=saved["mask"], edge_type=saved["type"] and tuple(saved["type"]))
        return None

    def legal(self, agents: AgentRows) -> LegalActions:
        graphs, rows = agents.graphs, agents.graphs.segments[self.row_type]
        if self.mask_field is None:
            allowed = torch.arange(rows.total, device=graphs.device)
        else:
            allowed = graphs.values[self.mask_field.key].reshape(-1).nonzero().squeeze(1)
        # The allowed rows fall into lists, one for each node or graph. An agent has one of them.
        if self._own_edges is not None:
            sources, order = graphs.values[self._own_edges][0][allowed].sort(stable=True)
            lists = Segments.from_segment_ids(sources, graphs.segments[self.row_type[0]].total)
            allowed, own_list = allowed[order], agents.node
        else:
            lists = Segments.from_segment_ids(rows.segment_ids[allowed], rows.count)
            own_list = agents.graph
        choices = lists
        if agents.node is not None:  # else each list is that of one agent already
            choices = Segments(lists.lengths[own_list])
            allowed = allowed[choices.rows(lists.ptr[own_list])]
        return LegalActions(choices, allowed - choices.spread(rows.ptr[agents.graph]), allowed)

    def has_option(self, agents: AgentRows) -> Tensor:
        if self.mask_field is None and self._own_edges is None:  # no need to list them
            return agents.graphs.segments[self.row_type].lengths[agents.graph] > 0
        return super().has_option(agents)

    def is_legal(self, agents: AgentRows, flat: Tensor) -> Tensor:
        graphs, rows = agents.graphs, agents.graphs.segments[self.row_type]
        flat = flat.reshape(-1).long()
        legal = (flat >= 0) & (flat < rows.lengths[agents.graph])
        if not rows.total:
            return legal
        chosen = (flat + rows.ptr[agents.graph]) * legal
        if self.mask_field is not None:
            legal &= graphs.values[self.mask_field.key].reshape(-1)[chosen]
        if self._own_edges is not None:
            legal &= graphs.values[self._own_edges][0][chosen] == agents.node
        return legal

    def table_width(self, agents: AgentRows) -> int:
        return max([1, *agents.graphs.segments[self.row_type].lengths.tolist()])

    def is_placeholder(self, action: Tensor) -> bool:
        return is_placeholder(action)

    def for_mega_graph(self, agents: AgentRows, flat: Tensor, order: Tensor | None) -> Tensor:
        chosen = flat + agents.graphs.segments[self.row_type].ptr[:-1]
        return chosen if order is None else order[chosen]

    def has_option_in(self, scene: Scene) -> np.ndarray | bool:
        allowed: slice | np.ndarray
        if self.mask_field is None:
            allowed = slice(None)
            any_allowed = scene.counts[self.row_type] > 0
        else:
            allowed = scene.graph[self.mask_field.key].reshape(-1)
            any_allowed = bool(allowed.any())
        if self._own_edges is None or not any_allowed:
            return any_allowed
        has_edge = np.zeros(scene.counts[self.row_type[0]], bool)
        has_edge[scene.graph[self._own_edges][0][allowed]] = True
        return has_edge[scene.nodes]

    def decode(self, scene: Scene, value: np.ndarray, slot: int) -> int:
        row = int(value)
        if fault := self._fault(scene, row, slot):
            raise ValueError(f"chose {self.noun} {row} for {self.label!r}, but {fault}.")
        return row

    def _fault(self, scene: Scene, row: int, slot: int) -> str | None:
        if not 0 <= row < scene.counts[self.row_type]:
            return f"the graph has {scene.counts[self.row_type]} {self.noun}s"
        if self.mask_field is not None and not scene.graph[self.mask_field.key][row]:
            return f"{self.mask_field.key[-1]!r} is false there"
        if self._own_edges is not None and scene.nodes is not None:
            source, node = scene.graph[self._own_edges][0, row], scene.nodes[slot]
            if source != node:
                return f"that edge leaves node {source}, and the agent is at {node}"
        return None
