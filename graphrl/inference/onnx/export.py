"""``gr.export``."""

from __future__ import annotations

import copy
from collections.abc import Iterable
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor

from graphrl.errors import InputError
from graphrl.extras import needs
from graphrl.inference.fixed import without_fixed
from graphrl.inference.onnx.model import PlainPolicy, Port
from graphrl.inference.play import Policy, require_playable
from graphrl.policy.reuse import members_of
from graphrl.specs.fields import Key
from graphrl.storage.files import StrPath, replacing


def export(policy: Policy, path: StrPath) -> None:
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
        >>> [own.name for own in onnxruntime.InferenceSession("policy.onnx").get_inputs()]
        ['x', 'edge_index']
    """
    with needs("onnx"):
        import onnxscript  # noqa: F401 (torch would name it only after the slow part)

    require_playable(policy)
    model = PlainPolicy(members_of(without_fixed(policy)))
    model = copy.deepcopy(model).cpu().float().eval().requires_grad_(False)
    exported = _to_onnx(model)
    _require_safe_sums(exported)
    for node in exported.model.graph:
        node.metadata_props.clear()  # stack traces, with this machine's paths
    with replacing(Path(path).expanduser()) as scratch:
        scratch.write_bytes(exported.model_proto.SerializeToString())


def _to_onnx(model: PlainPolicy) -> Any:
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
        return torch.onnx.export(program, verbose=False, **names)
    except Exception as error:
        raise InputError(
            "The policy cannot be exported. A layer of your own must not branch on values or "
            "sizes, nor call len() on rows, and ONNX must have its operations. The exporter says: "
            f"{_first_lines(error)}"
        ) from error


def _require_safe_sums(exported: Any) -> None:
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
