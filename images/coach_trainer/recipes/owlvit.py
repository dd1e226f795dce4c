"""OWL-ViT (arXiv 2205.06230): each image patch predicts one box, scored against each prompt."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from transformers import OwlViTForObjectDetection
from transformers.utils.constants import OPENAI_CLIP_MEAN, OPENAI_CLIP_STD

from coach_pipeline.contract.recipes.owlvit import MAX_PER_PROMPT, OwlVitParams
from coach_runtime.errors import SettingsError
from coach_runtime.images.decoding import Preprocessing
from coach_trainer.detection.boxes import cxcywh_to_xyxy, pairwise_iou
from coach_trainer.detection.losses import box_losses, focal_loss, match
from coach_trainer.detection.model import Detector, Prompts, add_lora, max_confident, take_rows
from coach_trainer.detection.recipe import DetectorTrainer
from coach_trainer.detection.refiner import TRUST_LEVELS, Refiner, blend
from coach_trainer.detection.views import Target
from coach_trainer.job import Session
from coach_trainer.pretrained import load_pretrained, load_tokenizer, normalise

CLASS_WEIGHT = 2.0
NMS_IOU, NMS_PENALTY = 0.55, 0.9


def recipe(session: Session) -> DetectorTrainer:
    params = OwlVitParams.of_job(session.job.params_in_effect)
    return DetectorTrainer(OwlVitDetector(params, session), params, session)


class OwlVitDetector(Detector):
    inference_batch_size = 4
    box_bias: Tensor

    def __init__(self, params: OwlVitParams, session: Session) -> None:
        super().__init__()
        self.net: Any = load_pretrained(OwlViTForObjectDetection, session)
        config: Any = self.net.config
        self.tokenizer = load_tokenizer(session, config.text_config.max_position_embeddings)
        self.preprocessing = Preprocessing(size=params.image_size, resample="bicubic")
        self.negative_prompts = params.negative_prompts
        self._fit_to_size(params.image_size)

        depth = len(self.net.owlvit.vision_model.encoder.layers)
        if params.lora_layers > depth:
            raise SettingsError(
                f"lora_layers={params.lora_layers}, but this model has {depth}. Lower it."
            )
        self.frozen_layers = depth - params.lora_layers
        self.cut_point = f"vision layer {self.frozen_layers}"
        linear = r"(self_attn\.(q|k|v|out)_proj|mlp\.fc[12])"
        targets = {
            rf"owlvit\.vision_model\.encoder\.layers\.{layer}\.{linear}": 6
            for layer in range(self.frozen_layers, depth)
        }
        add_lora(self.net, targets, params.lora_rank, params.lora_alpha)
        for head in (self.net.layer_norm, self.net.class_head, self.net.box_head):
            head.requires_grad_(True)
        refines = params.refiner_crops and not session.job.untuned
        self.refiner = Refiner(params, params.refiner_crops) if refines else None

    def _fit_to_size(self, size: int) -> None:
        """Resample the position embeddings and box priors once, rather than at every call."""
        embeddings: Any = self.net.owlvit.vision_model.embeddings
        grid = size // embeddings.patch_size
        tokens = torch.empty(1, grid * grid + 1, embeddings.embed_dim)
        positions = embeddings.interpolate_pos_encoding(tokens, size, size)[0]
        embeddings.position_embedding = nn.Embedding.from_pretrained(positions)
        embeddings.position_ids = torch.arange(len(positions))[None]
        self.register_buffer("box_bias", self.net.compute_box_bias(grid, grid), persistent=False)

    def frozen_features(self, images: Tensor) -> Tensor:
        vision = self.net.owlvit.vision_model
        normalised = normalise(images, OPENAI_CLIP_MEAN, OPENAI_CLIP_STD)
        hidden: Tensor = vision.pre_layernorm(vision.embeddings(normalised))
        for layer in list(vision.encoder.layers)[: self.frozen_layers]:
            hidden = layer(hidden, None)
        return hidden

    def encode_prompts(self, input_ids: Tensor, attention_mask: Tensor) -> Tensor:
        text = self.net.owlvit.text_model(input_ids=input_ids, attention_mask=attention_mask)
        return nn.functional.normalize(self.net.owlvit.text_projection(text.pooler_output), dim=-1)

    def forward(self, hidden: Tensor, prompt_features: Tensor) -> tuple[Tensor, Tensor]:
        """Return logits (batch, patches, prompts) and boxes (batch, patches, 4)."""
        vision = self.net.owlvit.vision_model
        for layer in list(vision.encoder.layers)[self.frozen_layers :]:
            hidden = layer(hidden, None)
        hidden = vision.post_layernorm(hidden)
        patches = self.net.layer_norm(hidden[:, 1:] * hidden[:, :1])
        # bf16 has 8 bits of precision: too few to place a box's edge on a pixel.
        with torch.autocast(patches.device.type, enabled=False):
            patches = patches.float()
            queries = prompt_features.expand(patches.shape[0], -1, -1)
            logits, _ = self.net.class_head(patches, queries, None)
            return logits, cxcywh_to_xyxy((self.net.box_head(patches) + self.box_bias).sigmoid())

    def losses(
        self, images: Tensor, features: Tensor, prompts: Prompts, targets: Sequence[Target]
    ) -> dict[str, Tensor]:
        asked = [*range(prompts.class_count), *prompts.draw_unrelated(self.negative_prompts)]
        logits, boxes = self(features, prompts.features[asked])
        terms = matched_losses(logits, boxes, targets)
        if self.refiner:
            confidence = logits.detach()[..., : prompts.class_count].amax(dim=-1).sigmoid()
            terms |= self.refiner.losses(images, boxes.detach(), confidence, targets)
        return terms

    def detect(
        self,
        images: Tensor,
        features: Tensor,
        prompt_features: Tensor,
        attention_mask: Tensor,
        min_confidence: Tensor,
        max_detections: Tensor,
    ) -> tuple[Tensor, ...]:
        logits, boxes = self(features, prompt_features)
        limits = min_confidence, max_detections
        return conclude(self.refiner, images, logits, boxes, prompt_features, *limits)

    def detect_at_each_trust(self, *inputs: Tensor) -> Iterator[tuple[Tensor, ...]]:
        if not self.refiner:
            yield self.detect(*inputs)
            return
        images, features, prompt_features, _, *limits = inputs
        logits, boxes = self(features, prompt_features)
        found = boxes, logits.sigmoid()
        opinion = self.refiner.opinion(images, *found, prompt_features)
        for trust in boxes.new_tensor(TRUST_LEVELS):
            yield non_max_suppression(*blend(trust, found, opinion), *limits)


def matched_losses(logits: Tensor, boxes: Tensor, targets: Sequence[Target]) -> dict[str, Tensor]:
    places, true_boxes = [], []
    for image, target in enumerate(targets):
        patches, objects = match(logits[image][:, target.labels], boxes[image], target.boxes)
        owners = torch.full_like(patches, image)
        places.append(torch.stack([owners, patches, target.labels[objects]]))
        true_boxes.append(target.boxes[objects])
    owners, patches, labels = torch.cat(places, dim=1)
    terms, iou = box_losses(boxes[owners, patches], torch.cat(true_boxes))
    # A match is taught its IoU rather than 1, so that tight boxes outrank loose ones.
    wanted = torch.zeros_like(logits).index_put((owners, patches, labels), iou)
    terms["class"] = CLASS_WEIGHT * focal_loss(logits, wanted).sum()
    return {name: term / max(len(iou), 1) for name, term in terms.items()}


def conclude(
    refiner: Refiner | None,
    images: Tensor,
    logits: Tensor,
    boxes: Tensor,
    prompt_features: Tensor,
    *limits: Tensor,
) -> tuple[Tensor, ...]:
    """Turn each patch's logits and box into the graph's outputs."""
    found = boxes, logits.sigmoid()
    if refiner:
        opinion = refiner.opinion(images, *found, prompt_features)
        return non_max_suppression(*blend(refiner.trust, found, opinion), *limits)
    best, places = max_confident(found[1].mT.flatten(1), *limits)
    return best, places // boxes.shape[1], take_rows(boxes, places % boxes.shape[1])


def non_max_suppression(boxes: Tensor, scores: Tensor, *limits: Tensor) -> tuple[Tensor, ...]:
    """Lower the scores of all but one of the boxes that the refiner has moved onto an object."""
    count = min(boxes.shape[1], MAX_PER_PROMPT)
    ranked, patches = scores.mT.topk(count)
    ranked_boxes = take_rows(boxes, patches.flatten(1))
    each = ranked_boxes.unflatten(1, (-1, count))
    is_surer = torch.ones(count, count, device=boxes.device).tril(-1)
    # By degrees, so that a rounding error cannot change a score by much.
    overlap = (pairwise_iou(each) * is_surer).amax(dim=-1)
    lowered = ranked * (1 - NMS_PENALTY * ((overlap - NMS_IOU) * 5 + 0.5).clamp(0, 1))
    best, places = max_confident(lowered.flatten(1), *limits)
    return best, places // count, take_rows(ranked_boxes, places)
