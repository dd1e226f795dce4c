"""Runs a detector over a labelled split."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from coach_pipeline.contract.labels import Sample, Split
from coach_runtime.errors import InputError, ModelError
from coach_runtime.images.detections import Detections, Id
from coach_runtime.models.detector import DetectorModel

Results = list[dict[str, Any]]  # COCO's.


def predict_split(model: DetectorModel, split: Split, every_class: bool = False) -> Results:
    """With no threshold, since AP measures the whole ranking, and in the split's own ids.

    The model is asked for those of the classes that it was trained on, or for all by name.
    """
    trained = [class_.name for class_ in model.description.classes]
    names = [name for name in trained if name in split.classes]
    if every_class:
        names += [name for name in split.classes if name not in trained]
    elif not model.takes_text:  # As a prompt does, a name matches in any letter case.
        known = {name.casefold() for name in trained}
        names += [n for n in split.classes if n not in trained and n.casefold() in known]
    if not names:
        raise ModelError("The model knows none of this dataset's classes. Check their names.")
    ids, results = dict[str, Id](), Results()
    for name in names:  # A name can be the model's prompt for a class that it calls otherwise.
        (class_,) = model.encode_prompts((name,), 0.0, 1).classes
        ids.setdefault(class_.name, split.category_ids[split.classes.index(name)])
    in_images = detect_samples(model, names, split.detection_limit, split.samples)
    for sample, found in zip(split.samples, in_images, strict=True):
        own_ids = tuple(ids[name] for name in found.labels)
        results += replace(found, category_ids=own_ids).to_coco(sample.id)
    return results


def detect_samples(
    model: DetectorModel, prompts: Sequence[str], limit: int, samples: Sequence[Sample]
) -> Iterator[Detections]:
    batch = model.encode_prompts(tuple(prompts), 0.0, limit)
    for found in model.detect((model.reader.opener(sample), batch) for sample in samples):
        if isinstance(found, InputError):
            raise found
        yield found
