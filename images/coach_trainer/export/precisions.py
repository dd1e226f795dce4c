"""Rewrites a graph's products with weights in int8 or fp16. Norms and sums stay in fp32."""

from collections.abc import Callable

import numpy as np
import onnx_ir as ir
import torch

from coach_trainer.export.attention import DOMAIN, FUSED_OPERATOR
from coach_trainer.export.onnx_graph import PACKED, Replacement, weight_of
from coach_trainer.pretrained.int8 import round_weight


def to_int8(graph: ir.Graph, exact_layers: int = 0) -> None:
    """For CPUs. ONNX Runtime scales each input as it comes, so nothing needs calibrating.

    The first `exact_layers` stay in fp32.
    """
    exact = [f".layers.{number}." for number in range(exact_layers)]
    for node in list(graph):
        module = node.metadata_props.get("module", "")
        if not _is_layer_product(node) or any(layer in module for layer in exact):
            continue
        weight = np.asarray(weight_of(node.inputs[1]))
        integers, scales = round_weight(torch.tensor(weight).T)
        replaced, new = [node], Replacement(graph, node)
        inputs = [node.inputs[0], new.weight(integers.T.numpy()), new.weight(scales.numpy())]
        match node.outputs[0].consumers():
            case [add] if add.op_type == "Add" and _is_bias(add.inputs[1], weight.shape[1]):
                inputs += [None, add.inputs[1]]
                replaced.append(add)
        new.replace(replaced, new.op("DynamicQuantizeMatMul", *inputs, domain=DOMAIN))


def store_in_int8(graph: ir.Graph) -> None:
    """For weights that are rounded already. ONNX Runtime widens them again as it loads."""
    for node in list(filter(_is_layer_product, graph)):
        integers, scales = round_weight(torch.tensor(weight_of(node.inputs[1])).T)
        new = Replacement(graph, node)
        widened = new.op("Cast", new.weight(integers.T.numpy()), to=ir.DataType.FLOAT.value)
        weight = new.op("Mul", widened, new.weight(scales.numpy()))
        product = new.op("MatMul", node.inputs[0], weight)
        for value, note in ((weight, {PACKED: "yes"}), (product, node.metadata_props)):
            producer = value.producer()
            assert producer
            producer.metadata_props.update(note)
        new.replace([node], product)


def to_fp16(graph: ir.Graph) -> None:
    """For GPUs, as PyTorch's autocast does it."""
    for node in list(graph):
        if not (
            _is_layer_product(node) or node.op_type in (FUSED_OPERATOR, "Conv", "ConvTranspose")
        ):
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


def _is_layer_product(node: ir.Node) -> bool:
    """In a transformer's layer. Heads cost little, and an error there moves a box directly."""
    in_layer = node.op_type == "MatMul" and ".layers." in node.metadata_props.get("module", "")
    return in_layer and (weight := weight_of(node.inputs[1])) is not None and weight.ndim == 2


def _is_bias(value: ir.Value | None, width: int) -> bool:
    return (weight := weight_of(value)) is not None and weight.shape == (width,)


REWRITES: dict[str, Callable[[ir.Graph], None]] = {"int8": to_int8, "fp16": to_fp16}
