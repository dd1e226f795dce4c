"""Pictures of predictions."""

import math
from collections.abc import Sequence

from PIL import Image, ImageDraw, ImageFont

from coach_pipeline.contract.detections import Detections
from coach_pipeline.contract.labels import Sample
from coach_pipeline.contract.masks import decode_mask

# Okabe and Ito's palette, which people with any common colour blindness can tell apart.
_COLOURS = ("#D55E00", "#0072B2", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#7A6F00")
_LONGEST_SIDE = 800
_TILE = 400


def draw_preview(sample: Sample, found: Detections, threshold_of: dict[str, float]) -> Image.Image:
    """Labels as thin white boxes, and predictions over their threshold in their class's colour."""
    scale = _LONGEST_SIDE / max(sample.width, sample.height)
    size = (math.ceil(sample.width * scale), math.ceil(sample.height * scale))
    picture = sample.open().resize(size, Image.Resampling.BICUBIC)
    colour_of = {name: _COLOURS[i % len(_COLOURS)] for i, name in enumerate(threshold_of)}
    # The most confident last, so that they lie on top.
    rows = [
        r for r in reversed(range(len(found))) if found.scores[r] >= threshold_of[found.labels[r]]
    ]
    if found.mask_rles:
        for row in rows:
            tint = Image.fromarray(decode_mask(found.mask_rles[row]).astype("uint8") * 110)
            picture.paste(colour_of[found.labels[row]], mask=tint.resize(size))

    pen, font = ImageDraw.Draw(picture), ImageFont.load_default(18)
    for annotation in sample.annotations:
        left, top, width, height = (min(max(v * scale, -1e4), 1e4) for v in annotation.box_xywh)
        if min(width, height) > 0:
            pen.rectangle((left, top, left + width, top + height), outline="white")
    for row in rows:
        colour, box = colour_of[found.labels[row]], (found.boxes[row] * scale).tolist()
        caption = f"{' '.join(found.labels[row].split())} {found.scores[row]:.2f}"
        corner = (min(box[0], size[0] - pen.textlength(caption, font)), max(box[1] - 20, 0))
        pen.rectangle(box, outline=colour, width=3)
        pen.rectangle(pen.textbbox(corner, caption, font), fill=colour, outline=colour, width=2)
        pen.text(corner, caption, "white", font)
    return picture


def contact_sheet(pictures: Sequence[Image.Image]) -> Image.Image:
    """Small enough to be stored in one of Dagster's event rows."""
    tiles = [picture.copy() for picture in pictures]
    for tile in tiles:
        tile.thumbnail((_TILE, _TILE))
    columns = min(len(tiles), 2)
    width, height = (max(side) + 4 for side in zip(*(tile.size for tile in tiles), strict=True))
    sheet = Image.new("RGB", (columns * width, math.ceil(len(tiles) / columns) * height), "white")
    for index, tile in enumerate(tiles):
        sheet.paste(tile, (index % columns * width + 2, index // columns * height + 2))
    return sheet
