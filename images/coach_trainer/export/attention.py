"""Exports attention as ONNX Runtime's fused operator.

Standard ONNX holds a (tokens x tokens) matrix for each head. At SAM 3's 5,184 tokens that is 0.9 GB
for each prompt, and 1.7 GB for each image. The fused operator never builds it.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
import onnx_ir as ir
import torch
from onnx.defs import OpSchema
from onnxscript import values
from onnxscript.function_libs.torch_lib.ops.nn import aten_scaled_dot_product_attention
from onnxscript.onnx_opset import opset20

from coach_trainer.export.onnx_graph import Replacement

DOMAIN, FUSED_OPERATOR = "com.microsoft", "MultiHeadAttention"
_STANDARD: Any = opset20
# The onnx package knows no operator of ONNX Runtime's, so this declares the part that is used.
_SCHEMA = OpSchema(
    FUSED_OPERATOR,
    DOMAIN,
    1,
    inputs=[OpSchema.FormalParameter(name, "T") for name in ("query", "key", "value")],
    outputs=[OpSchema.FormalParameter("output", "T")],
    type_constraints=[("T", ["tensor(float)"], "")],
    attributes=[
        OpSchema.Attribute("num_heads", OpSchema.AttrType.INT, ""),
        OpSchema.Attribute("scale", OpSchema.AttrType.FLOAT, ""),
    ],
)
_FUSED: Any = values.Op(values.Opset(_SCHEMA.domain, 1), _SCHEMA.name, _SCHEMA)
_SWAP_HEADS_AND_TOKENS = [0, 2, 1, 3]


def _attention(
    query: Any,
    key: Any,
    value: Any,
    attn_mask: Any = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Any:
    """Translate torch's attention, whose tensors are (batch, heads, tokens, width)."""
    if attn_mask is not None or is_causal or enable_gqa:
        return aten_scaled_dot_product_attention(
            query, key, value, attn_mask, dropout_p, is_causal, scale, enable_gqa
        )
    heads, width = value.shape[1], value.shape[3]
    joined = (
        _reshape(_STANDARD.Transpose(tensor, perm=_SWAP_HEADS_AND_TOKENS), [0, 0, heads * width])
        for tensor in (query, key, value)
    )
    attended = _FUSED(*joined, num_heads=heads, scale=scale or width**-0.5)
    split = _reshape(attended, [0, 0, heads, width])
    return _STANDARD.Transpose(split, perm=_SWAP_HEADS_AND_TOKENS)


def _reshape(tensor: Any, shape: list[int]) -> Any:
    return _STANDARD.Reshape(tensor, _STANDARD.Constant(value_ints=shape))


def unfuse_attention(graph: ir.Graph) -> None:
    """Go back to standard operators, which any runtime has."""
    for node in [node for node in graph if node.op_type == FUSED_OPERATOR]:
        new = Replacement(graph, node)
        heads = node.attributes["num_heads"].as_int()
        by_head, joined = (new.weight(np.array(s)) for s in ([0, 0, heads, -1], [0, 0, -1]))
        orders = _SWAP_HEADS_AND_TOKENS, [0, 2, 3, 1], _SWAP_HEADS_AND_TOKENS
        query, key, value = (
            new.op("Transpose", new.op("Reshape", tensor, by_head), perm=order)
            for tensor, order in zip(node.inputs, orders, strict=True)
        )
        scale = new.weight(np.array(node.attributes["scale"].as_float(), np.float32))
        shares = new.op("Softmax", new.op("Mul", new.op("MatMul", query, key), scale), axis=-1)
        attended = new.op("Transpose", new.op("MatMul", shares, value), perm=orders[0])
        new.replace([node], new.op("Reshape", attended, joined))


FUSED_ATTENTION: dict[Callable[..., Any], Callable[..., Any]] = {
    torch.ops.aten.scaled_dot_product_attention.default: _attention
}
