"""Traces a model's method as an ONNX graph, and saves it."""

import tempfile
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import onnx_ir as ir
import torch
from torch import Tensor, nn

from coach_pipeline.contract import job as files
from coach_pipeline.contract.files import PARTIAL_SUFFIX

OPSET = 20


class _Part(nn.Module):
    """One method of a model, as a module that torch can export."""

    def __init__(self, model: nn.Module, method: Callable[..., object]) -> None:
        super().__init__()
        self.model, self.method = model, method

    def forward(self, *inputs: Tensor) -> object:
        return self.method(*inputs)


def trace(
    model: nn.Module,
    method: Callable[..., object],
    inputs: Mapping[str, tuple[Tensor, str | None]],
    outputs: Sequence[str],
    translations: Any = None,
) -> ir.Model:
    """`inputs` gives each input's example, and the name of its first axis if that may vary."""
    program = torch.onnx.export(
        _Part(model, method).eval(),
        tuple(example for example, _ in inputs.values()),
        input_names=list(inputs),
        output_names=list(outputs),
        dynamic_shapes=(tuple({0: axis} if axis else None for _, axis in inputs.values()),),
        opset_version=OPSET,
        custom_translation_table=translations,
        verbose=False,
    )
    assert program is not None
    for node in program.model.graph.all_nodes():
        node.metadata_props.clear()  # Stack traces, with this machine's paths in them.
    return program.model


def save_graph(model: ir.Model, run: Path) -> None:
    # The graph names its data file, so both get their final names in a folder of their own.
    with tempfile.TemporaryDirectory(prefix=".", suffix=PARTIAL_SUFFIX, dir=run) as folder:
        ir.save(model, Path(folder, files.ONNX), external_data=files.ONNX_DATA)
        for name in (files.ONNX_DATA, files.ONNX):
            Path(folder, name).replace(run / name)
