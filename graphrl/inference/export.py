"""Export a policy to ONNX."""

from __future__ import annotations

import copy
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple
from unittest.mock import patch

import torch
from torch import Tensor, nn
from torchrl.data import Bounded

from graphrl.agents.core import AgentRows, Seats
from graphrl.agents.groups import SlotGroup
from graphrl.batching.graphs import Graphs
from graphrl.errors import InputError, needs
from graphrl.inference.fixed import without_fixed
from graphrl.inference.onnx_choice import greedy_by_tables
from graphrl.inference.play import require_playable
from graphrl.policy.actor import GraphActor, members_of
from graphrl.policy.encoding import Encoded
from graphrl.policy.heads import Head
from graphrl.policy.memory import MemoryState
from graphrl.policy.policy import Policy, policies_in
from graphrl.policy.probing import has_hooks
from graphrl.policy.q import GraphQ, QActor
from graphrl.policy.steps import GraphModule, PolicyLike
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
    _require_safe_sums(exported)
    for node in exported.model.graph:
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
        self.policies: Any = nn.ModuleList(policies)
        self.ports: dict[Key, Port] = {}
        for policy in policies:
            for field in policy.env_schema.graph.fields:
                size = None if field.role == "context" else ("rows", field.owner)
                self.ports[field.key] = Port(_blank(field), size, field.dim)
        of_agents = {key: port for policy in policies for key, port in _agent_ports(policy).items()}
        outputs = [as_key(key) for actor in actors for key in getattr(actor, "out_keys", ())]
        for key in self.ports:
            if key in of_agents or key in outputs:
                raise InputError(
                    f"The model has its own entry {'/'.join(key)!r}. Rename the field."
                )
        self.ports |= of_agents

    def by_key(self, *tensors: Tensor) -> dict[Key, Tensor]:
        inputs = dict(zip(self.ports, tensors, strict=True))
        outputs: dict[Key, Tensor] = {}
        encoded: dict[int, Encoded] = {}  # groups may share an encoder
        for policy in self.policies:
            graph = Graphs.from_tensors(inputs, policy.env_schema.graph)
            if (encoder := id(policy.trunk.encoder)) not in encoded:
                encoded[encoder] = policy.encode(graph)
            outputs |= _act(policy, graph, encoded[encoder], inputs)
        return outputs

    def forward(self, *tensors: Tensor) -> tuple[Tensor, ...]:
        return tuple(self.by_key(*tensors).values())


def _policy_of(actor: PolicyLike) -> Policy:
    """The model would skip a hook on a TensorDict module or a head, as it does not call them."""
    modules = actor.modules() if isinstance(actor, nn.Module) else ()
    skipped = [module for module in modules if isinstance(module, GraphModule | Head)]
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
            rows[group.key("action_mask", *part.path)] = torch.ones(
                part.mask_shape, dtype=torch.bool
            )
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
    decision = policy.act(agents, encoded, greedy_by_tables, memory)

    outputs = {}
    for part, value in decision.values.items():
        value = (value[0] if node is None and part.kind != "per_row" else value).to(part.spec.dtype)
        if part.kind == "continuous" and isinstance(part.spec, Bounded):  # after rounding
            value = value.clamp(part.spec.low.cpu(), part.spec.high.cpu())
        outputs[group.key("action", *part.path)] = value
    if decision.memory is not None:
        outputs[group.key("next_memory")] = decision.memory[0] if node is None else decision.memory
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
    outputs = model.by_key(*examples)
    try:
        # A user's head may make a distribution, whose checks would read values.
        with patch.object(torch.distributions.Distribution, "_validate_args", False):
            program = torch.export.export(model, examples, dynamic_shapes=(shapes,), strict=False)
        names: Any = {"input_names": _names(model.ports), "output_names": _names(outputs)}
        exported = torch.onnx.export(program, verbose=False, **names)
    except Exception as error:
        raise InputError(
            "The policy cannot be exported. A layer of your own must not branch on values or "
            "sizes, nor call len() on rows, and ONNX must have its operations. The exporter says: "
            f"{_first_lines(error)}"
        ) from error
    assert exported is not None
    return exported


def _require_safe_sums(exported: torch.onnx.ONNXProgram) -> None:
    for node in exported.model.graph:
        if (
            node.op_type == "ScatterND"
            and node.attributes.get_string("reduction", "none") != "none"
        ):
            raise InputError(
                "The policy cannot be exported, as ONNX Runtime's threads lose some of the terms "
                "of index_add and of index_put with accumulate. Use scatter_add in your layer."
            )


def _example(port: Port, rows: int) -> Tensor:
    return port.row if port.size is None else torch.stack([port.row] * rows, port.dim)


def _names(keys: Iterable[Key]) -> list[str]:
    return ["/".join(key) for key in keys]


def _first_lines(error: BaseException) -> str:
    while error.__cause__ is not None:
        error = error.__cause__
    return " ".join(str(error).strip().splitlines()[:2])[:400]
