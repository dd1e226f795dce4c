"""Synthetic thin scratches on 4,000 x 3,000 images, with and without the proposed tiling."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageDraw

from benchmarks.figures import Row, Workplace, results_on, scores
from benchmarks.measure import coach
from benchmarks.presets import train
from coach_pipeline import OwlVit, OwlVitParams
from coach_pipeline.datasets.formats.coco import ROBOFLOW_FILE

SIZE = np.array([4000, 3000])
SPLITS = {"train": 10, "valid": 2, "test": 5}
SCRATCHES = 10
# Thickness in pixels, and the range of grey on metal of 140.
KINDS = {"bright": (3, (200, 235)), "faint": (1, (170, 190))}


def measure(place: Workplace) -> Iterator[Row]:
    for kind in KINDS:
        yield _compare(place.folder / "tiling" / kind, kind)


def _compare(folder: Path, kind: str) -> Row:
    if not (data := folder / "synthetic").exists():
        _write(data, *KINDS[kind])
    advice = json.dumps(coach("check", data, "--model=owlvit"))
    tile_size = re.findall(r"tile_size: (\d+)", advice)[0]
    test, shown, ap50 = Workplace(data, folder).split("test"), [], []
    for name, size in (("tiled", int(tile_size)), ("whole", None)):
        # Untiled, an epoch has a twelfth of the steps, so it gets more of them.
        views, epochs = (1, 6) if size else (4, 60)
        params = OwlVitParams(tile_size=size, views=views, num_epochs=epochs, early_stop_patience=0)
        seconds = train(data, folder / name, folder / "cache", params)
        figures = scores(test, results_on(OwlVit.load(folder / name), test))
        shown.append(f"{seconds:.0f} s; test {figures}")
        ap50.append(float(figures.split()[-1]))
    ratio = f"{ap50[0] / ap50[1]:.1f}x" if ap50[1] else "Untiled finds nothing"
    return Row(f"Scratches, {kind}, `tile_size: {tile_size}`", shown[0], shown[1], ratio, "2x AP50")


def _write(folder: Path, thickness: int, greys: tuple[int, int]) -> None:
    random = np.random.default_rng(0)
    for split, count in SPLITS.items():
        (folder / split).mkdir(parents=True)
        images, annotations = [], list[dict[str, Any]]()
        for id_ in range(count):
            image, outlines = _draw(random, thickness, greys)
            image.save(folder / split / f"{id_}.jpg", quality=85)
            images.append({"id": id_, "file_name": f"{id_}.jpg"})
            for outline in outlines:
                box = [*outline.min(axis=0).tolist(), *np.ptp(outline, axis=0).tolist()]
                shape = {"bbox": box, "segmentation": [outline.ravel().tolist()]}
                annotations.append(
                    {"id": len(annotations), "image_id": id_, "category_id": 1, **shape}
                )
        coco = {
            "images": images,
            "annotations": annotations,
            "categories": [{"id": 1, "name": "scratch"}],
        }
        (folder / split / ROBOFLOW_FILE).write_text(json.dumps(coco))


def _draw(
    random: np.random.Generator, thickness: int, greys: tuple[int, int]
) -> tuple[Image.Image, list[Any]]:
    blotches = Image.fromarray(random.normal(140, 12, (30, 40)).astype(np.float32))
    metal = np.asarray(blotches.resize((SIZE[0], SIZE[1]), Image.Resampling.BICUBIC))
    metal = metal + random.normal(0, 5, (SIZE[1], 1)) + random.normal(0, 4, metal.shape)
    image, outlines = Image.fromarray(metal.clip(0, 255).astype(np.uint8)), []
    for _ in range(SCRATCHES):
        centre, angle = (
            random.uniform(200, SIZE - 200),
            random.uniform(0.3, 1.25) * random.choice([-1, 1]),
        )
        along = np.array([np.cos(angle), np.sin(angle)])
        half, across = along * random.uniform(60, 160), along[::-1] * [-1, 1] * thickness / 2
        outline = (
            centre + np.array([-half - across, half - across, half + across, across - half])
        ).round(1)
        ImageDraw.Draw(image).polygon(outline.ravel().tolist(), fill=int(random.integers(*greys)))
        outlines.append(outline)
    return image, outlines
