"""Trains, validates and exports `compact`."""

import math
import zlib
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from coach_pipeline.contract import reference
from coach_pipeline.contract.average_precision import epoch_metrics
from coach_pipeline.contract.cross_validation import MIN_SCORES
from coach_pipeline.contract.events import Notice
from coach_pipeline.contract.labels import LabelledImages, Sample, Split
from coach_pipeline.contract.recipes.compact import CompactParams, FirstCompactParams
from coach_runtime import files
from coach_runtime.errors import TrainingError
from coach_runtime.images.detections import EMBEDDING, Detections
from coach_runtime.images.tiling import Tile, join_tiles
from coach_runtime.models import dense_graph
from coach_runtime.models.detector_graph import (
    DEFAULT_THRESHOLD,
    DetectorDescription,
    ModelClass,
    Outputs,
)
from coach_runtime.models.devices import usable_cores
from coach_runtime.sampling import spread
from coach_trainer.cache import open_store
from coach_trainer.export.image_graph import export_image_graph, rewrites_for
from coach_trainer.export.static_int8 import convolutions_to_int8, measure_ranges
from coach_trainer.job import RecipeTrainer, Session
from coach_trainer.loop.weights import read_saved
from coach_trainer.recipes.compact import augment
from coach_trainer.recipes.compact.backbone import MobileNet, load_mobilenet
from coach_trainer.recipes.compact.crops import Crop, Cropper
from coach_trainer.recipes.compact.losses import losses
from coach_trainer.recipes.compact.network import Network
from coach_trainer.recipes.compact.plan import Plan, make_plan, make_schedule
from coach_trainer.recipes.compact.sampler import Sampler
from coach_trainer.recipes.compact.unknown import UnknownHead, fit_unknown

_BACKBONE_RATE = 0.5
_MAX_LOADING_THREADS = 8
_ROTATED_SHARE = 0.7
_CALIBRATION_PIXELS = 3_000_000
_BOX_ROWS = ("locate.out.weight", "locate.out.bias")
_CLASS_ROWS = ("classify.out.weight", "classify.out.bias")
_MAX_VALIDATED_PIXELS = 8_000_000  # Of the model's input.
_MIN_VALIDATED_IMAGES = 4
_UNKNOWN_PIXELS = 40_000_000  # Of a split, that the head for unknown defects is fitted on.
_MIN_SCORE = 0.05  # Weaker detections take most of the time, and hardly move a score.


def recipe(session: Session) -> "CompactTrainer":
    return CompactTrainer(load_mobilenet(session), session)


