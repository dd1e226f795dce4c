"""Exports a detector as one ONNX graph whose text encoder runs only when asked to."""

from collections.abc import Sequence

import onnx_ir as ir
import torch
from torch import Tensor

from coach_runtime import files
from coach_runtime.models import detector_graph
from coach_runtime.models.tokenizer import tokenize
from coach_trainer.detection.model import Detector, merge_lora
from coach_trainer.export.attention import FUSED_ATTENTION, unfuse_attention
from coach_trainer.export.image_graph import rewrites_for, write_variants, writing_graph
from coach_trainer.export.onnx_graph import content_key, save_graph, save_variant, trace
from coach_trainer.job import Session


def export_detector(model: Detector, session: Session) -> None:
    """Write the graph in each precision. This merges the adapters, so it cannot train again."""
    weights = model.cpu().parameters()
    frozen = {content_key(one.numpy()) for one in weights if not one.requires_grad}
    merge_lora(model)
    with writing_graph(session):
        save_graph(_trace_detector(model), session.run, frozen)
        write_variants(session, rewrites_for(session))
        if not model.fuses_attention:
            save_variant(session.run, files.ONNX, unfuse_attention)


def _trace_detector(model: Detector) -> ir.Model:
    # Sizes above 1 that differ, or torch would take them for constants or for each other.
    size = model.preprocessing.size
    images = torch.zeros(2, size, size, 3, dtype=torch.uint8)
    ids, mask = map(torch.from_numpy, tokenize(model.tokenizer, ["a", "b", "c"]))

    def detect(images: Tensor, *rest: Tensor) -> tuple[Tensor, ...]:
        return model.detect(images, model.frozen_features(images), *rest)

    text = trace(
        model,
        model.encode_prompts,
        {"input_ids": (ids, "prompts"), "attention_mask": (mask, "prompts")},
        ["encoded"],
    )
    detector = trace(
        model,
        detect,
        {
            "images": (images, "batch"),
            detector_graph.PROMPT_FEATURES: (model.encode_prompts(ids, mask), "prompts"),
            "attention_mask": (mask, "prompts"),
            "min_confidence": (torch.tensor(0.0), None),
            "max_detections": (torch.tensor(10), None),
        },
        [name for name in detector_graph.OUTPUTS if model.mask_size or name != "masks"],
        FUSED_ATTENTION,
    )
    _add_text_encoder(detector.graph, text.graph)
    return detector


def _add_text_encoder(detector: ir.Graph, text: ir.Graph) -> None:
    """Make `prompt_features` an output: `prompt_cache`, or the encoded prompts if that is empty."""
    inputs = {value.name: value for value in detector.inputs}
    features = inputs[detector_graph.PROMPT_FEATURES]
    assert features.shape is not None
    cache = ir.Value(
        name=detector_graph.PROMPT_CACHE,
        type=features.type,
        shape=ir.Shape(["cached", *features.shape[1:]]),
    )

    # A branch has no inputs of its own, and its names must not shadow the outer graph's.
    ids, mask = text.inputs
    text.inputs.clear()
    mask.replace_all_uses_with(inputs["attention_mask"])
    for value in [*text.initializers.values(), *(v for node in text for v in node.outputs)]:
        value.name = f"text/{value.name}"
    for name in list(text.initializers):  # So that the data file may be a hard link.
        detector.register_initializer(text.initializers.pop(name))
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
