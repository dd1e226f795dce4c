"""Predictions for a list of image files, as COCO, CSV or JSON Lines."""

import json
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, TextIO

from coach_pipeline.outputs import MODEL_LABELLED
from coach_pipeline.reporting.spreadsheet import write_csv
from coach_pipeline.tasks.base import PredictRequest
from coach_pipeline.tasks.inputs import Input, Inputs
from coach_runtime.errors import InputError
from coach_runtime.images.detections import Detections, Id
from coach_runtime.images.masks import mask_area
from coach_runtime.models.prompts import ImagePrompt

Detect = Callable[[Iterable[ImagePrompt]], Iterator[Detections | InputError]]


class FileDetections:
    """Each image's name and what is in it, found as they are consumed."""

    def __init__(self, detect: Detect, request: PredictRequest, root: Path | None = None) -> None:
        self._detect, self._request = detect, request
        self._inputs = Inputs(request, root)
        self.categories: dict[Id, str] = {}
        self.images = self.detections = self.truncated = 0
        self.errors: list[str] = []  # An unreadable image is left out.

    def __iter__(self) -> Iterator[tuple[str, Detections]]:
        return ((one.name, found) for one, found in self.with_inputs())

    def with_inputs(self) -> Iterator[tuple[Input, Detections]]:
        for one, found in self._inputs.with_results(self._detect_all):
            if isinstance(one.source, InputError):
                found = one.source
            if isinstance(found, InputError):
                self.errors.append(str(found))
                continue
            self.images, self.detections = self.images + 1, self.detections + len(found)
            self.truncated += found.truncated
            self.categories.update(zip(found.category_ids, found.labels.tolist(), strict=True))
            self._inputs.draw(one, found.draw, found.bit_depth)
            yield one, found

    def _detect_all(self, inputs: Iterable[Input]) -> Iterator[Detections | InputError]:
        request = self._request
        return self._detect(
            ImagePrompt(
                b"" if isinstance(one.source, InputError) else one.source,
                request.prompts or None,
                min_confidence=request.min_confidence,
                max_detections=request.max_detections,
            )
            for one in inputs
        )

    def write(self, file: TextIO) -> dict[str, Any]:
        """Returns the counts."""
        {"coco": _write_coco, "csv": _write_table, "jsonl": _write_lines}[self._request.format](
            file, self
        )
        return {
            name: getattr(self, name) for name in ("images", "detections", "truncated", "errors")
        }


def _write_coco(file: TextIO, predictions: FileDetections) -> None:
    """An image's id is its place among the inputs, so an unreadable one leaves a gap.

    Annotations are written as they come, so that memory does not grow with them.
    """
    images, count = [], 0
    file.write('{"annotations": [')
    for name, found in predictions:
        id_, (width, height) = predictions.images + len(predictions.errors), found.image_size_wh
        images.append({"id": id_, "file_name": name, "width": width, "height": height})
        for result in found.to_coco(id_):
            annotation = {"id": (count := count + 1), **result, "area": _area(result), "iscrowd": 0}
            file.write(f"{',' * (count > 1)}\n{json.dumps(annotation)}")
    rest = {
        "images": images,
        "categories": [{"id": id_, "name": name} for id_, name in predictions.categories.items()],
        "info": {"description": MODEL_LABELLED},
    }
    file.write(f"\n],\n{json.dumps(rest)[1:]}\n")


def _area(result: dict[str, Any]) -> float:
    if "segmentation" in result:
        return mask_area(result["segmentation"])
    return float(round(result["bbox"][2] * result["bbox"][3], 2))


def _write_lines(file: TextIO, predictions: FileDetections) -> None:
    for name, found in predictions:
        objects = [
            {"label": label, **{key: value for key, value in result.items() if key != "image_id"}}
            | ({"area": _area(result)} if "segmentation" in result else {})
            for label, result in zip(found.labels.tolist(), found.to_coco(), strict=True)
        ]
        width, height = found.image_size_wh
        line = {"file_name": name, "width": width, "height": height, "detections": objects}
        print(json.dumps(line), file=file, flush=True)


def _write_table(file: TextIO, predictions: FileDetections) -> None:
    """An image in which nothing is found has one row, with only its name."""

    def rows() -> Iterator[Sequence[object]]:
        for name, found in predictions:
            for label, result in zip(found.labels.tolist(), found.to_coco(), strict=True):
                yield [name, label, result["category_id"], result["score"], *result["bbox"]]
            if not len(found):
                yield [name, *[None] * 7]

    columns = ["file_name", "label", "category_id", "score", "left", "top", "width", "height"]
    write_csv(file, columns, rows())
