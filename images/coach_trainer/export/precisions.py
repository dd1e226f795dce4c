"""Rewrites a graph's products with weights in int8 or fp16. Norms and sums stay in fp32."""

from collections.abc import Callable
from typing import Any

import numpy as np
import onnx_ir as ir
import torch
from numpy.typing import NDArray

from coach_trainer.export.attention import DOMAIN, FUSED_OPERATOR
from coach_trainer.export.onnx_graph import PACKED, Replacement, weight_of
from coach_trainer.precision import round_weight


def to_int8(graph: ir.Graph) -> None:
    """Run a transformer's layers in int8, for CPUs.

    ONNX Runtime scales each input as it comes, so nothing needs calibrating.
    """
    for node in list(filter(_is_layer_product, graph)):
        new = Replacement(graph, node)
        replaced = [node]
        weight = np.asarray(weight_of(node.inputs[1]))
        inputs = [node.inputs[0], *_rounded(new, weight)]
        match node.outputs[0].consumers():
            case [add] if add.op_type == "Add" and _is_bias(add.inputs[1], weight.shape[1]):
                inputs += [None, add.inputs[1]]
                replaced.append(add)
        new.replace(replaced, new.op("DynamicQuantizeMatMul", *inputs, domain=DOMAIN))


def to_int8_by_token(graph: ir.Graph) -> None:
    """As `to_int8`, but with a scale for each token, which halves the rounding error.

    The first layer stays exact: on a plain background, rounding there moves a patch as far as a
    defect does.
    """
    for node in list(filter(_is_layer_product, graph)):
        if ".layers.0." in node.metadata_props["module"]:
            continue
        new = Replacement(graph, node)
        tokens, weight = node.inputs
        peaks = new.op("ReduceMax", new.op("Abs", tokens), new.weight(np.array([-1])))
        peaks = new.op("Max", peaks, new.weight(np.array(1e-6, np.float32)))
        inputs = new.op("Div", tokens, peaks), *_rounded(new, weight_of(weight))
        product = new.op("DynamicQuantizeMatMul", *inputs, domain=DOMAIN)
        new.replace([node], new.op("Mul", product, peaks))


def _rounded(new: Replacement, weight: NDArray[Any] | None) -> tuple[ir.Value, ir.Value]:
    """Add a weight of (inputs, outputs) to the graph, as integers and a scale for each output."""
    integers, scales = round_weight(torch.tensor(weight).T)
    return new.weight(integers.T.numpy()), new.weight(scales.numpy())


def store_in_int8(graph: ir.Graph) -> None:
    """Store weights that are rounded already in int8. ONNX Runtime widens them as it loads."""
    for node in list(filter(_is_layer_product, graph)):
        new = Replacement(graph, node)
        integers, scales = _rounded(new, weight_of(node.inputs[1]))
        weight = new.op("Mul", new.op("Cast", integers, to=ir.DataType.FLOAT.value), scales)
        new.annotate({PACKED: "yes"})
        product = new.op("MatMul", node.inputs[0], weight)
        new.annotate(node.metadata_props)
        new.replace([node], product)


def to_fp16(graph: ir.Graph) -> None:
    """Run products in fp16, for GPUs, as PyTorch's autocast does."""
    for node in list(graph):
        is_costly = node.op_type in (FUSED_OPERATOR, "Conv", "ConvTranspose")
        if not (is_costly or _is_layer_product(node)):
            continue
        new = Replacement(graph, node)
        halved: list[ir.Value | None] = []
        for value in node.inputs:
            constant = weight_of(value)
            if constant is None:
                halved.append(value and new.op("Cast", value, to=ir.DataType.FLOAT16.value))
            else:
                halved.append(new.weight(constant.astype(np.float16)))
        product = new.op(node.op_type, *halved, domain=node.domain, **node.attributes)
        new.replace([node], new.op("Cast", product, to=ir.DataType.FLOAT.value))


def _is_layer_product(node: ir.Node) -> bool:
    # Heads cost little, and an error there moves a box directly.
    if node.op_type != "MatMul" or ".layers." not in node.metadata_props.get("module", ""):
        return False
    weight = weight_of(node.inputs[1])
    return weight is not None and weight.ndim == 2


def _is_bias(value: ir.Value | None, width: int) -> bool:
    weight = weight_of(value)
    return weight is not None and weight.shape == (width,)


REWRITES: dict[str, Callable[[ir.Graph], None]] = {"int8": to_int8, "fp16": to_fp16}
