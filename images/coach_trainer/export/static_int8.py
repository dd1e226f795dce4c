"""Runs a convolutional network in int8, with scales that are measured on real images."""

from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import onnx_ir as ir
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from coach_trainer.export.onnx_graph import Replacement, is_one_cell, weight_of
from coach_trainer.precision import round_weight

Ranges = NDArray[np.float32]  # For each convolution: its input's least and most, then its output's.
_HARD_SWISH_FLOOR = -3  # All under it gives 0.


class _Recorder(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self.ranges: list[list[float]] = []

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        result = func(*args, **kwargs or {})
        if func is functional.conv2d:
            ends = args[0].min(), args[0].max(), result.min(), result.max()
            self.ranges.append([float(end) for end in ends])
        return result


def measure_ranges(method: Callable[[Tensor], object], images: Iterable[Tensor]) -> Ranges:
    """Measure each convolution's ranges on real images, in the order of the graph."""
    each = []
    for image in images:
        with _Recorder() as recorder:
            method(image[None])
        each.append(recorder.ranges)
    ranges = np.array(each, np.float32)  # A defect gives the extremes, so none is clipped.
    return np.asarray(np.where([True, False] * 2, ranges.min(axis=0), ranges.max(axis=0)))


def convolutions_to_int8(graph: ir.Graph, ranges: Ranges, exact: int) -> None:
    """Round the weights and the maps of the convolutions after the first `exact` ones.

    Gates and the heads' last layers stay exact too. ONNX Runtime joins each of the others to the
    rounding around it, and stays in int8 from one to the next.
    """
    convolutions = [node for node in graph if node.op_type == "Conv"]
    grids: dict[ir.Value, tuple[NDArray[Any], ...]] = {}  # Each map's scale and zero.
    for node, (*before, low, high) in [*zip(convolutions, ranges.tolist(), strict=True)][exact:]:
        source, result = node.inputs[0], node.outputs[0]
        assert source
        after = result.consumers()[0]
        if is_one_cell(result) or after.op_type in ("Reshape", "DepthToSpace"):
            continue
        if after.op_type == "Relu":
            result, low = after.outputs[0], 0
        elif after.op_type == "HardSwish":
            low = max(low, _HARD_SWISH_FLOOR)
        grids[result] = _scale_and_zero(low, high)
        _round_weights(graph, node, grids.setdefault(source, _scale_and_zero(*before))[0])
    for value, grid in grids.items():
        _round_map(graph, value, grid)


def _round_weights(graph: ir.Graph, node: ir.Node, input_scale: NDArray[Any]) -> None:
    weight, *given = (np.asarray(weight_of(value)) for value in node.inputs[1:])
    bias = given[0] if given else np.zeros(len(weight))  # The exporter drops one that is all zero.
    node.resize_inputs(3)
    integers, scales = (x.numpy() for x in round_weight(torch.tensor(weight).flatten(1)))
    bias_scales = input_scale * scales
    rounded_bias = (bias / bias_scales).round().clip(-(2**30), 2**30).astype(np.int32)
    new = Replacement(graph, node)
    rounded = (integers.reshape(weight.shape), scales), (rounded_bias, bias_scales)
    for place, (values, steps) in enumerate(rounded, start=1):
        parts = values, steps, np.zeros(len(steps), values.dtype)
        node.replace_input_with(place, new.op("DequantizeLinear", *map(new.weight, parts), axis=0))
    graph.insert_before(node, new.nodes)


def _round_map(graph: ir.Graph, value: ir.Value, grid: tuple[NDArray[Any], ...]) -> None:
    uses = list(value.uses())
    producer = value.producer()
    assert producer
    new = Replacement(graph, producer, "output")
    of_grid = [*map(new.weight, grid)]
    rounded = new.op("DequantizeLinear", new.op("QuantizeLinear", value, *of_grid), *of_grid)
    graph.insert_after(producer, new.nodes)
    for node, place in uses:
        node.replace_input_with(place, rounded)


def _scale_and_zero(low: float, high: float) -> tuple[NDArray[Any], ...]:
    low, high = min(low, 0), max(high, 1e-6)
    scale = (high - low) / 255
    return np.array(scale, np.float32), np.array(round(-low / scale), np.uint8)
