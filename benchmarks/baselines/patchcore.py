"""anomalib's PatchCore with its defaults. It runs in an environment of its own.

Usage: python patchcore.py FOLDER. FOLDER has images.json, with paths under `train` and `test`, and
gets scores.json and patchcore.onnx.
"""

import json
import sys
from pathlib import Path

import torch
from anomalib.models import Patchcore
from PIL import Image
from torchvision.transforms.functional import to_tensor


@torch.no_grad()
def main(folder: Path) -> None:
    images, module = json.loads((folder / "images.json").read_text()), Patchcore()
    model, transform = module.model, module.pre_processor.transform

    def load(path: str) -> torch.Tensor:
        pixels: torch.Tensor = transform(to_tensor(Image.open(path).convert("RGB"))[None])
        return pixels

    torch.manual_seed(0)
    model.train()
    for path in images["train"]:
        model(load(path))
    module.fit()
    model.eval()
    scores = [float(model(load(path)).pred_score) for path in images["test"]]
    example = (load(images["test"][0]),)
    torch.onnx.export(model, example, folder / "patchcore.onnx", dynamo=False, opset_version=17)
    (folder / "scores.json").write_text(json.dumps(scores))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
