"""Scores the network after an epoch, as the runtime would run it."""

import math
from collections.abc import Iterator
from typing import Any

import torch

from coach_pipeline.contract.average_precision import average_precision
from coach_pipeline.contract.labels import Sample, Split
from coach_runtime.errors import TrainingError
from coach_runtime.images.tiling import Tile, join_tiles
from coach_runtime.models import dense_graph
from coach_runtime.models.detector_graph import DetectorDescription, Outputs
from coach_trainer.job.session import Session
from coach_trainer.recipes.compact.network import Network
from coach_trainer.recipes.compact.plan import Plan

_MAX_PIXELS = 8_000_000  # Of the model's input.
_MIN_IMAGES = 4
_MIN_SCORE = 0.05  # Weaker detections take most of the time, and hardly move a score.


def validated_part(valid: Split, plan: Plan) -> Split:
    """Of a large split, an even spread, since validation takes time from training."""
    pixels = sum(math.prod(plan.working_size(sample)) for sample in valid.samples)
    count = max(len(valid.samples) * _MAX_PIXELS // pixels, _MIN_IMAGES)
    faulty = [sample for sample in valid.samples if sample.annotations]
    good = [sample for sample in valid.samples if not sample.annotations]
    chosen = _spread(faulty, max(count - len(good), 2 * count // 3))
    return valid.model_copy(update={"samples": chosen + _spread(good, count - len(chosen))})


def _spread(samples: list[Sample], count: int) -> list[Sample]:
    count = min(count, len(samples))
    return [samples[n * len(samples) // count] for n in range(count)]


def score_each_way(
    model: Network, description: DetectorDescription, split: Split, session: Session
) -> dict[bool, dict[str, float]]:
    """The metrics for each value of `boxes_from_masks`."""
    classes, limit = description.classes, split.detection_limit
    results = {way: list[dict[str, Any]]() for way in {False, description.masks}}
    for sample in split.samples:
        tiles, outputs = zip(*_outputs(model, description, sample, session), strict=True)
        for way, its_results in results.items():
            found = [
                dense_graph.decode(one, classes, [_MIN_SCORE] * len(classes), limit, size, way)
                for one, size in zip(outputs, map(_size, tiles), strict=True)
            ]
            joined = join_tiles(found, tiles, (sample.width, sample.height), limit)
            its_results += joined.to_coco(sample.id)
    return {way: _metrics(split, one, description.masks) for way, one in results.items()}


def _size(tile: Tile) -> tuple[int, int]:
    return tile[2] - tile[0], tile[3] - tile[1]


def _outputs(
    model: Network, description: DetectorDescription, sample: Sample, session: Session
) -> Iterator[tuple[Tile, Outputs]]:
    for tile, pixels in description.inputs(sample.open(session.host_root)):
        session.lifeline.check()
        *values, _ = model.detect(torch.from_numpy(pixels)[None].to(session.device))
        if not all(value.isfinite().all() for value in values):
            raise TrainingError(
                f"The model's output for {sample.file_name} became NaN or infinite. "
                "Lower learning_rate."
            )
        yield (
            tile,
            dict(zip(dense_graph.OUTPUTS, (v[0].cpu().numpy() for v in values), strict=False)),
        )


def _metrics(split: Split, results: list[dict[str, Any]], has_masks: bool) -> dict[str, float]:
    boxes, _ = average_precision(split, results)
    metrics = {"ap": boxes.ap, "ap50": boxes.ap50}
    if has_masks and split.has_masks:
        masks, _ = average_precision(split, results, "segm")
        metrics |= {"mask_ap": masks.ap, "mask_ap50": masks.ap50}
    return {name: value or 0.0 for name, value in metrics.items()}
