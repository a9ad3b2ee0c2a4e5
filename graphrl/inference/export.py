"""Export a policy to ONNX."""

from __future__ import annotations

import copy
from collections.abc import Callable
from pathlib import Path
from unittest.mock import patch

import numpy as np
import torch
from torch import Tensor

from graphrl.envs.seeding import seeded
from graphrl.errors import InputError, needs
from graphrl.inference.evaluation import require_playable
from graphrl.inference.export_check import require_agreement
from graphrl.inference.fixed import without_fixed
from graphrl.inference.plain_model import DRAWS, PlainModel, Port, port_name
from graphrl.policy.actor import members_of
from graphrl.policy.steps import PolicyLike
from graphrl.storage.files import StrPath, replacing


def export(policy: PolicyLike, path: StrPath, *, greedy: bool | None = None) -> None:
    """Write a policy's actions on one graph as an ONNX model, for any number of rows.

    The inputs are the graph's fields by name, such as ``x`` and ``edge_index``, in their own
    units. An action mask, a group's ``node`` and ``observation``, and ``memory`` are inputs too.
    The output is ``action``, or one for each part and group, such as ``cars/action/speed``. With
    memory, ``next_memory`` follows.

    The file is written only once ONNX Runtime has agreed with the policy on random graphs.

    Args:
        policy: ``run.policy``, a ``GraphActor`` or a ``GraphQ``. Fixed groups are left out.
        path: the file to write, such as ``"policy.onnx"``.
        greedy: the model takes the most likely action, or with False samples one. By default it
            plays as the policy validated best, and greedily if that never was.

    Examples:
        >>> import onnxruntime
        >>> from graphrl.tasks import VertexCover
        >>> gr.export(gr.GraphActor(VertexCover()), "policy.onnx")
        >>> [port.name for port in onnxruntime.InferenceSession("policy.onnx").get_inputs()]
        ['x', 'edge_index']
    """
    _, serialized = checked_model(policy, greedy)
    with replacing(Path(path).expanduser()) as scratch:
        scratch.write_bytes(serialized)


def checked_model(policy: PolicyLike, greedy: bool | None) -> tuple[PlainModel, bytes]:
    """A copy of the policy, and an ONNX model that has agreed with it."""
    with needs("onnx"):  # torch would name them only after the slow part
        import onnxruntime  # noqa: F401
        from onnxscript import ir

    require_playable(policy)
    model = PlainModel(members_of(without_fixed(policy)), greedy)
    model = copy.deepcopy(model).cpu().float().eval().requires_grad_(False)
    exported = _to_onnx(model)
    graph = exported.model.graph
    for node in graph.all_nodes():
        is_scatter = node.op_type == "ScatterND"
        if is_scatter and node.attributes.get_string("reduction", "none") != "none":
            raise InputError(
                "The policy cannot be exported, as ONNX Runtime's threads lose some of the terms "
                "of index_put with accumulate. Use index_add or scatter_add in your layer."
            )
        node.metadata_props.clear()  # stack traces, with this machine's paths
    _name_ports(exported, model)
    require_agreement(model, exported.model_proto.SerializeToString())
    while len(graph.outputs) > len(model.outputs):  # the embeddings were for the check
        graph.outputs.pop()
    if any(model.samples):
        draws = graph.inputs.pop()
        draws.const_value = ir.tensor(np.array(True), name=DRAWS)
        graph.register_initializer(draws)
    return model, exported.model_proto.SerializeToString()


def _to_onnx(model: PlainModel) -> torch.onnx.ONNXProgram:
    """Trace the model on made-up inputs, and leave their numbers of rows open."""
    from graphrl.inference.onnx_loop import spread  # it needs the extra

    ports = list(model.ports.values())
    sizes = list(dict.fromkeys(port.size for port in ports))
    # Rows of different kinds differ in number, or the exporter would take them for one.
    examples = tuple(_example(port, 5 + 2 * sizes.index(port.size)) for port in ports)
    free = {size: torch.export.Dim(f"size_{place}") for place, size in enumerate(sizes)}
    shapes = tuple(None if port.size is None else {port.dim: free[port.size]} for port in ports)
    advice = ""
    if any(model.samples):
        examples, shapes = (*examples, torch.tensor(False)), (*shapes, None)
        advice = "If it cannot sample from a head of yours, export it greedily. "
    try:
        with seeded(0):  # what is cached on first use must not be made of the tracer's tensors
            model(*examples)
        # A user's head may make a distribution, whose checks would read values.
        with patch.object(torch.distributions.Distribution, "_validate_args", False):
            program = torch.export.export(model, examples, dynamic_shapes=(shapes,), strict=False)
        loops: dict[Callable[..., object], Callable[..., object]] = {
            torch.ops.graphrl.spread.default: spread
        }
        exported = torch.onnx.export(program, verbose=False, custom_translation_table=loops)
    except Exception as error:
        raise InputError(
            "The policy cannot be exported. A layer of your own must not branch on values or "
            "sizes, nor call len() on rows, and ONNX must have its operations. "
            f"{advice}The exporter says: {_first_lines(error)}"
        ) from error
    assert exported is not None
    return exported


def _example(port: Port, rows: int) -> Tensor:
    row = torch.from_numpy(port.row.blank())
    return row if port.size is None else torch.stack([row] * rows, port.dim)


def _name_ports(exported: torch.onnx.ONNXProgram, model: PlainModel) -> None:
    """The exporter names its values after operations, such as ``sign``, and so may a user."""
    graph, draws = exported.model.graph, [(DRAWS,)] if any(model.samples) else []
    names = list(map(port_name, [*model.ports, *draws, *model.outputs]))
    computed = [value for node in graph.all_nodes() for value in node.outputs]
    for value in [*graph.initializers.values(), *computed]:
        if value.name in names:
            value.name = f"{value.name} (inner)"
    for value, name in zip([*graph.inputs, *graph.outputs], names, strict=False):
        value.name = name


def _first_lines(error: BaseException) -> str:
    while error.__cause__ is not None:
        error = error.__cause__
    return " ".join(str(error).strip().splitlines()[:2])[:400]
