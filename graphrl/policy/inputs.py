"""Read the inputs of networks from steps, and notice those that are unlike training's."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

import numpy as np
from tensordict import TensorDictBase
from torch import Tensor
from torchrl.data import TensorSpec

from graphrl.agents.schema import EnvSchema
from graphrl.policy.policy import policies_in
from graphrl.policy.probing import modules_in
from graphrl.policy.scaling import FeatureScaler, familiar_range, field_name
from graphrl.ragged.tensor import Ragged
from graphrl.specs.convert import graphs_under, read_column, read_steps
from graphrl.specs.fields import Key, as_array

_is_training = ContextVar("is_training", default=False)


def input_specs(env_schema: EnvSchema) -> dict[Key, TensorSpec]:
    """The row of each field and feature. A key starts with ``"graph"`` or with a group."""
    specs = {("graph", *field.key): field.row for field in env_schema.graph.fields}
    for group in env_schema.slot_groups:
        for feature, row in group.observation.items():
            specs[group.name, "observation", *feature] = row
    return specs


def read_input(steps: TensorDictBase, env_schema: EnvSchema, key: Key) -> Tensor:
    """The values of a field on the real nodes or edges, or on the agents that are present."""
    if key[0] != "graph":
        return steps[key][env_schema.group(key[0]).is_present(steps)]
    schema = env_schema.graph
    field = next(field for field in schema.fields if field.key == key[1:])
    graphs = graphs_under(read_steps(steps, schema, env_schema.key), schema, env_schema.key)
    column = read_column(graphs, field)
    return column.concat() if isinstance(column, Ragged) else column.reshape(-1, *field.shape)


@contextmanager
def while_training() -> Iterator[None]:
    """Within this block no input counts as unfamiliar, as training has yet to see them all."""
    token = _is_training.set(True)
    try:
        yield
    finally:
        _is_training.reset(token)


class InputWatch:
    """Warns once of each field whose values are far from all that a policy was trained on."""

    def __init__(self, policy: object) -> None:
        self._ranges: dict[Key, tuple[EnvSchema, np.ndarray, np.ndarray]] = {}
        for network in [] if _is_training.get() else policies_in(policy):
            inputs = input_specs(network.env_schema)
            for scaler in modules_in(network, FeatureScaler):
                for key in scaler.rows:
                    if (scaler.place, *key) in inputs and scaler.statistics(key)[0].any():
                        low, high = map(as_array, familiar_range(scaler.statistics(key)))
                        self._ranges[scaler.place, *key] = network.env_schema, low, high

    def check(self, steps: TensorDictBase) -> None:
        self.check_rows(lambda key: read_input(steps, self._ranges[key][0], key))

    def check_rows(self, read: Callable[[Key], Tensor]) -> None:
        for key, (_, low, high) in list(self._ranges.items()):
            rows = as_array(read(key))
            if np.count_nonzero(outside := (rows < low) | (rows > high)):
                del self._ranges[key]
                warnings.warn(
                    f"The field {field_name(key)!r} has the value {rows[outside][0]:g}, unlike any "
                    "that its column had in training, so the policy may act badly. Check that the "
                    "units are the same, or train on such values too.",
                    stacklevel=3,
                )
