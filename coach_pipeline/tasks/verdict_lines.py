"""`coach predict --format verdicts`. Every input gets a line, unreadable ones too."""

import json
from collections import Counter
from collections.abc import Iterator
from functools import partial
from typing import Any, TextIO

from coach_pipeline.reporting.spreadsheet import write_csv
from coach_pipeline.tasks.base import PredictRequest
from coach_pipeline.tasks.inputs import Inputs
from coach_runtime.errors import InputError
from coach_runtime.models.image_model import ImageModel

_COLUMNS = ["file", "frame", "verdict", "score", "label", "reason", "model_version", "model_sha256"]


def write_verdicts(model: ImageModel, request: PredictRequest, out: TextIO) -> dict[str, Any]:
    limits = request.min_confidence, request.max_detections
    if request.prompts or request.format == "coco" or limits != (None, None):
        raise InputError(
            "A verdict follows the model's own classes and thresholds, so it takes no --prompt, "
            "--min-confidence, --max-detections or coco. Leave them out."
        )
    inputs, counts, errors = Inputs(request), Counter[str](), list[str]()

    def lines() -> Iterator[dict[str, Any]]:
        for one, result in inputs.with_results(
            lambda all_: model.inspect_all(partial(i.open, model.reader) for i in all_)
        ):
            if result.verdict == "error":
                is_named = str(one.path) in result.reason
                errors.append(result.reason if is_named else f"{one.name}: {result.reason}")
            else:
                counts[result.verdict] += 1
                inputs.draw(one, result.draw, result.bit_depth)
            yield {"file": str(one.path), **one.position, **result.to_dict()}

    if request.format == "csv":
        write_csv(out, _COLUMNS, ([*map(line.get, _COLUMNS)] for line in lines()))
    else:
        for line in lines():
            print(json.dumps(line), file=out, flush=True)
    return {"images": counts.total(), "rejected": counts["nok"], "errors": errors}
