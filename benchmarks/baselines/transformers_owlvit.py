"""OWL-ViT by transformers and PEFT, in eager PyTorch.

It borrows coach's loss, views and refiner, so that both train and run the very same model.
Usage, to train: python -m benchmarks.baselines.transformers_owlvit DATASET PRESET
"""

import json
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from peft import LoraConfig, inject_adapter_in_model
from PIL import Image
from torch import Tensor, nn
from torch.utils.data import DataLoader
from transformers import OwlViTForObjectDetection, OwlViTProcessor, get_cosine_schedule_with_warmup

from coach_pipeline import ImageDataset, OwlVit, OwlVitParams
from coach_pipeline.contract.average_precision import average_precision
from coach_pipeline.contract.labels import Sample, Split
from coach_trainer.detection.boxes import cxcywh_to_xyxy
from coach_trainer.detection.model import merge_lora, unrelated_prompts
from coach_trainer.detection.refiner import RATE_FACTOR, TRUST_LEVELS, Refiner
from coach_trainer.detection.views import Target, training_view
from coach_trainer.precision import autocast, low_precision
from coach_trainer.recipes.owlvit import conclude, matched_losses

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
BATCH = 8


class Model(nn.Module):
    def __init__(self, params: OwlVitParams, prompts: list[str]) -> None:
        super().__init__()
        self.params, self.prompts = params, prompts
        self.processor: Any = OwlViTProcessor.from_pretrained(str(OwlVit.base_model))
        self.processor.image_processor.size = dict.fromkeys(("height", "width"), params.image_size)
        self.net: Any = OwlViTForObjectDetection.from_pretrained(OwlVit.base_model)
        self.net.requires_grad_(False)
        if top := "|".join(str(layer) for layer in range(12 - params.lora_layers, 12)):
            targets: Any = rf".*vision_model\.encoder\.layers\.({top})\..*(_proj|fc1|fc2)"
            alpha: Any = params.lora_alpha
            config = LoraConfig(r=params.lora_rank, lora_alpha=alpha, target_modules=targets)
            inject_adapter_in_model(config, self.net)
        for head in (self.net.layer_norm, self.net.class_head, self.net.box_head):
            head.requires_grad_(True)
        self.refiner = Refiner(params, params.refiner_crops)
        self.to(DEVICE)
        self.refiner.learn_classes(prompts, self.encode(prompts))

    @classmethod
    def of_run(cls, run: Path) -> "Model":
        manifest = json.loads((run / "model.json").read_bytes())
        params = OwlVitParams(**manifest["lineage"]["params"])
        model = cls(params, [class_["prompt"] for class_ in manifest["classes"]])
        loaded = model.load_state_dict(torch.load(run / "model.pt")["weights"], strict=False)
        assert not loaded.unexpected_keys
        merge_lora(model)
        return model.eval()

    @torch.no_grad()
    def encode(self, prompts: list[str]) -> Tensor:
        tokens = self.processor(text=prompts, return_tensors="pt").to(DEVICE)
        features = self.net.owlvit.get_text_features(**tokens).pooler_output
        return nn.functional.normalize(features, dim=-1)

    def forward(self, pixel_values: Tensor, text: Tensor) -> tuple[Tensor, Tensor]:
        """For prompts that are already encoded, as a training loop has them."""
        grid, _ = self.net.image_embedder(pixel_values, interpolate_pos_encoding=True)
        with autocast(DEVICE, None):
            patches = grid.flatten(1, 2).float()
            logits, _ = self.net.class_predictor(patches, text.expand(len(patches), -1, -1))
            return logits, cxcywh_to_xyxy(self.net.box_predictor(patches, grid, True))

    def as_bytes(self, pixel_values: Tensor) -> Tensor:
        settings = self.processor.image_processor
        mean, std = (pixel_values.new_tensor(v) for v in (settings.image_mean, settings.image_std))
        return ((pixel_values.permute(0, 2, 3, 1) * std + mean) * 255).round().byte()

    @torch.no_grad()
    def predict(self, samples: Sequence[Sample], split: Split) -> list[dict[str, Any]]:
        """From image files to COCO results, by the call that transformers documents."""
        results: list[dict[str, Any]] = []
        for batch, images in _batches(samples):
            text = [self.prompts] * len(images)
            inputs = self.processor(text=text, images=images, return_tensors="pt").to(DEVICE)
            out = self.net(**inputs, interpolate_pos_encoding=True)
            found = self.as_bytes(inputs.pixel_values), out.logits, cxcywh_to_xyxy(out.pred_boxes)
            results += self._results(batch, split, *found)
        return results

    @torch.no_grad()
    def validate(self, split: Split) -> float:
        """The AP at the best of the refiner's trust levels."""
        outputs, scores = list[Any](), []
        for batch, images in _batches(split.samples):
            values = self.processor(images=images, return_tensors="pt").pixel_values.to(DEVICE)
            outputs.append((batch, split, self.as_bytes(values), *self(values, self.refiner.known)))
        for trust in TRUST_LEVELS:
            self.refiner.trust.copy_(torch.tensor(trust))
            results = [result for one in outputs for result in self._results(*one)]
            scores.append(average_precision(split, results)[0].ap or 0.0)
        return max(scores)

    def _results(
        self, batch: Sequence[Sample], split: Split, images: Tensor, logits: Tensor, boxes: Tensor
    ) -> Iterator[dict[str, Any]]:
        limits = torch.tensor(0.0, device=DEVICE), torch.tensor(100, device=DEVICE)
        found = conclude(self.refiner, images, logits, boxes, self.refiner.known, *limits)
        for sample, scores, labels, corners in zip(batch, *(v.cpu() for v in found), strict=True):
            xywh = corners.clamp(0, 1) * torch.tensor([sample.width, sample.height] * 2)
            xywh[:, 2:] -= xywh[:, :2]
            for score, label, box in zip(scores.tolist(), labels, xywh.tolist(), strict=True):
                category = split.category_ids[label]
                yield {"image_id": sample.id, "category_id": category, "bbox": box, "score": score}


