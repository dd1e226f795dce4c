"""The trainer half of any text-prompted detector."""

import json
from collections import defaultdict
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from coach_pipeline.contract.average_precision import epoch_metrics
from coach_pipeline.contract.labels import LabelledImages, Sample
from coach_pipeline.contract.recipes.detector import DetectorParams
from coach_runtime import files
from coach_runtime.errors import InputError, SettingsError, TrainingError, unknown_name
from coach_runtime.images.detections import Detections
from coach_runtime.images.tiling import Tile, Tiling, join_tiles, tiles_of
from coach_runtime.models import detector_graph
from coach_runtime.models.detector_graph import DetectorDescription, ModelClass
from coach_runtime.models.manifest import MAY_BE_LINKED
from coach_runtime.models.tokenizer import tokenize
from coach_runtime.storage import write_text
from coach_trainer.detection.export import export_detector
from coach_trainer.detection.features import CachedView, FeatureCache
from coach_trainer.detection.model import Detector, Prompts, unrelated_prompts
from coach_trainer.detection.refiner import RATE_FACTOR, TRUST_LEVELS
from coach_trainer.detection.views import Target, View, examples_of, training_view
from coach_trainer.job import RecipeTrainer, Session

PARITY_VIEWS = 24  # Images, or tiles of them.
_LOADING_THREADS = 2
_REFINER = "refiner."  # How its weights' names begin.
Results = list[dict[str, Any]]


