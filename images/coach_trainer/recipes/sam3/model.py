"""Sam3Model's parts, called one by one.

Its own `forward` gives only the last decoder layer, takes one prompt per image and always makes
every mask. Training needs every layer, and inference one vision pass and only the kept masks.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint
from transformers import Sam3Config
from transformers.models.sam3.modeling_sam3 import Sam3Model, inverse_sigmoid

from coach_pipeline.contract.recipes.sam3 import LoraPreset, Sam3Params
from coach_runtime.images.decoding import Preprocessing
from coach_trainer.detection.boxes import cxcywh_to_xyxy
from coach_trainer.detection.model import Detector, Prompts, add_lora, max_confident, take_rows
from coach_trainer.detection.recipe import DetectorTrainer
from coach_trainer.detection.views import Target
from coach_trainer.job import Session
from coach_trainer.pretrained import load_pretrained, load_tokenizer, normalise
from coach_trainer.recipes.sam3.losses import (
    ImagePromptPair,
    Matches,
    choose_pairs,
    layer_losses,
    mask_losses,
)

MEAN = STD = (0.5, 0.5, 0.5)


def recipe(session: Session) -> DetectorTrainer:
    params = Sam3Params.of_job(session.job.params_in_effect)
    return DetectorTrainer(Sam3Detector(params, session), params, session)


@dataclass(frozen=True)
class Decoded:
    """The DETR's output for some (image, prompt) pairs."""

    logits: Tensor  # (layers, pairs, queries)
    boxes: Tensor  # (layers, pairs, queries, 4)
    presence: Tensor  # (layers, pairs)
    queries: Tensor  # (pairs, queries, width), from the last layer
    memory: Tensor  # (pairs, patches, width): the image, as the encoder sees it given the prompt


