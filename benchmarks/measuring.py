"""How well a detector measures pits, and how well regions follow a part."""

import math
from collections.abc import Iterator
from functools import partial
from statistics import median

import numpy as np
from PIL import Image

from benchmarks.figures import Row, Workplace, timed
from benchmarks.runs import shared, trained
from coach_pipeline.tasks.detection.measurement import MEASURES, matched_blobs
from coach_pipeline.tasks.detection.task import DETECTION
from coach_pipeline.tasks.rules.fields import as_fields
from coach_pipeline.tasks.rules.settings import RuleSettings
from coach_runtime import files, load_model
from coach_runtime.images.decoding import open_image
from coach_runtime.images.locating import Pose
from coach_runtime.models.detector import DetectorModel
from coach_runtime.verdicts.rules import Rules

_MIN_AREA = 500
_MOVES = 50


def measure_sizes(place: Workplace) -> Iterator[Row]:
    run = trained(place, shared(place, "ball-screw"), "auto").run
    model = load_model(run)
    assert isinstance(model, DetectorModel)
    for name in ("valid", "test"):
        split = DETECTION.read_splits(run / files.DATASET)[name]
        matched = matched_blobs(split, DETECTION.predict(model, split), model.operating_point)
        pairs = [(label, found) for _, label, found in matched if label.area > _MIN_AREA]
        for measure in MEASURES:
            ratios = [getattr(found, measure) / getattr(label, measure) for label, found in pairs]
            said = "{1:.2f} ({0:.2f} to {2:.2f})".format(*np.percentile(ratios, [5, 50, 95]))
            target = "0.85 to 1.20" if measure == "area" else ""
            yield Row(f"The {measure} of {len(pairs)} pits in `{name}`", said, target=target)


def _moved(image: Image.Image, pose: Pose, rng: np.random.Generator) -> Image.Image:
    """Return the image with its content at that pose, a fifth darker, and with noise."""
    origin, across, down = pose.to_reference(np.array([[0.0, 0], [1, 0], [0, 1]]))
    matrix = np.column_stack([across - origin, down - origin, origin]).ravel().tolist()
    corner = image.getpixel((0, 0))
    turned = image.transform(
        image.size, Image.Transform.AFFINE, matrix, Image.Resampling.BICUBIC, fillcolor=corner
    )
    noise = rng.normal(0, 4, (image.height, image.width, 1))
    return Image.fromarray((0.8 * np.asarray(turned) + noise).clip(0, 255).astype(np.uint8))


def measure_locating(place: Workplace) -> Iterator[Row]:
    rng = np.random.default_rng(0)
    for name in ("visa-fryum", "aliens", "ball-screw-ad", "magnetic-tile-ad"):
        first, *others = sorted(shared(place, name).glob("train/good/*"))[: 1 + _MOVES]
        image = open_image(first)
        box = np.array([[0.4, 0.35], [0.6, 0.65]]) * image.size
        given = {"reference": str(first), "region": box.ravel().tolist()}
        rules = Rules.parse(as_fields(RuleSettings.model_validate(given)))
        centre = box.mean(axis=0, keepdims=True)
        errors, seconds = [], []
        for angle in rng.uniform(-math.pi, math.pi, _MOVES):
            shift = centre + rng.uniform(-0.08, 0.08, 2) * image.size - Pose(angle).to_frame(centre)
            true = Pose(angle, *shift[0])
            frame = _moved(image, true, rng)
            if pose := rules.locate(frame):
                errors.append(abs(pose.to_frame(box) - true.to_frame(box)).max())
            seconds.append(timed(partial(rules.locate, frame)))
        found = sum(rules.locate(open_image(path)) is not None for path in others)
        yield Row(
            f"Locating `{name}`, {image.width} x {image.height}",
            f"{len(errors)} of {_MOVES} moved copies, within {max(errors, default=0):.1f} px; "
            f"{found} of {len(others)} other parts; {1000 * median(seconds):.0f} ms",
        )
