"""int8 for convolutions, whose scales must be measured beforehand on real images."""

from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import onnx_ir as ir
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from coach_trainer.export.onnx_graph import Replacement, weight_of
from coach_trainer.pretrained.int8 import round_weight

Ranges = NDArray[np.float32]  # For each convolution: its input's least and most, then its output's.


class _Recorder(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self.ranges: list[list[float]] = []

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        result = func(*args, **kwargs or {})
        if func is functional.conv2d:
            self.ranges.append(
                [float(end) for x in (args[0], result) for end in (x.min(), x.max())]
            )
        return result


def measure_ranges(method: Callable[[Tensor], object], images: Iterable[Tensor]) -> Ranges:
    """In the order in which the convolutions run, which is that of the graph."""
    each = []
    for image in images:
        with _Recorder() as recorder:
            method(image[None])
        each.append(recorder.ranges)
    ranges = np.array(each, np.float32)
    return np.asarray(np.where([True, False] * 2, ranges.min(axis=0), ranges.max(axis=0)))


def to_int8(graph: ir.Graph, ranges: Ranges) -> None:
    """Only full 3 x 3 filters over many channels. The others cost little, or lose much in int8."""
    convolutions = [node for node in graph if node.op_type == "Conv"]
    for node, (*before, low, high) in zip(convolutions, ranges.tolist(), strict=True):
        weight, bias = (np.asarray(weight_of(value)) for value in (*node.inputs, None)[1:3])
        if weight.ndim != 4 or weight.shape[1] < 16 or weight.shape[2] == 1:
            continue
        new, replaced = Replacement(graph, node), [node]
        match node.outputs[0].consumers():
            case [relu] if relu.op_type == "Relu":  # Saturating at 0 does the same.
                replaced, low = [node, relu], 0.0
        source, result = _scale_and_zero(*before), _scale_and_zero(low, high)
        integers, scales = (x.numpy() for x in round_weight(torch.tensor(weight).flatten(1)))
        of_source, of_result = [*map(new.weight, source)], [*map(new.weight, result)]
        product = new.op(
            "QLinearConv",
            new.op("QuantizeLinear", node.inputs[0], *of_source),
            *of_source,
            new.weight(integers.reshape(weight.shape)),
            new.weight(scales),
            new.weight(np.zeros(len(scales), np.int8)),
            *of_result,
            new.weight(
                (bias / (source[0] * scales)).round().clip(-(2**30), 2**30).astype(np.int32)
            ),
            domain=node.domain,
            **node.attributes,
        )
        new.replace(replaced, new.op("DequantizeLinear", product, *of_result))


def _scale_and_zero(low: float, high: float) -> tuple[NDArray[Any], ...]:
    low, high = min(low, 0), max(high, 1e-6)
    scale = (high - low) / 255
    return np.array(scale, np.float32), np.array(round(-low / scale), np.uint8)
