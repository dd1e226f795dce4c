"""One of anomalib's models, with its defaults. It runs in an environment of its own.

Usage: python anomalib_model.py CLASS FOLDER. FOLDER has images.json, with paths under `train` and
`test`, and gets scores.json and model.onnx.
"""

import json
import sys
from pathlib import Path

import torch
from anomalib import models
from PIL import Image
from torchvision.transforms.functional import to_tensor


@torch.no_grad()
def main(name: str, folder: Path) -> None:
    images = json.loads((folder / "images.json").read_text())
    module = getattr(models, name)()
    model = module.model

    def load(path: str) -> torch.Tensor:
        pixels = to_tensor(Image.open(path).convert("RGB"))[None]
        resized: torch.Tensor = module.pre_processor.transform(pixels)
        return resized

    torch.manual_seed(0)
    model.train()
    for path in images["train"]:
        model(load(path))
    module.fit()
    model.eval()
    scores = [float(model(load(path)).pred_score) for path in images["test"]]
    example = (load(images["test"][0]),)
    torch.onnx.export(model, example, folder / "model.onnx", dynamo=False, opset_version=17)
    (folder / "scores.json").write_text(json.dumps(scores))


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]))
