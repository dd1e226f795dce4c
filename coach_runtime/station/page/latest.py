"""The latest parts, in memory, so that the page shows them even if the log keeps nothing."""

import json
import threading
from collections import deque
from typing import Any, NamedTuple

from coach_runtime.station.log.records import Record
from coach_runtime.station.parts import JudgedPart

_PARTS = 12
_MAX_BYTES = 128 * 10**6


class HeldImage(NamedTuple):
    content: bytes
    model: dict[str, Any]  # The facts of the one that judged it.


class LatestParts:
    """Any thread may call it."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._images = deque[dict[str, HeldImage]](maxlen=_PARTS)  # Each part's, by hash.
        self._last: Record | None = None

    def add(self, part: JudgedPart, record: Record) -> None:
        images = {
            row["image_sha256"]: HeldImage(view.incoming.content, view.loaded.facts)
            for view, row in zip(part.views, record.views or [record.part], strict=False)
            if view.is_decoded and view.incoming.content
        }
        with self._lock:
            self._images.append(images)
            while len(self._images) > 1 and self._bytes() > _MAX_BYTES:
                self._images.popleft()
            if not part.is_by_hand:
                self._last = record

    def image(self, sha256: str) -> HeldImage | None:
        with self._lock:
            return next((held[sha256] for held in reversed(self._images) if sha256 in held), None)

    def last(self) -> dict[str, Any] | None:
        """Return the last part from the line, in the form that the log's reader gives."""
        record = self._last
        if not record:
            return None
        models = {facts["sha256"]: facts for facts in record.models}

        def with_details(row: Any) -> dict[str, Any]:
            result = json.loads(row["result"] or "null")
            return {**row, "result": result, "model": models.get(row["model_sha256"], {})}

        return with_details(record.part) | {"views": list(map(with_details, record.views))}

    def _bytes(self) -> int:
        return sum(len(image.content) for held in self._images for image in held.values())
