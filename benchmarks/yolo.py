"""Runs YOLO11n, in the environment that `make bench` gives it."""

import os
import subprocess
from pathlib import Path
from typing import Any

import yaml
from huggingface_hub import hf_hub_download

from benchmarks.figures import read_json
from coach_pipeline import ImageDataset
from coach_pipeline.contract.labels import LabelledImages


def run_script(folder: Path, *arguments: object) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    script = Path(__file__).parent / "baselines" / "yolo.py"
    environment = os.environ | {"YOLO_OFFLINE": "true", "YOLO_CONFIG_DIR": str(folder)}
    command = [os.environ["YOLO_PYTHON"], str(script), *map(str, arguments)]
    with (folder / "yolo.log").open("w") as log:
        subprocess.run(command, env=environment, cwd=folder, stdout=log, stderr=log, check=True)


def train(
    dataset: Path, folder: Path, seconds: float, size: int
) -> tuple[str, list[dict[str, Any]]]:
    """Where its weights came from, and its boxes on `test`."""
    try:
        weights, origin = hf_hub_download("Ultralytics/YOLO11", "yolo11n.pt"), "pretrained"
    except OSError:
        weights, origin = "yolo11n.yaml", "from scratch"
    labels = ImageDataset.validate(dataset).labels
    if not (folder / "found.json").exists():
        _write_dataset(labels, folder)
        run_script(folder, "train", weights, seconds, size)
    test = labels.splits["test"]
    return origin, [
        {
            "image_id": test.samples[int(number)].id,
            "category_id": test.category_ids[int(label)],
            "bbox": [left, top, right - left, bottom - top],
            "score": score,
        }
        for number, rows in read_json(folder / "found.json").items()
        for left, top, right, bottom, score, label in rows
    ]


def _write_dataset(labels: LabelledImages, folder: Path) -> None:
    for name, split in labels.splits.items():
        for kind in ("images", "labels"):
            (folder / name / kind).mkdir(parents=True, exist_ok=True)
        for number, sample in enumerate(split.samples):
            sample.open().save(folder / name / "images" / f"{number}.png", compress_level=1)
            lines = []
            for one in sample.annotations:
                left, top, width, height = one.box_xywh
                x, y = (left + width / 2) / sample.width, (top + height / 2) / sample.height
                if width and height:
                    lines.append(
                        f"{one.label} {x} {y} {width / sample.width} {height / sample.height}"
                    )
            (folder / name / "labels" / f"{number}.txt").write_text("\n".join(lines))
    data = {"path": str(folder), "train": "train", "val": "valid", "names": labels.classes}
    (folder / "data.yaml").write_text(yaml.safe_dump(data))