class CompactTrainer(RecipeTrainer):
    model: Network
    params: CompactParams
    unit = "views"
    is_convolutional = True

    def __init__(self, backbone: MobileNet, session: Session) -> None:
        self._session = session
        self.params = CompactParams.of_job(session.job.params)
        dataset = LabelledImages.read(session.run / files.DATASET)
        self._train = train = dataset.splits["train"]
        self._valid = dataset.splits["valid"]
        self._plan = plan = make_plan(train, self.params, session.job.size_is_longer_side)
        self._schedule = make_schedule(len(train.samples), plan.has_masks, self.params)
        self.max_seconds = self._schedule.training_seconds
        self.example_names = [f"view {n + 1}" for n in range(self._schedule.epoch_size)]

        self.model = Network(backbone, self.params.network, len(dataset.classes), plan.has_masks)
        keys = torch.tensor([zlib.crc32(name.encode()) for name in dataset.classes])
        self.model.register_buffer("class_keys", keys)
        self.model.to(session.device, memory_format=torch.channels_last)  # type: ignore[call-overload]
        names = zip(self._valid.category_ids, dataset.classes, strict=True)
        self._description = DetectorDescription(
            classes=[ModelClass(id_, name, name) for id_, name in names],
            preprocessing=plan.preprocessing,
            thresholds=dict.fromkeys(dataset.classes, DEFAULT_THRESHOLD),
            masks=plan.has_masks,
            batch_size=1,
            tiling=plan.tiling,
        )
        self._validated = _validated_part(self._valid, plan)
        self._detection_limit = self._validated.detection_limit
        is_first = isinstance(self.params, FirstCompactParams)
        self._mask_logit = dense_graph.FIRST_MASK_LOGIT if is_first else dense_graph.MASK_LOGIT
        self._sampler = Sampler(train.samples)
        self._cropper = Cropper(plan, open_store(session), session.host_root)
        spare_cores = usable_cores() // session.job.processes - 1
        self._loader = ThreadPoolExecutor(np.clip(spare_cores, 1, _MAX_LOADING_THREADS))
        self._expected: list[dict[tuple[int, int], Future[Crop]]] = []  # Of the last two steps.

    def start_from(self, weights: Path) -> None:
        """Match classes by name. A new class, or new masks, start untrained."""
        saved = read_saved(weights)["weights"]
        own = self.model.state_dict()
        ours, theirs = (own["class_keys"].cpu()[:, None] == saved.pop("class_keys")).nonzero().T
        for name in _CLASS_ROWS:
            saved[name] = own[name].cpu().index_copy(0, ours, saved[name][theirs])
        for name in _BOX_ROWS:  # The mask coefficients follow them.
            rows = min(len(own[name]), len(saved[name]))
            saved[name] = torch.cat([saved[name][:rows], own[name][rows:].cpu()])
        self.model.load_state_dict(saved, strict=False)

    def rate_factor(self, name: str) -> float:
        return _BACKBONE_RATE if name.startswith("backbone.") else 1

    def prepare(self) -> None:
        self._session.emit(Notice(message=f"The model sees {self._plan}, for {self._schedule}."))

    def expect(self, examples: Sequence[int], epoch: int) -> None:
        if self._session.device.type == "cuda":  # A CPU has no idle cores to load with.
            coming = {(n, epoch): self._loader.submit(self._crop, n, epoch) for n in examples}
            self._expected = [*self._expected[-1:], coming]

    def losses(self, examples: Sequence[int], epoch: int) -> dict[str, Tensor]:
        loaded = self._expected[0] if self._expected else {}
        crops = [
            loaded[n, epoch].result() if (n, epoch) in loaded else self._crop(n, epoch)
            for n in examples
        ]
        crops = [crop.to(self._session.device) for crop in crops]
        found = self.model(torch.stack([crop.pixels for crop in crops]))
        with torch.autocast(self._session.device.type, enabled=False):
            return losses(found, crops, self._mask_logit)

    def validate(self) -> dict[str, float]:
        """Score it as the runtime would, and choose whether masks give the boxes."""
        split = self._validated
        results: dict[bool, list[dict[str, Any]]] = {w: [] for w in {False, self._plan.has_masks}}
        for sample in split.samples:
            outputs = {tile: self._run(sample, pixels) for tile, pixels in self._inputs(sample)}
            for from_masks, found in results.items():
                found += self._decode(sample, outputs, from_masks).to_coco(sample.id)
        with_masks = self._plan.has_masks and split.has_masks
        scores = {way: epoch_metrics(split, found, with_masks) for way, found in results.items()}
        best = max(scores, key=lambda way: scores[way]["ap"] + scores[way].get("mask_ap", 0))
        self.model.boxes_from_masks.fill_(best)
        return scores[best]

    @torch.no_grad()
    def export(self) -> dict[str, Any]:
        first = (next(self._inputs(s))[1] for s in self._valid.samples[: reference.IMAGES])
        model = self.model
        device = self._session.device
        model.fold_norms()
        fields = self._description.as_fields() | {"boxes_from_masks": bool(model.boxes_from_masks)}
        fields["mask_logit"] = self._mask_logit
        outputs = [*dense_graph.OUTPUTS[: 4 if self._plan.has_masks else 2]]
        if scores := self._learn_unknown():
            fields[dense_graph.UNKNOWN_SCORES] = [round(score, 5) for score in scores]
            outputs.append(dense_graph.UNKNOWN_HEATMAP)
        outputs.append(EMBEDDING)
        # Not int8 by default: it saves a fifth of the time at best, and can move a score far.
        rewrites = rewrites_for(self._session, on_cpu=())
        if "int8" in rewrites:
            examples = [torch.from_numpy(one).to(device) for one in self._calibration_images()]
            ranges = measure_ranges(model, examples)
            # The frozen layers gain no speed, and the bank for unknown defects reads them.
            exact = len(measure_ranges(model.frozen_features, examples[:1]))
            rewrites["int8"] = partial(convolutions_to_int8, ranges=ranges, exact=exact)
        export_image_graph(self._session, model, model.detect, list(first), outputs, rewrites)
        return fields

    def _learn_unknown(self) -> list[float]:
        """Give the model its head for unknown defects, if it can. Return the held-out scores."""
        is_asked = self.params.unknown_defects
        if is_asked is False:
            return []
        usable = sum(is_asked or not sample.annotations for sample in self._train.samples)
        scores: list[float] = []
        head = UnknownHead(self.model.backbone.widths[2]).to(self._session.device)
        if usable >= MIN_SCORES:
            train, valid = (_surveyed_part(one, self._plan) for one in (self._train, self._valid))
            scores = fit_unknown(head, train, valid, self._frozen_features, self._session)
        if len(scores) < MIN_SCORES:
            message = f"It finds only the labelled kinds of defect. Others take {MIN_SCORES} good "
            self._session.emit(Notice(message=f"{message}images in train."))
            return []
        self.model.unknown = head
        return scores

    def _frozen_features(self, sample: Sample) -> Iterator[tuple[Tile, Tensor]]:
        for tile, pixels in self._inputs(sample):
            images = torch.from_numpy(pixels)[None].to(self._session.device)
            yield tile, self.model.frozen_features(images)

    def _crop(self, position: int, epoch: int) -> Crop:
        rng = np.random.default_rng([self.params.seed, epoch, position])
        sample = self._sampler.sample((position + rng.random()) / self._schedule.epoch_size)
        params = self.params
        may_flip = params.horizontal_flips, params.vertical_flips
        is_transposed = params.diagonal_flips and rng.random() < 0.5
        width, height = self._plan.crop_wh
        size_wh = (height, width) if is_transposed else (width, height)
        crop = self._cropper.crop(sample, self._sampler.focus(sample, rng), size_wh, rng)
        if is_transposed:
            crop = augment.transposed(crop)
        for axis in (0, 1):
            if may_flip[axis] and rng.random() < 0.5:
                crop = augment.flipped(crop, axis)
        # Lines alone, since a solid part that lies askew may be the defect.
        if params.diagonal_flips and self._plan.has_lines and rng.random() < _ROTATED_SHARE:
            crop = augment.rotated(crop, rng)
        return augment.relit(crop, rng)

    def _calibration_images(self) -> Iterator[NDArray[np.uint8]]:
        """Yield inputs with objects in them, where activations are at their largest."""
        rng = np.random.default_rng(0)
        area = math.prod(self._plan.preprocessing.size_wh)
        count = max(_CALIBRATION_PIXELS // area, 8)
        for position in (np.arange(count) + 0.5) / count:
            sample = self._sampler.sample(position)
            focus = self._sampler.focus(sample, rng)
            x, y = focus.box_xywh[:2] if focus else (0, 0)
            for (*_, right, bottom), pixels in self._inputs(sample):
                if x <= right and y <= bottom:
                    yield pixels
                    break

    def _inputs(self, sample: Sample) -> Iterator[tuple[Tile, NDArray[np.uint8]]]:
        return self._description.inputs(sample.open(self._session.host_root))

    def _run(self, sample: Sample, pixels: NDArray[np.uint8]) -> Outputs:
        self._session.lifeline.check()
        *values, _ = self.model.detect(torch.from_numpy(pixels)[None].to(self._session.device))
        if not all(value.isfinite().all() for value in values):
            raise TrainingError(
                f"The model's output for {sample.file_name} became NaN or infinite. "
                "Lower learning_rate."
            )
        return dict(zip(dense_graph.OUTPUTS, (v[0].cpu().numpy() for v in values), strict=False))

    def _decode(self, sample: Sample, outputs: dict[Tile, Outputs], from_masks: bool) -> Detections:
        classes = self._description.classes
        thresholds = [_MIN_SCORE] * len(classes)
        limit = self._detection_limit
        of_masks = from_masks, self._mask_logit
        found = []
        for (left, top, right, bottom), one in outputs.items():
            size = right - left, bottom - top
            found.append(dense_graph.decode(one, classes, thresholds, limit, size, *of_masks))
        return join_tiles(found, list(outputs), (sample.width, sample.height), limit)


def _validated_part(valid: Split, plan: Plan) -> Split:
    """Return an even spread of a large split, since validation takes time from training."""
    count = _count_within(valid, plan, _MAX_VALIDATED_PIXELS, _MIN_VALIDATED_IMAGES)
    faulty, good = _faulty_and_good(valid)
    return valid.model_copy(update={"samples": _mix(faulty, 2 * count // 3, good, count)})


def _surveyed_part(split: Split, plan: Plan) -> list[Sample]:
    """Return an even spread of a split to fit the head for unknown defects to, half of it good."""
    count = _count_within(split, plan, _UNKNOWN_PIXELS, MIN_SCORES)
    faulty, good = _faulty_and_good(split)
    return _mix(good, count // 2, faulty, count)


def _faulty_and_good(split: Split) -> tuple[list[Sample], list[Sample]]:
    faulty = [sample for sample in split.samples if sample.annotations]
    return faulty, [sample for sample in split.samples if not sample.annotations]


def _mix(first: list[Sample], wanted: int, second: list[Sample], count: int) -> list[Sample]:
    """Return `count` samples, `wanted` of them from the first list. Either makes up the other's."""
    chosen = spread(first, max(count - len(second), wanted))
    return chosen + spread(second, count - len(chosen))


def _count_within(split: Split, plan: Plan, pixels: int, least: int) -> int:
    """Return how many of the split's images give the model about so many pixels."""
    total = sum(math.prod(plan.working_size(sample)) for sample in split.samples)
    return max(len(split.samples) * pixels // total, least)
