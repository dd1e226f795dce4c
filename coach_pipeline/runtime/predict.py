"""Runs the coach model in this folder: python predict.py IMAGE...

It needs only: pip install onnxruntime numpy pillow tokenizers
It prints a line of JSON for each image. Boxes are left, top, right and bottom, in pixels.
"""

import json
import sys
from pathlib import Path
from typing import Any

from coach_pipeline.contract.errors import CoachError
from coach_pipeline.runtime.inspectors import Inspector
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


if __name__ == "__main__":
    try:
        detector = Detector(Path(__file__).resolve().parent)
        for path in sys.argv[1:]:
            if isinstance(detector.model, Inspector):
                result = detector.model.inspect(path).to_dict()
            else:
                result = {"found": detector.detect(path)}
            print(json.dumps({"image": path, **result}), flush=True)
    except CoachError as error:
        sys.exit(str(error))
