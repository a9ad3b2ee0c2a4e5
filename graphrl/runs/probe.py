"""A made-up step, and what a policy's networks give for it.

Weights also fit code that computes something else, such as a layer with another aggregation. So a
run with a user's code stores a probe, and the code that is passed later must give the same outputs.
"""

from __future__ import annotations

import copy
import json
from collections.abc import Iterable, Mapping

import torch
from tensordict import TensorDict
from torch import Tensor, nn

from graphrl.agents.schema import EnvSchema
from graphrl.envs.seeding import seeded
from graphrl.errors import InputError
from graphrl.policy.heads import UsersHead
from graphrl.policy.modes import evaluating
from graphrl.policy.policy import policies_in
from graphrl.policy.steps import FlatSteps
from graphrl.runs.checkpoint import Tensors, add_prefix, strip_prefix
from graphrl.specs.fields import Key, leaves
from graphrl.specs.graph import random_graph


def make_probe(actors: Iterable[nn.Module], env_schema: EnvSchema) -> Tensors:
    """The tensors ``probe.*`` of a checkpoint. They hold nothing of the env's data."""
    with seeded(0):
        graphs = [random_graph(env_schema.graph, packed=False) for _ in range(8)]
        step = TensorDict({env_schema.key: TensorDict(max(graphs, key=_fewest_values))})
        for group in env_schema.slot_groups:
            first = torch.zeros(1, dtype=torch.int64)
            step[group.name] = {"id": first, "node": first, "mask": first == 0}
            for path, row in group.observation.items():
                step[group.name, "observation", *path] = row.rand([1])
    inputs = {json.dumps(key): value for key, value in leaves(step.to_dict())}
    return add_prefix("probe.inputs", inputs) | add_prefix("probe.outputs", _outputs(actors, step))


def require_same_outputs(
    actors: Iterable[nn.Module], stored: Tensors, source: object, heads: bool = True
) -> None:
    """The ``actors`` hold the weights that the probe among the ``stored`` tensors was made with."""
    if not (inputs := strip_prefix("probe.inputs", stored)):
        return
    step = TensorDict({tuple(json.loads(key)): value for key, value in inputs.items()})
    for name, found in _outputs(actors, step).items():
        expected, part = stored[f"probe.outputs.{name}"], name.rpartition(".")[2]
        tolerance = 1e-3 * float(expected.nan_to_num(0, 0, 0).abs().max())
        if (heads or part != "heads") and not found.allclose(expected, 0, tolerance, True):
            code = "heads=" if part == "heads" else "encoder= or readout="
            raise InputError(
                f"With this {code}, the weights of {source} give other outputs than they did. "
                "Pass the code that they were trained with, with the same arguments."
            )


def _fewest_values(graph: Mapping[Key, Tensor]) -> int:
    return min(value.numel() for value in graph.values())


def _outputs(actors: Iterable[nn.Module], step: TensorDict) -> Tensors:
    """On the CPU and in float32, so that they are the same wherever the run is opened."""
    outputs, flat = Tensors(), FlatSteps(step, check=False)
    for network in policies_in(copy.deepcopy(nn.ModuleList(actors)).cpu().float()):
        trunk, name = network.trunk, network.group.name
        with seeded(0), evaluating(network):
            encoded = flat.encoded(trunk)
            embedded = trunk(flat.agents(trunk), encoded)
            heads = [head for head in network.heads.values() if isinstance(head, UsersHead)]
            results = [head.unit_outputs(embedded) for head in heads]
            values = [out if isinstance(out, Tensor) else out.sample() for out in results]
        embeddings = [embedded.hidden, *(encoded[owner] for owner in sorted(encoded, key=str))]
        outputs[f"{name}.trunk"] = torch.cat([rows.flatten() for rows in embeddings])
        if values:
            outputs[f"{name}.heads"] = torch.cat([value.flatten() for value in values])
    return outputs
