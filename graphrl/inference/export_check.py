"""Compare an exported model in ONNX Runtime with its policy, on random graphs."""

from __future__ import annotations

import copy
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from graphrl.errors import InputError
from graphrl.inference.plain_model import DRAWS, PlainModel, Port, port_name
from graphrl.policy.choosing import AgentDistribution, PartChoice
from graphrl.policy.distributions import Choices
from graphrl.policy.probing import modules_in
from graphrl.policy.scaling import FeatureScaler
from graphrl.specs.fields import Key, RowFormat, as_key
from graphrl.specs.leaves import NodeIndex

_NODES = [(3, 12)] * 10 + [(30, 60)] * 2 + [(200, 200), (1, 1), (1, 1), (0, 0)] + [(0, 2)] * 4
"""For each trial, the fewest and the most nodes of a type."""
_NUDGE = 1e-6
"""The relative change of a weight that stands for rounding in float32."""

Sizes = dict[object, int]
"""The number of rows for each ``Port.size``."""


class Comparison(NamedTuple):
    """What the policy has for one output, and what the model ``found`` in its place.

    For a discrete part those are the score of the best option, and that of the model's option.
    """

    name: str
    expected: Tensor
    found: Tensor


def require_agreement(model: PlainModel, serialized: bytes) -> None:
    """Raise unless the ONNX model gives what the policies in ``model`` give, up to rounding.

    A model that samples is checked with its draws turned off.
    """
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4  # its errors are raised anyway
    try:
        session = onnxruntime.InferenceSession(serialized, options, ["CPUExecutionProvider"])
    except Exception as error:
        raise _refusal(f"ONNX Runtime cannot load its model: {error}") from error
    rng, compared = np.random.default_rng(0), 0
    nudged, statistics = _nudged(model, rng), _statistics(model)
    no_draws = {DRAWS: np.array(False)} if any(model.samples) else {}
    for trial, (fewest, most) in enumerate(_NODES):
        sizes = _draw_sizes(model, rng, fewest, most, has_edges=trial % 5 != 4)
        arrays = {
            key: _draw(port, sizes, rng, statistics.get(key), one_sign=trial % 2 == 1)
            for key, port in model.ports.items()
        }
        inputs = {key: torch.from_numpy(array) for key, array in arrays.items()}
        if not _is_defined(model, inputs):
            continue
        shapes = {port_name(key): list(array.shape) for key, array in arrays.items()}
        try:
            outputs = session.run(None, {port_name(k): a for k, a in arrays.items()} | no_draws)
        except Exception as error:
            raise _refusal(f"ONNX Runtime fails on inputs of shapes {shapes}: {error}") from error
        found = list(map(torch.from_numpy, outputs))
        both = zip(_compare(model, inputs, found), _compare(nudged, inputs, found), strict=True)
        for exact, rounded in both:
            if not _agrees(exact, rounded.expected):
                raise _refusal(
                    f"its model differs from it in {exact.name}, on inputs of shapes {shapes}. A "
                    "layer of your own may draw random numbers, keep a state, treat 0 or 1 rows "
                    "apart, or use an operation that the exporter gets wrong."
                )
        compared += most > 2
    if not compared:
        raise _refusal(
            "it fails or gives NaN on random graphs, so its model cannot be checked. If a layer "
            "takes only some values of a field, declare that field as Bounded or Categorical."
        )


def _refusal(cause: str) -> InputError:
    return InputError(f"The policy was not exported, as {cause}")


def _is_defined(model: PlainModel, inputs: Mapping[Key, Tensor]) -> bool:
    """A user's layer may need what its env always gives, such as a node or positive weights."""
    try:
        for distribution in model.distributions(inputs):
            embeddings = [distribution.embedded.hidden, *distribution.embedded.encoded.values()]
            if not all(rows.isfinite().all() for rows in embeddings):
                return False
    except Exception:
        return False
    return True


def _compare(
    model: PlainModel, inputs: Mapping[Key, Tensor], outputs: list[Tensor]
) -> Iterator[Comparison]:
    by_key = dict(zip(model.outputs, outputs, strict=False))
    embeddings = outputs[len(by_key) :]
    for distribution, hidden in zip(model.distributions(inputs), embeddings, strict=True):
        yield Comparison("the agents' embeddings", distribution.embedded.hidden, hidden)
        yield from _compare_outputs(distribution, by_key)


