"""Predictions for a list of image files, as a whole COCO file."""

import json
import os
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TextIO

from coach_pipeline.contract.detections import Detections
from coach_pipeline.contract.errors import InputError, ModelError
from coach_pipeline.contract.events import Event, Progress
from coach_pipeline.contract.images import IMAGE_SUFFIXES
from coach_pipeline.contract.labels import Id
from coach_pipeline.contract.masks import mask_area
from coach_pipeline.inference.detector import DetectorModel
from coach_pipeline.inference.json_stream import write_json_list
from coach_pipeline.inference.request import ImagePrompt


@dataclass(frozen=True)
class Written:
    images: int
    detections: int
    errors: list[str]


def find_images(paths: Sequence[Path]) -> list[Path]:
    """Files as given, and the images anywhere in folders."""
    found = []
    for path in paths:
        if not path.is_dir():
            found.append(path)
        elif inside := [
            file
            for file in sorted(path.rglob("*"))
            if file.suffix.lower() in IMAGE_SUFFIXES and not file.name.startswith(".")
        ]:
            found += inside
        else:
            raise InputError(f"There are no images in {path}. Give image files or their folder.")
    return list(dict.fromkeys(found))


def write_coco_file(
    file: TextIO, model: Any, requests: Sequence[ImagePrompt], report: Callable[[Event], None]
) -> Written:
    """The requests are paths that share their prompts. An unreadable image is left out."""
    task, names, results = _predict(model, requests)
    paths = [Path(str(request.image)).absolute() for request in requests]
    root = os.path.commonpath([path.parent for path in paths])
    images: list[dict[str, Any]] = []
    errors: list[str] = []

    def annotations() -> Iterator[dict[str, Any]]:
        for id_, (path, found) in enumerate(zip(paths, results, strict=True), start=1):
            report(Progress(task=task, done=id_, total=len(paths)))
            if isinstance(found, InputError):
                errors.append(str(found))
                continue
            width, height = found.image_size_wh
            name = path.relative_to(root).as_posix()
            images.append({"id": id_, "file_name": name, "width": width, "height": height})
            names.update(zip(found.category_ids, found.labels.tolist(), strict=True))
            yield from ({**a, "area": _area(a), "iscrowd": 0} for a in found.to_coco(id_))

    file.write('{"annotations": ')
    count = write_json_list(file, ({"id": n, **a} for n, a in enumerate(annotations(), start=1)))
    rest = {
        "images": images,
        "categories": [{"id": id_, "name": name} for id_, name in names.items()],
        "info": {"description": "Model-labelled by coach."},
    }
    file.write(f",\n{json.dumps(rest)[1:]}\n")
    return Written(len(images), count, errors)


def _predict(
    model: Any, requests: Sequence[ImagePrompt]
) -> tuple[str, dict[Id, str], Iterator[Detections | InputError]]:
    """A title for the work, the categories that are known beforehand, and the results."""
    if isinstance(model, DetectorModel):
        engine = model._engine
        names = {class_.id: class_.name for class_ in engine.pose(requests[0])[1].classes}
        return f"Predicting with {model.provider}", names, engine.detect(map(engine.pose, requests))

    def infer(request: ImagePrompt) -> Detections | InputError:
        try:
            found = model.infer(request)
        except InputError as error:
            return error
        if not isinstance(found, Detections):
            raise ModelError("This model's results are not detections. Call it from Python.")
        return found

    return "Predicting", {}, map(infer, requests)


def _area(result: dict[str, Any]) -> float:
    if "segmentation" in result:
        return mask_area(result["segmentation"])
    return float(round(result["bbox"][2] * result["bbox"][3], 2))
