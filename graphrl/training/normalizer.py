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
from graphrl.policy.policy import policies_in
from graphrl.policy.probing import modules_in
from graphrl.policy.scaling import (
    IS_SCALED,
    attribute_name,
    field_name,
    is_amount,
    is_far,
    is_statistics,
    moments_of,
    pooled,
    updated,
)
from graphrl.ragged.tensor import Ragged
from graphrl.specs.convert import graphs_under, read_column, read_steps
from graphrl.specs.fields import Key

Moments = dict[str, Tensor]
"""By the name of the field's buffer."""

_LARGE, _SMALL = 50, 1e-3


class Normalizer:
    """Measures batches, and later writes the statistics into every network.

    Each network has buffers of its own, and so have its targets and twins.
    All the buffers of one field have one name, and are found by it. One that is filled
    already belongs to a trained network of the user's, and is left alone.

    Attributes:
        pending: the moments of what was measured since the last :meth:`update`.
    """

    def __init__(self, learner: Learner, env_schema: EnvSchema) -> None:
        self._learner, self._env_schema = learner, env_schema
        self._specs = {("graph", *field.key): field.row for field in env_schema.graph.fields}
        for group in env_schema.slot_groups:
            for feature, row in group.observation.items():
                self._specs[group.name, "observation", *feature] = row
        self._derivations = {}
        for encoder in modules_in(learner, GraphEncoder):
            for derivation in encoder.derivations:
                for field in derivation.fields:
                    self._specs["graph", *field.key] = field.row
                    self._derivations["graph", *field.key] = derivation
        keys = {attribute_name(*key): key for key in self._specs}
        paths = []
        for path, buffer in learner.named_buffers(remove_duplicate=False):
            if is_statistics(path) and _last_name(path) in keys:
                statistics = self._first_of_stack(buffer, keys[_last_name(path)])
                if statistics[IS_SCALED].any() and not statistics[:IS_SCALED].any():
                    paths.append(path)
        self._paths = sorted(paths, key=lambda path: not path.startswith("policy."))
        self._keys = {_last_name(path): keys[_last_name(path)] for path in paths}
        self.pending: Moments = {}

    def _first_of_stack(self, buffer: Tensor, key: Key) -> Tensor:
        """TorchRL's losses stack the buffers of twin critics."""
        shape = self._specs[key].shape
        return buffer.flatten(0, buffer.ndim - len(shape) - 1)[: IS_SCALED + 1]

    def _copies(self) -> list[tuple[str, Tensor]]:
        """With their names, and the policy's first."""
        found = dict(self._learner.named_buffers(remove_duplicate=False))
        return [(_last_name(path), found[path]) for path in self._paths]

    def statistics(self) -> dict[str, Tensor]:
        """A copy of each field's. Those of the policy count, if the networks disagree."""
        found: dict[str, Tensor] = {}
        for name, buffer in self._copies():
            if name not in found:
                found[name] = self._first_of_stack(buffer, self._keys[name]).clone()
        return found

    @property
    def is_used(self) -> bool:
        return bool(self._keys)

    def measure(self, batch: TensorDictBase) -> None:
        derived = {}
        if self._derivations:
            graphs = self._env_schema.read_graphs(batch, check=False)
            for derivation in set(self._derivations.values()):
                derived |= {("graph", *key): rows for key, rows in derivation(graphs).items()}
        self.add(
            {
                name: moments_of(derived[key] if key in derived else self._rows(batch, key))
                for name, key in self._keys.items()
            }
        )

    def add(self, moments: Mapping[str, Tensor]) -> None:
        for name, new in moments.items():
            self.pending[name] = pooled(self.pending[name], new) if name in self.pending else new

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
            blank = torch.cat([torch.zeros_like(old[:IS_SCALED]), old[IS_SCALED:]])
            fresh = updated(blank, moments)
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
            if key in self._derivations:
                continue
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
    for network in policies_in(policy):
        trunk, readers = network.trunk, [network.trunk.own_features]
        if type(trunk.encoder) is GraphEncoder:
            readers.append(trunk.encoder.fields)
        for scaler in (trunk.encoder_scaler, *(reader.scaler for reader in readers)):
            for key in scaler.rows:
                if not scaler.is_scaled(key):
                    advice = "Your own encoder, layer or module gets it raw: pass normalize=True."
                    found[scaler.place, *key] = advice
        for reader in readers:
            for key, row in reader.rows.items():
                if is_amount(row) and not (row.dtype.is_floating_point or reader.has_module(key)):
                    found[reader.scaler.place, *key] = (
                        "Only floats are scaled, so declare it as one."
                    )
    return found
