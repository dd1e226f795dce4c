"""Runs the coach detector in this folder, on the CPU: python predict.py IMAGE...

It needs only: pip install onnxruntime numpy pillow tokenizers
It prints a line of JSON for each image. Boxes are left, top, right and bottom, in pixels.
"""

import json
import sys
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime
from PIL import Image, ImageOps
from tokenizers import Tokenizer

PROVIDER = "CPUExecutionProvider"


class Detector:
    def __init__(self, folder: Path) -> None:
        self.manifest = manifest = json.loads((folder / "model.json").read_bytes())
        if manifest["format_version"] > 2:
            raise ValueError(f"{folder} is newer than this script. Use the one that came with it.")
        if manifest.get("tiling"):
            raise ValueError(f"{folder} was trained on tiles. Run it with coach, which joins them.")
        precision = manifest.get("precisions", {}).get(PROVIDER, {}).get("chosen", "fp32")
        graph = "model.onnx" if precision == "fp32" else f"model.{precision}.onnx"
        self.session = onnxruntime.InferenceSession(folder / graph, providers=[PROVIDER])

        self.names = [class_["name"] for class_ in manifest["classes"]]
        self.thresholds = np.array([manifest["thresholds"][n] for n in self.names], np.float32)
        tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
        if hasattr(tokenizer, "compile"):  # From tokenizers 1.0.
            tokenizer = tokenizer.compile()
        prompts = [tokenizer.encode(class_["prompt"]) for class_ in manifest["classes"]]
        (cache,) = (one for one in self.session.get_inputs() if one.name == "prompt_cache")
        self.inputs = {
            "input_ids": np.array([prompt.ids for prompt in prompts], np.int64),
            "attention_mask": np.array([prompt.attention_mask for prompt in prompts], np.int64),
            "min_confidence": np.array(self.thresholds.min()),
            "max_detections": np.array(100, np.int64),
            "prompt_cache": np.zeros((0, *cache.shape[1:]), np.float32),
        }

    def detect(self, image: Image.Image) -> list[dict[str, Any]]:
        image = ImageOps.exif_transpose(image)
        if image.mode.startswith("I"):  # 16 bits, which Pillow would clip.
            image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
        how = self.manifest["preprocessing"]
        resample = Image.Resampling[how["resample"].upper()]
        pixels = np.asarray(image.convert("RGB").resize((how["size"],) * 2, resample))
        outputs = ["scores", "prompt_indices", "boxes", "prompt_features"]
        scores, classes, boxes, features = self.session.run(
            outputs, {"images": pixels[None], **self.inputs}
        )
        self.inputs["prompt_cache"] = features  # Later calls skip the text encoder.
        boxes = boxes[0].clip(0, 1) * (image.size * 2)
        return [
            {"label": self.names[class_], "score": float(score), "box": box.tolist()}
            for score, class_, box in zip(scores[0], classes[0], boxes, strict=True)
            if score >= self.thresholds[class_]
        ]


if __name__ == "__main__":
    try:
        detector = Detector(Path(__file__).resolve().parent)
        for path in sys.argv[1:]:
            with Image.open(path) as picture:
                print(json.dumps({"image": path, "found": detector.detect(picture)}))
    except (OSError, ValueError) as error:
        sys.exit(str(error))
