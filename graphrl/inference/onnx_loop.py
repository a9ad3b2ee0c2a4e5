"""The operator ``graphrl::spread`` in ONNX, where it is Bellman and Ford's algorithm."""

import math

from onnxscript import BOOL, FLOAT, INT64, script
from onnxscript import opset18 as op

_FAR = math.inf


@script()
def spread(edge_index: INT64, lengths: FLOAT, marked: BOOL) -> FLOAT:
    """Each round follows all edges once more, until no node comes any nearer."""
    distances = op.Where(marked, op.Constant(value_float=0.0), op.Constant(value_float=_FAR))
    sources, targets = op.Gather(edge_index, 0), op.Gather(edge_index, 1)
    shape = op.Concat(op.Shape(targets), op.Shape(marked, start=1), axis=0)
    index, steps = op.Expand(op.Unsqueeze(targets, [1]), shape), op.Unsqueeze(lengths, [1])
    has_changed = op.ReduceMin(shape, keepdims=0) > 0
    while has_changed:
        through = op.Gather(distances, sources) + steps
        nearest = op.ScatterElements(distances, index, through, reduction="min")
        has_changed = op.ReduceMax(op.Cast(nearest < distances, to=FLOAT.dtype), keepdims=0) > 0.0
        distances = nearest
    return distances
