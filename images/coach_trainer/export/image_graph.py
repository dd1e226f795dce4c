"""Exports a network whose one input is a batch of images.

Any transformer layers in it must be frozen and rounded, since their weights are stored in int8.
"""

from collections.abc import Callable, Mapping, Sequence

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
from coach_trainer.export.onnx_graph import save_graph, save_variant, trace
from coach_trainer.export.precisions import store_in_int8
from coach_trainer.job.session import Session
from coach_trainer.pretrained.loading import pass_on_licence

_TASK = "Writing the ONNX graph"


def precisions_of(session: Session, on_cpu: Sequence[str] = ("int8",)) -> list[str]:
    asked: list[str] | None = session.job.params.get("precisions")
    return asked if asked is not None else ["fp16"] if session.device.type == "cuda" else [*on_cpu]


def export_image_graph(
    session: Session,
    model: nn.Module,
    method: Callable[[Tensor], tuple[Tensor, ...]],
    images: Sequence[NDArray[np.uint8]],
    outputs: Sequence[str],
    rewrites: Mapping[str, Callable[[ir.Graph], None]],
    axes: str = "batch",
) -> None:
    """With PyTorch's outputs for `images`, for the host to compare. Each rewrite is a precision."""
    session.emit(Progress(task=_TASK, done=0, total=1))
    results = (method(torch.from_numpy(one)[None].to(session.device)) for one in images)
    Reference.of(
        {name: value.cpu().numpy() for name, value in zip(outputs, result, strict=True)}
        for result in results
    ).write(session.run / files.REFERENCE)

    example = torch.zeros(2, *images[0].shape, dtype=torch.uint8)
    model.to("cpu", memory_format=torch.contiguous_format)  # type: ignore[call-overload]
    traced = trace(model, method, {"images": (example, axes)}, outputs, FUSED_ATTENTION)
    store_in_int8(traced.graph)
    RemoveUnusedNodesPass()(traced)
    save_graph(traced, session.run)
    for precision, rewrite in rewrites.items():
        save_variant(session.run, files.GRAPHS[precision], rewrite)
    for name in (files.ONNX, files.ONNX_DATA, *map(files.GRAPHS.__getitem__, rewrites)):
        session.announce(name)
    pass_on_licence(session)
    session.emit(Progress(task=_TASK, done=1, total=1))
