"""Verdicts for a list of image files. Every file gets a line, unreadable ones too."""

import json
from collections import Counter
from collections.abc import Iterator
from functools import partial
from typing import Any, TextIO

from coach_pipeline.contract.errors import InputError
from coach_pipeline.contract.events import Progress
from coach_pipeline.reporting.spreadsheet import write_csv
from coach_pipeline.runtime.inspectors import Inspector
from coach_pipeline.tasks import drawings
from coach_pipeline.tasks.base import PredictRequest
from coach_pipeline.tasks.inputs import name_inputs
from coach_pipeline.vision.images import open_image

FORMATS = ("verdicts", "csv", "jsonl")
_COLUMNS = ["file", "verdict", "score", "label", "error"]


def write_verdicts(model: Inspector[Any], request: PredictRequest, out: TextIO) -> dict[str, Any]:
    limits = request.min_confidence, request.max_detections
    if request.prompts or request.format not in FORMATS or limits != (None, None):
        raise InputError(
            "This model judges whole images, so it takes no --prompt, --min-confidence, "
            "--max-detections or coco. Leave them out."
        )
    names, counts, errors = name_inputs(request), Counter[str](), list[str]()

    def lines() -> Iterator[dict[str, Any]]:
        results = model._stream(partial(open_image, path) for path in names)
        for done, ((path, name), result) in enumerate(zip(names.items(), results, strict=True), 1):
            request.emit(Progress(task="Inspecting", done=done, total=len(names)))
            if isinstance(result, InputError):
                errors.append(str(result))
                yield dict(
                    zip(_COLUMNS, [str(path), "error", None, None, str(result)], strict=True)
                )
                continue
            counts[result.verdict] += 1
            if request.draw:
                drawings.write_drawing(path, result.draw, drawings.drawing_path(request.draw, name))
            yield {"file": str(path), **result.to_dict()}

    if request.format == "csv":
        write_csv(out, _COLUMNS, ([*map(line.get, _COLUMNS)] for line in lines()))
    else:
        for line in lines():
            print(json.dumps(line), file=out, flush=True)
    return {"images": counts.total(), "rejected": counts["nok"], "errors": errors}
