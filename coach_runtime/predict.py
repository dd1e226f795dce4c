"""Runs the coach model in this folder: python predict.py IMAGE...

It needs only: pip install onnxruntime numpy pillow tokenizers
It prints a line of JSON for each image, with its verdict: ok, nok or error. Boxes are left, top,
right and bottom, in pixels. It exits with 1 if any image could not be judged.
"""

import json
import sys
from pathlib import Path

from coach_runtime import CoachError, load_model


def main(paths: list[str]) -> str | None:
    """Print each image's verdict, and return the errors."""
    model = load_model(Path(__file__).resolve().parent)
    errors = []
    for path in paths:
        result = model.inspect(path)
        print(json.dumps({"file": path, **result.to_dict()}), flush=True)
        if result.verdict == "error":
            errors.append(result.reason)
    return "\n".join(errors) or None


if __name__ == "__main__":
    try:
        sys.exit(main(sys.argv[1:]))
    except CoachError as error:
        sys.exit(str(error))
