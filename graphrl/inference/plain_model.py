"""A policy as a function of plain tensors, in operations that ONNX has."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import NamedTuple, cast

import torch
from torch import Tensor, nn
from torchrl.data import Binary, Bounded, Unbounded

from graphrl.agents.core import ActionPart, AgentRows, Seats
from graphrl.agents.kinds import CategoricalPart
from graphrl.agents.legal import PASS
from graphrl.agents.schema import SlotGroup
from graphrl.agents.selection import SelectionPart
from graphrl.batching.graphs import Graphs
from graphrl.errors import InputError
from graphrl.inference.rewriting import Rewriting
from graphrl.policy.actor import GraphActor
from graphrl.policy.choosing import AgentDistribution, PartChoice
from graphrl.policy.encoding import Encoded
from graphrl.policy.heads import Head
from graphrl.policy.policy import MemoryState, Policy, policies_in
from graphrl.policy.probing import has_hooks, modules_in
from graphrl.policy.steps import GraphModule, PolicyLike
from graphrl.policy.trunk import Embedded
from graphrl.policy.values import GraphQ, QActor
from graphrl.specs.fields import NODE, Key, Owner, RowFormat, as_key
from graphrl.specs.leaves import NodeIndex

DRAWS = "(draws)"
"""The name of the input that lets a model sample. Only the check of the export turns it off."""


class Port(NamedTuple):
    """An input of the model.

    Attributes:
        row: the form of one of its rows.
        size: what it has a row for, along ``dim``: ``("rows", type)`` or ``("agents", group)``.
            None if it is a single row.
        targets: the node type that it points at; both ends for an ``edge_index``.
    """

    row: RowFormat
    size: tuple[str, Owner] | None
    dim: int = 0
    targets: tuple[str, ...] = ()


class PlainModel(nn.Module):
    """From the tensors of ``ports``, in that order, to those of ``outputs``.

    Each group's embeddings of its agents follow, for the check of the export.

    Attributes:
        samples: for each policy, whether it draws its actions. If any does, there is a last input,
            a flag without which it is greedy all the same.
    """

    def __init__(self, actors: Sequence[PolicyLike], greedy: bool | None = None) -> None:
        super().__init__()
        policies = [_policy_of(actor) for actor in actors]
        self.policies = cast(list[Policy], nn.ModuleList(policies))
        self.samples = [_samples(policy, greedy) for policy in policies]
        self.ports: dict[Key, Port] = {}
        self.outputs: list[Key] = []
        for policy in policies:
            for field in policy.env_schema.graph.fields:
                size = None if field.role == "context" else ("rows", field.owner)
                pointed = (field.target,) if field.target else ()
                targets = field.ends if field.role == "edge_index" else pointed
                self.ports[field.key] = Port(field, size, field.dim, targets)
            names = [("action", *part.path) for part in policy.group.parts]
            names += [] if policy.memory is None else [("next_memory",)]
            self.outputs += [as_key(policy.group.key(*name)) for name in names]
        of_agents = {key: port for policy in policies for key, port in _agent_ports(policy).items()}
        reserved = set(map(port_name, [*of_agents, *self.outputs]))
        if taken := [name for name in map(port_name, self.ports) if name in reserved]:
            raise InputError(f"The model has its own entry {taken[0]!r}. Rename the field.")
        self.ports |= of_agents

    def distributions(
        self, inputs: Mapping[Key, Tensor], rewriting: Rewriting | None = None
    ) -> Iterator[AgentDistribution]:
        """That of each group."""
        encoded: dict[int, Encoded] = {}  # groups may share an encoder
        for policy in self.policies:
            graph = Graphs.from_tensors(inputs, policy.env_schema.graph)
            if rewriting is not None:
                rewriting.batch_vectors += [rows.segment_ids for rows in graph.segments.values()]
            if (encoder := id(policy.trunk.encoder)) not in encoded:
                encoded[encoder] = policy.trunk.encode(graph)
            yield _distribution(policy, graph, encoded[encoder], inputs)

    def forward(self, *tensors: Tensor) -> tuple[Tensor, ...]:
        inputs = dict(zip(self.ports, tensors, strict=False))
        outputs, embeddings = [], []
        with Rewriting() as rewriting:
            distributions = self.distributions(inputs, rewriting)
            for distribution, samples in zip(distributions, self.samples, strict=True):
                outputs += _outputs(distribution, tensors[-1] if samples else None)
                embeddings.append(distribution.embedded.hidden)
        return (*outputs, *embeddings)


def port_name(key: Key) -> str:
    return "/".join(key)


def _policy_of(actor: PolicyLike) -> Policy:
    """The model would skip a hook on a TensorDict module or a head, as it does not call them."""
    skipped = [m for m in modules_in(actor, nn.Module) if isinstance(m, GraphModule | Head)]
    types = {type(module) for module in [actor, *skipped] if not isinstance(module, Head)}
    if types - {GraphActor, GraphQ, QActor} or any(map(has_hooks, skipped)):
        raise InputError(
            "export takes run.policy, a GraphActor or a GraphQ, without hooks or code of your "
            f"own around it. It got a {type(actor).__name__}."
        )
    return policies_in(actor)[0]


def _samples(policy: Policy, greedy: bool | None) -> bool:
    if greedy is False and policy.samples is None:
        raise InputError(
            "A policy from Q-learning has no probabilities to sample from. Export it greedily."
        )
    return bool(policy.samples) if greedy is None else not greedy


def _agent_ports(policy: Policy) -> dict[Key, Port]:
    group, ports = policy.group, {}
    size = ("agents", group.name) if isinstance(group, SlotGroup) else None
    if group.node_type is not None:
        node = RowFormat(Unbounded((), dtype=torch.int64))
        ports[group.key("node")] = Port(node, size, targets=(group.node_type,))
    for path, spec in group.observation.items():
        targets = (
            (spec.node_type or group.node_type or NODE,) if isinstance(spec, NodeIndex) else ()
        )
        ports[group.key("observation", *path)] = Port(RowFormat(spec), size, targets=targets)
    for part in group.parts:
        if part.masked:
            mask = Binary(shape=part.mask_shape, dtype=torch.bool)
            ports[group.key("action_mask", *part.path)] = Port(RowFormat(mask), size)
    if policy.memory is not None:
        ports[group.key("memory")] = Port(RowFormat(Bounded(-1, 1, (policy.trunk.width,))), size)
    return {as_key(key): port for key, port in ports.items()}


def _distribution(
    policy: Policy, graph: Graphs, encoded: Encoded, inputs: Mapping[Key, Tensor]
) -> AgentDistribution:
    """That of one group, all of whose agents act. A single agent's inputs have no first axis."""
    group = policy.group
    node = inputs[group.name, "node"] if isinstance(group, SlotGroup) else None

    def read(*names: str) -> Tensor:
        value = inputs[as_key(group.key(*names))]
        return value.unsqueeze(0) if node is None else value

    zeros = torch.zeros(1, dtype=torch.int64) if node is None else node * 0
    features = {path: read("observation", *path) for path in group.observation}
    masks = {part.path: read("action_mask", *part.path) for part in group.parts if part.masked}
    seats = Seats(torch.Size(), graph.device)
    agents = AgentRows(graph, group, zeros, node, zeros == 0, features, masks, seats)
    memory = None if policy.memory is None else MemoryState(read("memory"))
    return policy.distribution(agents, encoded, memory)