def _batches(samples: Sequence[Sample]) -> Iterator[tuple[Sequence[Sample], list[Image.Image]]]:
    for start in range(0, len(samples), BATCH):
        batch = samples[start : start + BATCH]
        yield batch, [Image.open(sample.path).convert("RGB") for sample in batch]


class Views(torch.utils.data.Dataset[tuple[Tensor, Target]]):
    def __init__(self, samples: Sequence[Sample], model: Model, epoch: int) -> None:
        self.samples, self.model, self.epoch = samples, model, epoch

    def __getitem__(self, index: int) -> tuple[Tensor, Target]:
        sample, params = self.samples[index], self.model.params
        whole = (0, 0, sample.width, sample.height)
        view = training_view(sample, whole, (index + self.epoch) % params.views, params)
        image = view.of_image(Image.open(sample.path).convert("RGB"))
        values = self.model.processor(images=image, return_tensors="pt").pixel_values
        return values[0], view.target(sample, None)


def train(dataset: Path, params: OwlVitParams) -> float:
    """Returns the best epoch's validation AP."""
    torch.manual_seed(params.seed)
    labels = ImageDataset.validate(dataset).labels
    samples, model = labels.splits["train"].samples, Model(params, labels.classes)
    classes = len(labels.classes)
    unrelated = model.encode(unrelated_prompts(labels.classes))
    tuned = [weight for weight in model.net.parameters() if weight.requires_grad]
    groups: list[dict[str, Any]] = [
        {"params": tuned},
        {"params": model.refiner.parameters(), "lr": RATE_FACTOR * params.learning_rate},
    ]
    optimiser = torch.optim.AdamW(groups, params.learning_rate, fused=True)
    steps = params.num_epochs * -(-len(samples) // params.batch_size)
    schedule = get_cosine_schedule_with_warmup(optimiser, round(0.05 * steps), steps)
    best, dtype = 0.0, low_precision(params, model)
    for epoch in range(params.num_epochs):
        model.train()
        order = np.random.default_rng([params.seed, epoch]).permutation(len(samples)).tolist()
        views = Views(samples, model, epoch)
        loader = DataLoader(views, params.batch_size, sampler=order, num_workers=1, collate_fn=list)
        for batch in loader:
            values = torch.stack([values for values, _ in batch]).to(DEVICE)
            targets = [target.to(DEVICE) for _, target in batch]
            absent = unrelated[torch.randperm(len(unrelated))[: params.negative_prompts]]
            with autocast(DEVICE, dtype):
                logits, boxes = model(values, torch.cat([model.refiner.known, absent]))
                sure = logits.detach()[..., :classes].amax(dim=-1).sigmoid()
                terms = matched_losses(logits, boxes, targets)
                terms |= model.refiner.losses(model.as_bytes(values), boxes.detach(), sure, targets)
            torch.stack(list(terms.values())).sum().backward()
            nn.utils.clip_grad_norm_([*tuned, *model.refiner.parameters()], 1.0)
            optimiser.step()
            schedule.step()
            optimiser.zero_grad()
        best = max(best, model.eval().validate(labels.splits["valid"]))
    return best


if __name__ == "__main__":
    print(train(Path(sys.argv[1]), OwlVitParams.model_validate({"preset": sys.argv[2]})))
