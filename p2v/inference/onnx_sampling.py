# mypy: ignore-errors
"""Farthest point sampling as an ONNX loop. onnxscript translates this function; Python never runs it."""

from onnxscript import DOUBLE, INT64, script
from onnxscript import opset18 as op


@script()
def farthest_points(points: DOUBLE, bias: DOUBLE, start: INT64, count: int) -> INT64:
    last = op.Unsqueeze(start, [1])
    picks = op.Identity(last)
    gaps = op.Expand(op.CastLike(1e30, points), op.Shape(points, end=2))
    remaining = op.Constant(value_int=count) - 1
    for _step in range(remaining):
        offsets = points - op.Unsqueeze(op.GatherND(points, last, batch_dims=1), [1])
        gaps = op.Min(gaps, op.ReduceSumSquare(offsets, [2], keepdims=0) - bias)
        last = op.ArgMax(gaps, axis=1)
        picks = op.Concat(picks, last, axis=1)
    return picks