def _outputs(distribution: AgentDistribution, draws: Tensor | None) -> list[Tensor]:
    is_single, outputs = distribution.agents.node is None, []
    for part, value in distribution.decide(partial(_choose_by_tables, draws)).values.items():
        outputs.append(
            _as_declared(part, value[0] if is_single and part.kind != "per_row" else value)
        )
    if (memory := distribution.memory) is not None:
        outputs.append(memory[0] if is_single else memory)
    return outputs


def _as_declared(part: ActionPart, value: Tensor) -> Tensor:
    dtype = torch.float32 if part.spec.dtype == torch.bfloat16 else part.spec.dtype  # as in NumPy
    value = value.to(dtype)
    if part.kind == "continuous" and isinstance(part.spec, Bounded):  # after rounding
        return value.clamp(part.spec.low.to(value), part.spec.high.to(value))
    return value


def _choose_by_tables(draws: Tensor | None, choice: PartChoice) -> Tensor:
    """As ``greedy`` or ``sample``, with tables of flags where training has lists of options.

    Those lists need loops and searches that ONNX does not have.
    """
    head, embedded = choice.head, choice.embedded
    if head.earlier is not None:
        embedded = head.earlier(embedded)
    if isinstance(head.part, SelectionPart):
        return _select(head, head.part, embedded, draws)
    if isinstance(value := head.value, CategoricalPart):
        logits = head.unit_outputs(embedded)
        logits = _with_noise(logits.reshape(logits.shape[0], *value.mask_shape), draws)
        best = logits.masked_fill(~_categories(value, embedded.agents), -torch.inf).argmax(-1)
        return best + torch.from_numpy(value.lowest)
    offered = head.continuous(embedded)
    action = offered.mode() if draws is None else offered.sample().where(draws, offered.mode())
    return action.reshape(action.shape[0], *value.format.shape)


