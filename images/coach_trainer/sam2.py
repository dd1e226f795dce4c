"""Exports SAM 2 as it comes, for `coach sort` to turn clicks into outlines."""

from typing import Any

import onnx_ir as ir
import torch
from torch import Tensor
from transformers import Sam2Config, Sam2Model

from coach_pipeline.contract.sam2 import DECODER, FEATURES, SIDE
from coach_runtime import files
from coach_runtime.storage import atomically
from coach_trainer.export.onnx_graph import trace
from coach_trainer.job import BaseTrainer, Session
from coach_trainer.pretrained import IMAGENET, normalise

_STRIDES = (4, 8, 16)


class Sam2Exporter(BaseTrainer):
    model: Sam2Model

    def __init__(self, session: Session) -> None:
        self._session = session
        config: Any = Sam2Config.from_pretrained(str(session.base))
        config.prompt_encoder_config.image_size = SIDE
        config.vision_config.backbone_feature_sizes = [[SIDE // step] * 2 for step in _STRIDES]
        # The checkpoint also has the weights for video, which `load_pretrained` would refuse.
        self.model = Sam2Model.from_pretrained(str(session.base), config=config)

    @torch.no_grad()
    def export(self) -> dict[str, Any]:
        image = torch.zeros(1, SIDE, SIDE, 3, dtype=torch.uint8)
        self._save(files.ONNX, trace(self.model, self._encode, {"image": (image, None)}, FEATURES))
        inputs: dict[str, tuple[Tensor, str | None]] = {
            name: (values, None) for name, values in zip(FEATURES, self._encode(image), strict=True)
        }
        inputs["points"] = torch.ones(2, 2), "clicks"
        inputs["labels"] = torch.ones(2, dtype=torch.long), "clicks"
        self._save(DECODER, trace(self.model, self._decode, inputs, ("masks", "scores")))
        return {}

    def _encode(self, image: Tensor) -> list[Tensor]:
        pixels: Any = normalise(image, *IMAGENET)
        return list(self.model.get_image_embeddings(pixels))

    def _decode(self, *inputs: Tensor) -> tuple[Tensor, Tensor]:
        """Return three masks' logits, and the overlap with the truth that it expects of each."""
        *features, points, labels = inputs
        found = self.model(
            image_embeddings=features,
            input_points=points[None, None],
            input_labels=labels[None, None],
            multimask_output=True,
        )
        return found.pred_masks[0, 0], found.iou_scores[0, 0]

    def _save(self, name: str, graph: ir.Model) -> None:
        with atomically(self._session.run / name) as partial:
            ir.save(graph, partial, format="protobuf")
        self._session.announce(name)
