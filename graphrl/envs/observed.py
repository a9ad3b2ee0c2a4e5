"""What all the envs of a batch show at one moment, and what their agents may do then.

Both kinds of env and the controller come here, so each check runs once for a whole batch.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
import torch
from tensordict import NonTensorData, NonTensorStack, TensorDict, TensorDictBase
from torch import Tensor

from graphrl.agents.categorical import CategoricalPart
from graphrl.agents.core import (
    ActionPart,
    AgentGroup,
    AgentRows,
    DiscretePart,
    Seats,
    all_true,
    choose_parts,
    first_true,
)
from graphrl.agents.selection import SelectionPart
from graphrl.batching.graphs import Graphs
from graphrl.specs.fields import Key, nest
from graphrl.specs.leaves import AgentId
from graphrl.specs.validation import GraphError

Entry = np.ndarray | Tensor | list[object]
"""A leaf of a step. A list holds a Python object for each env."""
Action = Mapping[Key, Tensor]
"""One group's action: by the path of each part, a row for each of its units."""


@dataclass(eq=False, slots=True)
class Observed:
    """The observations of all envs, and the done flags of the step that led to them.

    Attributes:
        fields: the fields of ``graphs`` as a step holds them.
        entries: the other leaves of a step: flags, extras, masks and slots.
        agents: the rows of each group, by its name.
        agent_ids: for each group of slots, the env's own id for each of its rows.
    """

    graphs: Graphs
    fields: dict[Key, Tensor]
    entries: dict[Key, Entry]
    agents: dict[str | None, AgentRows]
    agent_ids: dict[str | None, list[AgentId]] = field(default_factory=dict)

    def as_step(
        self, graph_key: Key, device: torch.device | None, rewards: Mapping[Key, Tensor]
    ) -> TensorDict:
        """A copy, which the caller may write to."""
        batch_size = self.graphs.batch_size
        leaves: dict[Key, object] = {
            (*graph_key, *key): value.clone() for key, value in self.fields.items()
        }
        for key, value in self.entries.items():
            if isinstance(value, np.ndarray):
                leaves[key] = torch.from_numpy(value.copy())
            elif isinstance(value, list):
                objects = [NonTensorData(item) for item in value]
                leaves[key] = NonTensorStack(*objects) if batch_size else objects[0]
            else:
                leaves[key] = value.clone()
        tree = nest({**leaves, **rewards})
        # The shapes are right by construction, and checking them is a tenth of a small env's step.
        build = TensorDict._new_unsafe if device is None else TensorDict
        for name in self.agent_ids:
            tree[name] = build(tree[name], self.agents[name].shape, device)
        return build(tree, batch_size, device)

    def require_options(self, previous: Observed | None = None) -> None:
        """Raise if an agent that has to act has no legal option."""
        for name, agents in self.agents.items():
            if previous is not None:
                _reuse_options(previous.agents[name], agents)
            for part in agents.group.parts:
                if isinstance(part, DiscretePart) and part.dependence is None:
                    agent = part.first_without_option(agents, part.options(agents))
                    if agent is not None:
                        raise self._error(agents, agent, _no_option(part))

    def take_action(
        self,
        group: str | None,
        step: TensorDictBase,
        checks: bool = True,
        stepping: np.ndarray | None = None,
    ) -> Action:
        """Read a group's action from a step, and check that it is legal.

        ``stepping`` has a flag for each env, and the action of the others may be anything.
        """

        def take(part: ActionPart, agents: AgentRows) -> Tensor:
            flat = part.take(agents, _read_part(step, part, agents))
            if checks:
                self._require_legal(part, agents, flat, stepping)
            return flat

        return {part.path: flat for part, flat in choose_parts(self.agents[group], take).items()}

    def _require_legal(
        self, part: ActionPart, agents: AgentRows, flat: Tensor, stepping: np.ndarray | None
    ) -> None:
        legal = part.is_legal(agents, flat)
        if all_true(legal):
            return
        illegal = agents.acts & ~(legal | part.is_skipped(agents))
        if stepping is not None:
            illegal &= torch.from_numpy(stepping).to(illegal.device)[agents.graph]
        if illegal.any():
            agent = first_true(illegal)
            raise self._error(agents, agent, part.why_illegal(agents, flat, agent))

    def _error(self, agents: AgentRows, agent: int, fault: str) -> GraphError:
        name = agents.group.name
        who = "The agent" if name is None else agent_label(self.agent_ids[name][agent], name)
        return GraphError(f"{who} {fault}", int(agents.graph[agent]))


def agent_label(agent: AgentId, group: str) -> str:
    """How a message names an agent."""
    name = repr(agent) if isinstance(agent, str) else agent  # NumPy's ints have a long repr
    return f"Agent {name} of group {group!r}"


def _reuse_options(before: AgentRows, agents: AgentRows) -> None:
    """A categorical part's options follow from its mask alone, which seldom changes."""
    for part in agents.group.parts:
        if isinstance(part, CategoricalPart) and part.path in before.options:
            mask = agents.masks[part.path]
            if mask.is_cpu and mask.equal(before.masks[part.path]):
                agents.options[part.path] = before.options[part.path]


def _no_option(part: ActionPart) -> str:
    later = [other.name for other in part.later] if isinstance(part, SelectionPart) else []
    condition = f" from which {later} can be completed" if later else ""
    return (
        f"has no legal option for {part.label!r} in this graph{condition}. Give it one (a "
        "selection with optional=True may pass), or terminate it."
    )


def _read_part(step: TensorDictBase, part: ActionPart, agents: AgentRows) -> Tensor:
    """A part's entry, in the group's shape."""
    key = agents.group.key("action", *part.path)
    if (value := step.get(key, None)) is None:
        raise KeyError(f"The action {key!r} is missing.")
    if value.is_floating_point() and not part.spec.dtype.is_floating_point:
        raise ValueError(
            f"The action {key!r} must have dtype {part.spec.dtype}, got {value.dtype}."
        )
    try:
        return part.conform(value, tuple(agents.shape))
    except ValueError as error:
        raise ValueError(f"The action {key!r} {error}") from None


def python_values(agents: AgentRows, action: Action) -> dict[Key, Sequence[object]]:
    """By path, each agent's value as a ``GraphEnv`` gets it. What follows a pass is None."""
    columns: dict[Key, Sequence[object]] = {}
    for part in agents.group.parts:
        values = part.to_python(agents, action[part.path])
        if part.dependence is not None:
            pairs = zip(columns[part.dependence.earlier.path], values, strict=True)
            values = [None if earlier is None else value for earlier, value in pairs]
        columns[part.path] = values
    return columns


def single_agent_rows(
    graphs: Graphs,
    group: AgentGroup,
    masks: Mapping[Key, Tensor],
    done: Tensor,
    previous: Observed | None,
) -> AgentRows:
    """The one agent of each graph. ``masks`` have a row for each."""
    device = graphs.device
    if previous is None:
        graph = torch.arange(graphs.count, device=device)
        acts = torch.ones_like(graph, dtype=torch.bool)
    else:
        graph, acts = previous.agents[None].graph, previous.agents[None].acts
    seats = Seats(graphs.batch_size, device, done=done)
    return AgentRows(graphs, group, graph, None, acts, {}, masks, seats, check=True)
