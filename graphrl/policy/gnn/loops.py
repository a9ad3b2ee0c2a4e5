"""Loops over the edges, compiled by Numba. Each holds the message of one edge at a time.

A loop handles the edges whose source, or target, is a node from ``first`` to below ``last``. So
threads with other nodes never write to one row. They get their own copy of any other sum.

``edges`` is the ``edge_index``. ``values``, ``codes`` and ``table`` are those of ``EdgeTerms``.
"""

from __future__ import annotations

import math

import numpy as np
from torch import Tensor

from graphrl.ragged.kernels import Array, compiled, inlined

LEAK = 0.2
"""The slope of attention's leaky ReLU below zero, as in PyG."""
_ZERO, _LEAK, _HALF, _ONE = np.array([0, LEAK, 0.5, 1], np.float32)
# erf(x) is 1 - p(x)^-16, to within 3e-7 (Abramowitz and Stegun, 7.1.28). Ours takes x / sqrt(2).
_ERF = [0.0705230784, 0.0422820123, 0.0092705272, 0.0001520143, 0.0002765672, 0.0000430638]
_P = tuple(np.float32(a / math.sqrt(2) ** (n + 1)) for n, a in enumerate(_ERF))
_DP = tuple(np.float32(8 * (n + 1) * a) for n, a in enumerate(_P))


def to_array(tensor: Tensor) -> Array:
    """What a loop takes: a view if possible. Call it only while no gradients are recorded."""
    return np.ascontiguousarray(tensor.cpu().numpy())


@inlined
def _sum_of(row: Array, start: int, size: int) -> np.float32:
    total = _ZERO
    for j in range(size):
        total += row[np.uint64(start + j)]  # a signed index might count from the end, which is slow
    return total


@inlined
def _fill(row: Array, start: int, size: int, value: np.float32) -> None:
    for j in range(size):
        row[np.uint64(start + j)] = value


@inlined
def _gelu(x: np.float32) -> tuple[np.float32, np.float32]:
    """Its value and its slope, without a call that would keep the loop from vectorising."""
    u = min(abs(x), np.float32(10))
    p = _ONE + u * (_P[0] + u * (_P[1] + u * (_P[2] + u * (_P[3] + u * (_P[4] + u * _P[5])))))
    dp = _DP[0] + u * (_DP[1] + u * (_DP[2] + u * (_DP[3] + u * (_DP[4] + u * _DP[5]))))
    inverse = _ONE / p
    power = inverse**16
    below = _HALF * power if x < 0 else _ONE - _HALF * power
    return x * below, below + x * dp * power * inverse


@inlined
def _write_message(
    message: Array, x: Array, source: int, edge: int, values: Array, codes: Array, table: Array
) -> None:
    """``x[source]`` plus the edge's terms. The first two come with the copy, to save a pass."""
    if values.shape[1] >= 2:
        done, a, b = 2, values[edge, 0], values[edge, 1]
        for j in range(len(message)):
            message[j] = x[source, j] + a * table[0, j] + b * table[1, j]
    else:
        done = 0
        for j in range(len(message)):
            message[j] = x[source, j]
    for k in range(done, values.shape[1]):
        value = values[edge, k]
        if value != 0:  # most of a one-hot code is zero
            for j in range(len(message)):
                message[j] += value * table[k, j]
    for k in range(codes.shape[1]):
        code = codes[edge, k]
        for j in range(len(message)):
            message[j] += table[code, j]


@inlined
def _add_term_gradients(
    grad: Array,
    edge: int,
    values: Array,
    codes: Array,
    table: Array,
    d_values: Array,
    d_table: Array,
) -> None:
    """``d_values`` has no rows if that gradient is not needed."""
    for k in range(values.shape[1]):
        value = values[edge, k]
        if value != 0:
            for j in range(len(grad)):
                d_table[k, j] += value * grad[j]
        if len(d_values):
            total = _ZERO
            for j in range(len(grad)):
                total += table[k, j] * grad[j]
            d_values[edge, k] = total
    for k in range(codes.shape[1]):
        code = codes[edge, k]
        for j in range(len(grad)):
            d_table[code, j] += grad[j]


@compiled
def sum_messages(
    first: int, last: int, edges: Array, x: Array, terms: Array, gelu: bool, out: Array
) -> None:
    values, codes, table = terms
    width = x.shape[1]
    message = np.empty(width, np.float32)
    for edge in range(edges.shape[1]):
        source, target = edges[0, edge], edges[1, edge]
        if not first <= target < last:
            continue
        _write_message(message, x, source, edge, values, codes, table)
        if gelu:
            for j in range(width):
                out[target, j] += _gelu(message[j])[0]
        else:
            for j in range(width):
                out[target, j] += _ZERO if message[j] < 0 else message[j]


