"""Writes a model of images as ONNX graphs, one for each precision."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import onnx_ir as ir
import torch
from numpy.typing import NDArray
from onnx_ir.passes.common import RemoveUnusedNodesPass
from torch import Tensor, nn

from coach_pipeline.contract.events import Progress
from coach_pipeline.contract.reference import Reference
from coach_runtime import files
from coach_trainer.export.attention import FUSED_ATTENTION
from coach_trainer.export.onnx_graph import is_one_cell, save_graph, save_variant, trace
from coach_trainer.export.precisions import REWRITES, store_in_int8
from coach_trainer.job import Session
from coach_trainer.pretrained import pass_on_licence

Rewrites = dict[str, Callable[[ir.Graph], None]]  # By precision.


def rewrites_for(session: Session, on_cpu: Sequence[str] = ("int8",)) -> Rewrites:
    """Return a rewrite for each precision that the job asks for, or else that suits the device."""
    asked = session.job.params.get("precisions")
    if asked is None:
        asked = ["fp16"] if session.device.type == "cuda" else on_cpu
    return {name: REWRITES[name] for name in asked}


def write_variants(session: Session, rewrites: Rewrites) -> None:
    """Write and announce model.onnx in each other precision."""
    for precision, rewrite in rewrites.items():
        save_variant(session.run, files.GRAPHS[precision], rewrite)
        session.announce(files.GRAPHS[precision])


@contextmanager
def writing_graph(session: Session) -> Iterator[None]:
    """Report progress while the block writes model.onnx, then announce it with its licence."""
    task = "Writing the ONNX graph"
    session.emit(Progress(task=task, done=0, total=1))
    yield
    session.announce(files.ONNX, files.ONNX_DATA)
    pass_on_licence(session)
    session.emit(Progress(task=task, done=1, total=1))


def export_image_graph(
    session: Session,
    model: nn.Module,
    method: Callable[[Tensor], tuple[Tensor, ...]],
    images: Sequence[NDArray[np.uint8]],
    outputs: Sequence[str],
    rewrites: Rewrites,
) -> None:
    """Export a network whose one input is a batch of images of one size."""
    calls = [{"images": one[None]} for one in images]
    example = torch.zeros(2, *images[0].shape, dtype=torch.uint8)
    export_graph(session, model, method, calls, {"images": (example, "batch")}, outputs, rewrites)


def export_graph(
    session: Session,
    model: nn.Module,
    method: Callable[..., tuple[Tensor, ...]],
    calls: Sequence[Mapping[str, NDArray[Any]]],
    inputs: Mapping[str, tuple[Tensor, str | None]],
    outputs: Sequence[str],
    rewrites: Rewrites,
) -> None:
    """Export a network, traced on `inputs`, and write its outputs for `calls` as the reference.

    Any transformer layers in it must be frozen and rounded, since their weights are stored in int8.
    """

    def run(call: Mapping[str, NDArray[Any]]) -> dict[str, NDArray[Any]]:
        results = method(*(torch.from_numpy(call[name]).to(session.device) for name in inputs))
        return {name: value.cpu().numpy() for name, value in zip(outputs, results, strict=True)}

    with writing_graph(session):
        Reference.of(map(run, calls)).write(session.run / files.REFERENCE)
        model.to("cpu", memory_format=torch.contiguous_format)  # type: ignore[call-overload]
        traced = trace(model, method, inputs, outputs, FUSED_ATTENTION)
        _pool_globally(traced.graph)
        store_in_int8(traced.graph)
        RemoveUnusedNodesPass()(traced)
        save_graph(traced, session.run)
        write_variants(session, rewrites)


def _pool_globally(graph: ir.Graph) -> None:
    """Name each pooling of a whole map as such. ONNX Runtime then does it ten times as fast."""
    for node in graph:
        if node.op_type == "AveragePool" and is_one_cell(node.outputs[0]):
            node.op_type = "GlobalAveragePool"
            node.attributes.clear()
