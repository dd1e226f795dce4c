"""Refuses rules that cannot apply to a dataset's images, and draws their regions on some."""

import math
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from itertools import combinations
from pathlib import Path

import numpy as np
from PIL import Image, ImageFilter

from coach_pipeline.contract.labels import Sample, Split
from coach_pipeline.reporting.pictures import require_own_drawing, save_picture
from coach_pipeline.tasks.rules.fields import as_fields, read_image
from coach_pipeline.tasks.rules.settings import RuleSettings
from coach_runtime.errors import SettingsError
from coach_runtime.images.drawing import colour_of, contact_sheet, draw_box, shrunk
from coach_runtime.images.locating import Pose
from coach_runtime.sampling import spread
from coach_runtime.verdicts.rules import Rules, points_in

_TRIED, _MIN_LOCATED = 20, 0.8
_DRAWN, _DRAWN_SIDE = 4, 800
_TINT = 50
_SAME_RATIO = 0.05  # Relative.
_USUAL_SIZE = 0.05  # The share of the images that have it.


def require_to_apply(settings: RuleSettings, splits: Sequence[Split]) -> None:
    """Raise SettingsError if a rule cannot apply to the splits' images."""
    samples = [sample for split in splits for sample in split.samples]
    rules = _rules_for(settings, samples)
    by_size = {(sample.width, sample.height): sample for sample in samples}
    for size, sample in by_size.items():
        if fault := rules.fault(size):
            raise SettingsError(f"For {sample.file_name}: {fault}")
        drawn_on = rules.reference["size"] if rules.reference else size
        for name, shape, _ in rules.places:
            if not len(points_in(shape, drawn_on)):
                raise SettingsError(f"The region {name} covers no pixel of {sample.file_name}.")
    if rules.places or rules.mm_per_pixel:
        _require_one_resolution(samples, by_size)
    for photo in settings.photos:
        size = read_image(photo).size
        if by_size and size not in by_size:
            sizes = (f"{width} x {height}" for width, height in (size, next(iter(by_size))))
            raise SettingsError(
                "{} has {} pixels, and the dataset's images {}. Take it with the same camera, and "
                "do not resize it.".format(photo, *sizes)
            )
    if rules.reference:
        _require_located(rules, spread(samples, _TRIED))


def draw_regions(settings: RuleSettings, samples: Sequence[Sample], path: Path) -> None:
    """Save a sheet of a few images, with the regions where they would be placed."""
    rules = _rules_for(settings, samples)
    pictures = [_with_regions(one.open(), rules) for one in spread(samples, _DRAWN)]
    require_own_drawing(path)
    save_picture(contact_sheet(pictures, 2, _DRAWN_SIDE), path, quality=85)


def _rules_for(settings: RuleSettings, samples: Sequence[Sample]) -> Rules:
    return Rules.parse(as_fields(settings, samples[0].bit_depth if samples else None))


def _require_one_resolution(
    samples: Sequence[Sample], by_size: Mapping[tuple[int, int], Sample]
) -> None:
    """Refuse two usual sizes of one shape. Crops and line scans vary too, but at one scale."""
    counts = Counter((sample.width, sample.height) for sample in samples)
    least = max(_USUAL_SIZE * len(samples), 2)
    usual = [sample for size, sample in by_size.items() if counts[size] >= least]
    for one, other in combinations(usual, 2):
        across = one.width / other.width
        down = one.height / other.height
        has_same_shape = math.isclose(across, down, rel_tol=_SAME_RATIO)
        is_resized = not any(math.isclose(n, 1, rel_tol=_SAME_RATIO) for n in (across, down))
        if has_same_shape and is_resized:
            sizes = " and ".join(f"{s.width} x {s.height} ({s.file_name})" for s in (one, other))
            raise SettingsError(
                f"The images come in two resolutions, {sizes}, so one region or scale cannot fit "
                "both. Keep those of the line's camera, or resize the others to match."
            )


def _require_located(rules: Rules, samples: Sequence[Sample]) -> None:
    lost = [sample for sample in samples if rules.locate(sample.open()) is None]
    if len(lost) > (1 - _MIN_LOCATED) * len(samples):
        raise SettingsError(
            f"The part cannot be located in {len(lost)} of {len(samples)} images, such as "
            f"{lost[0].file_name}, or a region leaves the frame. Give the reference a `pattern`: "
            "a box around edges that every part has. For parts that lie still, give no reference."
        )


def _with_regions(image: Image.Image, rules: Rules) -> Image.Image:
    picture, scale = shrunk(image, _DRAWN_SIDE)
    pose = rules.locate(image)
    if pose is None:
        draw_box(picture, (0, 0, *picture.size), "#B3261E", "Not located")
        return picture
    for name, covered in _covered(rules, pose, picture.size, scale):
        colour = colour_of(name)
        edges = np.array(covered) - np.array(covered.filter(ImageFilter.MinFilter(5)))
        opacity = np.maximum(edges, np.array(covered).clip(max=_TINT))
        picture.paste(colour, mask=Image.fromarray(opacity))
        rows, columns = np.nonzero(np.asarray(covered))
        if name and len(rows):
            draw_box(picture, (columns[0], rows[0], columns[0] + 1, rows[0] + 1), colour, name)
    return picture


def _covered(
    rules: Rules, pose: Pose, size_wh: tuple[int, int], scale: float
) -> Iterator[tuple[str, Image.Image]]:
    """Yield each region's name, and its mask on a picture at that scale."""
    centres = (np.argwhere(np.ones(size_wh[::-1]))[:, ::-1] + 0.5) / scale
    for name, shape, _ in rules.places:
        is_inside = shape.contains(pose.to_reference(centres)).reshape(size_wh[::-1])
        yield name, Image.fromarray(is_inside).convert("L")
