"""What the page shows of a part and of the shift. Most of it runs in a background process."""

import io
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from coach_runtime.images.decoding import open_image
from coach_runtime.images.detections import Detections
from coach_runtime.images.drawing import shrunk
from coach_runtime.station.log import history
from coach_runtime.station.log.history import Row
from coach_runtime.station.log.search import Selection
from coach_runtime.station.shifts import formats
from coach_runtime.station.shifts.plan import ShiftPlan
from coach_runtime.station.shifts.report import make_report
from coach_runtime.verdicts.results import ANOMALY
from coach_runtime.verdicts.rules import Rules

_OF_A_PART = (
    *("id", "time", "part_id", "verdict", "label", "reason", "job", "lot", "view", "purpose"),
    *("milliseconds", "acknowledged", "disagreements"),
)
_OF_A_MODEL = ("name", "version", "sha256", "recipe", "run", "thresholds", "rules")
_ANY_SIZE = (10**6, 10**6)


def describe_part(part: Row) -> dict[str, Any]:
    views = [_describe_view(view) for view in part.get("views") or [part]]
    return {name: part.get(name) for name in _OF_A_PART} | {"views": views}


def logged_part(folder: Path, id_: int | None) -> dict[str, Any] | None:
    """Describe the part in that row, or with None the last one from the line."""
    part = history.find_part(folder, id_ or history.last_production_id(folder) or 0)
    return part and describe_part(part)


def this_shift(folder: Path, name: str, plan: ShiftPlan) -> dict[str, Any]:
    report = make_report(folder, name, plan, Selection(), with_events=False)
    more = {"chart": formats.p_chart(report), "shadow": history.shadow_totals(folder)}
    return formats.as_json(report) | more


def report_as(kind: str, folder: Path, name: str, plan: ShiftPlan, wanted: Selection) -> str:
    report = make_report(folder, name, plan, wanted)
    return formats.as_csv(report) if kind == "csv" else formats.as_html(report)


def picture(
    source: bytes | Path, bit_depth: int | None, side: int
) -> tuple[bytes, tuple[int, int]]:
    """Return an image as its model saw it, as a JPEG of at most that side, and its own size."""
    image = open_image(source, bit_depth=bit_depth)
    small = shrunk(image, side)[0] if max(image.size) > side else image
    content = io.BytesIO()
    small.save(content, "JPEG", quality=92, subsampling=0)
    return content.getvalue(), image.size


def _describe_view(view: Row) -> dict[str, Any]:
    model = view["model"]
    data = model.get("lineage", {}).get("dataset_fingerprint")
    return {
        **{name: view.get(name) for name in ("view", "verdict", "reason", "image_sha256")},
        "defects": list(_defects(view)),
        "omitted": (view["result"] or {}).get("omitted", 0),
        "model": {name: model.get(name) for name in _OF_A_MODEL} | {"data": data},
    }


def _defects(view: Row) -> Iterator[dict[str, Any]]:
    """Yield what was found, with its size and the limit. Those that reject the part are first."""
    result = view["result"] or {}
    is_rejected = view["verdict"] == "nok"
    if "focus" in result and "regions" not in result:
        about = {"size": "The box shows where the model looked.", "limit": ""}
        yield {"label": view["label"], "box": result["focus"], "rejects": True, **about}
    rows = result.get("regions") or result.get("detections")
    if not rows:
        return
    rules = view["model"].get("rules") or {}
    if "violation" in rows[0]:
        limits = [row["violation"] if is_rejected else None for row in rows]
    else:
        limits = _infer_limits(rows, rules, is_rejected)
    for row, limit in sorted(zip(rows, limits, strict=True), key=lambda pair: not pair[1]):
        yield {
            "label": "unusual area" if row["label"] == ANOMALY else row["label"],
            "box": row["box"],
            "rejects": bool(limit),
            "size": _size(row, rules.get("mm_per_pixel")),
            "limit": limit or "The rules allow it.",
        }


def _size(row: Row, mm_per_pixel: float | None) -> str:
    left, top, right, bottom = row["box"]
    scale, unit, places = (mm_per_pixel, "mm", 2) if mm_per_pixel else (1, "px", 0)
    sides = f"{scale * (right - left):,.{places}f} x {scale * (bottom - top):,.{places}f}"
    return f"{sides} {unit}, area {scale**2 * row['area']:,.{places}f} {unit}²."


def _infer_limits(rows: list[Row], given: Row, is_rejected: bool) -> list[str | None]:
    """Return what each finding breaks, where the log does not say, as it does not without rules."""
    limits: list[str | None] = [None] * len(rows)
    if is_rejected:
        for violation in Rules.parse({"rules": given}).violations(_as_detections(rows)):
            limits[violation.rows[0]] = violation.reason or "Limit: none of any size is allowed."
    return limits


def _as_detections(rows: list[Row]) -> Detections:
    masks = tuple(row["segmentation"] for row in rows if "segmentation" in row)
    has_masks = len(masks) == len(rows)
    return Detections(
        np.array([row["box"] for row in rows], np.float32),
        np.array([row["score"] for row in rows], np.float32),
        np.array([row["label"] for row in rows]),
        (0,) * len(rows),
        tuple(masks[0]["size"][::-1]) if has_masks else _ANY_SIZE,
        masks if has_masks else None,
    )
