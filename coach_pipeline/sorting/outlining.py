"""Proposes outlines: from the live detector, or from a heat map and clicks."""

import threading
import uuid
from collections import OrderedDict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from coach_pipeline.contract.events import Listener
from coach_pipeline.contract.labels import Annotation, Sample
from coach_pipeline.sorting import sam2
from coach_pipeline.sorting.clicks import Click, heat_outline
from coach_pipeline.tasks.detection.prelabels import polygons_of
from coach_pipeline.training.context import RunContext
from coach_runtime.errors import CoachError, InputError
from coach_runtime.images.detections import Detections
from coach_runtime.images.masks import Rle, decode_window, mask_area
from coach_runtime.verdicts.frames import Floats

_REMEMBERED = 5000
_PREPARING = (
    "SAM 2 is being made ready, which takes a minute or a few, and happens once. Until then, "
    "outlines come from the heat map, and are coarse."
)


@dataclass(frozen=True)
class Outline:
    annotation: Annotation  # Its label means nothing.
    kind: str | None = None  # None if its origin knows no kinds.


def outlines_of(found: Detections) -> list[Outline]:
    outlines = []
    for one in found:
        left, top, right, bottom = one.box
        mask = one.mask_rle if one.mask_rle and mask_area(one.mask_rle) else None
        annotation = Annotation(0, (left, top, right - left, bottom - top), mask=mask)
        outlines.append(Outline(annotation, one.label))
    return outlines


def _outline_of(mask: Rle) -> Outline:
    left, top, right, bottom = decode_window(mask).box
    return Outline(Annotation(0, (left, top, right - left, bottom - top), mask=mask))


class Outliner:
    """It remembers what it has proposed, so the page names an outline and never sends one."""

    def __init__(self, emit: Listener) -> None:
        self.note: str | None = None  # Why the outlines are not SAM 2's.
        self._emit = emit
        self._sam2: sam2.Sam2 | None = None
        self._export: threading.Thread | None = None
        self._stop = threading.Event()
        self._lock = threading.Lock()
        self._shown = OrderedDict[str, tuple[str, Annotation]]()  # With the photo's SHA-256.

    def prepare(self, context: RunContext) -> None:
        """Begin to load SAM 2, unless that has been tried. Wait for it if it is in the cache."""
        with self._lock:
            if not self._export:
                self.note = _PREPARING
                self._export = threading.Thread(target=self._load, args=[context], daemon=True)
                self._export.start()
        if sam2.is_exported(context):
            self._export.join()

    def outline(
        self, photo: Sample, heat: Floats | None, clicks: Sequence[Click], zoom: float = 1
    ) -> Outline | None:
        """Outline what was clicked, if anything is there. Only SAM 2 needs no `heat`."""
        if any(one.x >= photo.width or one.y >= photo.height for one in clicks):
            raise InputError("That click lies outside the photo.")
        if self._sam2:
            mask = self._sam2.outline(photo, clicks, zoom)
            return _outline_of(mask) if mask else None
        if heat is None:
            raise InputError(f"This photo has no heat map. {self.note}")
        return _outline_of(heat_outline(heat, (photo.width, photo.height), clicks))

    def guess(self, photo: Sample, heat: Floats) -> Outline:
        """Outline the heat map's hottest place."""
        if self._sam2:
            return _outline_of(self._sam2.guess(photo, heat))
        return _outline_of(heat_outline(heat, (photo.width, photo.height)))

    def show(self, photo: Sample, outline: Outline) -> dict[str, Any]:
        """Describe an outline for the page, with the id that `recall` takes."""
        id_ = uuid.uuid4().hex
        with self._lock:
            self._shown[id_] = photo.sha256, outline.annotation
            if len(self._shown) > _REMEMBERED:
                self._shown.popitem(last=False)
        left, top, width, height = outline.annotation.box_xywh
        mask = outline.annotation.mask
        return {
            "id": id_,
            "kind": outline.kind,
            "box": [left, top, left + width, top + height],
            "polygons": polygons_of(mask) if mask else [],
        }

    def recall(self, photo: Sample, id_: str) -> Annotation:
        sha256, annotation = self._shown.get(id_, ("", None))
        if not annotation or sha256 != photo.sha256:
            raise InputError("That outline is out of date. Load the page again.")
        return annotation

    def close(self) -> None:
        self._stop.set()

    def _load(self, context: RunContext) -> None:
        try:
            self._sam2 = sam2.Sam2(sam2.export(context, self._emit, self._stop))
            self.note = None
        except (CoachError, OSError) as error:
            self.note = f"Outlines come from the heat map, as SAM 2 is not there. {error}"
