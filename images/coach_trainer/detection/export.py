"""Exports a detector as one ONNX graph whose text encoder runs only when asked to."""

import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path

import onnx_ir as ir
import torch
from torch import Tensor, nn

from coach_pipeline.contract import graph
from coach_pipeline.contract import job as files
from coach_pipeline.contract.files import PARTIAL_SUFFIX
from coach_pipeline.contract.prompts import tokenize
from coach_trainer.detection.attention import FUSED_ATTENTION
from coach_trainer.detection.model import Detector

OPSET = 20


class _Part(nn.Module):
    """One method of a model, as a module that torch can export."""

    def __init__(self, model: nn.Module, method: Callable[..., object]) -> None:
        super().__init__()
        self.model, self.method = model, method

    def forward(self, *inputs: Tensor) -> object:
        return self.method(*inputs)


def export_detector(model: Detector, run: Path) -> None:
    # Sizes above 1 that differ, or torch would take them for constants or for each other.
    size = model.preprocessing.size
    images = torch.zeros(2, size, size, 3, dtype=torch.uint8)
    ids, mask = map(torch.from_numpy, tokenize(model.tokenizer, ["a", "b", "c"]))

    def detect(images: Tensor, *rest: Tensor) -> tuple[Tensor, ...]:
        return model.detect(model.frozen_features(images), *rest)

    text = _trace(
        _Part(model, model.encode_prompts),
        {"input_ids": (ids, "prompts"), "attention_mask": (mask, "prompts")},
        ["encoded"],
    )
    detector = _trace(
        _Part(model, detect),
        {
            "images": (images, "batch"),
            graph.PROMPT_FEATURES: (model.encode_prompts(ids, mask), "prompts"),
            "attention_mask": (mask, "prompts"),
            "min_confidence": (torch.tensor(0.0), None),
            "max_detections": (torch.tensor(10), None),
        },
        [name for name in graph.OUTPUTS if model.mask_size or name != "masks"],
        fuse_attention=model.fuses_attention,
    )
    _add_text_encoder(detector.graph, text.graph)
    # The graph names its data file, so both get their final names in a folder of their own.
    with tempfile.TemporaryDirectory(prefix=".", suffix=PARTIAL_SUFFIX, dir=run) as folder:
        ir.save(detector, Path(folder, files.ONNX), external_data=files.ONNX_DATA)
        for name in (files.ONNX_DATA, files.ONNX):
            Path(folder, name).replace(run / name)


def _trace(
    part: _Part,
    inputs: dict[str, tuple[Tensor, str | None]],
    outputs: Sequence[str],
    fuse_attention: bool = False,
) -> ir.Model:
    """`inputs` gives each input's example, and the name of its first axis if that may vary."""
    program = torch.onnx.export(
        part.eval(),
        tuple(example for example, _ in inputs.values()),
        input_names=list(inputs),
        output_names=list(outputs),
        dynamic_shapes=(tuple({0: axis} if axis else None for _, axis in inputs.values()),),
        opset_version=OPSET,
        custom_translation_table=FUSED_ATTENTION if fuse_attention else None,
        verbose=False,
    )
    assert program is not None
    for node in program.model.graph.all_nodes():
        node.metadata_props.clear()  # Stack traces, with this machine's paths in them.
    return program.model


def _add_text_encoder(detector: ir.Graph, text: ir.Graph) -> None:
    """Make `prompt_features` an output: `prompt_cache`, or the encoded prompts if that is empty."""
    inputs = {value.name: value for value in detector.inputs}
    features = inputs[graph.PROMPT_FEATURES]
    assert features.shape is not None
    cache = ir.Value(
        name=graph.PROMPT_CACHE, type=features.type, shape=ir.Shape(["cached", *features.shape[1:]])
    )

    # A branch has no inputs of its own, and its names must not shadow the outer graph's.
    ids, mask = text.inputs
    text.inputs.clear()
    mask.replace_all_uses_with(inputs["attention_mask"])
    for value in [*text.initializers.values(), *(v for node in text for v in node.outputs)]:
        value.name = f"text/{value.name}"
    for node in text:
        node.name = f"text/{node.name}"

    def single(op: str, inputs: Sequence[ir.Value], **attributes: object) -> ir.Node:
        node = ir.node(op, inputs, attributes, name=f"cache/{op}")  # type: ignore[arg-type]
        node.outputs[0].name = f"cache/{op}_output"
        return node

    reuse = single("Identity", [cache])
    reuse.outputs[0].type = cache.type
    count = single("Size", [cache])
    is_cached = single("Cast", count.outputs, to=ir.DataType.BOOL.value)
    reuse_branch = ir.Graph([], reuse.outputs, nodes=[reuse], name="reuse_prompts")
    choose = single("If", is_cached.outputs, then_branch=reuse_branch, else_branch=text)

    chosen = choose.outputs[0]
    chosen.name, chosen.type, chosen.shape = features.name, features.type, features.shape
    features.replace_all_uses_with(chosen)
    detector.inputs[detector.inputs.index(features)] = ids
    detector.inputs.append(cache)
    detector.insert_before(detector[0], [count, is_cached, choose])
    detector.outputs.append(chosen)