def _compare_outputs(
    distribution: AgentDistribution, outputs: Mapping[Key, Tensor]
) -> list[Comparison]:
    """The policy follows the model's choices, so that a near tie changes no later part."""
    group, comparisons = distribution.agents.group, []

    def follow(choice: PartChoice) -> Tensor:
        key = as_key(group.key("action", *choice.part.path))
        action, offered = outputs[key], choice.distribution
        if isinstance(offered, Choices):
            choices, taken = offered.options.choices, offered.options.taken(action)
            expected = choices.max(offered.scores)
            found = choices.max(offered.scores.where(taken, -torch.inf))  # stays so if illegal
        else:
            expected, found = offered.mode(), action
        comparisons.append(Comparison(repr(port_name(key)), expected, found))
        return action

    distribution.decide(follow)
    if distribution.memory is not None:
        key = as_key(group.key("next_memory"))
        comparisons.append(Comparison(repr(port_name(key)), distribution.memory, outputs[key]))
    return comparisons


def _agrees(comparison: Comparison, nudged: Tensor) -> bool:
    """``nudged`` is the output with weights that are off by a rounding.

    It widens the tolerance where the policy magnifies rounding, as a norm over equal rows does.
    """
    expected, found = comparison.expected.flatten(), comparison.found.flatten()
    if expected.shape != found.shape or not expected.numel():
        return expected.shape == found.shape
    noise = (nudged.flatten() - expected).abs().max()
    tolerance = 1e-5 + 1e-3 * expected.abs().max() + 10 * noise
    return bool((found - expected).abs().max() <= tolerance)


def _nudged(model: PlainModel, rng: np.random.Generator) -> PlainModel:
    nudged = copy.deepcopy(model)
    for weight in nudged.parameters():
        if weight.is_floating_point():
            weight.mul_(torch.as_tensor(rng.normal(1, _NUDGE, weight.shape), dtype=weight.dtype))
    return nudged


def _statistics(model: PlainModel) -> dict[Key, np.ndarray]:
    """The mean and the deviation of each input that training has seen."""
    seen = {}
    for scaler in modules_in(model, FeatureScaler):
        for key in scaler.rows:
            moments = scaler.statistics(key)[:3].numpy()
            if moments[0].any():
                seen[key if scaler.place == "graph" else (scaler.place, *key)] = moments[1:]
    return seen


def _draw_sizes(
    model: PlainModel, rng: np.random.Generator, fewest: int, most: int, has_edges: bool
) -> Sizes:
    sizes: Sizes = {}
    for policy in model.policies:
        graph, group = policy.env_schema.graph, policy.group
        for name in graph.nodes:
            sizes.setdefault(("rows", name), int(rng.integers(fewest, most + 1)))
        for edge_type in graph.edges:
            ends = min(sizes["rows", name] for name in edge_type[::2]) * has_edges
            sizes.setdefault(("rows", edge_type), int(rng.integers(ends, 3 * ends + 1)))
        if group.node_type is not None:
            seats = min(sizes["rows", group.node_type], 16)
            sizes["agents", group.name] = int(rng.integers(min(fewest, seats), seats + 1))
    return sizes


def _draw(
    port: Port,
    sizes: Sizes,
    rng: np.random.Generator,
    moments: np.ndarray | None,
    one_sign: bool,
) -> np.ndarray:
    rows = () if port.size is None else (sizes[port.size],)
    shape, nodes = (*rows, *port.row.shape), [sizes["rows", name] for name in port.targets]
    values: np.ndarray
    if len(nodes) == 2:
        values = np.stack([rng.integers(count, size=rows) for count in nodes])
    elif nodes:
        values = rng.integers(-1 if isinstance(port.row.row, NodeIndex) else 0, nodes[0], shape)
    elif port.row.dtype.kind == "f":
        values = _draw_floats(port.row, shape, rng, moments, one_sign)
    elif port.row.dtype.kind == "b":
        values = rng.random(shape) < 0.7
    else:
        low, high = port.row.bounds or (0, 3)
        values = rng.integers(low, high, shape, endpoint=True)
    return np.array(values, port.row.dtype)


def _draw_floats(
    row: RowFormat,
    shape: tuple[int, ...],
    rng: np.random.Generator,
    moments: np.ndarray | None,
    one_sign: bool,
) -> np.ndarray:
    """Values like those of training, or else spread over the bounds.

    With ``one_sign``, all have the sign of the mean, for a layer that takes a root or a logarithm.
    """
    low, high = np.array(row.bounds or (-np.inf, np.inf), np.float64)
    if moments is None:
        is_closed = high - low < 1e9  # TorchRL writes an open bound as the largest float
        start, end = np.where(is_closed, low, -2), np.where(is_closed, high, 2)
        moments = np.array([np.clip((start + end) / 2, low, high), (end - start) / 4])
    mean, deviation = moments
    values = rng.normal(mean, deviation, shape)
    return np.clip(np.copysign(values, mean) if one_sign else values, low, high)
