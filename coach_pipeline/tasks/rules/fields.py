"""From rules and the files that they name to a manifest's fields, which need no file."""

from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from coach_pipeline.tasks.rules.settings import ReferenceSettings, RuleSettings, TargetSettings
from coach_pipeline.tasks.rules.target import target_pixels
from coach_runtime.errors import InputError, SettingsError
from coach_runtime.images.decoding import open_image
from coach_runtime.images.locating import choose_pattern, thumbnail
from coach_runtime.storage import json_sha256
from coach_runtime.verdicts.limits import Size
from coach_runtime.verdicts.regions import encode_image
from coach_runtime.verdicts.rules import IMAGES, Rules

_MAX_GREY_SHARE = 0.1  # Of a mask's pixels, which may be neither painted nor background.


def as_fields(settings: RuleSettings, bit_depth: int | None = None) -> dict[str, Any]:
    """Return the manifest's fields, if there are rules. Raise SettingsError if they conflict."""
    given = settings.given
    if not given:
        return {}
    _require_one_scale(settings)
    images: dict[str, str] = {}
    fields = {"rules": given, IMAGES: images}
    if settings.target:
        del given["target"]
        given["mm_per_pixel"] = _scale(settings.target, bit_depth)
    for region in given.get("regions", {}).values():
        if "mask" in region:
            region["mask"] = _add(images, _read_mask(region["mask"]))
    given.pop("reference", None)
    try:
        rules = Rules.parse(fields)
        if settings.reference:
            given["reference"] = _reference(settings.reference, rules, images, bit_depth)
            Rules.parse(fields)
    except ValueError as error:
        raise SettingsError(f"In `rules`: {error}.") from None
    return fields if images else {"rules": given}


def read_image(path: str, bit_depth: int | None = None) -> Image.Image:
    try:
        return open_image(Path(path), bit_depth=bit_depth)
    except InputError as error:
        raise SettingsError(f"In `rules`: {error}") from None


def _require_one_scale(settings: RuleSettings) -> None:
    if settings.target and settings.mm_per_pixel:
        raise SettingsError("`rules` have both mm_per_pixel and a target. Keep one.")
    if not (settings.target or settings.mm_per_pixel):
        return
    for name, limits in settings.all_limits():
        for measure, value in limits.model_dump(exclude={"count"}, exclude_none=True).items():
            if value and not isinstance(value, str):
                raise SettingsError(
                    f"In `rules`, the {measure} of {name} could be in millimetres or in pixels. "
                    f"Write {value:g} with mm, mm2 or px."
                )


def _scale(target: TargetSettings, bit_depth: int | None) -> float:
    try:
        pixels = target_pixels(read_image(target.image, bit_depth))
    except ValueError as error:
        raise SettingsError(
            f"In the target {target.image}, {error}. Photograph one whole disc or square, "
            "straight on, on a plain background."
        ) from None
    size = Size.parse(target.size, 1)
    return float(f"{size.value / size.of_pixels(pixels, 1):.5g}")


def _read_mask(path: str) -> Image.Image:
    """Return where it is painted: on a transparent layer, or in any colour on black."""
    levels = np.asarray(read_image(path)).max(axis=2)
    with Image.open(path) as stored:
        if stored.has_transparency_data:
            alpha = np.asarray(stored.convert("RGBA"))[..., 3]
            levels = alpha if alpha.min() == 0 else levels
        elif stored.mode.startswith("I"):  # A 16-bit mask of 0 and 1 is black in 8 bits.
            levels = np.asarray(stored)
    shares = levels / max(levels.max(), 1)
    is_painted = shares > 0.5
    if not is_painted.any() or (abs(shares - 0.5) < 0.25).mean() > _MAX_GREY_SHARE:
        raise SettingsError(
            f"{path} is no mask. Paint the region in white on black, or on a transparent layer, "
            "and leave the photo out."
        )
    return Image.fromarray(is_painted)


def _reference(
    reference: ReferenceSettings, rules: Rules, images: dict[str, str], bit_depth: int | None
) -> dict[str, Any]:
    if not rules.places:
        raise ValueError("a reference moves the regions, so give a region too")
    image = read_image(reference.image, bit_depth)
    small = thumbnail(image, image.size)
    pattern = reference.pattern or choose_pattern(small, image.size, rules.bounds)
    return {"image": _add(images, small), "size": list(image.size), "pattern": pattern}


def _add(images: dict[str, str], image: Image.Image) -> str:
    """Return the key that the image is added under."""
    text = encode_image(image)
    key = json_sha256(text)[:16]
    images[key] = text
    return key
