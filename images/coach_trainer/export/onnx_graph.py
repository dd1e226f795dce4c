"""Traces a model's method as an ONNX graph, changes it and saves it."""

import ast
import itertools
import logging
import tempfile
import warnings
from collections.abc import Callable, Collection, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir
import torch
from numpy.typing import NDArray
from onnx_ir.passes.common import RemoveUnusedNodesPass
from torch import Tensor, nn

from coach_runtime import files
from coach_runtime.storage import PARTIAL_SUFFIX, atomically
from coach_trainer.loop.task import MethodModule

OPSET = 20
PACKED = "packed"
_MIN_SHARED_BYTES = 1 << 14
_MAX_INLINE_BYTES = 200 * 10**6  # Each faster graph holds them again.


def trace(
    model: nn.Module,
    method: Callable[..., object],
    inputs: Mapping[str, tuple[Tensor, str | None]],
    outputs: Sequence[str],
    translations: Any = None,
) -> ir.Model:
    """Trace a method. `inputs` gives each one's example, and the names of any axes that vary."""
    # None is a fault in this model, and a user can do nothing about them.
    logging.getLogger("torch.onnx._internal.exporter._registration").setLevel(logging.ERROR)
    warnings.filterwarnings("ignore", ".*LeafSpec", FutureWarning)
    warnings.filterwarnings("ignore", "# The axis name: .* shares the same shape", UserWarning)
    program = torch.onnx.export(
        MethodModule(model, method).eval(),
        tuple(example for example, _ in inputs.values()),
        input_names=list(inputs),
        output_names=list(outputs),
        dynamic_shapes=(
            tuple(dict(enumerate(axes.split())) if axes else None for _, axes in inputs.values()),
        ),
        opset_version=OPSET,
        custom_translation_table=translations,
        verbose=False,
    )
    assert program is not None
    for node in program.model.graph.all_nodes():
        scopes = ast.literal_eval(node.metadata_props.get("pkg.torch.onnx.name_scopes", "[]"))
        node.metadata_props.clear()  # Stack traces, with this machine's paths in them.
        if len(scopes) > 1 and node.op_type == "MatMul":
            node.metadata_props["module"] = scopes[-2]
    return program.model


def content_key(array: NDArray[Any]) -> tuple[int, int]:
    """Return a key that is the same for a weight however it is transposed."""
    return array.size, int(array.view(f"u{array.itemsize}").sum(dtype=np.uint64))


def save_graph(model: ir.Model, run: Path, frozen: Collection[tuple[int, int]] = ()) -> None:
    """Write model.onnx. Its data file has only the `frozen` weights, if given, so runs share it."""
    weights = [v for graph in model.graphs() for v in graph.initializers.values() if v.const_value]
    shared: list[ir.Value] = []
    inline = 0
    for value in weights if frozen else ():
        array = np.asarray(value.const_value.numpy())  # type: ignore[union-attr]
        if array.nbytes >= _MIN_SHARED_BYTES and content_key(array) in frozen:
            shared.append(value)
        else:
            inline += array.nbytes
    # The graph names its data file, so both get their final names in a folder of their own.
    with tempfile.TemporaryDirectory(prefix=".", suffix=PARTIAL_SUFFIX, dir=run) as folder:
        if shared and inline < _MAX_INLINE_BYTES:
            tensors = [value.const_value for value in shared if value.const_value]
            stored = ir.external_data.convert_tensors_to_external(tensors, folder, files.ONNX_DATA)
            for value, tensor in zip(shared, stored, strict=True):
                value.const_value = tensor
            ir.save(model, Path(folder, files.ONNX))
        else:
            ir.save(model, Path(folder, files.ONNX), external_data=files.ONNX_DATA)
        for name in (files.ONNX_DATA, files.ONNX):
            Path(folder, name).replace(run / name)


def save_variant(run: Path, name: str, rewrite: Callable[[ir.Graph], None]) -> None:
    """Write a rewritten copy of model.onnx. It holds new weights itself, and shares the rest."""
    model = ir.load(run / files.ONNX)
    rewrite(model.graph)
    RemoveUnusedNodesPass()(model)
    used = {node.domain for node in model.graph.all_nodes()}
    versions = {domain: model.opset_imports.get(domain, 1) for domain in sorted(used)}
    model.opset_imports.clear()
    model.opset_imports.update(versions)
    with atomically(run / name) as partial:
        ir.save(model, partial, format="protobuf")


def weight_of(value: ir.Value | None) -> NDArray[Any] | None:
    """Return a constant's array, also if `store_in_int8` has packed it."""
    if value is None:
        return None
    node = value.producer()
    if node and node.metadata_props.get(PACKED):
        cast, scales = node.inputs
        widening = cast and cast.producer()
        assert widening
        return np.asarray(weight_of(widening.inputs[0])) * np.asarray(weight_of(scales))  # type: ignore[no-any-return]
    return None if value.const_value is None else value.const_value.numpy()


def is_one_cell(value: ir.Value) -> bool:
    """Tell whether a batch of maps has one row and one column."""
    return value.shape is not None and value.shape[2:] == (1, 1)


class Replacement:
    """Builds nodes to take the place of others."""

    def __init__(self, graph: ir.Graph, node: ir.Node, prefix: str = "") -> None:
        self._graph = graph
        self.nodes: list[ir.Node] = []
        self._names = (f"{node.name}/{prefix}{number}" for number in itertools.count())

    def weight(self, array: NDArray[Any]) -> ir.Value:
        tensor = ir.tensor(np.array(array, order="C"), name=next(self._names))
        value = ir.val(tensor.name, tensor.dtype, list(array.shape), const_value=tensor)
        self._graph.register_initializer(value)
        return value

    def op(
        self, kind: str, *inputs: ir.Value | None, domain: str = "", **attributes: Any
    ) -> ir.Value:
        node = ir.node(kind, inputs, attributes, domain=domain, name=next(self._names))
        node.outputs[0].name = node.name
        self.nodes.append(node)
        return node.outputs[0]

    def annotate(self, notes: Mapping[str, str]) -> None:
        """Add to the metadata of the last node."""
        self.nodes[-1].metadata_props.update(notes)

    def replace(self, old: Sequence[ir.Node], result: ir.Value) -> None:
        ir.convenience.replace_nodes_and_values(
            self._graph, old[-1], old, self.nodes, old[-1].outputs[:1], [result]
        )
