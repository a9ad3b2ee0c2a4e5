"""The choice of one node or one edge, or of none."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch
from torch import Tensor

from graphrl.agents.legal import PASS, LegalActions
from graphrl.agents.part import ActionPart, DiscretePart, Scene, Setting
from graphrl.agents.rows import AgentRows
from graphrl.ragged.segments import Segments
from graphrl.specs.actions import SelectEdge, Selection, SelectNode, is_placeholder
from graphrl.specs.as_json import load_edge_type
from graphrl.specs.fields import Field, Key, RowType


class SelectionPart(DiscretePart):
    """``SelectNode`` or ``SelectEdge``. Its action mask is one flag: whether it may pass.

    Attributes:
        noun: ``"node"`` or ``"edge"``.
        later: the parts that depend on it.
    """

    kind = "selection"
    is_one_choice = True
    mask_shape = (1,)
    row_type: RowType

    def __init__(self, path: Key, spec: Selection, setting: Setting) -> None:
        super().__init__(path, spec, setting)
        self.noun = "edge" if isinstance(spec, SelectEdge) else "node"
        self.row_type = self.points_at = spec.row_type_in(setting.graph, setting.who)
        self.optional, self.masked = spec.optional, spec.optional and setting.has_mask
        self.later: list[ActionPart] = []
        # An agent on a node chooses among the edges that leave it, or a node that it chose.
        self._own_edges: Key | None = None
        from_chosen = setting.after is not None and setting.after.among == "neighbors"
        if isinstance(self.row_type, tuple) and setting.node_type is not None and not from_chosen:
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
        saved = {"kind": name, "mask": self.spec.mask_field, "type": self.spec.row_type}
        return saved | {"optional": True} if self.optional else saved

    @staticmethod
    def load_spec(saved: dict[str, Any]) -> Selection | None:
        if saved["kind"] not in ("SelectNode", "SelectEdge"):
            return None
        common = {"mask": saved["mask"], "optional": saved.get("optional", False)}
        if saved["kind"] == "SelectNode":
            return SelectNode(node_type=saved["type"], **common)
        return SelectEdge(edge_type=load_edge_type(saved["type"]), **common)

    # Batches

    def options(self, agents: AgentRows) -> LegalActions:
        options = self._completable(agents)
        if self.dependence is not None:
            options = self.dependence.narrow(agents, options)
            return options.with_pass(self._may_pass(agents) | self.is_skipped(agents))
        return options.with_pass(self._may_pass(agents)) if self.optional else options

    def _may_pass(self, agents: AgentRows) -> Tensor:
        if self.masked:
            return agents.mask(self.path).reshape(-1)
        return torch.full_like(agents.acts, self.optional)

    def _completable(self, agents: AgentRows) -> LegalActions:
        """The unmasked rows from which each later part has a legal value."""
        if self.path not in agents.options:
            options = self._unmasked(agents)
            for part in self.later:
                assert part.dependence is not None
                if isinstance(part, SelectionPart):
                    kept = part.dependence.leaves_option(agents, options, part._completable(agents))
                    kept = kept | options.choices.spread(part._may_pass(agents))
                else:
                    kept = options.choices.spread(part.has_option(agents))
                options = options.select(kept)
            agents.options[self.path] = options
        return agents.options[self.path]

    def _unmasked(self, agents: AgentRows) -> LegalActions:
        graphs, rows = agents.graphs, agents.graphs.segments[self.row_type]
        if self.mask_field is None and agents.node is None:
            return LegalActions(rows, rows.local(), rows.all_rows)
        if self.mask_field is None:
            allowed = rows.all_rows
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

    @property
    def _is_plain(self) -> bool:
        """Whether a row is legal or not by itself, so that the options need not be listed."""
        return not (self.optional or self.later or self.dependence)

    def has_option(self, agents: AgentRows) -> Tensor:
        if self._is_plain and self.mask_field is None and self._own_edges is None:
            return agents.graphs.segments[self.row_type].lengths[agents.graph] > 0
        return super().has_option(agents)

    def is_legal(self, agents: AgentRows, flat: Tensor) -> Tensor:
        if not self._is_plain:
            return super().is_legal(agents, flat)
        graphs, rows = agents.graphs, agents.graphs.segments[self.row_type]
        flat = flat.reshape(-1).long()
        legal = (flat >= 0) & (flat < rows.lengths[agents.graph])
        if not rows.total:
            return legal
        chosen = (flat + rows.ptr[agents.graph]) * legal  # row 0 stands in for one out of range
        if self.mask_field is not None:
            legal &= graphs.values[self.mask_field.key].reshape(-1)[chosen]
        if self._own_edges is not None:
            legal &= graphs.values[self._own_edges][0][chosen] == agents.node
        return legal

    def seen_by_later(self, agents: AgentRows, flat: Tensor) -> AgentRows:
        if not self.later:
            return agents
        chosen = flat.reshape(-1).long()
        if self.dependence is not None:
            chosen = chosen.masked_fill(self.is_skipped(agents), PASS)
        return agents.having_chosen(self.path, chosen)

    def table_width(self, agents: AgentRows) -> int:
        """Passing is the last column, which -1 indexes."""
        most_rows = max([1, *agents.graphs.segments[self.row_type].lengths.tolist()])
        return most_rows + 1 if self.optional else most_rows

    def is_placeholder(self, action: Tensor) -> bool:
        return is_placeholder(action)

    def for_mega_graph(self, agents: AgentRows, flat: Tensor, order: Tensor | None) -> Tensor:
        chosen = flat + agents.graphs.segments[self.row_type].ptr[:-1]
        if not self._is_plain:
            chosen = chosen.masked_fill((flat == PASS) | self.is_skipped(agents), PASS)
            order = None if order is None else torch.cat([order, order.new_full((1,), PASS)])
        return chosen if order is None else order[chosen]

    # One instance

    def has_option_in(self, scene: Scene) -> np.ndarray | bool:
        if self.optional and (not self.masked or scene.masks[self.path].all()):
            return True
        if self._is_plain:
            return self._has_unmasked_in(scene)
        able = np.ones(1 if scene.nodes is None else len(scene.nodes), bool)
        for slot in scene.acting:
            able[slot] = self._may_pass_in(scene, slot) or self._completable_in(scene, slot).any()
        return able

    def _has_unmasked_in(self, scene: Scene) -> np.ndarray | bool:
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

    def _may_pass_in(self, scene: Scene, slot: int) -> bool:
        return bool(scene.masks[self.path][slot, 0]) if self.masked else self.optional

    def _completable_in(self, scene: Scene, slot: int) -> np.ndarray:
        """As :meth:`_completable`, with a flag for each row."""
        allowed = np.ones(scene.counts[self.row_type], bool)
        if self.mask_field is not None:
            allowed &= scene.graph[self.mask_field.key].reshape(-1)
        if self._own_edges is not None and scene.nodes is not None:
            allowed &= scene.graph[self._own_edges][0] == scene.nodes[slot]
        for part in self.later:
            assert part.dependence is not None
            if not isinstance(part, SelectionPart):
                able = part.has_option_in(scene)
                allowed &= able if isinstance(able, bool) else able[slot]
            elif not part._may_pass_in(scene, slot):
                later = part._completable_in(scene, slot)
                allowed &= part.dependence.leaves_option_in(scene, later)
        return allowed

    def decode(self, scene: Scene, value: np.ndarray, slot: int) -> int | None:
        row = int(value)
        if self.optional and row == PASS:
            if not self._may_pass_in(scene, slot):
                raise ValueError(f"passed for {self.label!r}, but its action_mask forbids that.")
            return None
        if fault := self._fault(scene, row, slot):
            raise ValueError(f"chose {self.noun} {row} for {self.label!r}, but {fault}.")
        return row

    def _fault(self, scene: Scene, row: int, slot: int) -> str | None:
        if row == PASS:
            return "only a selection with optional=True may pass"
        if not 0 <= row < scene.counts[self.row_type]:
            return f"the graph has {scene.counts[self.row_type]} {self.noun}s"
        if self.mask_field is not None and not scene.graph[self.mask_field.key][row]:
            return f"{self.mask_field.key[-1]!r} is false there"
        if self._own_edges is not None and scene.nodes is not None:
            source, node = scene.graph[self._own_edges][0, row], scene.nodes[slot]
            if source != node:
                return f"that edge leaves node {source}, and the agent is at {node}"
        return None
