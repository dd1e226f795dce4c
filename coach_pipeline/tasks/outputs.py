"""What `coach predict` writes: detections as COCO, CSV or JSON Lines, or a verdict a line."""

import json
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from itertools import count
from pathlib import Path
from typing import Any, TextIO

from coach_pipeline.outputs import MODEL_LABELLED
from coach_pipeline.tasks.base import PredictRequest
from coach_pipeline.tasks.inputs import Input, Inputs
from coach_runtime.errors import InputError
from coach_runtime.images.detections import Detections
from coach_runtime.images.masks import mask_area
from coach_runtime.models.detector import DetectorModel
from coach_runtime.models.image_model import ImageModel
from coach_runtime.models.prompts import ImagePrompt, prompt_texts
from coach_runtime.spreadsheet import write_csv
from coach_runtime.verdicts.results import Verdict

_VERDICT_COLUMNS = "file frame verdict score label reason model_version model_sha256"
_DETECTION_COLUMNS = "file_name label category_id score left top width height"


def write_verdicts(model: ImageModel, request: PredictRequest, out: TextIO) -> dict[str, Any]:
    """Write a line for every input, unreadable ones too. Return the counts and the errors."""
    has_limits = (request.min_confidence, request.max_detections) != (None, None)
    if request.prompts or request.format == "coco" or has_limits:
        raise InputError(
            "A verdict follows the model's own classes and thresholds, so it takes no --prompt, "
            "--min-confidence, --max-detections or coco. Leave them out."
        )
    inputs = Inputs(request)
    counts = Counter[str]()
    errors = []

    def inspect(some: Iterable[Input]) -> Iterator[Verdict]:
        return model.inspect_all(partial(one.open, model.reader) for one in some)

    def lines() -> Iterator[dict[str, Any]]:
        for one, result in inputs.with_results(inspect):
            if result.verdict == "error":
                is_named = str(one.path) in result.reason
                errors.append(result.reason if is_named else f"{one.name}: {result.reason}")
            else:
                counts[result.verdict] += 1
                inputs.draw(one, result.draw, result.bit_depth)
            yield {"file": str(one.path), **one.position, **result.to_dict()}

    if request.format == "csv":
        columns = _VERDICT_COLUMNS.split()
        write_csv(out, columns, ([*map(line.get, columns)] for line in lines()))
    else:
        for line in lines():
            print(json.dumps(line), file=out, flush=True)
    return {"images": counts.total(), "rejected": counts["nok"], "errors": errors}


class FileDetections:
    """Each input with what is in it, found as they are consumed. An unreadable one is left out."""

    def __init__(
        self, model: DetectorModel, request: PredictRequest, root: Path | None = None
    ) -> None:
        self._model = model
        self._request = request
        self._inputs = Inputs(request, root)
        self.counts = {"images": 0, "detections": 0, "truncated": 0}
        self.errors: list[str] = []

    def __iter__(self) -> Iterator[tuple[Input, Detections]]:
        for one, found in self._inputs.with_results(self._detect):
            if isinstance(found, InputError):
                self.errors.append(str(one.source if isinstance(one.source, InputError) else found))
                continue
            self.counts["images"] += 1
            self.counts["detections"] += len(found)
            self.counts["truncated"] += found.truncated
            self._inputs.draw(one, found.draw, found.bit_depth)
            yield one, found

    def write(self, file: TextIO) -> dict[str, Any]:
        """Write them in the request's format. Return the counts and the errors."""
        if self._request.format == "coco":
            self._write_coco(file)
        elif self._request.format == "csv":
            write_csv(file, _DETECTION_COLUMNS.split(), self._rows())
        else:
            self._write_lines(file)
        return {**self.counts, "errors": self.errors}

    def _detect(self, inputs: Iterable[Input]) -> Iterator[Detections | InputError]:
        return self._model.stream(
            ImagePrompt(
                b"" if isinstance(one.source, InputError) else one.source,
                self._request.prompts or None,
                min_confidence=self._request.min_confidence,
                max_detections=self._request.max_detections,
            )
            for one in inputs
        )

    def _write_coco(self, file: TextIO) -> None:
        """Write annotations as they come, so that memory does not grow with them."""
        asked = self._model.encode_prompts(prompt_texts(self._request.prompts or None), None, 1)
        images = []
        ids = count(1)
        separator = ""
        file.write('{"annotations": [')
        for one, found in self:
            # An image's id is its place among the inputs, so an unreadable one leaves a gap.
            image_id = self.counts["images"] + len(self.errors)
            width, height = found.image_size_wh
            images.append({"id": image_id, "file_name": one.name, "width": width, "height": height})
            for result in found.to_coco(image_id):
                annotation = {"id": next(ids), **result, "area": _area(result), "iscrowd": 0}
                file.write(f"{separator}\n{json.dumps(annotation)}")
                separator = ","
        rest = {
            "images": images,
            "categories": [{"id": class_.id, "name": class_.name} for class_ in asked.classes],
            "info": {"description": MODEL_LABELLED},
        }
        file.write(f"\n],\n{json.dumps(rest)[1:]}\n")

    def _write_lines(self, file: TextIO) -> None:
        for one, found in self:
            objects = []
            for label, result in zip(found.labels.tolist(), found.to_coco(), strict=True):
                del result["image_id"]
                if "segmentation" in result:
                    result["area"] = _area(result)
                objects.append({"label": label, **result})
            width, height = found.image_size_wh
            line = {"file_name": one.name, "width": width, "height": height, "detections": objects}
            print(json.dumps(line), file=file, flush=True)

    def _rows(self) -> Iterator[Sequence[object]]:
        """Yield a row for each detection, and one with only the name for an image with none."""
        for one, found in self:
            for label, result in zip(found.labels.tolist(), found.to_coco(), strict=True):
                yield [one.name, label, result["category_id"], result["score"], *result["bbox"]]
            if not len(found):
                yield [one.name, *[None] * 7]


def _area(result: dict[str, Any]) -> float:
    if "segmentation" in result:
        return mask_area(result["segmentation"])
    return float(round(result["bbox"][2] * result["bbox"][3], 2))
