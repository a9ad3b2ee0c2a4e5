"""Export a policy to ONNX."""

from __future__ import annotations

import copy
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple, cast
from unittest.mock import patch

import torch
from torch import Tensor, nn
from torchrl.data import Bounded

from graphrl.agents.core import AgentRows, Seats
from graphrl.agents.kinds import CategoricalPart
from graphrl.agents.legal import PASS
from graphrl.agents.schema import SlotGroup
from graphrl.agents.selection import SelectionPart
from graphrl.batching.graphs import Graphs
from graphrl.errors import InputError, needs
from graphrl.inference.evaluation import require_playable
from graphrl.inference.fixed import without_fixed
from graphrl.policy.actor import GraphActor, members_of
from graphrl.policy.choosing import PartChoice
from graphrl.policy.encoding import Encoded
from graphrl.policy.heads import Head
from graphrl.policy.policy import MemoryState, Policy, policies_in
from graphrl.policy.probing import has_hooks, modules_in
from graphrl.policy.steps import GraphModule, PolicyLike
from graphrl.policy.trunk import Embedded
from graphrl.policy.values import GraphQ, QActor
from graphrl.specs.fields import Key, RowFormat, as_key
from graphrl.storage.files import StrPath, replacing


def export(policy: PolicyLike, path: StrPath) -> None:
    """Write a policy's greedy actions on one graph as an ONNX model, for any number of rows.

    The inputs are the graph's fields by name, such as ``x`` and ``edge_index``, in their own
    units. An action mask, a group's ``node`` and ``observation``, and ``memory`` are inputs too.
    The output is ``action``, or one for each part and group, such as ``cars/action/speed``. With
    memory, ``next_memory`` follows.

    Args:
        policy: ``run.policy``, a ``GraphActor`` or a ``GraphQ``. Fixed groups are left out.
        path: the file to write, such as ``"policy.onnx"``.

    Examples:
        >>> import onnxruntime
        >>> from graphrl.tasks import VertexCover
        >>> gr.export(gr.GraphActor(VertexCover()), "policy.onnx")
        >>> [port.name for port in onnxruntime.InferenceSession("policy.onnx").get_inputs()]
        ['x', 'edge_index']
    """
    with needs("onnx"):
        import onnxscript  # noqa: F401 (torch would name it only after the slow part)

    require_playable(policy)
    model = PlainModel(members_of(without_fixed(policy)))
    model = copy.deepcopy(model).cpu().float().eval().requires_grad_(False)
    exported = _to_onnx(model)
    for node in exported.model.graph:
        is_scatter = node.op_type == "ScatterND"
        if is_scatter and node.attributes.get_string("reduction", "none") != "none":
            raise InputError(
                "The policy cannot be exported, as ONNX Runtime's threads lose some of the terms "
                "of index_add and of index_put with accumulate. Use scatter_add in your layer."
            )
        node.metadata_props.clear()  # stack traces, with this machine's paths
    with replacing(Path(path).expanduser()) as scratch:
        scratch.write_bytes(exported.model_proto.SerializeToString())


class Port(NamedTuple):
    """An input: ``row``, once for each of the things that ``size`` counts, along ``dim``."""

    row: Tensor
    size: object | None
    dim: int = 0


class PlainModel(nn.Module):
    """From the tensors of ``ports``, in that order, to the greedy actions and the next memory."""

    def __init__(self, actors: Sequence[PolicyLike]) -> None:
        super().__init__()
        policies = [_policy_of(actor) for actor in actors]
        self.policies = cast(list[Policy], nn.ModuleList(policies))
        self.ports: dict[Key, Port] = {}
        for policy in policies:
            for field in policy.env_schema.graph.fields:
                size = None if field.role == "context" else ("rows", field.owner)
                self.ports[field.key] = Port(_blank(field), size, field.dim)
        of_agents = {key: port for policy in policies for key, port in _agent_ports(policy).items()}
        outputs = [as_key(key) for actor in actors for key in getattr(actor, "out_keys", ())]
        if taken := [key for key in self.ports if key in of_agents or key in outputs]:
            raise InputError(f"The model has its own entry {_name(taken[0])!r}. Rename the field.")
        self.ports |= of_agents

    def by_key(self, *tensors: Tensor) -> dict[Key, Tensor]:
        inputs = dict(zip(self.ports, tensors, strict=True))
        outputs: dict[Key, Tensor] = {}
        encoded: dict[int, Encoded] = {}  # groups may share an encoder
        for policy in self.policies:
            graph = Graphs.from_tensors(inputs, policy.env_schema.graph)
            if (encoder := id(policy.trunk.encoder)) not in encoded:
                encoded[encoder] = policy.trunk.encode(graph)
            outputs |= _act(policy, graph, encoded[encoder], inputs)
        return outputs

    def forward(self, *tensors: Tensor) -> tuple[Tensor, ...]:
        return tuple(self.by_key(*tensors).values())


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