class Sam3Detector(Detector):
    inference_batch_size = 1
    fuses_attention = True
    refiner = None

    def __init__(self, params: Sam3Params, session: Session) -> None:
        super().__init__()
        self.net: Any = load_pretrained(Sam3Model, session)
        config: Any = self.net.config
        backbone = config.vision_config.backbone_config
        self.tokenizer = load_tokenizer(session, config.text_config.max_position_embeddings)
        self.preprocessing = Preprocessing(size=backbone.image_size, resample="bilinear")
        self.grid = backbone.image_size // backbone.patch_size
        self.mask_size = int(self.grid * config.vision_config.scale_factors[0])
        self.negative_prompts = params.negative_prompts
        self.cut_point = None if params.lora_preset.adapts_vision else "vision backbone"
        targets = lora_targets(params.lora_preset, config)
        add_lora(self.net, targets, params.lora_rank, params.lora_alpha)
        if params.gradient_checkpointing:
            # gradient_checkpointing_enable() refuses this model, and would skip the DETR.
            net = self.net
            for stack in (net.vision_encoder.backbone, net.detr_encoder, net.detr_decoder):
                for layer in stack.layers:
                    layer.forward = _recomputed(layer.forward)

    def frozen_features(self, images: Tensor) -> Tensor:
        return self._backbone(images) if self.cut_point else images

    def encode_prompts(self, input_ids: Tensor, attention_mask: Tensor) -> Tensor:
        text = self.net.get_text_features(input_ids=input_ids, attention_mask=attention_mask)
        features: Tensor = text.pooler_output  # One vector per token, whatever its name says.
        return features

    def losses(
        self, images: Tensor, features: Tensor, prompts: Prompts, targets: Sequence[Target]
    ) -> dict[str, Tensor]:
        pairs = choose_pairs(targets, prompts, self.negative_prompts)
        owners = torch.tensor([pair.image for pair in pairs], device=features.device)
        asked = [pair.prompt for pair in pairs]
        text, text_mask = prompts.features[asked], prompts.attention_mask[asked]
        patches = self._patches(features)
        decoded = self(patches, owners, text, text_mask)

        terms: dict[str, Tensor] = {}
        for layer in zip(decoded.logits, decoded.boxes, decoded.presence, strict=True):
            of_layer, matches = layer_losses(*layer, pairs)
            terms = {name: terms.get(name, 0) + term for name, term in of_layer.items()}

        # Masks are supervised at the last layer only, as they were in pre-training.
        if outlined := _outlined(pairs, matches):
            rows = list(outlined)
            pixels = self._pixels(
                patches, owners[rows], decoded.memory[rows], text[rows], text_mask[rows]
            )
            embed = self.net.mask_decoder.mask_embedder
            logits = [
                embed(decoded.queries[row, list(outlined[row])]) @ of_row
                for row, of_row in zip(rows, pixels, strict=True)
            ]
            masks = torch.stack([mask for row in rows for mask in outlined[row].values()])
            terms |= mask_losses(torch.cat(logits), masks.flatten(1))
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
        batch, prompts = features.shape[0], prompt_features.shape[0]
        every_prompt = torch.arange(prompts, device=features.device)
        owners = torch.arange(batch, device=features.device)[:, None].expand(-1, prompts).flatten()
        asked = every_prompt[None].expand(batch, -1).flatten()
        text, text_mask = prompt_features[asked], attention_mask[asked]
        patches = self._patches(features)
        decoded = self(patches, owners, text, text_mask)

        query_count, width = decoded.queries.shape[1:]
        scores = decoded.logits[-1].sigmoid() * decoded.presence[-1].sigmoid()[:, None]
        scores, places = max_confident(scores.reshape(batch, -1), min_confidence, max_detections)
        boxes = take_rows(decoded.boxes[-1].reshape(batch, -1, 4), places)
        prompt_indices = places // query_count

        # Each kept query meets only its own prompt's pixels: it is zero against all others.
        kept = self.net.mask_decoder.mask_embedder(decoded.queries).reshape(batch, -1, width)
        own_prompt = prompt_indices[..., None] == every_prompt.repeat_interleave(width)
        selectors = take_rows(kept, places).repeat(1, 1, prompts) * own_prompt
        pixels = self._pixels(patches, owners, decoded.memory, text, text_mask)
        masks = (selectors @ pixels.reshape(batch, prompts * width, -1)).sigmoid()
        return scores, prompt_indices, boxes, masks.unflatten(2, (self.mask_size, self.mask_size))

    def _backbone(self, images: Tensor) -> Tensor:
        backbone = self.net.vision_encoder.backbone
        hidden: Tensor = backbone(normalise(images, MEAN, STD)).last_hidden_state
        return hidden

    def _patches(self, features: Tensor) -> Tensor:
        """Return the backbone's output as (images, channels, grid, grid)."""
        hidden = features if self.cut_point else self._backbone(features)
        return hidden.transpose(1, 2).reshape(-1, hidden.shape[2], self.grid, self.grid)

    def forward(self, patches: Tensor, owners: Tensor, text: Tensor, text_mask: Tensor) -> Decoded:
        """Run the DETR. `owners` gives each pair's image, and `text` and `text_mask` its prompt."""
        net = self.net
        text_mask = text_mask.bool()
        neck = net.vision_encoder.neck
        level = neck.fpn_layers[-2](patches)  # The detector never uses the last, coarsest level.
        positions = neck.position_encoding((1, *level.shape[1:]), level.device, torch.float32)
        encoded = net.detr_encoder(
            vision_features=[level[owners]],
            text_features=text,
            vision_pos_embeds=[positions],
            text_mask=text_mask,
        )
        decoded = net.detr_decoder(
            vision_features=encoded.last_hidden_state,
            text_features=text,
            vision_pos_encoding=encoded.pos_embeds_flattened,
            text_mask=text_mask,
            # Not a tensor, so that it exports as a constant.
            spatial_shapes=np.array([level.shape[2:]]),
        )
        hidden = decoded.intermediate_hidden_states
        offsets = net.detr_decoder.box_head(hidden)
        return Decoded(
            logits=net.dot_product_scoring(hidden, text, text_mask)[..., 0],
            boxes=cxcywh_to_xyxy((inverse_sigmoid(decoded.reference_boxes) + offsets).sigmoid()),
            presence=decoded.presence_logits[..., 0],
            queries=hidden[-1],
            memory=encoded.last_hidden_state,
        )

    def _pixels(
        self, patches: Tensor, owners: Tensor, memory: Tensor, text: Tensor, text_mask: Tensor
    ) -> Tensor:
        """Return (pairs, width, cells). A mask is its query's dot product with these."""
        decoder = self.net.mask_decoder
        padding = (1 - text_mask[:, None, None].to(memory.dtype)) * -1e4
        attended, _ = decoder.prompt_cross_attn(
            decoder.prompt_cross_attn_norm(memory), text, text, attention_mask=padding
        )
        memory = memory + decoder.prompt_cross_attn_dropout(attended)
        finer = [layer(patches)[owners] for layer in self.net.vision_encoder.neck.fpn_layers[:-2]]
        coarse = memory.transpose(1, 2).reshape(-1, memory.shape[2], self.grid, self.grid)
        pixels: Tensor = decoder.instance_projection(decoder.pixel_decoder([*finer, coarse]))
        return pixels.flatten(2)


