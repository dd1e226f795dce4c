"""Rewrites a graph's products with weights in int8 or fp16. Norms and sums stay in fp32."""

from collections.abc import Callable

import numpy as np
import onnx_ir as ir
import torch

from coach_trainer.detection.attention import DOMAIN, FUSED_OPERATOR
from coach_trainer.detection.int8 import round_weight
from coach_trainer.onnx_graph import Replacement, weight_of

_NARROWEST = 32  # The last layers, which give coordinates and scores, are narrower and stay exact.


def to_int8(graph: ir.Graph) -> None:
    """For CPUs. ONNX Runtime scales each input as it comes, so nothing needs calibrating."""
    for node in list(graph):
        if node.op_type != "MatMul" or (weight := weight_of(node.inputs[1])) is None:
            continue
        if weight.ndim != 2 or min(weight.shape) < _NARROWEST or not _is_heavy(node):
            continue
        integers, scales = round_weight(torch.tensor(weight).T)
        replaced, new = [node], Replacement(graph, node)
        inputs = [node.inputs[0], new.weight(integers.T.numpy()), new.weight(scales.numpy())]
        match node.outputs[0].consumers():
            case [add] if add.op_type == "Add" and _is_bias(add.inputs[1], weight.shape[1]):
                inputs += [None, add.inputs[1]]
                replaced.append(add)
        new.replace(replaced, new.op("DynamicQuantizeMatMul", *inputs, domain=DOMAIN))


def to_fp16(graph: ir.Graph) -> None:
    """For GPUs, as PyTorch's autocast does it."""
    for node in list(graph):
        weighted = node.op_type in ("MatMul", "Gemm", "Conv", "ConvTranspose")
        weight = weight_of(node.inputs[1]) if weighted else None
        if weight is None or not _is_heavy(node):
            if node.op_type != FUSED_OPERATOR:
                continue
        elif weight.ndim == 2 and min(weight.shape) < _NARROWEST:
            continue
        new = Replacement(graph, node)
        halved = [
            value and new.op("Cast", value, to=ir.DataType.FLOAT16.value)
            if (constant := weight_of(value)) is None
            else new.weight(constant.astype(np.float16))
            for value in node.inputs
        ]
        product = new.op(node.op_type, *halved, domain=node.domain, **node.attributes)
        new.replace([node], new.op("Cast", product, to=ir.DataType.FLOAT.value))


def _is_heavy(node: ir.Node) -> bool:
    """Heads cost little, and an error in them moves a box directly."""
    return "head" not in node.metadata_props.get("module", "")


def _is_bias(value: ir.Value | None, width: int) -> bool:
    return (weight := weight_of(value)) is not None and weight.shape == (width,)


REWRITES: dict[str, Callable[[ir.Graph], None]] = {"int8": to_int8, "fp16": to_fp16}