def _agent_ports(policy: Policy) -> dict[Key, Port]:
    group, rows = policy.group, {}
    if isinstance(group, SlotGroup):
        rows[group.key("node")] = torch.tensor(0)
    for path, spec in group.observation.items():
        rows[group.key("observation", *path)] = _blank(RowFormat(spec))
    for part in group.parts:
        if part.masked:
            rows[group.key("action_mask", *part.path)] = torch.ones(part.mask_shape).bool()
    if policy.memory is not None:
        rows[group.key("memory")] = torch.zeros(policy.trunk.width)
    return {as_key(key): Port(row, group.name) for key, row in rows.items()}


def _act(
    policy: Policy, graph: Graphs, encoded: Encoded, inputs: Mapping[Key, Tensor]
) -> dict[Key, Tensor]:
    """The outputs of one group, all of whose agents act. A single agent's have no first axis."""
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
    distribution = policy.distribution(agents, encoded, memory)

    outputs = {}
    for part, value in distribution.decide(_greedy_by_tables).values.items():
        value = (value[0] if node is None and part.kind != "per_row" else value).to(part.spec.dtype)
        if part.kind == "continuous" and isinstance(part.spec, Bounded):  # after rounding
            value = value.clamp(part.spec.low.cpu(), part.spec.high.cpu())
        outputs[group.key("action", *part.path)] = value
    if (remembered := distribution.memory) is not None:
        outputs[group.key("next_memory")] = remembered[0] if node is None else remembered
    return {as_key(key): value for key, value in outputs.items()}


def _blank(row: RowFormat) -> Tensor:
    return torch.from_numpy(row.blank()).to(row.row.dtype)


def _to_onnx(model: PlainModel) -> torch.onnx.ONNXProgram:
    """Trace the model on made-up inputs, and leave their numbers of rows open."""
    ports = list(model.ports.values())
    sizes = list(dict.fromkeys(port.size for port in ports))
    # Rows of different kinds differ in number, or the exporter would take them for one.
    examples = tuple(_example(port, 5 + 2 * sizes.index(port.size)) for port in ports)
    free = {size: torch.export.Dim(f"size_{place}") for place, size in enumerate(sizes)}
    shapes = tuple(None if port.size is None else {port.dim: free[port.size]} for port in ports)
    inputs, outputs = list(map(_name, model.ports)), list(map(_name, model.by_key(*examples)))
    try:
        # A user's head may make a distribution, whose checks would read values.
        with patch.object(torch.distributions.Distribution, "_validate_args", False):
            program = torch.export.export(model, examples, dynamic_shapes=(shapes,), strict=False)
        exported = torch.onnx.export(
            program, input_names=inputs, output_names=outputs, verbose=False
        )
    except Exception as error:
        raise InputError(
            "The policy cannot be exported. A layer of your own must not branch on values or "
            "sizes, nor call len() on rows, and ONNX must have its operations. The exporter says: "
            f"{_first_lines(error)}"
        ) from error
    assert exported is not None
    return exported


def _example(port: Port, rows: int) -> Tensor:
    return port.row if port.size is None else torch.stack([port.row] * rows, port.dim)


def _name(key: Key) -> str:
    return "/".join(key)


def _first_lines(error: BaseException) -> str:
    while error.__cause__ is not None:
        error = error.__cause__
    return " ".join(str(error).strip().splitlines()[:2])[:400]


def _greedy_by_tables(choice: PartChoice) -> Tensor:
    """What ``greedy`` chooses, with tables of flags where training has lists of options.

    Those lists need loops and searches that ONNX does not have.
    """
    head, embedded = choice.head, choice.embedded
    if head.earlier is not None:
        embedded = head.earlier(embedded)
    if isinstance(head.part, SelectionPart):
        return _select(head, head.part, embedded)
    if isinstance(value := head.value, CategoricalPart):
        logits = head.unit_outputs(embedded)
        logits = logits.reshape(logits.shape[0], *value.mask_shape)
        best = logits.masked_fill(~_categories(value, embedded.agents), -torch.inf).argmax(-1)
        return best + torch.from_numpy(value.lowest)
    action = head.continuous(embedded).mode()
    return action.reshape(action.shape[0], *value.format.shape)


def _categories(part: CategoricalPart, agents: AgentRows) -> Tensor:
    offered = torch.from_numpy(part.offered).unsqueeze(0)
    return offered & agents.masks[part.path] if part.masked else offered


def _select(head: Head, part: SelectionPart, embedded: Embedded) -> Tensor:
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
    embedding_row = agent
    if head.earlier is not None and head.earlier.links is not None:
        sources, targets = _links(part, agents)
        leads_to_option = (sources == chosen.unsqueeze(1)) & legal[:, targets]
        chooser, edge = leads_to_option.nonzero(as_tuple=True)
        option_of_cell = legal.flatten().long().cumsum(0) - 1
        option = option_of_cell[chooser * legal.shape[1] + targets[edge]]
        embedded, embedding_row = head.earlier.with_links(embedded, agent, edge, option)
    scores = head.outputs(embedded, row, embedding_row).reshape(-1)
    table = torch.full_like(legal, -torch.inf, dtype=scores.dtype).index_put((agent, row), scores)
    best = torch.cat([table, passing.unsqueeze(1)], 1).argmax(1)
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
