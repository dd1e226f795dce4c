"""Runs a detector over a labelled split."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from coach_pipeline.contract.labels import Sample, Split
from coach_runtime.errors import ModelError
from coach_runtime.images.detections import Detections, Id
from coach_runtime.models.detector import DetectorModel
from coach_runtime.models.image_model import require_read

Results = list[dict[str, Any]]  # COCO's.


def predict_split(model: DetectorModel, split: Split, every_class: bool = False) -> Results:
    """Return COCO results in the split's own ids, with no threshold, as AP ranks them all.

    The model is asked for those of the classes that it was trained on, or for all by name.
    """
    trained = model.classes
    names = [name for name in trained if name in split.classes]
    if every_class:
        names += [name for name in split.classes if name not in trained]
    elif not model.takes_text:  # As a prompt does, a name matches in any letter case.
        known = {name.casefold() for name in trained}
        names += [n for n in split.classes if n not in trained and n.casefold() in known]
    if not names:
        raise ModelError("The model knows none of this dataset's classes. Check their names.")
    ids: dict[str, Id] = {}
    for name in names:  # A name can be the model's prompt for a class that it calls otherwise.
        (class_,) = model.encode_prompts((name,), 0.0, 1).classes
        ids.setdefault(class_.name, split.category_ids[split.classes.index(name)])
    results: Results = []
    in_images = detect_samples(model, names, split.detection_limit, split.samples)
    for sample, found in zip(split.samples, in_images, strict=True):
        own_ids = tuple(ids[name] for name in found.labels)
        results += replace(found, category_ids=own_ids).to_coco(sample.id)
    return results


def detect_samples(
    model: DetectorModel, prompts: Sequence[str], limit: int, samples: Sequence[Sample]
) -> Iterator[Detections]:
    batch = model.encode_prompts(tuple(prompts), 0.0, limit)
    requests = ((model.reader.opener(sample), batch) for sample in samples)
    return map(require_read, model.detect(requests))


def by_image(results: Results) -> defaultdict[Id, Results]:
    grouped = defaultdict(list)
    for result in results:
        grouped[result["image_id"]].append(result)
    return grouped


def detections_by_image(split: Split, results: Results) -> list[Detections]:
    """Return COCO results as the detections of each of the split's images."""
    name_of = dict(zip(split.category_ids, split.classes, strict=True))
    grouped = by_image(results)
    found = []
    for sample in split.samples:
        own = grouped[sample.id]
        boxes = np.array([one["bbox"] for one in own], np.float32).reshape(-1, 4)
        boxes[:, 2:] += boxes[:, :2]
        scores = np.array([one["score"] for one in own], np.float32)
        ids = tuple(one["category_id"] for one in own)
        labels = np.array([name_of[id_] for id_ in ids], np.str_)
        rles = tuple(one["segmentation"] for one in own if "segmentation" in one)
        masks = rles if rles and len(rles) == len(own) else None
        found.append(Detections(boxes, scores, labels, ids, (sample.width, sample.height), masks))
    return found
