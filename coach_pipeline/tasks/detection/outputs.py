"""Predictions for a list of image files, as COCO, CSV or JSON Lines."""

import json
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, TextIO

from coach_pipeline.contract.errors import InputError, ModelError
from coach_pipeline.contract.events import Event, Progress
from coach_pipeline.reporting.spreadsheet import write_csv
from coach_pipeline.runtime.detector import DetectorModel
from coach_pipeline.runtime.request import ImagePrompt
from coach_pipeline.tasks.detection.json_stream import write_json_list
from coach_pipeline.vision.detections import Detections
from coach_pipeline.vision.images import IMAGE_SUFFIXES
from coach_pipeline.vision.labels import Id
from coach_pipeline.vision.masks import mask_area

Found = Iterable[tuple[str, Detections]]  # Each image's name, and what is in it.
MODEL_LABELLED = "Model-labelled by coach."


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


class Predictions:
    """Made as they are consumed. The requests are paths that share their prompts."""

    def __init__(
        self,
        model: Any,
        requests: Sequence[ImagePrompt],
        report: Callable[[Event], None],
        root: Path | None = None,
    ) -> None:
        self._task, self.categories, self._results = _predict(model, requests)
        self._paths = [Path(os.path.abspath(str(r.image))) for r in requests]  # noqa: PTH100
        parents = (path.parent for path in self._paths)
        self.root = Path(os.path.abspath(root or os.path.commonpath(list(parents))))  # noqa: PTH100
        self._report = report
        self.images = self.detections = 0
        self.errors: list[str] = []  # An unreadable image is left out.

    def __iter__(self) -> Iterator[tuple[str, Detections]]:
        for done, (path, found) in enumerate(zip(self._paths, self._results, strict=True), start=1):
            self._report(Progress(task=self._task, done=done, total=len(self._paths)))
            if isinstance(found, InputError):
                self.errors.append(str(found))
                continue
            self.images, self.detections = self.images + 1, self.detections + len(found)
            self.categories.update(zip(found.category_ids, found.labels.tolist(), strict=True))
            yield path.relative_to(self.root).as_posix(), found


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


def write_coco(file: TextIO, predictions: Found, source: Predictions) -> None:
    """An image's id is its place among the inputs, so an unreadable one leaves a gap."""
    images: list[dict[str, Any]] = []

    def annotations() -> Iterator[dict[str, Any]]:
        for name, found in predictions:
            id_ = source.images + len(source.errors)
            width, height = found.image_size_wh
            images.append({"id": id_, "file_name": name, "width": width, "height": height})
            yield from ({**a, "area": _area(a), "iscrowd": 0} for a in found.to_coco(id_))

    file.write('{"annotations": ')
    write_json_list(file, ({"id": n, **a} for n, a in enumerate(annotations(), start=1)))
    rest = {
        "images": images,
        "categories": [{"id": id_, "name": name} for id_, name in source.categories.items()],
        "info": {"description": MODEL_LABELLED},
    }
    file.write(f",\n{json.dumps(rest)[1:]}\n")


def _area(result: dict[str, Any]) -> float:
    if "segmentation" in result:
        return mask_area(result["segmentation"])
    return float(round(result["bbox"][2] * result["bbox"][3], 2))


def write_lines(file: TextIO, predictions: Found) -> None:
    for name, found in predictions:
        objects = [
            {"label": label, **{key: value for key, value in result.items() if key != "image_id"}}
            for label, result in zip(found.labels.tolist(), found.to_coco(), strict=True)
        ]
        width, height = found.image_size_wh
        line = {"file_name": name, "width": width, "height": height, "detections": objects}
        print(json.dumps(line), file=file, flush=True)


def write_table(file: TextIO, predictions: Found) -> None:
    """An image in which nothing is found has one row, with only its name."""

    def rows() -> Iterator[Sequence[object]]:
        for name, found in predictions:
            for label, result in zip(found.labels.tolist(), found.to_coco(), strict=True):
                yield [name, label, result["category_id"], result["score"], *result["bbox"]]
            if not len(found):
                yield [name, *[None] * 7]

    columns = ["file_name", "label", "category_id", "score", "left", "top", "width", "height"]
    write_csv(file, columns, rows())