def _outlined(pairs: Sequence[ImagePromptPair], matches: Matches) -> dict[int, dict[int, Tensor]]:
    """Return the true mask of each matched query whose object has one, by pair and query."""
    outlined: dict[int, dict[int, Tensor]] = {}
    for row, (queries, objects) in enumerate(matches):
        for query, index in zip(queries.tolist(), objects.tolist(), strict=True):
            if (mask := pairs[row].masks[index]) is not None:
                outlined.setdefault(row, {})[query] = mask
    return outlined


def _recomputed(forward: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def call(*arguments: Any, **keywords: Any) -> Any:
        if torch.is_grad_enabled():
            return checkpoint(forward, *arguments, use_reentrant=False, **keywords)
        return forward(*arguments, **keywords)

    return call


def lora_targets(preset: LoraPreset, config: Sam3Config) -> dict[str, int]:
    """Return full-path patterns, each with the number of layers that it must match."""
    sizes = config.to_dict()
    vision_depth = sizes["vision_config"]["backbone_config"]["num_hidden_layers"]
    encoder_depth = sizes["detr_encoder_config"]["num_layers"]
    decoder_depth = sizes["detr_decoder_config"]["num_layers"]
    vision = r"vision_encoder\.backbone\.layers\.\d+"
    encoder, decoder = r"detr_encoder\.layers\.\d+", r"detr_decoder\.layers\.\d+"
    decoder_attention = rf"{decoder}\.(self|text_cross|vision_cross)_attn"
    if preset is LoraPreset.MINIMAL:
        return {rf"{decoder_attention}\.[qkv]_proj": decoder_depth * 3 * 3}
    targets = {
        rf"{decoder_attention}\.[qkvo]_proj": decoder_depth * 3 * 4,
        rf"{encoder}\.(self|cross)_attn\.[qkvo]_proj": encoder_depth * 2 * 4,
        r"mask_decoder\.prompt_cross_attn\.[qkvo]_proj": 4,
    }
    if preset.adapts_vision:
        targets[rf"{vision}\.attention\.[qkvo]_proj"] = vision_depth * 4
    if preset is LoraPreset.FULL:
        depth = vision_depth + encoder_depth + decoder_depth
        targets |= {
            rf"({vision}|{encoder}|{decoder})\.mlp\.fc[12]": depth * 2,
            r"detr_decoder\.(box|presence)_head\.layer[123]": 6,
            r"dot_product_scoring\.(text|query)_proj": 2,
            r"mask_decoder\.mask_embedder\.layers\.\d": 3,
        }
    return targets
