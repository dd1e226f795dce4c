"""Trains, validates and exports `compact`."""

import math
import zlib
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from coach_pipeline.contract import reference
from coach_pipeline.contract.events import Notice
from coach_pipeline.contract.labels import LabelledImages, Sample
from coach_pipeline.contract.recipes.compact import CompactParams
from coach_runtime import files
from coach_runtime.images.detections import EMBEDDING
from coach_runtime.models import dense_graph
from coach_runtime.models.detector_graph import DEFAULT_THRESHOLD, DetectorDescription, ModelClass
from coach_trainer.cache import open_store
from coach_trainer.export import calibrated
from coach_trainer.export.image_graph import export_image_graph, precisions_of
from coach_trainer.export.precisions import REWRITES
from coach_trainer.job.session import RecipeTrainer, Session
from coach_trainer.loop.weights import read_saved
from coach_trainer.pretrained.mobilenet import MobileNet, load_mobilenet
from coach_trainer.recipes.compact.crops import Crop, Cropper
from coach_trainer.recipes.compact.losses import losses
from coach_trainer.recipes.compact.network import Network
from coach_trainer.recipes.compact.plan import make_plan
from coach_trainer.recipes.compact.sampling import Sampler
from coach_trainer.recipes.compact.schedule import make_schedule
from coach_trainer.recipes.compact.validation import score_each_way, validated_part

_BACKBONE_RATE = 0.2
_LOADING_THREADS = 4
_CALIBRATION_PIXELS = 3_000_000
_BOX_ROWS = ("locate.out.weight", "locate.out.bias")
_CLASS_ROWS = ("classify.out.weight", "classify.out.bias")


def recipe(session: Session) -> "CompactTrainer":
    return CompactTrainer(load_mobilenet(session), session)


class CompactTrainer(RecipeTrainer):
    model: Network
    params: CompactParams
    unit = "views"

    def __init__(self, backbone: MobileNet, session: Session) -> None:
        self.params, self._session = CompactParams.of_job(session.job.params), session
        dataset = LabelledImages.read(session.run / files.DATASET)
        train, self._valid = dataset.splits["train"], dataset.splits["valid"]
        self._plan = plan = make_plan(train, self.params, session.job.size_is_longer_side)
        self._schedule = make_schedule(len(train.samples), self.params)
        self.max_seconds = self._schedule.training_seconds
        self.example_names = [f"view {n + 1}" for n in range(self._schedule.epoch_size)]

        self.model = Network(backbone, len(dataset.classes), plan.has_masks)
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
        self._validated = validated_part(self._valid, plan)
        self._sampler = Sampler(train.samples)
        self._cropper = Cropper(plan, self.params, open_store(session), session.host_root)
        self._loader = ThreadPoolExecutor(_LOADING_THREADS)
        self._expected: list[dict[tuple[int, int], Future[Crop]]] = []  # Of the last two steps.

    def start_from(self, weights: Path) -> None:
        """Classes are matched by name. A new class, or new masks, start untrained."""
        saved, own = read_saved(weights)["weights"], self.model.state_dict()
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
            return losses(found, crops)

    def validate(self) -> dict[str, float]:
        """It also chooses whether masks give the boxes, which suits thin objects."""
        scores = score_each_way(self.model, self._description, self._validated, self._session)
        best = max(scores, key=lambda way: scores[way]["ap"] + scores[way].get("mask_ap", 0))
        self.model.boxes_from_masks.fill_(best)
        return scores[best]

    @torch.no_grad()
    def export(self) -> dict[str, Any]:
        first = (next(self._inputs(s))[1] for s in self._valid.samples[: reference.IMAGES])
        outputs = *dense_graph.OUTPUTS[: 4 if self._plan.has_masks else 2], EMBEDDING
        model, device = self.model, self._session.device
        model.fold_norms()
        # Not int8 by default: it was no faster than fp32, whose layout suits small filters.
        rewrites = {name: REWRITES[name] for name in precisions_of(self._session, on_cpu=())}
        if "int8" in rewrites:
            examples = (torch.from_numpy(one).to(device) for one in self._calibration_images())
            ranges = calibrated.measure_ranges(model, examples)
            rewrites["int8"] = partial(calibrated.to_int8, ranges=ranges)
        export_image_graph(self._session, model, model.detect, list(first), outputs, rewrites)
        return self._description.as_fields() | {"boxes_from_masks": bool(model.boxes_from_masks)}

    def _crop(self, position: int, epoch: int) -> Crop:
        rng = np.random.default_rng([self.params.seed, epoch, position])
        sample = self._sampler.sample((position + rng.random()) / self._schedule.epoch_size)
        return self._cropper.crop(sample, self._sampler.focus(sample, rng), rng)

    def _calibration_images(self) -> Iterator[NDArray[np.uint8]]:
        """Inputs with objects in them, where activations are at their largest."""
        rng, area = np.random.default_rng(0), math.prod(self._plan.preprocessing.size_wh)
        count = max(_CALIBRATION_PIXELS // area, 8)
        for position in (np.arange(count) + 0.5) / count:
            sample = self._sampler.sample(position)
            focus = self._sampler.focus(sample, rng)
            x, y = focus.box_xywh[:2] if focus else (0, 0)
            inputs = (
                one
                for (*_, right, bottom), one in self._inputs(sample)
                if x <= right and y <= bottom
            )
            yield from islice(inputs, 1)

    def _inputs(
        self, sample: Sample
    ) -> Iterator[tuple[tuple[int, int, int, int], NDArray[np.uint8]]]:
        return self._description.inputs(sample.open(self._session.host_root))
