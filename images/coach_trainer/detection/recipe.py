"""The trainer half of any text-prompted detector."""

import json
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from coach_pipeline.contract import graph
from coach_pipeline.contract import job as files
from coach_pipeline.contract.errors import InputError, SettingsError, TrainingError
from coach_pipeline.contract.events import Progress
from coach_pipeline.contract.files import write_text
from coach_pipeline.contract.labels import LabelledImages, Sample
from coach_pipeline.contract.manifest import DetectorDescription, ModelClass
from coach_pipeline.contract.params import DetectorParams, unknown_name
from coach_pipeline.contract.prompts import tokenize
from coach_pipeline.contract.scoring import average_precision
from coach_trainer.detection.export import export_detector
from coach_trainer.detection.features import FeatureCache, pixels
from coach_trainer.detection.model import Detector
from coach_trainer.detection.prompts import Prompts, unrelated_prompts
from coach_trainer.detection.views import training_view, whole_view
from coach_trainer.lora import merge_lora
from coach_trainer.pretrained import pass_on_licence
from coach_trainer.session import Recipe, Session

PARITY_IMAGES = 100


class DetectorRecipe(Recipe):
    model: Detector
    params: DetectorParams
    unit = "images"

    def __init__(self, model: Detector, params: DetectorParams, session: Session) -> None:
        self.model, self.params, self._session = model.to(session.device), params, session
        dataset = LabelledImages.read(session.run / files.DATASET)
        self._train, self._valid = dataset.splits["train"], dataset.splits["valid"]
        self.example_names = [sample.file_name for sample in self._train.samples]
        self._classes = [
            ModelClass(id=id_, name=name, prompt=params.prompts.get(name, name))
            for id_, name in zip(self._valid.category_ids, dataset.classes, strict=True)
        ]
        self._features = FeatureCache(model, params, session)
        self._check_class_prompts()

    def prepare(self) -> None:
        epochs = range(min(self.params.views, self.params.num_epochs))
        work = [(s, [whole_view(s)]) for s in self._valid.samples]
        for position, sample in enumerate(self._train.samples):
            used = {self._view_index(position, epoch) for epoch in epochs}
            work.append((sample, [training_view(sample, i, self.params) for i in sorted(used)]))
        for sample, views in self._session.track("Computing frozen features", work):
            self._features.fill(sample, views)

    def losses(self, examples: Sequence[int], epoch: int) -> dict[str, Tensor]:
        features, targets = [], []
        for position in examples:
            sample = self._train.samples[position]
            view = training_view(sample, self._view_index(position, epoch), self.params)
            features.append(self._features.get(sample, view))
            targets.append(view.target(sample, self.model.mask_size, self._session.device))
        return self.model.losses(torch.stack(features), self._training_prompts, targets)

    def validate(self) -> dict[str, float]:
        with_masks = self.model.mask_size is not None and self._valid.has_masks
        results = list(
            self._predict(
                self._valid.samples,
                self._training_prompts,
                lambda sample: self._features.get(sample, whole_view(sample))[None],
                with_masks,
            )
        )
        boxes, _ = average_precision(self._valid, results)
        metrics = {"ap": boxes.ap, "ap50": boxes.ap50}
        if with_masks:
            masks, _ = average_precision(self._valid, results, "segm")
            metrics |= {"mask_ap": masks.ap, "mask_ap50": masks.ap50}
        return {name: value or 0.0 for name, value in metrics.items()}

    @torch.no_grad()
    def export(self) -> dict[str, Any]:
        session = self._session
        if not session.job.untuned:
            self._write_reference()
        session.emit(Progress(task="Writing the ONNX graph", done=0, total=1))
        merge_lora(self.model)
        export_detector(self.model.cpu(), session.run)
        write_text(session.run / files.TOKENIZER, self.model.tokenizer.to_str())
        for name in (files.ONNX, files.ONNX_DATA, files.TOKENIZER):
            session.announce(name)
        pass_on_licence(session)
        session.emit(Progress(task="Writing the ONNX graph", done=1, total=1))
        return DetectorDescription(
            classes=self._classes,
            preprocessing=self.model.preprocessing,
            thresholds={c.name: graph.DEFAULT_THRESHOLD for c in self._classes},
            masks=self.model.mask_size is not None,
            batch_size=self.model.inference_batch_size,
        ).model_dump()

    def _write_reference(self) -> None:
        """PyTorch's predictions from the image files, before merging, for the host to compare."""
        session, samples = self._session, self._valid.samples[:PARITY_IMAGES]
        results = self._predict(
            session.track("Predicting in PyTorch", samples),
            self._encode([c.prompt for c in self._classes]),
            lambda s: self.model.frozen_features(pixels(self.model, session, s, [whole_view(s)])),
            with_masks=True,
        )
        reference = {"format_version": 1, "images": len(samples), "results": list(results)}
        write_text(session.run / files.REFERENCE, json.dumps(reference))

    def _predict(
        self,
        samples: Iterable[Sample],
        prompts: Prompts,
        features_of: Callable[[Sample], Tensor],
        with_masks: bool,
    ) -> Iterator[dict[str, Any]]:
        classes = slice(prompts.class_count)
        limits = (
            torch.tensor(0.0, device=self._session.device),
            torch.tensor(graph.COCO_MAX_DETECTIONS, device=self._session.device),
        )
        names = [name for name in graph.OUTPUTS if with_masks or name != "masks"]
        for sample in samples:
            self._session.lifeline.check()
            values = self.model.detect(
                features_of(sample),
                prompts.features[classes],
                prompts.attention_mask[classes],
                *limits,
            )
            if not all(value.isfinite().all() for value in values):
                raise TrainingError(
                    f"The model's output for {sample.file_name} became NaN or infinite. "
                    f"Lower learning_rate (now {self.params.learning_rate:g})."
                )
            outputs = {n: value[0].cpu().numpy() for n, value in zip(names, values, strict=False)}
            size = (sample.width, sample.height)
            yield from graph.read_outputs(outputs, self._classes, size).to_coco(sample.id)

    def _view_index(self, position: int, epoch: int) -> int:
        return (position + epoch) % self.params.views

    @cached_property
    def _training_prompts(self) -> Prompts:
        texts = [c.prompt for c in self._classes]
        return self._encode(
            texts + (unrelated_prompts(texts) if self.params.negative_prompts else [])
        )

    @torch.no_grad()
    def _encode(self, texts: Sequence[str]) -> Prompts:
        device = self._session.device
        ids, mask = (torch.from_numpy(a).to(device) for a in tokenize(self.model.tokenizer, texts))
        with torch.autocast(device.type, enabled=False):
            return Prompts(self.model.encode_prompts(ids, mask), mask, len(self._classes))

    def _check_class_prompts(self) -> None:
        fix = "Give the class a prompt of its own under `params: prompts:` in coach.yaml."
        names = [class_.name for class_ in self._classes]
        if strangers := sorted(set(self.params.prompts) - set(names)):
            raise SettingsError(f"In `prompts`: {unknown_name('class', strangers[0], names)}")
        seen: dict[bytes, str] = {}
        for class_ in self._classes:
            try:
                ids, _ = tokenize(self.model.tokenizer, [class_.prompt])
            except InputError as error:
                raise SettingsError(f"{error} {fix}") from error
            if (twin := seen.setdefault(ids.tobytes(), class_.name)) != class_.name:
                raise SettingsError(
                    f"The classes {twin!r} and {class_.name!r} read the same to the model. {fix}"
                )
