"""Keep the statistics with which a learner's networks scale their inputs."""

from __future__ import annotations

import warnings
from collections.abc import Mapping

import torch
from tensordict import TensorDictBase
from torch import Tensor, nn

from graphrl.agents.schema import EnvSchema
from graphrl.policy.gnn.encoder import GraphEncoder
from graphrl.policy.inputs import input_specs, read_input
from graphrl.policy.probing import modules_in
from graphrl.policy.scaling import (
    GAIN,
    MODE,
    ROWS,
    WITH_OUTLIERS,
    attribute_name,
    field_name,
    has_other_units,
    is_statistics,
    merged,
    summary_of,
    updated,
)

Moments = dict[str, Tensor]
"""Summaries, by the name of the field's buffer."""


class Normalizer:
    """Measures batches, and later writes the statistics into every network.

    Each network has buffers of its own, and so have its targets and twins.
    All the buffers of one field have one name, and are found by it. One that is filled
    already belongs to a trained network of the user's, and is left alone. Each keeps its mode, so
    stored weights go on with the fields scaled that they had scaled.

    Attributes:
        pending: the summaries of what was measured since the last :meth:`update`.
    """

    def __init__(self, networks: nn.Module, env_schema: EnvSchema) -> None:
        self._networks, self._env_schema = networks, env_schema
        specs = input_specs(env_schema)
        self._inputs = {attribute_name(*key): key for key in specs}
        self._shapes = {attribute_name(*key): row.shape for key, row in specs.items()}
        # Equal derivations have fields of the same names, so one of them is enough.
        self._derivations = {
            derivation.fields[0].key: derivation
            for encoder in modules_in(networks, GraphEncoder)
            for derivation in encoder.derivations
            if derivation.fields and encoder.fields.scaler.is_scaled(derivation.fields[0].key)
        }
        for derivation in self._derivations.values():
            for field in derivation.fields:
                self._shapes[attribute_name("graph", *field.key)] = field.row.shape
        paths = [path for path, _ in networks.named_buffers(remove_duplicate=False)]
        self._paths = [p for p in paths if is_statistics(p) and _last_name(p) in self._shapes]
        self._paths = [path for path, stack in self._stacks().items() if not stack[:, 0].any()]
        self._paths.sort(key=lambda path: not path.startswith("policy."))
        self._names = set(map(_last_name, self._paths))
        self.pending: Moments = {}

    def _stacks(self) -> dict[str, Tensor]:
        """The buffers that scale, as ``[twins, ROWS, *row]``: TorchRL's losses stack critics."""
        found = dict(self._networks.named_buffers(remove_duplicate=False))
        stacks = {p: found[p].view(-1, ROWS, *self._shapes[_last_name(p)]) for p in self._paths}
        return {path: stack for path, stack in stacks.items() if stack[:, MODE].any()}

    def statistics(self) -> dict[str, Tensor]:
        """A copy of each field's. Those of the policy count, if the networks disagree."""
        stacks = reversed(self._stacks().items())
        return {_last_name(path): stack[0].to("cpu", copy=True) for path, stack in stacks}

    @property
    def is_used(self) -> bool:
        return bool(self._names)

    def measure(self, batch: TensorDictBase) -> None:
        rows = {
            name: read_input(batch, self._env_schema, key)
            for name, key in self._inputs.items()
            if name in self._names
        }
        if self._derivations:
            graphs = self._env_schema.read_graphs(batch, check=False)
            for derivation in self._derivations.values():
                rows |= {attribute_name("graph", *k): new for k, new in derivation(graphs).items()}
        for name, field in self.statistics().items():
            with_outliers = bool((field[MODE].round() == WITH_OUTLIERS).any())
            self.add({name: summary_of(rows[name], with_outliers)})

    def add(self, summaries: Mapping[str, Tensor]) -> None:
        for name, new in summaries.items():
            self.pending[name] = merged(self.pending[name], new) if name in self.pending else new

    def calibrate(self) -> None:
        """At the start of a run, fit the columns that have no statistics to what was measured.

        Those from ``init`` stay, unless the values are in other units. Fitted anew, such a column
        gives the weights the inputs that they know. Derived fields are fitted anew only along with
        one of the env's, as longer paths in a larger graph are no change of units.
        """
        statistics = self.statistics()
        names = sorted(statistics.keys() & self.pending.keys())
        differ = {name: has_other_units(statistics[name], self.pending[name]) for name in names}
        changed = [name for name in names if name in self._inputs and differ[name].any()]
        for name in changed:
            warnings.warn(
                f"The field {field_name(self._inputs[name])!r} has values far from those that "
                "init was trained on, so those columns are scaled anew.",
                stacklevel=2,
            )
        for name in names:
            old = statistics[name]
            fresh = updated(torch.zeros_like(old), self.pending[name])
            statistics[name] = fresh.where((differ[name] & bool(changed)) | (old[0] == 0), old)
        self.pending = {}
        self.write(statistics)

    def fit_once(self, batch: TensorDictBase) -> None:
        """For networks that get no updates. A constant column stays in view, as it may yet vary."""
        self.measure(batch)
        self.calibrate()
        statistics = self.statistics()
        for field in statistics.values():
            size = field[1].abs()
            field[GAIN] = field[GAIN].where(field[GAIN] > 0, 1 / size.clamp(min=1))
        self.write(statistics)

    def update(self) -> None:
        statistics = self.statistics()
        for name in statistics.keys() & self.pending.keys():
            statistics[name] = updated(statistics[name], self.pending[name])
        self.pending = {}
        self.write(statistics)

    @torch.no_grad()
    def write(self, statistics: Mapping[str, Tensor]) -> None:
        for path, stack in self._stacks().items():
            mode = stack[:, MODE].round()  # averaging the weights may have moved it
            stack.copy_(statistics[_last_name(path)])
            stack[:, MODE] = mode


def _last_name(path: str) -> str:
    return path.rpartition(".")[2]
