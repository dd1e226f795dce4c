"""The inputs of `anomaly` and `classifier`, and what those models add to the manifest."""

import math
from dataclasses import asdict, dataclass, field
from itertools import product
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from coach_runtime.errors import require_number
from coach_runtime.images.contrast import local_contrast
from coach_runtime.verdicts.frames import Floats

WHOLE = (0.0, 0.0, 1.0, 1.0)
MAX_EXAMPLES = 64  # Faulty parts that a graph has room for.
_MIN_PATCHES = 2  # Along a side.
_MIN_PATCHES_TO_CROP = 8
_MAX_TILE_PATCHES = 48  # Along a side. Attention costs the square of a tile's area.
_SQUEEZE = 4  # What lies outside the crop is seen this many times smaller.


@dataclass(frozen=True)
class PatchGrid:
    """Resize the upright RGB image to about the area of a square, in whole patches."""

    size: int
    patch: int

    def __post_init__(self) -> None:
        require_number("size", self.size, 1, 8192)
        require_number("patch", self.patch, 1, self.size // _MIN_PATCHES)

    def inputs(self, image: Image.Image) -> dict[str, NDArray[Any]]:
        """Return the graph's inputs that come from the image."""
        columns, rows = self._counts(image.width / image.height)
        size = columns * self.patch, rows * self.patch
        return {"images": np.array(image.resize(size, Image.Resampling.BICUBIC))[None]}

    def as_image_map(self, patch_map: Floats, size_wh: tuple[int, int]) -> Floats:
        """Return a map with one value for each patch as one that covers the image evenly."""
        return patch_map

    def _counts(self, aspect: float) -> tuple[int, int]:
        side = self.size / self.patch
        across = side * math.sqrt(aspect)
        across = min(max(across, _MIN_PATCHES), side**2 / _MIN_PATCHES)
        return round(across), round(side**2 / across)


@dataclass(frozen=True)
class Side:
    """The patches along one side of an image: those before the crop, in it, and after it."""

    tiles: int
    counts: tuple[int, int, int]
    bounds: tuple[float, float, float, float]  # As shares of the side.

    @classmethod
    def of(cls, patches: int, start: float, end: float) -> Self:
        tiles = math.ceil(patches / _MAX_TILE_PATCHES)
        patches -= patches % tiles
        # A margin that is narrower than a patch joins the crop.
        least = 1 / patches if patches >= _MIN_PATCHES_TO_CROP else 1
        start = start if start > least else 0
        end = end if 1 - end > least else 1
        per_share = patches / _SQUEEZE / squeezed_length(start, end)
        before, after = (
            min(math.ceil(margin * per_share), patches // 3) for margin in (start, 1 - end)
        )
        return cls(tiles, (before, patches - before - after, after), (0, start, end, 1))

    def pieces(self) -> list[tuple[int, int, float, float]]:
        """Return each piece's first patch, its number of patches, and its start and end."""
        return [
            (sum(self.counts[:n]), count, self.bounds[n], self.bounds[n + 1])
            for n, count in enumerate(self.counts)
            if count
        ]

    def edges(self) -> list[float]:
        starts = [np.linspace(start, end, count + 1)[:-1] for _, count, start, end in self.pieces()]
        return [*np.concatenate(starts).tolist(), 1.0]

    def even_steps(self) -> NDArray[np.intp]:
        """Return the patch under each of a row of even steps, which miss none."""
        if self.counts[1] == sum(self.counts):
            return np.arange(self.counts[1])
        edges = self.edges()
        steps = math.ceil(1 / np.diff(edges).min()) + 1
        return np.asarray(np.searchsorted(edges, (np.arange(steps) + 0.5) / steps) - 1)


@dataclass(frozen=True)
class CroppedGrid(PatchGrid):
    """Give most of the patches to a crop, and cut a long or large grid into tiles.

    The rest of the frame is squeezed and not cut off, so that the model is blind nowhere.
    """

    crop: tuple[float, ...]  # Left, top, right and bottom, as shares of the image.

    def __post_init__(self) -> None:
        super().__post_init__()
        left, top, right, bottom = self.crop
        if not (0 <= left < right <= 1 and 0 <= top < bottom <= 1):
            raise ValueError("crop must be a box, in shares of the image")

    def sides(self, size_wh: tuple[int, int]) -> tuple[Side, Side]:
        """Return the columns, and the rows."""
        left, top, right, bottom = self.crop
        width = size_wh[0] * squeezed_length(left, right)
        height = size_wh[1] * squeezed_length(top, bottom)
        columns, rows = self._counts(width / height)
        return Side.of(columns, left, right), Side.of(rows, top, bottom)

    def inputs(self, image: Image.Image) -> dict[str, NDArray[Any]]:
        columns, rows = self.sides(image.size)
        contrast = local_contrast(image, columns.edges(), rows.edges())
        return {"tiles": self.tiles(image), "contrast": np.concatenate(contrast)}

    def tiles(self, image: Image.Image) -> NDArray[np.uint8]:
        """Return the resized pixels, as (down, across, height, width, 3)."""
        columns, rows = self.sides(image.size)
        pixels = np.asarray(self._resized(image, columns, rows))
        tiles = pixels.reshape(rows.tiles, len(pixels) // rows.tiles, columns.tiles, -1, 3)
        return tiles.swapaxes(1, 2).copy()

    def as_image_map(self, patch_map: Floats, size_wh: tuple[int, int]) -> Floats:
        columns, rows = self.sides(size_wh)
        return patch_map[np.ix_(rows.even_steps(), columns.even_steps())]

    def _resized(self, image: Image.Image, columns: Side, rows: Side) -> Image.Image:
        patch = self.patch
        resized = Image.new("RGB", (sum(columns.counts) * patch, sum(rows.counts) * patch))
        for across, down in product(columns.pieces(), rows.pieces()):
            column, wide, left, right = across
            row, high, top, bottom = down
            box = left * image.width, top * image.height, right * image.width, bottom * image.height
            size = wide * patch, high * patch
            piece = image.resize(size, Image.Resampling.BICUBIC, box, reducing_gap=2)
            resized.paste(piece, (column * patch, row * patch))
        return resized


def squeezed_length(start: float, end: float) -> float:
    """Return the share of a side that is left when all but that part of it is squeezed."""
    kept = end - start
    return kept + (1 - kept) / _SQUEEZE


@dataclass(frozen=True)
class InspectorDescription:
    preprocessing: PatchGrid
    classes: list[str]
    good_classes: list[str]
    # For each faulty part that the graph has learnt: its file's hash, and its near-duplicates'.
    examples: list[list[str]] = field(default_factory=list)
    threshold: float = 0.5  # A part is faulty from this score up.

    def as_fields(self) -> dict[str, Any]:
        fields = asdict(self)
        return {"thresholds": {"nok": fields.pop("threshold")}, "precisions": {}} | fields

    @classmethod
    def parse(cls, fields: dict[str, Any]) -> Self:
        classes = fields["classes"]
        good = fields["good_classes"]
        examples = [list(hashes) for hashes in fields.get("examples", [])]
        require_number("a threshold", fields["thresholds"]["nok"], 0.0, 1.0)
        require_number("the number of examples", len(examples), 0, MAX_EXAMPLES)
        if not (all(isinstance(name, str) for name in classes) and set(good) <= set(classes)):
            raise ValueError("classes must be names, with good_classes among them")
        grid_type = CroppedGrid if "crop" in fields["preprocessing"] else PatchGrid
        grid = grid_type(**fields["preprocessing"])
        return cls(grid, classes, good, examples, fields["thresholds"]["nok"])

    def example_weights(self) -> Floats:
        """Return the graph's input that turns each faulty example on. One with no hash is off."""
        weights = np.zeros(MAX_EXAMPLES, np.float32)
        weights[: len(self.examples)] = [bool(hashes) for hashes in self.examples]
        return weights

    def inputs(self, image: Image.Image) -> dict[str, NDArray[Any]]:
        """Return all of the graph's inputs for an upright RGB image."""
        inputs = self.preprocessing.inputs(image)
        if isinstance(self.preprocessing, CroppedGrid):
            inputs["examples"] = self.example_weights()
        return inputs