class DetectorTrainer(RecipeTrainer):
    model: Detector
    params: DetectorParams
    unit = "images"
    optional_weights = (_REFINER,)

    def __init__(self, model: Detector, params: DetectorParams, session: Session) -> None:
        self.model = model.to(session.device)
        self.params = params
        self._session = session
        dataset = LabelledImages.read(session.run / files.DATASET)
        self._valid = dataset.splits["valid"]
        self._detection_limit = self._valid.detection_limit
        self._validates_masks = model.mask_size is not None and self._valid.has_masks
        self._tiling = None
        if params.tile_size:
            self._tiling = Tiling(size=params.tile_size, overlap=params.tile_overlap)
            self.unit = "tiles"
        samples = dataset.splits["train"].samples
        self._examples = [one for sample in samples for one in examples_of(sample, self._tiling)]
        self.example_names = [example.sample.file_name for example in self._examples]
        self._classes = [
            ModelClass(id=id_, name=name, prompt=params.prompts.get(name, name))
            for id_, name in zip(self._valid.category_ids, dataset.classes, strict=True)
        ]
        self._cache = FeatureCache(model, params, session)
        self._loader = ThreadPoolExecutor(_LOADING_THREADS)
        self._expected: dict[tuple[int, int], Future[tuple[CachedView, Target]]] = {}
        self._check_class_prompts()
        texts = [c.prompt for c in self._classes]
        self._class_prompts = self._encode(texts)
        if model.refiner:
            model.refiner.learn_classes(texts, self._class_prompts.features)

    def rate_factor(self, name: str) -> float:
        return RATE_FACTOR if name.startswith(_REFINER) else 1

    def prepare(self) -> None:
        epochs = range(min(self.params.views, self.params.num_epochs))
        views = [(s, View(tile)) for s in self._valid.samples for tile in self._tiles(s)]
        views += [self._view(n, epoch) for n in range(len(self._examples)) for epoch in epochs]
        if lacking := self._cache.lacking(views):
            task = f"Computing frozen features in {self._cache.precision}"
            self._cache.fill(self._session.track(task, lacking))

    def expect(self, examples: Sequence[int], epoch: int) -> None:
        for position in examples:
            self._expected[position, epoch] = self._loader.submit(self._load, position, epoch)

    def losses(self, examples: Sequence[int], epoch: int) -> dict[str, Tensor]:
        seen, targets = zip(*(self._take(position, epoch) for position in examples), strict=True)
        images, features = self._cache.pixels(seen), self._cache.features(seen)
        return self.model.losses(images, features, self._training_prompts, targets)

    def validate(self) -> dict[str, float]:
        at_trust = defaultdict[int, Results](list)
        for sample in self._valid.samples:
            for level, found in enumerate(self._predict(sample)):
                at_trust[level] += found.to_coco(sample.id)
        scores = {level: epoch_metrics(self._valid, found) for level, found in at_trust.items()}
        best = max(scores, key=lambda level: scores[level]["ap"])
        if refiner := self.model.refiner:
            refiner.trust.copy_(torch.tensor(TRUST_LEVELS[best]))
        if self._validates_masks:
            return epoch_metrics(self._valid, at_trust[best], with_masks=True)
        return scores[best]

    @torch.no_grad()
    def export(self) -> dict[str, Any]:
        session = self._session
        if not session.job.untuned:
            self._write_reference()
        export_detector(self.model, session)
        write_text(session.run / files.TOKENIZER, self.model.tokenizer.to_str())
        session.announce(files.TOKENIZER)
        description = DetectorDescription(
            classes=self._classes,
            preprocessing=self.model.preprocessing,
            thresholds={c.name: detector_graph.DEFAULT_THRESHOLD for c in self._classes},
            masks=self.model.mask_size is not None,
            batch_size=self.model.inference_batch_size,
            tiling=self._tiling,
        )
        return description.as_fields() | {MAY_BE_LINKED: True}

    def _write_reference(self) -> None:
        """Write PyTorch's predictions, in fp32 and before merging, for the host to compare."""
        first = self._valid.samples[0]
        samples = self._valid.samples[: max(PARITY_VIEWS // len(self._tiles(first)), 1)]
        results = [
            result
            for sample in self._session.track("Predicting in PyTorch", samples)
            for result in self._predict(sample, is_reference=True)[0].to_coco(sample.id)
        ]
        reference = {"format_version": 1, "images": len(samples), "results": results}
        write_text(self._session.run / files.REFERENCE, json.dumps(reference))

    def _predict(self, sample: Sample, is_reference: bool = False) -> list[Detections]:
        """Return the image's detections at each trust level, or once for the reference."""
        tiles = self._tiles(sample)
        by_tile = [self._predict_tile(sample, tile, is_reference) for tile in tiles]
        size = (sample.width, sample.height)
        by_trust = zip(*by_tile, strict=True)
        return [join_tiles(found, tiles, size, self._detection_limit) for found in by_trust]

    def _predict_tile(self, sample: Sample, tile: Tile, is_reference: bool) -> list[Detections]:
        self._session.lifeline.check()
        model = self.model
        prompts = self._class_prompts
        limit = self._detection_limit
        count = len(self._classes)
        limits = [torch.tensor(value, device=self._session.device) for value in (0.0, limit)]
        with_masks = is_reference or self._validates_masks
        names = [name for name in detector_graph.OUTPUTS if with_masks or name != "masks"]
        seen = [self._cache.look(sample, View(tile))]
        images = self._cache.pixels(seen)
        features = model.frozen_features(images) if is_reference else self._cache.features(seen)
        kept: dict[int, detector_graph.Outputs] = {}
        for chunk in detector_graph.prompt_chunks(count, model.mask_size is not None):
            asked = prompts.features[chunk], prompts.attention_mask[chunk]
            inputs = images, features, *asked, *limits
            found = [model.detect(*inputs)] if is_reference else model.detect_at_each_trust(*inputs)
            for n, values in enumerate(found):
                if not all(value.isfinite().all() for value in values):
                    raise TrainingError(
                        f"The model's output for {sample.file_name} became NaN or infinite. "
                        f"Lower learning_rate (now {self.params.learning_rate:g})."
                    )
                new = {k: v[0].cpu().numpy() for k, v in zip(names, values, strict=False)}
                kept[n] = detector_graph.keep_best(kept.get(n), new, chunk, [0] * count, limit)
        size = (tile[2] - tile[0], tile[3] - tile[1])
        return [detector_graph.as_detections(one, self._classes, size) for one in kept.values()]

    def _tiles(self, sample: Sample) -> list[Tile]:
        return tiles_of((sample.width, sample.height), self._tiling)

    def _view(self, position: int, epoch: int) -> tuple[Sample, View]:
        example = self._examples[position]
        index = (position + epoch) % self.params.views
        return example.sample, training_view(example.sample, example.tile, index, self.params)

    def _load(self, position: int, epoch: int) -> tuple[CachedView, Target]:
        sample, view = self._view(position, epoch)
        return self._cache.look(sample, view), view.target(sample, self.model.mask_size)

    def _take(self, position: int, epoch: int) -> tuple[CachedView, Target]:
        coming = self._expected.pop((position, epoch), None)
        seen, target = coming.result() if coming else self._load(position, epoch)
        return seen, target.to(self._session.device)

    @cached_property
    def _training_prompts(self) -> Prompts:
        texts = [c.prompt for c in self._classes]
        unrelated = unrelated_prompts(texts) if self.params.negative_prompts else []
        return self._encode(texts + unrelated)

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
            twin = seen.setdefault(ids.tobytes(), class_.name)
            if twin != class_.name:
                raise SettingsError(
                    f"The classes {twin!r} and {class_.name!r} read the same to the model. {fix}"
                )
