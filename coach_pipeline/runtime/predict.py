"""Runs the coach model in this folder: python predict.py IMAGE...

It needs only: pip install onnxruntime numpy pillow tokenizers
It prints a line of JSON for each image, with its verdict: ok, nok or error. Boxes are left, top,
right and bottom, in pixels. It exits with 1 if any image could not be judged.
"""

import json
import sys
from pathlib import Path
from typing import Any

from coach_pipeline.contract.errors import CoachError
from coach_pipeline.runtime.detector import DetectorModel
from coach_pipeline.runtime.loading import load_model
from coach_pipeline.vision.images import ImageSource


class Detector:
    def __init__(self, folder: Path) -> None:
        self.model = load_model(folder)

    def detect(self, image: ImageSource) -> list[dict[str, Any]]:
        return [
            {"label": one.label, "score": one.score, "box": list(one.box)}
            | ({"segmentation": one.mask_rle} if one.mask_rle else {})
            for one in self.model.infer(image)
        ]


def main(paths: list[str]) -> str | None:
    """Returns the errors."""
    model, errors = load_model(Path(__file__).resolve().parent), []
    for path in paths:
        line = {"image": path, "file": path, **model.inspect(path).to_dict()}
        if isinstance(model, DetectorModel):
            line["found"] = line.get("detections")  # Its name in earlier releases.
        print(json.dumps(line), flush=True)
        errors += [line["reason"]] * (line["verdict"] == "error")
    return "\n".join(errors) or None


if __name__ == "__main__":
    try:
        sys.exit(main(sys.argv[1:]))
    except CoachError as error:
        sys.exit(str(error))