@compiled
def sum_messages_backward(
    first: int,
    last: int,
    edges: Array,
    x: Array,
    terms: Array,
    gelu: bool,
    grad: Array,
    d_x: Array,
    d_values: Array,
    d_table: Array,
) -> None:
    values, codes, table = terms
    width = x.shape[1]
    message = np.empty(width, np.float32)
    for edge in range(edges.shape[1]):
        source, target = edges[0, edge], edges[1, edge]
        if not first <= source < last:
            continue
        _write_message(message, x, source, edge, values, codes, table)
        if gelu:
            for j in range(width):
                message[j] = _gelu(message[j])[1] * grad[target, j]
                d_x[source, j] += message[j]
        else:
            for j in range(width):
                message[j] = grad[target, j] * (_ZERO if message[j] <= 0 else _ONE)
                d_x[source, j] += message[j]
        _add_term_gradients(message, edge, values, codes, table, d_values, d_table)


@compiled
def sum_neighbours(
    first: int, last: int, sources: Array, targets: Array, x: Array, out: Array
) -> None:
    for edge in range(len(sources)):
        source, target = sources[edge], targets[edge]
        if first <= target < last:
            for j in range(x.shape[1]):
                out[target, j] += x[source, j]


@compiled
def attend(
    first: int,
    last: int,
    edges: Array,
    x: Array,
    queries: Array,
    terms: Array,
    scorer: Array,
    shares: Array,
    out: Array,
) -> None:
    """It leaves the ``[edges, heads]`` attention weights in ``shares``."""
    values, codes, table = terms
    width, heads = x.shape[1], shares.shape[1]
    size, message = width // heads, np.empty(width, np.float32)
    in_share = np.flatnonzero((edges[1] >= first) & (edges[1] < last))
    highest = np.full((last - first, heads), -np.inf, np.float32)
    for edge in in_share:
        source, target = edges[0, edge], edges[1, edge]
        _write_message(message, x, source, edge, values, codes, table)
        for j in range(width):
            message[j] += queries[target, j]
            message[j] *= scorer[j] * (_ONE if message[j] > 0 else _LEAK)
        for head in range(heads):
            shares[edge, head] = score = _sum_of(message, head * size, size)
            highest[target - first, head] = max(highest[target - first, head], score)
    totals = np.zeros((last - first, heads), np.float32)
    for edge in in_share:
        place = edges[1, edge] - first
        for head in range(heads):
            shares[edge, head] = math.exp(shares[edge, head] - highest[place, head])
            totals[place, head] += shares[edge, head]
    for edge in in_share:
        source, target = edges[0, edge], edges[1, edge]
        for head in range(heads):
            shares[edge, head] /= totals[target - first, head]
            _fill(message, head * size, size, shares[edge, head])
        for j in range(width):
            out[target, j] += message[j] * x[source, j]


@compiled
def attend_backward(
    first: int,
    last: int,
    edges: Array,
    x: Array,
    queries: Array,
    terms: Array,
    scorer: Array,
    shares: Array,
    out: Array,
    grad: Array,
    d_x: Array,
    d_values: Array,
    d_table: Array,
    d_queries: Array,
    d_scorer: Array,
) -> None:
    values, codes, table = terms
    width, heads = x.shape[1], shares.shape[1]
    size = width // heads
    message, share = np.empty(width, np.float32), np.empty(width, np.float32)
    d_score = np.empty(width, np.float32)
    for edge in range(edges.shape[1]):
        source, target = edges[0, edge], edges[1, edge]
        if not first <= source < last:
            continue
        _write_message(message, x, source, edge, values, codes, table)
        for j in range(width):
            message[j] += queries[target, j]
            d_score[j] = grad[target, j] * (x[source, j] - out[target, j])
        for head in range(heads):
            start, weight = head * size, shares[edge, head]
            _fill(share, start, size, weight)
            _fill(d_score, start, size, weight * _sum_of(d_score, start, size))
        for j in range(width):
            d_leaky = d_score[j] * (_ONE if message[j] > 0 else _LEAK)
            d_scorer[j] += d_leaky * message[j]
            message[j] = d_leaky * scorer[j]
        for j in range(width):
            d_x[source, j] += message[j] + share[j] * grad[target, j]
            d_queries[target, j] += message[j]
        _add_term_gradients(message, edge, values, codes, table, d_values, d_table)