def _with_noise(scores: Tensor, draws: Tensor | None) -> Tensor:
    """With Gumbel noise, each score is the best as often as the softmax says."""
    if draws is None:
        return scores
    uniform = torch.rand_like(scores).clamp(2**-31, 1 - 2**-24)  # so that the noise is finite
    return (scores - (-uniform.log()).log()).where(draws, scores)


def _categories(part: CategoricalPart, agents: AgentRows) -> Tensor:
    offered = torch.from_numpy(part.offered).unsqueeze(0)
    return offered & agents.masks[part.path] if part.masked else offered


def _select(head: Head, part: SelectionPart, embedded: Embedded, draws: Tensor | None) -> Tensor:
    """An agent without any option gets ``PASS``."""
    agents, legal = embedded.agents, _completable(part, embedded.agents)
    passing = torch.full_like(agents.acts, torch.finfo(torch.float32).min, dtype=torch.float32)
    if head.passing is not None:
        passing = head.passing(embedded.hidden).squeeze(1).where(part.may_pass(agents), passing)
    if part.dependence is not None:
        chosen = part.dependence.chosen_rows(agents)
        fits = _goes_with(part, agents)
        after_a_pass = fits.new_zeros(1, fits.shape[1])
        legal = legal & torch.cat([after_a_pass, fits])[chosen + 1]  # PASS is -1
    agent, row = legal.nonzero(as_tuple=True)
    links = None
    if head.earlier is not None and head.earlier.links is not None:
        sources, targets = _links(part, agents)
        leads_to_option = (sources == chosen.unsqueeze(1)) & legal[:, targets]
        chooser, edge = leads_to_option.nonzero(as_tuple=True)
        option_of_cell = legal.flatten().long().cumsum(0) - 1
        option = option_of_cell[chooser * legal.shape[1] + targets[edge]]
        links = edge, option
    scores = head.score_options(embedded, agent, row, links)
    table = torch.full_like(legal, -torch.inf, dtype=scores.dtype).index_put((agent, row), scores)
    best = _with_noise(torch.cat([table, passing.unsqueeze(1)], 1), draws).argmax(1)
    return best.masked_fill(best == legal.shape[1], PASS)


def _completable(part: SelectionPart, agents: AgentRows) -> Tensor:
    """``[agents, rows]``: the unmasked rows from which each later part has a legal value."""
    graph = agents.graphs
    legal = agents.acts.unsqueeze(1).expand(-1, graph.segments[part.row_type].total)
    if part.mask_field is not None:
        legal = legal & graph.values[part.mask_field.key].reshape(1, -1)
    if part.own_edges is not None and agents.node is not None:
        legal = legal & (graph.values[part.own_edges][0] == agents.node.unsqueeze(1))
    for later in part.later:
        if isinstance(later, SelectionPart):
            left = _completable(later, agents).float() @ _goes_with(later, agents).float().T
            legal = legal & ((left > 0) | later.may_pass(agents).unsqueeze(1))
        elif isinstance(later, CategoricalPart):
            has_option = _categories(later, agents).any(-1).unsqueeze(-1)
            legal = legal & has_option.flatten(1).all(1, keepdim=True)
    return legal


def _goes_with(part: SelectionPart, agents: AgentRows) -> Tensor:
    """``[earlier rows, rows]``: whether the part may select a row after an earlier choice."""
    dependence, segments = part.dependence, agents.graphs.segments
    assert dependence is not None
    earlier, later = segments[dependence.earlier.row_type], segments[part.row_type]
    fits = torch.ones(earlier.total, later.total, dtype=torch.bool)
    if dependence.edge_type is not None:
        sources, targets = _links(part, agents)
        linked = torch.zeros_like(fits, dtype=torch.int64)
        linked = linked.index_put((sources, targets), torch.ones_like(sources))
        fits = linked > 0 if dependence.among == "neighbors" else linked == 0
    if dependence.excludes_chosen:
        fits = fits & (earlier.all_rows.unsqueeze(1) != later.all_rows)
    return fits


def _links(part: SelectionPart, agents: AgentRows) -> tuple[Tensor, Tensor]:
    """The earlier row that each link leaves, and the row of this part that it leads to."""
    edge_type = None if part.dependence is None else part.dependence.edge_type
    assert edge_type is not None
    sources, targets = agents.graphs.edges(edge_type)
    if part.row_type == edge_type:
        return sources, agents.graphs.segments[edge_type].all_rows
    return sources, targets
