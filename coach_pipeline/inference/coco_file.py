"""Predictions for a list of image files, as a whole COCO file."""

import json
import os
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TextIO

from coach_pipeline.contract.errors import InputError
from coach_pipeline.contract.events import Event, Progress
from coach_pipeline.contract.images import IMAGE_SUFFIXES
from coach_pipeline.contract.masks import mask_area
from coach_pipeline.inference.engine import Engine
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
    file: TextIO, engine: Engine, requests: Sequence[ImagePrompt], report: Callable[[Event], None]
) -> Written:
    """The requests are paths that share their prompts. An unreadable image is left out."""
    _, question = engine.pose(requests[0])
    task = f"Predicting with {engine.session.provider}"
    paths = [os.path.abspath(str(request.image)) for request in requests]  # noqa: PTH100
    root = os.path.commonpath([Path(path).parent for path in paths])
    images: list[dict[str, Any]] = []
    errors: list[str] = []

    def annotations() -> Iterator[dict[str, Any]]:
        results = engine.detect(map(engine.pose, requests))
        for id_, (path, found) in enumerate(zip(paths, results, strict=True), start=1):
            report(Progress(task=task, done=id_, total=len(paths)))
            if isinstance(found, InputError):
                errors.append(str(found))
                continue
            width, height = found.image_size_wh
            name = Path(path).relative_to(root).as_posix()
            images.append({"id": id_, "file_name": name, "width": width, "height": height})
            yield from found.to_coco(id_)

    info = {"description": "Model-labelled by coach."}
    categories = [{"id": class_.id, "name": class_.name} for class_ in question.classes]
    file.write(
        f'{{"info": {json.dumps(info)}, "categories": {json.dumps(categories)}, "annotations": '
    )
    count = write_json_list(
        file,
        (
            {"id": id_, **a, "area": _area(a), "iscrowd": 0}
            for id_, a in enumerate(annotations(), start=1)
        ),
    )
    file.write(', "images": ')
    write_json_list(file, images)
    file.write("}\n")
    return Written(len(images), count, errors)


def _area(result: dict[str, Any]) -> float:
    if "segmentation" in result:
        return mask_area(result["segmentation"])
    return float(round(result["bbox"][2] * result["bbox"][3], 2))
