"""Keep the statistics with which a learner's networks scale their inputs."""

from __future__ import annotations

import warnings
from collections.abc import Mapping

import torch
from tensordict import TensorDictBase
from torch import Tensor, nn

from graphrl.agents.schema import EnvSchema
from graphrl.algorithms.base import Learner
from graphrl.policy.gnn.encoder import GraphEncoder
from graphrl.policy.scaling import (
    buffer_name,
    field_name,
    is_amount,
    is_far,
    moments_of,
    pooled,
    updated,
)
from graphrl.policy.trunk import trunks_of
from graphrl.ragged.tensor import Ragged
from graphrl.specs.columns import graphs_under, read_column, read_steps
from graphrl.specs.fields import Key

Moments = dict[str, Tensor]
"""By the name of the field's buffer."""

_LARGE, _SMALL = 50, 1e-3


class Normalizer:
    """Measures batches, and later writes the statistics into every network.

    Each network has buffers of its own, and TorchRL's losses copy them for targets and twin
    critics. All the buffers of one field have one name, and are found by it. One that is filled
    already belongs to a trained network of the user's, and is left alone.

    Attributes:
        pending: the moments of what was measured since the last :meth:`update`.
    """

    def __init__(self, learner: Learner, env_schema: EnvSchema) -> None:
        self._learner, self._env_schema = learner, env_schema
        self._specs = {("graph", *field.key): field.row for field in env_schema.graph.fields}
        for group in env_schema.slot_groups:
            for path, row in group.observation.items():
                self._specs[group.name, "observation", *path] = row
        keys = {buffer_name(key): key for key in self._specs}
        buffers = dict(learner.named_buffers(remove_duplicate=False))
        paths = [path for path in buffers if _last_name(path) in keys and not buffers[path].any()]
        self._paths = sorted(paths, key=lambda path: not path.startswith("policy."))
        self._keys = {_last_name(path): keys[_last_name(path)] for path in paths}
        self.pending: Moments = {}

    def _copies(self) -> list[tuple[str, Tensor]]:
        """With their names, and the policy's first."""
        found = dict(self._learner.named_buffers(remove_duplicate=False))
        return [(_last_name(path), found[path]) for path in self._paths]

    def statistics(self) -> dict[str, Tensor]:
        """A copy of each field's. Those of the policy count, if the networks disagree."""
        found: dict[str, Tensor] = {}
        for name, buffer in self._copies():
            if name not in found:
                twins = buffer.reshape(-1, 4, *self._specs[self._keys[name]].shape)
                found[name] = twins[0].clone()
        return found

    @property
    def is_used(self) -> bool:
        return bool(self._keys)

    def measure(self, batch: TensorDictBase) -> None:
        self.add({name: moments_of(self._rows(batch, key)) for name, key in self._keys.items()})

    def add(self, moments: Mapping[str, Tensor]) -> None:
        for name, own in moments.items():
            self.pending[name] = pooled(self.pending[name], own) if name in self.pending else own

    def calibrate(self) -> None:
        """At the start of a run, fit the columns that have no statistics to what was measured.

        Those from ``init`` stay, unless the values lie far from them. Pooling the two would then
        make the deviation so large that the column looks constant.
        """
        statistics = self.statistics()
        for name, moments in self.pending.items():
            old, far = statistics[name], is_far(statistics[name], moments)
            if far.any():
                warnings.warn(
                    f"The field {field_name(self._keys[name])!r} has values far from those that "
                    "init was trained on, so those columns are scaled anew.",
                    stacklevel=2,
                )
            fresh = updated(torch.zeros_like(old), moments)
            statistics[name] = fresh.where(far | (old[0].cpu() == 0), old.cpu())
        self.pending = {}
        self.write(statistics)

    def update(self) -> None:
        statistics = self.statistics()
        for name, moments in self.pending.items():
            statistics[name] = updated(statistics[name], moments)
        self.pending = {}
        self.write(statistics)

    @torch.no_grad()
    def write(self, statistics: Mapping[str, Tensor]) -> None:
        for name, buffer in self._copies():
            buffer.copy_(statistics[name])

    def _rows(self, batch: TensorDictBase, key: Key) -> Tensor:
        """The values of a field on the real nodes or edges, or on the agents that are present."""
        env_schema, schema = self._env_schema, self._env_schema.graph
        if key[0] != "graph":
            return batch[key][env_schema.group(key[0]).is_present(batch)]
        field = next(field for field in schema.fields if field.key == key[1:])
        graphs = graphs_under(read_steps(batch, schema, env_schema.key), schema, env_schema.key)
        column = read_column(graphs, field)
        return column.concat() if isinstance(column, Ragged) else column.reshape(-1, *field.shape)

    def warn_of_raw_values(self, batch: TensorDictBase, from_init: bool) -> None:
        """Name the fields that are not scaled, and look as if they should be."""
        for key, advice in _unscaled(self._learner.policy).items():
            count, mean, deviation = moments_of(self._rows(batch, key))
            size = float(mean.hypot(deviation).max()) if count.any() else 0
            if size > _LARGE or 0 < size < _SMALL:
                name = field_name(key)
                advice = "It stays raw, as init scales nothing." if from_init else advice
                warnings.warn(
                    f"The field {name!r} has values of about {size:.2g}, and a network learns "
                    f"best from values near 1. {advice} normalize=False ends all scaling and this "
                    "warning.",
                    stacklevel=2,
                )


def _last_name(path: str) -> str:
    return path.rpartition(".")[2]


def _unscaled(policy: nn.Module) -> dict[Key, str]:
    """The fields of numbers that a policy reads as they are, with what to do about each."""
    found = {}
    for trunk in trunks_of(policy):
        encoder = trunk.encoder
        graph = encoder.fields if type(encoder) is GraphEncoder else trunk.encoder_inputs
        for reader in (graph, trunk.own_features):
            for key, row in reader.rows.items():
                if reader.is_scaled(key) or not is_amount(row):
                    continue
                if row.dtype.is_floating_point:
                    found[reader.place, *key] = (
                        "Your own encoder, layer or module gets it raw: pass normalize=True."
                    )
                elif reader is not trunk.encoder_inputs and not reader.has_module(key):
                    found[reader.place, *key] = "Only floats are scaled, so declare it as one."
    return found
