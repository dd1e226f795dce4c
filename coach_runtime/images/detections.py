"""What a detector finds in one image."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any, NamedTuple, Self, overload

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from coach_runtime.images.decoding import ImageSource, open_image
from coach_runtime.images.drawing import colour_of, draw_box
from coach_runtime.images.masks import Rle, decode_mask, mask_area

if TYPE_CHECKING:
    import pandas as pd

EMBEDDING = "embedding"  # A graph's output that describes the whole image, to tell drift by.

Id = int | str
Rows = slice | Sequence[int] | NDArray[Any]


class Detection(NamedTuple):
    box: tuple[float, ...]
    score: float
    label: str
    category_id: Id
    mask_rle: Rle | None


@dataclass(frozen=True, eq=False)
class Detections:
    """Parallel arrays with one row per object, most confident first."""

    boxes: NDArray[np.float32]  # (n, 4): left, top, right, bottom in pixels of the upright image.
    scores: NDArray[np.float32]  # (n,), from 0 to 1.
    labels: NDArray[np.str_]  # (n,): the class's name, or the prompt if it is not a class.
    category_ids: tuple[Id, ...]  # The dataset's own ids.
    image_size_wh: tuple[int, int]
    mask_rles: tuple[Rle, ...] | None = None
    truncated: bool = False  # There were more than `max_detections`.
    bit_depth: int | None = field(default=None, repr=False)  # The model's, for `draw`.
    embedding: NDArray[np.float32] | None = field(default=None, repr=False)
    # How unlike the training images each cell of the image is, if the model tells.
    unknown_map: NDArray[np.float32] | None = field(default=None, repr=False)

    def __post_init__(self) -> None:
        count = len(self.scores)
        columns = [c for c in (self.labels, self.category_ids, self.mask_rles) if c is not None]
        if self.boxes.shape != (count, 4) or any(len(column) != count for column in columns):
            raise ValueError("Detections need one box, label, id and mask for each score.")

    def __len__(self) -> int:
        return len(self.scores)

    def __iter__(self) -> Iterator[Detection]:
        return (self[row] for row in range(len(self)))

    @overload
    def __getitem__(self, rows: int) -> Detection: ...

    @overload
    def __getitem__(self, rows: Rows) -> Self: ...

    def __getitem__(self, rows: int | Rows) -> Detection | Self:
        """Return one row, or those that a slice, a list of rows or an array of booleans picks."""
        rles = self.mask_rles
        if isinstance(rows, int | np.integer):
            box = tuple(self.boxes[rows].tolist())
            score = float(self.scores[rows])
            rle = rles[rows] if rles else None
            return Detection(box, score, str(self.labels[rows]), self.category_ids[rows], rle)
        kept = np.arange(len(self))[rows]
        return replace(
            self,
            boxes=self.boxes[kept],
            scores=self.scores[kept],
            labels=self.labels[kept],
            category_ids=tuple(self.category_ids[row] for row in kept),
            mask_rles=rles and tuple(rles[row] for row in kept),
        )

    def filter(
        self, labels: str | Collection[str] | None = None, *, min_confidence: float = 0
    ) -> Self:
        is_kept = self.scores >= min_confidence
        if labels is not None:
            is_kept &= np.isin(self.labels, [labels] if isinstance(labels, str) else [*labels])
        return self[is_kept]

    def draw(self, image: ImageSource) -> Image.Image:
        """Return a copy of the image, which may have been resized, with the detections on it."""
        picture = open_image(image, bit_depth=self.bit_depth).copy()
        scale = np.tile(np.divide(picture.size, self.image_size_wh), 2)
        rising = list(self)[::-1]  # So that the most confident lie on top.
        for one in rising:
            if one.mask_rle:
                tint = Image.fromarray(decode_mask(one.mask_rle).astype(np.uint8) * 110)
                picture.paste(colour_of(one.category_id), mask=tint.resize(picture.size))
        for one in rising:
            caption = f"{one.label} {one.score:.2f}"
            draw_box(picture, (scale * one.box).tolist(), colour_of(one.category_id), caption)
        return picture

    @cached_property
    def masks(self) -> NDArray[np.bool_] | None:
        """(n, height, width) at the image's own size, or None from a model without masks."""
        if self.mask_rles is None:
            return None
        width, height = self.image_size_wh
        masks = [decode_mask(rle) for rle in self.mask_rles]
        return np.array(masks, dtype=np.bool_).reshape(len(self), height, width)

    @property
    def areas(self) -> NDArray[np.float64]:
        """(n,): each mask's, in pixels, or each box's from a model without masks."""
        if self.mask_rles is None:
            return np.asarray((self.boxes[:, 2:] - self.boxes[:, :2]).prod(axis=1), np.float64)
        return np.array([mask_area(rle) for rle in self.mask_rles], np.float64)

    def to_coco(self, image_id: Id = 0) -> list[dict[str, Any]]:
        """Return COCO results, with masks as RLE."""
        results = []
        for row, (left, top, right, bottom) in enumerate(self.boxes.tolist()):
            result: dict[str, Any] = {
                "image_id": image_id,
                "category_id": self.category_ids[row],
                "bbox": [round(value, 2) for value in (left, top, right - left, bottom - top)],
                "score": round(float(self.scores[row]), 7),
            }
            if self.mask_rles is not None:
                result["segmentation"] = self.mask_rles[row]
            results.append(result)
        return results

    def to_pandas(self) -> "pd.DataFrame":
        import pandas as pd

        corners = dict(zip(("left", "top", "right", "bottom"), self.boxes.T, strict=True))
        ids = list(self.category_ids)
        return pd.DataFrame(
            {"label": self.labels, "category_id": ids, "score": self.scores, **corners}
        )

    def to_supervision(self) -> Any:
        """Return a `supervision.Detections`, which needs that package."""
        import supervision

        numbered = all(isinstance(id_, int) for id_ in self.category_ids)
        return supervision.Detections(
            xyxy=self.boxes,
            mask=self.masks,
            confidence=self.scores,
            class_id=np.array(self.category_ids, dtype=int) if numbered else None,
            data={"class_name": self.labels},
        )
