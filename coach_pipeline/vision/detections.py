"""What a detector finds in one image."""

from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from coach_pipeline.vision.labels import Id, Rle
from coach_pipeline.vision.masks import decode_mask

if TYPE_CHECKING:
    import pandas as pd


@dataclass(frozen=True, eq=False)
class Detections:
    """Parallel arrays with one row per object, most confident first."""

    boxes: NDArray[np.float32]  # (n, 4): left, top, right, bottom in pixels of the upright image.
    scores: NDArray[np.float32]  # (n,), from 0 to 1.
    labels: NDArray[np.str_]  # (n,): the class's name, or the prompt if it is not a class.
    category_ids: tuple[Id, ...]  # The dataset's own ids.
    image_size_wh: tuple[int, int]
    mask_rles: tuple[Rle, ...] | None = None

    def __post_init__(self) -> None:
        count = len(self.scores)
        columns = [c for c in (self.labels, self.category_ids, self.mask_rles) if c is not None]
        if self.boxes.shape != (count, 4) or any(len(column) != count for column in columns):
            raise ValueError("Detections need one box, label, id and mask for each score.")

    def __len__(self) -> int:
        return len(self.scores)

    @cached_property
    def masks(self) -> NDArray[np.bool_] | None:
        """(n, height, width) at the image's own size, or None from a model without masks."""
        if self.mask_rles is None:
            return None
        width, height = self.image_size_wh
        masks = [decode_mask(rle) for rle in self.mask_rles]
        return np.array(masks, dtype=np.bool_).reshape(len(self), height, width)

    def to_coco(self, image_id: Id = 0) -> list[dict[str, Any]]:
        """COCO results, with masks as RLE."""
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
        """A `supervision.Detections`, which needs that package."""
        import supervision

        numbered = all(isinstance(id_, int) for id_ in self.category_ids)
        return supervision.Detections(
            xyxy=self.boxes,
            mask=self.masks,
            confidence=self.scores,
            class_id=np.array(self.category_ids, dtype=int) if numbered else None,
            data={"class_name": self.labels},
        )
