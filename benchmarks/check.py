"""`coach check` on large synthetic datasets, beside supervision's loader.

Usage: python -m benchmarks.check [IMAGES...]. Each image is a 640 x 480 JPEG with ten boxes. The
same images are then put in class folders, a tenth with masks, and in one folder with a table. The
largest size is run again with a polygon for each box, which makes a file like COCO train2017's.
"""

import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageChops

SIZE, OBJECTS, CLASSES, CORNERS = (640, 480), 10, 20, 28
ANNOTATIONS = "_annotations.coco.json"
SUPERVISION = f"""
import sys, supervision
for split in ("train", "valid"):
    folder = f"{{sys.argv[1]}}/{{split}}"
    supervision.DetectionDataset.from_coco(folder, f"{{folder}}/{ANNOTATIONS}")
"""


@cache
def grain() -> Image.Image:
    return Image.effect_noise(SIZE, 4).convert("RGB")


def write_image(folder: Path, number: int) -> None:
    blobs = np.random.default_rng(number).integers(0, 255, (15, 20, 3), np.uint8)
    picture = Image.fromarray(blobs).resize(SIZE, Image.Resampling.BILINEAR)
    ImageChops.add(picture, grain(), offset=-128).save(folder / f"{number}.jpg")


def annotation(random: np.random.Generator, image: int, polygons: bool) -> dict[str, Any]:
    box = random.uniform([0, 0, 30, 30], [480, 320, 150, 150]).round(2)
    fields = {"image_id": image, "category_id": int(random.integers(CLASSES)), "bbox": box.tolist()}
    if polygons:
        turn = np.linspace(0, 2 * np.pi, CORNERS, endpoint=False)
        points = box[:2] + box[2:] / 2 * (1 + np.stack([np.cos(turn), np.sin(turn)], axis=1))
        fields["segmentation"] = [points.round(2).ravel().tolist()]
    return fields | {"area": 1, "iscrowd": 0}


def write_labels(folder: Path, numbers: Sequence[int], polygons: bool) -> None:
    random = np.random.default_rng(numbers[0])
    images = [{"id": n, "file_name": f"{n}.jpg", "width": 640, "height": 480} for n in numbers]
    categories = [{"id": n, "name": f"class {n}"} for n in range(CLASSES)]
    with (folder / ANNOTATIONS).open("w") as file:
        file.write(json.dumps({"images": images, "categories": categories})[:-1])
        for count, image in enumerate(n for n in numbers for _ in range(OBJECTS)):
            fields = {"id": count, **annotation(random, image, polygons)}
            file.write(
                ("," if count else ',"annotations":[') + json.dumps(fields, separators=(",", ":"))
            )
        file.write("]}")


def write_sorted(source: Path, folders: Path, table: Path) -> None:
    """Link the images into class folders with masks, and into one folder with a table."""
    for folder in (folders / "good", folders / "dent", folders / "ground_truth/dent", table):
        folder.mkdir(parents=True)
    mask = Image.new("L", SIZE)
    mask.paste(255, (100, 100, 180, 140))
    with (table / "labels.csv").open("w") as rows:
        rows.write("file,label\n")
        for image in source.glob("*/*.jpg"):
            name = "good" if int(image.stem) % 10 else "dent"
            (folders / name / image.name).hardlink_to(image)
            (table / image.name).hardlink_to(image)
            rows.write(f"{image.name},{name}\n")
            if name == "dent":
                mask.save(folders / f"ground_truth/dent/{image.stem}_mask.png")


def time_checks(root: Path, title: str, *arguments: str | Path) -> None:
    """Time a first check and a second."""
    shutil.rmtree(root / "home" / "cache", ignore_errors=True)
    command = sys.executable, "-m", "coach_pipeline", "check", *arguments
    first, second = (timed(*command) for _ in range(2))
    print(f"{title}: {first}; again {second}", flush=True)


def timed(*command: str | Path) -> str:
    began = time.perf_counter()
    quiet = subprocess.DEVNULL
    process = subprocess.Popen(command, stdout=quiet, stderr=quiet)
    _, status, usage = os.wait4(process.pid, 0)
    cost = f"{time.perf_counter() - began:.1f} s, {usage.ru_maxrss / 1e6:.2f} GB"
    return f"failed after {cost}" if status else cost


def measure(root: Path, count: int, polygons: bool) -> None:
    dataset = root / str(count)
    splits = {"train": range(count * 9 // 10), "valid": range(count * 9 // 10, count)}
    with ProcessPoolExecutor() as pool:  # The labels too, so that this process stays small.
        for name, numbers in splits.items():
            if is_new := not (folder := dataset / name).exists():
                folder.mkdir(parents=True)
            labels = pool.submit(write_labels, folder, numbers, polygons)
            list(pool.map(partial(write_image, folder), numbers if is_new else (), chunksize=500))
            labels.result()
    megabytes = (dataset / "train" / ANNOTATIONS).stat().st_size / 1e6
    kind = "polygons" if polygons else "boxes"
    time_checks(root, f"{count:,} images, {kind}, {megabytes:.0f} MB for train", dataset)
    if polygons:
        return
    print(f"  supervision: {timed(sys.executable, '-c', SUPERVISION, dataset)}", flush=True)
    folders, table = root / f"folders-{count}", root / f"table-{count}"
    write_sorted(dataset, folders, table)
    time_checks(root, f"{count:,} images, class folders and masks", folders, "--model=anomaly")
    time_checks(root, f"{count:,} images, a table", table, "--model=anomaly")


if __name__ == "__main__":
    counts = [int(count) for count in sys.argv[1:]] or [10_000, 100_000]
    with tempfile.TemporaryDirectory() as scratch:
        (home := Path(scratch, "home")).mkdir()
        os.environ["COACH_HOME"] = str(home)
        for size, with_polygons in [*((count, False) for count in counts), (max(counts), True)]:
            measure(Path(scratch), size, with_polygons)
