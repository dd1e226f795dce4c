"""Trains YOLO11n for a given time. It runs in an environment of its own, with Ultralytics.

Usage, in a folder that has data.yaml and gets found.json: yolo.py train WEIGHTS SECONDS IMAGE_SIZE.
`yolo.py export` writes an untrained yolo11n.onnx, to be timed.
"""

import json
import os
import sys
from pathlib import Path

import torch
from ultralytics import YOLO


def main(folder: Path, weights: str, seconds: float, size: int) -> None:
    model = YOLO(weights)
    # By default it leaves a core idle, which is half of two.
    cores = len(os.sched_getaffinity(0))
    model.add_callback("on_train_start", lambda _: torch.set_num_threads(cores))
    # By default it steps once in 64 images and warms up for three epochs: too slow for minutes.
    short_run = {"batch": 8, "nbs": 8, "warmup_epochs": 1}
    model.train(
        data=folder / "data.yaml",
        time=seconds / 3600,
        imgsz=size,
        cache="ram",
        plots=False,
        project=folder,
        **short_run,
    )
    found = {}
    for result in model.predict(folder / "test/images", conf=0.001, imgsz=size, max_det=100):
        found[Path(result.path).stem] = result.boxes.data.tolist()
    (folder / "found.json").write_text(json.dumps(found))


if __name__ == "__main__":
    if sys.argv[1] == "export":
        YOLO("yolo11n.yaml").export(format="onnx", imgsz=640, simplify=False)
    else:
        main(Path.cwd(), sys.argv[2], float(sys.argv[3]), int(sys.argv[4]))
